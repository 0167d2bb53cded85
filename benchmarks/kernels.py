"""Times our GEMM, convolution and depthwise kernels beside ONNX Runtime's, on layers of real models.

    python benchmarks/kernels.py [--threads 1 2] [--only TEXT] [--rounds N]

Both sides take uint8 channels-last input and int8 per-channel weights packed beforehand, requantize to
uint8, and must give the same bytes. ONNX Runtime runs one node into a bound output, with no transposes.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from kernels_int8.arithmetic import Arithmetic
from kernels_int8.kernels import Kernels, Quantization, backend
from kernels_int8.native.selection import available_backends

INPUT = Quantization(0.02, 114, np.uint8)
OUTPUT = Quantization(0.05, 120, np.uint8)
BURST_SECONDS = 0.03


@dataclass(frozen=True)
class Layer:
    kind: str  # "gemm", "conv" or "depthwise"
    model: str
    spatial: tuple[int, ...]  # of the input; a GEMM's rows
    channels: int
    outputs: int
    kernel: int = 1
    stride: int = 1

    @property
    def depth(self) -> int:
        return self.kernel**2 * (1 if self.kind == "depthwise" else self.channels)

    @property
    def multiply_adds(self) -> int:
        return math.prod(-(-size // self.stride) for size in self.spatial) * self.outputs * self.depth

    def __str__(self) -> str:
        window = "" if self.kind == "gemm" else f" k{self.kernel} s{self.stride}"
        size = "x".join(map(str, self.spatial))
        return f"{self.kind:<9} {self.model:<8} {size} {self.channels}>{self.outputs}{window}"


LAYERS = (
    Layer("gemm", "BERT", (128,), 768, 768),
    Layer("gemm", "BERT", (128,), 768, 3072),
    Layer("gemm", "BERT", (128,), 3072, 768),
    Layer("gemm", "BERT", (16,), 768, 3072),
    Layer("gemm", "MiniLM", (128,), 384, 1536),
    Layer("gemm", "ResNet", (1,), 2048, 1000),
    Layer("conv", "ResNet", (224, 224), 3, 64, 7, 2),
    Layer("conv", "ResNet", (56, 56), 64, 64, 3),
    Layer("conv", "ResNet", (56, 56), 64, 128, 3, 2),
    Layer("conv", "ResNet", (28, 28), 128, 128, 3),
    Layer("conv", "ResNet", (14, 14), 256, 256, 3),
    Layer("conv", "ResNet", (7, 7), 512, 512, 3),
    Layer("conv", "ResNet", (56, 56), 64, 256),
    Layer("conv", "ResNet", (14, 14), 1024, 256),
    Layer("conv", "ResNet", (7, 7), 512, 2048),
    Layer("conv", "YOLOX", (208, 208), 12, 16, 3),
    Layer("conv", "YOLOX", (52, 52), 32, 32),
    Layer("conv", "YOLOX", (26, 26), 64, 64),
    Layer("conv", "OCR", (48, 320), 3, 16, 3, 2),
    Layer("conv", "OCR", (12, 80), 240, 240),
    Layer("depthwise", "YOLOX", (208, 208), 16, 16, 3, 2),
    Layer("depthwise", "YOLOX", (52, 52), 64, 64, 3),
    Layer("depthwise", "YOLOX", (26, 26), 128, 128, 3, 2),
    Layer("depthwise", "YOLOX", (13, 13), 128, 128, 3),
    Layer("depthwise", "OCR", (24, 160), 32, 32, 3),
    Layer("depthwise", "OCR", (12, 80), 240, 240, 5),
)


@dataclass(frozen=True)
class Timing:
    layer: Layer
    threads: int
    ours: float  # seconds a call
    theirs: float

    @property
    def speed(self) -> float:
        """Ours as a multiple of ONNX Runtime's."""
        return self.theirs / self.ours


