"""Carries samples through a graph a stage at a time, so that a layer can be fitted just before it runs."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from quant.graph.values import captured, operands, subgraphs
from quant.graph.workspace import Workspace
from quant.ops.layers import is_constant, name_of

# A tensor's samples go to disk once they pass this size together.
_SPILL_BYTES = 16 << 20


class _Spool:
    """One tensor for all samples, in memory while it is small."""

    def __init__(self, workspace: Workspace) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_SPILL_BYTES, dir=str(workspace.folder))  # noqa: SIM115
        self._items: list[Any] = []

    def append(self, item: Any) -> None:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            self._items.append((self._file.seek(0, 2), item.shape, item.dtype))
            self._file.write(item.ravel().view(np.uint8).data)
        else:  # a sequence or text
            self._items.append(item)

    def __getitem__(self, index: int) -> Any:
        if not isinstance(self._items[index], tuple):
            return self._items[index]
        offset, shape, dtype = self._items[index]
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array

    def close(self) -> None:
        self._file.close()


class Stream:
    def __init__(
        self, model: ir.Model, feeds: Iterator[Mapping[str, np.ndarray]], workspace: Workspace
    ) -> None:
        self._model, self._workspace = model, workspace
        self._live = {value: _Spool(workspace) for value in model.graph.inputs}
        self._done: set[ir.Node] = set()
        self._reads = {node: _reads(node) for node in model.graph}
        self._readers: dict[ir.Value, set[ir.Node]] = {}
        for node, values in self._reads.items():
            for value in values:
                self._readers.setdefault(value, set()).add(node)
        self.length = 0
        for feed in feeds:
            self.length += 1
            for value, spool in self._live.items():
                spool.append(feed[name_of(value)])

    def advance(self, wanted: ir.Value) -> Iterator[np.ndarray]:
        """Run whatever `wanted` still needs, and yield it for each sample. Must be read to its end."""
        if wanted in self._live:
            yield from (self._live[wanted][index] for index in range(self.length))
            return
        stage = self._ancestors(wanted)
        self._done.update(stage)
        # What later stages need of a quantized tensor is kept as integers, and widened again there.
        widening = (
            node for node in stage if node.op_type == "DequantizeLinear" and node.outputs[0] is not wanted
        )
        self._done -= {node for node in widening if self._is_awaited(node.outputs[0])}
        inputs = list(dict.fromkeys(v for node in stage for v in self._reads[node] if v in self._live))
        outputs = [
            v for n in stage if n in self._done for v in n.outputs if v is wanted or self._is_awaited(v)
        ]
        session = self._workspace.session(self._extract(stage, inputs, outputs), config=_LITERAL)
        spools = {value: _Spool(self._workspace) for value in outputs}
        for index in range(self.length):
            results = session.run(None, {name_of(value): self._live[value][index] for value in inputs})
            for spool, result in zip(spools.values(), results, strict=True):
                spool.append(result)
            yield results[outputs.index(wanted)]
        for value in inputs:
            if not self._is_awaited(value):
                self._live.pop(value).close()
        self._live |= spools

    def close(self) -> None:
        for spool in self._live.values():
            spool.close()

    def _is_awaited(self, value: ir.Value) -> bool:
        return not self._readers.get(value, set()) <= self._done

    def _ancestors(self, wanted: ir.Value) -> list[ir.Node]:
        found, pending = set(), [wanted]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in self._done and node not in found:
                found.add(node)
                pending += self._reads[node]
        return [node for node in self._reads if node in found]

    def _extract(self, stage: Sequence[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
        constants = list(dict.fromkeys(v for node in stage for v in _reads(node) if is_constant(v)))
        view = ir.GraphView(
            inputs,
            outputs,
            nodes=stage,
            initializers=constants,
            opset_imports=self._model.opset_imports,
            name="stage",
        )
        graph = view.clone()
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            value.shape = None
        return ir.Model(
            graph, ir_version=self._model.ir_version, functions=list(self._model.functions.values())
        )


# Q and DQ run as written, so the result does not depend on the host's integer kernels.
_LITERAL = {"session.disable_quant_qdq": "1"}


def _reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer tensors that its bodies use."""
    return [*operands(node), *(value for body in subgraphs(node) for value in captured(body))]
