"""Finds depthwise convolutions whose channels can be filled up to the multiple that a fast kernel takes.

The convolutions that write such channels get more outputs, of zero weights, and those that read them get
more inputs, which they multiply by zero. Between the two lie only ops that treat each channel alone.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quant.graph.values import is_constant, is_op, name_of, operands
from quant.ops.network import Network
from quant.ops.table import data_inputs, op_of

_MOST_GROWTH = 1.25  # the convolutions before and after do that much more work too


@dataclass(frozen=True)
class Padding:
    channels: int
    added: int
    tensors: frozenset[ir.Value]  # activations, and the constants that hold a value for each channel


def find_paddings(
    network: Network, integer: Collection[str], fixed: Collection[str] = ()
) -> Iterator[Padding]:
    """For the depthwise layers among `integer`. Nodes in `fixed` must stay as they are."""
    seen: set[ir.Value] = set()
    for layer in network.layers.values():
        channels, added = layer.outputs, -layer.outputs % network.device.placement.depthwise_multiple
        # After an odd count, the pairs of weights that were kept from saturating would be other pairs.
        is_wanted = added and channels % 2 == 0 and channels + added <= _MOST_GROWTH * channels
        if is_wanted and layer.is_depthwise and layer.name in integer and layer.output not in seen:
            tensors = _sharing_channels(network, layer.output, fixed)
            seen |= tensors
            if tensors:
                yield Padding(channels, added, frozenset(tensors))


def _sharing_channels(network: Network, start: ir.Value, fixed: Collection[str]) -> set[ir.Value]:
    """The tensors that must have as many channels as `start`. Empty if one of them cannot change."""
    like, found, pending = network.shape(start) or (), {start}, [start]
    while pending:
        value = pending.pop()
        shape = network.shape(value) or ()
        if is_constant(value):
            if len(value.uses()) > 1 or not value.is_initializer():
                return set()
            continue
        writer = value.producer()
        if writer is None or value.is_graph_output() or not like or len(shape) != len(like):
            return set()
        for node in (writer, *value.consumers()):
            tied = None if node.name in fixed else _tied_by(network, node, len(like))
            if tied is None:
                return set()
            if value in tied:
                pending += [other for other in tied if other not in found]
                found.update(tied)
    return found


def _tied_by(network: Network, node: ir.Node, rank: int) -> list[ir.Value] | None:
    """The node's tensors that have the same channels, or None if it cannot work on more of them."""
    shows_constant = any(is_constant(value) and value.is_graph_output() for value in operands(node))
    if shows_constant or node.graph is not network.graph:
        return None
    if layer := network.layers.get(name_of(node)):
        if not is_op(node, "Conv") or not (layer.bias is None or is_constant(layer.bias)):
            return None
        return [layer.data, layer.output] if layer.is_depthwise else [] if layer.groups == 1 else None
    # An infinity in an added channel would become NaN where it is multiplied by zero.
    may_overflow = is_op(node, "Exp") or (is_op(node, "Div") and not is_constant(node.inputs[1]))
    is_pool = is_op(node, "MaxPool", "AveragePool", "GlobalAveragePool") and len(node.outputs) == 1
    if not is_pool and (op_of(node).curve is None or may_overflow):
        return None
    shapes = {value: network.shape(value) for value in (*data_inputs(node), *node.outputs)}
    if None in shapes.values():
        return None
    return [
        value for value, shape in shapes.items() if shape and len(shape) >= rank - 1 and shape[1 - rank] > 1
    ]
