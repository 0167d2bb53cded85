import numpy as np
import onnx
import pytest
from builders import build, gaussian, saved
from judged_models import change_initializer, classifier, dataset_for, named, quantized_pair, samples
from onnxruntime.quantization import QuantType

import quant
from quant.devices.loading import load_device
from quant.graph.load import load
from quant.validation.ranking import rank_layers, study_layers


@pytest.fixture
def study(workspace):
    def run(quantized, reference, budget=20):
        batches = list(dataset_for(reference, samples(onnx.load(reference), 2), workspace))
        models = load(quantized, workspace), load(reference, workspace)
        return study_layers(*models, batches, load_device("cpu"), workspace, budget)

    return run


def halve_some(weights):
    return np.where(gaussian(0, *weights.shape) > 0, weights // 2, weights)


@pytest.mark.parametrize("form", ["qdq", "qlinear"])
@pytest.mark.parametrize(("weight", "layer"), [("w1", "Conv_a"), ("w3", "Conv_c"), ("w5", "Gemm_logits")])
def test_a_fault_in_one_layers_weights_ranks_it_first(tmp_path, study, form, weight, layer):
    quantized, reference = quantized_pair(classifier(), tmp_path, form)
    change_initializer(quantized, f"{weight}_quantized", halve_some)
    worst, *others = study(quantized, reference)
    assert worst.name.removesuffix("_quant") == layer and worst.basis == "measured"
    assert worst.own_snr_db < 15 and all(other.own_snr_db > 25 for other in others)
    assert all(other.accumulated_snr_db < 25 for other in others if other.position > worst.position)


@pytest.mark.parametrize(("tensor", "layer"), [("ar", "Conv_a"), ("br", "Conv_b"), ("d", "Conv_d")])
def test_a_range_that_clips_is_blamed_on_the_layer_that_writes_it(tmp_path, study, tensor, layer):
    quantized, reference = quantized_pair(classifier(), tmp_path)
    change_initializer(quantized, f"{tensor}_scale", lambda scale: scale / 8)
    worst = study(quantized, reference)[0]
    assert worst.name == layer and worst.clipped_share > 0.05
    assert worst.histogram.tensor == tensor and worst.histogram.high > 3 * worst.histogram.range_high


def test_a_layer_that_cancels_an_earlier_fault_is_not_blamed_for_it(tmp_path, study):
    text = "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    quantized, reference = quantized_pair(
        named(build(text, v=gaussian(0, 64, 64), w=gaussian(1, 64, 64))), tmp_path
    )
    change_initializer(quantized, "v_scale", lambda scale: scale / 2)
    change_initializer(quantized, "w_scale", lambda scale: scale * 2)
    first, second = study(quantized, reference)
    assert (first.name, second.own_snr_db < 10) == ("MatMul_a", True) and second.damage < first.damage / 50


def test_multiply_adds_are_counted_from_real_shapes(tmp_path, study):
    layers = {layer.name: layer.multiply_adds for layer in study(*quantized_pair(classifier(), tmp_path))}
    assert layers == {
        "Conv_a": 64 * 16 * 4 * 9,
        "Conv_b": 64 * 16 * 16 * 9,
        "Conv_c": 64 * 16 * 16 * 9,
        "Add_sum": 0,
        "Conv_d": 16 * 8 * 16,
        "Gemm_logits": 12 * 128,
    }


def test_dynamic_files_are_matched(tmp_path, study):
    text = "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, v)  b = Add(a, bias)  y = MatMul(b, w) }"
    model = named(build(text, v=gaussian(0, 64, 64), w=gaussian(1, 64, 64), bias=gaussian(2, 64)))
    layers = study(*quantized_pair(model, tmp_path, "dynamic"))
    assert [(layer.precision, layer.own_snr_db > 25) for layer in layers] == [("dynamic", True)] * 2


def test_a_quantized_table_is_matched(tmp_path, workspace):
    model = named(
        build("(int64[n] x) => (float[n,32] y) { e = Gather(t, x)  y = Tanh(e) }", t=gaussian(0, 50, 32))
    )
    quantized, reference = quantized_pair(model, tmp_path, "dynamic")
    batches = list(dataset_for(reference, [{"x": np.arange(9)}], workspace))
    [table] = rank_layers(quantized, reference, batches, load_device("cpu"), workspace, 5)
    assert (table.precision, table.multiply_adds, table.basis) == (
        "int8",
        0,
        "measured",
    ) and table.own_snr_db > 25


def test_a_file_with_every_name_changed_is_matched_by_structure(tmp_path, study):
    quantized, reference = quantized_pair(classifier(), tmp_path)
    model = onnx.load(quantized)
    kept = {"x", "logits", *(tensor.name for tensor in model.graph.initializer)}
    fresh = {}
    for place, node in enumerate(model.graph.node):
        node.name = f"n{place}"
        for names in (node.input, node.output):
            names[:] = [name if name in kept else fresh.setdefault(name, f"t{len(fresh)}") for name in names]
    del model.graph.value_info[:]
    layers = [layer for layer in study(saved(model, quantized), reference) if layer.weights]
    assert [layer.own_snr_db > 25 for layer in layers] == [True] * 5


