"""From a Plan to a model in either form. The QLinear form is the QDQ form with its groups fused."""

import onnx_ir as ir

from quant.export.blocks import BLOCKS_OPSET, Blocks, PackedBlocks, StandardBlocks
from quant.export.composites import write_widened
from quant.export.dynamic import DynamicWriter
from quant.export.half import write_half
from quant.export.padding import with_padded_channels
from quant.export.qdq import insert_qdq
from quant.export.qlinear import fuse_groups
from quant.export.qonnx import write_qonnx
from quant.export.sharing import share_between_bodies
from quant.export.tables import share_float_table, write_table
from quant.export.targets import target_of
from quant.export.trained import settle_clamps, write_unrounded
from quant.export.weights import write_bias, write_dequantized
from quant.graph import save
from quant.graph.opsets import convert_opset, opset_of
from quant.graph.values import name_of
from quant.graph.workspace import weight_bytes
from quant.ops.network import Network
from quant.options import BLOCKED, Format
from quant.plan import Plan


def write(plan: Plan, form: Format) -> ir.Model:
    """A new model; the plan and its float graph stay as they are."""
    if form == "qonnx":
        return write_qonnx(plan)
    model = _write_graph(plan, form)
    share_between_bodies(model.graph)
    if opset_of(model) < BLOCKS_OPSET and any(
        "block_size" in n.attributes and not n.domain for n in model.graph.all_nodes()
    ):
        plan.network.workspace.write(model)  # the converter copies weights that are not on disk
        convert_opset(model, BLOCKS_OPSET, plan.network.workspace.folder)
    target_of(plan.network.device).finish(model, plan)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():  # drop value_info: runtimes infer it, and it adds bytes
                value.type = value.shape = None
    if weight_bytes(model) > save.SINGLE_FILE_BYTES // 2:
        plan.network.workspace.write(model)  # moves the weights to disk, on their way to a data file
    return model


def _write_graph(plan: Plan, form: Format) -> ir.Model:
    plan = with_padded_channels(plan)
    network = plan.network.copy()
    for (node_name, attribute), body in plan.bodies.items():
        _splice(network, network.graph.node(node_name), attribute, _write_graph(body, form))
    for name, decided in plan.layers.items():
        if decided.bias is not None:
            network.set_bias(network.layers[name], decided.bias)
    insert_qdq(network, plan)
    settle_clamps(network, plan)
    fused = form == "qlinear" and network.device.placement.contrib_ops
    blocks = PackedBlocks(network) if fused else StandardBlocks(network)
    _write_tables(network, plan, blocks)
    _write_layers(network, plan, blocks, DynamicWriter(network, fused=fused))
    target_of(network.device).steer(network, plan, form)
    if form == "qlinear":
        fuse_groups(network, plan)
    write_half(network, _half_nodes(network, plan))
    network.editor.prune()
    return network.model


def _write_tables(network: Network, plan: Plan, blocks: Blocks) -> None:
    for name, table in plan.tables.items():
        value = network.graph.initializers[name]
        weights = plan.layers[table.tied_to].weights if table.tied_to else table.weights
        if weights is None:
            if table.tied_to:
                share_float_table(network, value, network.layers[table.tied_to], table.column_scale)
        elif weights.block_size or weights.scale.size == 1 or "Gather" in network.device.scheme.per_channel:
            write_table(network, value, weights, table.column_scale, blocks)


def _half_nodes(network: Network, plan: Plan) -> set[ir.Node]:
    layers = [network.layers[name] for name, decided in plan.layers.items() if decided.precision == "fp16"]
    transposes = {layer.weight.producer() for layer in layers}  # of tied tables
    names = plan.half_nodes - plan.placement.absorbed - plan.placement.integer.keys()
    names |= {layer.name for layer in layers}
    return {node for node in network.graph if node.name in names or node in transposes}


def _write_layers(network: Network, plan: Plan, blocks: Blocks, dynamic: DynamicWriter) -> None:
    tied = {table.tied_to for table in plan.tables.values()}
    for name, decided in plan.layers.items():
        layer = network.layers[name]
        if decided.weights is None:
            continue
        if decided.precision == "int8" and name in plan.trained.unrounded:
            write_unrounded(network, layer, decided.weights)
            continue
        if decided.precision == "dynamic":
            dynamic.write(layer, decided.weights, tied=name in tied, per_token=decided.per_token)
        elif layer.is_composite:
            write_widened(network, layer, decided.weights)
        elif decided.precision in BLOCKED:
            blocks.write_layer(layer, decided.weights, tied=name in tied)
        else:
            write_dequantized(network, layer, decided.weights, tied=name in tied)
        if decided.precision in ("int8", "a16"):
            params = plan.params[name_of(plan.network.layers[name].data), decided.precision]
            write_bias(network, layer, decided.weights, params)


def _splice(network: Network, node: ir.Node, attribute: str, written: ir.Model) -> None:
    """Put a body that was quantized as a model of its own back in its place."""
    old, new = node.attributes[attribute].as_graph(), written.graph
    known = {value.name: value for inner in old.all_nodes() for value in inner.inputs if value is not None}
    formal = {value.name for value in old.inputs}
    for value in tuple(new.inputs):
        if value.name not in formal:
            value.replace_all_uses_with(known[value.name])
            new.inputs.remove(value)
    for before, after in zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True):
        after.type, after.shape = before.type, before.shape
    own = {item.name for item in _named(old)}
    added = [item for item in _named(new) if item.name not in own]
    constants = [value for graph in (new, *new.subgraphs()) for value in graph.initializers.values()]
    for item in (*added, *constants):
        if item.name:
            fresh = network.editor.fresh_node_name if isinstance(item, ir.Node) else network.editor.fresh
            item.name = fresh(f"{attribute}_{item.name}")
    for inner in old.all_nodes():
        inner.resize_inputs(0)
    network.model.opset_imports.update(written.opset_imports)
    new.name = old.name
    node.attributes[attribute] = ir.AttrGraph(attribute, new)


def _named(graph: ir.Graph) -> list[ir.Node | ir.Value]:
    nodes = list(graph.all_nodes())
    return [*nodes, *(value for node in nodes for value in node.outputs)]
