"""Measures how much of the output noise each quantized activation causes.

The float model is run with the activations of one layer rounded at a time, or in a deep model those of a few.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

import calib
from quant.graph.values import name_of
from quant.ops.table import data_inputs, op_of
from quant.plan import Placement, Plan
from quant.planning.decoding import fullest
from quant.planning.pooling import pooled_noise
from quant.planning.statistics import Batches
from quant.planning.thresholds import THRESHOLDS
from quant.validation.probe import Probe
from quant.validation.tally import difference, finite, power


class Sensitivity:
    """The output noise of each quantized activation of a plan, measured when first asked for."""

    def __init__(
        self,
        plan: Plan,
        batches: Batches,
        by_token: bool = False,
        most_samples: int = THRESHOLDS.most_probe_samples,
        groups: list[list[str]] | None = None,
    ) -> None:
        """`by_token` is for a model whose first output has a row for each token.

        `groups` are the tensors to round together, if not all of the plan's, layer by layer.
        """
        self._plan, self._batches, self._loss = plan, batches, _noise_by_token if by_token else None
        self._most_samples, self._groups = most_samples, groups

    @cached_property
    def batches(self) -> list[calib.Batch]:
        """The samples that are probed."""
        budget = THRESHOLDS.probe_macs / (len(self.groups) / 2 or 1)  # a probe runs half of the model
        return list(fullest(self._plan.network, self._batches, budget, (1, self._most_samples)))

    @cached_property
    def groups(self) -> list[list[str]]:
        return _groups(self._plan) if self._groups is None else self._groups

    @cached_property
    def by_tensor(self) -> dict[str, float]:
        network, groups = self._plan.network, self.groups
        params = {name: one for (name, _), one in self._plan.params.items()}
        probe = Probe(network.model, [name for group in groups for name in group], network.workspace)

        own: dict[str, float] = {}  # each tensor's noise over its signal
        rounds = THRESHOLDS.probe_pools
        is_pooled = len(groups) > rounds[0] and len(groups) * len(self.batches) > sum(rounds)

        def rounded(name: str, values: np.ndarray) -> np.ndarray:
            result = params[name].dequantize(params[name].quantize(values))
            if is_pooled and name not in own:
                own[name] = min(power(difference(values, result)) / (power(finite(values)) or 1), 1)
            return result

        def measure(turn: int, pools: Sequence[Iterable[int]]) -> np.ndarray:
            tensors = [[name for place in pool for name in groups[place]] for pool in pools]
            found = probe.effects(
                self.batches[turn % len(self.batches)].feed, tensors, rounded, loss=self._loss
            )
            return found.mean(1) if found.size else np.zeros(len(pools))

        def guess() -> np.ndarray:
            return np.array([sum(own.get(name, 0) for name in group) for group in groups])

        if is_pooled:
            found = pooled_noise(measure, guess, len(groups), rounds)
        else:
            alone = [[place] for place in range(len(groups))]
            found = np.mean([measure(turn, alone) for turn in range(len(self.batches))], 0)
        shares = zip(groups, found, strict=True)
        return {name: min(float(total), 1e3) / len(group) for group, total in shares for name in group}

    def of(self, tensors: Iterable[str]) -> float:
        return sum(self.by_tensor.get(name, 0.0) for name in tensors)

    def under(self, placement: Placement) -> float:
        return self.of(placement.tensors)


def _noise_by_token(clean: Sequence[np.ndarray], disturbed: Sequence[np.ndarray]) -> float:
    """Noise over signal in the first output, less any shift of a whole row, which no Softmax sees."""
    expected, actual = clean[0], disturbed[0]
    if not expected.size or expected.shape != actual.shape:
        return 0.0
    axis = -1 if expected.ndim and expected.shape[-1] > 1 else None
    noise = (actual - expected).var(axis)  # for each token
    capped = np.minimum(noise, np.quantile(noise, THRESHOLDS.loudest_tokens))
    return float(capped.mean() / (expected.var(axis).mean() + 1e-30))


def _groups(plan: Plan) -> list[list[str]]:
    """The tensors whose rounding adds noise, grouped by the last layer before them."""
    owner: dict[str, int] = {}
    groups: dict[int, list[str]] = {}
    quantized = set(plan.placement.tensors)
    for index, value in enumerate(plan.network.graph.inputs):
        if value.name in quantized:
            groups[-1 - index] = [name_of(value)]
    for index, node in enumerate(plan.network.graph):
        earlier = [owner[name_of(value)] for value in data_inputs(node) if value.name in owner]
        group = index if node.name in plan.network.layers or not earlier else max(earlier)
        for value in node.outputs:
            owner[value.name or ""] = group
            is_copy = op_of(node).role == "movement" and node.name in plan.placement.integer
            if value.name in quantized and not is_copy:
                groups.setdefault(group, []).append(name_of(value))
    return list(groups.values())
