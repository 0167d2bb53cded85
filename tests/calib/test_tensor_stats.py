import os

import numpy as np
import pytest
from builders import gaussian
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calib.stats
from calib import TensorStats, choose_range

METHODS = ("minmax", "percentile", "entropy", "mse")


def streamed(batches, axis=None):
    stats = TensorStats.of(batches[0], axis)
    for ordinal, batch in enumerate(batches[1:], 1):
        stats.add(batch, axis, ordinal)
    return stats


def in_batches(values):
    return streamed(np.array_split(np.asarray(values, np.float32), 16))


def rounding_error(values, low, high):
    step = (high - low) / 255
    return np.mean((values - np.round(values.clip(low, high) / step) * step) ** 2)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_extremes_and_moments_cover_every_value(axis):
    batches = [np.maximum(gaussian(seed, 24, 40, 90) * (seed + 1), 0) for seed in range(4)]
    stats = streamed(batches, axis)
    channels = [b.reshape(1, -1) if axis is None else np.moveaxis(b, axis, 0) for b in batches]
    values = np.hstack([b.reshape(len(b), -1) for b in channels]).astype(float)
    assert np.array_equal(stats.minimum, values.min(1)) and np.array_equal(stats.maximum, values.max(1))
    assert stats.mean == pytest.approx(values.mean(1), rel=1e-4)
    assert stats.mean_square == pytest.approx((values**2).mean(1), rel=1e-4)
    assert stats.nonzero == pytest.approx(0.5, abs=0.08)
    assert (stats.count, stats.shape) == (values.shape[1], (24, 40, 90))
    assert stats.points()[2].sum() == pytest.approx(values.size, rel=0.01)


@given(st.lists(arrays(np.float32, (5, 3), elements=st.floats(width=32)), min_size=2, max_size=5))
def test_any_floats_merge_exactly_in_any_order(batches):
    whole = TensorStats.of(np.vstack(batches), 1)
    merged = TensorStats.of(batches[-1], 1).merge(streamed(batches[:-1], 1))
    assert np.array_equal(merged.counts, whole.counts)
    assert np.array_equal(merged.extremes, whole.extremes)
    assert merged.has_infinity == (not np.isfinite(batches).all())
    channel, value, count = merged.points()
    assert count.sum() == np.isfinite(batches).sum()
    assert np.all((merged.minimum[channel] <= value) & (value <= merged.maximum[channel]))
    for method in METHODS:
        low, high = choose_range(merged, method)
        assert merged.minimum.min() <= low <= high <= merged.maximum.max()


def test_a_lone_outlier_is_among_the_points_of_a_large_tensor():
    tensor = gaussian(0, 1, 4, 300, 300)
    tensor[0, 2, 17, 5] = 500
    channel, value, count = TensorStats.of(tensor, 1).points()
    assert (channel[value > 10].tolist(), value.max(), count[value.argmax()]) == ([2], 500, 1)


def test_subsampling_gives_the_first_token_its_share():
    batch = np.ones((1, 128, 2048), np.float32)
    batch[:, 0] = 50
    _, value, count = streamed([batch] * 64, -1).points()
    assert count[value > 25].sum() / count.sum() == pytest.approx(1 / 128, rel=0.15)


def test_counts_outgrow_sixteen_bits():
    stats = streamed([np.ones(10_000, np.float32)] * 10)
    assert stats.merge(stats).points()[2].sum() == 200_000


def test_channels_that_vary_in_number_become_one():
    batches = [gaussian(0, 2, 5), gaussian(1, 2, 5) * 9, gaussian(2, 2, 7)]
    flat = TensorStats.of(np.hstack(batches))
    for stats in (streamed(batches, 1), streamed(batches[:2], 1).merge(streamed(batches[2:], 1))):
        assert np.array_equal(stats.counts, flat.counts)
        assert (stats.count, stats.mean) == (34, pytest.approx(flat.mean))


def test_mapping_equals_measuring_the_mapped_tensor():
    values, gain, offset = gaussian(0, 4000, 3), np.array([0.1, 1, 7]), np.array([3, 0, -2])
    stats = TensorStats.of(values, 1).mapped(gain * 2, offset * 2).mapped(np.full(3, 0.5), np.zeros(3))
    mapped = values * gain + offset
    assert stats.minimum == pytest.approx(mapped.min(0)) and stats.maximum == pytest.approx(mapped.max(0))
    assert stats.mean == pytest.approx(mapped.mean(0), abs=1e-4)
    assert stats.mean_square == pytest.approx((mapped**2).mean(0), rel=1e-4)
    counts, edges = stats.histogram(512)
    assert counts.sum() == pytest.approx(mapped.size)
    assert np.abs(np.cumsum(counts - np.histogram(mapped, edges)[0])).max() < 0.005 * mapped.size


