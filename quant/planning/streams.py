"""Carries samples through a graph a stage at a time, so that a layer can be fitted just before it runs."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime import InferenceSession

from quant.graph.sessions import LITERAL
from quant.graph.subgraph import extract
from quant.graph.values import input_of, name_of, reads
from quant.graph.workspace import Workspace
from quant.spool import Spool


def _widens_integers(node: ir.Node) -> bool:
    """FP8 is left out, because ONNX Runtime takes no NumPy array of it."""
    return node.op_type == "DequantizeLinear" and input_of(node, 0).dtype != ir.DataType.FLOAT8E4M3FN


class Stream:
    def __init__(
        self, model: ir.Model, feeds: Iterator[Mapping[str, np.ndarray]], workspace: Workspace
    ) -> None:
        self._model, self._workspace = model, workspace
        self._live = {value: Spool(workspace.folder, copies=False) for value in model.graph.inputs}
        self._spare: list[Spool] = []
        self._done: set[ir.Node] = set()
        self._reads = {node: reads(node) for node in model.graph}
        self._places = {node: place for place, node in enumerate(model.graph)}
        self._readers: dict[ir.Value, set[ir.Node]] = {}
        for node, values in self._reads.items():
            for value in values:
                self._readers.setdefault(value, set()).add(node)
        self.length = 0
        for feed in feeds:
            for value, spool in self._live.items():
                spool[self.length] = feed.get(name_of(value))  # an optional input may be left out
            self.length += 1

    def advance(self, wanted: ir.Value) -> Iterator[np.ndarray]:
        """Run whatever `wanted` still needs, and yield it for each sample. Must be read to its end."""
        if wanted in self._live:
            yield from (self._live[wanted][index] for index in range(self.length))
            return
        stage = self._ancestors(wanted)
        self._done.update(stage)
        # What later stages need of a quantized tensor is kept as integers, and widened again there.
        widening = (node for node in stage if _widens_integers(node) and node.outputs[0] is not wanted)
        self._done -= {node for node in widening if self._is_awaited(node.outputs[0])}
        inputs = list(dict.fromkeys(v for node in stage for v in self._reads[node] if v in self._live))
        outputs = [
            v for n in stage if n in self._done for v in n.outputs if v is wanted or self._is_awaited(v)
        ]
        session = self._session(stage, inputs, outputs)
        folder = self._workspace.folder
        spools = {v: self._spare.pop() if self._spare else Spool(folder, copies=False) for v in outputs}
        for index in range(self.length):
            results = session.run(None, {name_of(value): self._live[value][index] for value in inputs})
            for spool, result in zip(spools.values(), results, strict=True):
                spool[index] = result
            yield results[outputs.index(wanted)]
        for value in inputs:
            if not self._is_awaited(value):
                self._live[value].clear()
                self._spare.append(self._live.pop(value))
        self._live |= spools

    def preview(
        self, wanted: ir.Value, *constants: ir.Value
    ) -> Callable[[Mapping[str, np.ndarray]], Iterator[np.ndarray]]:
        """Like `advance`, but it keeps nothing. The function takes other values for `constants`, by name."""
        stage = self._ancestors(wanted)
        inputs = list(dict.fromkeys(v for node in stage for v in self._reads[node] if v in self._live))
        session = self._session(stage, [*inputs, *constants], [wanted])
        return lambda given: (
            session.run(None, {**given, **{name_of(v): self._live[v][index] for v in inputs}})[0]
            for index in range(self.length)
        )

    def _session(
        self, stage: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
    ) -> InferenceSession:
        part = extract(self._model, stage, inputs, outputs)
        for value in (*part.graph.inputs, *(output for node in part.graph for output in node.outputs)):
            if value.dtype != ir.DataType.INT64:  # the runtime needs the length of a computed shape
                value.shape = None
        return self._workspace.session(part, style=LITERAL)

    def close(self) -> None:
        for spool in (*self._live.values(), *self._spare):
            spool.discard()

    def _is_awaited(self, value: ir.Value) -> bool:
        return not self._readers.get(value, set()) <= self._done

    def _ancestors(self, wanted: ir.Value) -> list[ir.Node]:
        found, pending = set(), [wanted]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in self._done and node not in found:
                found.add(node)
                pending += self._reads[node]
        return sorted(found, key=self._places.__getitem__)
