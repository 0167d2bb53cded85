"""Pooled probes find the noisy layers of a deep model from a fixed number of measurements."""

import numpy as np
import pytest

from quant.planning.pooling import pooled_noise
from quant.planning.thresholds import THRESHOLDS


@pytest.mark.parametrize("groups", [150, 1500])
def test_noisy_groups_are_found_with_a_bounded_number_of_probes(groups):
    random = np.random.default_rng(0)
    true = random.lognormal(0, 0.5, groups)
    noisy = [7, groups // 2, groups - 20]
    true[noisy] = true.sum() / 4
    probes = []

    def measure(_, pools):
        assert [place for pool in pools for place in pool] == list(range(groups))
        probes.extend(pools)
        return np.array([true[pool].sum() for pool in pools])

    found = pooled_noise(measure, lambda: np.ones(groups), groups, THRESHOLDS.probe_pools)
    assert len(probes) <= sum(THRESHOLDS.probe_pools)
    assert found.sum() == pytest.approx(true.sum(), rel=0.05)
    reach = groups // 250
    for place in noisy:
        assert found[place - reach : place + reach + 1].sum() == pytest.approx(true[place], rel=0.2)
