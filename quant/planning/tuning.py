"""Measures a profile's costs on this host, for `--tune`."""

import time

import numpy as np
import onnx
import onnx_ir as ir

from quant.devices.profile import Costs
from quant.graph.workspace import Workspace

_SIDE, _REPEATS, _RUNS = 52, 6, 15


def measure_costs(workspace: Workspace) -> Costs:
    """Each figure is the time of a short chain of like nodes in ONNX Runtime, per unit of work."""

    def chain(step: str, dtype: str, channels: int = 64, weight: tuple[int, ...] = (1,)) -> float:
        return _time_chain(workspace, step, dtype, channels, weight)

    conv = "{y} = Conv<group=%d, pads=[1,1,1,1]>({x}, w)"
    integer_conv = "{y} = QLinearConv<group=%d, pads=[1,1,1,1]>({x}, s, z, q, s, qz, s, z)"
    dense, depthwise, narrow = (64, 64, 3, 3), (64, 1, 3, 3), (6, 6, 3, 3)
    crossing = "{y}f = DequantizeLinear({x}, s, z) {y}g = Sum({y}f) {y} = QuantizeLinear({y}g, s, z)"
    return Costs(
        float_mac=chain(conv % 1, "float", weight=dense) / (64 * 9),
        int_mac=chain(integer_conv % 1, "uint8", weight=dense) / (64 * 9),
        float_depthwise_mac=chain(conv % 64, "float", weight=depthwise) / 9,
        int_depthwise_mac=chain(integer_conv % 64, "uint8", weight=depthwise) / 9,
        int_narrow_mac=chain(integer_conv % 1, "uint8", 6, narrow) / (6 * 9),
        float_element=chain("{y} = Sigmoid({x})", "float"),
        int_element=chain("{y} = com.microsoft.QLinearMul({x}, s, z, {x}, s, z, s, z)", "uint8"),
        crossing_element=chain(crossing, "uint8"),
    )


def _time_chain(workspace: Workspace, step: str, dtype: str, channels: int, weight: tuple[int, ...]) -> float:
    """Nanoseconds for one element of one step's output."""
    shape = [1, channels, _SIDE, _SIDE]
    steps = " ".join(step.format(x=f"t{index}", y=f"t{index + 1}") for index in range(_REPEATS))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
        f"chain ({dtype}{shape} t0) => ({dtype}{shape} t{_REPEATS}) {{ {steps} }}"
    )
    constants: dict[str, np.ndarray] = {
        "w": np.full(weight, 0.01, np.float32),
        "q": np.ones(weight, np.int8),
        "s": np.array(0.01, np.float32),
        "z": np.array(128, np.uint8),
        "qz": np.array(0, np.int8),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    session = workspace.session(ir.from_proto(model))
    feed = {"t0": np.ones(shape, np.float32 if dtype == "float" else np.uint8)}
    times = []
    for _ in range(_RUNS):
        start = time.perf_counter_ns()
        session.run(None, feed)
        times.append(time.perf_counter_ns() - start)
    return min(times) / _REPEATS / float(np.prod(shape))
