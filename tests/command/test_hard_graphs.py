"""Graphs of the kinds that make a quantizer collapse, crash or quietly stay in float."""

import numpy as np
import onnx
import pytest
from builders import (
    build,
    gaussian,
    op_types,
    optimized_op_types,
    output_snr_db,
    quantized,
    run_in_onnxruntime,
)

import quant

IMAGE = "(float[1,16,8,8] x) => (float[a,b,c,d] y)"
ROWS = "(float[n,64] x) => (float[n,m] y)"
KERNELS = {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat"}
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}

both_forms = pytest.mark.parametrize("form", ["qdq", "qlinear"])


def samples(*shape, count=40):
    return [{"x": gaussian(100 + index, *shape)} for index in range(count)]


def weight(seed, *shape):
    return gaussian(seed, *shape, scale=0.1)


def check(model, feeds, folder, form, floor=28, parts=(lambda outputs: outputs[0],), integer=True, **options):
    result = quantized(model, feeds[:32], folder, format=form, **options)
    assert result.passed, result.summary
    onnx.checker.check_model(result.path, full_check=True)
    assert result.path.stat().st_size < 0.75 * model.ByteSize()
    assert bool(KERNELS & set(optimized_op_types(result.path))) == integer
    for part in parts:
        assert output_snr_db(model, result.path, feeds[32:], part) > floor
    return result


def test_large_neighbouring_weights_saturate_no_pair_by_default(tmp_path):
    model = build(
        IMAGE + "{y = Conv(x, w)}", w=np.random.default_rng(0).uniform(-1, 1, (32, 16, 3, 3)).astype("f")
    )
    path = check(model, samples(1, 16, 8, 8), tmp_path, "qlinear", floor=30).path
    graph = onnx.load(path).graph
    name = next(node.input[3] for node in graph.node if node.op_type == "QLinearConv")
    stored = next(onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name)
    pairs = stored.astype(int).transpose(0, 2, 3, 1).reshape(-1, 2).sum(1)
    assert 120 < np.abs(pairs).max() <= 128


@both_forms
def test_boxes_joined_to_scores_keep_their_scores(tmp_path, form):
    text = """{a = Conv(x, w) b = Sigmoid(a) boxes = Mul(b, size)
        c = Conv(x, v) scores = Sigmoid(c) y = Concat<axis=1>(boxes, scores)}"""
    model = build(IMAGE + text, w=weight(1, 16, 16, 3, 3), v=weight(2, 16, 16, 3, 3), size=np.float32(900))
    check(model, samples(1, 16, 8, 8), tmp_path, form, parts=[lambda o: o[0][:, :16], lambda o: o[0][:, 16:]])


@both_forms
def test_one_layer_that_writes_boxes_and_scores_does_not_drown_the_scores(tmp_path, form):
    sizes = np.where(np.arange(32) < 4, 500, 1).astype("f").reshape(-1, 1, 1, 1)
    model = build(IMAGE + "{y = Conv(x, w)}", w=weight(1, 32, 16, 3, 3) * sizes)
    check(model, samples(1, 16, 8, 8), tmp_path, form, parts=[lambda o: o[0][:, :4], lambda o: o[0][:, 4:]])


@both_forms
def test_mixed_ranges_joined_before_another_layer_do_not_share_a_scale(tmp_path, form):
    text = """{a = Conv(x, w) b = Sigmoid(a) big = Mul(b, size)
        c = Conv(x, v) small = Sigmoid(c) both = Concat<axis=1>(big, small) y = Conv(both, u)}"""
    undo = np.repeat([1 / 300, 1], 16).astype("f").reshape(-1, 1, 1)
    arrays = {"w": weight(1, 16, 16, 3, 3), "v": weight(2, 16, 16, 3, 3), "u": weight(3, 16, 32, 3, 3) * undo}
    check(build(IMAGE + text, size=np.float32(300), **arrays), samples(1, 16, 8, 8), tmp_path, form, floor=25)


@both_forms
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f").min, -1e4])
def test_an_attention_mask_stays_float(tmp_path, form, hidden):
    text = """(float[8,64] x, float[8] mask) => (float[8,64] y) {q = MatMul(x, wq) k = MatMul(x, wk)
        v = MatMul(x, wv) t = Transpose(k) s = MatMul(q, t) m = Add(s, mask)
        p = Softmax(m) y = MatMul(p, v)}"""
    model = build(text, wq=weight(1, 64, 64) / 8, wk=weight(2, 64, 64), wv=weight(3, 64, 64))
    masks = [np.where(np.arange(8) < 2 + index % 6, 0, hidden).astype("f") for index in range(40)]
    check(
        model,
        [feed | {"mask": mask} for feed, mask in zip(samples(8, 64), masks, strict=True)],
        tmp_path,
        form,
    )


