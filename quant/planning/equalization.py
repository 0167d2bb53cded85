"""Cross-layer equalization and SmoothQuant, as one rewrite that leaves the float function unchanged.

    x' = (x - centre) * g        W' = W / g        b' = b + W @ centre
    g  = range ** -a  *  consumer_weight ** b  *  producer_weight ** -c

The exponents are chosen for each region by the noise predicted on held-out samples. A region that
needs new Mul nodes has to save enough noise to pay for them.
"""

import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quant.graph.values import constant
from quant.ops.layers import Layer, is_constant, name_of
from quant.ops.table import op_of
from quant.planning.gains import nearest_gains, record_gains
from quant.planning.network import Network
from quant.planning.noise import NoiseModel
from quant.planning.plan import Placement
from quant.planning.regions import Region, find_regions
from quant.planning.statistics import Statistics
from quant.recipe import Recipe, Rescaling

# Noise, relative to the signal, that one new node must save: beside float ops, and where it breaks a
# run of integer kernels on a device that is known to pay for that.
_NODE_PRICE = float(os.environ.get("X_NODE", 3e-4))
_BREAK_PRICE = float(os.environ.get("X_BREAK", 1e-2))

_LEAST_IMPROVEMENT = 0.95

# Error feedback removes about this much of a weight matrix's rounding noise.
_FITTED_WEIGHT_SHARE = float(os.environ.get("X_WS", 0.4))


@dataclass
class Equalized:
    choices: dict[str, Rescaling] = field(default_factory=dict)
    new_nodes: set[str] = field(default_factory=set)
    """These work in float."""
    input_gains: dict[str, np.ndarray] = field(default_factory=dict)
    """What each layer's weight columns were divided by."""


def equalize(
    network: Network,
    placement: Placement,
    quantized: Collection[str],
    statistics: Statistics,
    recipe: Recipe,
    frozen: Collection[str],
) -> Equalized:
    """Rescale the network in place. Nodes named in `frozen` keep their weights."""
    result, recorded = Equalized(), []
    for region in find_regions(network):
        edit = _Edit(network, region, placement, statistics, frozen, result)
        allowed = recipe.allowed.smoothing if edit.is_smoothing else recipe.allowed.equalization
        if not edit.is_possible(quantized) or not (allowed or region.name in recipe.rescaling):
            continue
        noise = NoiseModel(
            network,
            region,
            statistics,
            quantized,
            edit.producers,
            final=network.is_final(region.channels),
            weight_share=_FITTED_WEIGHT_SHARE if recipe.allowed.error_feedback else 1.0,
        )
        gains = _Gains(noise)
        choice = recipe.rescaling.get(region.name) or _choose(noise, gains, edit)
        result.choices[region.name] = choice
        if choice != Rescaling():
            recorded += edit.apply(*gains.of(choice, edit.can_centre))
    record_gains(network.model, recorded)
    return result


def _choose(noise: NoiseModel, gains: "_Gains", edit: "_Edit") -> Rescaling:
    def cost(choice: Rescaling) -> float:
        return noise.noise(*gains.of(choice, edit.can_centre)) + edit.price(choice.centre)

    untouched = noise.noise(*gains.of(Rescaling(), False))
    if edit.price(False) >= untouched:
        return Rescaling()
    candidates = itertools.product(
        (0.0, 0.25, 0.5, 0.75, 1.0),
        (0.0, 0.25, 0.5) if noise.consumers else (0.0,),
        (0.0, 0.25, 0.5, 0.75, 1.0) if noise.producer_peaks else (0.0,),
        (False, True) if edit.can_centre else (False,),
    )
    best = min((Rescaling(*exponents) for exponents in candidates if sum(exponents[:3]) <= 1.25), key=cost)
    return best if cost(best) < _LEAST_IMPROVEMENT * untouched else Rescaling()


