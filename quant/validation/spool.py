"""Lists of arrays kept on disk, so that memory does not grow with the number of samples."""

import tempfile
from collections.abc import Hashable
from pathlib import Path

import numpy as np


class Spool:
    """Arrays by key, in one file of a scratch folder that its owner removes. Threads may read at once."""

    def __init__(self, folder: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".spool", delete=False) as file:
            self._path = Path(file.name)
        self._index: dict[Hashable, tuple[int, np.dtype, tuple[int, ...]]] = {}

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        with self._path.open("ab") as file:
            self._index[key] = (file.tell(), array.dtype, array.shape)
            file.write(np.ravel(array).view(np.uint8).data)

    def __getitem__(self, key: Hashable) -> np.ndarray:
        offset, dtype, shape = self._index[key]
        return np.fromfile(self._path, dtype, int(np.prod(shape)), offset=offset).reshape(shape)

    def shape(self, key: Hashable) -> tuple[int, ...]:
        return self._index[key][2]

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
