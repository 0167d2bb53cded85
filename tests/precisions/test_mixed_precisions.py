"""Precisions side by side: in recipes, in bodies and on the search's ladder."""

import numpy as np
import onnx
import pytest
from builders import build, gaussian
from precision_models import convolutions, images, language_model, products, rows, tokens, weight, write

import quant

FORMS = ["qdq", "qlinear"]
NPU = {"device": "qnn-htp", "input_shape": {"x": (1, 3, 12, 12)}}


def precisions_of(written):
    return {name: layer["precision"] for name, layer in written.layers.items() if layer["weights"]}


def test_a16_has_16_bit_activations_and_8_bit_weights(tmp_path):
    feed = {"x": images(9, 1)}
    narrow = write(tmp_path, convolutions(), images(1, 16), fast=True, **NPU).snr(feed)
    written = write(tmp_path, convolutions(), images(1, 16), precision="a16", **NPU)
    types = {tensor.name: tensor.data_type for tensor in written.model.graph.initializer}
    quantizers = [node for node in written.model.graph.node if node.op_type == "QuantizeLinear"]
    assert {types[node.input[2]] for node in quantizers} == {onnx.TensorProto.UINT16}
    assert written.stored_bytes < written.source.stat().st_size / 3
    assert written.snr(feed) > narrow + 6
    assert written.simulated_snr(feed, "qnn-htp") > 45


def test_an_npu_mixes_its_three_precisions(tmp_path):
    layers = {"stem": "int8", "second": "a16", "third": "int8", "last": "fp16"}
    written = write(tmp_path, convolutions(), images(1, 16), layers=layers, **NPU)
    assert precisions_of(written) == layers
    assert written.snr({"x": images(9, 1)}) > 30


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("precision", "layers"),
    [
        ("int8", {"biased": "dynamic", "plain": "w8", "transposed": "int8", "last": "fp16"}),
        ("fp16", {"biased": "int8", "plain": "fp16", "transposed": "dynamic", "last": "w8"}),
        ("w8", {"biased": "fp16", "plain": "int8", "transposed": "w8", "last": "int8"}),
    ],
)
def test_a_recipe_sets_each_layer(tmp_path, form, precision, layers):
    written = write(tmp_path, products(), rows(1, 32), precision=precision, format=form, layers=layers)
    assert precisions_of(written) == layers
    assert written.fused_ops()["MatMulNBits"] == 1
    assert written.snr({"x": rows(9, 4)}) > 27
    assert written.simulated_snr({"x": rows(9, 4)}) > 35


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("precision", "head"), [("w4", "w8"), ("fp16", "dynamic"), ("dynamic", "w8")])
def test_a_tied_table_follows_its_head(tmp_path, form, precision, head):
    options = {"precision": precision, "format": form, "layers": {"head": head}}
    written = write(tmp_path, language_model(), tokens(1, 16), **options)
    assert 301 * 64 < written.stored_bytes < 301 * 64 * 1.6
    assert written.snr({"ids": tokens(9, 4)}) > 18


@pytest.mark.parametrize(
    ("precision", "form"), [(p, form) for p in ("w8", "dynamic") for form in FORMS] + [("fp16", "qdq")]
)
@pytest.mark.parametrize("with_data", [False, True])
def test_bodies_take_the_precision_too(tmp_path, precision, form, with_data):
    model = build(
        """(float[n, 64] x) => (float[n, 64] y) {
            [outer] a = MatMul(x, w1)
            looped = Loop(trips, , a) <body = step (int64 i, bool going, float[n, 64] state)
                    => (bool again, float[n, 64] next) {
                again = Identity(going)
                [repeated] b = MatMul(state, w2)
                c = Tanh(b)
                next = Add(c, a)
            }>
            total = ReduceMax<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = yes () => (float[n, 64] taken) { [chosen] taken = MatMul(looped, w3) },
                else_branch = no () => (float[n, 64] other) { other = Neg(looped) }
            >
        }""",
        **{f"w{seed}": weight(seed, 64, 64) for seed in (1, 2, 3)},
        trips=np.int64(3),
        zero=np.float32(0),
    )
    written = write(
        tmp_path, model, gaussian(4, 16, 64) if with_data else None, precision=precision, format=form
    )
    assert set(precisions_of(written)) == {"outer", "repeated", "chosen"}
    assert written.result.path.stat().st_size < 3 * 64 * 64 * (2.2 if precision == "fp16" else 1.5)
    for x in (gaussian(5, 4, 64), -np.abs(gaussian(5, 4, 64))):
        assert written.snr({"x": x}) > 30


