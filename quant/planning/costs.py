"""Estimates how long a placement takes on a device, from the costs in its profile."""

import math
from collections.abc import Collection

import onnx_ir as ir

from quant.devices.profile import Costs
from quant.graph.values import is_constant, is_op, name_of, operands
from quant.ops.layers import Layer
from quant.ops.network import Network
from quant.ops.padding import find_paddings
from quant.ops.table import data_inputs, is_own_gate, op_of, second_factor
from quant.plan import Placement
from quant.planning.min_cut import Tensor, fastest_in_float

# For a profile that gives none: an accelerator, on which float work is several times dearer.
ACCELERATOR = Costs(0.02, 0.005, 0.1, 0.03, 0.005, 0.4, 0.1, 0.4)


class CostModel:
    def __init__(self, network: Network, costs: Costs, dynamic: Collection[str] = ()) -> None:
        """`dynamic` are the layers that work on integers although no placement lists them."""
        self._costs, self._dynamic = costs, dynamic
        self._network = network
        self._sizes: dict[str, int] = {}
        self._nodes: dict[str, tuple[float, float]] = {}  # nanoseconds in float and as integers
        self._reads: dict[str, list[str]] = {}
        padded = {value for one in find_paddings(network, network.layers) for value in one.tensors}
        for node in network.graph:
            name, op, size = name_of(node), op_of(node), network.size(node.outputs[0])
            self._reads[name] = [name_of(value) for value in data_inputs(node) if not is_constant(value)]
            self._sizes |= {
                name_of(v): network.size(v) for v in (*data_inputs(node), *node.outputs) if v.name
            }
            if name in network.layers:
                self._nodes[name] = _layer_times(
                    network, network.layers[name], costs, node.outputs[0] in padded
                )
            elif op.role != "clamp" and op.gain != "reshapes" and data_inputs(node):
                # In float, a runtime fuses the Sigmoid of a SiLU into the Mul.
                in_float = 0 if is_own_gate(node) else size * costs.float_element
                self._nodes[name] = in_float, size * costs.int_element

    def elementwise(self, size: int, crossings: int = 0) -> float:
        return size * (self._costs.float_element + crossings * self._costs.crossing_element)

    def product_times(self, node: ir.Node) -> tuple[float, float]:
        """For a MatMul of two activations, which `time` leaves out: in float, and on integers."""
        costs, network, factors = self._costs, self._network, operands(node)
        outputs, depth = network.size(node.outputs[0]), (network.shape(factors[0]) or (0,))[-1]
        converting = sum(map(network.size, factors)) * costs.crossing_element + outputs * costs.int_element
        return outputs * depth * costs.float_mac, outputs * depth * costs.int_mac + converting

    @property
    def attention_time(self) -> float:
        """Of all MatMuls of two activations, in float. On a long sequence they are much of the model."""
        products = (node for node in self._network.graph if is_op(node, "MatMul") and second_factor(node))
        return sum(self.product_times(node)[0] for node in products)

    def time(self, placement: Placement) -> float:
        """In nanoseconds: every node, and each tensor that is quantized or dequantized between two."""
        integer = placement.integer
        total = sum(times[name in integer or name in self._dynamic] for name, times in self._nodes.items())
        quantized = set(placement.tensors) - placement.produced.keys()
        in_float = (reads for name, reads in self._reads.items() if name not in integer)
        widened = {name for reads in in_float for name in reads if name in placement.produced}
        converted = sum(self._sizes.get(name, 0) for name in quantized | widened)
        return total + self._costs.crossing_element * converted

    def fastest_in_float(
        self, placement: Placement, movable: Collection[str], integer_factor: float = 1
    ) -> frozenset[str]:
        """Which `movable` layers to run in float, were integer kernels `integer_factor` times as dear."""
        network, integer = self._network, placement.integer
        fixed = {name for name in integer if name in network.layers and name not in movable}
        usual = {name: self._nodes.get(name, (0, 0)) for name in integer if name not in fixed}
        times = {name: (in_float, own * integer_factor) for name, (in_float, own) in usual.items()}
        values, tensors, needs = network.values, [], []
        for name in placement.tensors:
            node = values[name].producer()
            if node is not None and node.name in placement.absorbed:
                node = node.predecessors()[0]
            writer = name_of(node) if node is not None and name in placement.produced else None
            readers = [name_of(one) for one in values[name].consumers() if name in self._reads[name_of(one)]]
            if writer:  # an op between layers is integer only if its input is already
                needs += [(reader, writer) for reader in readers if reader not in network.layers]
            if not is_constant(values[name]):
                outside = [None] * values[name].is_graph_output()
                crossing = self._sizes.get(name, 0) * self._costs.crossing_element
                tensors.append(Tensor(writer, [*readers, *outside], crossing))
        needs = [pair for pair in needs if pair[0] in times]
        return frozenset(fastest_in_float(times, tensors, needs, fixed).intersection(movable))


def _layer_times(network: Network, layer: Layer, costs: Costs, is_padded: bool) -> tuple[float, float]:
    macs = network.macs(layer)
    outputs = network.size(layer.output) * layer.is_convolution
    requantizing = outputs * (costs.requantize_element or costs.int_element)
    if layer.is_depthwise:
        odd_mac = costs.int_odd_depthwise_mac if layer.outputs % 16 and not is_padded else None
        return macs * costs.float_depthwise_mac, macs * (odd_mac or costs.int_depthwise_mac) + requantizing
    is_narrow = layer.is_convolution and layer.is_regular and (layer.shape[1] < 8 or layer.shape[1] % 4 != 0)
    int_mac = costs.int_narrow_mac if is_narrow else costs.int_mac
    gathering = outputs / layer.outputs * layer.taps * (costs.int_tap or 0)
    times = macs * costs.float_mac, macs * int_mac + requantizing + gathering
    # With few positions a layer waits for its weights: a byte each as integers, four in float.
    fetching = math.prod(layer.shape) * costs.float_element / 4
    return max(times[0], 4 * fetching), max(times[1], fetching)
