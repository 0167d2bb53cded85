"""Adds the empty channels that bring a depthwise convolution to the device's fast kernel."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quant.graph.values import constant, name_of
from quant.ops.layers import Layer
from quant.ops.network import Network
from quant.ops.padding import Padding, find_paddings
from quant.plan import LayerPlan, Plan


def with_padded_channels(plan: Plan) -> Plan:
    """A plan that gives the same outputs, bit for bit where it works on integers."""
    wanted = plan.placement.integer, plan.excluded | plan.trained.layers
    if not any(find_paddings(plan.network, *wanted)):
        return plan
    network, layers = plan.network.copy(), dict(plan.layers)
    paddings = {value: one for one in find_paddings(network, *wanted) for value in one.tensors}
    for name, layer in network.layers.items():
        before, after = paddings.get(layer.data), paddings.get(layer.output)
        if before or after:
            inputs = before.added if before and not layer.is_depthwise else 0
            layers[name] = _pad_layer(network, layer, layers[name], after.added if after else 0, inputs)
    for value, padding in paddings.items():
        _pad_tensor(network, value, padding)
    network = Network(network.model, network.shapes, network.device, network.workspace)
    return replace(plan, network=network, layers=layers)


def _pad_layer(network: Network, layer: Layer, decided: LayerPlan, outputs: int, inputs: int) -> LayerPlan:
    def padded(weight: np.ndarray) -> np.ndarray:
        return np.pad(weight, [(0, outputs), (0, inputs), *[(0, 0)] * (weight.ndim - 2)])

    weight, bias, weights = padded(layer.float_weight()), layer.float_bias(), decided.weights
    stored = None if weights is None else padded(layer.from_matrix(weights.values))
    if layer.is_depthwise:
        layer.node.attributes.add(ir.AttrInt64("group", len(weight)))
    network.editor.overwrite(layer.node, 1, weight)
    if bias is not None:
        network.set_bias(layer, np.pad(bias, (0, outputs)))
    if weights is not None and stored is not None:
        values, scale = replace(layer, shape=weight.shape).to_matrix(stored), weights.scale
        if scale.size > 1:
            scale = np.pad(scale.ravel(), (0, outputs), "edge").reshape(*values.shape[:2], 1)
        weights = replace(weights, values=values, scale=scale)
    corrected = None if decided.bias is None else np.pad(decided.bias, (0, outputs))
    return replace(decided, weights=weights, bias=corrected)


def _pad_tensor(network: Network, value: ir.Value, padding: Padding) -> None:
    if (array := constant(value)) is None:
        batch, _, *sides = network.shapes[name_of(value)]
        network.shapes[name_of(value)] = (batch, padding.channels + padding.added, *sides)
        value.shape = ir.Shape([None] * (2 + len(sides)))
    else:  # repeating a value leaves the constant's range as it is
        ((reader, index),) = value.uses()
        axis = 1 - len(network.shapes[name_of(reader.outputs[0])])
        widths = np.zeros((array.ndim, 2), int)
        widths[axis, 1] = padding.added
        network.editor.overwrite(reader, index, np.pad(array, widths, "edge"))
