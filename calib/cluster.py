"""Sending shards, and the files they need, to a Dask cluster.

Everything travels inside tasks, which the scheduler keeps, so it can redo the work of a worker that dies.
"""

import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from calib.dataset import Dataset
from calib.errors import DataError, blaming

T = TypeVar("T")

_PIECE_BYTES = 64 << 20
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 120


def run_on_cluster(
    function: Callable[[Dataset, Sequence[Path]], T],
    shards: Iterable[Dataset],
    address: str,
    files: Sequence[Path],
) -> Iterator[T]:
    """Results in the shards' order, with only a few shards on their way at any time."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise DataError("--scheduler needs Dask: pip install 'quantize-onnx[dask]'") from error

    with blaming(address, "cannot reach a Dask scheduler"):
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    with client:
        with blaming(address, "the cluster has no worker"):
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        tops = [f"{number}/{file.name}" for number, file in enumerate(files)]
        pieces = [(name, _submit(client, bytes, piece)) for name, piece in _pieces(files)]
        task = partial(_work, function, tops, [name for name, _ in pieces])
        running: deque[Any] = deque()
        try:
            for shard in shards:
                running.append(_submit(client, task, shard.loaded(), *(piece for _, piece in pieces)))
                while len(running) > 2 * max(sum(client.nthreads().values()), 1):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except KilledWorker as error:
            raise DataError(f"{address}: one shard killed several workers; they may lack memory") from error


def _submit(client: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(function, *arguments, pure=False)


def _pieces(files: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    """Each file's content in pieces, under the relative name that it gets on a worker."""
    for number, file in enumerate(files):
        for name in (file.name, *_external_weights(file)):
            with (file.parent / name).open("rb") as stream:
                yield f"{number}/{name}", stream.read(_PIECE_BYTES)
                while piece := stream.read(_PIECE_BYTES):
                    yield f"{number}/{name}", piece


def _external_weights(file: Path) -> list[str]:
    if file.suffix.lower() != ".onnx":
        return []
    tensors = _get_all_tensors(onnx.load(file, load_external_data=False))
    names = sorted({ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise DataError(f"{file}: its weights in {name} lie outside its folder")
    return names


def _work(
    function: Callable[[Dataset, Sequence[Path]], T],
    tops: Sequence[str],
    names: Sequence[str],
    shard: Dataset,
    *pieces: bytes,
) -> T:
    with tempfile.TemporaryDirectory(prefix="quantize-shard-", ignore_cleanup_errors=True) as folder:
        for name, piece in zip(names, pieces, strict=True):
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as stream:
                stream.write(piece)
        return function(shard, [Path(folder, top) for top in tops])
