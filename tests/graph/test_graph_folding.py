"""Constant arithmetic that goes into layers."""

import numpy as np
import pytest
from builders import build, gaussian
from cleaning import cleaned, f32, i64

IMAGE = "(float[n,4,8,8] x) => (float[n,c,h,w] y)"
ROWS = "(float[n,6] x) => (float[n,c] y)"
TOKENS = "(float[n,t,6] x) => (float[n,t,c] y)"
W = gaussian(1, 4, 4, 3, 3)


def norm(channels):
    scale, bias, mean, root = gaussian(2, 4, channels, scale=0.3)
    return {"s": 1 + scale, "b": bias, "m": mean, "v": root**2 + 0.5}


@pytest.mark.parametrize(
    ("signature", "layer", "weight", "ops"),
    [
        (IMAGE, "Conv<group=2>(x, w)", (6, 2, 3, 3), ["Conv"]),
        (IMAGE, "ConvTranspose<group=2, strides=[2,2]>(x, w)", (4, 3, 2, 2), ["ConvTranspose"]),
        (ROWS, "Gemm<transB=1>(x, w)", (6, 6), ["Gemm"]),
        (ROWS, "Gemm(x, w)", (6, 6), ["Gemm"]),
        (ROWS, "MatMul(x, w)", (6, 6), ["Gemm"]),
    ],
)
def test_batch_norm_and_arithmetic_fold_into_the_layer_before(tmp_path, signature, layer, weight, ops):
    body = f"{{a = {layer} n = BatchNormalization(a, s, b, m, v) p = Mul(k, n) q = Sub(k, p) y = Div(q, d)}}"
    per_channel = 3 + gaussian(3, 6, *[1] * (len(weight) - 2))
    model = build(signature + body, w=gaussian(1, *weight), k=f32(1.5), d=per_channel, **norm(6))
    result = cleaned(model, tmp_path)
    assert result.ops == ops
    assert {"BatchNormalization_1", "BatchNormalization", "Div_4"} <= set(*result.origins.values())


def test_a_matmul_of_three_axes_keeps_one_add(tmp_path):
    body = "{a = MatMul(x, w) p = Add(a, b) q = Mul(p, b) y = Add(q, b)}"
    model = build(TOKENS + body, w=gaussian(1, 6, 5), b=gaussian(2, 5))
    assert cleaned(model, tmp_path).ops == ["MatMul", "Add"]


@pytest.mark.parametrize(
    ("step", "operand"),
    [
        ("Add(a, k)", gaussian(2, 4)),  # along the width, which is as long as the channels
        ("Mul(a, k)", gaussian(2, 1, 4, 4, 4)),
        ("Div(k, a)", f32(2)),
        ("Add(a, k)", f32(0, 0, -1e9, 0).reshape(4, 1, 1)),
    ],
)
def test_other_arithmetic_stays(tmp_path, step, operand):
    model = build(IMAGE + f"{{a = Conv(x, w) y = {step}}}", w=gaussian(1, 4, 4, 5, 5), k=operand)
    assert cleaned(model, tmp_path, tolerance=1e-2).ops == ["Conv", step[:3]]


def test_a_tensor_with_another_reader_is_not_folded(tmp_path):
    model = build(IMAGE + "{a = Conv(x, w) p = Mul(a, k) y = Max(a, p)}", w=W, k=f32(0.1))
    assert cleaned(model, tmp_path).ops == ["Conv", "Mul", "Max"]


def test_a_shared_weight_stays_one_initializer(tmp_path):
    body = "{a = Conv(x, w) p = Mul(x, k) c = Conv(p, w) q = Mul(c, k) y = Add(a, q)}"
    result = cleaned(build(IMAGE + body, w=W, k=f32(0.1)), tmp_path)
    assert [name for name, weight in result.weights.items() if weight.ndim == 4] == ["w"]


