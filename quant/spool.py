"""Arrays kept on disk, so that memory does not grow with the number of samples."""

import tempfile
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

_HELD_BYTES = 16 << 20  # a spool stays in memory until it is this large


class Spool:
    """Values by key. Sequences and text stay in memory. Several threads may read at once."""

    def __init__(self, folder: Path, *, copies: bool = True) -> None:
        """Without `copies`, the arrays that stay in memory are the caller's own, which must not change."""
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES if copies else 1, dir=str(folder))  # noqa: SIM115
        self._items: dict[Hashable, Any] = {}
        self._end = self._held = 0
        self._room = 0 if copies else _HELD_BYTES
        self._lock = threading.Lock()
        self.discard = weakref.finalize(self, self._file.close)

    def __setitem__(self, key: Hashable, item: Any) -> None:
        self._items[key] = item
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            self._held += item.nbytes
            if self._held >= self._room:
                self._items[key] = (self._file.seek(self._end), item.shape, item.dtype)
                self._end += self._file.write(item.ravel().view(np.uint8).data)

    def __getitem__(self, key: Hashable) -> Any:
        if not isinstance(self._items[key], tuple):
            return self._items[key]
        offset, shape, dtype = self._items[key]
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def clear(self) -> None:
        """Forget the values but keep their space, which is several times quicker to fill than new space."""
        self._items, self._end, self._held = {}, 0, 0

    def shape(self, key: Hashable) -> tuple[int, ...]:
        return tuple(self._items[key][1])
