"""The integer kernels: one device's arithmetic, on the fastest instructions that this host has.

Prepare once (`pack_*`, `to_*`, `adder`, `multiplier`, `table`) and call many times. Tensors with spatial
axes are channels-last, [batch, *spatial, channels]. Arguments that do not fit raise ArgumentError.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kernels_int8.arithmetic import Arithmetic
from kernels_int8.definitions import rounding
from kernels_int8.definitions.elementwise import Formula, add_formula, mul_formula
from kernels_int8.definitions.engine import BinaryKernel, Chain, Engine, Weights
from kernels_int8.definitions.products import Filters, accumulate
from kernels_int8.definitions.regions import Region, RegionKernel
from kernels_int8.definitions.rescaling import Epilogue, FixedPoint, device_multiplier, float_multiplier
from kernels_int8.definitions.rounding import Bounds, Quantization, Quantizer, Target, dynamic_quantization
from kernels_int8.definitions.stages import Stage, result_of
from kernels_int8.definitions.windows import ONE_TAP, Shape, Window, max_pool
from kernels_int8.errors import ArgumentError
from kernels_int8.native.engine import NativeEngine
from kernels_int8.native.selection import backend, open_engine, runs_chains, runs_regions

__all__ = ["Counts", "Epilogue", "Kernels", "Quantization", "Weights", "backend", "dynamic_quantization"]

_LARGEST_PRODUCT = 255 * 255


@dataclass
class Counts:
    """Saturation and overflow counters. Pass one to `conv`, `gemm` or `matmul`, which add to it."""

    saturated_pairs: int = 0
    overflows: int = 0  # accumulators that left the int32 range, bias included


class Kernels:
    """Safe to call from several threads. `threads` defaults to every CPU that the process may use."""

    def __init__(
        self, arithmetic: Arithmetic, threads: int | None = None, *, backend: str | None = None
    ) -> None:
        self.arithmetic = arithmetic
        self.threads = _usable_cpus() if threads is None else int(threads)
        self._backend, self._engine = backend, open_engine(backend, self.threads)

    def pack_conv(
        self,
        weights: np.ndarray,
        zero_point: ArrayLike = 0,
        *,
        groups: int = 1,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Weights:
        """`weights` is [outputs, channels / groups, *kernel], as in ONNX."""
        window = Window.of(weights.shape[2:], strides, dilations)
        outputs, per_group = weights.shape[:2]
        if groups < 1 or outputs % groups or not weights.size:
            raise ArgumentError(f"weights of shape {list(weights.shape)} do not make {groups} group(s)")
        values = self.to_channels_last(weights).reshape(groups, outputs // groups, -1)
        depthwise = per_group == 1 and outputs == groups
        return self._pack(values, zero_point, window, per_group * groups, may_saturate=not depthwise)

    def pack_matrix(self, weights: np.ndarray, zero_point: ArrayLike = 0) -> Weights:
        """`weights` is [depth, outputs]; a transposed view costs nothing."""
        if weights.ndim != 2 or not weights.size:
            raise ArgumentError(f"expected a matrix of weights, not shape {list(weights.shape)}")
        return self._pack(weights.T[None], zero_point, ONE_TAP, len(weights), may_saturate=True)

    def _pack(
        self, values: np.ndarray, zero_point: ArrayLike, window: Window, channels: int, *, may_saturate: bool
    ) -> Weights:
        zero_points = _weight_zero_points(zero_point, values.dtype, values.shape[0] * values.shape[1])
        saturates = may_saturate and self._saturates(values.dtype)
        return self._engine.pack(Filters(values, zero_points, window, channels, saturates))

    def _saturates(self, weight_type: np.dtype) -> bool:
        return self.arithmetic.accumulate == "saturate-pairs" and weight_type == np.int8

    def to_integers(
        self,
        input_scale: float,
        weight_scale: ArrayLike,
        output: Quantization,
        *,
        bias: ArrayLike | None = None,
        bounds: Bounds | None = None,
        fully_connected: bool = False,
        batched: bool = False,
    ) -> Epilogue:
        """Adds the int32 bias, requantizes, and clamps to `bounds`, which are quantized values.

        Set `fully_connected` for MatMul and Gemm, which requantize as `Arithmetic.fully_connected` says,
        and `batched` too if the second factor is no constant matrix: LiteRT does not scale that in float64.
        """
        product = _scale_product(input_scale, weight_scale)
        biases, target = _optional(bias, np.int32), Target.of(output, self.arithmetic, bounds)
        if fully_connected and not batched and self.arithmetic.fully_connected == "float64":
            return Epilogue.precise(biases, product / np.float32(output.scale), target)
        if fully_connected and product.size == 1:  # TFLite Micro multiplies these two scales in float32
            product = product.astype(np.float32).astype(np.float64)
        return Epilogue(biases, device_multiplier(self.arithmetic, product, output.scale), target)

    def to_floats(
        self,
        input_scale: float,
        weight_scale: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        float_bias: ArrayLike | None = None,
    ) -> Epilogue:
        """`float32(accumulator + bias) * (input_scale * weight_scale) + float_bias`."""
        product = _scale_product(input_scale, weight_scale).astype(np.float32)
        multiplier, fused = float_multiplier(self.arithmetic, product), self.arithmetic.float_bias == "fma"
        return Epilogue(_optional(bias, np.int32), multiplier, None, _optional(float_bias, np.float32), fused)

    def to_accumulators(self, *, bias: ArrayLike | None = None) -> Epilogue:
        return Epilogue(_optional(bias, np.int32))

    def conv(
        self,
        x: np.ndarray,
        zero_point: int,
        weights: Weights,
        epilogue: Epilogue,
        pads: Sequence[int] | None = None,
        counts: Counts | None = None,
    ) -> np.ndarray:
        """[batch, *spatial, channels] to [batch, *output, outputs]. `pads` is in ONNX's order."""
        filters, zero_point = weights.filters, int(zero_point)
        rounding.check_zero_point(zero_point, x.dtype)
        pads = _pads(pads, filters.window)
        filters.window.output_shape(x.shape[1:-1], pads)
        if (channels := x.shape[-1]) != filters.channels:
            raise ArgumentError(f"the input has {channels} channels and the weights take {filters.channels}")
        _check_epilogue(epilogue, filters.outputs)
        x = np.ascontiguousarray(x)
        if counts is not None:
            if filters.pairs_saturate and x.dtype == np.uint8:
                counts.saturated_pairs += self._engine.count_saturated(x, zero_point, weights, pads)
            counts.overflows += _count_overflows(x, zero_point, filters, pads, epilogue)
        return self._engine.convolve(x, zero_point, weights, pads, epilogue)

    def gemm(
        self,
        x: np.ndarray,
        zero_point: int,
        weights: Weights,
        epilogue: Epilogue,
        counts: Counts | None = None,
    ) -> np.ndarray:
        """[..., depth] to [..., outputs]."""
        if x.shape[-1:] != (weights.filters.channels,):
            raise ArgumentError(f"cannot multiply shape {list(x.shape)} by {weights.filters.channels} rows")
        shape = (*x.shape[:-1], weights.filters.outputs)
        if not x.size:
            return np.empty(shape, epilogue.dtype)
        rows = x.reshape(1, -1, x.shape[-1])
        return self.conv(rows, zero_point, weights, epilogue, None, counts).reshape(shape)

    def matmul(
        self,
        a: np.ndarray,
        a_zero_point: int,
        b: np.ndarray,
        b_zero_point: ArrayLike,
        epilogue: Epilogue,
        counts: Counts | None = None,
    ) -> np.ndarray:
        """[..., rows, depth] by [..., depth, columns], broadcast as NumPy does. Packs `b` on each call."""
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            raise ArgumentError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        if a.shape[:-2] != b.shape[:-2]:
            a, b = broadcast(a, b, kept_axes=2)
        shape = (*a.shape[:-1], b.shape[-1])
        zero_points = _weight_zero_points(b_zero_point, b.dtype, shape[-1])
        rounding.check_zero_point(a_zero_point, a.dtype)
        _check_epilogue(epilogue, shape[-1])
        if not (a.size and b.size):
            return epilogue(np.zeros(shape, np.int32))
        a, b = _bytes(a).reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])
        saturate = self._saturates(b.dtype)
        if counts is None or not (saturate or _may_overflow(a.shape[-1] * _LARGEST_PRODUCT, epilogue)):
            y = self._engine.matmul(a, int(a_zero_point), b, zero_points, saturate, epilogue)
            return y.reshape(shape)
        products = [
            self.gemm(left, a_zero_point, self.pack_matrix(right, zero_points), epilogue, counts)
            for left, right in zip(a, b, strict=True)
        ]
        return np.stack(products).reshape(shape)

    def chain(self, stages: Sequence[Stage], shape: Shape, dtype: DTypeLike) -> Chain:
        """A function that runs the stages in one native call. Their sums are exact under any arithmetic.

        It takes a C-contiguous array of `dtype`, and reads it as channels-last `shape`.
        """
        result = shape, dtype
        for stage in stages:
            result = result_of(stage, result[0])
        if 0 in result[0]:
            return lambda _: np.empty(*result)
        engine = self._engine if runs_chains(self._backend) else Engine()
        return engine.chain(stages, shape, np.dtype(dtype))

    @property
    def is_native(self) -> bool:
        return isinstance(self._engine, NativeEngine)

    def region(self, region: Region) -> RegionKernel:
        """A function that runs the region in one native call. Each op must have run alone on these shapes."""
        if runs_regions(self._backend):
            return self._engine.region(region)
        return Engine.region(self._engine, region)

    def requantize(self, accumulators: np.ndarray, epilogue: Epilogue) -> np.ndarray:
        """Applies bias, scaling and clamping to int32 [..., channels]."""
        accumulators = _tensor(accumulators, np.int32)
        if not accumulators.ndim:
            raise ArgumentError("accumulators need a channel axis")
        _check_epilogue(epilogue, accumulators.shape[-1])
        return self._engine.requantize(accumulators, epilogue)

    def quantize(self, x: np.ndarray, output: Quantization, bounds: Bounds | None = None) -> np.ndarray:
        return self._engine.quantize(_tensor(x, np.float32), Quantizer.of(output, self.arithmetic, bounds))

    def dequantize(self, x: np.ndarray, source: Quantization) -> np.ndarray:
        return self._engine.dequantize(_tensor(x, source.dtype), source)

    def adder(
        self, a: Quantization, b: Quantization, output: Quantization, bounds: Bounds | None = None
    ) -> BinaryKernel:
        """A function that adds two tensors, broadcast as NumPy does."""
        return self._binary(add_formula(self.arithmetic, a, b, output, bounds), a, b, output)

    def multiplier(
        self, a: Quantization, b: Quantization, output: Quantization, bounds: Bounds | None = None
    ) -> BinaryKernel:
        """A function that multiplies two tensors, broadcast as NumPy does."""
        return self._binary(mul_formula(self.arithmetic, a, b, output, bounds), a, b, output)

    def _binary(
        self, formula: Formula, first: Quantization, second: Quantization, output: Quantization
    ) -> BinaryKernel:
        kernel = self._engine.binary(formula, *(np.dtype(tensor.dtype) for tensor in (first, second, output)))

        def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            if a.shape != b.shape:
                a, b = broadcast(a, b)
            return kernel(_tensor(a, first.dtype), _tensor(b, second.dtype))

        return run

    def table(
        self,
        source: Quantization,
        output: Quantization,
        function: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> np.ndarray:
        """quantize(function(dequantize(q))) for `lookup`. The default function requantizes."""
        real = function(source.dequantize(rounding.every_value(source.dtype)))
        return self.quantize(real.astype(np.float32), output)

    def lookup(self, x: np.ndarray, table: np.ndarray) -> np.ndarray:
        """`table` holds 256 8-bit values and is indexed by the input's byte, so int8 -1 reads entry 255."""
        if table.shape != (256,):
            raise ArgumentError(f"a table must have 256 entries, not shape {list(table.shape)}")
        return self._engine.lookup(_bytes(x), _bytes(table))

    def max_pool(
        self,
        x: np.ndarray,
        kernel: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        ceil_mode: bool = False,
    ) -> np.ndarray:
        window = Window.of(kernel, strides, dilations)
        pads = _pads(pads, window)
        if ceil_mode:
            pads = window.ceil_pads(x.shape[1:-1], pads)
        window.output_shape(x.shape[1:-1], pads)
        if x.dtype in (np.uint16, np.int16):  # the native kernel takes only bytes
            return max_pool(x, window, pads)
        return self._engine.max_pool(_bytes(x), window, pads)

    def global_average_pool(self, x: np.ndarray, source: Quantization, output: Quantization) -> np.ndarray:
        """[batch, *spatial, channels] to the same rank with every spatial axis 1."""
        count = math.prod(x.shape[1:-1])
        if x.ndim < 3 or not 0 < count < 2**23:
            raise ArgumentError(f"cannot average over the spatial axes of shape {list(x.shape)}")
        sums = self._engine.sum_rows(_tensor(x, source.dtype).reshape(len(x), count, x.shape[-1]))
        sums = sums.reshape(len(x), *[1] * (x.ndim - 2), x.shape[-1])
        arithmetic = self.arithmetic
        if arithmetic.requantize.startswith("q31") and source == output:
            return rounding.divide_ties_away(sums, count).astype(x.dtype)  # TFLite averages the stored values
        return self._engine.requantize(sums, _averaging(arithmetic, source, output, count))

    def to_channels_last(self, x: np.ndarray) -> np.ndarray:
        """[batch, channels, *spatial] to a contiguous [batch, *spatial, channels], of any type."""
        batch, channels, *spatial = x.shape
        planes = _tensor(x, x.dtype).reshape(batch, channels, math.prod(spatial))
        return self._engine.transpose(planes).reshape(batch, *spatial, channels)

    def to_channels_first(self, x: np.ndarray) -> np.ndarray:
        """[batch, *spatial, channels] to a contiguous [batch, channels, *spatial], of any type."""
        batch, *spatial, channels = x.shape
        pixels = _tensor(x, x.dtype).reshape(batch, math.prod(spatial), channels)
        return self._engine.transpose(pixels).reshape(batch, channels, *spatial)


def broadcast(*arrays: np.ndarray, kept_axes: int = 0) -> list[np.ndarray]:
    """Views of one shape, except in the last `kept_axes` axes."""
    try:
        shape = np.broadcast_shapes(*(x.shape[: x.ndim - kept_axes] for x in arrays))
    except ValueError:
        raise ArgumentError(f"cannot broadcast shapes {[list(x.shape) for x in arrays]}") from None
    return [np.broadcast_to(x, shape + x.shape[x.ndim - kept_axes :]) for x in arrays]


def may_count(dtype: np.dtype, weights: Weights, epilogue: Epilogue) -> bool:
    """Whether any input of this type can add to a layer's `Counts`."""
    saturates = weights.filters.pairs_saturate and weights.can_saturate and dtype == np.uint8
    return saturates or _layer_may_overflow(weights.filters, epilogue)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _may_overflow(reach: np.ndarray | int, epilogue: Epilogue) -> bool:
    """Whether int32 can overflow if |exact sum| <= reach. 16-bit saturation can at most double that."""
    bias = 0 if epilogue.bias is None else np.abs(epilogue.bias.astype(np.int64))
    return bool(np.max(2 * reach + bias) >= 2**31)


def _layer_may_overflow(filters: Filters, epilogue: Epilogue) -> bool:
    depth = filters.values.shape[2]
    return _may_overflow(depth * _LARGEST_PRODUCT, epilogue) and _may_overflow(filters.reach, epilogue)


def _count_overflows(
    x: np.ndarray, zero_point: int, filters: Filters, pads: Shape, epilogue: Epilogue
) -> int:
    if not _layer_may_overflow(filters, epilogue):
        return 0
    totals = accumulate(x, zero_point, filters, pads)[0] + (0 if epilogue.bias is None else epilogue.bias)
    return int(np.count_nonzero(totals != totals.astype(np.int32)))


def _weight_zero_points(zero_point: ArrayLike, dtype: np.dtype, channels: int) -> np.ndarray:
    zero_points = _vector(zero_point, np.int32)
    _check_length("weight zero points", zero_points, channels)
    for value in set(zero_points.tolist()):
        rounding.check_zero_point(value, dtype)
    return zero_points


def _pads(pads: Sequence[int] | None, window: Window) -> Shape:
    return tuple(pads) if pads else (0, 0) * len(window.kernel)


def _tensor(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if x.dtype != dtype:
        raise ArgumentError(f"expected {np.dtype(dtype)} values, not {x.dtype}")
    return np.asarray(x, order="C") if x.flags.aligned else x.copy()


def _bytes(x: np.ndarray) -> np.ndarray:
    rounding.limits(x.dtype)
    return np.asarray(x, order="C")


def _vector(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    return np.array(values, dtype).reshape(-1)


def _optional(values: ArrayLike | None, dtype: DTypeLike) -> np.ndarray | None:
    return None if values is None else _vector(values, dtype)


def _scale_product(input_scale: float, weight_scale: ArrayLike) -> np.ndarray:
    """input_scale * weight_scale in float64, which holds the product of two float32 values exactly."""
    product = _vector(weight_scale, np.float32).astype(np.float64) * np.float32(input_scale)
    if not (product.size and input_scale > 0 and product.min() > 0 and product.max() < np.inf):
        raise ArgumentError("scales must be positive and finite")
    return product


def _check_length(name: str, values: np.ndarray | None, channels: int) -> None:
    if values is not None and values.size not in (1, channels):
        raise ArgumentError(f"there are {values.size} {name} for {channels} output channels")


def _check_epilogue(epilogue: Epilogue, channels: int) -> None:
    _check_length("biases", epilogue.bias, channels)
    _check_length("biases", epilogue.float_bias, channels)
    scales = epilogue.multiplier
    _check_length("weight scales", scales.multiplier if isinstance(scales, FixedPoint) else scales, channels)


@lru_cache(maxsize=256)
def _averaging(arithmetic: Arithmetic, source: Quantization, output: Quantization, count: int) -> Epilogue:
    """From the sums of `count` stored values to their mean."""
    if arithmetic.requantize == "shift":  # a shift alone cannot divide by an arbitrary count
        arithmetic = replace(arithmetic, requantize="multiplier-shift")
    divisor = float(np.float32(output.scale) * np.float32(count))
    multiplier = device_multiplier(arithmetic, _scale_product(source.scale, 1), divisor)
    return Epilogue(_vector(-count * source.zero_point, np.int32), multiplier, Target.of(output, arithmetic))