def test_a_tied_table_is_transposed_but_not_scaled(tmp_path):
    text = """(int64[n] i) => (float[n,v] y) {e = Gather(table, i) t = Transpose(table)
        p = MatMul(e, t) y = Mul(p, k)}"""
    table = gaussian(1, 200, 8)
    result = cleaned(build(text, table=table, k=f32(0.5)), tmp_path, [{"i": i64(3, 7)}])
    assert result.ops == ["Gather", "MatMul", "Mul"]
    np.testing.assert_array_equal(result.weights["t"], table.T)


@pytest.mark.parametrize("kept", ["BatchNormalization_1", "BatchNormalization"])
def test_a_kept_node_is_not_merged(tmp_path, kept):
    model = build(IMAGE + "{a = Conv(x, w) y = BatchNormalization(a, s, b, m, v)}", w=W, **norm(4))
    assert cleaned(model, tmp_path, keep=[kept]).ops == ["Conv", "BatchNormalization"]


@pytest.mark.parametrize(
    ("attributes", "ops"),
    [
        ("<group=2>", ["Relu", "Conv"]),
        ("<group=2, pads=[1,0,1,0]>", ["Relu", "Add", "Conv"]),
        ('<group=2, auto_pad="SAME_LOWER">', ["Relu", "Add", "Conv"]),
    ],
)
def test_arithmetic_folds_into_the_convolution_after(tmp_path, attributes, ops):
    body = f"""{{r = Relu(x) n = BatchNormalization(r, s, b, m, v) p = Div(n, k) q = Add(p, k)
        y = Conv{attributes}(q, w)}}"""
    model = build(IMAGE + body, w=gaussian(1, 6, 2, 3, 3), k=f32(6), **norm(4))
    assert cleaned(model, tmp_path).ops == ops


def test_a_factor_passes_through_squeeze_and_excite(tmp_path):
    body = """{p = Mul(x, k) g = GlobalAveragePool(p) c = Conv(g, u) s = Sigmoid(c) e = Mul(p, s)
        y = Conv(e, w)}"""
    model = build(IMAGE + body, k=f32(0.3), u=gaussian(2, 4, 4, 1, 1), w=W)
    assert cleaned(model, tmp_path).ops == ["GlobalAveragePool", "Conv", "Sigmoid", "Mul", "Conv"]


def test_a_factor_does_not_pass_through_a_square(tmp_path):
    model = build(IMAGE + "{p = Mul(x, k) e = Mul(p, p) y = Conv(e, w)}", k=f32(0.3), w=W)
    assert cleaned(model, tmp_path).ops == ["Mul", "Mul", "Conv"]


@pytest.mark.parametrize(
    ("step", "operand"), [("Mul", f32(1, 1, 1, 0.001).reshape(4, 1, 1)), ("Sub", f32(1000))]
)
def test_a_step_that_conditions_the_input_stays(tmp_path, step, operand):
    model = build(IMAGE + f"{{p = {step}(x, k) y = Conv(p, w)}}", k=operand, w=W)
    assert cleaned(model, tmp_path).ops == [step, "Conv"]


def test_a_step_that_broadcasts_channels_stays(tmp_path):
    text = "(float[n,1,8,8] x) => (float[n,c,h,w] y) {p = Mul(x, k) y = Conv(p, w)}"
    assert cleaned(build(text, k=f32(1, 2, 3, 4).reshape(4, 1, 1), w=W), tmp_path).ops == ["Mul", "Conv"]


def test_scalar_arithmetic_between_other_ops_is_shortened(tmp_path):
    model = build(ROWS + "{a = Div(x, k) b = Add(a, k) c = Mul(k, b) d = Mul(c, k) y = Sub(d, k)}", k=f32(3))
    assert cleaned(model, tmp_path).ops == ["Mul", "Add"]


