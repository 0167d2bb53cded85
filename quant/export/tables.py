"""Writes embedding tables: the rows are looked up as integers, and only those are widened."""

import numpy as np
import onnx_ir as ir

from quant.planning.network import Network
from quant.planning.plan import Weights


def write_table(network: Network, table: ir.Value, weights: Weights, column_scale: np.ndarray | None) -> None:
    editor = network.editor
    stored = editor.shared(weights.values[0], f"{table.name}_quantized")
    per_row = weights.scale.size > 1
    scale = editor.shared(weights.scale[0] if per_row else weights.scale.reshape(()), "scale")
    zero = editor.shared(np.int8(0), "zero")
    for gather in table.consumers():
        if gather.op_type != "Gather" or gather.graph is not network.graph:
            continue
        if not per_row and column_scale is None and not network.device.runs("Gather", "int8"):
            gather.replace_input_with(
                0, editor.before(gather, "DequantizeLinear", [stored, scale, zero], "table")
            )
            continue
        indices = gather.inputs[1]
        rows = editor.before(gather, "Gather", [stored, indices], "rows", ir.DataType.INT8)
        gather.attributes.clear()
        if per_row:
            widened = editor.before(gather, "Cast", [rows], "rows", to=ir.DataType.FLOAT)
            op, inputs = "Mul", [widened, editor.before(gather, "Gather", [scale, indices], "row_scale")]
        else:
            op, inputs = "DequantizeLinear", [rows, scale, zero]
        if column_scale is not None:
            columns = editor.shared(column_scale.astype(np.float32), "column_scale")
            op, inputs = "Mul", [editor.before(gather, op, inputs, "rows"), columns]
        editor.become(gather, op, inputs)
