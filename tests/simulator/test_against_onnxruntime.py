"""The simulator equals ONNX Runtime bit for bit: the one installed here, and recordings from other CPUs."""

import platform
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import run_in_onnxruntime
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
