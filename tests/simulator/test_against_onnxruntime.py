"""The simulator equals ONNX Runtime bit for bit: the one installed here, and recordings from other CPUs."""

import platform
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import build, gaussian, run_in_onnxruntime
from qdq_cases import ARITHMETIC, CASES, FUSION, PROFILES, graph, simulate

from kernels_int8 import place

PRODUCTS = {"Conv", "MatMul", "Gemm"}


@pytest.fixture(scope="module")
def host():
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "arm64"
    model = graph("a = Q(x, s, z) y = MatMulInteger(a, big)", (1, 2), big=np.full((2, 1), 127, np.int8))
    (total,) = run_in_onnxruntime(model, {"x": np.full((1, 2), 100, np.float32)})
    return "x86-vnni" if total.item() == 2 * 255 * 127 else "x86-avx2"


@pytest.mark.parametrize("name", CASES)
def test_equals_the_installed_runtime(name, host):
    model, feed = CASES[name].model(), CASES[name].feed()
    for expected, actual in zip(run_in_onnxruntime(model, feed), simulate(model, feed, host), strict=True):
        assert len(np.unique(expected)) > 2
        np.testing.assert_array_equal(actual, expected, strict=True)


def full_range(seed, *shape):
    """Weights whose pairs saturate on x86 without VNNI."""
    return np.random.default_rng(seed).integers(-127, 128, shape).astype(np.int8)


def integer_lstm(attributes="", optional="", outputs="y, h, c", directions=1, scales=(40,)):
    shape, state = (directions, *scales), (directions, 3, 10)
    names = [name if name in optional.split() else '""' for name in ("b", "lengths", "h0", "c0", "p")]
    results = ", ".join(f"float[{'t,' * (name == 'y')}d,n,10] {name}" for name in "yhc" if name in outputs)
    return build(
        f"""(float[t,3,7] x) => ({results}) {{{outputs} = com.microsoft.DynamicQuantizeLSTM
        <hidden_size=10 {attributes}>(x, w, r, {", ".join(names)}, ws, wz, rs, rz)}}""",
        w=full_range(0, directions, 7, 40),
        r=full_range(1, directions, 10, 40),
        b=gaussian(2, directions, 80),
        lengths=np.array([2, 5, 0], np.int32),
        h0=gaussian(3, *state),
        c0=gaussian(4, *state),
        p=gaussian(5, directions, 30),
        ws=np.abs(gaussian(6, *shape, scale=0.005)),
        rs=np.abs(gaussian(7, *shape, scale=0.005)),
        wz=np.zeros(shape, np.int8),
        rz=np.zeros(shape, np.int8),
    )


BOTH_WAYS = ', direction="bidirectional"'
LSTMS = {
    "plain": {"outputs": "y"},
    "one scale": {"scales": (), "optional": "b", "attributes": ', direction="reverse"'},
    "both ways": {"attributes": BOTH_WAYS, "directions": 2, "optional": "b lengths h0 c0"},
    # With `lengths` too, ONNX Runtime's own result depends on what its uninitialized memory held.
    "last state only": {"attributes": BOTH_WAYS, "directions": 2, "outputs": '"", h'},
    "settings": {
        "attributes": ', clip=0.8, activations=["HardSigmoid", "Tanh", "Softsign"]',
        "optional": "p",
    },
}


@pytest.mark.parametrize("name", LSTMS)
def test_an_integer_lstm_equals_the_installed_runtime(name, host):
    model, feed = integer_lstm(**LSTMS[name]), {"x": gaussian(8, 6, 3, 7)}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3  # threads would split the batch's range
    results = ort.InferenceSession(model.SerializeToString(), options).run(None, feed)
    for expected, actual in zip(results, simulate(model, feed, host), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def integer_attention():
    return build(
        """(float[2,t,12] x, int32[2] mask, float[2,2,2,p,8] past)
        => (float[2,t,16] y, float[2,2,2,s,8] now) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y, now = com.microsoft.QAttention<num_heads=2, unidirectional=1>
            (q, w, b, scale, ws, mask, zero, wz, past)}""",
        w=full_range(0, 12, 48),
        b=gaussian(1, 48),
        ws=np.abs(gaussian(2, 48, scale=0.005)),
        wz=np.zeros(48, np.int8),
    )


ATTENDED = {
    "x": gaussian(3, 2, 5, 12),
    "mask": np.array([8, 6], np.int32),
    "past": gaussian(4, 2, 2, 2, 3, 8),
}


def test_integer_attention_equals_the_installed_runtime(host):
    model = integer_attention()
    for pair in zip(simulate(model, ATTENDED, host), run_in_onnxruntime(model, ATTENDED), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_the_profile_and_not_the_host_decides_whether_lstm_and_attention_saturate():
    for model, feed in (integer_lstm(), {"x": gaussian(8, 6, 3, 7)}), (integer_attention(), ATTENDED):
        saturated, exact = (simulate(model, feed, profile)[0] for profile in ("x86-avx2", "x86-vnni"))
        assert np.abs(saturated - exact).max() > 0.01


@pytest.mark.parametrize("profile", ["x86-avx2", "arm64"])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_equals_the_recorded_runtime(name, profile):
    with np.load(Path(__file__).with_name("recorded") / f"{profile}.npz") as recording:
        expected = recording[name]
    (actual,) = simulate(ARITHMETIC[name].model(), ARITHMETIC[name].feed(), profile)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("profile", "name"), [("x86-avx2", "conv"), ("x86-avx2", "conv_signed"), ("arm64", "add")]
)
def test_the_recordings_tell_the_profiles_apart(profile, name):
    model, feed = CASES[name].model(), CASES[name].feed()
    assert not np.array_equal(simulate(model, feed, profile), simulate(model, feed, "x86-vnni"))


@pytest.mark.parametrize("name", CASES)
def test_placement_of_products_on_x86(name):
    rows = place(CASES[name].model(), PROFILES["x86-vnni"][1])
    assert (
        tuple(row.op_type for row in rows if row.op_type in PRODUCTS and not row.integer)
        == CASES[name].floats
    )


@pytest.mark.parametrize("name", FUSION)
def test_placement_agrees_with_the_optimized_graph(name, host, tmp_path):
    model, options = FUSION[name].model(), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    optimized = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    kernels = ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat")
    rows = place(model, PROFILES[host][1])
    assert sum(row.integer for row in rows if row.op_type in PRODUCTS) == sum(map(optimized.count, kernels))
