"""Estimates the noise of many groups of tensors from a fixed number of probes.

Each probe re-runs the rest of the model, so one for every group takes a time that is quadratic in the layers.
Independent noise powers add, so neighbouring groups are probed together. Each round draws its pools anew,
smaller where the noise so far is greater, and the estimate x is the one that explains all rounds best:

    x <- x * mean over the rounds of (the pool's measured noise / the sum of x over that pool)

That is Richardson and Lucy's iteration. Quiet groups share a figure. A noisy one ends up measured alone or,
among a thousand groups, with a few neighbours.
"""

from collections.abc import Callable, Sequence

import numpy as np

_ITERATIONS = 3  # more would explain the differences between samples as differences between groups
_TINY = 1e-30


def pooled_noise(
    measure: Callable[[int, Sequence[range]], np.ndarray],
    guess: Callable[[], np.ndarray],
    groups: int,
    rounds: Sequence[int],
) -> np.ndarray:
    """`measure(round, pools)` gives each pool's noise, and `rounds` how many pools each round may have.

    `guess()`, which is called after the first round, is what the groups of one pool are weighed by.
    """
    seen: list[tuple[np.ndarray, np.ndarray]] = []  # of each round: every group's pool, and that pool's noise
    noise = np.ones(groups)
    for turn, pools in enumerate(rounds):
        width = np.sqrt(noise) + np.sqrt(noise).mean() / 2
        middle = (np.cumsum(width) - width / 2) / width.sum()
        _, starts, pool = np.unique(np.floor(middle * (pools - 1) + turn / len(rounds)), True, True)
        seen.append((pool, measure(turn, list(map(range, starts, [*starts[1:], groups])))))
        noise = guess() + _TINY
        for _ in range(_ITERATIONS):
            noise = (
                noise * np.mean([(found / np.bincount(one, noise))[one] for one, found in seen], 0) + _TINY
            )
    return noise
