"""Work on a data set in shards, here or on a Dask cluster.

The shards and their order depend on the data set alone, so both places give the same results.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from calib.dataset import Dataset

T = TypeVar("T")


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
    """`function(shard, paths)` for each run of `size` consecutive samples, in order.

    `paths` are `files` as the working process sees them. Workers get copies of those, of any external
    weights of an .onnx file among them, and of the samples, so they need not share this machine's disk.
    """
    positions = range(len(dataset))
    shards = (dataset.take(positions[start : start + size]) for start in positions[::size])
    paths = [Path(file) for file in files]
    if scheduler is None:
        return (function(shard, paths) for shard in shards)
    from calib.cluster import run_on_cluster

    return run_on_cluster(function, shards, scheduler, paths)
