"""The toolchains that read the Q/DQ file itself: QNN, OpenVINO and RKNN.

The tests that start a tool run where it is installed: in this Python, or in the one that QNN_PYTHON,
OPENVINO_PYTHON or RKNN_PYTHON names.
"""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import build, gaussian, op_types, quantized, run_in_onnxruntime, saved, snr_db
from test_vendor_rules import SHAPES, SavedFile, cnn, samples, weights

import quant
from quant.devices.loading import load_device
from quant.export import targets
from quant.export.targets.portable import Target

MODULES = {"qnn-htp": "onnxruntime_qnn", "openvino": "openvino", "rknn": "rknn"}
QDQ = ("QuantizeLinear", "DequantizeLinear")


def image_model():
    return cnn(), samples("cnn"), {"input_shape": {"x": SHAPES["cnn"]}}


def text_model():
    """A large and a small table, a mask of float32's lowest number, and a GELU as PyTorch exports it."""
    model = build(
        """(int64[1, 8] ids, int64[1, 8] kinds, int64[1, 1, 8] mask) => (float[1, 8, 32] y) {
            words = Gather(table, ids)
            types = Gather(small, kinds)
            x = Add(words, types)
            shown = Cast<to=1>(mask)
            hidden = Sub(one, shown)
            penalty = Mul(hidden, lowest)
            q = MatMul(x, query)
            keys = Transpose<perm=[0,2,1]>(x)
            scores = MatMul(q, keys)
            masked = Add(scores, penalty)
            attention = Softmax(masked)
            context = MatMul(attention, x)
            wide = MatMul(context, expand)
            scaled = Div(wide, root_two)
            erf = Erf(scaled)
            gate = Add(erf, one)
            gated = Mul(wide, gate)
            gelu = Mul(gated, half)
            y = MatMul(gelu, reduce)
        }""",
        table=gaussian(1, 100, 32, scale=0.3),
        small=gaussian(2, 2, 32, scale=0.3),
        one=np.float32(1),
        half=np.float32(0.5),
        root_two=np.float32(2**0.5),
        lowest=np.finfo(np.float32).min,
        **weights(query=(32, 32), expand=(32, 64), reduce=(64, 32)),
    )
    random = np.random.default_rng(0)
    feeds = [
        {
            "ids": random.integers(0, 100, (1, 8)),
            "kinds": random.integers(0, 2, (1, 8)),
            "mask": (np.arange(8) < 4 + index % 5).astype(np.int64).reshape(1, 1, 8),
        }
        for index in range(16)
    ]
    return model, feeds, {}


def model_with_float_layers(folder):
    """Two float layers, each between integer ones: one with 8-bit weights and one with its own."""
    model = build(
        """(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
            a = Conv(x, w1)
            [narrow] b = Conv(a, w2)
            c = Conv(b, w3)
            [exact] d = Conv(c, w4)
            y = Conv(d, w5)
        }""",
        **weights(**{f"w{index}": (16, 16, 1, 1) for index in range(1, 6)}),
    )
    (folder / "recipe.toml").write_text('[layers.narrow]\nprecision = "fp32"')
    feeds = [{"x": gaussian(seed, 1, 16, 8, 8)} for seed in range(8)]
    return model, feeds, {"recipe": folder / "recipe.toml", "exclude": ["exact"]}


def make(case, folder, device, name="out"):
    model, feeds, options = case
    return quantized(model, feeds, folder, name, device=device, fast=True, **options)


def simulated(path, device, feeds):
    simulator = quant.Simulator(path, device)
    return [simulator.run(None, feed)[0] for feed in feeds]


def in_float(model, feeds):
    return [run_in_onnxruntime(model, feed)[0] for feed in feeds]


