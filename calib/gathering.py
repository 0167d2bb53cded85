"""Running the float model over data, and keeping statistics of its tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from calib.batching import Batch
from calib.cache import StatsCache
from calib.dataset import Dataset, digest_of
from calib.errors import DataError, blaming
from calib.shards import run_shards, shard_size
from calib.stats import TensorStats

Progress = Callable[[Iterable[Any], str, int | None], Iterable[Any]]  # items, label, total -> the items

_LEAST_SHARD = 64  # merging a shard's histograms costs about as much as a few samples


class Sessions(Protocol):
    """Opens ONNX Runtime sessions, here or, once pickled, on a worker."""

    @property
    def provider(self) -> str: ...

    def open(self, source: Path, label: str) -> Any: ...


def gather(
    model: Path,
    tensors: Mapping[str, int | None],
    batches: Dataset | Sequence[Batch],
    sessions: Sessions,
    *,
    cache: StatsCache | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    side_by_side: int = 1,
) -> dict[str, TensorStats]:
    """Statistics of `tensors`, which are inputs or outputs of `model`, along the channel axis given for each.

    A Dataset runs in the smallest batches that the model takes, so its batch size changes nothing here.
    Nor does `side_by_side`, the number of batches that run at once.
    """
    stats: dict[str, TensorStats] = {}
    if cache is not None:
        digest = batches.digest() if isinstance(batches, Dataset) else digest_of(batches)
        data = f"{digest} {sessions.provider}"
        stats = cache.load(data, tensors)
    missing = {name: axis for name, axis in tensors.items() if name not in stats}
    if missing:
        if not len(batches):
            raise DataError("there are no samples to gather ranges from")
        stats |= _measure(model, _Observer(missing, sessions, side_by_side), batches, scheduler, progress)
        if cache is not None:
            cache.save(data, missing, stats)
    return {name: stats[name] for name in tensors}


@dataclass
class _Observer:
    """Turns a shard into statistics. The session opens on first use, in the process that does the work."""

    tensors: Mapping[str, int | None]
    sessions: Sessions
    side_by_side: int
    on_sample: Callable[[], object] | None = None
    session: Any = field(default=None, init=False)

    def __call__(self, batches: Iterable[Batch], files: Sequence[Path]) -> dict[str, TensorStats]:
        self.session = self.session or self.sessions.open(files[0], "the float model")
        stats: dict[str, TensorStats] = {}
        for ordinal, (batch, values) in enumerate(self._results(batches)):
            self._observe(batch, values, ordinal, stats)
            for _ in batch.names:
                if self.on_sample:
                    self.on_sample()
        return stats

    def _results(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """In order, since floating-point sums depend on it. Later batches run while one is observed."""
        if self.side_by_side == 1:
            yield from map(self._run, batches)
            return
        running: deque[Future[tuple[Batch, dict[str, Any]]]] = deque()
        with ThreadPoolExecutor(self.side_by_side) as pool:
            for batch in batches:
                running.append(pool.submit(self._run, batch))
                if len(running) > self.side_by_side:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _run(self, batch: Batch) -> tuple[Batch, dict[str, Any]]:
        values = dict(batch.feed)
        if outputs := [name for name in self.tensors if name not in values]:
            with blaming(", ".join(batch.names[:3]), "the model cannot run on this sample"):
                values.update(zip(outputs, self.session.run(outputs, batch.feed), strict=True))
        return batch, values

    def _observe(
        self, batch: Batch, values: dict[str, Any], ordinal: int, stats: dict[str, TensorStats]
    ) -> None:
        for name, axis in self.tensors.items():
            value = values.pop(name)  # None for an optional that holds no tensor
            tensor = np.zeros(0) if value is None else _without_padding(value, axis, batch)
            if name in stats and stats[name].count:
                stats[name].add(tensor, axis, ordinal)
            else:
                stats[name] = TensorStats.of(tensor, axis)


def _measure(
    model: Path,
    observer: _Observer,
    batches: Dataset | Sequence[Batch],
    scheduler: str | None,
    progress: Progress | None,
) -> dict[str, TensorStats]:
    if not isinstance(batches, Dataset):
        return observer(progress(batches, "Ranges", len(batches)) if progress else batches, [model])
    samples = range(len(batches))
    ticks = iter(progress(samples, "Ranges", len(samples)) if progress else samples)
    if scheduler is None:
        observer.on_sample = lambda: next(ticks, None)
    size = shard_size(batches, _LEAST_SHARD)
    stats: dict[str, TensorStats] = {}
    for shard in run_shards(observer, batches.unbatched(), scheduler, [model], size):
        for name in list(shard):
            part = shard.pop(name)
            stats[name] = stats[name].merge(part, observer.tensors[name]) if name in stats else part
        for _ in range(size if scheduler else 0):
            next(ticks, None)
    next(ticks, None)  # past the end, which closes the bar
    return stats


def _without_padding(tensor: np.ndarray, axis: int | None, batch: Batch) -> np.ndarray:
    """Drop the padding rows, where the tensor's first axis is the batch or the batch folded with others."""
    rows = len(batch.names) + batch.padding
    if not batch.padding or tensor.ndim == 0 or len(tensor) % rows or axis in (0, -tensor.ndim):
        return tensor
    return tensor[: len(tensor) // rows * len(batch.names)]
