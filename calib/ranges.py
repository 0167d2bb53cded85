"""Choosing the range that a tensor is quantized over.

With step = (high - low) / (levels - 1), over the values that are not exactly zero (those cost nothing):

    percentile   P(x < low) = P(x > high) = 0.01%
    mse          minimises E[(x - clip(x))^2] + P(low < x < high) step^2 / 12, or x^2 where x rounds to zero
    entropy      minimises KL(p || q): p is the clipped histogram, q spreads each level's mass evenly
"""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from calib.errors import DataError
from calib.stats import TensorStats

Method = Literal["minmax", "percentile", "entropy", "mse"]
Range = tuple[float, float]
Cost = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of ranges with these lows and highs, each [n]

_BINS = 4096
_CANDIDATES = 64
_PERCENTILE_TAIL = 1e-4
# A spike in the histogram rewards every narrowing of the range, however much is clipped. So the entropy
# search keeps this much headroom over the bulk, which is all but this share at each end.
_BULK_TAIL, _BULK_HEADROOM = 2e-3, 1.5


def choose_range(stats: TensorStats, method: Method, *, levels: int = 256, symmetric: bool = False) -> Range:
    """(low, high) within the tensor's extremes, or with low = -high if `symmetric`."""
    if method not in get_args(Method):
        raise DataError(f"unknown method {method!r}: choose from {', '.join(get_args(Method))}")
    low, high = float(stats.minimum.min()), float(stats.maximum.max())
    if method != "minmax" and low < high:
        for _ in range(3):
            histogram = _Histogram(*stats.histogram(_BINS, (low, high), zeros=False))
            chosen = _choose(histogram, method, levels, symmetric)
            width = max(chosen[1], 0) - min(chosen[0], 0)
            if method == "mse" or width > (high - low) / 32:
                break
            # A far outlier left the rest in a few bins: look again, closer.
            margin = width + (high - low) / _BINS
            low, high = max(low, chosen[0] - margin), min(high, chosen[1] + margin)
        low, high = chosen
    return (-max(-low, high), max(-low, high)) if symmetric else (low, high)


class _Histogram:
    def __init__(self, counts: np.ndarray, edges: np.ndarray) -> None:
        self.counts, self.edges = counts, edges
        self.centres, self.width = (edges[:-1] + edges[1:]) / 2, (edges[-1] - edges[0]) / len(counts)
        self.total = counts.sum()
        self.below = self.integral(1.0)

    def integral(self, term: np.ndarray | float) -> Callable[[np.ndarray], np.ndarray]:
        """The function of x that sums a term, given for each bin, over the values below x."""
        sums = np.concatenate([[0], np.cumsum(self.counts * term)])
        return lambda x: np.interp(x, self.edges, sums)

    def without_tails(self, share: float) -> Range:
        tail = share * self.total
        first = np.searchsorted(np.cumsum(self.counts), tail, side="right")
        last = np.searchsorted(np.cumsum(self.counts[::-1]), tail, side="right")
        return float(self.edges[first]), float(self.edges[-1 - last])


def _choose(histogram: _Histogram, method: Method, levels: int, symmetric: bool) -> Range:
    whole = float(histogram.edges[0]), float(histogram.edges[-1])
    if histogram.total == 0:
        return whole
    if method == "percentile":
        return histogram.without_tails(_PERCENTILE_TAIL)
    if method == "mse":
        return _search(_squared_error(histogram, levels), whole, (whole[0] / 32, whole[1] / 32), symmetric)
    low, high = histogram.without_tails(_BULK_TAIL)
    narrowest = min(_BULK_HEADROOM * low, -histogram.width), max(_BULK_HEADROOM * high, histogram.width)
    return _search(_divergence(histogram, min(levels, _BINS)), whole, narrowest, symmetric)


def _search(cost: Cost, whole: Range, narrowest: Range, symmetric: bool) -> Range:
    """The cheapest range between the two given. An end only moves towards zero, and ties keep it wide."""

    def inwards(widest: float, least: float) -> np.ndarray:
        return np.geomspace(widest, min(least, widest), _CANDIDATES) if widest > 0 else np.zeros(1)

    if symmetric:
        highs = inwards(max(-whole[0], whole[1]), max(-narrowest[0], narrowest[1]))
        high = highs[cost(-highs, highs).argmin()]
        low = -high
    else:
        lows, highs = -inwards(-whole[0], -narrowest[0]), inwards(whole[1], narrowest[1])
        low = lows[0]
        for _ in range(2):
            high = highs[cost(np.full_like(highs, low), highs).argmin()]
            low = lows[cost(lows, np.full_like(lows, high)).argmin()]
    return max(whole[0], float(low)), min(float(high), whole[1])


def _squared_error(histogram: _Histogram, levels: int) -> Cost:
    moments = [
        histogram.below,
        histogram.integral(histogram.centres),
        histogram.integral(histogram.centres**2),
    ]

    def around(centre: np.ndarray | float, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        count, first, second = (moment(stop) - moment(start) for moment in moments)
        return second - 2 * centre * first + centre**2 * count

    def cost(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        step, below = (high - low) / (levels - 1), histogram.below
        clipping = around(low, histogram.edges[:1], low) + around(high, high, histogram.edges[-1:])
        rounded = below(high) - below(low) - (below(step / 2) - below(-step / 2))
        return clipping + rounded * step**2 / 12 + around(0.0, -step / 2, step / 2)

    return cost


def _divergence(histogram: _Histogram, levels: int) -> Cost:
    def log_density(mass: np.ndarray, width: np.ndarray | float) -> np.ndarray:
        return np.log(np.maximum(mass * (histogram.width / width), 1e-9))

    detail = histogram.integral(log_density(histogram.counts, histogram.width))

    def cost(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        below = histogram.below(np.linspace(low, high, levels + 1, axis=1))  # [n, levels + 1]
        mass, step = np.diff(below), (high - low)[:, None] / levels
        rounding = detail(high) - detail(low) - (mass * log_density(mass, step)).sum(1)
        clipped = np.maximum([below[:, 0], histogram.total - below[:, -1]], 0)  # [2, n]
        # Clipped values pile up in an end bin, where q has only that bin's part of the end level.
        end_bin = np.maximum(mass[:, [0, -1]], 1) * np.minimum(histogram.width / step, 1)
        return rounding + (clipped * np.log1p(clipped / end_bin.T)).sum(0)

    return cost
