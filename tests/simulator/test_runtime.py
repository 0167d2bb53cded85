"""The Runtime's interface: tensors on request, bodies, events, files, and what it refuses."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from builders import build, gaussian, run_in_onnxruntime, saved
from qdq_cases import CASES, CONSTANTS, CONV, IMAGE, OUT, PROFILES, ROWS, XQ, M, W, X, Y, graph, simulate

from kernels_int8 import Events, ModelError, Runtime, place

f32 = np.float32
FEED = {"x": gaussian(0, *IMAGE)}
EXACT = PROFILES["x86-vnni"]


def test_describes_inputs_and_outputs_as_onnxruntime_does():
    runtime = Runtime(CASES["matmul"].model(), *EXACT)
    described = [
        (value.name, value.type, value.shape) for value in runtime.get_inputs() + runtime.get_outputs()
    ]
    assert described == [("x", "tensor(float)", ["N", "S", 32]), ("y", "tensor(float)", ["N", "S", 6])]


@pytest.mark.parametrize("name", ["conv_signed", "conv_relu", "silu", "double_pair", "dynamic_pattern"])
def test_any_tensor_can_be_requested_without_changing_the_result(name):
    model, feed = CASES[name].model(), CASES[name].feed()
    names = ["x", *(tensor.name for tensor in model.graph.initializer)]
    names += [output for node in model.graph.node for output in node.output]
    found = dict(zip(names, simulate(model, feed, "x86-avx2", names), strict=True))
    np.testing.assert_array_equal(found["y"], simulate(model, feed, "x86-avx2")[0])
    for value in onnx.shape_inference.infer_shapes(model).graph.value_info:
        assert found[value.name].dtype == onnx.helper.tensor_dtype_to_np_dtype(
            value.type.tensor_type.elem_type
        )
    assert all(array.flags.c_contiguous and array.flags.writeable for array in found.values())


def test_tensors_keep_the_files_own_meaning():
    case = CASES["conv_signed"]
    stored, inside, y = simulate(case.model(), case.feed(), outputs=["y_q", "c", "y"])
    np.testing.assert_array_equal((stored.astype(f32) - CONSTANTS["zs"]) * CONSTANTS["sy"], y)
    np.testing.assert_allclose(inside.clip(y.min(), y.max()), y, atol=0.0201)


def test_results_do_not_share_memory_with_feeds():
    feed = {"x": np.arange(6, dtype=np.uint8)}
    (y,) = simulate(build("(uint8[6] x) => (y) { y = Reshape(x, shape) }", shape=[2, 3]), feed)
    assert not np.shares_memory(y, feed["x"])


def test_threads_may_share_a_runtime():
    runtime = Runtime(CASES["matmul_add_free"].model(), *EXACT)
    feeds = [{"x": gaussian(seed, 2, seed + 1, 32)} for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: runtime.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, runtime.run(None, feed)[0])


@pytest.mark.parametrize(
    "name", ["conv", "matmul", "silu", "concat", "softmax", "global_average_pool", "max_pool"]
)
def test_an_empty_batch(name):
    case = CASES[name]
    model, x = graph(case.body, ("N", *case.shape[1:])), case.feed()["x"]
    assert simulate(model, {"x": x[:0]})[0].shape == simulate(model, {"x": x})[0][:0].shape


def test_dead_tensors_are_freed():
    chain = " ".join(f"t{i + 1} = ms.QLinearAdd(t{i}, s, z, e, s, z, s, z)" for i in range(30))
    runtime = Runtime(graph(f"t0 = Q(x, s, z) e = Q(x, s2, z) {chain} y = Identity(t30)", (1 << 18,)), *EXACT)
    feed = {"x": gaussian(0, 1 << 18)}
    tracemalloc.start()
    runtime.run(None, feed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 << 18


def test_counts_saturated_pairs_and_overflows():
    weights, bias = np.array([[127, 127], [127, 1]], np.int8), np.array([0, 2**31 - 1], np.int32)
    model = graph("a = Q(x, s, z0) y = ms.QGemm(a, s, z0, m, s, zs0, b)", (3, 2), m=weights, b=bias)
    model.graph.node[1].name = "layer"
    feed = {"x": np.full((3, 2), 100, f32)}
    for profile, expected in [("x86-avx2", Events(6, 6)), ("arm64", Events(0, 6))]:
        runtime = Runtime(model, *PROFILES[profile], count_events=True)
        runtime.run(None, feed)
        runtime.run(None, feed)
        assert runtime.events == {"layer": expected}


def test_placement_gives_reasons():
    rows = place(graph(X + W + "e = Conv(a, wd) c = Relu(e)" + Y + " y2 = Tanh(y)"), EXACT[1])
    reasons = {row.name: row.reason for row in rows if not row.integer}
    assert reasons["e"] == "the Relu after it clamps tighter than the output's range"
    assert reasons["y2"] == "the runtime has no integer Tanh"
    fused = {row.op_type: row for row in place(CASES["conv_relu"].model(), EXACT[1])}
    assert fused["Relu"].integer and fused["Relu"].reason == "fused into e"


LAYER = "a = QDQ(h, s, z) md = DQ(square, s1, zs0) c = MatMul(a, md) r = QDQ(c, sy, zy)"
SQUARE = {"square": np.random.default_rng(0).integers(-64, 64, (32, 32)).astype(np.int8)}


@pytest.mark.parametrize("sign", [-1, 1])
def test_if(sign):
    body = f"""total = ReduceSum<keepdims=0>(x) is_up = Greater(total, zero) h = Tanh(x)
        y = If(is_up) <then_branch = up () => (float[5,32] r) {{ {LAYER} }},
                       else_branch = down () => (float[5,32] n) {{ n = Neg(h) }}>"""
    model, feed = graph(body, ROWS, **SQUARE), {"x": gaussian(0, *ROWS) + f32(sign)}
    runtime = Runtime(model, *EXACT)
    y, inside = runtime.run(["y", "r"], feed)
    np.testing.assert_array_equal(y, run_in_onnxruntime(model, feed)[0])
    assert inside is None if sign < 0 else np.array_equal(inside, y)
    assert [row.integer for row in runtime.placement if row.op_type == "MatMul"] == [True]


@pytest.mark.parametrize(("trips", "stop"), [(0, 9), (3, 9), (9, 1)])
def test_loop(trips, stop):
    body = f"""y, y2 = Loop(trips, go, x) <body = step (int64 i, bool going, float[5,32] h)
        => (bool more, float[5,32] r, float[5,32] each)
        {{ {LAYER} more = Less(i, stop) each = Add(r, x) }}>"""
    model, feed = graph(body, ROWS, trips=trips, stop=stop, go=True, **SQUARE), {"x": gaussian(0, *ROWS)}
    for actual, expected in zip(simulate(model, feed), run_in_onnxruntime(model, feed), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_scan():
    body = f"""start = ReduceMax<keepdims=0>(x, one)
        y, y2 = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[-1],
        body = step (float[5,32] state, float[5,32] row) => (float[5,32] r, float[5,32] n)
        {{ h = Add(state, row) {LAYER} n = Neg(r) }}>"""
    model, feed = graph(body, (5, 3, 32), **SQUARE), {"x": gaussian(0, 5, 3, 32)}
    for actual, expected in zip(simulate(model, feed), run_in_onnxruntime(model, feed), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_sequence_passes_through_a_loop():
    body = f"""empty = SequenceEmpty() all = Loop(trips, , empty)
        <body = step (int64 i, bool going, seq(float[]) kept) => (bool more, seq(float[]) longer)
        {{ more = Identity(going) h = Neg(x) {LAYER} longer = SequenceInsert(kept, r) }}>
        y = ConcatFromSequence<axis=0>(all)"""
    model, feed = graph(body, ROWS, trips=2, **SQUARE), {"x": gaussian(0, *ROWS)}
    np.testing.assert_array_equal(simulate(model, feed)[0], run_in_onnxruntime(model, feed)[0])


@pytest.mark.parametrize("order", ["skip, main", "main, skip"])
@pytest.mark.parametrize("skip", ["Conv(x, other)", "Identity(early)"])
def test_float_layers_around_integer_ones_round_as_in_the_whole_model(skip, order):
    body = f"""e = Conv(x, wf) early = Relu(e) skip = {skip} a = QDQ(early, s2, z0)
        c = Sigmoid(a) g = QDQ(c, sp, z0) main = Conv(g, second, bf) y = Add({order})"""
    constants = {"wf": gaussian(1, 32, 4, 3, 3), "second": gaussian(2, 32, 32, 1, 1), "bf": gaussian(3, 32)}
    model = graph(body, other=gaussian(4, 32, 4, 3, 3), **constants)
    np.testing.assert_array_equal(simulate(model, FEED)[0], run_in_onnxruntime(model, FEED)[0])


def test_out_of_date_shapes_are_ignored():
    model = graph(X + "y = Tanh(a)", ("N", 4))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 4]))
    assert simulate(model, {"x": gaussian(0, 3, 4)})[0].shape == (3, 4)


@pytest.fixture
def large():
    weights = {
        "m": np.random.default_rng(0).integers(-64, 64, (256, 256)).astype(np.int8),
        "mf": gaussian(1, 256, 64),
    }
    return graph(X + "md = DQ(m, s1) e = MatMul(a, md) y = MatMul(e, mf)", (3, 256), **weights), {
        "x": gaussian(2, 3, 256)
    }


def test_external_data(large, tmp_path):
    model, feed = large
    expected = run_in_onnxruntime(model, feed)[0]
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.testing.assert_array_equal(simulate(tmp_path / "m.onnx", feed)[0], expected)
    data = tmp_path / "m.data"
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(ModelError, match=r"m\.data is too short"):
        Runtime(tmp_path / "m.onnx", *EXACT)
    data.unlink()
    with pytest.raises(ModelError, match=r"cannot read the data of tensor.*m\.data"):
        Runtime(tmp_path / "m.onnx", *EXACT)


def test_external_data_must_lie_beside_the_model(large, tmp_path):
    tensor = next(tensor for tensor in large[0].graph.initializer if tensor.name == "m")
    onnx.external_data_helper.set_external_data(tensor, "../elsewhere.data")
    (tmp_path / "m.onnx").write_bytes(large[0].SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        Runtime(tmp_path / "m.onnx", *EXACT)


def test_outlives_its_file_and_leaves_no_scratch_behind(large, tmp_path, monkeypatch):
    model, feed = large
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runtime = Runtime(saved(model, tmp_path / "m.onnx"), *EXACT)
    (tmp_path / "m.onnx").unlink()
    np.testing.assert_array_equal(runtime.run(["y", "md"], feed)[0], run_in_onnxruntime(model, feed)[0])
    gc.disable()  # the weights must go with the last reference, not at some later collection
    del runtime
    left = list(tmp_path.iterdir())
    gc.enable()
    assert not left


QLINEAR = XQ + "c = QLinearConv(a, s, z, w, sw, zw, sy, zy, b)" + OUT


@pytest.mark.parametrize(
    ("body", "constants", "message"),
    [
        (X + CONV + Y, {"s": f32(0)}, "positive and finite, not 0"),
        (X + CONV + Y, {"sy": f32("nan")}, "positive and finite, not nan"),
        (X + CONV + Y, {"sw": -CONSTANTS["sw"]}, "positive and finite"),
        (
            X + CONV + Y,
            {"sw": f32([1] * 5), "zw": np.zeros(5, np.int8)},
            r"scale has shape \[5\].*needs \[8\]",
        ),
        (X + CONV + Y, {"zw": np.zeros(3, np.int8)}, r"8 scale\(s\) and 3 zero point"),
        (X + CONV + Y, {"zw": np.zeros(8, np.uint8)}, "zero point is uint8 and its values are int8"),
        (X + CONV + Y, {"w": np.ones((8, 5, 3, 3), np.int8)}, "4 channels and the weights take 5"),
        (X + CONV + Y, {"w": np.ones((8, 4, 9, 9), np.int8)}, "does not fit"),
        (X + W + "c = Conv<group=3>(a, wd)" + Y, {}, "3 group"),
        (X + W + "c = Conv<strides=[0,1]>(a, wd)" + Y, {}, "strides"),
        (X + W + "c = Conv<kernel_shape=[2,2]>(a, wd)" + Y, {}, "kernel_shape"),
        (X + M + "c = MatMul(a, md)" + Y, {}, "cannot multiply"),
        (QLINEAR, {"sw": f32([1] * 5)}, "5 weight scales for 8"),
        (QLINEAR, {"sw": f32([0] * 8)}, "positive and finite"),
        (QLINEAR, {"b": np.zeros(3, np.int32)}, "3 biases for 8"),
        (QLINEAR, {"b": np.zeros(8, f32)}, "bias is float32"),
        (QLINEAR, {"w": gaussian(0, 8, 4, 3, 3)}, "float32"),
        (XQ + "y = QLinearConv(a, sm, z, w, sw, zw, sy, zy)", {}, "scale must be a single value"),
        (XQ + "y = QLinearConv(a, s, z, w)", {}, "is malformed.*input size 4"),
        (XQ + "y = ms.QLinearAdd(a, s, z, a)", {}, "lacks an input or a scale"),
        (X + W + "c = Conv<pads=1>(a, wd)" + Y, {}, "is malformed.*pads"),
        (XQ + "y = ms.QLinearAdd(a, s, z, wu, s, z, s, z)", {}, "broadcast"),
        (XQ + "y = Gather(a, parts)", {}, "out of bounds"),
        ("y = Neg(missing)", {}, "'missing' is read but never defined"),
        ("e = Neg(y) y = Neg(e)", {}, "depends on its own output"),
        ("y = Neg(x) y = Abs(x)", {}, "defined twice"),
        ("y = Imagined(x)", {}, "Imagined"),
    ],
)
def test_a_malformed_file_is_named_with_its_fault(body, constants, message, tmp_path):
    path = saved(graph(body, **constants), tmp_path / "bad.onnx")
    with pytest.raises(ModelError, match=rf"(?s)bad\.onnx: .*{message}"):
        simulate(path, FEED)


@pytest.mark.parametrize(
    "content", [None, b"", b"plain text", CASES["conv"].model().SerializeToString()[:200]]
)
def test_a_file_that_is_no_model(content, tmp_path):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"bad\.onnx: (cannot be read|is not an ONNX model)"):
        Runtime(tmp_path / "bad.onnx", *EXACT)


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (None, {}, r"inputs are \['x'\], and the feeds hold \[\]"),
        (None, FEED | {"extra": 1}, "extra"),
        (None, FEED["x"], "must map input names"),
        (None, {"x": FEED["x"].astype(np.float64)}, "must be float32, not float64"),
        (None, {"x": FEED["x"][0]}, r"must have shape \[1, 4, 6, 6\], not \[4, 6, 6\]"),
        (None, {"x": "text"}, "must be an array of float32"),
        (["nothing"], FEED, "no tensor named 'nothing'"),
    ],
)
def test_wrong_feeds(outputs, feed, message):
    with pytest.raises(ModelError, match=message):
        simulate(CASES["conv"].model(), feed, outputs=outputs)
