"""Work on a data set in shards, here or on a Dask cluster.

The shards and their order depend on the data set alone, so both places give the same results.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from calib.dataset import Dataset

T = TypeVar("T")

_LEAST_SHARD = 32


def map_shards(
    function: Callable[[Dataset, Sequence[Path]], T],
    dataset: Dataset,
    scheduler: str | None,
    files: Sequence[Path] = (),
) -> list[T]:
    """`function(shard, paths)` for each run of consecutive samples, in order.

    `paths` are `files` as the working process sees them. Workers get copies of those, of any external
    weights of an .onnx file among them, and of the samples, so they need not share this machine's disk.
    """
    return list(run_shards(function, dataset, scheduler, files, shard_size(dataset, _LEAST_SHARD)))


def shard_size(dataset: Dataset, least: int) -> int:
    """At least `least` samples, and a whole number of batches where their size is fixed."""
    step = dataset.batching.size if dataset.batching.fixed else 1
    return -(-least // step) * step


def run_shards(
    function: Callable[[Dataset, Sequence[Path]], T],
    dataset: Dataset,
    scheduler: str | None,
    files: Sequence[Path],
    size: int,
) -> Iterator[T]:
    """`map_shards` for results that are too large to hold all at once."""
    positions = range(len(dataset))
    shards = (dataset.take(positions[start : start + size]) for start in positions[::size])
    paths = [Path(file) for file in files]
    if scheduler is None:
        return (function(shard, paths) for shard in shards)
    from calib.cluster import run_on_cluster

    return run_on_cluster(function, shards, scheduler, paths)
