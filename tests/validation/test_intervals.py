import numpy as np
import pytest
from scipy import stats

from quant.validation.intervals import jackknife, paired_proportions, wilson


@pytest.mark.parametrize(("hits", "count"), [(0, 16), (3, 10), (97, 100)])
def test_wilson_equals_scipy(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson(hits, count) == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


def test_the_paired_interval_holds_the_true_loss_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(200, [0.05, 0.02, 0.93], 2000)
    bounds = np.array([paired_proportions(lost, gained, 200) for lost, gained, _ in draws])
    assert 0.935 < ((bounds[:, 0] <= 3) & (bounds[:, 1] >= 3)).mean() < 0.975


@pytest.mark.parametrize("count", range(3, 11))
def test_the_jackknife_of_a_mean_is_students_interval(count):
    values = np.random.default_rng(0).normal(size=count)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert jackknife(lambda chosen: values[chosen].mean(), values.mean(), count) == pytest.approx(
        expected, abs=1e-3
    )


def test_two_samples_give_no_interval():
    assert jackknife(lambda chosen: 0.0, 0.0, 2) is None
