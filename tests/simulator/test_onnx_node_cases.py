"""The ONNX standard's own node tests, for every quantized op with 8- or 16-bit integers."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from kernels_int8 import Arithmetic, Fusion, Runtime

QUANTIZED = (
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul",
    "ConvInteger", "MatMulInteger",
)  # fmt: skip
MOVES = (
    "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather", "GatherElements",
    "Pad", "MaxPool", "Resize", "SpaceToDepth", "DepthToSpace", "Concat", "Expand", "Tile",
)  # fmt: skip
WHOLE_BYTES = {"uint8", "int8", "uint16", "int16", "int32", "float32", "float16"}


def cases_of(op_types):
    """Importing an op's module registers its cases; `collect_testcases` would build those of every op."""
    for op_type in op_types:
        importlib.import_module(f"{node_cases.__name__}.{op_type.lower()}")
    return [
        pytest.param(case.model, *map(as_arrays, case.data_sets[0]), id=case.name)
        for case in node_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] in ([op_type] for op_type in op_types)
    ]


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]


def run(model, inputs):
    runtime = Runtime(model, Arithmetic(), Fusion(), threads=1)
    assert runtime.placement[0].integer
    return runtime.run(None, {value.name: x for value, x in zip(model.graph.input, inputs, strict=True)})


QUANTIZED_CASES = [
    case
    for case in cases_of(QUANTIZED)
    if {x.dtype.name for x in (*case.values[1], *case.values[2])} <= WHOLE_BYTES
]


def test_every_quantized_op_has_a_case():
    assert {case.values[0].graph.node[0].op_type for case in QUANTIZED_CASES} == set(QUANTIZED)


@pytest.mark.parametrize(("model", "inputs", "outputs"), QUANTIZED_CASES)
def test_quantized_op(model, inputs, outputs):
    for actual, expected in zip(run(model, inputs), outputs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def selects_values(case):
    (node,) = case.values[0].graph.node
    settings = {attribute.name: attribute.s for attribute in node.attribute}
    if node.op_type == "Resize":
        return settings.get("mode", b"nearest") == b"nearest" and "keep_aspect_ratio_policy" not in settings
    return node.op_type != "MaxPool" or len(node.output) == 1


@pytest.mark.parametrize(("model", "inputs", "outputs"), [*filter(selects_values, cases_of(MOVES))])
def test_move_on_stored_integers(model, inputs, outputs):
    """A move commutes with any rising map of its values, so its float cases serve for uint8."""
    (node,) = model.graph.node
    positions = {"Concat": slice(None), "Pad": slice(0, 3, 2)}.get(node.op_type, slice(1))
    data = [i for i, value in enumerate(model.graph.input) if value.name in node.input[positions]]
    levels = np.unique(np.concatenate([inputs[i].ravel() for i in data]))

    def stored(x):
        return np.asarray(np.searchsorted(levels, x) * 255 // max(len(levels), 1)).astype(np.uint8)

    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value in [*(model.graph.input[i] for i in data), *model.graph.output]:
        value.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    results = run(model, [stored(x) if i in data else x for i, x in enumerate(inputs)])
    for actual, expected in zip(results, outputs, strict=True):
        np.testing.assert_array_equal(actual, stored(expected), strict=True)