@both_forms
@pytest.mark.parametrize("norm", ["a = LayerNormalization(x, gain)", "t = Tanh(x) a = Mul(t, gain)"])
def test_outlier_features_are_smoothed(tmp_path, form, norm):
    gain = np.where(np.arange(64) % 32, 1, 80).astype("f")
    model = build(f"{ROWS} {{{norm} y = MatMul(a, w)}}", gain=gain, w=weight(1, 64, 96) / gain[:, None])
    check(model, samples(8, 64), tmp_path, form, floor=32)


@both_forms
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("bias_shape", [(1, 96), (), (8, 96)])
def test_every_gemm_variant_runs_as_integers(tmp_path, form, trans_a, bias_shape):
    shape = (64, 8) if trans_a else (8, 64)
    text = f"""(float{list(shape)} x) => (float[8,96] y)
        {{y = Gemm<alpha=2.0, beta=0.5, transA={trans_a}, transB=1>(x, w, b)}}"""
    check(
        build(text, w=weight(1, 96, 64), b=gaussian(2, *bias_shape, scale=4)), samples(*shape), tmp_path, form
    )


@both_forms
@pytest.mark.parametrize("shape", ["2,8,64", "n,8,64", "n,t,64"])
def test_a_matmul_with_a_bias_is_not_merged_into_a_float_gemm(tmp_path, form, shape):
    text = f"(float[{shape}] x) => (float[a,b,96] y) {{p = MatMul(x, w) y = Add(p, b)}}"
    result = check(build(text, w=weight(1, 64, 96), b=gaussian(2, 96)), samples(2, 8, 64), tmp_path, form)
    assert not FLOAT_KERNELS & set(optimized_op_types(result.path))


@both_forms
def test_weights_on_the_left_of_a_matmul_run_as_integers(tmp_path, form):
    model = build("(float[n,64,8] x) => (float[n,96,8] y) {y = MatMul(w, x)}", w=weight(1, 96, 64))
    check(model, samples(2, 64, 8), tmp_path, form)


@both_forms
def test_a_stack_of_weight_matrices_runs_as_integers(tmp_path, form):
    model = build("(float[3,n,64] x) => (float[3,n,32] y) {y = MatMul(x, w)}", w=weight(1, 3, 64, 32))
    check(model, samples(3, 8, 64), tmp_path, form)


@both_forms
def test_a_weight_used_twice_is_stored_once(tmp_path, form):
    text = "{a = Conv(x, w, b) t = Tanh(x) c = Conv(t, w, b) y = Add(a, c)}"
    model = build(IMAGE + text, w=weight(1, 64, 16, 3, 3), b=gaussian(2, 64))
    assert check(model, samples(1, 16, 8, 8), tmp_path, form).path.stat().st_size < 0.4 * model.ByteSize()


@both_forms
def test_dead_and_tiny_channels_keep_their_bias(tmp_path, form):
    w = weight(1, 32, 16, 3, 3)
    w[0], w[1] = 0, w[1] * 1e-10
    model = build(IMAGE + "{y = Conv(x, w, b)}", w=w, b=np.full(32, 3, "f"))
    check(model, samples(1, 16, 8, 8), tmp_path, form, parts=[lambda o, c=c: o[0][:, c] for c in range(3)])


@pytest.mark.parametrize(("device", "form"), [("cpu", "qdq"), ("cpu", "qlinear"), ("qnn-htp", "qdq")])
def test_a_grouped_transposed_convolution_stores_8_bits(tmp_path, device, form):
    text = "{y = ConvTranspose<group=2, strides=[2,2]>(x, w, b)}"
    model = build(IMAGE + text, w=weight(1, 16, 24, 4, 4), b=gaussian(2, 48))
    check(model, samples(1, 16, 8, 8), tmp_path, form, integer=False, device=device)