@pytest.mark.parametrize(
    ("mode", "pads", "filler", "ops"),
    [
        ("constant", (0, 0, 1, 2, 0, 0, 0, 1), 0, ["Conv"]),
        ("constant", (0, 0, 1, 2, 0, 0, 0, 1), 1, ["Pad", "Conv"]),
        ("constant", (0, 0, -1, 0, 0, 0, 0, 1), 0, ["Pad", "Conv"]),
        ("reflect", (0, 0, 1, 1, 0, 0, 1, 1), 0, ["Pad", "Conv"]),
    ],
)
def test_only_zero_padding_folds(tmp_path, mode, pads, filler, ops):
    body = f'{{p = Pad<mode="{mode}">(x, amounts, filler) y = Conv<pads=[1,0,0,1]>(p, w)}}'
    assert cleaned(build(IMAGE + body, amounts=i64(*pads), filler=f32(filler), w=W), tmp_path).ops == ops


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("strides", ["[1,1]", "[2,3]"])
def test_auto_pad_becomes_pads(tmp_path, mode, strides):
    body = f'{{y = Conv<auto_pad="{mode}", strides={strides}>(x, w)}}'
    attributes = cleaned(build(IMAGE + body, w=gaussian(1, 4, 4, 3, 4)), tmp_path).attributes("Conv")
    assert "auto_pad" not in attributes
    assert any(attributes["pads"]) == (mode != "VALID")


def test_auto_pad_stays_when_a_strided_size_is_free(tmp_path):
    text = '(float[1,4,h,w] x) => (float[1,4,a,b] y) {y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, k)}'
    assert cleaned(build(text, k=W), tmp_path).attributes("Conv")["auto_pad"] == b"SAME_UPPER"


@pytest.mark.parametrize(("last", "folds"), [("odd, odd", True), ("odd, even", False)])
def test_a_space_to_depth_stem_becomes_one_convolution(tmp_path, last, folds):
    def part(name, rows, columns):
        return f"{name}0 = Slice(x, {rows}, end, h, two) {name} = Slice({name}0, {columns}, end, w, two) "

    body = part("a", "even", "even") + part("b", "odd", "even") + part("c", "even", "odd")
    body += part("d", *last.split(", ")) + "s = Concat<axis=1>(a, b, c, d) y = Conv<pads=[1,0,1,1]>(s, k)"
    indices = {"even": 0, "odd": 1, "end": 2**63 - 1, "h": 2, "w": -1, "two": 2}
    model = build(
        IMAGE + f"{{{body}}}", k=gaussian(1, 5, 16, 3, 2), **{n: i64(v) for n, v in indices.items()}
    )
    assert (cleaned(model, tmp_path).ops == ["Conv"]) == folds


@pytest.mark.parametrize("bias", [None, (), (1,), (5,), (1, 5), (4, 1), (4, 5)])
@pytest.mark.parametrize("attributes", ["alpha=2.0, beta=0.5", "transA=1, transB=1", "beta=0.0"])
def test_every_gemm_becomes_plain(tmp_path, bias, attributes):
    flipped = "transA" in attributes
    weights = {"w": gaussian(1, *(5, 6) if flipped else (6, 5))}
    weights |= {} if bias is None else {"b": gaussian(2, *bias)}
    text = f"(float[{'6,4' if flipped else '4,6'}] x) => (float[4,5] y)"
    result = cleaned(
        build(f"{text} {{y = Gemm<{attributes}>(x, {', '.join(weights)})}}", **weights), tmp_path
    )
    assert set(result.attributes("Gemm")) <= {"transB"}
    assert [result.weights[name].shape for name in result.node("Gemm").input[2:]] in ([], [(5,)])


def test_gemm_with_computed_operands_becomes_plain(tmp_path):
    text = """(float[4,6] x, float[6,5] w, float[5] b) => (float[4,5] y)
        {y = Gemm<alpha=2.0, beta=0.5>(x, w, b)}"""
    assert sorted(cleaned(build(text), tmp_path).ops) == ["Add", "Gemm", "Mul", "Mul"]
