"""Makes Rockchip's rknn-toolkit2 keep a Q/DQ file's integers. The behaviours named here are version 2.5's."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from quant.export.targets.portable import Delivered, Delivery, Target
from quant.export.targets.scripts import script_command
from quant.graph.editor import Editor
from quant.graph.values import constant, is_op, name_of, operands
from quant.ops.network import Network
from quant.options import Format
from quant.plan import Plan

_LARGEST_HALF = np.float32(np.finfo(np.float16).max)


class Rknn(Target):
    runner, package = "run_rknn.py", "rknn-toolkit2"
    has_own_python = True
    compiled = ".rknn"

    def steer(self, network: Network, plan: Plan, form: Format) -> None:
        for node in list(network.graph):
            if is_op(node, "Add", "Sub", "Mul", "Where"):
                _saturate_constants(network.editor, node)
            elif is_op(node, "DequantizeLinear"):
                _move_zero_point(network.editor, node)
                _keep_readers_apart(network.editor, node, plan.placement.integer)

    def deliver(self, delivery: Delivery) -> Delivered:
        files = delivery.shown(delivery.output.suffix), delivery.shown(self.compiled)
        return Delivered(
            script_command(delivery.python, self.runner, "--compile", *files, "rk3588"),
            ("Run the command where rknn-toolkit2 is installed, with your own chip in place of rk3588.",),
        )


def _saturate_constants(editor: Editor, node: ir.Node) -> None:
    """Keep a mask's constant within FP16, which float ops compute in.

    With float32's lowest number in (1 - mask) * lowest, the attention comes out as noise.
    """
    for index, value in enumerate(node.inputs):
        array = constant(value) if value is not None and value.dtype == ir.DataType.FLOAT else None
        if array is not None and np.any(np.abs(array) > _LARGEST_HALF):
            editor.set_input(node, index, np.asarray(np.clip(array, -_LARGEST_HALF, _LARGEST_HALF)))


def _move_zero_point(editor: Editor, dequantize: ir.Node) -> None:
    """Store the same weights one lower, with zero point -1.

    Weights whose zero points are all 0 get a slightly different scale from the toolkit and are rounded
    again, which undoes their fitting. Any others are kept as they are.
    """
    stored, _, zero_point = operands(dequantize)
    if stored.dtype != ir.DataType.INT8 or (values := constant(stored)) is None:
        return
    zeros = np.asarray(constant(zero_point))
    if not zeros.any() and values.min(initial=0) > -128:
        editor.set_input(dequantize, 0, editor.shared(values - np.int8(1), f"{stored.name}_lowered"))
        editor.set_input(dequantize, 2, editor.shared(zeros - np.int8(1), "zero"))


def _keep_readers_apart(editor: Editor, dequantize: ir.Node, integer: Container[str]) -> None:
    """Give a DQ of its own to the graph's output, to the integer readers and to the float ones.

    The toolkit fails with a KeyError on a DQ that is an output and has other readers. Where a float Add
    shares a DQ with a Conv, it takes the Conv's weights for FP16 and fails with a ValueError.
    """
    result = dequantize.outputs[0]
    on_integers = [use for use in result.uses() if name_of(use.node) in integer]
    in_float = [use for use in result.uses() if use not in on_integers]
    groups = [uses for uses in (on_integers, in_float) if uses]
    for uses in groups if result.is_graph_output() else groups[1:]:
        twin = editor.add("DequantizeLinear", operands(dequantize), dequantize, f"{result.name}_inner")
        for reader, index in uses:
            reader.replace_input_with(index, twin)
