"""The last resort for speed: finds the stretches of a model that a device runs faster in float.

Thin convolutions gain little from integer kernels, and the integer forms of the activations between them
cost more than the float ones. Runs of neighbouring layers are tried, from the whole model down.
"""

from collections.abc import Sequence

from quant.planning.costs import SHORTEST_MODEL, Timer
from quant.planning.sensitivity import Fallback, Replace

REASON = "faster in float on this device, by the estimate"

# The share of the time that one stretch must save, and that all of them must.
_LEAST_SAVING, _LEAST_TOTAL_SAVING = 0.005, 0.03
_SHORTEST_STRETCH, _MOST_STRETCHES = 2, 32


def find_slow_regions(movable: Sequence[str], replace: Replace, timer: Timer) -> Fallback | None:
    """`movable` are the integer layers that may move, in graph order."""
    first = best = timer.time(replace(()))
    if first < SHORTEST_MODEL:
        return None
    chosen: set[str] = set()
    length = len(movable)
    while length >= max(_SHORTEST_STRETCH, len(movable) / _MOST_STRETCHES):
        for start in range(0, len(movable), length):
            stretch = set(movable[start : start + length])
            for trial in (chosen | stretch, chosen - stretch):
                # A stretch goes back to integers for any saving at all.
                needed = _LEAST_SAVING * first if len(trial) > len(chosen) else 0
                if trial != chosen and (time := timer.time(replace(trial))) < best - needed:
                    chosen, best = trial, time
        length = (length + 1) // 2
    if best > first * (1 - _LEAST_TOTAL_SAVING):
        return None
    return Fallback(
        dict.fromkeys((name for name in movable if name in chosen), REASON),
        f"{len(chosen)} layers run in float, from 8-bit weights, where integer kernels would be slower: "
        f"an estimated {best / first - 1:+.0%} in time. The cpu profile keeps them integer.",
    )
