"""Each layer's error against FP32, under one device's arithmetic.

    accumulated: the layer's result in the whole quantized model
    own:         its result when every layer before it is replaced by the FP32 tensor

One run of a copy of the graph, cut after every layer, gives all the own errors. Tensors wait on disk
between the three models, so that only one of those is in memory at a time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calib import Batch
from quant.devices.profile import Device
from quant.graph.workspace import Workspace, runtime_errors, source_of
from quant.planning.gains import read_gains
from quant.simulator import Simulator
from quant.validation.matching import Layer, Match, find_layers
from quant.validation.spool import Spool
from quant.validation.tally import difference, finite, power

_HISTOGRAM_BINS = 64


@dataclass
class Sums:
    """Over the samples so far. Noise is infinite where the layer gave NaN."""

    signal: float = 0.0
    own_noise: float = 0.0
    accumulated_noise: float = 0.0
    values: int = 0  # in the result
    multiply_adds: int = 0
    clipped: int = 0
    ranged_values: int = 0
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the result in the quantized model


@dataclass(frozen=True)
class Histogram:
    """FP32's values of one tensor, and the range that the quantized model gives it."""

    tensor: str
    counts: tuple[int, ...]
    low: float
    high: float
    range_low: float
    range_high: float


class LayerErrors:
    """Measures on construction. `measured` are the layers whose result has an FP32 twin of its shape."""

    def __init__(
        self,
        quantized: ir.Model,
        reference: ir.Model,
        batches: Sequence[Batch],
        device: Device,
        workspace: Workspace,
    ) -> None:
        self._batches, self._device, self._workspace = batches, device, workspace
        self._gains = read_gains(quantized)
        self._spool = Spool(workspace.folder)
        self.layers = find_layers(quantized, reference)
        self.sums = {layer.name: Sums() for layer in self.layers}
        self.measured = {layer.name: layer.result for layer in self.layers if layer.result}
        if batches:
            self._record_reference(reference)
            self._run_whole(quantized)
        else:
            self.measured = {}
        if self.measured:
            self._run_isolated(quantized)

    def own_result(self, layer: str, sample: int) -> np.ndarray:
        """What the layer alone gave, as the FP32 model would hold it."""
        return self._as_reference(self.measured[layer], sample, self._spool["own", sample, layer])

    def histogram(self, layer: Layer) -> Histogram | None:
        match = layer.ranged
        if match is None or match.grid is None or not self._batches:
            return None

        def values(sample: int) -> np.ndarray:
            return finite(self._scaled(match, self._expected(match, sample)))

        samples = range(len(self._batches))
        low = min(match.grid.low, *(float(values(sample).min(initial=0)) for sample in samples))
        high = max(match.grid.high, *(float(values(sample).max(initial=0)) for sample in samples))
        counts = np.sum([np.histogram(values(s), _HISTOGRAM_BINS, (low, high))[0] for s in samples], 0)
        return Histogram(match.reference, tuple(counts.tolist()), low, high, match.grid.low, match.grid.high)

    def discard(self) -> None:
        self._spool.discard()

    def _record_reference(self, reference: ir.Model) -> None:
        matches = [match for layer in self.layers for match in (layer.result, layer.ranged) if match]
        names = list(dict.fromkeys(match.reference for match in matches))
        if not names:
            return
        computed = [name for name in names if name not in self._batches[0].feed]
        session = self._workspace.session(reference, computed, optimize=False)
        for sample, batch in enumerate(self._batches):
            with runtime_errors(f"{source_of(reference)} does not run on {batch.names[0]}"):
                values = {
                    **batch.feed,
                    **dict(zip(computed, session.run(computed, batch.feed), strict=False)),
                }
            for name in names:
                self._spool["fp32", sample, name] = values.pop(name)

    def _run_whole(self, quantized: ir.Model) -> None:
        at_top = [layer for layer in self.layers if layer.node.graph is quantized.graph]
        names = [
            str((layer.result.value if layer.result else layer.node.outputs[0]).name) for layer in at_top
        ]
        if not names:
            return
        simulator = Simulator(self._workspace.write(quantized), self._device, threads=self._workspace.threads)
        for sample, batch in enumerate(self._batches):
            for layer, result in zip(at_top, simulator.run(names, batch.feed), strict=True):
                self._count(layer, sample, result)

    def _count(self, layer: Layer, sample: int, result: np.ndarray) -> None:
        sums = self.sums[layer.name]
        sums.shapes.append(result.shape)
        sums.values += result.size
        sums.multiply_adds += layer.weight.multiply_adds(result.shape) if layer.weight else 0
        if (ranged := layer.ranged) and ranged.grid:
            values, half_step = self._scaled(ranged, self._expected(ranged, sample)), ranged.grid.scale / 2
            outside = (values < ranged.grid.low - half_step) | (values > ranged.grid.high + half_step)
            sums.clipped += int(np.count_nonzero(outside))
            sums.ranged_values += values.size
        if match := self.measured.get(layer.name):
            expected = self._expected(match, sample)
            is_float = expected.dtype.kind == "f" and (match.grid or result.dtype.kind == "f")
            if not is_float or not _fits(result.shape, expected.shape):
                del self.measured[layer.name]
                return
            sums.signal += power(finite(expected))
            sums.accumulated_noise += power(difference(expected, self._as_reference(match, sample, result)))
            if not match.grid:
                match.value.dtype = ir.DataType.from_numpy(result.dtype)

    def _run_isolated(self, quantized: ir.Model) -> None:
        isolated = quantized.clone()
        values = ir.convenience.create_value_mapping(isolated.graph)
        names = [str(match.value.name) for match in self.measured.values()]
        fed = {}
        for (layer, match), name in zip(self.measured.items(), names, strict=True):
            if given := _cut(isolated.graph, values[name], match, len(self.sums[layer].shapes[0])):
                fed[layer] = given
        simulator = Simulator(self._workspace.write(isolated), self._device, threads=self._workspace.threads)
        for sample, batch in enumerate(self._batches):
            feed = {str(given.name): self._as_quantized(layer, sample, given) for layer, given in fed.items()}
            results = simulator.run(names, {**batch.feed, **feed})
            del feed
            for (layer, match), result in zip(self.measured.items(), results, strict=True):
                self._spool["own", sample, layer] = result
                error = difference(self._expected(match, sample), self._as_reference(match, sample, result))
                self.sums[layer].own_noise += power(error)

    def _expected(self, match: Match, sample: int) -> np.ndarray:
        return self._spool["fp32", sample, match.reference]

    def _scaled(self, match: Match, values: np.ndarray, exponent: int = 1) -> np.ndarray:
        """`values` with the channel gains that equalization gave the quantized model's tensor."""
        if match.reference not in self._gains:
            return values
        axis, gain = self._gains[match.reference]
        gain = np.resize(gain, values.shape[axis]).astype(values.dtype) ** exponent
        return values * gain.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))

    def _as_reference(self, match: Match, sample: int, result: np.ndarray) -> np.ndarray:
        shape = self._spool.shape(("fp32", sample, match.reference))
        result = (
            result.reshape(shape) if result.size == math.prod(shape) else result[tuple(map(slice, shape))]
        )
        return self._scaled(match, match.grid.decode(result) if match.grid else result, -1)

    def _as_quantized(self, layer: str, sample: int, given: ir.Value) -> np.ndarray:
        match, shape = self.measured[layer], self.sums[layer].shapes[sample]
        values = self._scaled(match, self._expected(match, sample))
        if values.size != math.prod(shape):
            values = np.pad(values, [(0, gap) for gap in np.subtract(shape, values.shape)])
        return values.reshape(shape).astype((given.dtype or ir.DataType.FLOAT).numpy(), copy=False)