class Operands:
    """One layer's random input and parameters, and a way to run them on either side."""

    def __init__(self, layer: Layer) -> None:
        random = np.random.default_rng(0)
        self.layer, self.groups = layer, layer.channels if layer.kind == "depthwise" else 1
        self.x = random.integers(0, 256, (1, *layer.spatial, layer.channels), np.uint8)
        filters = (layer.outputs, layer.channels // self.groups, layer.kernel, layer.kernel)
        shape = (layer.channels, layer.outputs) if layer.kind == "gemm" else filters
        self.weights = random.integers(-127, 128, shape, np.int8)
        self.scales = (random.uniform(0.01, 0.02, layer.outputs) / math.sqrt(layer.depth)).astype(np.float32)
        self.bias = None if layer.kind == "gemm" else random.integers(-999, 999, layer.outputs, np.int32)
        self.strides, self.pads = [layer.stride] * 2, [layer.kernel // 2] * 4

    def ours(self, kernels: Kernels) -> Callable[[], np.ndarray]:
        epilogue = kernels.to_integers(INPUT.scale, self.scales, OUTPUT, bias=self.bias)
        if self.layer.kind == "gemm":
            matrix = kernels.pack_matrix(self.weights)
            return lambda: kernels.gemm(self.x, INPUT.zero_point, matrix, epilogue)
        filters = kernels.pack_conv(self.weights, groups=self.groups, strides=self.strides)
        return lambda: kernels.conv(self.x, INPUT.zero_point, filters, epilogue, self.pads)

    def theirs(self, threads: int, y: np.ndarray) -> Callable[[], None]:
        """Writes into `y`. The session and its spinning threads end when the result is dropped."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(self._model(), options, providers=["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_cpu_input("x", self.x)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return lambda: session.run_with_iobinding(binding)

    def _model(self) -> bytes:
        constants = {
            "x_scale": np.float32(INPUT.scale),
            "x_zero": np.uint8(INPUT.zero_point),
            "w": self.weights,
            "w_scale": self.scales,
            "w_zero": np.zeros(self.layer.outputs, np.int8),
            "y_scale": np.float32(OUTPUT.scale),
            "y_zero": np.uint8(OUTPUT.zero_point),
        }
        if self.bias is None:
            node = helper.make_node("QLinearMatMul", ["x", *constants], ["y"])
        else:
            constants["bias"] = self.bias
            window: dict[str, Any] = {
                "group": self.groups,
                "strides": self.strides,
                "pads": self.pads,
                "channels_last": 1,
            }
            node = helper.make_node("QLinearConv", ["x", *constants], ["y"], domain="com.microsoft", **window)
        graph = helper.make_graph(
            [node],
            "layer",
            [helper.make_tensor_value_info("x", TensorProto.UINT8, self.x.shape)],
            [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
            [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
        )
        opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def fastest_call(run: Callable[[], object]) -> float:
    """The least time of a call within one burst: other load on the machine only ever adds time."""
    best, now = math.inf, time.perf_counter()
    deadline = now + BURST_SECONDS
    while now < deadline:
        run()
        before, now = now, time.perf_counter()
        best = min(best, now - before)
    return best


def host_arithmetic() -> Arithmetic:
    """Whichever accumulation ONNX Runtime has on this CPU."""
    operands = Operands(Layer("gemm", "", (8,), 64, 64))
    exact = operands.ours(Kernels(Arithmetic()))()
    theirs = np.empty_like(exact)
    operands.theirs(1, theirs)()
    return Arithmetic() if np.array_equal(exact, theirs) else Arithmetic(accumulate="saturate-pairs")


def core_peak() -> float:
    """Multiply-adds a second of one core, running the backend's dot product on registers alone."""
    import _kernels_int8

    arguments = available_backends().index(backend()), 1, 20_000
    return _kernels_int8.peak(*arguments) / fastest_call(lambda: _kernels_int8.peak(*arguments))


def measure(layer: Layer, arithmetic: Arithmetic, threads: int, rounds: int) -> Timing:
    operands = Operands(layer)
    run = operands.ours(Kernels(arithmetic, threads))
    y = np.empty_like(run())
    bursts = [(fastest_call(run), fastest_call(operands.theirs(threads, y))) for _ in range(rounds)]
    if not np.array_equal(run(), y):
        raise SystemExit(f"{layer}: our result differs from ONNX Runtime's")
    return Timing(layer, threads, *map(min, zip(*bursts, strict=True)))


def print_table(timings: Sequence[Timing], threads: int, peak: float) -> None:
    title = f"{threads} thread(s), peak {threads * peak / 1e9:.0f} G multiply-adds/s"
    print(f"\n{title:<44}{'ours us':>9}{'ORT us':>9}{'speed':>7}{'of peak':>9}")
    by_kind: dict[str, list[tuple[float, float]]] = {}
    for timing in timings:
        share = timing.layer.multiply_adds / timing.ours / (peak * threads)
        by_kind.setdefault(timing.layer.kind, []).append((timing.speed, share))
        times = f"{timing.ours * 1e6:9.0f}{timing.theirs * 1e6:9.0f}"
        print(f"{timing.layer!s:<44}{times}{timing.speed:7.2f}{share:9.0%}")
    by_kind["all"] = [row for rows in by_kind.values() for row in rows]
    for kind, rows in by_kind.items():
        speed, share = map(statistics.geometric_mean, zip(*rows, strict=True))
        print(f"{'geometric mean, ' + kind:<62}{speed:7.2f}{share:9.0%}", flush=True)


def main(argv: Sequence[str] | None = None) -> list[Timing]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", help="only the layers whose row holds this text")
    parser.add_argument("--rounds", type=int, default=10, help="bursts of each side, taken in turn")
    options = parser.parse_args(argv)
    layers = [layer for layer in LAYERS if options.only in str(layer)]
    if backend() == "numpy" or not layers:
        parser.error("the native kernels are not in use" if layers else f"no layer matches {options.only!r}")

    arithmetic = host_arithmetic()
    print(f"{backend()} kernels beside ONNX Runtime {ort.__version__}, {arithmetic.accumulate} accumulation")
    timings: list[Timing] = []
    for threads in options.threads:
        peak, measured = 0.0, []
        for layer in layers:
            measured.append(measure(layer, arithmetic, threads, options.rounds))
            peak = max(peak, core_peak())  # throughout, as the clock rate wanders
        print_table(measured, threads, peak)
        timings += measured
    return timings


if __name__ == "__main__":
    main()
