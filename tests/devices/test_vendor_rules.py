"""Files made for each device, held against its vendor's rules as written here and not in the profile."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import build, gaussian, run_in_onnxruntime, saved, snr_db

import quant
from quant.devices.loading import device_names
from quant.errors import InputError
from quant.inspection.verdict import inspect

PER_TENSOR = str(Path(__file__).parents[1] / "per-tensor.toml")
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SHAPES = {"cnn": (1, 3, 16, 16), "transformer": (1, 8, 16)}


def weights(**shapes):
    """Random weights whose channels differ in size, with a bias `<name>_bias` for each convolution."""
    arrays = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        gains = np.linspace(0.7, 1.4, shape[0], dtype=np.float32).reshape(-1, *[1] * (len(shape) - 1))
        arrays[name] = gaussian(seed, *shape, scale=fan_in**-0.5) * gains
        arrays[f"{name}_bias"] = gaussian(100 + seed, shape[0 if len(shape) == 4 else 1], scale=0.1)
    return arrays


def cnn(opset=17):
    return build(
        """(float[batch, 3, 16, 16] x) => (float[batch, 10] y) {
            stem = Conv<pads=[1,1,1,1]>(x, w1, w1_bias)
            skip = Relu(stem)
            inner = Conv<pads=[1,1,1,1]>(skip, w2, w2_bias)
            inner_relu = Relu(inner)
            branch = Conv<pads=[1,1,1,1]>(inner_relu, w3, w3_bias)
            residual = Add(branch, skip)
            block = Relu(residual)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(block)
            depthwise = Conv<group=16, pads=[1,1,1,1]>(pooled, w4, w4_bias)
            gate = Sigmoid(depthwise)
            silu = Mul(depthwise, gate)
            pointwise = Conv(silu, w5, w5_bias)
            clipped = Clip(pointwise, zero, six)
            resized = Resize<mode="nearest">(clipped, , twice)
            joined = Concat<axis=1>(resized, block)
            averaged = AveragePool<kernel_shape=[2,2], strides=[2,2]>(joined)
            mixed = Conv(averaged, w6, w6_bias)
            bounded = Tanh(mixed)
            up = ConvTranspose<strides=[2,2]>(bounded, w7, w7_bias)
            positive = Relu(up)
            means = GlobalAveragePool(positive)
            flat = Flatten(means)
            y = Gemm(flat, w8, w8_bias)
        }""",
        opset,
        zero=np.float32(0),
        six=np.float32(6),
        twice=np.float32([1, 1, 2, 2]),
        **weights(
            w1=(16, 3, 3, 3), w2=(16, 16, 3, 3), w3=(16, 16, 3, 3), w4=(16, 1, 3, 3), w5=(16, 16, 1, 1),
            w6=(16, 32, 1, 1), w7=(16, 16, 2, 2), w8=(16, 10),
        ),
    )  # fmt: skip


def transformer(norm="normed = LayerNormalization(attended, ones, query_bias)"):
    return build(
        """(float[batch, 8, 16] x) => (float[batch, 8, 16] y) {
            q0 = MatMul(x, query)
            q = Add(q0, query_bias)
            k = MatMul(x, key)
            v = MatMul(x, value)
            keys = Transpose<perm=[0,2,1]>(k)
            products = MatMul(q, keys)
            scores = Mul(products, quarter)
            attention = Softmax(scores)
            context = MatMul(attention, v)
            attended = Add(context, x)
            NORM
            wide0 = MatMul(normed, expand)
            wide = Add(wide0, expand_bias)
            hidden = Relu(wide)
            narrow0 = MatMul(hidden, reduce)
            narrow = Add(narrow0, reduce_bias)
            y = Add(narrow, normed)
        }""".replace("NORM", norm),
        ones=np.ones(16, np.float32),
        quarter=np.float32(0.25),
        **weights(query=(16, 16), key=(16, 16), value=(16, 16), expand=(16, 64), reduce=(64, 16)),
    )


def float_model(kind, device):
    if kind == "cnn":
        return cnn()
    return transformer("normed = Identity(attended)") if device == "k230" else transformer()


def samples(kind):
    return [{"x": gaussian(seed, *SHAPES[kind])} for seed in range(8)]


class SavedFile:
    """A quantized file read with nothing but the onnx package."""

    def __init__(self, path):
        self.path, self.model = path, onnx.load(path)
        graph = self.model.graph
        self.constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.producer = {name: node for node in graph.node for name in node.output}
        self.op_types = {node.op_type for node in graph.node}
        self.opsets = {entry.domain: entry.version for entry in self.model.opset_import}

    def nodes(self, *op_types):
        return [node for node in self.model.graph.node if node.op_type in op_types]

    def readers(self, node):
        return [reader for reader in self.model.graph.node if node.output[0] in reader.input]

    def parameters(self, node):
        """The scale and zero point of a Q or DQ node."""
        return self.constants[node.input[1]], self.constants[node.input[2]]

    def activations(self):
        return [self.parameters(node) for node in self.nodes("QuantizeLinear")]

    def dequantizer(self, name):
        node = self.producer.get(name)
        return node if node is not None and node.op_type == "DequantizeLinear" else None

    def layers(self, *op_types):
        """Each op whose weight is stored as integers, with that weight's DQ node."""
        found = [(node, self.dequantizer(node.input[1])) for node in self.nodes(*op_types or WEIGHTED)]
        return [(node, weight) for node, weight in found if weight and weight.input[0] in self.constants]

    def groups(self, *op_types):
        """For each op between DQ and Q nodes: its inputs' parameters, and its output's."""
        for node in self.nodes(*op_types):
            readers = self.readers(node)
            if [reader.op_type for reader in readers] in (["Relu"], ["Clip"]):
                readers = self.readers(readers[0])
            inputs = [self.dequantizer(name) for name in node.input[:2]]
            if all(inputs) and readers and readers[0].op_type == "QuantizeLinear":
                yield [self.parameters(source) for source in inputs], self.parameters(readers[0])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(device, kind, **options):
        folder = tmp_path_factory.mktemp("made")
        source, output = saved(float_model(kind, device), folder / "model.onnx"), folder / "out.onnx"
        shape = {"input_shape": {"x": SHAPES[kind]}} if device in ("qnn-htp", "rknn") else {}
        if device.startswith("x86"):  # where so thin a model would be left in float, for speed
            options["recipe"] = folder / "integer.toml"
            options["recipe"].write_text("format_version = 1\n[techniques]\nfloat_layers = false")
        quant.quantize(
            source, samples(kind), output=output, device=device, **{"fast": True, **shape, **options}
        )
        return SavedFile(output)

    return lambda device, kind="cnn", **options: make(device, kind, **options)