class _Gains:
    """Turns a choice of exponents into a gain and a centre for each of a region's channels."""

    def __init__(self, noise: NoiseModel) -> None:
        self.region = region = noise.region
        self.stats = {value: noise.statistics.fit[name_of(value)] for value in noise.tensors}
        by_input = {c.layer.data: np.zeros(len(c.energy)) for c in noise.consumers}
        for consumer in noise.consumers:
            by_input[consumer.layer.data] += consumer.peaks.max(1).ravel() ** 2 / consumer.signal
        self.consumer_weight = _levelled(np.sqrt(region.largest(by_input)))
        self.producer_weight = _levelled(region.largest(noise.producer_peaks))
        self.ranges: dict[bool, tuple[np.ndarray, np.ndarray]] = {}

    def of(self, choice: Rescaling, can_centre: bool) -> tuple[np.ndarray, np.ndarray]:
        centred = choice.centre and can_centre
        if centred not in self.ranges:
            self.ranges[centred] = self._range(centred)
        spread, centre = self.ranges[centred]
        gain = spread**-choice.activations * self.consumer_weight**choice.consumers
        return nearest_gains(gain * self.producer_weight**-choice.producers), centre

    def _range(self, centred: bool) -> tuple[np.ndarray, np.ndarray]:
        centre = np.zeros(self.region.size)
        if centred:
            value, stats = next(iter(self.stats.items()))
            centre[self.region.channels[value]] = (stats.minimum + stats.maximum) / 2
        peaks, seen = {}, {}
        for value, stats in self.stats.items():
            own = centre[self.region.channels[value]]
            peaks[value] = np.maximum(stats.maximum - own, own - stats.minimum)
            seen[value] = stats.nonzero * stats.count
        spread = _levelled(self.region.largest(peaks))
        # A channel that hardly ever fired may well exceed its range on new data.
        return np.where(self.region.largest(seen) < 32, np.maximum(spread, 1), spread), centre


def _levelled(sizes: np.ndarray) -> np.ndarray:
    """Relative to their median, with empty channels left as they are."""
    if not sizes.any():
        return np.ones_like(sizes)
    return np.where(sizes > 0, np.clip(sizes / np.median(sizes[sizes > 0]), 2.0**-12, 2.0**12), 1)


