"""Each stage of planning alone, on graphs of about five nodes."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import onnx_ir as ir
import pytest
from builders import build, gaussian, run_in_onnxruntime, saved, snr_db

from calib import Batch
from quant.devices.loading import load_device
from quant.devices.profile import Costs
from quant.errors import InputError
from quant.graph.load import load
from quant.graph.workspace import Workspace
from quant.options import Options, Techniques
from quant.plan import LayerPlan
from quant.planning.activations import keep_unbounded_in_float, quantize_activations
from quant.planning.clean import clean
from quant.planning.costs import CostModel
from quant.planning.draft import Context
from quant.planning.equalization import equalize_by_sensitivity, equalize_where_cheap
from quant.planning.float_layers import keep_sensitive_layers_in_float, measure_sensitivity
from quant.planning.planner import STAGES, first_draft, make_plan
from quant.planning.precisions import choose_precisions, keep_small_weights_exact, obey_recipe
from quant.planning.raising import higher_precisions, raise_layers
from quant.planning.slow_regions import keep_slow_layers_in_float
from quant.planning.statistics import Data
from quant.planning.sweep import fit_weights
from quant.planning.tables import plan_tables
from quant.recipe import LayerChoice, Recipe

CHAIN = """(float[1,16,8,8] x) => (float[1,16,8,8] y) {
    [first] a = Conv(x, w) r = Relu(a) [middle] b = Conv(r, v) s = Relu(b) [last] y = Conv(s, u) }"""
UNEVEN = np.where(np.arange(16) % 4, 1, 64).astype("f")


def kernel(seed, outputs=16, inputs=16):
    return gaussian(seed, outputs, inputs, 1, 1, scale=0.25)


def chain(text=CHAIN, **changed):
    return build(text, **{"w": kernel(0), "v": kernel(1), "u": kernel(2), **changed})


def uneven_chain(text=CHAIN):
    return chain(text, w=kernel(0) * UNEVEN[:, None, None, None], v=kernel(1) / UNEVEN[:, None, None])


def images(seed):
    return {"x": gaussian(seed, 1, 16, 8, 8)}


@pytest.fixture
def before(tmp_path):
    """The draft that a stage is given, and its context."""
    with Workspace() as workspace:

        def run(stage, model, sample=images, device="cpu", **settings):
            batches = [Batch(sample(seed), (str(seed),)) for seed in range(20)]
            profile = load_device(device)
            context = Context(profile, Recipe(), workspace, profile.costs, Data(batches[4:], batches[:4]))
            context = replace(context, **settings)
            cleaned = clean(load(saved(model, tmp_path / "model.onnx"), workspace), workspace, ()).model
            draft = first_draft(cleaned, context)
            for earlier in STAGES[: STAGES.index(stage) if stage else None]:
                draft = earlier(draft, context)
            return draft, context

        yield run


def precisions(draft):
    return {name: decided.precision for name, decided in draft.layers.items()}


def float_outputs(draft, feed):
    return run_in_onnxruntime(draft.network.workspace.write(draft.network.model), feed)[0]


def test_a_layer_that_cannot_take_the_precision_is_float_with_a_reason(before):
    broken = kernel(1)
    broken[0, 0] = np.nan
    draft = choose_precisions(*before(choose_precisions, chain(v=broken), excluded={"last"}))
    assert draft.layers == {
        "first": LayerPlan("int8"),
        "middle": LayerPlan("fp32", "its weights hold NaN or infinity", exact=True),
        "last": LayerPlan("fp32", "excluded", exact=True),
    }
    assert set(draft.placement.integer) == {"first"}


def test_static_precisions_need_samples(before):
    draft = choose_precisions(*before(choose_precisions, chain(), data=None))
    assert {decided.reason for decided in draft.layers.values()} == {"no calibration sample reached it"}


def test_a_table_that_a_layer_shares_is_stored_once(before):
    text = """(int64[n] ids) => (float[n,64] y) {
        e = Gather(words, ids) p = Gather(places, ids) s = Add(e, p)
        t = Transpose(words) [head] y = MatMul(s, t) }"""
    model = build(text, words=gaussian(0, 64, 32), places=gaussian(1, 64, 32))
    tables = plan_tables(*before(plan_tables, model, lambda seed: {"ids": np.arange(seed, seed + 8)})).tables
    assert (tables["words"].tied_to, tables["words"].weights) == ("head", None)
    assert tables["places"].weights.values.shape == (1, 64, 32)


def test_a_layer_that_reads_a_mask_stays_in_float(before):
    def masked(seed):
        return {"x": np.where(images(seed)["x"] > 2, np.float32(-1e9), images(seed)["x"])}

    text = CHAIN.replace("r = Relu(a)", "r = Tanh(a)")
    draft = keep_unbounded_in_float(*before(keep_unbounded_in_float, chain(text), masked))
    assert precisions(draft) == {"first": "fp32", "middle": "int8", "last": "int8"}
    assert "x" not in draft.placement.tensors
    assert draft.input_ranges["x"][0] == -1e9


def test_equalization_evens_out_channels_and_keeps_the_function(before):
    draft, context = before(equalize_where_cheap, uneven_chain())
    result = equalize_where_cheap(draft, context)
    spreads = [np.ptp(np.log2(one.statistics.fit["r"].maximum)) for one in (draft, result)]
    assert spreads[0] > 5 > 2 > spreads[1]
    assert snr_db(float_outputs(draft, images(99)), float_outputs(result, images(99))) > 100
    assert len(result.network.graph) == 5


def test_an_extra_mul_between_kernels_waits_for_measured_sensitivity(before):
    text = CHAIN.replace("r = Relu(a)", "g = Sigmoid(a) r = Mul(a, g)")
    draft, context = before(
        equalize_by_sensitivity, uneven_chain(text), recipe=Recipe(Options(float_share=0))
    )
    result = equalize_by_sensitivity(draft, context)
    assert len(draft.network.graph) == 6 < len(result.network.graph)
    assert set(result.params) == set(result.placement.quantized)
    assert snr_db(float_outputs(draft, images(99)), float_outputs(result, images(99))) > 100


def test_a_recipe_sets_a_layer_and_is_refused_where_the_device_cannot_follow(before):
    draft, context = before(obey_recipe, chain(), recipe=Recipe(layers={"middle": LayerChoice("fp32")}))
    assert obey_recipe(draft, context).layers["middle"] == LayerPlan("fp32", "set by the recipe")
    with pytest.raises(InputError, match="cpu has no w4 Conv"):
        obey_recipe(draft, replace(context, recipe=Recipe(layers={"middle": LayerChoice("w4")})))


def test_relu_is_folded_into_a_range_and_pooling_shares_it(before):
    text = CHAIN.replace("r = Relu(a)", "p = Relu(a) r = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(p)")
    params = quantize_activations(*before(quantize_activations, chain(text))).params
    assert {name for name, _ in params} == {"x", "p", "r", "s", "y"}
    assert params["p", "int8"] == params["r", "int8"]
    assert params["p", "int8"].zero_point == 0 < params["x", "int8"].zero_point


@pytest.mark.parametrize(
    ("int_mac", "unit", "wanted"),
    [(10, 1, "int8"), (1000, 1, "fp32"), (1000, 1e-3, "fp32"), (1000, 1e-4, "int8")],
)
def test_layers_move_to_float_where_the_costs_say_that_is_faster(before, int_mac, unit, wanted):
    """The last two models take 49 and 4.9 microseconds, and the second is quicker than a call."""
    costs = Costs(100 * unit, int_mac * unit, *[unit] * 6)
    draft = keep_slow_layers_in_float(
        *before(keep_slow_layers_in_float, chain(), device="x86-avx2", costs=costs)
    )
    assert set(precisions(draft).values()) == {wanted}


def test_a_layer_that_saves_next_to_nothing_in_float_stays_integer(before):
    model = chain(CHAIN.replace("float[1,16,8,8] x", "float[1,1,8,8] x"), w=kernel(0, inputs=1))
    costs = Costs(100, 10, 1, 1, 101, 1, 1, 0.01)
    draft, context = before(
        keep_slow_layers_in_float,
        model,
        lambda seed: {"x": gaussian(seed, 1, 1, 8, 8)},
        "x86-avx2",
        costs=costs,
    )
    assert CostModel(draft.network, costs).fastest_in_float(draft.placement, draft.layers) == {"first"}
    assert set(precisions(keep_slow_layers_in_float(draft, context)).values()) == {"int8"}


def test_sensitivity_points_at_the_tensor_with_uneven_channels(before):
    recipe = Recipe(techniques=Techniques(equalization=False))
    noise = measure_sensitivity(
        *before(measure_sensitivity, uneven_chain(), recipe=recipe)
    ).sensitivity.by_tensor
    assert noise.pop("r") > 20 * max(noise.values())


def sensitive_layers(before, float_mac=1, **options):
    recipe = Recipe(Options(**options), Techniques(equalization=False))
    costs = Costs(float_mac, 1, 1, 1, 1, 1e-3, 1e-3, 1e-3)
    draft, context = before(keep_sensitive_layers_in_float, uneven_chain(), recipe=recipe, costs=costs)
    return {layer.name for layer in keep_sensitive_layers_in_float(draft, context).layers_in("fp32")}


def test_the_layers_around_a_noisy_tensor_stay_in_float(before):
    assert sensitive_layers(before) == {"first", "middle"}


def test_evenly_noisy_layers_stay_integer_even_where_float_costs_no_time(before):
    draft, context = before(keep_sensitive_layers_in_float, chain(), costs=Costs(*[1] * 8))
    assert keep_sensitive_layers_in_float(draft, context) is draft


def test_a_recipe_can_cap_the_share_of_multiply_adds_in_float(before):
    assert sensitive_layers(before, float_share=0.3) == set()


def test_float_time_is_a_cap_however_much_accuracy_is_at_stake(before):
    """Each layer in float adds 3% here, and only two together remove the noisy tensor."""
    assert sensitive_layers(before, float_mac=1.09, float_time=0.07) == {"first", "middle"}
    assert len(sensitive_layers(before, float_mac=1.09, float_time=0.05)) < 2


def test_only_a_small_float_layer_keeps_its_float_weights(before):
    text = CHAIN.replace("(float[1,16,8,8] y)", "(float[1,1,8,8] y)")
    model = chain(text, w=kernel(0, 512), v=kernel(1, 16, 512), u=kernel(2, 1))
    recipe = Recipe(layers=dict.fromkeys(("middle", "last"), LayerChoice("fp32")))
    layers = keep_small_weights_exact(*before(keep_small_weights_exact, model, recipe=recipe)).layers
    assert [decided.exact for decided in layers.values()] == [False, False, True]


def test_fitted_weights_stay_within_a_few_steps_of_the_float_ones(before):
    draft = fit_weights(*before(fit_weights, chain()))
    for name, layer in draft.network.layers.items():
        assert snr_db(layer.to_matrix(layer.float_weight()), draft.layers[name].weights.real()) > 30
        assert draft.layers[name].fitted_as.rounding in ("nearest", "feedback")


def test_raising_a_layer_leaves_the_others_as_fitted(before):
    fitted, context = before(None, chain())
    assert higher_precisions(fitted, context) == dict.fromkeys(fitted.layers, ["fp32"])  # noqa: RUF024
    raised = raise_layers(fitted, context, {"last": "fp32"})
    assert raised.layers["last"].exact and raised.layers["first"] is fitted.layers["first"]
    assert ("y", "int8") in fitted.params.keys() - raised.params.keys()


def test_planning_leaves_its_model_alone_and_gives_a_frozen_plan(before):
    draft, context = before(choose_precisions, uneven_chain())
    original = ir.to_proto(draft.network.model).SerializeToString()
    plan = make_plan(draft.network.model, context)
    assert plan.network.model is not draft.network.model
    assert ir.to_proto(draft.network.model).SerializeToString() == original
    with pytest.raises(FrozenInstanceError):
        plan.layers = {}
