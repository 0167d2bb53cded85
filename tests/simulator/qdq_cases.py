"""Small quantized graphs, shared by the live and the recorded comparisons with ONNX Runtime."""

import re
from dataclasses import dataclass

import numpy as np
from builders import build, gaussian

from kernels_int8 import Runtime
from quant.devices.loading import load_device

PROFILES = {
    device.name: (device.arithmetic, device.fusion)
    for device in map(load_device, ("x86-vnni", "x86-avx2", "arm64"))
}


def _bytes(seed, *shape):
    return np.random.default_rng(seed).integers(-127, 128, shape).astype(np.int8)


def _ramp(count):
    return np.linspace(0.002, 0.004, count, dtype=np.float32)


f32, i64 = np.float32, np.int64
CONSTANTS = {
    # Ratios of these scales are simple fractions, so that many results are ties.
    "s": f32(0.02), "s2": f32(0.03), "sy": f32(0.04), "sp": f32(1 / 256), "sw": _ramp(8), "sm": _ramp(6),
    "s1": f32(0.003), "sb": _ramp(8) * f32(0.02), "sg": _ramp(6) * f32(0.02), "sb_off": _ramp(8) * f32(0.03),
    "z": np.uint8(131), "zy": np.uint8(120), "z0": np.uint8(0), "zs": np.int8(3), "zs0": np.int8(0),
    "zw": np.zeros(8, np.int8), "zm": np.zeros(6, np.int8), "zw_each": np.arange(8, dtype=np.int8),
    "w": _bytes(1, 8, 4, 3, 3), "w1d": _bytes(2, 8, 4, 3), "w3d": _bytes(3, 8, 4, 2, 2, 2),
    "wg": _bytes(4, 8, 2, 3, 3), "wdw": _bytes(5, 8, 1, 3, 3), "wrgb": _bytes(6, 8, 3, 3, 3),
    "wu": _bytes(1, 8, 4, 3, 3).view(np.uint8), "wf": gaussian(7, 8, 4, 3, 3, scale=0.2),
    "m": _bytes(8, 32, 6), "mt": _bytes(9, 6, 32), "mf": gaussian(10, 32, 6, scale=0.2), "v": _bytes(11, 32),
    "b": _bytes(12, 8).astype(np.int32) * 50, "bg": _bytes(13, 6).astype(np.int32) * 50,
    "brows": _bytes(14, 5, 6).astype(np.int32) * 50, "bf": gaussian(15, 8), "bgf": gaussian(16, 6),
    "z16": np.uint16(30000),
    "k": np.uint8(200), "kc": _bytes(17, 4, 1, 1).view(np.uint8), "mask": _bytes(18, 6, 6) > 0,
    "zero": f32(0), "six": f32(6), "twice": f32([1, 1, 2, 2]), "uneven": f32([1, 1, 1.7, 0.6]),
    "size": i64([1, 4, 9, 4]), "same": i64([1, 4, 6, 6]), "flat": i64([0, -1]), "one": i64([1]),
    "first": i64([0]), "parts": i64([1, 3]), "picks": i64([[2, -1]]), "last2": i64([2, 3]),
    "starts": i64([-1, 1]), "ends": i64([-100, 5]), "steps": i64([-2, 2]), "repeats": i64([1, 2, 1, 2]),
    "wider": i64([2, 1, 1, 1]), "pads": i64([0, 0, 1, 2, 0, 1, -1, 1]),
    "spots": _bytes(19, 1, 2, 3, 6).astype(i64) % 4,
}  # fmt: skip
IMAGE = (1, 4, 6, 6)


@dataclass(frozen=True)
class Case:
    body: str
    shape: tuple = IMAGE
    floats: tuple = ()  # the op types that ONNX Runtime leaves in float on x86
    opset: int = 21

    def model(self, **constants):
        return graph(self.body, self.shape, self.opset, **constants)

    def feed(self):
        return {"x": gaussian(0, *(3 if isinstance(size, str) else size for size in self.shape), scale=1.5)}


