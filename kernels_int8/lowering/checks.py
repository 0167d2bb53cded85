"""Refuses nodes that break their schema, and quantization parameters that make no sense."""

import numpy as np
from onnx import IR_VERSION, checker, defs

from kernels_int8.errors import ModelError
from kernels_int8.lowering.graph import DEQUANTIZE, INTEGER_TYPES, QUANTIZE, Graph, Node


def check_schemas(graph: Graph) -> None:
    """The number of inputs and the attributes' types, for the standard's ops."""
    context, version = checker.C.CheckerContext(), graph.opsets.get("", 0)
    context.ir_version, context.opset_imports = IR_VERSION, {"": version}
    for node in graph.file_nodes:
        holds_graph = node.bodies or node.captured
        if (
            node.domain
            or holds_graph
            or node.op_type == "Constant"
            or not defs.has(node.op_type, version, "")
        ):
            continue
        try:
            checker.check_node(node.to_proto(), context)
        except checker.ValidationError as error:
            raise ModelError(f"{node.label} is malformed: {str(error).splitlines()[0]}") from error


def check_parameters(graph: Graph) -> None:
    for node in graph.file_nodes:
        if node.op_type in (QUANTIZE, DEQUANTIZE) and (fault := _fault(graph, node)):
            raise ModelError(f"{node.label}: {fault}")


def _fault(graph: Graph, node: Node) -> str:
    data, scale, zero_point = map(node.input, range(3))
    if not (data and scale):
        return "it needs an input and a scale"
    stored_type = graph.dtype(data if node.op_type == DEQUANTIZE else node.outputs[0])
    if stored_type and graph.dtype(zero_point) not in ("", stored_type):
        return f"its zero point is {graph.dtype(zero_point)} and its values are {stored_type}"
    if "float" not in (graph.dtype(scale) or "float"):
        return f"its scale is {graph.dtype(scale)}, not a float"
    scales, size = graph.static_shape(scale), graph.size(scale)
    if scales is None:
        return ""
    if graph.size(zero_point) not in (None, size):
        return f"it has {size} scale(s) and {graph.size(zero_point)} zero point(s)"
    block = node.attribute("block_size", 0)
    # Weights in blocks or in 4 bits may have scales that are zero or negative.
    if graph.is_constant(scale) and not block and stored_type in (*INTEGER_TYPES, "int32"):
        values = graph.array(scale).astype(np.float32)
        if (bad := values[~((values > 0) & np.isfinite(values))]).size:
            return f"a scale must be positive and finite, not {bad[0]}"
    shape, axis = graph.shape(data), node.attribute("axis", 1)
    if size == 1 or shape is None:
        return ""
    if not -len(shape) <= axis < len(shape):
        return f"axis {axis} is not an axis of its input, whose shape is {list(shape)}"
    expected = [shape[axis]]
    if block:
        expected = list(shape)
        expected[axis] = -(-length // block) if isinstance(length := shape[axis], int) else None
    if len(scales) != len(expected) or any(
        isinstance(wanted, int) and wanted != found for wanted, found in zip(expected, scales, strict=True)
    ):
        return (
            f"its scale has shape {list(scales)}, and axis {axis} of its input {list(shape)} needs {expected}"
        )
    return ""
