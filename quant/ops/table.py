"""The op table: one entry for each op that can work on quantized tensors or shapes their ranges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir
from scipy.special import erf, expit

from quant.graph.values import constant, is_op, sole_consumer

Curve = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Op:
    role: Literal["weighted", "arithmetic", "movement", "clamp", "float"] = "float"
    """A movement shares its input's scale; a clamp disappears into its producer's range."""
    data: tuple[int, ...] | None = (0,)
    """The inputs that carry activations; None for all of them."""
    qlinear: str | None = None
    """The operator form, with `com.microsoft:` in front where it is not standard ONNX."""
    gain: Literal["keeps", "reshapes", "sums", "joins"] | None = None
    """How a positive gain on each channel of the input reaches the output, if it does."""
    curve: Curve | None = None
    """The op as an elementwise function of (node, *inputs)."""
    accepts: Callable[[ir.Node], bool] = lambda node: True
    """Whether this node's attributes allow the integer form."""


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """The constant bounds of a Relu or Clip."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    bounds = [-np.inf, np.inf]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (bound := constant(value)) is None:
                return None
            bounds[index] = float(bound.item())
    return bounds[0], bounds[1]


def _clamps_around_zero(node: ir.Node) -> bool:
    bounds = clamp_bounds(node)
    return bounds is not None and bounds[0] <= 0 <= bounds[1] and bounds[0] < bounds[1]


def _is_nearest(node: ir.Node) -> bool:
    attributes = node.attributes
    return (
        attributes.get_string("mode", "nearest") == "nearest"
        and attributes.get_string("coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def _pads_with_zero(node: ir.Node) -> bool:
    fill = node.inputs[2] if len(node.inputs) > 2 else None
    return fill is None or ((array := constant(fill)) is not None and not array.any())


def _has_plain_windows(node: ir.Node) -> bool:
    """ONNX Runtime's integer pool has no dilation, and counts what `ceil_mode` adds as padding."""
    counts_overhang = all(node.attributes.get_int(name, 0) for name in ("ceil_mode", "count_include_pad"))
    return set(node.attributes.get_ints("dilations", (1,))) == {1} and not counts_overhang


def _hard_sigmoid(node: ir.Node, x: np.ndarray) -> np.ndarray:
    return np.clip(node.attributes.get_float("alpha", 0.2) * x + node.attributes.get_float("beta", 0.5), 0, 1)


def _leaky_relu(node: ir.Node, x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, node.attributes.get_float("alpha", 0.01) * x)


def _clip(node: ir.Node, x: np.ndarray) -> np.ndarray:
    return np.clip(x, *(clamp_bounds(node) or (-np.inf, np.inf)))


_MOVE = Op("movement")
_RESHAPE = Op("movement", gain="reshapes")

OPS: dict[str, Op] = {
    "Conv": Op("weighted", qlinear="QLinearConv"),
    "ConvTranspose": Op("weighted"),
    "Gemm": Op("weighted", qlinear="com.microsoft:QGemm"),
    "MatMul": Op("weighted", qlinear="QLinearMatMul"),
    "Add": Op("arithmetic", (0, 1), "com.microsoft:QLinearAdd", "sums", lambda _, a, b: a + b),
    "Sub": Op("arithmetic", (0, 1), None, "sums", lambda _, a, b: a - b),
    "Mul": Op("arithmetic", (0, 1), "com.microsoft:QLinearMul", None, lambda _, a, b: a * b),
    "Concat": Op("arithmetic", None, "com.microsoft:QLinearConcat", "joins"),
    "Sigmoid": Op("arithmetic", qlinear="com.microsoft:QLinearSigmoid", curve=lambda _, x: expit(x)),
    "LeakyRelu": Op("arithmetic", qlinear="com.microsoft:QLinearLeakyRelu", gain="keeps", curve=_leaky_relu),
    "HardSigmoid": Op("arithmetic", curve=_hard_sigmoid),
    "HardSwish": Op("arithmetic", curve=lambda _, x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "Tanh": Op("arithmetic", curve=lambda _, x: np.tanh(x)),
    "AveragePool": Op(
        "arithmetic", (0,), "com.microsoft:QLinearAveragePool", "keeps", accepts=_has_plain_windows
    ),
    "GlobalAveragePool": Op("arithmetic", (0,), "com.microsoft:QLinearGlobalAveragePool", "keeps"),
    "Relu": Op("clamp", gain="keeps", curve=_clip),
    "Clip": Op("clamp", curve=_clip, accepts=_clamps_around_zero),
    "MaxPool": Op("movement", gain="keeps", accepts=lambda node: len(node.outputs) == 1),
    "Resize": Op("movement", gain="keeps", accepts=_is_nearest),
    "Pad": Op("movement", gain="keeps", accepts=_pads_with_zero),
    "Flatten": _RESHAPE,
    "Reshape": _RESHAPE,
    "Squeeze": _RESHAPE,
    "Unsqueeze": _RESHAPE,
    "Transpose": _RESHAPE,
    "Slice": _MOVE,
    "Split": _MOVE,
    "Gather": _MOVE,
    "DepthToSpace": _MOVE,
    "SpaceToDepth": _MOVE,
    "Div": Op(data=(0, 1), curve=lambda _, a, b: a / b),
    "Erf": Op(curve=lambda _, x: erf(x)),
    "Gelu": Op(curve=lambda _, x: x * (1 + erf(x / np.sqrt(2))) / 2),
    "Exp": Op(curve=lambda _, x: np.exp(np.minimum(x, 80))),
}

_UNKNOWN = Op(data=None)


def op_of(node: ir.Node) -> Op:
    return OPS.get(node.op_type, _UNKNOWN) if node.domain == "" else _UNKNOWN


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The node's float32 inputs that carry data, constant or not."""
    indices = op_of(node).data
    chosen = node.inputs if indices is None else [node.inputs[index] for index in indices]
    return [value for value in chosen if value is not None and value.dtype == ir.DataType.FLOAT]


def is_own_gate(node: ir.Node | None) -> bool:
    """Whether the node is the Sigmoid of a SiLU: x * Sigmoid(x)."""
    product = sole_consumer(node.outputs[0]) if is_op(node, "Sigmoid") else None
    return node is not None and is_op(product, "Mul") and node.inputs[0] in product.inputs
