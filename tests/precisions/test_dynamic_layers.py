import numpy as np
import pytest
from builders import build, gaussian
from precision_models import language_model, products, rows, tokens, weight, write

pytestmark = pytest.mark.parametrize("form", ["qdq", "qlinear"])


@pytest.mark.parametrize("with_data", [False, True])
def test_every_product_runs_as_one_kernel(tmp_path, form, with_data):
    data, feed = rows(1, 32, 71) if with_data else None, {"x": rows(9, 4, 71)}
    written = write(tmp_path, products(71), data, precision="dynamic", format=form)
    fused = written.fused_ops()
    assert fused["DynamicQuantizeMatMul"] == 4
    assert not {"MatMulInteger", "Cast", "Add", "Transpose"} & set(fused)
    assert written.snr(feed) > 30
    assert written.simulated_snr(feed, "x86-vnni") > 100
    assert written.stored_bytes < written.source.stat().st_size / 3.5
    assert {node.domain for node in written.model.graph.node} == {"", "com.microsoft" * (form == "qlinear")}


@pytest.mark.parametrize("with_data", [False, True])
def test_a_tied_head_is_stored_once(tmp_path, form, with_data):
    written = write(
        tmp_path, language_model(), tokens(1, 32) if with_data else None, precision="dynamic", format=form
    )
    assert written.stored_bytes < 1.2 * (301 * 64 + 64 * 64)
    assert written.fused_ops()["DynamicQuantizeMatMul"] == 2
    assert written.snr({"ids": tokens(9, 4)}) > 30


def test_layers_that_read_one_tensor_quantize_it_once(tmp_path, form):
    model = build(
        """(float[n, m, 64] x) => (float[n, m, 64] y, float[n, m, 64] z) {
            a = MatMul(x, w1)
            y = Add(b1, a)
            z = MatMul(x, w2)
        }""",
        w1=weight(1, 64, 64),
        b1=gaussian(2, 64),
        w2=weight(3, 64, 64),
    )
    written = write(tmp_path, model, precision="dynamic", format=form)
    assert written.fused_ops() == {"DynamicQuantizeLinear": 1, "MatMulIntegerToFloat": 2}
    assert written.snr({"x": rows(9, 2)}) > 33


def test_a_stack_of_matrices_is_multiplied_right(tmp_path, form):
    model = build("(float[3, n, 64] x) => (float[3, n, 32] y) { y = MatMul(x, w) }", w=gaussian(1, 3, 64, 32))
    assert write(tmp_path, model, precision="dynamic", format=form).snr({"x": rows(9, 3)}) > 30


def test_data_smooths_an_outlying_channel(tmp_path, form):
    gain = np.ones(64, np.float32)
    gain[5] = 100
    model = build(
        "(float[n, m, 64] x) => (float[n, m, 64] y) { a = LayerNormalization(x, gain)\n y = MatMul(a, w) }",
        gain=gain,
        w=weight(1, 64, 64) / gain[:, None],
    )
    feed = {"x": rows(9, 4)}
    without = write(tmp_path, model, precision="dynamic", format=form).snr(feed)
    assert write(tmp_path, model, rows(1, 32), precision="dynamic", format=form).snr(feed) > without + 10
