"""Measure what a disturbance of some tensors does to a float model's outputs.

    damage = mean over the outputs and their slices of  sum (disturbed - clean)^2 / sum clean^2

The graph is cut after each tensor that may be disturbed, into a chain of sessions that together hold the
weights once. A disturbance then re-runs only the links that it reaches. Where the weights are small, the cuts
cost more than the layers, so a disturbance that only passes through a stretch of links runs it as a session.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quant.graph.subgraph import extract
from quant.graph.values import fixed_values, is_op, reads
from quant.graph.workspace import Workspace, weight_bytes
from quant.validation.slices import Slice, can_slice, find_slices, is_cache
from quant.validation.tally import as_numbers, difference, finite, power, same_shape, tally_reference

Disturb = Callable[[str, np.ndarray], np.ndarray]
Loss = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], float]  # of the clean and the disturbed outputs
Part = tuple[str, Slice | None]  # an output, or a slice of it

MAX_DAMAGE = 1e6  # stands for outputs that became NaN or infinite
_LONGEST_SHAPE = 8
_MAX_WORKERS = 8  # each holds one pass's live tensors
_STRETCH = 16  # links
_MOST_WEIGHTS_HELD_TWICE = 32 << 20  # bytes


@dataclass
class _Link:
    nodes: list[ir.Node]
    inputs: list[str]
    outputs: list[str]
    sessions: dict[tuple[Any, ...], Any] = dataclasses.field(default_factory=dict)  # by the inputs' shapes


class Probe:
    """Disturbs any of `tensors`, which are inputs of the model or results of its top graph."""

    def __init__(self, model: ir.Model, tensors: Sequence[str], workspace: Workspace) -> None:
        self._model = model
        # A pool of threads for each link would be thousands in all, so groups run side by side instead.
        self._workers = min(workspace.sessions.cores, _MAX_WORKERS)
        self._workspace = workspace.shared_by(workspace.sessions.cores)
        self._fixed = fixed_values(model.graph)
        self._outputs = [str(value.name) for value in model.graph.outputs if value not in self._fixed]
        self._links = self._cut(set(tensors))
        is_light = weight_bytes(model) < _MOST_WEIGHTS_HELD_TWICE
        self._stretch = _STRETCH if is_light and len(self._links) > 2 * _STRETCH else 1
        self._last_reader = {name: place for place, link in enumerate(self._links) for name in link.inputs}
        self._stretches = list(map(self._joined, range(0, len(self._links), self._stretch)))
        self._turn, self._opening = threading.Lock(), threading.Lock()

    def damage(
        self, feed: Mapping[str, np.ndarray], groups: Sequence[Sequence[str]], disturb: Disturb
    ) -> list[float]:
        """The damage of each group, when `disturb(name, value)` replaces each of its tensors.

        `value` is the FP32 value, changed only by earlier tensors of the same group. Groups run on several
        threads, so `disturb` is called in no fixed order, though never twice at once.
        """
        return [float(row.mean()) if row.size else 0.0 for row in self.effects(feed, groups, disturb)]

    def effects(
        self,
        feed: Mapping[str, np.ndarray],
        groups: Sequence[Sequence[str]],
        disturb: Disturb,
        parts: Sequence[Part] | None = None,
        loss: Loss | None = None,
    ) -> np.ndarray:
        """Noise power over signal power, [groups, parts]. By default the parts are found from this feed.

        With `loss`, that is measured instead, as the only part.
        """
        clean: dict[str, Any] = {
            str(value.name): feed.get(str(value.name)) for value in self._model.graph.inputs
        }
        for link in self._links:
            clean |= self._run(link, clean)
        if loss is not None:
            return self._losses(clean, groups, disturb, loss)
        expected = {name: as_numbers(clean[name]) for name in self._outputs}
        chosen = list(_parts(expected, feed)) if parts is None else parts
        signals = [
            power(_select(finite(expected[name]), piece)) if name in expected else 0 for name, piece in chosen
        ]

        def measure(group: Sequence[str]) -> list[float]:
            errors = {
                name: difference(*same_shape(expected[name], as_numbers(value)))
                for name, value in self._spread(clean, set(group), disturb).items()
                if name in expected
            }
            return [
                min(power(_select(errors[name], piece)) / signal, MAX_DAMAGE)
                if name in errors and signal
                else 0.0
                for (name, piece), signal in zip(chosen, signals, strict=True)
            ]

        with ThreadPoolExecutor(self._workers) as pool:
            return np.array(list(pool.map(measure, groups))).reshape(len(groups), len(chosen))

    def _losses(
        self, clean: Mapping[str, Any], groups: Sequence[Sequence[str]], disturb: Disturb, loss: Loss
    ) -> np.ndarray:
        names = [str(value.name) for value in self._model.graph.outputs]
        expected = [as_numbers(clean.get(name)) for name in names]  # a constant output comes empty

        def measure(group: Sequence[str]) -> float:
            changed = {**clean, **self._spread(clean, set(group), disturb)}
            return loss(expected, [as_numbers(changed.get(name)) for name in names])

        with ThreadPoolExecutor(self._workers) as pool:
            losses = np.nan_to_num(list(pool.map(measure, groups)), nan=MAX_DAMAGE)
        return np.minimum(losses, MAX_DAMAGE).reshape(len(groups), 1)

    def _spread(self, clean: Mapping[str, Any], group: set[str], disturb: Disturb) -> dict[str, Any]:
        """The tensors that differ from `clean` at the end, every changed output among them."""
        changed: dict[str, Any] = {}

        def replace(names: Sequence[str]) -> None:
            for name in filter(group.__contains__, names):
                with self._turn:
                    changed[name] = np.asarray(
                        disturb(name, changed.get(name, clean[name])), clean[name].dtype
                    )

        replace([str(value.name) for value in self._model.graph.inputs])
        for first, whole in zip(itertools.count(0, self._stretch), self._stretches):
            links = self._links[first : first + self._stretch]
            for link in links if any(not group.isdisjoint(one.outputs) for one in links) else [whole]:
                if not changed.keys().isdisjoint(link.inputs):
                    changed |= self._run(link, {name: changed.get(name, clean[name]) for name in link.inputs})
                replace(link.outputs)
            for name in [name for name in changed if not self._outlives(name, first + self._stretch)]:
                del changed[name]
        return changed

    def _outlives(self, name: str, links: int) -> bool:
        return self._last_reader.get(name, -1) >= links or name in self._outputs

    def _joined(self, first: int) -> _Link:
        """The stretch that begins at this link, as one."""
        links = self._links[first : first + self._stretch]
        if len(links) == 1:
            return links[0]
        made = dict.fromkeys(name for link in links for name in link.outputs)
        inputs = dict.fromkeys(name for link in links for name in link.inputs if name not in made)
        outputs = [name for name in made if self._outlives(name, first + self._stretch)]
        return _Link([node for link in links for node in link.nodes], list(inputs), outputs)

    def _run(self, link: _Link, values: Mapping[str, Any]) -> dict[str, Any]:
        if not link.outputs:
            return {}
        feed = {name: values[name] for name in link.inputs}
        shapes = tuple(map(_declared_shape, feed.values()))
        with self._opening:
            if shapes not in link.sessions:
                link.sessions[shapes] = self._workspace.session(self._submodel(link, feed))
        return dict(zip(link.outputs, link.sessions[shapes].run(link.outputs, feed), strict=True))

    def _cut(self, tensors: set[str]) -> list[_Link]:
        runs: list[list[ir.Node]] = [[]]
        for node in self._model.graph:
            if not self._fixed.issuperset(node.outputs):
                runs[-1].append(node)
                if any(value.name in tensors for value in node.outputs):
                    runs.append([])
        links, wanted = [], tensors | set(self._outputs)
        for nodes in reversed(runs):
            made = [str(value.name) for node in nodes for value in node.outputs if value.name]
            read = {
                str(value.name): None for node in nodes for value in reads(node) if value not in self._fixed
            }
            inputs = [name for name in read if name not in made]
            if outputs := [name for name in made if name in wanted]:
                links.append(_Link(nodes, inputs, outputs))
                wanted.update(inputs)
        return links[::-1]

    def _submodel(self, link: _Link, feed: Mapping[str, Any]) -> ir.Model:
        values = {value.name: value for node in link.nodes for value in (*reads(node), *node.outputs)}
        inputs, outputs = ([values[name] for name in names] for names in (link.inputs, link.outputs))
        model = extract(self._model, link.nodes, inputs, outputs)
        # The runtime's inference takes a free size for 0 in ONNX's Attention, and then refuses the model.
        has_attention = any(is_op(node, "Attention") for node in model.graph.all_nodes())
        for value in model.graph.inputs:
            _declare(value, example := feed[str(value.name)])
            if has_attention and isinstance(example, np.ndarray) and example.ndim == 3:
                value.shape = None
        return model


def _declared_shape(example: Any) -> tuple[int | None, ...] | None:
    """Free sizes, except for a short list of integers: it may be a shape, whose length the runtime needs."""
    if not isinstance(example, np.ndarray):
        return None
    is_shape = example.dtype == np.int64 and example.ndim == 1 and len(example) <= _LONGEST_SHAPE
    return example.shape if is_shape else (None,) * example.ndim


def _declare(value: ir.Value, example: Any) -> None:
    if isinstance(example, np.ndarray) and not isinstance(value.type, ir.OptionalType):
        value.type = ir.TensorType(ir.DataType.from_numpy(example.dtype))
        value.shape = ir.Shape(_declared_shape(example) or ())
    elif value.type is None and example:
        value.type = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(example[0].dtype)))


def _parts(outputs: Mapping[str, np.ndarray], feed: Mapping[str, np.ndarray]) -> Iterator[Part]:
    """Indices have no noise power, and a decoder's many caches would outweigh its logits."""
    telling = {name: a for name, a in outputs.items() if a.dtype.kind == "f" and not is_cache(a, feed)}
    for name, values in (telling or outputs).items():
        slices = find_slices(tally_reference(values, values.ndim > 1)) if can_slice(values, feed) else []
        yield from ((name, piece) for piece in slices or (None,))


def _select(values: np.ndarray, piece: Slice | None) -> np.ndarray:
    return values if piece is None else np.take(values, piece.channels, piece.axis)
