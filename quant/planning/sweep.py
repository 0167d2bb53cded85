"""Sets every layer's integer weights, in one sweep that carries a float and a quantized stream of samples.

Each layer is fitted on what the already quantized layers before it really give it.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from quant.export.qdq import insert_qdq
from quant.export.targets import target_of
from quant.graph.values import downstream, input_of, is_constant, is_op, name_of, writer_of
from quant.ops.layers import Layer
from quant.options import BLOCKED, STATIC
from quant.plan import LayerPlan, Plan
from quant.planning.decoding import fullest
from quant.planning.draft import Context, Draft
from quant.planning.fitting import Evidence, Rows, cap_drift, fit_layer
from quant.planning.flat_areas import SHIFTS, best_bias, noisy_swish_after
from quant.planning.imitation import imitate_device
from quant.planning.picking import NoveltyPicker, Pick, Picker, led_by
from quant.planning.rounding import WeightFormat, nearest
from quant.planning.siblings import inherited
from quant.planning.statistics import Data
from quant.planning.streams import Stream
from quant.planning.thresholds import THRESHOLDS
from quant.planning.trained.ranges import round_as_trained
from quant.progress import track
from quant.recipe import Recipe


def weight_format(plan: Plan, layer: Layer, block_size: int) -> WeightFormat:
    scheme, precision = plan.network.device.scheme, plan.layers[layer.name].precision
    if precision in BLOCKED:
        return WeightFormat(block_size=block_size, bits=4 if precision == "w4" else 8)
    is_integer = precision in ("int8", "a16", "dynamic")
    if layer.is_composite:
        return WeightFormat(pair_limit=scheme.pair_limit and is_integer)
    form = WeightFormat(
        per_channel=layer.kind in scheme.per_channel and not layer.is_stack,
        pair_limit=scheme.pair_limit and is_integer and not layer.is_depthwise,
        odd_pairs=scheme.pairs_within_taps and layer.has_odd_taps,
        power_of_two=scheme.power_of_two,
        fp8=precision == "fp8",
        signed_bits=plan.widths[layer.name].weights if plan.widths else None,
        keeps_peaks=target_of(plan.network.device).scales_weights_by_peak,
    )
    if precision not in STATIC:
        # Weights that are widened to float when the model loads are bound by no kernel's rules.
        is_widened = not is_integer and target_of(plan.network.device).widens_weights_at_load
        return WeightFormat() if is_widened else form
    input_scale = plan.params[name_of(layer.data), precision].scale
    # ONNX Runtime rounds the float bias of an FP8 layer to int32 too.
    if (
        layer.has_bias_input
        and (scheme.bias == "int32" or form.fp8)
        and (bias := layer.float_bias()) is not None
    ):
        per_output = np.abs(bias).reshape(-1, layer.shape[layer.weight_axis]).max(0)
        form = replace(form, least_scale=per_output.reshape(layer.groups, -1, 1) / input_scale / 2**30)
    clamp = plan.placement.clamp_after(layer.output)
    result = clamp.outputs[0] if clamp else layer.output
    if scheme.max_shift is not None and result.name in plan.placement.produced:
        greatest = plan.params[name_of(result), precision].scale / input_scale
        least = np.maximum(form.least_scale, greatest / 2**scheme.max_shift)
        form = replace(form, least_scale=least, greatest_scale=greatest)
    return form


def round_layer(plan: Plan, layer: Layer, block_size: int) -> LayerPlan:
    """Nearest rounding, which needs no data."""
    weights = nearest(layer.to_matrix(layer.float_weight()), weight_format(plan, layer, block_size))
    return replace(plan.layers[layer.name], weights=weights, bias=None)


def fit_weights(draft: Draft, context: Context) -> Draft:
    data, recipe, size = context.data, context.recipe, context.recipe.options.block_size
    layers = [draft.network.layers[n] for n, one in draft.layers.items() if not one.exact and not one.weights]

    def shared(layer: Layer) -> LayerPlan | None:
        return inherited(layer, draft.layers[layer.name], weight_format(draft, layer, size), context)

    is_asked = any(c.refit or c.bias_correction or c.rounding == "feedback" for c in recipe.layers.values())
    if data is None or not layers or not (recipe.allowed.fit_weights or is_asked):
        return draft.with_layers(
            {
                one.name: shared(one) or round_layer(draft, one, size)
                for one in track(layers, "Rounding weights")
            }
        )
    with closing(_Sweep(draft, data, recipe)) as sweep:
        return draft.with_layers(
            {
                one.name: sweep.adopt(one, shared(one) or sweep.fit(one))
                for one in track(layers, "Fitting weights")
            }
        )


def _with_some_held_out(data: Data) -> Data:
    """Every eighth sample, if that makes two. Only a short run lacks them, so all fit in memory."""
    batches = list(islice(data.fit, THRESHOLDS.sweep_samples[1]))
    fit, select = [one for place, one in enumerate(batches, 1) if place % 8], batches[7::8]
    return replace(data, fit=fit, select=select) if len(select) >= 2 else data


class _Sweep:
    def __init__(self, plan: Draft, data: Data, recipe: Recipe) -> None:
        self.plan, self.recipe = plan, recipe
        network = plan.network
        spare = THRESHOLDS.sweep_samples[0] // 8, THRESHOLDS.sweep_samples[1] // 8
        self.fit_count = 0
        # Where most rows are alike, as the padding of a clip is, a refit that no held-out sample checks
        # learns those and ruins the rest.
        if plan.generates and data.select is None:
            data = _with_some_held_out(data)
        self.is_unchecked = plan.generates and data.select is None

        def feeds() -> Iterator[dict[str, np.ndarray]]:
            fit = fullest(network, data.fit, THRESHOLDS.sweep_macs, THRESHOLDS.sweep_samples)
            for self.fit_count, batch in enumerate(fit, 1):
                yield batch.feed
            held_out = fullest(network, data.select or (), THRESHOLDS.sweep_macs / 8, spare)
            yield from (batch.feed for batch in held_out)

        self.twin = network.copy()  # the quantized model so far
        for layer in self.twin.layers.values():
            if layer.has_bias_input and layer.bias is None:
                self.twin.set_bias(layer, np.zeros(layer.outputs, np.float32))
        insert_qdq(self.twin, plan)
        imitate_device(self.twin)
        self.exact = network.copy() if plan.trained.quantizers else network
        round_as_trained(self.exact, plan.trained.quantizers)
        workspace = network.workspace.shared_by(1 if plan.generates else 2)
        self.float = Stream(self.exact.model, feeds(), workspace)
        self.quantized = Stream(self.twin.model, feeds(), workspace)
        self.last: tuple[object, Evidence] | None = None

    def close(self) -> None:
        self.float.close()
        self.quantized.close()

    def fit(self, layer: Layer) -> LayerPlan:
        plan, block_size = self.plan, self.recipe.options.block_size
        depth = np.prod(layer.shape) // layer.shape[layer.weight_axis]
        evidence = self._evidence(layer, int(depth)) if layer.is_regular else None
        if evidence is None:
            fitted = round_layer(plan, layer, block_size)
        else:
            given = self.recipe.choice(layer.name)
            if layer.shares_weight:  # all its users must arrive at the same integers, to store them once
                given = replace(given, rounding="nearest", refit=0.0, restore_gain=False)
            elif self.is_unchecked or any(table.tied_to == layer.name for table in plan.tables.values()):
                given = replace(given, refit=0.0, restore_gain=False)
            matrix, form = layer.to_matrix(layer.float_weight()), weight_format(plan, layer, block_size)
            weights, shift, choice = fit_layer(matrix, form, evidence, self.recipe.allowed, given)
            bias = layer.float_bias()
            corrected = shift if shift is None or bias is None else bias + shift
            fitted = replace(plan.layers[layer.name], weights=weights, bias=corrected, fitted_as=choice)
        is_rounded = layer.kind == "Conv" and layer.output.name in plan.placement.produced
        return self._with_exact_bias(layer, fitted) if plan.reaches and is_rounded else fitted

    def _with_exact_bias(self, layer: Layer, fitted: LayerPlan) -> LayerPlan:
        """The bias in whole int32 steps, so that later layers see flat areas rounded as on the device."""
        plan, twin = self.plan, self.twin.layers[layer.name]
        bias = twin.float_bias() if fitted.bias is None else fitted.bias
        if fitted.precision != "int8" or fitted.weights is None or twin.bias is None or bias is None:
            return fitted
        before, after = (plan.params[name_of(value), "int8"].scale for value in (layer.data, layer.output))
        unit = np.float32(before) * fitted.weights.scale.ravel()
        if not (self.recipe.allowed.bias_correction and (swish := noisy_swish_after(layer, plan))):
            return replace(fitted, bias=np.rint(bias / unit) * unit)
        self.adopt(layer, fitted)
        candidates = np.rint((bias + SHIFTS[:, None] * np.float32(after)) / unit) * unit
        later = downstream(self.twin.values[swish], lambda _: True)
        ends = self.exact.values[swish], next(v for v in later if is_op(v.producer(), "DequantizeLinear"))
        return replace(fitted, bias=best_bias(self.float, self.quantized, ends, twin.bias, candidates))

    def adopt(self, layer: Layer, fitted: LayerPlan) -> LayerPlan:
        """Later layers are fitted on what this one gives with these weights."""
        twin = self.twin.layers[layer.name]
        assert fitted.weights is not None
        self.twin.set_weight(twin, fitted.weights.real())
        if fitted.bias is not None:
            self.twin.set_bias(twin, fitted.bias)
        return fitted

    def _evidence(self, layer: Layer, depth: int) -> Evidence | None:
        precision = self.plan.layers[layer.name].precision
        has_bias = is_constant(layer.bias) or (layer.bias is None and layer.has_bias_input)
        key = (layer.name if layer.is_convolution else layer.data, precision, has_bias)
        if self.last is not None and self.last[0] == key:
            return self.last[1]
        self.last = None
        source, params = self.twin.layers[layer.name].data, None
        if precision in ("int8", "a16"):  # patches are gathered from the stored integers, which are smaller
            source, params = input_of(writer_of(source), 0), self.plan.params[name_of(layer.data), precision]
        rows = max(THRESHOLDS.rows_per_column * depth, THRESHOLDS.fewest_rows)
        rows = min(rows, THRESHOLDS.most_elements // (depth * layer.groups))
        per_sample = -(-max(rows, 256) // self.fit_count)
        seed, is_serial = self.recipe.options.seed, self.plan.network.workspace.threads == 1
        pickers: Sequence[Pick] = [Picker(layer, per_sample, seed).pick for _ in range(2)]
        if self.plan.generates:  # the float stream goes first, and the other takes its positions
            pickers, is_serial = led_by(NoveltyPicker(layer, per_sample, seed)), True
        with ThreadPoolExecutor(1 if is_serial else 2) as pool:
            exact, noisy = pool.map(
                lambda inputs, pick, zero: self._patches(layer, inputs, pick, per_sample, zero),
                (self.float.advance(self.exact.layers[layer.name].data), self.quantized.advance(source)),
                pickers,
                (0, params.zero_point if params else 0),
            )
        parts = []
        for drift, stored in zip(exact, noisy, strict=True):
            if drift.shape != stored.shape or not np.isfinite(drift.sum()):
                return None  # shapes that depend on the values, or an overflow
            quantized = params.dequantize(stored) if params else stored
            parts.append(Rows(quantized, np.subtract(drift, quantized, out=drift)))
            if self.plan.generates:
                cap_drift(parts[-1])
        fit, held_out = parts
        if fit.drift.shape[1] < 2:
            return None
        is_coarse = precision == "w4" or (self.plan.widths and self.plan.widths[layer.name].weights <= 4)
        widest = THRESHOLDS.widest_for_4_bits if is_coarse else THRESHOLDS.widest
        self.last = key, Evidence(fit, held_out if held_out.drift.size else None, widest, centred=has_bias)
        return self.last[1]

    def _patches(
        self, layer: Layer, inputs: Iterator[np.ndarray], pick: Pick, per_sample: int, zero: int
    ) -> list[np.ndarray]:
        """The same random patches from either stream: those to fit on, and the held-out ones."""
        rows = np.empty(0)
        counts: list[int] = []
        for data in inputs:
            picks = pick(data)
            patches = layer.patches(data, picks, zero)
            if not counts:
                groups, length, depth = layer.groups, per_sample * self.float.length, patches.shape[2]
                if layer.is_convolution:  # laid out as its patches are
                    rows = np.empty((groups, depth, length), patches.dtype).mT
                else:
                    rows = np.empty((groups, length, depth), patches.dtype)
            rows[:, sum(counts) : sum(counts) + len(picks)] = patches
            counts.append(len(picks))
        return np.split(rows[:, : sum(counts)], [sum(counts[: self.fit_count])], axis=1)