class _Edit:
    """The changes to the graph that rescaling one region takes."""

    def __init__(
        self,
        network: Network,
        region: Region,
        placement: Placement,
        statistics: Statistics,
        frozen: Collection[str],
        result: Equalized,
    ) -> None:
        self.network, self.region, self.placement = network, region, placement
        self.statistics, self.frozen, self.result = statistics, frozen, result
        self.producers: dict[ir.Value, Layer] = {}
        self.norms: dict[ir.Value, ir.Node] = {}
        self.inserted: list[ir.Value] = []
        by_output = {layer.output: layer for layer in network.layers.values()}
        for value in region.sources:
            layer, node = by_output.get(value), value.producer()
            stays_whole = value.name in placement.produced or not region.leaks(value)
            if stays_whole and layer is not None and self._can_scale_output(layer):
                self.producers[value] = layer
            elif stays_whole and node is not None and self._is_norm(node):
                self.norms[value] = node
            else:
                self.inserted.append(value)
        self.restored = [v for v in region.channels if region.leaks(v) and v not in self.inserted]
        self.is_smoothing = bool(region.consumers) and not any(la.is_convolution for la in region.consumers)
        self.can_centre = (
            self.is_smoothing
            and not (self.restored or self.producers)
            and all(op_of(node).gain == "reshapes" for node in region.carriers)
            and all(layer.is_regular and self._takes_bias(layer) for layer in region.consumers)
        )

    def is_possible(self, quantized: Collection[str]) -> bool:
        tensors = self.region.channels
        readers = (node for value in tensors for node in value.consumers())
        return (
            self.region.size > 1
            and any(value.name in quantized for value in tensors)
            and all(any(map(self.region.takes_gain, value.consumers())) for value in self.inserted)
            and all(node.graph is self.network.graph for node in readers)
            and not any(la.shares_weight or la.name in self.frozen for la in self.region.consumers)
            and not any(self.statistics.is_unbounded(name_of(value)) for value in tensors)
            and self.statistics.has_channels(tensors)
        )

    def price(self, centred: bool) -> float:
        is_costly = self.network.device.costs is not None
        price = 0.0
        for value in (*self.inserted, *self.restored):
            breaks = value.name in self.placement.produced and any(
                node.name in self.placement.integer for node in value.consumers()
            )
            price += _BREAK_PRICE if breaks and is_costly else _NODE_PRICE
        if centred:
            unbiased = [la for la in self.region.consumers if la.kind == "MatMul" and la.bias is None]
            price += _NODE_PRICE * (len(self.inserted) + len(unbiased))
        return price

    def apply(self, gain: np.ndarray, centre: np.ndarray) -> list[tuple[str, int, np.ndarray]]:
        """Returns the tensors that kept their names, with their axes and gains."""
        channels, kept = self.region.channels, []
        for layer in self.region.consumers:
            self._scale_input(layer, gain[channels[layer.data]], centre[channels[layer.data]])
        for value, ids in channels.items():
            own, offset = gain[ids], -centre[ids] * gain[ids]
            if value in self.producers:
                self._scale_output(self.producers[value], own)
            elif value in self.norms:
                self._scale_norm(self.norms[value], own, offset)
            name = name_of(value)
            if value in self.inserted:
                value = self._insert(value, own, offset)
            elif value in self.restored:
                self._restore(value, own)
            elif centre.any():
                value.name = self.network.editor.fresh(f"{name}_centred")
                self.network.like(value, name)
            else:
                kept.append((name, self.network.axes[name], own))
            self.statistics.rescale(name, name_of(value), own, offset)
        return kept

    def _takes_bias(self, layer: Layer) -> bool:
        return layer.kind != "MatMul" or "MatMul" in self.network.device.placement.float_output

    def _can_scale_output(self, layer: Layer) -> bool:
        name = name_of(layer.output)
        return (
            not layer.shares_weight
            and layer.name not in self.frozen
            and self.network.axes[name] == self.network.layer_axis(layer, layer.output)
            and self.network.channels(layer.output) == layer.shape[layer.weight_axis]
            and (layer.bias is None or is_constant(layer.bias))
        )

    def _is_norm(self, node: ir.Node) -> bool:
        return (
            node.op_type == "LayerNormalization"
            and node.name not in self.frozen
            and len(node.outputs) == 1
            and all(is_constant(value) and len(value.shape or ()) == 1 for value in node.inputs[1:] if value)
        )

    def _scale_input(self, layer: Layer, gain: np.ndarray, centre: np.ndarray) -> None:
        layer = self.network.layers[layer.name]
        matrix = layer.to_matrix(layer.float_weight())
        by_tap = matrix.reshape(*matrix.shape[:2], -1, len(gain) // layer.groups)
        if centre.any():
            bias, shift = layer.float_bias(), matrix[0] @ centre.astype(np.float32)
            self.network.set_bias(layer, shift if bias is None else bias + shift)
        scaled = by_tap / gain.astype(np.float32).reshape(layer.groups, 1, 1, -1)
        self.network.set_constant(layer.node, 1, layer.from_matrix(scaled), name_of(layer.weight))
        self.result.input_gains[layer.name] = gain

    def _scale_output(self, layer: Layer, gain: np.ndarray) -> None:
        gain = gain.astype(np.float32)
        scaled = layer.to_matrix(layer.float_weight()) * gain.reshape(layer.groups, -1, 1)
        self.network.set_constant(layer.node, 1, layer.from_matrix(scaled), name_of(layer.weight))
        if (bias := layer.float_bias()) is not None:
            self.network.set_bias(layer, bias * gain)

    def _scale_norm(self, node: ir.Node, gain: np.ndarray, offset: np.ndarray) -> None:
        scale, shift = (constant(value) if value else None for value in (*node.inputs, None)[1:3])
        shifted = offset if shift is None else shift * gain + offset
        for index, array in ((1, scale * gain), (2, shifted)):
            self.network.set_constant(node, index, array.astype(np.float32), f"{node.name}_smoothed")

    def _operand(self, value: ir.Value, per_channel: np.ndarray) -> ir.Value:
        shape = (-1, *[1] * (-1 - self.network.axes[name_of(value)]))
        return self.network.editor.constant(per_channel.astype(np.float32).reshape(shape), "gain")

    def _insert(self, source: ir.Value, gain: np.ndarray, offset: np.ndarray) -> ir.Value:
        readers = [use for use in source.uses() if self.region.takes_gain(use.node)]
        value = source
        for op, operand in (("Mul", gain), ("Add", offset))[: 2 if offset.any() else 1]:
            inputs = [value, self._operand(source, operand)]
            value = self.network.editor.after(value, op, inputs, f"{source.name}_scaled")
            self._adopt(value.producer())
            self.network.like(value, name_of(source))
        for node, index in readers:
            node.replace_input_with(index, value)
        return value

    def _restore(self, value: ir.Value, gain: np.ndarray) -> None:
        readers = [use for use in value.uses() if self.region.takes_gain(use.node)]
        self._adopt(self.network.append(value, "Mul", self._operand(value, 1 / gain)))
        for node, index in readers:
            node.replace_input_with(index, value)

    def _adopt(self, node: ir.Node | None) -> None:
        assert node is not None
        self.result.new_nodes.add(name_of(node))