def test_qnn_gets_one_gelu_op_and_tables_that_its_backend_takes(tmp_path):
    model, feeds, _ = case = text_model()
    file = SavedFile(make(case, tmp_path, "qnn-htp").path)
    assert "Erf" not in file.op_types
    (gelu,) = file.nodes("Gelu")
    assert file.producer[gelu.input[0]].op_type == "Cast"
    large, small = file.nodes("Gather")
    assert file.constants[file.dequantizer(large.input[0]).input[0]].dtype == np.uint8
    assert [reader.op_type for reader in file.readers(large)] == ["QuantizeLinear"]
    assert file.constants[small.input[0]].dtype == np.float16
    assert snr_db(in_float(model, feeds), simulated(file.path, "qnn-htp", feeds)) > 25


def test_qnn_gets_no_float_op_around_a_silu_with_unequal_channels(tmp_path):
    sizes = np.geomspace(0.2, 10, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    model = build(
        """(float[1, 4, 16, 16] x) => (float[1, 8, 16, 16] y) {
            a = Conv(x, w) gate = Sigmoid(a) b = Mul(a, gate) y = Conv(b, v) }""",
        w=gaussian(0, 8, 4, 1, 1) * sizes,
        v=gaussian(1, 8, 8, 1, 1) / sizes.reshape(1, 8, 1, 1),
    )
    *feeds, fresh = ({"x": gaussian(seed, 1, 4, 16, 16)} for seed in range(17))
    path = quantized(model, feeds, tmp_path, device="qnn-htp").path
    file = SavedFile(path)
    rounded = {node.input[0] for node in file.nodes("QuantizeLinear")}
    assert len(file.nodes("Mul")) > len(file.nodes("Sigmoid"))  # the SiLU was split
    assert all(node.output[0] in rounded for node in file.nodes("Mul", "Sigmoid"))
    assert snr_db(*in_float(model, [fresh]), *simulated(path, "qnn-htp", [fresh])) > 20


def test_gelu_stays_in_parts_for_a_device_without_the_op(tmp_path):
    kinds = op_types(make(text_model(), tmp_path, "cpu").path)
    assert "Erf" in kinds and "Gelu" not in kinds


def test_qnn_float_layers_have_no_dq_on_either_input(tmp_path):
    file = SavedFile(make(model_with_float_layers(tmp_path), tmp_path, "qnn-htp").path)
    kept = [node for node in file.nodes("Conv") if node.name in ("narrow", "exact")]
    assert len(kept) == 2 and "Sum" not in file.op_types
    assert not any(file.dequantizer(name) for node in kept for name in node.input)


@pytest.mark.parametrize("device", ["qnn-htp", "rknn"])
def test_an_npu_rounds_float_ops_to_fp16(tmp_path, device):
    model = build("(float[64] x) => (float[64] y) { a = Mul(x, k) y = Add(a, x) }", k=gaussian(0, 64))
    path, feed = saved(model, tmp_path / "model.onnx"), {"x": gaussian(1, 64)}
    x, k = feed["x"].astype(np.float16), gaussian(0, 64).astype(np.float16)
    (result,) = simulated(path, device, [feed])
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, x * k + x)
    assert not np.array_equal(result, simulated(path, "tensorrt", [feed])[0])


def test_a_result_beyond_fp16_overflows_on_an_npu(tmp_path):
    path = saved(build("(float[1] x) => (float[1] y) { y = Mul(x, x) }"), tmp_path / "model.onnx")
    assert np.isinf(simulated(path, "qnn-htp", [{"x": np.float32([300])}])[0]).all()


def test_16_bit_integer_ops_are_not_rounded_to_fp16(tmp_path):
    text = """(float[64] x) => (float[64] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        t = Tanh(d)
        r = QuantizeLinear(t, s, z) y = DequantizeLinear(r, s, z)
    }"""
    model, feeds = build(text, 21, s=np.float32(2**-14), z=np.uint16(32768)), [{"x": gaussian(0, 64)}]
    result = simulated(saved(model, tmp_path / "model.onnx"), "qnn-htp", feeds)
    np.testing.assert_allclose(result, in_float(model, feeds), atol=2**-14, rtol=0)


