"""Move a convolution's computed bias into an Add, since an integer kernel takes only a constant one."""

import numpy as np

from quant.graph.editor import Editor
from quant.graph.values import constant_shape, operand


def add_computed_biases_afterwards(editor: Editor) -> None:
    for node in editor.nodes("Conv", "ConvTranspose"):
        shape, bias = constant_shape(node.inputs[1]), operand(node, 2)
        if shape is not None and bias is not None and bias.const_value is None:
            column = editor.add("Reshape", [bias, np.array([-1, *[1] * (len(shape) - 2)], np.int64)], node)
            editor.append("Add", node.outputs[0], column)
            editor.set_input(node, 2, None)
