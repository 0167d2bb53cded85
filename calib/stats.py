"""What one tensor's values were over many samples, channel by channel, in bounded memory.

Extremes and moments cover every finite value. The histogram (see `bins`) of a large tensor counts every
s-th position s times, starting elsewhere in each batch. Channels may be rescaled afterwards:

    y = gain x + offset;   E[y] = gain E[x] + offset;   E[y^2] = gain^2 E[x^2] + offset (2 E[y] - offset)
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from calib import bins

try:
    import _calib_observe as native
except ImportError:  # installed without a compiler
    native = None

_HISTOGRAM_VALUES = 8192  # drawn from one tensor in one batch ...
_HISTOGRAM_POSITIONS = 8  # ... but no fewer than this from each channel
_GOLDEN = (math.sqrt(5) - 1) / 2
_SAFE_TO_SQUARE = (1e-15, 1e14)  # in float32


@dataclass(eq=False)
class TensorStats:
    """The stored arrays describe the tensor as it was seen; properties and methods apply gain and offset."""

    shape: tuple[int, ...]  # of the first batch
    extremes: np.ndarray  # [2, channels] float32; +inf and -inf until a channel has a finite value
    sums: np.ndarray  # [3, channels] of 1, x and x^2
    counts: np.ndarray  # [channels, bins.COLUMNS], in the narrowest type that holds them
    count: int = 0  # values per channel
    counted: int = 0  # no row of `counts` adds up to more
    has_infinity: bool = False  # or NaN
    gain: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0

    @classmethod
    def of(cls, tensor: np.ndarray, axis: int | None = None) -> "TensorStats":
        """The statistics of one batch."""
        channels = _by_channel(tensor, axis).shape[1]
        extremes = np.repeat(np.array([[np.inf], [-np.inf]], np.float32), channels, axis=1)
        stats = cls(
            tensor.shape, extremes, np.zeros((3, channels)), np.zeros((channels, bins.COLUMNS), np.uint8)
        )
        stats.add(tensor, axis, 0)
        return stats

    def add(self, tensor: np.ndarray, axis: int | None, ordinal: int) -> None:
        """Take in batch number `ordinal`. If `axis` no longer holds the same channels, all become one."""
        if tensor.size == 0:
            return
        values = _by_channel(tensor, axis)  # [outer, channels, inner]
        if values.shape[1] != self.channels or self._loses_axis(tensor.shape, axis):
            vars(self).update(vars(self._pooled()))
            values = values.reshape(1, 1, -1)
        positions = values.shape[0] * values.shape[2]
        stride = _stride(positions, self.channels)
        chosen = range(int(ordinal * _GOLDEN % 1 * stride), positions, stride)
        self.count += positions
        self._make_room(stride * len(chosen))
        arrays = bins.COLUMN_AT_DEPTH, bins.STARTS, self.extremes, self.sums, self.counts
        if not (native and native.observe(values, chosen.start, stride, *_SAFE_TO_SQUARE, *arrays)):
            self._observe(values, chosen)

    def _observe(self, values: np.ndarray, chosen: range) -> None:
        """For any values. The native form takes only finite ones of an ordinary size."""
        extremes = np.stack([_reduce(np.minimum, values), _reduce(np.maximum, values)])
        peak, finite, seen = np.abs(extremes).max(), None, chosen.stop
        if not np.isfinite(peak):
            self.has_infinity = True
            finite = np.isfinite(values)
            seen = finite.sum((0, 2))
            extremes[0] = values.min((0, 2), where=finite, initial=np.inf)
            extremes[1] = values.max((0, 2), where=finite, initial=-np.inf)
            values = np.where(finite, values, np.float32(0))
        safe = _SAFE_TO_SQUARE[0] < peak < _SAFE_TO_SQUARE[1]
        terms = values if safe else values.astype(float)
        self.sums[0] += seen
        self.sums[1] += np.einsum("oci->c", terms)
        self.sums[2] += np.einsum("oci,oci->c", terms, terms)

        outer, inner = np.divmod(np.arange(chosen.start, chosen.stop, chosen.step), values.shape[2])
        cells = bins.columns(values[outer, :, inner], self._widen(extremes))  # [chosen, channels]
        cells = cells + np.arange(self.channels) * bins.COLUMNS
        cells = cells.ravel() if finite is None else cells[finite[outer, :, inner]]
        np.add.at(self.counts.reshape(-1), cells, self.counts.dtype.type(chosen.step))

    def merge(self, other: "TensorStats", axis: int | None = None) -> "TensorStats":
        """The statistics of both sets of batches, gathered along `axis`. Neither may have been mapped."""
        if not (self.count and other.count):
            return self if self.count else other
        if self.channels != other.channels or (self.channels > 1 and self._loses_axis(other.shape, axis)):
            return self._pooled().merge(other._pooled())
        merged = replace(
            self,
            sums=self.sums + other.sums,
            counts=self.counts.copy(),
            count=self.count + other.count,
            has_infinity=self.has_infinity or other.has_infinity,
        )
        merged._make_room(other.counted)
        top = merged._widen(other.extremes)
        merged.counts += other._counts_under(top)
        return merged

    def mapped(self, gain: np.ndarray, offset: np.ndarray) -> "TensorStats":
        """The statistics of gain * x + offset, for positive gains [channels]."""
        gain = np.asarray(gain, float)
        return replace(self, gain=gain * self.gain, offset=gain * self.offset + offset)

    @property
    def channels(self) -> int:
        return len(self.counts)

    @property
    def minimum(self) -> np.ndarray:
        return self.gain * self._bounds[0] + self.offset

    @property
    def maximum(self) -> np.ndarray:
        return self.gain * self._bounds[1] + self.offset

    @property
    def mean(self) -> np.ndarray:
        return self.gain * self.sums[1] / np.maximum(self.sums[0], 1) + self.offset

    @property
    def mean_square(self) -> np.ndarray:
        squares = self.gain**2 * self.sums[2] / np.maximum(self.sums[0], 1)
        return np.maximum(squares + self.offset * (2 * self.mean - self.offset), 0)

    @property
    def nonzero(self) -> np.ndarray:
        """The share of each channel's values that were not exactly zero before any offset."""
        total = self.counts.sum(1, dtype=float)
        others = np.maximum(total - self.counts[:, bins.ZEROS], self._bounds.any(0))
        return others / np.maximum(total, 1)

    def points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Channel, value and count [n] of the occupied bins, and of each channel's exact extremes."""
        channel, lower, upper, count = self._intervals(zeros=True)
        return channel, (lower + upper) / 2, count

    def histogram(
        self, size: int, span: tuple[float, float] | None = None, *, zeros: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Counts [size] and evenly spaced edges [size + 1] over the whole tensor.

        Each stored bin is spread evenly over its width. Values beyond `span` count in the end bins.
        """
        low, high = span or (self.minimum.min(), self.maximum.max())
        if high <= low:
            low, high = low - max(abs(low), 1) / 2, high + max(abs(low), 1) / 2
        _, lower, upper, count = self._intervals(zeros)
        start, stop = (
            np.clip((edge - low) * (size / (high - low)), 0, size - 1e-6) for edge in (lower, upper)
        )
        first, last = start.astype(np.intp), stop.astype(np.intp)
        wide = np.flatnonzero(last > first)
        density = count[wide] / (stop[wide] - start[wide])
        count[wide] = density * (first[wide] + 1 - start[wide])
        counts = np.bincount(first, count, size).astype(float)
        first, last = first[wide], last[wide]
        counts += np.bincount(last, density * (stop[wide] - last), size)
        density *= last > first + 1
        counts += np.cumsum(np.bincount(first + 1, density, size) - np.bincount(last, density, size))
        return np.maximum(counts, 0), np.linspace(low, high, size + 1)

    @property
    def _bounds(self) -> np.ndarray:
        return np.where(np.isfinite(self.extremes), self.extremes, 0).astype(float)

    @property
    def _top(self) -> np.ndarray:
        return bins.exponent(np.maximum(np.maximum(-self.extremes[0], self.extremes[1]), 0))

    def _loses_axis(self, shape: tuple[int, ...], axis: int | None) -> bool:
        """At another rank, only the last axis can be trusted to mean the same, even if the sizes agree."""
        return len(shape) != len(self.shape) and axis != -1

    def _make_room(self, more: int) -> None:
        """For `more` values in each channel's histogram."""
        self.counted += more
        self.counts = self.counts.astype(np.min_scalar_type(max(self.counted, 256)), copy=False)

    def _widen(self, extremes: np.ndarray) -> np.ndarray:
        """Let the histograms cover `extremes` too, and return the peaks' exponents."""
        before = self._top
        self.extremes = np.stack(
            [np.minimum(self.extremes[0], extremes[0]), np.maximum(self.extremes[1], extremes[1])]
        )
        top = self._top
        bins.raise_top(self.counts, top - before)
        return top

    def _counts_under(self, top: np.ndarray) -> np.ndarray:
        counts = self.counts.copy()
        bins.raise_top(counts, top - self._top)
        return counts

    def _pooled(self) -> "TensorStats":
        if self.channels == 1:
            return self
        low, high = self.extremes[0].min(initial=np.inf), self.extremes[1].max(initial=-np.inf)
        counted = self.counted * self.channels
        counts = self._counts_under(self._top.max(initial=0))
        return replace(
            self,
            extremes=np.array([[low], [high]], np.float32),
            sums=self.sums.sum(1, keepdims=True),
            counts=counts.sum(0, np.min_scalar_type(counted), keepdims=True),
            count=self.count * self.channels,
            counted=counted,
        )

    def _intervals(self, zeros: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Channel, lower edge, upper edge and count [n]. An extreme leaves its bin for one of no width."""
        bounds, top, counts = self._bounds, self._top, self.counts.copy()
        apart = np.isfinite(self.extremes) & (zeros | (bounds != 0))  # [2, channels]
        apart[1] &= bounds[1] > bounds[0]
        for side in range(2):
            cell = np.arange(self.channels), bins.columns(bounds[side].astype(np.float32), top)
            counts[cell] -= apart[side] & (counts[cell] > 0)
        counts[:, bins.ZEROS] *= zeros
        occupied = counts > 0
        repeats = occupied.sum(1)
        tops, which = np.unique(top, return_inverse=True)
        gain, offset = np.reshape(self.gain, (-1, 1)), np.reshape(self.offset, (-1, 1))
        extreme = (self.gain * bounds + self.offset)[apart]
        ends = []
        for table in bins.edges(tops):
            edge = table[which]  # [channels, COLUMNS]
            np.clip(edge, bounds[0, :, None], bounds[1, :, None], out=edge)
            edge *= gain
            edge += offset
            ends.append(np.concatenate([edge[occupied], extreme]))
        channel = np.concatenate([np.repeat(np.arange(self.channels), repeats), np.nonzero(apart)[1]])
        return channel, ends[0], ends[1], np.concatenate([counts[occupied], np.ones(len(extreme))])


def _by_channel(tensor: np.ndarray, axis: int | None) -> np.ndarray:
    """The tensor as float32 [outer, channels, inner]."""
    with np.errstate(over="ignore"):
        values = np.asarray(tensor, np.float32, order="C")
    if axis is None or not -values.ndim <= axis < values.ndim or values.shape[axis] == 0:
        return values.reshape(1, 1, values.size)
    axis %= values.ndim
    return values.reshape(
        math.prod(values.shape[:axis]), values.shape[axis], math.prod(values.shape[axis + 1 :])
    )


def _reduce(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
    """One extreme for each channel. The outer axis goes first, as NumPy is fast along long rows only."""
    rows = values[0] if len(values) == 1 else extreme.reduce(values, axis=0)  # [channels, inner]
    return extreme.reduceat(rows.ravel(), np.arange(0, rows.size, rows.shape[1]))


def _stride(positions: int, channels: int) -> int:
    """A step that shares no factor with the tensor's sides, so that it favours no row or column."""
    stride = max(1, min(positions * channels // _HISTOGRAM_VALUES, positions // _HISTOGRAM_POSITIONS))
    while math.gcd(stride, positions) > 1:
        stride += 1
    return stride
