"""A device as data. Each class is one table of a profile's TOML file, and each field one key."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from kernels_int8.arithmetic import Arithmetic
from kernels_int8.fusion_rules import Fusion, IntegerType
from quant.options import Format, LayerPrecision, Precision

TensorType = Literal[
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
    "float16", "bfloat16", "float32", "float64",
]  # fmt: skip


@dataclass(frozen=True)
class Verification:
    """How far the simulated arithmetic is known to be the device's."""

    level: Literal["bit-exact", "from-source", "scheme-only"] = "scheme-only"
    runtime: str = ""
    """The runtime and version that a test compares with."""
    sources: tuple[str, ...] = ()
    compiled: str = ""
    """The vendor's tool and version that has compiled files made for this profile, if any has."""

    def __post_init__(self) -> None:
        if self.level == "bit-exact" and not self.runtime:
            raise ValueError("a bit-exact profile must name the runtime and version that it equals")

    @property
    def label(self) -> str:
        """The level in the words that every report repeats."""
        if self.level == "bit-exact":
            return f"bit-exact against {self.runtime}"
        basis = "from the vendor's source" if self.level == "from-source" else "scheme only"
        compiled = f"compiled with {self.compiled}" if self.compiled else "never compiled"
        return f"{basis}; results are estimates; {compiled}"

    @property
    def is_untried(self) -> bool:
        return self.level != "bit-exact" and not self.compiled


@dataclass(frozen=True)
class Scheme:
    """The scales and zero points that the device takes. Weights are always written as symmetric int8."""

    activation_type: Literal["uint8", "int8"] = "uint8"
    either_sign: bool = False
    """In another tool's file, activations may have the other 8-bit type too."""
    symmetric_activations: bool = False
    """The zero point is the middle of the type: 0 for int8, 128 for uint8."""
    unsigned_activations: bool = False
    """An exception: an activation that is never negative has the type's lowest value as its zero point."""
    asymmetric_swish: bool = False
    """Another: x * Sigmoid(x) is one table, and may have any zero point if only convolutions read it."""
    symmetric_products: bool = False
    """The same, but only for the inputs of an integer MatMul of two activations."""
    per_channel: tuple[str, ...] = ()
    """Ops whose weights may have a scale for each output channel."""
    asymmetric_weights: Literal["none", "per-tensor", "any"] = "none"
    """Which weights in another tool's file may be uint8 or have a zero point."""
    narrow_weights: bool = False
    """Weights stay in [-127, 127]."""
    pair_limit: bool = False
    """Neighbouring weights keep |w[2j] + w[2j+1]| <= 128, so that a 16-bit sum cannot saturate."""
    pairs_within_taps: bool = False
    """A convolution may begin its pairs anew at each tap, which shifts them if its channels are odd."""
    power_of_two: bool = False
    bias: Literal["int32", "float"] = "int32"
    min_range: float = 0.0
    """The narrowest range, from lowest to highest value, that an activation may have."""
    fixed_ranges: Mapping[str, tuple[float, int]] = field(default_factory=dict, hash=False)
    """The scale and zero point that an op's 8-bit output must have."""
    fixed_ranges_16: Mapping[str, tuple[float, int]] = field(default_factory=dict, hash=False)
    shared_scale: tuple[str, ...] = ()
    """Ops, beyond those that only move data, with one scale and zero point over inputs and output."""
    avoid_ties: tuple[Literal["Sigmoid", "Tanh"], ...] = ()
    """Ops whose input scale is nudged until no result is near a rounding tie, so that kernels which
    approximate the function in different ways give the same integers."""
    max_shift: int | None = None
    """In a weighted op, 0 <= log2(sy / (sx * sw)) <= max_shift."""
    max_add_spread: int | None = None
    """The most octaves between the scales of an Add's inputs."""
    add_shift: tuple[int, int] | None = None
    """Bounds on log2(sy / max(sa, sb)) in an Add."""
    mul_shift: tuple[int, int] | None = None
    """Bounds on log2(sy / (sa * sb)) in a Mul."""
    mul_bits: int | None = None
    """The significant bits of sa * sb / sy in a Mul of two activations. sa is nudged to make it exact."""

    def __post_init__(self) -> None:
        for name in ("min_range", "max_shift", "max_add_spread"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} cannot be negative")
        if self.mul_bits is not None and self.mul_bits < 1:
            raise ValueError("mul_bits must be at least 1")
        lowest = -128 if self.activation_type == "int8" else 0
        for ranges, zero_points in (
            (self.fixed_ranges, range(lowest, lowest + 256)),
            (self.fixed_ranges_16, range(65536)),
        ):
            for op_type, (scale, zero_point) in ranges.items():
                if scale <= 0 or zero_point not in zero_points:
                    raise ValueError(
                        f"the fixed range of {op_type} needs a positive scale and a zero point "
                        f"from {zero_points[0]} to {zero_points[-1]}"
                    )

    def is_symmetric(self, low: Any) -> Any:
        """Whether an activation that reaches down to `low`, a number or an array, must be symmetric."""
        return self.symmetric_activations & ((low < 0) | (not self.unsigned_activations))