both_models = pytest.mark.parametrize("kind", SHAPES)


def assert_standard_qdq(file):
    assert {node.domain for node in file.model.graph.node} == {""}
    assert not [op for op in file.op_types if op.startswith(("QLinear", "Dynamic")) or op.endswith("Integer")]
    assert len(file.layers()) >= 5


def assert_activations(file, dtype, zero_point=None):
    assert file.activations()
    for scale, actual in file.activations():
        assert scale.ndim == 0 and scale > 0 and actual.dtype == dtype
        assert zero_point is None or actual == zero_point


def assert_symmetric_weights(file, per_channel):
    for node, weight in file.layers():
        assert file.constants[weight.input[0]].dtype == np.int8
        assert len(weight.input) < 3 or not file.constants[weight.input[2]].any()
        assert (file.constants[weight.input[1]].size > 1) == (node.op_type in per_channel), node.name


def assert_float_biases(file):
    assert all(len(node.input) < 3 or not file.dequantizer(node.input[2]) for node, _ in file.layers())
    stored = [file.constants.get(node.input[0]) for node in file.nodes("DequantizeLinear")]
    assert {array.dtype for array in stored if array is not None} == {np.dtype(np.int8)}


def assert_int32_biases(file):
    for node, weight in file.layers():
        if len(node.input) == 3:
            bias = file.dequantizer(node.input[2])
            scales = [file.constants[n.input[1]] for n in (file.dequantizer(node.input[0]), weight, bias)]
            assert file.constants[bias.input[0]].dtype == np.int32
            expected = scales[0] * scales[1]
            np.testing.assert_allclose(np.resize(expected, scales[2].shape), scales[2], rtol=1e-6)


def assert_shared_scales(file, *op_types):
    groups = list(file.groups(*op_types))
    assert len(groups) >= len(op_types)
    assert all(parameters == output for inputs, output in groups for parameters in inputs)


def largest_pair_sum(file):
    largest = 0
    for node, weight in file.layers("Conv", "Gemm", "MatMul"):
        integers = file.constants[weight.input[0]].astype(int)
        if node.op_type == "Conv" and integers.shape[1] == 1:
            continue
        if node.op_type == "Conv":
            integers = integers.transpose(0, 2, 3, 1).reshape(len(integers), -1)
        elif not any(attribute.name == "transB" and attribute.i for attribute in node.attribute):
            integers = integers.T
        largest = max(largest, np.abs(integers[:, :-1:2] + integers[:, 1::2]).max())
    return largest


