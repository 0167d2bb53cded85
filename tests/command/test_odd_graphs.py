"""Valid graphs that are written in unusual ways."""

import numpy as np
import onnx
import pytest
from builders import build, gaussian, optimized_op_types, output_snr_db, quantized

IMAGE = "(float[n,16,8,8] x) => (float[a,b,c,d] y)"
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Einsum"}
OUTLIERS = np.where(np.arange(64) % 32, 1, 60).astype("f")

both_forms = pytest.mark.parametrize("form", ["qdq", "qlinear"])


def samples(*shape):
    return [{"x": gaussian(100 + index, *shape)} for index in range(24)]


def weight(seed, *shape):
    return gaussian(seed, *shape, scale=0.1)


def between_convolutions(nodes, channels=16, **arrays):
    """`nodes` lead from `a` to `z`."""
    text = f"{IMAGE} {{a = Conv<pads=[1,1,1,1]>(x, first) {nodes} y = Conv(z, last)}}"
    return build(text, **{"first": weight(1, 16, 16, 3, 3), "last": weight(2, 16, channels, 3, 3), **arrays})


def check(model, feeds, folder, form="qdq"):
    """The file is close to the model, has its interface, and runs every layer as integers."""
    result = quantized(model, feeds[:20], folder, format=form, threads=1)
    assert result.passed, result.summary
    onnx.checker.check_model(result.path, full_check=True)
    written = onnx.load(result.path).graph
    for ours, theirs in ((written.input, model.graph.input), (written.output, model.graph.output)):
        assert [value.name for value in ours] == [value.name for value in theirs]
    assert not FLOAT_KERNELS & set(optimized_op_types(result.path))
    assert output_snr_db(model, result.path, feeds[20:]) > 27
    return result


@both_forms
@pytest.mark.parametrize("again", ["x", "y"])
def test_an_output_that_is_an_input_or_another_output_keeps_its_name(tmp_path, form, again):
    text = f"(float[n,16,8,8] x) => (float[n,16,8,8] y, float[n,16,8,8] {again}) {{y = Conv(x, w)}}"
    check(build(text, w=weight(1, 16, 16, 1, 1)), samples(1, 16, 8, 8), tmp_path, form)


@both_forms
def test_a_convolution_with_a_computed_bias(tmp_path, form):
    nodes = "m = ReduceMax<axes=[0,2,3], keepdims=0>(x) bias = MatMul(m, u) z = Conv(a, v, bias)"
    model = between_convolutions(nodes, u=weight(3, 16, 16), v=weight(4, 16, 16, 1, 1))
    check(model, samples(1, 16, 8, 8), tmp_path, form)


@pytest.mark.parametrize(
    ("equation", "operands", "shape", "rank"),
    [
        ("ntc,oc->nto", "x, w", (24, 64), 3),
        ("...c, cho -> ...ho", "x, w", (64, 4, 8), 4),
        ("cot,ntc->on", "w, x", (64, 24, 8), 2),
    ],
)
def test_an_einsum_with_a_weight_runs_as_integers(tmp_path, equation, operands, shape, rank):
    text = f"""(float[n,8,64] x) => (float[{",".join("abcd"[:rank])}] y)
        {{y = Einsum<equation="{equation}">({operands})}}"""
    check(build(text, w=weight(1, *shape)), samples(2, 8, 64), tmp_path)


@both_forms
@pytest.mark.parametrize("nodes", ["y = MatMul(w, x)", "p = MatMul(x, w) y = Add(p, b)"])
def test_a_vector_times_a_matrix_runs_as_integers(tmp_path, form, nodes):
    model = build(f"(float[256] x) => (float[256] y) {{{nodes}}}", w=weight(1, 256, 256), b=gaussian(2, 256))
    check(model, samples(256), tmp_path, form)


@both_forms
def test_a_matmul_and_a_residual_are_not_merged_into_a_float_gemm(tmp_path, form):
    model = build("(float[n,64] x) => (float[n,64] y) {p = MatMul(x, w) y = Add(p, x)}", w=weight(1, 64, 64))
    check(model, samples(8, 64), tmp_path, form)


@both_forms
@pytest.mark.parametrize("layer", ["Gemm", "MatMul"])
@pytest.mark.parametrize(
    "nodes",
    [
        "r = Relu(a) y = Softmax(r)",
        "b = MatMul(a, v) y = Max(a, b)",
        "t = Slice(a, one, end) b = MatMul(t, v) y = Concat<axis=0>(a, b)",
    ],
)
def test_a_layer_that_writes_float_is_fused_whatever_follows(tmp_path, form, layer, nodes):
    text = f"(float[n,64] x) => (float[m,64] y) {{a = {layer}(x, w) {nodes}}}"
    model = build(text, w=weight(1, 64, 64), v=weight(2, 64, 64), one=[1], end=[8])
    check(model, samples(8, 64), tmp_path, form)


def test_a_chain_longer_than_the_recursion_limit(tmp_path):
    pools = " ".join(f"t{index + 1} = MaxPool<kernel_shape=[1,1]>(t{index})" for index in range(1000))
    model = between_convolutions(f"t0 = Relu(a) {pools} [kept] z = Conv(t1000, v)", v=weight(3, 16, 16, 1, 1))
    assert quantized(model, samples(1, 16, 8, 8)[:1], tmp_path, exclude="kept", fast=True).passed


def test_an_lstm_whose_first_output_is_unused(tmp_path):
    text = """(float[n,16,12] x) => (float[1,n,64] y) {a = Conv(x, u) t = Transpose<perm=[2,0,1]>(a)
        every, last = LSTM<hidden_size=16>(t, v, r) y = MatMul(last, w)}"""
    arrays = {"u": weight(1, 16, 16, 3), "v": weight(2, 1, 64, 16), "r": weight(3, 1, 64, 16)}
    check(build(text, w=weight(4, 16, 64), **arrays), samples(4, 16, 12), tmp_path)


