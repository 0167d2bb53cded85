"""Finding the files in a folder."""

import os
import re
from pathlib import Path

from calib.errors import DataError


def list_files(folder: Path) -> tuple[list[Path], int]:
    """The visible files at any depth, in natural order (2 before 10), and the number of hidden ones."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}")

    visible, hidden = [], 0
    seen = {*folder.resolve().parents}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        folders.sort()
        if here.resolve() in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(here.resolve())
        if any(map(_is_hidden, here.relative_to(folder).parts)):
            hidden += len(files)
        else:
            visible += [here / name for name in files if not _is_hidden(name)]
            hidden += sum(map(_is_hidden, files))
    return sorted(visible, key=_natural), hidden


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _natural(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"([0-9]+)", path.as_posix().casefold())
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], str(path)
