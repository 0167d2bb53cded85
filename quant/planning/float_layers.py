"""Picks the few layers that are worth leaving in float when no limit was asked for.

Layers move to float in order of the output noise removed for the cost, until no move is worth its cost:

    ln(noise before / after) > least_gain + max(gain_for_time * share of `float_time` used,
                                                gain_for_macs * rise in (float multiply-adds / integer ones))

Both terms estimate the speed that is given up, so the larger counts. The second grows without bound, so a
model never drifts wholly into float for a few more decibels.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from quant.export.targets import target_of
from quant.graph.values import name_of
from quant.ops.table import data_inputs
from quant.plan import LayerPlan, Placement, Plan
from quant.planning.activations import quantize_activations
from quant.planning.costs import CostModel
from quant.planning.draft import Context, Draft
from quant.planning.noise import variance
from quant.planning.rounding import WeightFormat, nearest
from quant.planning.sensitivity import Sensitivity
from quant.planning.thresholds import THRESHOLDS

_SENSITIVE = "sensitive"


def movable_layers(draft: Draft, context: Context, *, for_speed: bool = False) -> list[str]:
    """The integer layers that a stage may move to float, in graph order. With `--fast`, only for speed."""
    recipe = context.recipe
    is_quick = for_speed and recipe.options.fast and recipe.techniques.float_layers and not draft.widths
    may_move = (recipe.allowed.float_layers or is_quick) and not context.device.placement.integer_only
    integer = draft.placement.integer if may_move else ()
    free = (name for name in draft.layers if name in integer and name not in draft.trained.layers)
    return [name for name in free if not context.recipe.choice(name).precision]


def move_to_float(draft: Draft, context: Context, reasons: Mapping[str, str], note: str) -> Draft:
    draft = draft.with_layers({name: LayerPlan("fp32", reason) for name, reason in reasons.items()})
    return quantize_activations(replace(draft, notes=(*draft.notes, note)), context)


def spare_time(draft: Draft, context: Context) -> float:
    """The share of the time that may be paid for accuracy."""
    return context.recipe.options.float_time * (THRESHOLDS.time_for_generating if draft.generates else 1)


def why_sensitive(share: float) -> str:
    amount = f"{share:.0%}" if share > 0.005 else "under 1%"
    return f"{_SENSITIVE}: rounding around it made {amount} of the output noise"


def keep_front_end_in_float(draft: Draft, context: Context) -> Draft:
    """The convolutions before the first matrix product of an encoder that feeds a decoder.

    Their ranges follow the signal's level, which a few speakers do not span, and a convolution has no dynamic
    kernel. No probe can see that: the calibration data is never clipped.
    """
    if not (draft.generates and context.feeds_others):
        return draft
    movable = movable_layers(draft, context)
    front = takewhile(lambda layer: layer.is_convolution, draft.network.layers.values())
    reason = f"{_SENSITIVE}: a fixed range would clip a louder or quieter signal"
    reasons = {layer.name: reason for layer in front if layer.name in movable}
    note = "The convolutions in front stay in float, so that they take a signal of any level."
    return move_to_float(draft, context, reasons, note) if reasons else draft


def measure_sensitivity(draft: Draft, context: Context) -> Draft:
    data = context.data
    if data is None:
        return draft
    return replace(draft, sensitivity=Sensitivity(draft, data.select or data.fit, by_token=draft.generates))


@dataclass(frozen=True)
class _Outcome:
    placement: Placement
    noise: float
    time: float
    integer_macs: int

    def gain_db(self, later: "_Outcome") -> float:
        return 10 * math.log10(self.noise / later.noise)


@dataclass(frozen=True)
class _Change:
    """What a move does. That holds until another move is made that touches one of the same tensors."""

    tensors: frozenset[str]
    noise: float
    time: float
    integer_macs: int

    @classmethod
    def between(cls, before: _Outcome, after: _Outcome, nodes: Mapping[str, ir.Node]) -> "_Change":
        moved = (nodes[name] for name in before.placement.integer.keys() ^ after.placement.integer.keys())
        near = (one for node in moved for one in (node, *node.successors()))
        values = (value for node in near for value in (*data_inputs(node), *node.outputs))
        gained = after.noise - before.noise, after.time - before.time
        return cls(frozenset(map(name_of, values)), *gained, after.integer_macs - before.integer_macs)

    def after(self, now: _Outcome) -> _Outcome:
        noise = max(now.noise + self.noise, THRESHOLDS.quiet)
        return _Outcome(now.placement, noise, now.time + self.time, now.integer_macs + self.integer_macs)


def keep_sensitive_layers_in_float(draft: Draft, context: Context) -> Draft:
    network, sensitivity, options = draft.network, draft.sensitivity, context.recipe.options
    movable = set(movable_layers(draft, context))
    dynamic = {one.name for one in draft.layers_in("dynamic", "w8")}
    costs = CostModel(network, context.costs, dynamic)
    macs = {name: network.macs(layer) for name, layer in network.layers.items()}
    # Layers that are in float for speed have not used up the allowance for accuracy.
    in_float = (name for name in macs if name not in draft.placement.integer and name not in dynamic)
    for_speed = network.device.placement.float_when_faster or context.speed != "estimated"
    spent = 0 if for_speed else sum(macs[name] for name in in_float)
    spare_macs = options.float_share * network.total_macs - spent
    if sensitivity is None or draft.avoids_float() or not any(macs[name] <= spare_macs for name in movable):
        return draft

    attention = costs.attention_time

    def outcome(layers: Iterable[str]) -> _Outcome:
        placement = draft.placed(tuple(layers))
        noise = sensitivity.under(placement) + draft.mix.noise + THRESHOLDS.quiet
        work = sum(macs.get(name, 0) for name in (*placement.integer, *dynamic))
        return _Outcome(placement, noise, costs.time(placement) + attention, work)

    def worth(after: _Outcome) -> float:
        if after.time > first.time * (1 + spare) or not after.integer_macs:
            return 0
        rise = first.integer_macs / after.integer_macs - first.integer_macs / now.integer_macs
        share_of_budget = max(after.time - now.time, 0) / first.time / (spare + 1e-9)
        price = max(THRESHOLDS.gain_for_time * share_of_budget, THRESHOLDS.gain_for_macs * rise)
        return math.log(now.noise / after.noise) / (THRESHOLDS.least_gain + price)

    spare = spare_time(draft, context)
    first = now = outcome(())
    reasons: dict[str, str] = {}
    nodes = {name_of(node): node for node in network.graph}
    tried: dict[tuple[str, ...], _Change] = {}
    while True:
        moves = [
            move
            for move in moves_to_float(draft, sensitivity, now.placement)
            if sum(macs[name] for name in move) <= spare_macs and all(name in movable for name in move)
        ]
        for move in moves:
            if move not in tried:
                tried[move] = _Change.between(now, outcome([*reasons, *move]), nodes)
        best = max(moves, key=lambda move: worth(tried[move].after(now)), default=None)
        if best is None or worth(after := outcome([*reasons, *best])) <= 1:
            break
        share = (now.noise - after.noise) / first.noise
        reasons |= dict.fromkeys(best, why_sensitive(share))
        tried = {move: one for move, one in tried.items() if one.tensors.isdisjoint(tried[best].tensors)}
        now = after
        spare_macs -= sum(macs[name] for name in best)
    if not reasons:
        return draft
    count = f"{len(reasons)} sensitive layer{'s stay' if len(reasons) > 1 else ' stays'} in float"
    gain = f"about {first.gain_db(now):.1f} dB less rounding noise at the outputs"
    note = f"{count}: {gain}, for an estimated {now.time / first.time - 1:+z.0%} in time."
    return move_to_float(draft, context, reasons, note)


def keep_fragile_weights_exact(draft: Draft, context: Context) -> Draft:
    """A float layer keeps FP32 weights where 8 bits would lose the small ones that meet large inputs.

    So does a sensitive layer of a model that feeds others, since they magnify its noise.
    """
    if target_of(context.device).rounds_all_weights:
        return draft
    known, fragile = draft.statistics.fit if draft.statistics else {}, {}
    for layer in draft.layers_in("fp32"):
        stats, decided = known.get(name_of(layer.data)), draft.layers[layer.name]
        if context.feeds_others and decided.reason.startswith(_SENSITIVE) and not layer.shares_weight:
            fragile[layer.name] = replace(decided, exact=True)
        if stats is None or decided.exact or not layer.is_regular or stats.has_infinity:
            continue
        matrix = layer.to_matrix(layer.float_weight())
        if len(stats.mean) * layer.taps == layer.groups * matrix.shape[2]:
            energy = np.tile(variance(stats).reshape(layer.groups, -1), layer.taps)  # [groups, depth]
            error = nearest(matrix, WeightFormat()).real() - matrix
            noise, signal = (np.vdot(np.square(part).sum(1), energy) for part in (error, matrix))
            if noise > THRESHOLDS.fragile_weights * signal:
                fragile[layer.name] = replace(decided, exact=True)
    return draft.with_layers(fragile)


def moves_to_float(plan: Plan, sensitivity: Sensitivity, placement: Placement) -> Iterable[tuple[str, ...]]:
    """For the noisiest groups left: the layer before, the layers after, and both."""
    quantized = set(placement.tensors)
    left = [[name for name in group if name in quantized] for group in sensitivity.groups]
    left.sort(key=sensitivity.of, reverse=True)
    values = plan.network.values
    moves: dict[tuple[str, ...], None] = {}
    for group in left[: THRESHOLDS.candidate_groups]:
        before, after, seen = set(), set(), set()
        for value in (values[name] for name in group):
            producer = value.producer()
            if producer is not None and producer.name in placement.absorbed:
                producer = producer.predecessors()[0]
            if (
                producer is not None
                and producer.name in plan.network.layers
                and value.name in placement.produced
            ):
                before.add(name_of(producer))
        pending = [node for name in group for node in values[name].consumers()]
        while pending:
            node = pending.pop()
            if node not in seen and (node.name in placement.integer or node.name in placement.absorbed):
                seen.add(node)
                if node.name in plan.network.layers:
                    after.add(name_of(node))
                else:
                    pending += node.successors()
        moves |= dict.fromkeys(tuple(sorted(move)) for move in (before, after, before | after) if move)
    return moves
