"""Picks the few layers that are worth leaving in float when no limit was asked for.

The float model is run with one layer's activations rounded at a time, which gives each tensor's share
of the output noise. Layers then move to float in order of noise removed for the time and the
multiply-adds given up, until either budget is spent or no move matters.
"""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from quant.devices.profile import Costs
from quant.ops.layers import name_of
from quant.ops.table import data_inputs, op_of
from quant.options import Options
from quant.planning.costs import Timer
from quant.planning.plan import Placement, Plan
from quant.planning.statistics import Batches
from quant.validation.probe import Probe

# The probes together cost about this many multiply-adds, on 1 to 4 samples.
_PROBE_MACS = float(os.environ.get("X_PROBE", 1.5e11))

# Output noise, relative to the signal, below which nothing is gained.
_QUIET = 1e-4

# The share of the noise that a move must remove: at least, for the whole of the time budget, and
# for all the multiply-adds.
_LEAST_GAIN, _NOISE_FOR_TIME, _NOISE_FOR_MACS = 0.02, float(os.environ.get("X_RATE", 0.48)), 0.5
_CANDIDATES = 10

Replace = Callable[[Collection[str]], Placement]
"""The placement with these further layers in float."""


@dataclass(frozen=True)
class Fallback:
    reasons: dict[str, str]
    note: str


def choose_float_layers(
    plan: Plan, batches: Batches, movable: Collection[str], replace: Replace, costs: Costs, options: Options
) -> Fallback | None:
    network = plan.network
    macs = {name: network.macs(layer) for name, layer in network.layers.items()}
    spent = sum(macs[name] for name in macs if name not in plan.placement.integer)
    spare_macs = options.float_share * network.total_macs - spent
    if not any(macs[name] <= spare_macs for name in movable):
        return None
    groups = _groups(plan)
    damage = _measure(plan, groups, batches)
    timer = Timer(network, costs)

    def outcome(layers: Collection[str]) -> tuple[float, float]:
        placement = replace(layers)
        return sum(damage.get(name, 0.0) for name, _ in placement.quantized), timer.time(placement)

    first_noise, first_time = noise, time = outcome(())
    allowed_time = first_time * (1 + options.float_time)
    reasons: dict[str, str] = {}
    while noise > _QUIET:
        best = None
        for move in _moves(plan, groups, damage, replace(reasons)):
            move_macs = sum(macs[name] for name in move)
            if move_macs > spare_macs or not all(name in movable for name in move):
                continue
            new_noise, new_time = outcome([*reasons, *move])
            gained, slowed = (noise - new_noise) / noise, (new_time - time) / first_time
            price = (
                _NOISE_FOR_TIME * max(slowed, 0) / (options.float_time + 1e-9)
                + _NOISE_FOR_MACS * move_macs / network.total_macs
                + _LEAST_GAIN
            )
            worth = gained / price
            is_wanted = worth > 1 and new_time <= allowed_time
            if is_wanted and (best is None or worth > best[0]):
                best = worth, move, new_noise, new_time, move_macs
        if best is None:
            break
        share = (noise - best[2]) / first_noise
        _, move, noise, time, move_macs = best
        spare_macs -= move_macs
        reasons |= dict.fromkeys(move, f"sensitive: rounding around it made {share:.0%} of the output noise")
    if not reasons:
        return None
    gain = 10 * np.log10(first_noise / max(noise, _QUIET / 10))
    count = f"{len(reasons)} sensitive layer{'s stay' if len(reasons) > 1 else ' stays'} in float"
    return Fallback(
        reasons,
        f"{count}: about {gain:.1f} dB less rounding noise at the outputs, "
        f"for an estimated {time / first_time - 1:+.0%} in time.",
    )


def _groups(plan: Plan) -> list[list[str]]:
    """The tensors whose rounding adds noise, grouped by the last layer before them."""
    owner: dict[str, int] = {}
    groups: dict[int, list[str]] = {}
    quantized = {name for name, _ in plan.placement.quantized}
    for index, value in enumerate(plan.network.graph.inputs):
        if value.name in quantized:
            groups[-1 - index] = [name_of(value)]
    for index, node in enumerate(plan.network.graph):
        earlier = [owner[name_of(value)] for value in data_inputs(node) if value.name in owner]
        group = index if node.name in plan.network.layers or not earlier else max(earlier)
        for value in node.outputs:
            owner[value.name or ""] = group
            is_copy = op_of(node).role == "movement" and node.name in plan.placement.integer
            if value.name in quantized and not is_copy:
                groups.setdefault(group, []).append(name_of(value))
    return list(groups.values())


def _measure(plan: Plan, groups: list[list[str]], batches: Batches) -> dict[str, float]:
    network = plan.network
    grids = {name: grid for (name, _), grid in plan.grids.items()}
    probe = Probe(network.model, [name for group in groups for name in group], network.workspace)
    count = int(np.clip(_PROBE_MACS // (network.total_macs * len(groups) / 2 + 1), 1, 4))

    def rounded(name: str, values: np.ndarray) -> np.ndarray:
        return grids[name].dequantize(grids[name].quantize(values))

    found = np.mean(
        [probe.damage(batch.feed, groups, rounded) for batch in itertools.islice(batches, count)], 0
    )
    return {
        name: min(total, 1e3) / len(group)
        for group, total in zip(groups, found, strict=True)
        for name in group
    }


def _moves(
    plan: Plan, groups: list[list[str]], damage: Mapping[str, float], placement: Placement
) -> Iterable[tuple[str, ...]]:
    """For the noisiest groups left: the layer before, the layers after, and both."""
    quantized = {name for name, _ in placement.quantized}
    left = [[name for name in group if name in quantized] for group in groups]
    left.sort(key=lambda group: -sum(damage[name] for name in group))
    values = plan.network.values
    moves: dict[tuple[str, ...], None] = {}
    for group in left[:_CANDIDATES]:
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
