"""The edits that clean-up passes share. They keep names unique, shapes current and dead nodes out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quant.graph.inference import Inference
from quant.graph.names import Names
from quant.graph.opsets import convert_opset, opset_of
from quant.graph.values import is_op, operands, subgraphs, tensors
from quant.graph.workspace import Workspace


class Editor:
    """A model being cleaned, with the record of which original nodes went into which."""

    def __init__(
        self, model: ir.Model, workspace: Workspace, keep: Collection[str] = (), max_opset: int | None = None
    ) -> None:
        self.model = model
        self.workspace = workspace
        self.inference = Inference(model)
        self._keep = frozenset(keep)
        self._max_opset = max_opset
        self._origins: dict[str | None, tuple[str, ...]] = {}
        self._tied: set[str | None] = set()  # constants derived from a weight that has other readers
        self._settled: set[str | None] = set()
        self._register_names()

    def _register_names(self) -> None:
        nodes = list(self.model.graph.all_nodes())
        self._node_names = Names(node.name for node in nodes)
        self._tensor_names = Names(value.name for graph in self.model.graphs() for value in tensors(graph))
        for node in nodes:
            self._origins.setdefault(node.name, (str(node.name), node.op_type))

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """The standard nodes of these types, or all nodes, bodies included. Removed ones are skipped."""
        for node in list(self.model.graph.all_nodes()):
            if node.graph is not None and (not op_types or is_op(node, *op_types)):
                yield node

    def origins(self, node: ir.Node) -> tuple[str, ...]:
        return self._origins[node.name]

    def credit(self, node: ir.Node, labels: Iterable[str]) -> None:
        """Add names and op types to a node's origins."""
        self._origins[node.name] = tuple(dict.fromkeys((*self._origins.get(node.name, ()), *labels)))

    def may_merge(self, *nodes: ir.Node) -> bool:
        """Whether none of these nodes is settled, or is one that the user wants kept."""
        return not any(n.name in self._settled or self._keep.intersection(self.origins(n)) for n in nodes)

    def settle(self, value: ir.Value) -> None:
        """Keep later passes from merging away the node that writes `value`."""
        if (writer := value.producer()) is not None:
            self._settled.add(writer.name)

    def tie(self, weight: ir.Value) -> None:
        self._tied.add(weight.name)

    def is_private(self, weight: ir.Value | None) -> bool:
        """Whether a constant can be changed without making a second copy of it."""
        if weight is None or weight.const_value is None or weight.name in self._tied:
            return False
        return len(weight.uses()) == 1 and not weight.is_graph_output()

    def allows_opset(self, opset: int) -> bool:
        return self._max_opset is None or opset <= self._max_opset

    def set_opset(self, opset: int) -> None:
        """Convert the model. Nodes and tensors keep their names, but are new objects."""
        if opset != opset_of(self.model):
            convert_opset(self.model, opset, self.workspace.folder)
            self._register_names()
            self.inference.refresh()

    def constant(self, array: np.ndarray, name: str | None, graph: ir.Graph | None) -> ir.Value:
        """A new initializer, named after `name`."""
        assert graph is not None
        name = self._tensor_names.fresh(str(name))
        tensor = self.workspace.store(array, name)
        value = ir.val(name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        graph.register_initializer(value)
        return value

    def add(
        self, op_type: str, inputs: Sequence[ir.Value | np.ndarray], before: ir.Node, **attributes: Any
    ) -> ir.Value:
        """Insert a node that takes its name and origins from `before`, and return its output."""
        assert before.graph is not None
        name = self._node_names.fresh(f"{before.name}_{op_type}")
        values = [
            item if isinstance(item, ir.Value) else self.constant(item, f"{name}_operand", before.graph)
            for item in inputs
        ]
        output = ir.Value(name=self._tensor_names.fresh(f"{name}_output"))
        node = ir.node(op_type, values, attributes, outputs=[output], name=name)
        before.graph.insert_before(before, node)
        self.credit(node, self.origins(before))
        self.inference.visit(node)
        return output

    def append(
        self, op_type: str, value: ir.Value, *others: ir.Value | np.ndarray, **attributes: Any
    ) -> ir.Value:
        """Put a new node between `value` and its readers. Its output takes the name, and is returned."""
        writer = value.producer()
        assert writer is not None and writer.graph is not None
        output = self.add(op_type, [value, *others], writer, **attributes)
        node = output.producer()
        assert node is not None
        writer.graph.insert_after(writer, node)
        value.replace_all_uses_with(output, replace_graph_outputs=True)
        node.replace_input_with(0, value)
        self._hand_over_name(value, output)
        return output

    def set_input(self, node: ir.Node, index: int, value: ir.Value | np.ndarray | None) -> None:
        """Change or add one input. An array becomes an initializer with a new name."""
        node.resize_inputs(max(len(node.inputs), index + 1))
        old = node.inputs[index]
        if isinstance(value, np.ndarray):
            name = old.name if old is not None and old.is_initializer() else f"{node.name}_input_{index}"
            value = self.constant(value, name, node.graph)
        node.replace_input_with(index, value)
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        if old is not None:
            self.prune([old])

    def rename(self, value: ir.Value) -> None:
        """Give a tensor a new name, because its value has changed."""
        value.name = self._tensor_names.fresh(str(value.name))

    def name_result(self, node: ir.Node) -> None:
        node.outputs[0].name = self._tensor_names.fresh(f"{node.name}_output")
        self.inference.visit(node)

    def replace(self, old: ir.Value, new: ir.Value, merged: Iterable[ir.Node] = ()) -> None:
        """Let `new`, which now holds what `old` did, take its readers and its name."""
        writer = new.producer()
        if writer is not None:
            self.credit(writer, (label for node in merged for label in self.origins(node)))
        self.inference.alias(new, old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._hand_over_name(old, new)
        self.prune([old])

    def _hand_over_name(self, old: ir.Value, new: ir.Value) -> None:
        name = old.name
        self.rename(old)
        new.name, new.doc_string = name, old.doc_string
        new.metadata_props.update(old.metadata_props)

    def redirect(self, old: ir.Value, same: ir.Value) -> bool:
        """Let readers of `old` read an equal tensor that exists already. False if outputs forbid it."""
        if not old.is_graph_output():
            old.replace_all_uses_with(same)
            self.prune([old])
        elif same.producer() is None or same.is_graph_output() or same.graph is not old.graph:
            return False
        else:
            self.replace(old, same)
        return True

    def prune(self, values: Iterable[ir.Value]) -> None:
        """Remove these tensors if nothing reads them, and then whatever only they needed."""
        pending = list(values)
        while pending:
            value = pending.pop()
            node, graph = value.producer(), value.graph
            if graph is None or any(
                v.uses() or v.is_graph_output() for v in (node.outputs if node else [value])
            ):
                continue
            if node is None:
                if value.is_initializer():
                    del graph.initializers[str(value.name)]
                continue
            for dead in [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]:
                pending += operands(dead)
                dead.resize_inputs(0)
            graph.remove(node)
