"""Meets a stated limit by raising as little of the model as it can to higher precisions.

Layers are ranked by measured damage for their share of the compute. The search finds the shortest
run of that ranking that meets the limit, and then tries to put the dearest layers back. Every trial
is a saved file, run with the device's arithmetic.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import calib
from quant.export.write import write
from quant.graph.save import save
from quant.options import LayerPrecision
from quant.planning.planner import Planner
from quant.simulator import Simulator
from quant.validation.comparison import Judge
from quant.validation.goal import Goal
from quant.validation.ranking import rank_layers

REASON = "raised to meet the accuracy limit"

Raised = dict[str, LayerPrecision]

# The search aims a little past the limit, because the report is measured on other samples.
_SPARE_DB, _SHARE_OF_DROP = 0.5, 0.75
_RANKING_SAMPLES, _RANKING_PASSES = 4, 150
_MOST_PUT_BACK = 8


class Search:
    def __init__(
        self, planner: Planner, reference: Path, data: calib.Dataset, goal: Goal, given: Raised
    ) -> None:
        """`given` are layers that a recipe has raised already."""
        self._planner, self._reference, self._data, self._given = planner, reference, data, given
        self._request = planner.request
        self._aim = replace(
            goal,
            min_snr=None if goal.min_snr is None else goal.min_snr + _SPARE_DB,
            max_drop=None if goal.max_drop is None else goal.max_drop * _SHARE_OF_DROP,
        )
        self._file = self._request.workspace.new_file(".onnx")
        self._trials: dict[frozenset[tuple[str, LayerPrecision]], float] = {}
        networks = [plan.network for plan in planner.plan({}, "").walk()]
        self._macs = {name: net.macs(layer) for net in networks for name, layer in net.layers.items()}
        self.notes: list[str] = []

    def run(self) -> Raised:
        rungs = self._planner.rungs()
        if not rungs:
            return self._given
        self._judge = Judge(self._reference, self._data, self._aim, self._request.workspace)
        if self._shortfall({}) <= 0:
            return self._given
        moves = self._moves(rungs)
        count = self._shortest_run(moves)
        if count is None:
            raised = self._best_trial()
            outcome = (
                f"The search could not reach the limit with at most {self._cap:.0%} of the compute in FP32"
            )
        else:
            raised = self._put_back(dict(moves[:count]))
            outcome = "The search reached the limit"
        share = sum(self._macs[name] for name in raised) / sum(self._macs.values())
        self.notes.append(
            f"{outcome} on its {len(self._data)} samples. After {len(self._trials)} trials it raised "
            f"{len(raised)} layer{'s' * (len(raised) != 1)}, {share:.0%} of the multiply-adds."
        )
        return self._given | raised

    @property
    def _cap(self) -> float:
        return self._request.recipe.options.search_share

    def _shortfall(self, raised: Raised) -> float:
        key = frozenset(raised.items())
        if key not in self._trials:
            plan = self._planner.plan(self._given | raised, REASON)
            save(write(plan, self._request.recipe.options.format), self._file)
            simulator = Simulator(self._file, self._request.device, threads=self._request.workspace.threads)
            self._trials[key] = self._judge.compare(lambda feed: simulator.run(None, feed)).shortfall
        return self._trials[key]

    def _moves(self, rungs: Mapping[str, list[LayerPrecision]]) -> list[tuple[str, LayerPrecision]]:
        """Every layer's next rung in order of merit, and only then the falls back to FP32."""
        batches = list(itertools.islice(self._data, _RANKING_SAMPLES))
        request = self._request
        ranked = rank_layers(
            self._file, self._reference, batches, request.device, request.workspace, _RANKING_PASSES
        )
        damage = {layer.name: layer.damage for layer in ranked}
        total = sum(self._macs.values())
        # The floor keeps a cheap layer from going far ahead of the neighbour that shares its noisy tensor.
        order = sorted(
            rungs, key=lambda name: -damage.get(name, 0) / (self._macs[name] + total / len(rungs) / 2)
        )
        moves = [(name, rungs[name][0]) for name in order if len(rungs[name]) > 1]
        in_float = {
            n
            for plan in self._planner.plan({}, "").walk()
            for n, d in plan.layers.items()
            if d.precision == "fp32"
        }
        spare = self._cap * total - sum(self._macs[name] for name in in_float)
        for name in order:
            cost = 0 if name in in_float else self._macs[name]
            if cost <= max(spare, 0):
                spare -= cost
                moves.append((name, "fp32"))
        return moves

    def _shortest_run(self, moves: list[tuple[str, LayerPrecision]]) -> int | None:
        """How many of the moves meet the limit, found by doubling and then bisection."""
        failed, count = 0, min(2, len(moves))
        while self._shortfall(dict(moves[:count])) > 0:
            if count == len(moves):
                return None
            failed, count = count, min(2 * count, len(moves))
        while count - failed > max(1, count // 16):
            middle = (failed + count) // 2
            failed, count = (
                (failed, middle) if self._shortfall(dict(moves[:middle])) <= 0 else (middle, count)
            )
        return count

    def _put_back(self, raised: Raised) -> Raised:
        for name in sorted(raised, key=lambda name: -self._macs[name])[:_MOST_PUT_BACK]:
            without = {other: precision for other, precision in raised.items() if other != name}
            if self._shortfall(without) <= 0:
                raised = without
        return raised

    def _best_trial(self) -> Raised:
        """The smallest of the trials that came about as close as any."""
        closest = min(self._trials.values())
        close = [dict(sorted(key)) for key, miss in self._trials.items() if miss < closest + 0.25]
        return min(close, key=len)
