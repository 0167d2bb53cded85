"""Fusion rules and precisions that ONNX Runtime's CPU provider does not have, against plain definitions."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import gaussian, run_in_onnxruntime, snr_db
from qdq_cases import BATCHES, CONSTANTS, CONV, IMAGE, MOVES, ROWS, SAME, XS, B, M, W, X, Y, graph

from kernels_int8 import Arithmetic, Fusion, Runtime

f32 = np.float32
NPU = Fusion(
    onnxruntime=False,
    ops=(*Fusion().ops, "ConvTranspose", "Sub", "HardSwish", "Relu", "Clip"),
    moves=(*Fusion().moves, "Pad", "SpaceToDepth", "Concat", "GlobalMaxPool"),
    activation_types=("uint8", "int8", "uint16", "int16"),
    signed_to_unsigned=False,
    clamps="fused",
    weight_only_matmul="float",
)
GPU = Fusion(
    float_output=("Conv", "MatMul", "Gemm"), float_output_before_q=True, float_bias="float", clamps="fused",
    signed_to_unsigned=False, onnxruntime=False,
)  # fmt: skip
# With power-of-two scales float arithmetic is exact, so the graph read literally is the right answer.
EXACT = {
    "s": f32(2**-5),
    "sy": f32(2**-4),
    "s2": f32(2**-6),
    "sw": f32([2**-8, 2**-9] * 4),
    "sm": f32([2**-8, 2**-9] * 3),
}
EXACT["sb"] = EXACT["s"] * EXACT["sw"]


def literal(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def check_exact(body, fusion, integer_ops, shape=IMAGE, **constants):
    model, feed = graph(body, shape, **(EXACT | constants)), {"x": gaussian(0, *shape)}
    runtime = Runtime(model, Arithmetic(), fusion)
    assert integer_ops <= {row.op_type for row in runtime.placement if row.integer}
    for actual, expected in zip(runtime.run(None, feed), literal(model, feed), strict=True):
        assert len(np.unique(expected)) > 2
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2,2]",
        "strides=[2,3], pads=[1,0,0,2], output_padding=[1,1]",
        "strides=[2,1], dilations=[1,2], pads=[3,1,0,1]",
        'strides=[2,2], auto_pad="SAME_UPPER"',
        'strides=[2,2], auto_pad="SAME_LOWER"',
        "strides=[2,2], output_shape=[12,14]",
        "strides=[2,2], group=2",
    ],
)
def test_conv_transpose(attributes):
    body = X + f"wd = DQ<axis=1>(w, sw) c = ConvTranspose<{attributes}>(a, wd)" + Y
    check_exact(body, NPU, {"ConvTranspose"}, (2, 8, 6, 6), sw=EXACT["sw"][:4])


@pytest.mark.parametrize("clamp", ["Relu(e)", "Clip(e, zero, one_half)"])
@pytest.mark.parametrize("op", ["Conv(a, wd)", "Add(a, a)", "GlobalAveragePool(a)", "Concat<axis=1>(a, a)"])
def test_a_clamp_becomes_the_kernels_limits(op, clamp):
    body = X + W + f"e = {op} c = {clamp}" + Y
    check_exact(body, NPU, {op.split("(")[0].split("<")[0], clamp[:4]}, (8, 4, 4, 4), one_half=f32(0.5))


@pytest.mark.parametrize("op", ["HardSwish(a)", "Relu(a)", "Clip(a, zero, six)", "Sub(a, e)"])
def test_further_elementwise_ops(op):
    check_exact(X + f"e = DQ(kc, s2, zy) c = {op}" + Y, NPU, {op.split("(")[0]})


@pytest.mark.parametrize(
    "op",
    ["Pad(a, pads)", 'Pad<mode="reflect">(a, pads)', "Pad(a, pads, six)", "SpaceToDepth<blocksize=2>(a)"],
)
@pytest.mark.parametrize("front", [X, X.replace("a =", "p =") + W + "e = Conv(p, wd) a = QDQ(e, s, z) "])
def test_further_moves(front, op):
    check_exact(front + f"c = {op}" + SAME, NPU, {op.split("(")[0].split("<")[0]})


def test_float_bias_is_added_unrounded():
    bias = np.round(gaussian(1, 8) * 2**15) / f32(2**15)
    check_exact(XS + W + "y = Conv(a, wd, bf)", GPU, {"Conv"}, bf=bias)
    check_exact(
        XS + W + "e = Conv(a, wd, bf) c = Relu(e) y = QDQ(c, sy, zs0)", GPU, {"Conv", "Relu"}, bf=bias
    )


def test_conv_writes_float_when_its_output_has_two_uses():
    check_exact(X + CONV + Y + " y2 = Neg(c)", GPU, {"Conv"})


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (X + W + B + "y = Conv<pads=[1,1,1,1]>(a, wd, bd)", IMAGE),
        (X + M + "y = Gemm(a, md, bgf)", ROWS),
        (X + M + "y = Gemm<alpha=2.0>(a, md, bgf)", ROWS),
        (X + M + "y = MatMul(a, md)", ROWS),
    ],
)
def test_a_product_left_in_float_has_none_of_the_devices_integer_arithmetic(body, shape):
    model, feed = graph(body, shape), {"x": gaussian(0, *shape)}
    coarse = Arithmetic(accumulate="saturate-pairs", requantize="mantissa10")
    runtime = Runtime(model, coarse, Fusion(onnxruntime=False, activation_types=("int8",)))
    assert runtime.placement[-1].reason == "the runtime's integer kernels do not take uint8 activations"
    assert snr_db(literal(model, feed)[0], runtime.run(None, feed)[0]) > 120


def test_softmax_of_another_runtime_is_the_true_one():
    check_exact(X + "c = Softmax(a) y = QDQ(c, s1, z0)", NPU, {"Softmax"}, ROWS)


def test_leftover_pairs_are_removed():
    fusion = Fusion(ops=(), float_output=("Conv",), remove_leftover_pairs=True, signed_to_unsigned=False)
    feed = {"x": gaussian(0, *IMAGE)}
    (actual,) = Runtime(graph(X + CONV + Y, **EXACT), Arithmetic(), fusion).run(None, feed)
    np.testing.assert_array_equal(actual, literal(graph(X + W + "y = Conv(a, wd)", **EXACT), feed)[0])


@pytest.mark.parametrize("zero_point", [np.uint16(32771), np.int16(-300)])
class TestSixteenBits:
    def constants(self, zero_point):
        scale = f32(2**-10)
        return {"s": scale, "sy": f32(2**-11), "z": zero_point, "zy": zero_point, "sb": scale * EXACT["sw"]}

    def test_conv(self, zero_point):
        body = X + W + B + "e = Conv<pads=[1,1,1,1]>(a, wd, bd) c = Relu(e)" + Y
        check_exact(body, NPU, {"Conv"}, **self.constants(zero_point))

    def test_matmul(self, zero_point):
        check_exact(X + M + "c = MatMul(a, md)" + Y, NPU, {"MatMul"}, ROWS, **self.constants(zero_point))

    def test_matmul_of_activations(self, zero_point):
        constants = self.constants(zero_point) | {"s": f32(2**-8)}
        check_exact(X + "c = MatMul(a, a)" + Y, NPU, {"MatMul"}, **constants)

    @pytest.mark.parametrize("op", ["Add(p, p)", "Sigmoid(p)", MOVES["max_pool_ceil"], MOVES["resize"]])
    def test_other_ops(self, zero_point, op):
        body = f"p = QDQ(x, s, z) c = {op}" + SAME
        check_exact(body, NPU, {op.split("(")[0].split("<")[0]}, **self.constants(zero_point))

    def test_sums_past_32_bits_are_exact(self, zero_point):
        weights, top = np.full((1024, 1), 127, np.int8), np.iinfo(zero_point.dtype).max
        model = graph(X + "md = DQ(m, s) y = MatMul(a, md)", (1, 1024), m=weights, s=f32(1), z=zero_point)
        (y,) = Runtime(model, Arithmetic(), NPU).run(None, {"x": np.full((1, 1024), 1e6, f32)})
        assert y.item() == f32((top - int(zero_point)) * 127 * 1024) > 2**31

    def test_onnxruntime_does_not_fuse_them(self, zero_point):
        runtime = Runtime(graph(X + CONV + Y, **self.constants(zero_point)), Arithmetic(), Fusion())
        (conv,) = (row for row in runtime.placement if row.op_type == "Conv")
        assert not conv.integer and zero_point.dtype.name in conv.reason


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_in_blocks(bits):
    values, scales = np.random.default_rng(0).integers(-8, 8, (64, 6)), gaussian(1, 2, 6, scale=0.1)
    model = graph("md = DQ<axis=0, block_size=32>(m, sm) y = MatMul(x, md)", (5, 64), sm=scales)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "m")
    element_type = onnx.TensorProto.INT4 if bits == 4 else onnx.TensorProto.INT8
    weight.CopyFrom(onnx.helper.make_tensor("m", element_type, values.shape, values.ravel()))
    feed = {"x": gaussian(2, 5, 64)}
    real = feed["x"] @ (values * scales.repeat(32, axis=0))
    assert snr_db(real, Runtime(model, Arithmetic(), NPU).run(None, feed)[0]) > 100
    (rewritten,) = Runtime(model, Arithmetic(), Fusion()).run(None, feed)
    np.testing.assert_array_equal(rewritten, run_in_onnxruntime(model, feed)[0])
    assert snr_db(real, rewritten) > 35


def test_matmul_n_bits():
    body = "y = ms.MatMulNBits<K=32, N=6, bits=4, block_size=32, accuracy_level=4>(x, packed, sm)"
    model = graph(body, BATCHES, packed=CONSTANTS["mt"][:, None, :16].view(np.uint8))
    feed = {"x": gaussian(0, 2, 3, 32)}
    (actual,) = Runtime(model, Arithmetic(), Fusion()).run(None, feed)
    np.testing.assert_array_equal(actual, run_in_onnxruntime(model, feed)[0])


def test_each_half_precision_op_rounds():
    body = (
        "h = Cast<to=10>(x) e = Add(h, big) g = Sub(e, big) p = Mul(g, big) q = Div(p, big) y = Cast<to=1>(q)"
    )
    big, x = np.float16(2048), f32([0.4, 1.2, 3.3, 40])
    (actual,) = Runtime(graph(body, (4,), big=big), Arithmetic(), Fusion()).run(None, {"x": x})
    np.testing.assert_array_equal(actual, [0, 2, 4, np.inf])


def test_half_precision_conv_and_bias_round_separately():
    weight, bias = gaussian(1, 8, 4, 1, 1).astype(np.float16), gaussian(2, 8, 1, 1).astype(np.float16)
    model = graph("h = Cast<to=10>(x) c = Conv(h, w) e = Add(c, b) y = Cast<to=1>(e)", w=weight, b=bias)
    runtime, feed = Runtime(model, Arithmetic(), Fusion()), {"x": gaussian(0, *IMAGE)}
    (product,), (y,) = runtime.run(["c"], feed), runtime.run(None, feed)
    assert product.dtype == np.float16
    np.testing.assert_array_equal(y, (product + bias).astype(f32))