def test_a_scalar_folded_into_the_weights_is_no_error(tmp_path, study):
    head, weight = "(float[n,64] x) => (float[n,8,8] y)", gaussian(0, 64, 64)
    shape = {"rest": np.array([8, 8]), "v": gaussian(1, 64, 64, scale=0.1)}
    start = "{ h = MatMul(x, v)  t = Tanh(h)  s = Shape<end=1>(x)  to = Concat<axis=0>(s, rest)"
    folded = build(f"{head} {start} new = MatMul(t, w)  y = Reshape(new, to) }}", w=weight / 8, **shape)
    quantized, reference = quantized_pair(folded, tmp_path, "dynamic")
    text = f"{head} {start} a = MatMul(t, w)  r = Reshape(a, to)  y = Div(r, eight) }}"
    saved(build(text, w=weight, eight=np.float32(8), **shape), reference)
    assert [(layer.own_snr_db > 25, layer.multiply_adds) for layer in study(quantized, reference)] == [
        (True, 4096)
    ] * 2


def test_a_shift_that_the_bias_takes_back_is_no_error(tmp_path, study):
    def model(offset):
        text = "(float[n,3,64] x) => (float[n,3,64] y) { s = Add(x, o)  a = MatMul(s, w)  y = Add(a, b) }"
        weight, shift = gaussian(0, 64, 64), np.full(64, offset, np.float32)
        return build(
            text.replace("s =", f"s{offset} =").replace("(s,", f"(s{offset},"),
            w=weight,
            o=shift,
            b=-shift @ weight,
        )

    quantized, reference = quantized_pair(model(1), tmp_path, "dynamic")
    [layer] = study(quantized, saved(model(0), reference))
    assert layer.own_snr_db > 25


def test_a_batch_norm_folded_under_the_convolutions_name_is_matched(tmp_path, study):
    weight, gain = gaussian(0, 8, 4, 3, 3), np.linspace(1, 5, 8, dtype="f")
    head, zeros = "(float[n,4,8,8] x) => (float[n,8,6,6] y)", np.zeros(8, "f")
    folded = build(head + "{ a = Conv(x, w)  y = Tanh(a) }", w=weight * gain[:, None, None, None] / 20)
    quantized, reference = quantized_pair(named(folded), tmp_path)
    text = head + "{ a = Conv(x, w)  b = BatchNormalization(a, g, z, z, one)  y = Tanh(b) }"
    saved(named(build(text, w=weight / 20, g=gain, z=zeros, one=zeros + 1)), reference)
    assert min(layer.own_snr_db for layer in study(quantized, reference)) > 25


def test_a_layer_that_the_runtime_leaves_in_float_is_not_fused_when_alone(tmp_path, study):
    # An int8 tensor with two readers keeps its Conv in float on x86, so its weights cannot saturate there.
    text = "(float[n,16,6,6] x) => (float[n,16,4,4] y) { a = Conv(x, w)  s = Sigmoid(a)  y = Mul(a, s) }"
    model = named(build(text, w=np.sign(gaussian(0, 16, 16, 3, 3)) / 8))
    files = quantized_pair(model, tmp_path, activation_type=QuantType.QInt8, reduce_range=False)
    [first] = [layer for layer in study(*files) if layer.name == "Conv_a"]
    assert first.own_snr_db == pytest.approx(first.accumulated_snr_db)


def test_layers_past_the_budget_are_estimated_and_the_fault_still_ranks_first(tmp_path, study):
    depth = 60
    steps = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(depth))
    weights = {f"w{i}": np.linalg.qr(gaussian(i, 16, 16))[0] for i in range(depth)}
    text = f"(float[n,16] x) => (float[n,16] t{depth}) {{ {steps.replace('(t0,', '(x,')} }}"
    quantized, reference = quantized_pair(named(build(text, **weights)), tmp_path)
    change_initializer(quantized, "w7_quantized", halve_some)
    layers = study(quantized, reference, budget=1)
    assert (layers[0].name, layers[0].basis) == ("MatMul_t8", "measured")
    assert 20 < [layer.basis for layer in layers].count("estimated") < depth - 8
    unmeasured = study(quantized, reference, budget=0)
    assert (unmeasured[0].name, unmeasured[0].basis) == ("MatMul_t8", None)


@pytest.mark.parametrize("form", ["qdq", "qlinear"])
def test_our_own_equalized_files_are_matched(tmp_path, workspace, form):
    model = classifier()
    reference = saved(model, tmp_path / "model.onnx")
    gain = np.logspace(-2, 0, 16, dtype="f")
    change_initializer(reference, "w2", lambda w: w * gain[:, None, None, None])
    change_initializer(reference, "w3", lambda w: w / gain[:, None, None])
    quantized = tmp_path / "ours.onnx"
    quant.quantize(reference, samples(model, 32), output=quantized, format=form)
    assert "quantize.channel_gains" in load(quantized, workspace).metadata_props
    batches = list(dataset_for(reference, samples(model, 2), workspace))
    layers = rank_layers(quantized, reference, batches, load_device("cpu"), workspace, 20)
    assert [layer.own_snr_db > 25 for layer in layers] == [True] * 5