def test_openvino_quantizes_before_data_movement_and_no_result_changes(tmp_path, monkeypatch):
    model = build(
        """(float[1, 16, 8, 8] x) => (float[1, 16, 4, 4] y) {
            a = Conv(x, w1) left = Tanh(a)
            b = Conv(x, w2) right = Sigmoid(b)
            joined = Concat<axis=1>(left, right)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(joined)
            y = Conv(pooled, w3)
        }""",
        **weights(w1=(16, 16, 1, 1), w2=(16, 16, 1, 1), w3=(16, 32, 1, 1)),
    )
    feeds = [{"x": gaussian(seed, 1, 16, 8, 8)} for seed in range(8)]
    file = SavedFile(make((model, feeds, {}), tmp_path, "openvino").path)
    assert all(file.dequantizer(name) for node in file.nodes("Concat", "MaxPool") for name in node.input)
    monkeypatch.setitem(targets.TARGETS, "openvino", Target())
    plain = SavedFile(make((model, feeds, {}), tmp_path, "openvino", "plain").path)
    assert len(plain.nodes(*QDQ)) < len(file.nodes(*QDQ))
    np.testing.assert_array_equal(*(simulated(one.path, "openvino", feeds) for one in (file, plain)))


def test_a_float_product_for_openvino_stays_float_on_any_cpu(tmp_path):
    model = build(
        "(float[4, 64] x) => (float[4, 64] y) {h = MatMul(x, w) [last] y = MatMul(h, v)}",
        **weights(w=(64, 64), v=(64, 64)),
    )
    feeds = [{"x": gaussian(seed, 4, 64)} for seed in range(8)]
    (tmp_path / "recipe.toml").write_text('[layers.last]\nprecision = "fp32"')
    result = make((model, feeds, {"recipe": tmp_path / "recipe.toml"}), tmp_path, "openvino")
    (last,) = (row for row in result.report["layers"]["rows"] if row["name"] == "last")
    assert (last["precision"], last["weight_bits"], last["integer"]) == ("fp32", 8, False)
    file = SavedFile(result.path)
    assert [node.output[0] for node in file.nodes("Max")] == [file.nodes("MatMul", "Gemm")[-1].input[1]]


def test_rknn_gets_int8_with_every_zero_point_and_an_opset_that_it_reads(tmp_path):
    _, feeds, options = image_model()
    file = SavedFile(make((cnn(opset=21), feeds, options), tmp_path, "rknn").path)
    assert file.opsets[""] <= 19
    assert {len(node.input) for node in file.nodes(*QDQ)} == {3}
    assert {zero_point.dtype for _, zero_point in file.activations()} == {np.dtype(np.int8)}


def test_rknn_gets_no_dequantizer_that_a_convolution_shares_with_a_float_op(tmp_path):
    text = """(float[1,8,6,6] x) => (float[1,8,6,6] y) {
        a = Conv(x, w) r = Relu(a) b = Conv(r, v) [residual] y = Add(b, r) }"""
    model = build(text, w=gaussian(0, 8, 8, 1, 1), v=gaussian(1, 8, 8, 1, 1))
    feeds = [{"x": gaussian(seed, 1, 8, 6, 6)} for seed in range(8)]
    nodes = SavedFile(make((model, feeds, {}), tmp_path, "rknn").path).model.graph.node
    (residual,) = (node for node in nodes if node.name == "residual")
    writers = {node.output[0]: node.op_type for node in nodes}
    assert [writers[name] for name in residual.input] == ["DequantizeLinear"] * 2
    assert not [node for node in nodes if node.op_type == "Conv" and node.input[0] in residual.input]