RUNS = [
    *((name, kind, {}) for name in device_names() for kind in SHAPES),
    *((name, "cnn", {"format": "qlinear"}) for name in ("cpu", PER_TENSOR)),
    *((name, "transformer", {"format": "qlinear"}) for name in ("arm64", PER_TENSOR)),
    *(("cpu", "transformer", {"precision": precision}) for precision in ("dynamic", "w8", "w4")),
    *(("qnn-htp", kind, {"precision": "a16"}) for kind in SHAPES),
    ("tensorrt", "cnn", {"precision": "fp16"}),
    ("amd-npu", "cnn", {"fast": False}),
    ("cortex-m", "transformer", {"fast": False}),
]


@pytest.mark.parametrize(("device", "kind", "options"), RUNS, ids=lambda value: Path(str(value)).name)
def test_every_profile_gives_a_file_that_passes_and_stays_close(made, device, kind, options):
    file = made(device, kind, **options)
    inspection = inspect(file.path, device)
    assert inspection.violations == ()
    if "precision" not in options:
        assert sum(row.status == "int8" for row in inspection.rows) >= 4
    feed = {"x": gaussian(99, *SHAPES[kind])}
    expected = run_in_onnxruntime(float_model(kind, device), feed)[0]
    assert snr_db(expected, quant.Simulator(file.path, device).run(None, feed)[0]) > 15


@both_models
def test_x86_without_vnni_gets_no_pair_that_can_saturate(made, kind):
    assert largest_pair_sum(made("cpu", kind)) <= 128
    assert largest_pair_sum(made("x86-avx2", kind)) <= 128
    assert_activations(made("cpu", kind), np.uint8)


@both_models
def test_arm_gets_the_full_range_but_for_minus_128(made, kind):
    file = made("arm64", kind)
    assert largest_pair_sum(file) > 128
    assert all(file.constants[weight.input[0]].min() >= -127 for _, weight in file.layers())


@both_models
def test_tflite_specification(made, kind):
    file = made("cortex-m", kind)
    assert_standard_qdq(file)
    assert_activations(file, np.int8)
    assert_symmetric_weights(file, per_channel=("Conv", "ConvTranspose", "Gemm"))
    assert_int32_biases(file)
    assert all(file.constants[weight.input[0]].min() >= -127 for _, weight in file.layers())
    assert len(list(file.groups(*WEIGHTED))) >= len(file.layers())


def test_tflite_ranges(made):
    file = made("cortex-m")
    assert [output for _, output in file.groups("Sigmoid")] == [(1 / 256, -128)]
    assert [output for _, output in file.groups("Tanh")] == [(1 / 128, 0)]
    assert_shared_scales(file, "MaxPool", "AveragePool", "Concat", "Flatten")


@both_models
def test_tensorrt_scheme(made, kind):
    file = made("tensorrt", kind)
    assert_standard_qdq(file)
    assert_activations(file, np.int8, zero_point=0)
    assert_symmetric_weights(file, per_channel=WEIGHTED)
    assert_float_biases(file)
    for node, weight in file.layers():
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        stated = [attribute.i for attribute in weight.attribute if attribute.name == "axis"]
        assert stated == [0 if node.op_type == "Conv" or transposed else 1]


def test_tensorrt_residual_is_quantized_on_the_skip_branch_only(made):
    file = made("tensorrt")
    (add,) = file.nodes("Add")
    assert [file.producer[name].op_type for name in add.input] == ["Conv", "DequantizeLinear"]
    assert [reader.op_type for reader in file.readers(add)] == ["Relu"]


@both_models
@pytest.mark.parametrize("device", ["migraphx", "mlu"])
def test_only_convolutions_and_matrix_products_are_quantized(made, device, kind):
    file = made(device, kind)
    assert_standard_qdq(file)
    assert_activations(file, np.int8, zero_point=0)
    assert_symmetric_weights(file, per_channel=("Conv", "Gemm", "MatMul"))
    assert_float_biases(file)
    pairs = [node for node in file.nodes("DequantizeLinear") if node.input[0] not in file.constants]
    readers = {reader.op_type for node in pairs for reader in file.readers(node)}
    assert readers <= {"Conv", "Gemm", "MatMul"}


@both_models
def test_qnn_scheme(made, kind):
    file = made("qnn-htp", kind)
    assert_standard_qdq(file)
    assert_activations(file, np.uint8)
    assert_symmetric_weights(file, per_channel=WEIGHTED)
    assert_int32_biases(file)
    assert min(scale for scale, _ in file.activations()) * 255 >= 0.999e-4
    assert tuple(d.dim_value for d in file.model.graph.input[0].type.tensor_type.shape.dim) == SHAPES[kind]


