"""Histogram bins read from a float's own bits, so that histograms merge exactly and in any order.

    |x| = 2^(e - 127) (1 + m);   slot(x) = 16 e + floor(16 m), the 12 bits after the sign.

A channel whose peak has exponent `top` files x under depth = 16 top + 15 - slot(x). Bins are one slot wide
in the four octaves below the peak, then 2, 4 and 8 slots wide for four octaves each; one more bin takes
the rest. The widths nest, so when the peak rises every old bin lies inside one new bin.

A histogram's columns are the positive bins from the peak down, the negative bins likewise, and exact zeros.
"""

import numpy as np

_SLOT_SHIFT = 19
_SLOTS = 1 << 12
_OCTAVE = 16
_WIDTHS = np.repeat([1, 2, 4, 8], [64, 32, 16, 8])
STARTS = np.array([0, *np.cumsum(_WIDTHS), _SLOTS], np.int32)  # [bins + 1], the least depth in each bin
_BINS = len(STARTS) - 1
_BIN_AT_DEPTH = np.repeat(np.arange(_BINS), np.diff(STARTS))

ZEROS = 2 * _BINS
COLUMNS = ZEROS + 1

# Indexed by the depth less _SLOTS for a negative value, which is what its sign bit does to the slot.
COLUMN_AT_DEPTH = np.concatenate([_BIN_AT_DEPTH, _BIN_AT_DEPTH + _BINS]).astype(np.int32)


def exponent(magnitudes: np.ndarray) -> np.ndarray:
    return np.abs(magnitudes).astype(np.float32).view(np.int32) >> 23


def columns(values: np.ndarray, top: np.ndarray) -> np.ndarray:
    """The column of each finite float32 value, in channels whose peaks have the exponents `top`."""
    slots = (values.view(np.uint32) >> _SLOT_SHIFT).view(np.int32)
    found = COLUMN_AT_DEPTH.take(top * _OCTAVE + (_OCTAVE - 1) - slots)
    return np.maximum(found, (values == 0) * np.int32(ZEROS), out=found)


def raise_top(counts: np.ndarray, octaves: np.ndarray) -> None:
    """Refile, in place, `counts` [channels, COLUMNS] of channels whose peaks rose by `octaves`."""
    for rise in np.unique(octaves[octaves > 0]):
        channels = np.flatnonzero(octaves == rise)
        target = _BIN_AT_DEPTH[np.minimum(STARTS[:-1] + rise * _OCTAVE, _SLOTS - 1)]  # [bins], ascending
        filled, first = np.unique(target, return_index=True)
        old = counts[channels, :ZEROS].reshape(-1, 2, _BINS)
        new = np.zeros_like(old)
        new[..., filled] = np.add.reduceat(old, first, axis=2, dtype=counts.dtype)
        counts[channels, :ZEROS] = new.reshape(-1, ZEROS)


def edges(top: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper edge of every column, each [len(top), COLUMNS]."""
    slots = np.maximum((top[:, None] + 1) * _OCTAVE - STARTS, 0).astype(np.int32)
    size = np.minimum((slots << _SLOT_SHIFT).view(np.float32), np.finfo(np.float32).max).astype(float)
    inner, outer, zero = size[:, 1:], size[:, :-1], np.zeros((len(top), 1))
    return np.hstack([inner, -outer, zero]), np.hstack([outer, -inner, zero])