def test_rknn_gets_the_same_weights_with_a_zero_point_that_is_not_zero(tmp_path, monkeypatch):
    _, feeds, _ = case = image_model()
    file = SavedFile(make(case, tmp_path, "rknn").path)
    assert [set(file.parameters(weight)[1].tolist()) for _, weight in file.layers()] == [{-1}] * 8
    monkeypatch.setitem(targets.TARGETS, "rknn", Target())
    plain = make(case, tmp_path, "rknn", "plain").path
    np.testing.assert_array_equal(simulated(file.path, "rknn", feeds), simulated(plain, "rknn", feeds))


def model_with_an_inner_output():
    model = build(
        """(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y, float[1, 16, 8, 8] features) {
            a = Conv<pads=[1,1,1,1]>(x, w1, w1_bias)
            features = Relu(a)
            b = Conv(features, w2, w2_bias)
            y = Relu(b)
        }""",
        **weights(w1=(16, 16, 3, 3), w2=(16, 16, 1, 1)),
    )
    return model, [{"x": np.abs(gaussian(seed, 1, 16, 8, 8))} for seed in range(8)], {}


def test_rknn_gets_a_dq_of_its_own_for_an_output_that_is_read_again(tmp_path):
    file = SavedFile(make(model_with_an_inner_output(), tmp_path, "rknn").path)
    assert file.readers(file.dequantizer("features")) == []


@pytest.mark.parametrize("fast", [True, False])
def test_openvino_weights_cannot_saturate_however_odd_channels_are_paired(tmp_path, fast):
    model = build(
        "(float[1, 3, 8, 8] x) => (float[1, 32, 6, 6] y) {y = Conv(x, w)}", **weights(w=(32, 3, 3, 3))
    )
    feeds = [{"x": gaussian(seed, 1, 3, 8, 8)} for seed in range(8)]
    paths = {
        name: quantized(model, feeds, tmp_path, name, device=name, fast=fast).path
        for name in ("openvino", "cpu")
    }
    (stored,) = (array for array in SavedFile(paths["openvino"]).constants.values() if array.ndim == 4)
    columns = stored.transpose(0, 2, 3, 1).reshape(32, -1).astype(int)
    assert 120 < np.abs(columns[:, 1:] + columns[:, :-1]).max() <= 128
    assert quant.inspect(paths["openvino"], device="openvino").passed
    assert "saturate" in quant.inspect(paths["cpu"], device="openvino").summary


def test_openvino_rounds_the_input_of_a_product_with_8_bit_weights(tmp_path):
    text = "(float[4, 64] x) => (float[4, 8] y) { w = DequantizeLinear<axis=1>(q, s, z) y = MatMul(x, w) }"
    stored = np.rint(gaussian(0, 64, 8, scale=30)).astype(np.int8)
    model = build(text, q=stored, s=np.full(8, 0.01, np.float32), z=np.zeros(8, np.int8))
    x = gaussian(1, 4, 64)
    (result,) = simulated(saved(model, tmp_path / "model.onnx"), "openvino", [{"x": x}])
    groups = x.reshape(4, 2, 32)
    step = np.abs(groups).max(-1, keepdims=True) / 127
    rounded = (np.rint(groups / step) * step).reshape(4, 64)
    assert snr_db(rounded @ stored * 0.01, result) > 90 > snr_db(x @ stored * 0.01, result)


def test_rknn_gets_a_mask_that_fp16_holds(tmp_path):
    model, feeds, _ = case = text_model()
    file = SavedFile(make(case, tmp_path, "rknn").path)
    assert min(array.min() for array in file.constants.values() if array.dtype == np.float32) == -65504
    assert snr_db(in_float(model, feeds), in_float(file.model, feeds)) > 25


def test_amd_npu_biases_have_8_bits_and_a_bounded_shift(tmp_path):
    file = SavedFile(make(image_model(), tmp_path, "amd-npu").path)
    assert len(file.layers()) == 8
    for node, weight in file.layers():
        data, bias = file.dequantizer(node.input[0]), file.dequantizer(node.input[2])
        assert file.constants[bias.input[0]].dtype == np.int8
        shift = np.log2(file.parameters(bias)[0] / file.parameters(data)[0] / file.parameters(weight)[0])
        assert shift in range(16)
    layers = {node.name for node, _ in file.layers()}
    assert all(one.integer for one in quant.Simulator(file.path, "amd-npu").placement if one.name in layers)