def graph(body, shape=IMAGE, opset=21, **constants):
    """Input `x`; every tensor named y* is an output. `a = QDQ(b, s, z)` is a pair with integers `a_q`."""
    body = re.sub(r"(\w+) = QDQ\((\w+), ([^)]*)\)", r"\1_q = Q(\2, \3) \1 = DQ(\1_q, \3)", body)
    body = re.sub(r"\bQ\b", "QuantizeLinear", re.sub(r"\bDQ\b", "DequantizeLinear", body))
    words = dict.fromkeys(re.findall(r"\w+\b(?!=)", body))
    used = {name: array for name, array in (CONSTANTS | constants).items() if name in words}
    outputs = ", ".join(word for word in words if re.fullmatch(r"y\d?", word))
    signature = f"(float[{','.join(map(str, shape))}] x) => ({outputs})"
    return build(f"{signature} {{ {body.replace('ms.', 'com.microsoft.')} }}", opset, **used)


def simulate(model, feed, profile="x86-vnni", outputs=None):
    return Runtime(model, *PROFILES[profile], threads=1).run(outputs, feed)


X, XS = "a = QDQ(x, s, z) ", "a = QDQ(x, s, zs) "
X2 = X + "t = Neg(x) u = Transpose<perm=[0,1,3,2]>(t) a2 = QDQ(u, s2, zy) "
Y, YS, SAME = " y = QDQ(c, sy, zy)", " y = QDQ(c, sy, zs)", " y = QDQ(c, s, z)"
W, B = "wd = DQ<axis=0>(w, sw, zw) ", "bd = DQ<axis=0>(b, sb) "
M, BG = "md = DQ<axis=1>(m, sm, zm) ", "bd = DQ<axis=0>(bg, sg) "
CONV = W + "c = Conv(a, wd)"
XQ, OUT = "a = Q(x, s, z) ", " y = DQ(c, sy, zy)"
ROWS, BATCHES = (5, 32), ("N", "S", 32)


def _conv(weight, attributes, shape=IMAGE):
    return Case(X + B + f"wd = DQ<axis=0>({weight}, sw, zw) c = Conv<{attributes}>(a, wd, bd)" + Y, shape)


def _after_conv(op):
    """The op's input is channels-last in memory, with 4 channels."""
    front = (
        X + W + "e = Conv<pads=[1,1,1,1]>(a, wd) f = QDQ(e, sy, zy) g, h = Split<axis=1, num_outputs=2>(f) "
    )
    return Case(front + f"y2 = QDQ(h, sy, zy) p = QDQ(g, sy, zy) c = {op}" + Y)


MOVES = {
    "max_pool": "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(p)",
    "max_pool_ceil": "MaxPool<kernel_shape=[3,2], strides=[2,2], dilations=[1,2], ceil_mode=1>(p)",
    "max_pool_same": 'MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(p)',
    "resize": 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(p, , twice)',
    "resize_uneven": "Resize(p, , uneven)",
    "resize_to_size": 'Resize<coordinate_transformation_mode="align_corners">(p, , , size)',
    "reshape": "Reshape(p, flat)",
    "flatten": "Flatten<axis=2>(p)",
    "transpose": "Transpose<perm=[0,2,3,1]>(p)",
    "squeeze": "Squeeze(p, first)",
    "unsqueeze": "Unsqueeze(p, one)",
    "slice": "Slice(p, starts, ends, last2, steps)",
    "gather": "Gather<axis=1>(p, picks)",
    "gather_elements": "GatherElements<axis=1>(p, spots)",
    "expand": "Expand(p, wider)",
    "tile": "Tile(p, repeats)",
    "depth_to_space": "DepthToSpace<blocksize=2>(p)",
    "reduce_max": "ReduceMax<keepdims=0>(p, one)",
    "reduce_min": "ReduceMin(p, one)",
}

