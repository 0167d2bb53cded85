from functools import reduce

import numpy as np
import pytest
from scipy.special import expit, softmax

from quant.validation.slices import Slice, find_slices, is_distribution
from quant.validation.tally import Tally, tally_error, tally_reference


def slices_of(values):
    """From a tally that is merged sample by sample."""
    tallies = (tally_reference(sample[None].astype(np.float32), batched=True) for sample in values)
    return [(found.axis, found.runs) for found in find_slices(reduce(Tally.merge, tallies))]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_scores_beside_boxes_are_found_along_any_axis(rng, axis):
    joined = np.concatenate([rng.uniform(0, 640, (4, 5, 7, 4)), rng.uniform(0, 1, (4, 5, 7, 6))], -1)
    assert slices_of(np.moveaxis(joined, -1, axis)) == [(axis, [(0, 4)]), (axis, [(4, 10)])]


def test_sparse_scores_beside_small_offsets_stay_one_slice(rng):
    # An anchor-free head: offsets of about 1, and classes that range from common to never seen.
    scores = expit(rng.normal(np.linspace(-11, -2, 80), 1.5, (2, 900, 80)))
    assert slices_of(np.concatenate([rng.normal(0, 1.2, (2, 900, 4)), scores], -1)) == [
        (2, [(0, 4)]),
        (2, [(4, 84)]),
    ]


def test_interleaved_channels_form_one_slice(rng):
    values = rng.normal(size=(4, 9, 50)) * np.tile([100, 100, 1], 3)[:, None]
    assert slices_of(values) == [(1, [(0, 2), (3, 5), (6, 8)]), (1, [(2, 3), (5, 6), (8, 9)])]


def test_three_ranges_give_three_slices(rng):
    values = rng.normal(size=(32, 6)) * [1e4, 1e4, 100, 100, 2, 2]
    assert slices_of(values) == [(1, [(0, 2)]), (1, [(2, 4)]), (1, [(4, 6)])]


def test_a_clear_gap_needs_few_samples(rng):
    assert len(slices_of(rng.uniform(0.2, 1, (4, 6)) * [640, 640, 640, 640, 1, 1])) == 2


def test_less_than_tenfold_is_no_slice(rng):
    assert slices_of(rng.normal(size=(64, 20, 8)) * np.repeat([6, 1], 4)) == []


def test_near_constant_channels_are_not_judged_alone(rng):
    values = rng.normal(size=(32, 8))
    values[:, 0], values[:, 1], values[:, 2] = 0, 0.01 + 1e-7 * values[:, 1], 1e-9 * values[:, 2]
    assert slices_of(values) == []


def test_large_constants_do_not_drown_the_channels_that_move(rng):
    values = rng.uniform(0, 1, (32, 5))
    values[:, :2] = 640
    assert slices_of(values) == [(1, [(2, 5)])]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 32])
@pytest.mark.parametrize("width", [2, 10, 1000])
def test_healthy_outputs_raise_no_false_alarm(rng, count, width):
    for _ in range(10):
        logits = rng.normal(size=(count, width))
        hits = 12 * np.eye(width)[rng.integers(width, size=count)]
        assert slices_of(3 * logits) == []
        assert slices_of(np.maximum(logits - 0.5, 0)) == []
        if width > 2:
            assert slices_of(expit(logits + hits - 8)) == []


def test_distributions_are_recognised_along_the_last_or_the_channel_axis(rng):
    logits = rng.normal(size=(2, 5, 6, 7))
    assert is_distribution(softmax(logits, -1)) and is_distribution(softmax(logits, 1))
    assert not is_distribution(expit(logits))


def test_an_axis_whose_length_varies_is_not_sliced(rng):
    tallies = [
        tally_reference((rng.normal(size=(1, length, 4)) * [100, 100, 1, 1]).astype("f"), batched=True)
        for length in (30, 31)
    ]
    merged = Tally.merge(*tallies)
    assert merged.shape == (1, None, 4)
    assert {found.axis for found in find_slices(merged)} == {2}


def test_tallies_equal_plain_sums_across_blocks(rng):
    expected = rng.normal(size=(2, 3, 70, 2000)).astype(np.float32)
    actual = expected + rng.normal(size=expected.shape).astype(np.float32)
    tally = tally_error(expected, actual, batched=True)
    for axis in (1, 2, 3):
        others = tuple({0, 1, 2, 3} - {axis})
        error = (actual - expected).astype(float)
        np.testing.assert_allclose(tally.axes[axis]["noise"], np.square(error).sum(others), 1e-6)
        np.testing.assert_array_equal(tally.axes[axis]["largest"], np.abs(error).max(others))


def test_labels_read_as_numpy_indices():
    assert Slice(2, tuple(range(4, 85))).label("y", 3) == "y[:, :, 4:85]"
    assert Slice(1, (0, 1, 5)).label("y", 2) == "y[:, [0:2, 5]]"
