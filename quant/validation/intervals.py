"""95% intervals for what a metric loses, from the same samples scored under both models.

Right-or-wrong metrics use the adjusted Wald interval for paired proportions (half a sample added to each
cell of the 2 x 2 table), agreement uses Wilson's, and any other metric a jackknife over groups of samples.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

_Z = 1.959964
_JACKKNIFE_GROUPS = 10
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # 1 to 9 degrees of freedom

Interval = tuple[float, float]


def wilson(hits: int, count: int) -> Interval:
    """For the share hits / count, in points."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return 100 * max(centre - half, 0), 100 * min(centre + half, 1)


def paired_proportions(lost: int, gained: int, count: int) -> Interval:
    """For (lost - gained) / count, in points."""
    total = count + 2
    centre = (lost - gained) / total
    half = _Z * math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / total) / total
    return 100 * max(centre - half, -1), 100 * min(centre + half, 1)


def jackknife(statistic: Callable[[Sequence[int]], float], value: float, count: int) -> Interval | None:
    """For `value`, which `statistic` gives on all of range(count). None if samples are too few."""
    groups = min(count, _JACKKNIFE_GROUPS)
    if groups < 3:
        return None
    partial = [statistic([i for i in range(count) if i % groups != left_out]) for left_out in range(groups)]
    if not np.isfinite(partial).all():
        return None
    half = _STUDENT_T[groups - 2] * math.sqrt((groups - 1) * np.var(partial))
    return value - half, value + half
