"""Fits a profile's `[costs]` to timings in ONNX Runtime on this machine, and checks them on other networks.

    python benchmarks/cost_model.py [FOLDER...] [--networks 160] [--check-only]

Each random network is timed on one thread with four choices of float layers. The costs are fitted to the
ratios of those times on three quarters of the networks. They are checked on the rest, and on each FOLDER,
which holds `model.onnx` and `calib/*.npz`. Run nothing else on the machine meanwhile.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import peers
from random_networks import random_network
from scipy.optimize import least_squares

from calib import Batch
from quant.devices.loading import load_device
from quant.devices.profile import Costs, Device
from quant.graph.load import load
from quant.graph.sessions import Sessions
from quant.graph.workspace import Workspace
from quant.ops.network import Network
from quant.options import Options
from quant.plan import Placement
from quant.planning.clean import clean
from quant.planning.costs import CostModel
from quant.planning.draft import Context
from quant.planning.float_layers import movable_layers
from quant.planning.planner import STAGES, first_draft
from quant.planning.slow_regions import keep_slow_layers_in_float
from quant.planning.statistics import Data
from quant.planning.trials import time_placements
from quant.recipe import Recipe

# `float_mac` is the unit. `float_element` also stands for the memory's speed in transformers, and `block_mac`
# is theirs alone, so these networks cannot tell either.
KEPT = ("float_mac", "float_element", "block_mac")
PULL = 0.1  # towards the starting costs, which settles those that the timings cannot tell apart


@dataclass(frozen=True)
class Timed:
    """The first placement is all float, and the second all integer."""

    network: Network
    placements: Sequence[Placement]
    times: Sequence[float]

    def estimates(self, costs: Costs) -> np.ndarray:
        return np.array(list(map(CostModel(self.network, costs).time, self.placements)))

    def errors(self, costs: Costs) -> np.ndarray:
        """Logarithms of estimated over measured speed-up, for each placement but the first."""
        ratios = np.log(self.estimates(costs) / self.times)
        return ratios[0] - ratios[1:]


def timed(path: Path, feed: dict, device: Device, workspace: Workspace, seconds: float, seed: int) -> Timed:
    data = Data([Batch(feed, ("",))], None)
    context = Context(device, Recipe(Options(method="minmax")), workspace, device.costs, data)
    draft = first_draft(clean(load(path, workspace), workspace, ()).model, context)
    for stage in STAGES[: STAGES.index(keep_slow_layers_in_float)]:
        draft = stage(draft, context)
    layers, random = movable_layers(draft, context), np.random.default_rng(seed)
    scattered = [name for name in layers if random.random() < 0.4]
    in_float = [layers, [], layers[: random.integers(1, len(layers))], scattered]
    times = time_placements(draft, context, in_float, seconds)
    return Timed(draft.network, [draft.placed(names) for names in in_float], times)


def fit(start: Costs, samples: Sequence[Timed]) -> Costs:
    unset = {"int_odd_depthwise_mac": start.int_depthwise_mac, "requantize_element": start.int_element}
    free = {k: v or unset.get(k, start.crossing_element) for k, v in asdict(start).items() if k not in KEPT}

    def moved(steps: np.ndarray) -> Costs:
        return replace(
            start, **{key: one * np.exp(step) for (key, one), step in zip(free.items(), steps, strict=True)}
        )

    def residuals(steps: np.ndarray) -> np.ndarray:
        return np.concatenate([*(one.errors(moved(steps)) for one in samples), PULL * steps])

    return moved(least_squares(residuals, np.zeros(len(free)), ftol=1e-3).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--networks", type=int, default=160)
    parser.add_argument("--check-only", action="store_true", help="check the profile's costs, and fit none")
    options, device = parser.parse_args(), load_device("host")
    with Workspace(Sessions(threads=1)) as workspace:
        samples = []
        for seed in range(options.networks):
            model, feed = random_network(np.random.default_rng(seed))
            onnx.save(model, path := workspace.new_file(".onnx"))
            samples.append(timed(path, feed, device, workspace, 0.25, seed))
        real = {
            one.name: timed(one / "model.onnx", next(peers.feeds(one / "calib")), device, workspace, 1.5, 0)
            for one in options.folders
        }
    held_out, tried = samples[::4], {device.name: device.costs}
    if not options.check_only:
        tried["fitted"] = costs = fit(device.costs, [one for index, one in enumerate(samples) if index % 4])
        print("[costs]", *(f"{key} = {cost:.3g}" for key, cost in asdict(costs).items()), sep="\n")
    for name, costs in tried.items():
        error = np.sqrt(np.mean(np.square([one.errors(costs) for one in held_out])))
        print(f"{name}: speed-ups of {len(held_out)} other networks are off by {error:.1%} (RMS)")
        for model, one in real.items():
            rows = (one.times, one.estimates(costs))
            measured, estimated = (" ".join(f"{row[0] / time:.2f}" for time in row[1:]) for row in rows)
            print(f"  {model}: speed over float, measured {measured}, estimated {estimated}")


if __name__ == "__main__":
    main()