def _fits(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether `shape` is the FP32 tensor's, but for a Reshape or for channels padded at the end."""
    is_padded = len(shape) == len(expected) and all(map(int.__ge__, shape, expected))
    return is_padded or math.prod(shape) == math.prod(expected)


def _cut(graph: ir.Graph, value: ir.Value, match: Match, rank: int) -> ir.Value | None:
    """Make `value` an end of the graph, and give its readers a new float input instead. Returns that input."""
    uses, writer = list(value.uses()), value.producer()
    assert writer is not None
    kind = ir.DataType.FLOAT if match.grid else match.value.dtype or ir.DataType.FLOAT
    given = ir.Value(name=f"{value.name}:fp32", type=ir.TensorType(kind), shape=ir.Shape([None] * rank))
    replacement, end = given, value
    if match.grid:
        # The runtime fuses by pattern, so both sides of the cut keep a whole pair of Q and DQ.
        parameters: Mapping[str, np.ndarray] = {
            "scale": np.array(match.grid.scale, np.float32),
            "zero_point": np.array(match.grid.zero_point, match.grid.dtype),
        }
        grid = [ir.val(f"{value.name}:{key}", const_value=ir.tensor(a)) for key, a in parameters.items()]
        for constant in grid:
            graph.register_initializer(constant)
        domain = writer.domain if writer.op_type == "QuantizeLinear" else ""
        quantize, dequantize = (
            ir.node(op, [source, *grid], domain=domain, name=f"{value.name}:{op}")
            for op, source in (("QuantizeLinear", given), ("DequantizeLinear", value))
        )
        replacement, end = quantize.outputs[0], dequantize.outputs[0]
        replacement.name, end.name = f"{value.name}:rounded", f"{value.name}:end"
        end.type = ir.TensorType(ir.DataType.FLOAT)
        graph.insert_after(writer, [dequantize, quantize] if uses else [dequantize])
    if not end.is_graph_output():
        graph.outputs.append(end)
    for reader, place in uses:
        reader.replace_input_with(place, replacement)
    if not uses:
        return None
    graph.inputs.append(given)
    return given