def test_migraphx_refuses_an_op_that_its_parser_lacks(tmp_path):
    text = "(float[1, 16] x) => (float[1, 16] y) { a = MatMul(x, w) y = Mish(a) }"
    case = build(text, 18, w=gaussian(0, 16, 16)), [{"x": gaussian(seed, 1, 16)} for seed in range(8)], {}
    with pytest.raises(quant.InputError, match="Mish"):
        make(case, tmp_path, "migraphx")


def python_for(device):
    if python := os.environ.get(f"{device.split('-')[0].upper()}_PYTHON"):
        return python
    if importlib.util.find_spec(MODULES[device]) is None:
        pytest.skip(f"{MODULES[device]} is not installed")
    return sys.executable


def run_in_tool(python, device, path, feeds, folder):
    """The first output for each feed, and the tool's notes."""
    script = Path(targets.__file__).with_name("runners") / targets.target_of(load_device(device)).runner
    for name in ("feeds", "results"):
        (folder / name).mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / "feeds" / f"{index}.npz", **feed)
    job = {"device": device, "inputs": list(feeds[0]), "outputs": ["y"], "samples": len(feeds)}
    (folder / "feeds" / "job.json").write_text(json.dumps(job))
    subprocess.run([python, script, path, "feeds", "results"], cwd=folder, check=True)
    outputs = [np.load(folder / "results" / f"{index}.npz")["arr_0"] for index in range(len(feeds))]
    return outputs, json.loads((folder / "results" / "facts.json").read_text())["notes"]


@pytest.mark.parametrize("kind", ["image", "text", "float layers"])
@pytest.mark.parametrize("device", MODULES)
def test_the_tool_gives_the_predicted_snr(tmp_path, device, kind):
    python = python_for(device)
    cases = {"image": image_model, "text": text_model}
    model, feeds, _ = case = cases[kind]() if kind in cases else model_with_float_layers(tmp_path)
    path, expected = make(case, tmp_path, device).path, in_float(model, feeds)
    real, notes = run_in_tool(python, device, path, feeds, tmp_path)
    assert snr_db(expected, real) == pytest.approx(snr_db(expected, simulated(path, device, feeds)), abs=2)
    if device == "qnn-htp":
        assert notes == ["The NPU runs it in 1 partition, with nothing on the CPU."]


def test_rknn_keeps_the_integers_of_convolutions(tmp_path):
    python = python_for("rknn")
    _, feeds, _ = case = model_with_an_inner_output()
    path = make(case, tmp_path, "rknn").path
    real, _ = run_in_tool(python, "rknn", path, feeds, tmp_path)
    assert np.isclose(real, simulated(path, "rknn", feeds), rtol=1e-5).mean() > 0.999


@pytest.mark.parametrize(
    ("device", "compiled"), [("qnn-htp", "out.context.onnx"), ("openvino", "out.xml"), ("rknn", "out.rknn")]
)
def test_the_printed_command_compiles_the_file(tmp_path, monkeypatch, device, compiled):
    python, target, commands = python_for(device), targets.target_of(load_device(device)), []
    deliver = target.deliver
    monkeypatch.setattr(target, "deliver", lambda given: commands.append(deliver(given)) or commands[0])
    make(image_model(), tmp_path, device)
    program, *arguments = shlex.split(commands[0].command)
    # OpenVINO's own tools send no telemetry where CI is set.
    subprocess.run(
        [Path(python).with_name(program), *arguments],
        cwd=tmp_path,
        check=True,
        env={**os.environ, "CI": "true"},
    )
    assert (tmp_path / compiled).stat().st_size > 1000