@both_forms
@pytest.mark.parametrize("rank", [1, 3])
def test_convolutions_of_other_ranks_with_same_padding(tmp_path, form, rank):
    sizes = ",".join(f"s{axis}" for axis in range(rank))
    text = f"""(float[1,16,{sizes}] x) => (float[1,32,{sizes.replace("s", "o")}] y)
        {{y = Conv<auto_pad="SAME_LOWER", strides={[2] * rank}>(x, w)}}"""
    check(
        build(text, w=weight(1, 32, 16, *[4] * rank)),
        samples(1, 16, *[7 ** (3 // rank)] * rank),
        tmp_path,
        form,
    )


@both_forms
def test_an_old_opset_with_weights_as_inputs_and_a_clip(tmp_path, form):
    text = """(float[1,16,8,8] x, float[32,16,3,3] w) => (float[a,b,c,d] y)
        {a = Conv(x, w) y = Clip<min=0.0, max=1.5>(a)}"""
    model = build(text, opset=9, w=weight(1, 32, 16, 3, 3))
    model.ir_version = 3
    check(model, samples(1, 16, 8, 8), tmp_path, form)


def constant(name, array):
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))


@both_forms
@pytest.mark.parametrize("both_run", [True, False])
def test_weights_in_constant_nodes_inside_if_branches(tmp_path, form, both_run):
    model = build("""(float[n,64] x, bool flag) => (float[n,96] y) {y = If(flag) <
        then_branch = t () => (float[n,96] a) {a = MatMul(x, w0)},
        else_branch = e () => (float[n,96] b) {b = MatMul(x, w1)}>}""")
    for index, branch in enumerate(model.graph.node[0].attribute):
        branch.g.node.insert(0, constant(f"w{index}", weight(index, 64, 96)))
    flags = [np.array(index % 2 == 0 or (index < 32 and not both_run)) for index in range(40)]
    feeds = [feed | {"flag": flag} for feed, flag in zip(samples(8, 64), flags, strict=True)]
    assert op_types(check(model, feeds, tmp_path, form).path).count("QuantizeLinear") == 1 + both_run


@both_forms
def test_a_loop_body_that_shares_the_outer_weight(tmp_path, form):
    text = """{h = MatMul(x, w) y = Loop(turns, , h) <body = b (int64 i, bool go, float[n,64] s)
        => (bool more, float[n,64] next)
        {more = Identity(go) p = MatMul(s, w) t = Tanh(p) next = Add(t, h)}>}"""
    result = check(build(ROWS + text, w=weight(1, 64, 64), turns=np.int64(3)), samples(8, 64), tmp_path, form)
    assert op_types(result.path).count("QuantizeLinear") == 2


@both_forms
def test_a_half_precision_model_keeps_its_interface(tmp_path, form):
    model = build(ROWS.replace("float", "float16") + "{y = MatMul(x, w)}", w=weight(1, 64, 96).astype("e"))
    feeds = [{"x": feed["x"].astype("e")} for feed in samples(8, 64)]
    assert run_in_onnxruntime(check(model, feeds, tmp_path, form).path, feeds[0])[0].dtype == np.float16


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
def test_each_method_takes_samples_of_different_lengths(tmp_path, method):
    feeds = [{"x": gaussian(index, 1 + index % 23, 64)} for index in range(40)]
    check(
        build(ROWS + "{y = MatMul(x, w)}", w=weight(1, 64, 96)),
        feeds,
        tmp_path,
        "qdq",
        floor=24,
        method=method,
    )


@both_forms
def test_a_table_tied_to_the_output_layer_is_stored_once(tmp_path, form):
    text = """(int64[n,t] x) => (float[n,t,512] y) {e = Gather(table, x) h = LayerNormalization(e, gain)
        w = Transpose(table) y = MatMul(h, w)}"""
    model = build(text, table=weight(1, 512, 64), gain=np.where(np.arange(64) % 32, 1, 9).astype("f"))
    feeds = [{"x": np.random.default_rng(index).integers(0, 512, (2, 16))} for index in range(40)]
    assert check(model, feeds, tmp_path, form).path.stat().st_size < 0.36 * model.ByteSize()


def test_an_excluded_layer_between_integer_layers_really_runs_in_float(tmp_path):
    text = "{a = Conv(x, u) [middle] b = Conv(a, v) c = Relu(b) y = Conv(c, w)}"
    model = build(IMAGE + text, **{name: weight(seed, 16, 16, 3, 3) for seed, name in enumerate("uvw")})
    kernels = optimized_op_types(quantized(model, samples(1, 16, 8, 8), tmp_path, exclude="mid*").path)
    assert kernels.count("QLinearConv") == 2
    assert len([kernel for kernel in kernels if kernel in FLOAT_KERNELS]) == 1


def test_a_model_with_no_weights_is_refused(tmp_path):
    with pytest.raises(quant.InputError, match=r"model\.onnx has no Conv"):
        quantized(build(ROWS + "{y = Relu(x)}"), samples(8, 64), tmp_path)


@both_forms
def test_a_pool_behind_a_float_layer_is_not_moved_onto_the_slow_integer_kernel(tmp_path, form):
    text = "{[stem] a = Conv(x, u) r = Relu(a) p = MaxPool<kernel_shape=[2,2]>(r) y = Conv(p, w)}"
    model = build(IMAGE + text, u=weight(1, 16, 16, 1, 1), w=weight(2, 32, 16, 3, 3))
    kernels = optimized_op_types(check(model, samples(1, 16, 8, 8), tmp_path, form, exclude="stem").path)
    assert kernels.index("MaxPool") < kernels.index("QuantizeLinear")
