"""CNNs of the usual blocks with random weights: small ones to fit the cost model to, and deep ones."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTHS = (8, 12, 16, 16, 24, 32, 32, 40, 48, 56, 64, 64, 72, 96, 128, 128, 192, 256)
ACTIVATIONS = ("Relu", "Relu", "Swish", "LeakyRelu", "Clip")


class Builder:
    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.nodes, self.constants = random, [], []
        self.activation = random.choice(ACTIVATIONS)

    def node(self, op_type: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.float32(array), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def conv(self, x: str, inputs: int, outputs: int, side: int = 1, stride: int = 1, group: int = 1) -> str:
        shape = outputs, inputs // group, side, side
        weight, bias = self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:])), np.full(outputs, 0.1)
        geometry = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4, "strides": [stride] * 2}
        return self.node("Conv", x, weight, bias, group=group, **geometry)

    def activate(self, x: str) -> str:
        if self.activation == "Swish":
            return self.node("Mul", x, self.node("Sigmoid", x))
        return self.node(
            self.activation, x, *([np.array(0), np.array(6)] if self.activation == "Clip" else [])
        )

    def block(self, kind: str, x: str, inputs: int, outputs: int) -> str:
        conv, activate = self.conv, self.activate
        if kind == "separable":
            x = activate(conv(x, inputs, inputs, int(self.random.choice([3, 3, 5])), group=inputs))
        elif kind == "inverted":
            wide = inputs * int(self.random.choice([2, 3, 6]))
            inner = activate(conv(activate(conv(x, inputs, wide)), wide, wide, 3, group=wide))
            x = self.node("Add", x, conv(inner, wide, inputs))
        elif kind == "residual":
            x = activate(self.node("Add", x, conv(activate(conv(x, inputs, inputs, 3)), inputs, inputs, 3)))
        elif kind == "joined":
            x, inputs = self.node("Concat", x, activate(conv(x, inputs, inputs)), axis=1), 2 * inputs
        elif kind == "pooled":
            x = self.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        return activate(conv(x, inputs, outputs, 3 if kind == "plain" else 1))

    def model(self, shape: tuple[int, ...], output: str) -> onnx.ModelProto:
        ends = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)]
            for name, sizes in (("x", shape), (output, [None] * 4))
        )
        graph = helper.make_graph(self.nodes, "random", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def random_network(random: np.random.Generator) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A model of a few milliseconds, and a sample for it."""
    builder, usual = Builder(random), random.integers(len(WIDTHS))
    widths = [int(one) for one in random.choice(WIDTHS[max(usual - 2, 0) : usual + 3], 4)]
    side, colours = int(random.uniform(300, 600) / widths[0] ** 0.6), int(random.choice([1, 3, 3]))
    x = builder.activate(builder.conv("x", colours, widths[0], int(random.choice([3, 3, 5, 7])), stride=2))
    kinds = random.choice(["plain", "separable", "separable", "inverted", "residual", "joined", "pooled"], 2)
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        x = builder.block(random.choice(kinds), x, inputs, outputs)
    x = builder.conv(x, widths[-1], int(random.choice([1, 4, 10, 21, 80])))
    sample = random.random((1, colours, 2 * side, 2 * side), np.float32)
    return builder.model(sample.shape, x), {"x": sample}


def deep_network(random: np.random.Generator, layers: int, shape: tuple[int, ...]) -> onnx.ModelProto:
    """Residual blocks of two layers each, all of one size."""
    builder, width = Builder(random), 32
    x = builder.conv("x", shape[1], width, 3)
    for _ in range(layers // 2 - 1):
        branch = builder.conv(builder.node("Relu", builder.conv(x, width, width, 3)), width, width)
        x = builder.node("Add", x, builder.node("Mul", branch, np.array(layers**-0.5)))
    return builder.model(shape, builder.conv(x, width, 10))