@pytest.mark.filterwarnings("error")
def test_masks_overflow_nothing():
    lowest = np.finfo(np.float32).min
    infinite = TensorStats.of(np.array([-np.inf, 1, 3], np.float32))
    assert infinite.has_infinity and (infinite.minimum, infinite.mean) == (1, 2)
    masked = TensorStats.of(np.array([lowest, lowest, 1, 3], np.float32))
    assert masked.minimum == lowest and np.isfinite(masked.mean_square)
    assert all(np.isfinite(choose_range(masked, method)).all() for method in METHODS)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0.0, 2.5, -4.0])
def test_a_constant_keeps_its_value(method, value):
    assert choose_range(TensorStats.of(np.full(100, value)), method) == (value, value)


@pytest.mark.parametrize("outlier", [5, 1e3, 1e5])
def test_percentile_matches_numpy(outlier):
    values = np.append(gaussian(0, 200_000), outlier)
    low, high = choose_range(in_batches(values), "percentile")
    assert (low, high) == pytest.approx(
        np.percentile(values, [0.01, 99.99]), rel=0.03 if outlier < 1e5 else 0.3
    )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("outliers", [[60], [-300, 1000], [80] * 20])
@pytest.mark.parametrize("count", [20_000, 200_000])
def test_entropy_clips_outliers(outliers, symmetric, count):
    low, high = choose_range(
        in_batches(np.append(gaussian(0, count), outliers)), "entropy", symmetric=symmetric
    )
    assert -12 < low < -3.5 and 3.5 < high < 12
    assert low == -high or not symmetric


@pytest.mark.parametrize("method", ["entropy", "mse"])
@pytest.mark.parametrize("shape", ["gaussian", "relu", "background", "uniform", "offset"])
def test_plain_data_loses_little_to_clipping(method, shape):
    normal = gaussian(1, 200_000)
    values = {
        "gaussian": normal,
        "relu": np.maximum(normal, 0),
        "background": np.where(gaussian(2, 200_000) < 1, 0.37, np.maximum(normal, 0)),
        "uniform": np.random.default_rng(0).uniform(-1, 3, 200_000),
        "offset": normal + 100,
    }[shape]
    low, high = choose_range(in_batches(values), method)
    widest = rounding_error(values, min(values.min(), 0), values.max())
    assert rounding_error(values, min(low, 0), high) < 1.2 * widest


def test_mse_is_near_the_best_range_and_clips_less_with_more_levels():
    values = np.abs(np.random.default_rng(0).laplace(size=250_000))
    stats = in_batches(values)
    high = choose_range(stats, "mse")[1]
    best = min(rounding_error(values, 0, top) for top in np.linspace(5, values.max(), 40))
    assert rounding_error(values, 0, high) < 1.05 * best
    assert choose_range(stats, "mse", levels=16)[1] < high < choose_range(stats, "mse", levels=65536)[1]


@pytest.mark.skipif(
    calib.stats.native is None and os.environ.get("QUANTIZE_REQUIRE_NATIVE") != "1",
    reason="a compiler is optional",
)
@pytest.mark.parametrize("shape", [(1, 5, 131, 97), (2, 3, 7), (300, 21), (40, 64), (1, 1)])
@pytest.mark.parametrize("axis", [1, None])
def test_native_statistics_equal_numpys(monkeypatch, shape, axis):
    scales = (0, 1e-3, 1, 0.2, 300, 1e30, 2)  # the peak rises by octaves, and once past the native limit
    batches = [np.maximum(gaussian(seed, *shape), -seed / 4) * scale for seed, scale in enumerate(scales)]
    batches[3].flat[0] = np.nan
    taken, observe = [], calib.stats.native.observe
    monkeypatch.setattr(
        calib.stats.native, "observe", lambda *given: taken.append(observe(*given)) or taken[-1]
    )
    native = streamed(batches, axis)
    monkeypatch.setattr(calib.stats, "native", None)
    plain = streamed(batches, axis)
    assert taken == [True, True, True, False, True, False, True]
    assert np.array_equal(native.counts, plain.counts) and np.array_equal(native.extremes, plain.extremes)
    ordinary = streamed(batches[:3], axis)
    monkeypatch.undo()
    assert streamed(batches[:3], axis).sums == pytest.approx(ordinary.sums, rel=1e-4, abs=1e-2)
