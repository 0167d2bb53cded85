"""Functions that the user names as `file.py:function`."""

import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from calib.errors import DataError, blaming


def load_function(reference: str) -> Callable[..., Any]:
    """Run the file as a module and return its function. The file may import its neighbours."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise DataError(f"{reference}: name a function as file.py:function")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise DataError(f"{file}: no such file")
    spec = importlib.util.spec_from_file_location(f"_user_{zlib.crc32(bytes(path)):08x}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with blaming(file, "failed while loading"):
        # Compiled here and not by the loader, which would leave a __pycache__ among the user's files.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    function = getattr(module, name, None)
    if not callable(function):
        raise DataError(f"{file}: defines no function named {name}")
    return function