@both_forms
def test_a_pool_that_counts_padding_and_rounds_its_size_up(tmp_path, form):
    geometry = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1"
    check(between_convolutions(f"z = AveragePool<{geometry}>(a)"), samples(1, 16, 8, 8), tmp_path, form)


@pytest.mark.parametrize("bounds", [(-0.01, 50), (-50, 0.01), (-1, 1)])
@pytest.mark.parametrize("after", ["Identity", "MaxPool<kernel_shape=[1,2]>"])
def test_a_clip_with_odd_bounds_is_absorbed_and_cuts_nothing_more(tmp_path, bounds, after):
    low, high = np.float32(bounds)
    model = between_convolutions(f"c = Clip(a, low, high) z = {after}(c)", low=low, high=high)
    check(model, samples(1, 16, 8, 8), tmp_path)


@both_forms
def test_a_relu_joined_to_signed_values_is_still_absorbed(tmp_path, form):
    nodes = "r = Relu(a) b = Conv(x, v) z = Concat<axis=1>(r, b)"
    check(between_convolutions(nodes, 32, v=weight(3, 16, 16, 1, 1)), samples(1, 16, 8, 8), tmp_path, form)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
@pytest.mark.parametrize("after", ["Relu", "Sigmoid", "MaxPool<kernel_shape=[2,2]>"])
def test_a_mask_between_convolutions_is_added_in_float(tmp_path, hidden, after):
    mask = np.where(np.indices((8, 8)).sum(0) % 2, hidden, 0).astype("f")
    check(between_convolutions(f"m = Add(a, mask) z = {after}(m)", mask=mask), samples(1, 16, 8, 8), tmp_path)


def test_a_layer_with_an_infinite_bias_stays_in_float(tmp_path):
    text = "(float[n,64] x) => (float[n,64] y) {p = Gemm(x, w, b) y = Softmax(p)}"
    model = build(text, w=weight(1, 64, 64), b=np.where(np.arange(64) % 5, 0, -np.inf).astype("f"))
    result = quantized(model, samples(8, 64), tmp_path)
    assert "its bias holds NaN or infinity" in " ".join(result.summary.split())
    assert output_snr_db(model, result.path, samples(8, 64)) > 35


@pytest.mark.parametrize(("pads", "axes"), [([1, 1], [-2]), ([2, -2], [1])])
def test_a_pad_that_names_its_axes_or_shifts_the_channels(tmp_path, pads, axes):
    first = weight(1, 16, 16, 3, 3) * np.exp(gaussian(5, 16, 1, 1, 1))
    model = between_convolutions("m = Relu(a) z = Pad(m, pads, , axes)", first=first, pads=pads, axes=axes)
    model.opset_import[0].version = 18
    check(model, samples(1, 16, 8, 8), tmp_path)


@both_forms
@pytest.mark.parametrize(
    "nodes",
    [
        "z = Resize<axes=[2,3]>(a, , scales)",
        "s = Shape<start=2>(x) d = Add(s, s) z = Resize<axes=[-2,-1]>(a, , , d)",
        "n = Shape<end=1>(x) p = Concat<axis=0>(n, n) z = Pad(a, p, , axes)",
    ],
)
def test_an_op_that_names_its_axes_still_runs_between_integer_layers(tmp_path, form, nodes):
    model = between_convolutions(nodes, scales=np.float32([2, 2]), axes=[2])
    model.opset_import[0].version = 18
    check(model, samples(1, 16, 8, 8), tmp_path, form)


def test_outliers_before_a_shared_weight_are_worth_a_copy_of_it(tmp_path):
    text = """(float[n,64] x) => (float[n,64] y) {a = LayerNormalization(x, gain) p = MatMul(a, w)
        b = LayerNormalization(p, gain) y = MatMul(b, w)}"""
    check(build(text, gain=OUTLIERS, w=weight(1, 64, 64) / OUTLIERS[:, None]), samples(8, 64), tmp_path)


def test_inputs_far_from_zero_are_centred(tmp_path):
    w = weight(1, 64, 64)
    model = build("(float[n,64] x) => (float[n,64] y) {y = Gemm(x, w, b)}", w=w, b=-300 * w.sum(0))
    check(model, [{"x": feed["x"] + 300} for feed in samples(8, 64)], tmp_path)


@both_forms
def test_a_tensor_that_a_body_reads_too_is_smoothed(tmp_path, form):
    text = """(float[n,64] x) => (float[n,64] y) {n = LayerNormalization(x, gain) h = MatMul(n, u)
        y = Loop(turns, , h) <body = b (int64 i, bool go, float[n,64] s) => (bool more, float[n,64] next)
        {more = Identity(go) p = MatMul(n, v) next = Add(p, s)}>}"""
    arrays = {name: weight(seed, 64, 64) / OUTLIERS[:, None] for seed, name in enumerate("uv")}
    check(build(text, gain=OUTLIERS, turns=np.int64(2), **arrays), samples(8, 64), tmp_path, form)


def test_a_table_that_a_body_reads_too_is_stored_in_8_bits(tmp_path):
    text = """(int64[n] x) => (float[n,64] y) {e = Gather(table, x)
        y = Loop(turns, , e) <body = b (int64 i, bool go, float[n,64] s) => (bool more, float[n,64] next)
        {more = Identity(go) row = Gather(table, i) next = Add(s, row)}>}"""
    model = build(text, table=weight(1, 256, 64), turns=np.int64(3))
    feeds = [{"x": np.arange(index, 256, 32)} for index in range(24)]
    assert check(model, feeds, tmp_path).path.stat().st_size < 0.6 * model.ByteSize()
