"""Edits to a graph that is past clean-up: no shape is inferred, and every name stays unique."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quant.graph.names import Names
from quant.graph.values import tensors

Inputs = Sequence[ir.Value | None]


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        values = (value.name for graph in model.graphs() for value in tensors(graph))
        self.fresh = Names([*values, *(node.name for node in self.graph.all_nodes())]).fresh
        self._shared: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def constant(self, array: np.ndarray | np.generic, name: str) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=self.fresh(name))
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def shared(self, array: np.ndarray | np.generic, name: str) -> ir.Value:
        """A constant that is stored once however often it is asked for, and so must not be edited."""
        array = np.asarray(array)
        key = (array.dtype.name, array.shape, hashlib.sha1(array.tobytes()).digest())
        if key not in self._shared:
            self._shared[key] = self.constant(array, name)
        return self._shared[key]

    def before(
        self,
        anchor: ir.Node,
        op: str,
        inputs: Inputs,
        name: str,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node in front of `anchor` and return its output."""
        node = self.node(op, inputs, [ir.val(self.fresh(name), dtype or ir.DataType.FLOAT)], attributes)
        self.graph.insert_before(anchor, node)
        return node.outputs[0]

    def after(
        self,
        source: ir.Value,
        op: str,
        inputs: Inputs,
        name: str,
        dtype: ir.DataType | None = None,
        *,
        taken: bool = False,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node as soon as `source` exists. `taken` says that `name` was just given up."""
        output = ir.val(name if taken else self.fresh(name), dtype or ir.DataType.FLOAT)
        output.shape = source.shape
        node = self.node(op, inputs, [output], attributes)
        if (producer := source.producer()) is None:
            self.graph.insert_before(self.graph[0], node)
        else:
            self.graph.insert_after(producer, node)
        return output

    def node(
        self, op: str, inputs: Inputs, outputs: Sequence[ir.Value], attributes: Mapping[str, Any]
    ) -> ir.Node:
        """A node that is in no graph yet. `op` is `Type` or `domain:Type`."""
        domain, _, op_type = op.rpartition(":")
        self.model.opset_imports.setdefault(domain, 1)
        initials = "".join(filter(str.isupper, op_type))
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=self.fresh(initials))

    def become(self, node: ir.Node, op: str, inputs: Inputs) -> None:
        """Change a node's op and inputs. It keeps its name, attributes and outputs."""
        node.domain, _, node.op_type = op.rpartition(":")
        self.model.opset_imports.setdefault(node.domain, 1)
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)

    def take_over(self, value: ir.Value, last: ir.Value) -> None:
        """Give `value` the name, type and readers of `last`. What lay between goes in `prune`."""
        name = last.name
        last.name = self.fresh("unused")
        value.name, value.type, value.shape = name, last.type, last.shape
        self.reroute(last, value)

    def reroute(self, old: ir.Value, new: ir.Value, skip: ir.Node | None = None) -> None:
        """Make every reader of `old` but `skip`, and the graph's outputs, read `new`."""
        for node, index in tuple(old.uses()):
            if node is not skip:
                node.replace_input_with(index, new)
        for index, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[index] = new

    def prune(self) -> None:
        """Remove the nodes and constants that nothing reads."""
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for name, value in tuple(self.graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del self.graph.initializers[name]
        self._shared.clear()