ARITHMETIC = {
    "conv": _conv("w", "pads=[1,1,1,1]"),
    "conv_strided": _conv("w", "strides=[2,1], dilations=[1,2], pads=[0,1,2,1]"),
    "conv_same": _conv("w", 'strides=[2,2], auto_pad="SAME_UPPER"'),
    "conv_1d": _conv("w1d", "pads=[1,0]", (2, 4, 9)),
    "conv_3d": _conv("w3d", "strides=[1,2,1]", (1, 4, 3, 4, 3)),
    "conv_groups": _conv("wg", "group=2"),
    "conv_depthwise": _conv("wdw", "group=8", (1, 8, 6, 6)),
    "conv_channel_multiplier": _conv("wdw", "group=4"),
    "conv_odd_channels": _conv("wrgb", "pads=[1,1,1,1]", (1, 3, 6, 6)),
    "conv_unsigned_weights": Case(X + "wd = DQ(wu, s1, z) c = Conv(a, wd)" + Y),
    "conv_weight_zero_points": Case(X + "wd = DQ<axis=0>(w, sw, zw_each) c = Conv(a, wd)" + Y),
    "conv_signed": Case(XS + CONV + YS),
    "conv_float_bias": Case(X + W + "c = Conv(a, wd, bf)" + Y),
    "conv_float_weights": Case(X + "c = Conv(a, wf, bf)" + Y),
    "conv_weights_quantized_in_graph": Case(X + "wd = QDQ(wf, s1, zs0) c = Conv(a, wd)" + Y),
    "conv_relu": Case(X + W + "e = Conv(a, wd) c = Relu(e) y = QDQ(c, sy, z0)"),
    "conv_clip": Case(X + W + "e = Conv(a, wd) c = Clip(e, zero, six) y = QDQ(c, s, z0)"),
    "matmul": Case(X + M + "c = MatMul(a, md)" + Y, BATCHES),
    "matmul_to_float": Case(X + M + "y = MatMul(a, md)", BATCHES),
    "matmul_by_vector": Case(X + "md = DQ(v, s1, zs0) c = MatMul(a, md)" + Y, ROWS),
    "matmul_of_activations": Case(X2 + "c = MatMul(a, a2)" + Y),
    "gemm": Case(X + BG + "md = DQ<axis=0>(mt, sm, zm) c = Gemm<transB=1>(a, md, bd)" + Y, ROWS),
    "gemm_to_float": Case(X + M + BG + "y = Gemm(a, md, bd)", ROWS),
    "gemm_transposed_scaled": Case(X + M + "c = Gemm<transA=1, alpha=0.7>(a, md)" + Y, (32, 5)),
    "gemm_bias_per_row": Case(X + M + "bd = DQ<axis=1>(brows, sg) c = Gemm(a, md, bd)" + Y, ROWS),
    "gemm_float_weights": Case(X + "c = Gemm(a, mf, bgf)" + Y, ROWS),
    "add": Case(X2 + "c = Add(a, a2)" + Y),
    "add_scalar_first": Case(X + "e = DQ(k, s2, zy) c = Add(e, a)" + Y),
    "add_scalar_second": Case(X + "e = DQ(k, s2, zy) c = Add(a, e)" + Y),
    "add_per_channel_first": Case(X + "e = DQ(kc, s2, zy) c = Add(e, a)" + Y),
    "add_signed": Case(XS + "t = Abs(x) a2 = QDQ(t, s2, zs0) c = Add(a, a2)" + YS),
    "mul": Case(X2 + "c = Mul(a, a2)" + Y),
    "mul_per_channel": Case(X + "e = DQ(kc, s2, zy) c = Mul(a, e)" + Y),
    "silu": Case(X + "e = Sigmoid(a) g = QDQ(e, sp, z0) c = Mul(a, g)" + Y),
    "leaky_relu": Case(X + "c = LeakyRelu<alpha=0.2>(a)" + Y),
    "concat": Case(X2 + "c = Concat<axis=1>(a, a2) y = QDQ(c, s, z)"),
    "where": Case(X2 + "c = Where(mask, a, a2)" + Y),
    "softmax": Case(X + "c = Softmax(a) y = QDQ(c, sp, z0)", ROWS),
    "softmax_inner_axis": Case(X + "c = Softmax<axis=1>(a) y = QDQ(c, s1, z0)"),
    "softmax_flattening": Case(X + "c = Softmax<axis=2>(a) y = QDQ(c, s1, z0)", opset=11),
    "global_average_pool": Case(X + "c = GlobalAveragePool(a) y = QDQ(c, s1, zy)"),
    "average_pool": Case(X + "c = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)" + SAME),
    "average_pool_whole": Case(X + "c = AveragePool<kernel_shape=[2,2]>(a)" + SAME, (4, 32, 2, 2)),
    "average_pool_padded": Case(X + "c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)" + Y),
    "average_pool_counting_pads": Case(
        X + "c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)" + Y
    ),
    "average_pool_ceil": Case(X + "c = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)" + Y),
    "qlinear_conv": Case(XQ + "c = QLinearConv(a, s, z, w, sw, zw, sy, zy, b)" + OUT),
    "qlinear_conv_signed": Case(
        "a = Q(x, s, zs) c = QLinearConv(a, s, zs, w, sw, zw, sy, zs) y = DQ(c, sy, zs)"
    ),
    "qlinear_matmul": Case(XQ + "c = QLinearMatMul(a, s, z, m, sm, zm, sy, zy)" + OUT, BATCHES),
    "qlinear_add": Case(XQ + "e = Q(x, s2, zy) c = ms.QLinearAdd(a, s, z, e, s2, zy, sy, zy)" + OUT),
    "qlinear_mul": Case(XQ + "c = ms.QLinearMul(a, s, z, a, s, z, sy, zy)" + OUT),
    "qlinear_concat": Case(XQ + "c = ms.QLinearConcat<axis=-1>(sy, zy, a, s, z, a, sy, zy)" + OUT),
    "qlinear_where": Case(XQ + "c = ms.QLinearWhere(mask, a, s, z, a, s2, z0, sy, zy)" + OUT),
    "qlinear_sigmoid": Case(XQ + "y = ms.QLinearSigmoid(a, s, z, sp, z0)"),
    "qlinear_leaky_relu": Case(XQ + "y = ms.QLinearLeakyRelu<alpha=0.1>(a, s, z, sy, zy)"),
    "qlinear_softmax_signed": Case(
        "a = Q(x, s, zs) y = ms.QLinearSoftmax<axis=-1, opset=13>(a, s, zs, sp, zs0)", ROWS
    ),
    "qlinear_average_pool": Case(XQ + "y = ms.QLinearAveragePool<kernel_shape=[3,2]>(a, s, z, s1, zy)"),
    "qlinear_global_pool_channels_last": Case(
        XQ + "y = ms.QLinearGlobalAveragePool<channels_last=1>(a, s, z, s1, zy)"
    ),
    "qgemm": Case(XQ + "c = ms.QGemm<transB=1>(a, s, z, mt, sm, zm, bg, sy, zy)" + OUT, ROWS),
    "qgemm_to_float": Case(XQ + "y = ms.QGemm(a, s, z, m, sm, zm, bg)", ROWS),
    "conv_integer": Case(XQ + "y = ConvInteger<pads=[1,1,1,1]>(a, wu, z, zy)"),
    "conv_integer_signed_weights": Case(XQ + "y = ConvInteger(a, w, z)"),
    "matmul_integer": Case(XQ + "y = MatMulInteger(a, m, z, zm)", BATCHES),
    "matmul_integer_to_float": Case(XQ + "y = ms.MatMulIntegerToFloat(a, m, s, sm, z, zm, bgf)", BATCHES),
    "dynamic_matmul": Case("y = ms.DynamicQuantizeMatMul(x, m, sm, zm, bgf)", BATCHES),
    "dynamic_pattern": Case(
        "a, sa, za = DynamicQuantizeLinear(x) i = MatMulInteger(a, m, za, zm) f = Cast<to=1>(i) "
        "both = Mul(sa, sm) e = Mul(f, both) y = Add(e, bgf)",
        BATCHES,
    ),
    "per_axis_pair": Case("a = Q<axis=-1>(x, sm, zm) y = DQ<axis=-1>(a, sm, zm)"),
}