@dataclass(frozen=True)
class Placement:
    """Where Q and DQ nodes go, and the limits on the graph as a whole."""

    float_output: tuple[str, ...] = ()
    """Weighted ops whose integer kernel may write float."""
    residual: Literal["both", "skip", "reuse"] = "both"
    """Which inputs of a residual Add are quantized. With `skip`, the Conv's output is not. With `reuse`,
    only a Relu's result that a layer reads quantized anyway."""
    float_when_faster: bool = False
    """Layers that the costs say are faster in float run there, from 8-bit weights."""
    depthwise_multiple: int = 1
    """The fast depthwise kernel takes only multiples of this many channels."""
    integer_only: bool = False
    """Every op between the inputs and the outputs works on integers, not only those between layers."""
    float_as_last_resort: bool = False
    """Sensitive layers stay in float only if the model would collapse. Until then, gates are equalized."""
    static_shapes: bool = False
    max_opset: int | None = None
    contrib_ops: bool = False
    """Ops of the com.microsoft domain are allowed."""
    refused_inputs: Mapping[str, tuple[TensorType, ...]] = field(default_factory=dict, hash=False)
    """Element types that ONNX allows as an op's input and the device does not."""
    refused_outputs: Mapping[str, tuple[TensorType, ...]] = field(default_factory=dict, hash=False)
    fp8_groups: bool = True
    """Convolutions in groups have an FP8 kernel."""
    fp8_max_taps: int | None = None
    """The largest window of a convolution that has one."""

    def __post_init__(self) -> None:
        if self.max_opset is not None and self.max_opset < 13:
            raise ValueError("max_opset must be 13 or more, the oldest opset that is written")

    @property
    def equalizes_gates(self) -> bool:
        return self.integer_only or self.float_as_last_resort


@dataclass(frozen=True)
class Costs:
    """Nanoseconds on one core for a multiply-add (`mac`) or for an element of a tensor."""

    float_mac: float
    int_mac: float
    float_depthwise_mac: float
    int_depthwise_mac: float
    int_narrow_mac: float
    """In a convolution with too few or too odd channels for the fast integer kernel."""
    float_element: float
    int_element: float
    crossing_element: float
    """Quantizing or dequantizing, with the change of layout that goes with it."""
    block_mac: float = 0.033
    """In a matrix product whose weights are stored in 8-bit blocks."""
    int_odd_depthwise_mac: float | None = None
    """In a depthwise convolution whose channels are no multiple of 16, if that differs."""
    requantize_element: float | None = None
    """For each output of an integer convolution, if that differs from `int_element`."""
    int_tap: float | None = None
    """For each position of an integer convolution's window at each output pixel, whatever the channels."""

    def __post_init__(self) -> None:
        if any(cost is not None and cost <= 0 for cost in astuple(self)):
            raise ValueError("every cost must be positive")


@dataclass(frozen=True)
class OtherOps:
    """What becomes of the ops that `[ops]` does not list."""

    precisions: tuple[Literal["fp16", "fp32"], ...] = ("fp32",)
    only: tuple[str, ...] | None = None
    """If given, any op outside this list is unsupported."""
    unsupported: tuple[str, ...] = ()


@dataclass(frozen=True)
class Device:
    """One profile, with whatever it extends merged in."""

    name: str
    extends: str | None = None
    description: str = ""
    target: str = "portable"
    """The toolchain that reads the file: a key of `quant.export.targets.TARGETS`."""
    verification: Verification = Verification()
    formats: tuple[Format, ...] = ("qdq",)
    precisions: tuple[Precision, ...] = ("int8",)
    scheme: Scheme = Scheme()
    placement: Placement = Placement()
    costs: Costs | None = None
    ops: Mapping[str, tuple[LayerPrecision, ...]] = field(default_factory=dict, hash=False)
    other_ops: OtherOps = OtherOps()
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    fusion: Fusion = field(default_factory=Fusion)

    def __post_init__(self) -> None:
        if not self.formats or not self.precisions:
            raise ValueError("formats and precisions each need at least one entry")

    @property
    def activation_types(self) -> tuple[IntegerType, ...]:
        """The types that quantized activations may have in a file."""
        scheme = self.scheme
        narrow: tuple[IntegerType, ...] = (
            ("uint8", "int8") if scheme.either_sign else (scheme.activation_type,)
        )
        return (*narrow, "uint16") if "a16" in self.precisions else narrow

    def precisions_of(self, op_type: str) -> tuple[str, ...]:
        """Every precision in which the device runs an op: none if it is unsupported."""
        others = self.other_ops
        if op_type in others.unsupported:
            return ()
        if op_type not in self.ops and others.only is not None and op_type not in others.only:
            return ()
        listed = self.ops.get(op_type, others.precisions)
        return tuple(precision for precision in listed if precision == "fp32" or precision in self.precisions)

    def runs(self, op_type: str, precision: str) -> bool:
        return precision in self.precisions_of(op_type)
