"""Give HardSwish the one spelling that runs as integer kernels: x * Clip(x + 3, 0, 6) * (1 / 6).

Recognised: the HardSwish op, and x times a gate with constant factors on either side. The gate is
HardSigmoid(x) or Clip(a x + 3 a, 0, 6 a). A later pass folds the last factor into the next convolution.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quant.graph.affine import Channels, read_affine
from quant.graph.editor import Editor
from quant.graph.values import attribute, is_op, operand, operands, producer, rank, scalar, scaling


@dataclass(frozen=True)
class _Match:
    source: ir.Value
    factor: float  # of source * Clip(source + 3, 0, 6)
    nodes: tuple[ir.Node, ...]


def respell_hard_swish(editor: Editor) -> None:
    for node in editor.nodes("HardSwish", "Mul"):
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        inputs = operands(node)
        if is_op(node, "HardSwish"):
            match: _Match | None = _Match(inputs[0], 1 / 6, ())
        else:
            match = _read_product(editor, *inputs) or _read_product(editor, *reversed(inputs))
        if match is None or not editor.may_merge(node, *match.nodes):
            continue
        if [inner.op_type for inner in match.nodes] == ["Clip", "Add"] and inputs[0] is match.source:
            continue
        three, zero, six, factor = (np.array(number, np.float32) for number in (3, 0, 6, match.factor))
        gate = editor.add("Clip", [editor.add("Add", [match.source, three], node), zero, six], node)
        result = editor.add("Mul", [match.source, gate], node)
        if factor != 1:
            result = editor.add("Mul", [result, factor], node)
        editor.replace(node.outputs[0], result, match.nodes)


def _read_product(editor: Editor, data: ir.Value, gate: ir.Value) -> _Match | None:
    factor, nodes = 1.0, []
    while (step := producer(gate, "Mul", "Div")) and (scaled := scaling(step)):
        gate, factor, nodes = scaled[0], factor * scaled[1], [*nodes, step]
    candidates = [(data, 1.0, nodes)]
    if (step := producer(data, "Mul", "Div")) and (scaled := scaling(step)):
        candidates.append((*scaled, [*nodes, step]))
    for source, outer, around in candidates:
        if found := _read_gate(editor, gate, source):
            return _Match(source, factor * outer * found.factor, (*around, *found.nodes))
    return None


def _read_gate(editor: Editor, gate: ir.Value, source: ir.Value) -> _Match | None:
    """`gate` as a multiple of Clip(source + 3, 0, 6)."""
    node = producer(gate, "HardSigmoid", "Clip")
    if node is None:
        return None
    nodes, inner = [node], operands(node)[0]
    if is_op(node, "HardSigmoid"):
        slope, shift, low, high = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), 0.0, 1.0
    else:
        slope, shift, low, high = 1.0, 0.0, scalar(operand(node, 1)), scalar(operand(node, 2))
    while inner is not source:
        before = producer(inner, "Add", "Sub", "Mul", "Div")
        step = read_affine(editor, before, Channels(1, rank(source) or 0, axis=-1))
        if step is None:
            return None
        slope, shift, inner = slope * step.gain[0], shift + slope * step.offset[0], step.source
        nodes += step.nodes
    if low != 0 or not high or high < 0:
        return None
    fits = math.isclose(6 * slope, high, rel_tol=1e-5) and math.isclose(2 * shift, high, rel_tol=1e-5)
    return _Match(source, high / 6, tuple(nodes)) if fits else None
