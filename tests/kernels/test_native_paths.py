"""Every native path that this host can run equals the NumPy definition, under every arithmetic."""

import os
from dataclasses import astuple

import numpy as np
import pytest
from kernel_cases import compare_with_numpy, native_backends

from kernels_int8.definitions.rounding import every_value
from kernels_int8.kernels import Counts, backend
from kernels_int8.native.selection import available_backends


@pytest.mark.skipif(os.environ.get("QUANTIZE_REQUIRE_NATIVE") != "1", reason="a compiler is optional")
def test_native_kernels_are_installed():
    assert available_backends() != ["numpy"]
    assert backend() != "numpy"


@pytest.mark.parametrize("name", available_backends())
def test_self_check_accepts_each_backend(name):
    assert backend(name) == name


def convolve(kernels, draw, groups, inputs, outputs, rank, longest):
    spatial, kernel, window, pads = draw.window(rank, longest)
    x = draw.values((draw.one_of(1, 2), *spatial, groups * inputs), draw.dtype())
    weights = kernels.pack_conv(*draw.weights((groups * outputs, inputs, *kernel)), groups=groups, **window)
    epilogue = draw.epilogue(kernels, groups * outputs, 8000 * int(np.sqrt(inputs * np.prod(kernel))))
    counts = Counts()
    return kernels.conv(x, draw.zero_point(x.dtype), weights, epilogue, pads, counts), astuple(counts)


@native_backends
def test_conv(backend):
    def case(kernels, draw):
        rank = draw.one_of(1, 2, 2, 3)
        inputs = draw.one_of(1, 2, 3, 4, 5, 8, 12, 17)
        return convolve(kernels, draw, draw.one_of(1, 1, 2, 3), inputs, draw.size(), rank, 24 // rank**2 + 1)

    compare_with_numpy(backend, 120, case)


@native_backends
def test_depthwise(backend):
    def case(kernels, draw):
        rank = draw.one_of(1, 2, 2, 3)
        return convolve(kernels, draw, draw.size(), 1, 1, rank, {1: 300, 2: 12, 3: 3}[rank])

    compare_with_numpy(backend, 120, case)


@native_backends
def test_layers_large_enough_for_several_threads(backend):
    def case(kernels, draw):
        shape = draw.one_of((1, 16, 70, 2, 40), (1, 24, 300, 1, 20), (2, 3, 16, 2, 60), (72, 1, 1, 2, 70))
        return convolve(kernels, draw, *shape)

    compare_with_numpy(backend, 16, case)


@native_backends
def test_gemm(backend):
    def case(kernels, draw):
        rows, depth, outputs = draw.one_of(draw.size(), 250), draw.size(), draw.size()
        values, zero_point = draw.weights((outputs, depth))
        weights = kernels.pack_matrix(draw.one_of(values.T, values.T.copy()), zero_point)
        x, counts = draw.values((rows, depth), draw.dtype()), Counts()
        epilogue = draw.epilogue(kernels, outputs, 8000 * int(np.sqrt(depth)))
        return kernels.gemm(x, draw.zero_point(x.dtype), weights, epilogue, counts), astuple(counts)

    compare_with_numpy(backend, 120, case)


@native_backends
def test_matmul(backend):
    def case(kernels, draw):
        rows, depth, columns = draw.size(), draw.size(), draw.size()
        a = draw.values((*draw.one_of((), (2, 1), (2, 3)), rows, depth), draw.dtype())
        b = draw.values((*draw.one_of((), (3,), (2, 3)), columns, depth), draw.dtype()).mT
        b_zero_point = draw.one_of(0, draw.values(1, b.dtype), draw.values(columns, b.dtype))
        epilogue, counts = draw.epilogue(kernels, columns, 50_000), draw.one_of(None, None, Counts())
        y = kernels.matmul(
            a, draw.zero_point(a.dtype), draw.one_of(b, b.copy()), b_zero_point, epilogue, counts
        )
        return y, astuple(counts or Counts())

    compare_with_numpy(backend, 40, case)


@native_backends
def test_requantize_at_every_magnitude(backend):
    def case(kernels, draw):
        (bits,), channels = draw.integers(0, 31, 1), draw.size()
        accumulators = draw.values((draw.size(), channels), np.int32) >> draw.one_of(0, 31 - bits, 31 - bits)
        output = draw.quantization(draw.one_of(1, 1, 1, 2**-12, 2**12))
        scales = draw.scales(channels, 2.0 ** (6 - bits))
        extreme = kernels.to_integers(1, scales, output, fully_connected=draw.one_of(False, True))
        usual = draw.epilogue(kernels, channels, 2 ** min(bits, 30))
        return kernels.requantize(accumulators, extreme), kernels.requantize(accumulators, usual)

    compare_with_numpy(backend, 250, case)


@native_backends
def test_quantize_and_dequantize(backend):
    special = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0, 1e-45, 2**31, -(2**31)], np.float32)

    def case(kernels, draw):
        tensor, count = draw.quantization(0.1), draw.one_of(draw.size(), 20_001)
        ties = (np.array(draw.integers(-300, 300, count), np.float32) + 0.5) * np.float32(tensor.scale)
        x = np.concatenate([special, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        stored = draw.values(4 * count + 1, tensor.dtype)
        return kernels.quantize(x, tensor, draw.bounds(tensor.dtype)), kernels.dequantize(stored, tensor)

    compare_with_numpy(backend, 50, case)


@native_backends
def test_add_and_mul_on_every_pair_of_values(backend):
    def case(kernels, draw):
        a, b = draw.quantization(), draw.quantization(draw.one_of(1, 1, 1, 1e-5, 500))
        total, product = draw.quantization(draw.one_of(2, 2, 2, 1e-4, 1e4)), draw.quantization(64 * b.scale)
        left, right = every_value(a.dtype)[:, None], every_value(b.dtype)
        add = kernels.adder(a, b, total, draw.bounds(total.dtype))
        multiply = kernels.multiplier(a, b, product, draw.bounds(product.dtype))
        return add(left, right), multiply(left, right), add(left[: draw.size()], right[3])

    compare_with_numpy(backend, 60, case)


@native_backends
def test_lookup(backend):
    def case(kernels, draw):
        x = draw.values(draw.one_of(draw.size(), 150_001), draw.dtype())
        return (kernels.lookup(x, draw.values(256, draw.dtype())),)

    compare_with_numpy(backend, 20, case)


@native_backends
def test_pools(backend):
    def case(kernels, draw):
        rank = draw.one_of(1, 2, 2, 3)
        spatial, kernel, window, pads = draw.window(rank, 40 // rank**2)
        source = draw.quantization()
        x = draw.values((draw.one_of(1, 2), *spatial, draw.size()), source.dtype)
        largest = kernels.max_pool(x, kernel, pads=pads, ceil_mode=draw.one_of(False, True), **window)
        return largest, kernels.global_average_pool(x, source, draw.one_of(source, draw.quantization()))

    compare_with_numpy(backend, 80, case)


@native_backends
def test_layout_changes(backend):
    def case(kernels, draw):
        shape = (draw.one_of(1, 3), draw.size(), draw.size(), draw.one_of(1, 3, 7))
        x = draw.values(shape, np.uint8).astype(draw.one_of(np.uint8, np.int8, np.float32, np.int64))
        return kernels.to_channels_last(x), kernels.to_channels_first(x)

    compare_with_numpy(backend, 80, case)
