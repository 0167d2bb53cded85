import numpy as np
import pytest
from builders import build, gaussian
from precision_models import language_model, products, rows, tokens, weight, write

FORMS = ["qdq", "qlinear"]
LEAST_SNR = {"w4": 13, "w8": 33}
# Each block of 32 has a float32 scale, and in 4 bits a zero point.
BYTES_PER_WEIGHT = {"w4": (16 + 4 + 0.5) / 32, "w8": (32 + 4) / 32}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", ["w4", "w8"])
@pytest.mark.parametrize("width", [64, 71])
def test_every_product_runs_as_one_kernel_without_data(tmp_path, form, precision, width):
    written, feed = (
        write(tmp_path, products(width), precision=precision, format=form),
        {"x": rows(9, 4, width)},
    )
    assert written.fused_ops() == {"MatMulNBits": 4, "Relu": 1, "ReduceMax": 1, "Tanh": 1}
    assert written.snr(feed) > LEAST_SNR[precision]
    assert written.simulated_snr(feed) > 100
    assert {node.domain for node in written.model.graph.node} == {"", "com.microsoft" * (form == "qlinear")}
    assert "not measured" in written.result.summary


@pytest.mark.parametrize("precision", ["w4", "w8"])
@pytest.mark.parametrize("block_size", [16, 128])
def test_both_forms_hold_the_same_weights(tmp_path, precision, block_size):
    feed, options = {"ids": tokens(9, 2)}, {"precision": precision, "block_size": block_size}
    standard, packed = (
        write(tmp_path, language_model(71), format=form, **options).run(feed) for form in FORMS
    )
    np.testing.assert_array_equal(standard, packed)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", ["w4", "w8"])
@pytest.mark.parametrize("tied", [True, False])
def test_tables_are_stored_once_and_never_widened_whole(tmp_path, form, precision, tied):
    written = write(tmp_path, language_model(tied=tied), tokens(1, 8), precision=precision, format=form)
    weights, feed = 64 * 64 + 301 * 64 * (1 if tied else 2), {"ids": tokens(9, 4)}
    assert written.stored_bytes == pytest.approx(weights * BYTES_PER_WEIGHT[precision], rel=0.03)
    fused = written.fused_graph()
    stored = {tensor.name for tensor in fused.initializer}
    readers = {node.op_type for node in fused.node if node.input[0] in stored}
    assert readers == {"Gather" if form == "qdq" else "GatherBlockQuantized"}
    assert [node.op_type for node in fused.node].count("MatMulNBits") == 2
    assert written.snr(feed) > LEAST_SNR[precision]
    assert written.simulated_snr(feed) > 100


@pytest.mark.parametrize("form", FORMS)
def test_a_small_table_keeps_8_bits_and_takes_any_indices(tmp_path, form):
    model = build(
        """(int32[n] ids, float[512] x) => (float[n, 40] y, float[512] z) {
            y = Gather(table, ids)
            z = MatMul(x, w)
        }""",
        table=gaussian(1, 60, 40),
        w=weight(2, 512, 512),
    )
    ids = np.int32([0, 59, -1, -60])
    looked_up, _ = write(tmp_path, model, precision="w4", format=form).run(
        {"ids": ids, "x": gaussian(3, 512)}
    )
    np.testing.assert_allclose(looked_up, gaussian(1, 60, 40)[ids], atol=0.02)


def test_error_feedback_beats_nearest_rounding(tmp_path):
    feed = {"x": rows(9, 32)}
    nearest = write(tmp_path, products(), precision="w4").snr(feed)
    assert write(tmp_path, products(), rows(1, 128), precision="w4").snr(feed) > nearest + 4


@pytest.mark.parametrize("form", FORMS)
def test_blocks_of_zeros_and_of_one_sign_are_kept(tmp_path, form):
    matrix = np.abs(weight(1, 96, 32)) * np.repeat(np.float32([1, 0, -1]), 32)[:, None]
    model = build("(float[n, 96] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=matrix)
    (found,) = write(tmp_path, model, precision="w4", format=form).run({"x": np.eye(96, dtype=np.float32)})
    assert not found[32:64].any()
    np.testing.assert_allclose(found, matrix, atol=np.abs(matrix).max() / 10)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_with_two_readers_is_stored_once(tmp_path, form):
    model = build(
        "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)\n b = Tanh(a)\n y = MatMul(b, w) }",
        w=weight(1, 64, 64),
    )
    written = write(tmp_path, model, gaussian(2, 32, 64), precision="w8", format=form)
    assert written.stored_bytes == 64 * 64 * BYTES_PER_WEIGHT["w8"]
    assert written.snr({"x": gaussian(3, 4, 64)}) > 33