def test_qnn_at_16_bits(made):
    file = made("qnn-htp", precision="a16")
    assert_standard_qdq(file)
    assert_activations(file, np.uint16)
    assert file.opsets[""] >= 21
    assert [output for _, output in file.groups("Sigmoid")] == [(1 / 65536, 0)]
    assert [output for _, output in file.groups("Tanh")] == [(1 / 32768, 32768)]


@both_models
def test_nncase_quantizes_what_layers_read(made, kind):
    file = made("k230", kind)
    assert_standard_qdq(file)
    assert_activations(file, np.uint8)
    assert_symmetric_weights(file, per_channel=WEIGHTED)
    assert_float_biases(file)
    assert file.opsets[""] <= 20
    assert not list(file.groups("Add", "Mul", "Sigmoid"))


@both_models
def test_a_per_tensor_device_gets_scalars_only(made, kind):
    file = made(PER_TENSOR, kind)
    assert_standard_qdq(file)
    assert_activations(file, np.uint8)
    assert file.opsets[""] <= 20
    for node in file.nodes("QuantizeLinear", "DequantizeLinear"):
        assert all(file.constants[name].size == 1 for name in node.input[1:])


def test_a_per_tensor_operator_form_has_standard_ops_only(made):
    file = made(PER_TENSOR, format="qlinear")
    assert {node.domain for node in file.model.graph.node} == {""}
    assert len(file.nodes("QLinearConv")) == 6
    for node in file.nodes("QLinearConv"):
        assert all(file.constants[node.input[index]].size == 1 for index in (1, 2, 4, 5, 6, 7))


@both_models
@pytest.mark.parametrize("device", ["ascend", "bm1684x"])
def test_only_convolutions_are_per_channel(made, device, kind):
    file = made(device, kind)
    assert_standard_qdq(file)
    assert_activations(file, np.int8)
    assert_symmetric_weights(file, per_channel=("Conv", "ConvTranspose"))
    assert_int32_biases(file)


def test_ascend_multiplies_two_activations_only_if_symmetric(made):
    file = made("ascend", "transformer")
    products = [node for node in file.nodes("MatMul") if node not in [layer for layer, _ in file.layers()]]
    assert len(products) == 2
    for sources in ([file.dequantizer(name) for name in node.input] for node in products):
        assert not all(sources) or not any(file.parameters(source)[1] for source in sources)


@pytest.mark.parametrize(("kind", "effort"), [("cnn", {}), ("cnn", {"fast": False}), ("transformer", {})])
def test_amd_npu_has_powers_of_two_and_bounded_shifts(made, kind, effort):
    file = made("amd-npu", kind, **effort)
    assert_standard_qdq(file)
    assert_activations(file, np.uint8, zero_point=128)
    assert_symmetric_weights(file, per_channel=())
    for node in file.nodes("QuantizeLinear", "DequantizeLinear"):
        assert np.all(np.log2(file.constants[node.input[1]].astype(float)) % 1 == 0)
    for (data, weight), output in file.groups(*WEIGHTED):
        assert 0 <= np.log2(output[0] / (data[0] * weight[0])) <= 16
    for (first, second), _ in file.groups("Add"):
        assert abs(np.log2(first[0] / second[0])) <= 7


def test_amd_npu_shares_a_position_across_pools_and_concat(made):
    assert_shared_scales(made("amd-npu"), "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def test_a_newer_opset_is_lowered_for_a_device_that_needs_it(tmp_path):
    source, output = saved(cnn(opset=21), tmp_path / "model.onnx"), tmp_path / "out.onnx"
    quant.quantize(source, samples("cnn"), output=output, device="k230", fast=True)
    assert SavedFile(output).opsets[""] <= 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tensorrt", "format": "qlinear"}, "tensorrt.*qlinear|qlinear.*tensorrt"),
        ({"device": "cortex-m", "precision": "fp16"}, "fp16.*int8"),
        ({"device": "cpu", "precision": "a16"}, "a16.*int8, dynamic, w8, w4, fp16"),
        ({"device": "qnn-htp"}, "'x'.*--input-shape"),
        ({"device": "k230"}, "LayerNormalization"),
    ],
    ids=["format", "fp16", "a16", "free-shape", "op"],
)
def test_what_a_device_cannot_take_is_refused_by_name(tmp_path, options, message):
    source = saved(transformer(), tmp_path / "model.onnx")
    with pytest.raises(InputError, match=f"(?s){message}"):
        quant.quantize(source, samples("transformer"), output=tmp_path / "out.onnx", fast=True, **options)
    assert list(tmp_path.iterdir()) == [source]
