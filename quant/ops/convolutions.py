"""Conv and ConvTranspose as layers. A patch is the window of the input that one output position reads."""

import math
from functools import cached_property

import numpy as np

from quant.graph.values import attribute
from quant.ops.layers import Layer


class Conv(Layer):
    is_convolution, weight_axis, is_regular = True, 0, True

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    def positions(self, data_shape: tuple[int, ...]) -> int:
        return data_shape[0] * math.prod(self._geometry(data_shape[2:])[1])

    def patches(self, data: np.ndarray, picks: np.ndarray, zero: float = 0) -> np.ndarray:
        pads, out_sizes = self._geometry(data.shape[2:])
        image, *corners = np.unravel_index(picks, (len(data), *out_sizes))
        place, is_padding = image[None], np.zeros((self.taps, len(picks)), bool)
        axes = zip(corners, self._reaches, self._steps, pads, data.shape[2:], strict=True)
        for corner, reach, (stride, _), (before, _), size in axes:
            at = corner * stride - before + reach[:, None]
            is_padding |= (at < 0) | (at >= size)
            place = place * size + at
        planes = data.swapaxes(0, 1).reshape(data.shape[1], -1)
        picked = planes.take(place, 1, mode="clip")  # [channels, taps, picks]
        if is_padding.any():
            np.copyto(picked, zero, "unsafe", is_padding)
        # The picks stay the fastest axis in memory: NumPy is slow along a short one, such as a few taps.
        grouped = picked.reshape(self.groups, self.shape[1], self.taps, len(picks)).swapaxes(1, 2)
        return grouped.reshape(self.groups, self.taps * self.shape[1], len(picks)).mT

    @cached_property
    def _reaches(self) -> list[np.ndarray]:
        """For each spatial axis, how far each tap is from the window's corner."""
        taps = np.unravel_index(np.arange(self.taps), self.shape[2:])
        return [tap * dilation for tap, (_, dilation) in zip(taps, self._steps, strict=True)]

    @cached_property
    def _steps(self) -> list[tuple[int, int]]:
        """Each spatial axis's stride and dilation."""
        ones = [1] * (len(self.shape) - 2)
        strides, dilations = (self.node.attributes.get_ints(name, ones) for name in ("strides", "dilations"))
        return list(zip(strides, dilations, strict=True))

    def _geometry(self, sizes: tuple[int, ...]) -> tuple[list[tuple[int, int]], list[int]]:
        """Each spatial axis's padding and output size."""
        explicit = self.node.attributes.get_ints("pads", [0] * 2 * len(sizes))
        auto_pad = self.node.attributes.get_string("auto_pad", "NOTSET")
        pads, out_sizes = [], []
        for axis, (size, (stride, dilation)) in enumerate(zip(sizes, self._steps, strict=True)):
            reach = (self.shape[2 + axis] - 1) * dilation + 1
            before, after = explicit[axis], explicit[axis + len(sizes)]
            if auto_pad.startswith("SAME"):
                total = max(0, (math.ceil(size / stride) - 1) * stride + reach - size)
                before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
                after = total - before
            pads.append((before, after))
            out_sizes.append((size + before + after - reach) // stride + 1)
        return pads, out_sizes


class ConvTranspose(Layer):
    """Its weight is [inputs, a group's outputs, *kernel]. Groups share scales, so they count as one."""

    is_convolution, weight_axis = True, 1

    @property
    def outputs(self) -> int:
        return int(self.shape[1] * attribute(self.node, "group", 1))

    def multiply_adds(self, output_size: int, data_size: int | None = None) -> int:
        if data_size is None:
            strides = math.prod(attribute(self.node, "strides", ()))
            return math.prod(self.shape) * output_size // (self.outputs * strides)
        return math.prod(self.shape) * max(1, data_size // self.shape[0])

    def scaled_weight(self, gain: np.ndarray) -> np.ndarray:
        groups = len(gain) // self.shape[1]
        by_group = self.float_weight().reshape(groups, -1, self.shape[1], self.taps)  # [group, in, out, taps]
        return (by_group * gain.reshape(groups, 1, -1, 1)).reshape(self.shape)
