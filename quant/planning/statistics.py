"""The float statistics of a network's tensors, gathered when first asked for and kept through rescaling."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

import calib
from quant.graph.sessions import CPU
from quant.graph.values import constant, is_constant, name_of
from quant.ops.network import Network
from quant.ops.table import data_inputs, is_own_gate, op_of
from quant.planning.thresholds import THRESHOLDS
from quant.progress import track

Batches = calib.Dataset | Sequence[calib.Batch]

_HELD_BYTES = 384 << 20  # of the tensors of all the samples that run side by side


@dataclass(frozen=True)
class Data:
    """What a graph is planned on."""

    fit: Batches
    select: Batches | None
    """Held-out samples, or None when there are too few to spare any."""
    cache: calib.StatsCache | None = None
    scheduler: str | None = None


class Statistics:
    def __init__(self, network: Network, data: Data, *, with_held_out: bool) -> None:
        self._network, self._data = network, data
        self._select = data.select if with_held_out else None
        self._cache = data.cache
        self.fit: dict[str, calib.TensorStats] = {}
        self.held_out: dict[str, calib.TensorStats] = {}

    def on(self, network: Network) -> "Statistics":
        """The same statistics for a copy of the network, to be rescaled with that copy."""
        other = copy.copy(self)
        other._network, other.fit, other.held_out = network, dict(self.fit), dict(self.held_out)
        return other

    def need(self, names: Iterable[str]) -> None:
        """Gather what is missing. The result is the same with and without a cache, to the last bit."""
        wanted = [name for name in self._measurable(names) if name not in self.fit]
        if not wanted:
            return
        # The runtime fuses around graph outputs, which changes rounding. So the same tensors are outputs
        # whichever of them are fetched, and a cache gets them all, to serve any device.
        nodes = (node for node in self._network.graph if op_of(node).role != "float")
        near = (value for node in nodes for value in (*data_inputs(node), *node.outputs))
        usual = self._measurable(name_of(value) for value in near if value.dtype == ir.DataType.FLOAT)
        workspace = self._network.workspace
        path = workspace.write(self._network.model, [*usual, *wanted])
        axes = {name: self._network.axes.get(name) for name in (*wanted, *(usual if self._cache else ()))}
        held = 4 * sum(math.prod(self._network.shapes[name]) for name in {*usual, *wanted})
        is_local = workspace.sessions.provider == CPU and not self._data.scheduler
        at_once = min(workspace.sessions.cores, max(_HELD_BYTES // (held + 1) - 1, 1)) if is_local else 1
        gather = partial(calib.gather, cache=self._cache, scheduler=self._data.scheduler, progress=track)
        for batches, found in ((self._data.fit, self.fit), (self._select, self.held_out)):
            if batches is not None:
                gathered = gather(
                    path, axes, batches, workspace.sessions.shared_by(at_once), side_by_side=at_once
                )
                found |= {name: gathered[name] for name in wanted}

    def _measurable(self, names: Iterable[str]) -> list[str]:
        """Constants need no calibration, nor does the Sigmoid of a SiLU, whose range is 0 to 1."""
        values = self._network.values
        seen = (values[name] for name in names if name in self._network.shapes)
        return [
            name_of(value) for value in seen if not is_constant(value) and not is_own_gate(value.producer())
        ]

    def rescale(self, source: str, target: str, gain: np.ndarray, offset: np.ndarray) -> None:
        """Tensor `target` now holds gain * source + offset."""
        self._cache = None  # names no longer mean what they do in the user's model
        for found in (self.fit, self.held_out):
            if source in found:
                found[target] = found[source].mapped(gain, offset)

    def has_channels(self, values: Iterable[ir.Value]) -> bool:
        """False where a channel axis changed its size from one sample to the next."""
        found = (
            (value, stats.get(name_of(value))) for value in values for stats in (self.fit, self.held_out)
        )
        return all(
            stats is None or len(stats.mean) == self._network.channels(value) for value, stats in found
        )

    def bounds(self, name: str) -> tuple[float, float]:
        return float(self.fit[name].minimum.min()), float(self.fit[name].maximum.max())

    def is_unbounded(self, name: str) -> bool:
        """Whether the tensor holds values that no scale can cover."""
        if name in self.fit:
            return self.fit[name].has_infinity or is_beyond_scales(*self.bounds(name))
        array = constant(self._network.graph.initializers.get(name))
        return array is not None and is_beyond_scales(array.min(initial=0), array.max(initial=0))


def is_beyond_scales(low: float, high: float) -> bool:
    is_mask = low < THRESHOLDS.mask_value and low / THRESHOLDS.mask_ratio < -high
    return bool(is_mask or not -THRESHOLDS.largest_activation < low <= high < THRESHOLDS.largest_activation)
