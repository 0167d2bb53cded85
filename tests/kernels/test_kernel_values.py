"""The definitions and the native paths against values worked out by hand or in exact arithmetic."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from kernel_cases import Draw, every_backend

from kernels_int8.arithmetic import Arithmetic
from kernels_int8.definitions.rescaling import FixedPoint
from kernels_int8.definitions.rounding import every_value, fma
from kernels_int8.kernels import Counts, Kernels, Quantization, dynamic_quantization

UNIT = Quantization(1.0, 0, np.int8)
PAIRS = Arithmetic(accumulate="saturate-pairs")


def requantize(backend, accumulators, multiplier, output=UNIT, **arithmetic):
    kernels = Kernels(Arithmetic(**arithmetic), backend=backend)
    return kernels.requantize(
        np.array(accumulators, np.int32), kernels.to_integers(1, multiplier, output)
    ).tolist()


@every_backend
@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        ({}, [-2, -2, 0, 0, 2, 2]),
        ({"ties": "away"}, [-3, -2, -1, 1, 2, 3]),
        ({"ties": "up"}, [-2, -1, 0, 1, 2, 3]),
        ({"requantize": "q31-two-roundings"}, [-3, -2, -1, 1, 2, 3]),
        ({"requantize": "q31-one-rounding"}, [-2, -1, 0, 1, 2, 3]),
        ({"requantize": "multiplier-shift"}, [-2, -1, 0, 1, 2, 3]),
        ({"requantize": "shift"}, [-2, -1, 0, 1, 2, 3]),
    ],
)
def test_ties_of_both_signs(backend, arithmetic, expected):
    assert requantize(backend, [-10, -6, -2, 2, 6, 10], 0.25, **arithmetic) == expected


@every_backend
def test_two_roundings_differ_from_one(backend):
    # 5 / 4 goes by way of 2.5 -> 3 and 1.5 -> 2; -5 / 4 by way of -2.5 -> -2, as the first tie goes up.
    assert requantize(backend, [5, -5], 0.25, requantize="q31-two-roundings") == [2, -1]
    assert requantize(backend, [5, -5], 0.25, requantize="q31-one-rounding") == [1, -1]
    assert requantize(backend, [3, -3], 0.5, requantize="q31-two-roundings") == [2, -1]


@every_backend
def test_coarse_multipliers(backend):
    just_over_half = 0.5 + 2**-12  # the 11th mantissa bit
    assert requantize(backend, [1], just_over_half) == [1]
    assert requantize(backend, [1], just_over_half, requantize="mantissa10") == [0]
    assert requantize(backend, [100], 0.3, requantize="shift") == [25]
    # A shift of at most 30 turns 1.25 * 2**-30 into 2**-30.
    assert requantize(backend, [2**31 - 1], 1.25 * 2**-30, requantize="multiplier-shift") == [2]
    assert requantize(backend, [-(2**31)], 1.375 * 2**-30, requantize="multiplier-shift") == [-2]
    assert requantize(backend, [-(2**31)], 1.375 * 2**-30, requantize="q31-one-rounding") == [-3]


@every_backend
def test_fully_connected_in_float64(backend):
    kernels = Kernels(Arithmetic(requantize="q31-two-roundings", fully_connected="float64"), backend=backend)
    sums = np.int32([5, -5, 2, -2, 2**31 - 1, -(2**31)])
    dense = kernels.to_integers(1, 0.25, UNIT, fully_connected=True)
    assert kernels.requantize(sums, dense).tolist() == [1, -1, 1, -1, 127, -128]
    assert kernels.requantize(sums, kernels.to_integers(1, 0.25, UNIT)).tolist() == [2, -1, 1, -1, 127, -128]


@every_backend
@pytest.mark.parametrize(("rule", "expected"), [("add", 2**-21), ("fma", 3 * 2**-23)])
def test_float_bias(backend, rule, expected):
    # 3 * (1 + 2**-23) lies halfway between two float32 values.
    kernels = Kernels(Arithmetic(float_bias=rule), backend=backend)
    assert kernels.requantize(np.int32([3]), kernels.to_floats(1, 1 + 2**-23, float_bias=-3)) == expected


def test_q31_multiplier_edges():
    fixed = FixedPoint.of([0.75, 1 - 2**-40, 2**-32, 2**-33], rounds_twice=True)
    assert fixed.multiplier.tolist() == [3 << 29, 1 << 30, 1 << 30, 0]
    assert fixed.exponent.tolist() == [0, 1, -31, 0]


@every_backend
def test_quantize(backend):
    def quantize(values, tensor, **arithmetic):
        return (
            Kernels(Arithmetic(**arithmetic), backend=backend).quantize(np.float32(values), tensor).tolist()
        )

    odd = Quantization(1.0, 3, np.uint8)
    assert quantize([-1.5, 0.5, np.nan, np.inf, -np.inf], odd) == [1, 3, 0, 255, 0]
    assert quantize([-1.5, 0.5], odd, offset="before-rounding") == [2, 4]
    # 91.5 / 61 is exactly 1.5, but float32(1 / 61) is a little small.
    assert quantize([91.5], Quantization(61.0, 0, np.int8)) == [2]
    assert quantize([91.5], Quantization(61.0, 0, np.int8), quantize="reciprocal") == [1]


def test_dynamic_range_holds_zero():
    assert dynamic_quantization(np.float32([-51, 204, np.nan])) == Quantization(1.0, 51, np.uint8)
    assert dynamic_quantization(np.float32([255, 510])) == Quantization(2.0, 0, np.uint8)
    assert dynamic_quantization(np.float32([0, 0])) == Quantization(1.0, 0, np.uint8)


def test_fma_rounds_once():
    # The product is 2**-24 * (1 - 2**-46): just under a tie, which float64 would round onto the tie.
    a, b, c = np.float32([1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23])
    assert np.float32(float(a) * float(b) + float(c)) != c
    assert fma(a, b, c) == c


@every_backend
@pytest.mark.parametrize(
    ("add", "expected"), [("fma", [0, 0, 2, -2]), ("neon", [1, -1, 3, -3]), ("q31", [1, -1, 3, -3])]
)
def test_add_ties(backend, add, expected):
    adder = Kernels(Arithmetic(add=add), backend=backend).adder(UNIT, UNIT, Quantization(2.0, 0, np.int8))
    assert adder(np.int8([1, 0, 2, -2]), np.int8([0, -1, 3, -3])).tolist() == expected


@pytest.mark.parametrize("seed", range(24))
def test_add_and_mul_are_near_the_real_result_and_unbiased(seed):
    draw = Draw(seed)
    arithmetic = draw.arithmetic()
    a, b = Quantization(0.0371, 100, np.uint8), Quantization(0.0523, -7, np.int8)
    left, right = every_value(a.dtype)[:, None], every_value(b.dtype)
    kernels = Kernels(arithmetic)
    operations = [(kernels.adder, np.add, 0.1013), (kernels.multiplier, np.multiply, 0.3307)]
    for make, real, scale in operations[: 1 if arithmetic.requantize == "shift" else 2]:
        output = Quantization(scale, 120, np.uint8)
        error = (
            output.centre(make(a, b, output)(left, right))
            - real(a.dequantize(left), b.dequantize(right)) / scale
        )
        assert np.abs(error).max() < 0.6
        assert abs(error.mean()) < 0.02


@every_backend
def test_pairs_saturate_only_for_uint8_by_int8(backend):
    def dot(arithmetic, x, weights):
        kernels, counts = Kernels(arithmetic, backend=backend), Counts()
        y = kernels.gemm(x, 0, kernels.pack_matrix(weights[:, None]), kernels.to_accumulators(), counts)
        return y.item(), counts.saturated_pairs

    x = np.full(5, 255, np.uint8)
    assert dot(PAIRS, x, np.int8([127, 127, -128, -128, 127])) == (32767 - 32768 + 255 * 127, 2)
    assert dot(PAIRS, x, np.int8([0, 127, 127, 1, 0])) == (255 * 255, 0)
    assert dot(PAIRS, x, np.int8([127, 2, 0, 0, 0])) == (32767, 1)
    assert dot(Arithmetic(), x, np.int8([127, 2, 0, 0, 0])) == (255 * 129, 0)
    assert dot(PAIRS, x, np.full(5, 255, np.uint8)) == (5 * 255 * 255, 0)
    assert dot(PAIRS, np.full(5, -128, np.int8), np.full(5, -128, np.int8)) == (5 * 128 * 128, 0)


@every_backend
def test_overflow_wraps_and_is_counted(backend):
    kernels, counts = Kernels(Arithmetic(), backend=backend), Counts()
    depth = 70_000
    weights = kernels.pack_matrix(np.tile(np.int8([127, 1, 1]), (depth, 1)))
    y = kernels.gemm(
        np.full(depth, 255, np.uint8), 0, weights, kernels.to_accumulators(bias=[0, 0, 2**31 - 1]), counts
    )
    assert y.tolist() == [255 * 127 * depth - 2**32, 255 * depth, 255 * depth - 1 - 2**31]
    assert counts.overflows == 2


@pytest.mark.parametrize("seed", range(30))
def test_conv_definition_equals_plain_loops(seed):
    draw = Draw(seed)
    groups, inputs, outputs = draw.integers(1, 3, 3)
    (height, width), (rows, columns), window, pads = draw.window(2, 2)
    (down, across), (row_step, column_step) = window["strides"], window["dilations"]
    x, zero_point = draw.values((1, height, width, groups * inputs), np.uint8), 200
    weights, weight_zero = draw.values((groups * outputs, inputs, rows, columns), np.int8), draw.one_of(0, 5)
    kernels = Kernels(PAIRS, backend="numpy")
    packed = kernels.pack_conv(weights, weight_zero, groups=groups, **window)
    y = kernels.conv(x, zero_point, packed, kernels.to_accumulators(), pads)

    for _, top, left, output in np.ndindex(y.shape):
        a, w = [], []
        for row, column, channel in itertools.product(range(rows), range(columns), range(inputs)):
            i, j = top * down + row * row_step - pads[0], left * across + column * column_step - pads[1]
            inside = 0 <= i < height and 0 <= j < width
            a.append(int(x[0, i, j, output // outputs * inputs + channel]) if inside else zero_point)
            w.append(int(weights[output, channel, row, column]))
        pairs = [int(np.dot(a[k : k + 2], w[k : k + 2])) for k in range(0, len(a), 2)]
        raw = sum(pairs) if inputs == outputs == 1 else int(np.clip(pairs, -32768, 32767).sum())
        expected = raw - zero_point * sum(w) - weight_zero * sum(a) + len(a) * zero_point * weight_zero
        assert y[0, top, left, output] == expected


@every_backend
def test_one_rounding_is_exact(backend):
    accumulators = Draw(0).random.integers(-(2**20), 2**20, 2000).tolist()
    multiplier = float(np.float32(1.1e-4))
    expected = [(value * Fraction(multiplier) + Fraction(1, 2)) // 1 for value in accumulators]
    assert requantize(backend, accumulators, multiplier, requantize="q31-one-rounding") == expected


@every_backend
def test_pools(backend):
    kernels = Kernels(Arithmetic(), backend=backend)
    x = np.int8([-5, -9, -2, -7, -3]).reshape(1, 5, 1)
    assert kernels.max_pool(x, [2], strides=[2]).ravel().tolist() == [-5, -2]
    assert kernels.max_pool(x, [2], strides=[2], ceil_mode=True).ravel().tolist() == [-5, -2, -3]
    # A last window that would start in the padding is dropped.
    assert kernels.max_pool(x, [2], strides=[2], pads=[1, 1], ceil_mode=True).ravel().tolist() == [-5, -2, -3]

    halves = np.int8([[[2, -2], [3, -3]]])
    assert kernels.global_average_pool(halves, UNIT, UNIT).tolist() == [[[2, -2]]]
    tflite = Kernels(Arithmetic(requantize="q31-two-roundings"), backend=backend)
    assert tflite.global_average_pool(halves, UNIT, UNIT).tolist() == [[[3, -3]]]