@pytest.mark.parametrize("form", FORMS)
def test_the_search_goes_from_4_to_8_bits(tmp_path, form):
    written = write(tmp_path, products(), rows(1, 128), precision="w4", format=form, min_snr=30)
    assert written.result.passed
    assert set(precisions_of(written).values()) == {"w4", "w8"}


def test_the_search_on_an_npu_takes_16_bits_before_fp32(tmp_path):
    written = write(tmp_path, convolutions(), images(1, 64), fast=True, min_snr=43, **NPU)
    assert written.result.passed
    assert set(precisions_of(written).values()) == {"int8", "a16"}


def test_the_search_on_a_gpu_takes_fp16(tmp_path):
    written = write(tmp_path, products(), rows(1, 64), device="tensorrt", fast=True, min_snr=50)
    assert written.result.passed
    assert set(precisions_of(written).values()) == {"fp16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "a16"}, "cpu has no a16 precision; it has int8, dynamic, w8, w4, fp16"),
        ({"precision": "w4", "device": "tensorrt"}, "tensorrt has no w4 precision; it has int8, fp16"),
        ({"layers": {"last": "dynamic"}, **NPU}, "qnn-htp has no dynamic precision"),
        ({"layers": {"stem": "w4"}}, "cpu has no w4 Conv"),
        ({"precision": "w4", "block_size": 24}, "must be one of 16, 32, 64, 128, 256"),
        ({"precision": "a16", "calib": None, **NPU}, "--calib DATA is needed"),
        ({"precision": "w4", "calib": None, "min_snr": 20}, "--calib DATA is needed"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, options, message):
    with pytest.raises(quant.InputError, match=message):
        write(tmp_path, convolutions(), **{"calib": images(1, 4), **options})
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(("head", "size"), [("fp16", 2), ("fp32", 4)])
def test_a_tied_table_is_stored_once_in_float(tmp_path, head, size):
    choice = (
        {"layers": {"head": head}} if head == "fp16" else {"min_snr": 100, "recipe": tmp_path / "all.toml"}
    )
    (tmp_path / "all.toml").write_text("format_version = 1\n[options]\nsearch_share = 1.0")
    written = write(tmp_path, language_model(), tokens(1, 32), precision="w8", **choice)
    assert precisions_of(written)["head"] == head
    assert written.stored_bytes < 1.3 * size * 301 * 64


@pytest.mark.parametrize("precision", ["dynamic", "w4", "fp16"])
def test_a_saved_recipe_writes_the_same_file(tmp_path, precision):
    recipe = tmp_path / "saved.toml"
    first = write(tmp_path, language_model(), tokens(1, 32), precision=precision, save_recipe=recipe).model
    assert write(tmp_path, language_model(), tokens(1, 32), recipe=recipe).model == first


@pytest.mark.parametrize("precision", ["int8", "w4", "fp16"])
def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("quant.graph.save.SINGLE_FILE_BYTES", 30_000)
    written = write(tmp_path, language_model(256), tokens(1, 8), precision=precision, fast=True)
    assert written.result.path.stat().st_size < 30_000 < (tmp_path / "out.onnx.data").stat().st_size
    assert written.snr({"ids": tokens(9, 2)}) > 13
