"""Fold BatchNormalization and constant Mul, Div, Add and Sub into the layer before them.

    gain * (W x + b) + offset  =  (gain W) x + (gain b + offset)

A MatMul has no bias, so one Add may stay. A shared weight is not scaled, which would copy it.
"""

import numpy as np
import onnx_ir as ir

from quant.graph.affine import Affine, Channels, read_affine
from quant.graph.editor import Editor
from quant.graph.values import attribute, constant, constant_shape, is_op, operand, rank, sole_consumer

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def fold_backward(editor: Editor) -> None:
    for layer in editor.nodes(*LAYERS):
        channels = output_channels(layer)
        chain = channels and _chain_after(editor, layer, channels)
        if (
            not channels
            or not chain
            or (is_op(layer, "MatMul") and not chain.scales and len(chain.nodes) == 1)
        ):
            continue
        if chain.scales:
            editor.set_input(layer, 1, _scaled_weight(layer, chain.gain))
        old_bias = constant(operand(layer, 2))
        bias = (chain.offset if old_bias is None else chain.gain * old_bias + chain.offset).astype(np.float32)
        result = layer.outputs[0]
        if not is_op(layer, "MatMul"):
            editor.set_input(layer, 2, bias if bias.any() or old_bias is not None else None)
        elif bias.any():
            editor.credit(layer, (label for node in chain.nodes for label in editor.origins(node)))
            editor.rename(result)
            result = editor.add("Add", [result, bias], chain.nodes[0])
        editor.replace(chain.result, result, chain.nodes)


def output_channels(layer: ir.Node) -> Channels | None:
    """The output channels of a layer whose weight and bias are constant."""
    shape, bias = constant_shape(layer.inputs[1]), operand(layer, 2)
    if shape is None or (bias is not None and bias.const_value is None):
        return None
    if is_op(layer, "Conv"):
        return Channels(shape[0], len(shape), 1)
    if is_op(layer, "ConvTranspose"):
        return Channels(shape[1] * attribute(layer, "group", 1), len(shape), 1)
    if is_op(layer, "Gemm"):
        return Channels(shape[0 if attribute(layer, "transB", 0) else 1], 2, 1)
    dimensions = rank(layer.outputs[0]) or 1
    return Channels(shape[1], dimensions, dimensions - 1) if len(shape) == 2 else None


def _chain_after(editor: Editor, layer: ir.Node, channels: Channels) -> Affine | None:
    chain, value = None, layer.outputs[0]
    while step := read_affine(editor, sole_consumer(value), channels):
        if step.scales and not editor.is_private(layer.inputs[1]):
            break
        chain, value = chain.then(step) if chain else step, step.result
    return chain


def _scaled_weight(layer: ir.Node, gain: np.ndarray) -> np.ndarray:
    weight = constant(layer.inputs[1])
    assert weight is not None
    gain = gain.astype(np.float32)
    if is_op(layer, "ConvTranspose"):
        groups = attribute(layer, "group", 1)
        view = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)  # [group, in, out, taps]
        view *= gain.reshape(groups, 1, -1, 1)
    elif is_op(layer, "Conv") or attribute(layer, "transB", 0):
        weight *= gain.reshape(-1, *[1] * (weight.ndim - 1))
    else:
        weight *= gain
    return weight
