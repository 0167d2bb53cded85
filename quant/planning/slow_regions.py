"""Finds the parts of a model that a device runs faster in float.

Thin convolutions gain little from integer kernels, the integer forms of the activations between them cost
more than the float ones, and each change between the two has a price. The fastest split is a minimum cut.
This runs before equalization, which then adds no Mul for the sake of a layer that works in float.
"""

from collections.abc import Collection
from dataclasses import replace

from quant.plan import LayerPlan
from quant.planning.costs import CostModel
from quant.planning.draft import Context, Draft
from quant.planning.float_layers import movable_layers
from quant.planning.thresholds import THRESHOLDS
from quant.planning.trials import time_placements

_REASON = "faster in float on this device"


def keep_slow_layers_in_float(draft: Draft, context: Context) -> Draft:
    replayed = [name for name in draft.layers if context.recipe.choice(name).reason == _REASON]
    draft = _in_float(draft, [name for name in replayed if context.recipe.choice(name).precision == "fp32"])
    movable = frozenset(movable_layers(draft, context, for_speed=True))
    if not movable or (context.speed == "estimated" and not context.device.placement.float_when_faster):
        return draft
    if context.speed == "lost":
        chosen, why = movable, "With integer kernels the file was no faster than FP32 on this machine."
    elif context.speed == "measured" and context.data is not None:
        chosen, why = _by_measurement(draft, context, movable)
    else:
        chosen, why = _by_estimate(draft, context, movable)
    if not chosen:
        return draft
    layers = f"{len(chosen)} of {len(draft.layers)} layers run{'s' * (len(chosen) == 1)}"
    note = f"{layers} in float, from 8-bit weights. {why} The cpu profile keeps them integer."
    return replace(_in_float(draft, chosen), notes=(*draft.notes, note))


def _by_estimate(draft: Draft, context: Context, movable: frozenset[str]) -> tuple[frozenset[str], str]:
    costs = CostModel(draft.network, context.costs)
    if (as_integers := costs.time(draft.placement)) < THRESHOLDS.call_time:
        return frozenset(), ""
    cut = costs.fastest_in_float(draft.placement, movable)
    times = {frozenset[str](): as_integers} | {one: costs.time(draft.placed(one)) for one in (cut, movable)}
    chosen = _choose(times, movable, THRESHOLDS.estimated_lead)
    return chosen, f"That is an estimated {times[chosen] / as_integers - 1:+.0%} in time."


def _by_measurement(draft: Draft, context: Context, movable: frozenset[str]) -> tuple[frozenset[str], str]:
    costs = CostModel(draft.network, context.costs)
    cuts = (costs.fastest_in_float(draft.placement, movable, factor) for factor in THRESHOLDS.integer_factors)
    candidates = list(dict.fromkeys([movable, frozenset(), *cuts]))
    seconds = THRESHOLDS.trial_seconds * len(candidates)
    times = dict(zip(candidates, time_placements(draft, context, candidates, seconds), strict=True))
    chosen = _choose(times, movable, THRESHOLDS.measured_lead)
    return chosen, f"That was {times[chosen] / times[frozenset()] - 1:+.0%} in time on this machine."


def _choose(times: dict[frozenset[str], float], movable: frozenset[str], lead: float) -> frozenset[str]:
    """The fastest set of float layers. Integer kernels cost accuracy, so they must lead by a margin."""
    fastest = min(times, key=times.__getitem__)
    if times[fastest] > times[movable] * (1 - lead):
        return movable
    is_worth_it = times[fastest] < times[frozenset()] * (1 - THRESHOLDS.least_total_saving)
    return fastest if is_worth_it else frozenset()


def _in_float(draft: Draft, layers: Collection[str]) -> Draft:
    if not layers:
        return draft
    draft = draft.with_layers(dict.fromkeys(layers, LayerPlan("fp32", _REASON)))
    return replace(draft, placement=draft.placed())
