"""A depthwise convolution gets empty channels up to the fast kernel's multiple, and no output changes."""

import numpy as np
import onnx
import pytest
from builders import build, gaussian, quantized, run_in_onnxruntime

BLOCK = """(float[1,8,9,9] x) => (float[1,8,9,9] y) {
    [wide] a = Conv(x, w, b) s = Sigmoid(a) r = Mul(a, s) e = Add(r, shift)
    [depthwise] d = Conv<group=%d, pads=[1,1,1,1]>(e, k, c) f = Relu(d) mean = GlobalAveragePool(f)
    [squeeze] g = Conv(mean, v) h = Relu(g) [excite] i = Conv(h, t) gate = Sigmoid(i) z = Mul(f, gate) %s }"""
END = "[narrow] y = Conv<pads=[1,1,1,1]>(z, u)"
FEEDS = [{"x": gaussian(seed, 1, 8, 9, 9)} for seed in range(12)]


def block(channels=40, end=END):
    return build(
        BLOCK % (channels, end),
        w=gaussian(0, channels, 8, 1, 1, scale=0.4),
        b=gaussian(1, channels),
        k=gaussian(2, channels, 1, 3, 3, scale=0.3),
        c=gaussian(3, channels),
        shift=gaussian(4, channels, 1, 1),
        v=gaussian(5, 12, channels, 1, 1, scale=0.2),
        t=gaussian(6, channels, 12, 1, 1, scale=0.2),
        u=gaussian(7, 8, channels, 3, 3, scale=0.1),
    )


def groups(result):
    nodes = onnx.load(result.path).graph.node
    return max(one.i for node in nodes for one in node.attribute if one.name == "group")


@pytest.mark.parametrize("options", [{}, {"format": "qlinear"}, {"fast": True}])
def test_padded_channels_change_no_output_and_no_layers_figure(tmp_path, options):
    profile = tmp_path / "unpadded.toml"
    profile.write_text('format_version = 1\nextends = "cpu"\n[placement]\ndepthwise_multiple = 1')
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('format_version = 1\n[layers]\ndepthwise.precision = "int8"\nexcite.precision = "fp32"')
    options = {**options, "recipe": recipe}
    padded = quantized(block(), FEEDS, tmp_path, **options)
    plain = quantized(block(), FEEDS, tmp_path, "plain", device=profile, **options)
    assert (groups(padded), groups(plain)) == (48, 40)
    for feed in FEEDS:
        ours, theirs = (run_in_onnxruntime(onnx.load(one.path), feed)[0] for one in (padded, plain))
        assert np.array_equal(ours, theirs)
    found, expected = (
        {row["name"]: row["own_snr_db"] for row in one.report["layers"]["rows"]} for one in (padded, plain)
    )
    assert found == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("channels", "end", "options"),
    [
        (18, END, {}),  # to 32 would be too much more work
        (45, END, {}),
        (40, END, {"device": "arm64"}),  # its multiple is 8
        (40, END, {"exclude": ["squeeze"]}),
        (40, "m = Softmax<axis=1>(z) y = Conv<pads=[1,1,1,1]>(m, u)", {}),
        (40, "m = Div(z, gate) y = Conv<pads=[1,1,1,1]>(m, u)", {}),
    ],
)
def test_channels_stay_as_they_are_where_padding_would_not_pay_or_would_show(
    tmp_path, channels, end, options
):
    assert groups(quantized(block(channels, end), FEEDS, tmp_path, fast=True, **options)) == channels


@pytest.mark.parametrize(("name", "shape"), [("shift", (40, 1, 1)), ("k", (40, 1, 3, 3)), ("c", (40,))])
def test_a_constant_that_is_also_an_output_keeps_its_shape(tmp_path, name, shape):
    model = block()
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    result = quantized(model, FEEDS, tmp_path, fast=True)
    assert run_in_onnxruntime(onnx.load(result.path), FEEDS[0])[1].shape == shape