FUSION = {
    "conv_without_q": Case(X + W + "y = Conv(a, wd)", floats=("Conv",)),
    "conv_output_used_twice": Case(X + CONV + Y + " y2 = Neg(c)", floats=("Conv",)),
    "conv_relu_symmetric": Case(X + W + "e = Conv(a, wd) c = Relu(e)" + Y, floats=("Conv",)),
    "conv_bias_scale_off": Case(
        X + W + "bd = DQ<axis=0>(b, sb_off) c = Conv(a, wd, bd)" + Y, floats=("Conv",)
    ),
    "conv_left_float_with_rounded_constants": Case(
        X + "e = Conv(a, wf, bf) c = Relu(e)" + Y, floats=("Conv",)
    ),
    "conv_transpose_with_rounded_constants": Case(X + "c = ConvTranspose(a, wf)" + Y, (1, 8, 4, 4)),
    "conv_through_identity": Case(X + W + "e = Conv(a, wd) c = Identity(e)" + Y),
    "conv_two_equal_quantizers": Case(X + CONV + Y + " y2 = QDQ(c, sy, zy)"),
    "signed_input_shared": Case(XS + CONV + YS + " y2 = Neg(a)", floats=("Conv",)),
    "signed_output_shared": Case(XS + CONV + YS + " y2 = Neg(y)", floats=("Conv",)),
    "signed_gemm_shared": Case(XS + M + "y = Gemm(a, md) y2 = Neg(a)", ROWS),
    "gemm_float_bias_no_q": Case(X + M + "y = Gemm(a, md, bgf)", ROWS, ("Gemm",)),
    "gemm_alpha_and_bias": Case(X + M + BG + "c = Gemm<alpha=2.0>(a, md, bd)" + Y, ROWS, ("Gemm",)),
    "matmul_relu_symmetric": Case(X + M + "e = MatMul(a, md) c = Relu(e)" + Y, ROWS, ("MatMul",)),
    "matmul_add_static": Case(X + M + "e = MatMul(a, md) y = Add(e, bgf)", (2, 3, 32), ("MatMul",)),
    "matmul_add_static_q": Case(X + M + "e = MatMul(a, md) c = Add(e, bgf)" + Y, (2, 3, 32)),
    "matmul_add_free": Case(X + M + "e = MatMul(a, md) y = Add(e, bgf)", BATCHES),
    "matmul_transposed_weight": Case(X + "e = DQ(mt, s1, zs0) md = Transpose(e) y = MatMul(a, md)", ROWS),
    "matmul_weight_only": Case(M + "y = MatMul(x, md)", ROWS, ("MatMul",)),
    "matmul_weight_only_before_q": Case(M + "e = MatMul(x, md) c = Add(e, bgf)" + Y, ROWS, ("MatMul",)),
    "matmul_between_16_bit_pairs": Case(
        M + "a = QDQ(x, s1, z16) c = MatMul(a, md) y = QDQ(c, s1, z16)", ROWS, ("MatMul",)
    ),
    "propagate_forward": Case(X + W + "e = Reshape(a, same) c = Conv(e, wd)" + Y),
    "propagate_backward": Case(
        X + W + "e = Conv(a, wd) r = Relu(e) c = MaxPool<kernel_shape=[2,2]>(r) y = QDQ(c, sy, z0)"
    ),
    "no_propagation_over_flatten": Case(
        X + "e = Flatten(a) md = DQ(m, s, zs0) y = MatMul(e, md)", (1, 2, 4, 4), ("MatMul",)
    ),
    "double_pair": Case(X + W + "e = QDQ(a, s2, z0) c = Conv(e, wd)" + Y),
    "rescaling_relu": Case(X + "c = Relu(a) y = QDQ(c, s2, z0)"),
    "float_op_between_pairs": Case(X + "c = HardSigmoid(a) y = QDQ(c, sp, z0)"),
}

CASES = {
    **ARITHMETIC,
    **FUSION,
    **{name: Case(X.replace("a =", "p =") + f"c = {op}" + SAME) for name, op in MOVES.items()},
    **{f"{name}_after_conv": _after_conv(op) for name, op in MOVES.items()},
    "concat_after_conv": _after_conv("Concat<axis=1>(p, a)"),
    "add_after_conv": _after_conv("Add(p, a)"),
}
