"""Find the slices of an output: groups of channels whose FP32 range differs tenfold from the rest's.

Channels are sorted by size (mean |x|, then max - min) and cut at a gap, again and again. A cut stands if
the two sides differ tenfold, the gap is too wide to be chance at this number of values, and the large side
is large throughout, not by a rare hit such as the class that one sample happened to show.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quant.validation.tally import Tally

_RATIO = 10.0
_GAP = 3.0  # between the two sides' nearest channels: a smooth spread of sizes has no slices
_FALSE_CUT_ODDS = 1e-3
_STEADY = 0.5  # least mean |x| / rms of the large side: 0.8 for a normal law, sqrt(p) for hits of share p
_STEADY_SCORES = 0.8
_FLAT = 1e-3  # a channel that moves by less than this share of its own size is near constant,
_NEGLIGIBLE = 1e-7  # as is one whose movement float32 would lose beside the output's largest value,
_SELDOM = 0.25  # and one that leaves zero this much less often than the busiest channel
_MAX_SLICES = 8  # on one axis


@dataclass(frozen=True)
class Slice:
    axis: int
    channels: tuple[int, ...]

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The channels as half-open ranges."""
        pieces = np.split(np.array(self.channels), np.flatnonzero(np.diff(self.channels) > 1) + 1)
        return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]

    def label(self, output: str, rank: int) -> str:
        """NumPy's way to write it, such as `y[:, :, 4:85]`."""
        runs = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in self.runs]
        chosen = runs[0] if len(runs) == 1 else f"[{', '.join(runs)}]"
        if len(runs) > 4:
            chosen = f"[{', '.join(runs[:3])}, ... {len(self.channels)} channels]"
        return f"{output}[{', '.join(chosen if axis == self.axis else ':' for axis in range(rank))}]"


def find_slices(reference: Tally) -> list[Slice]:
    """The slices along every axis that kept its length, from a tally of FP32's values."""
    peak = max(-reference.total("low"), reference.total("high"))
    found: list[Slice] = []
    for axis, channels in reference.axes.items():
        if axis is None or peak <= 0:
            continue
        size = np.maximum(-channels["low"], channels["high"])
        moves = channels["high"] - channels["low"] > np.maximum(_FLAT * size, _NEGLIGIBLE * peak)
        live = np.flatnonzero(moves & (channels["nonzero"] >= _SELDOM * channels["nonzero"].max()))
        groups = _groups(channels, live)
        if len(groups) == 1 and _drowned_by_constants(channels, live):
            found.append(Slice(axis, tuple(live.tolist())))
        elif len(groups) > 1:
            found += [Slice(axis, tuple(group.tolist())) for group in sorted(groups, key=min)]
    return found


def can_slice(values: np.ndarray, feed: Mapping[str, np.ndarray]) -> bool:
    """Not integers, the classes of one distribution, or a cache, whose first token is often nearly zero."""
    return values.dtype.kind == "f" and not is_cache(values, feed) and not is_distribution(values)


def is_cache(values: np.ndarray, feed: Mapping[str, np.ndarray]) -> bool:
    """Whether an output is a decoder's past input, grown along one axis."""
    pasts = (past for name, past in feed.items() if not past.size or name.startswith("past"))
    return any(
        past.ndim == values.ndim >= 3 and np.count_nonzero(np.subtract(values.shape, past.shape)) == 1
        for past in pasts
    )


def is_distribution(values: np.ndarray) -> bool:
    """Whether `values` are probabilities that sum to one along the last or the second axis."""
    if values.dtype.kind != "f" or not values.size or not values.ndim or values.min() < 0:
        return False
    axes = [axis for axis in {values.ndim - 1, min(1, values.ndim - 1)} if values.shape[axis] > 1]
    return any(np.allclose(values.sum(axis, dtype=np.float64), 1, atol=5e-3) for axis in axes)


def _groups(channels: Mapping[str, np.ndarray], live: np.ndarray) -> list[np.ndarray]:
    settled: list[np.ndarray] = []
    pending = [live]
    while pending:
        group = pending.pop(0)
        room = len(settled) + len(pending) + 2 <= _MAX_SLICES
        large = next(_cuts(channels, group), None) if room and len(group) > 1 else None
        if large is None:
            settled.append(group)
        else:
            pending += [group[large], group[~large]]
    return settled


def _cuts(channels: Mapping[str, np.ndarray], group: np.ndarray) -> Iterator[np.ndarray]:
    """Masks [len(group)] of the large side, for each cut that stands, the clearest first."""
    low, high, count = (channels[name][group] for name in ("low", "high", "nonzero"))
    level, span = channels["magnitude"][group] / count, high - low
    steadiness = level / np.sqrt(np.maximum(channels["signal"][group] / count, np.finfo(float).tiny))
    is_score = (low >= 0) & (high <= 1)
    # Some classes are always rarer than others, so scores part from each other only on clear evidence.
    least_gap, steady = (_RATIO, _STEADY_SCORES) if is_score.all() else (_GAP, _STEADY)
    # One of C channels is r times smaller than the others in all of its n values with odds near C / r^n.
    chance_gap = (len(group) / _FALSE_CUT_ODDS) ** (1 / max(float(np.median(count)) - 1, 1))

    def stands(size: np.ndarray, large: np.ndarray, gap: float) -> bool:
        return bool(
            size[large].min() >= max(gap, chance_gap) * size[~large].max()
            and np.median(steadiness[large]) >= steady
            and max(level[large].mean() / level[~large].mean(), span[large].max() / span[~large].max())
            >= _RATIO
        )

    if is_score.any() and not is_score.all() and stands(level, ~is_score, 1):
        yield ~is_score
    for size in (level, span):
        ordered = np.sort(size)
        for place in np.argsort(ordered[:-1] / ordered[1:], kind="stable")[:_MAX_SLICES]:
            large = size > ordered[place]
            if large.any() and stands(size, large, least_gap):
                yield large


def _drowned_by_constants(channels: Mapping[str, np.ndarray], live: np.ndarray) -> bool:
    """Whether large constant channels would hide what happens to the ones that move."""
    if not len(live) or channels["nonzero"][live].max() < math.log10(len(channels["low"]) / _FALSE_CUT_ODDS):
        return False
    size = np.maximum(-channels["low"], channels["high"])
    constant = channels["high"] - channels["low"] <= _FLAT * size
    return bool(constant.any() and size[constant].max() >= _RATIO * size[live].max())
