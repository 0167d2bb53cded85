"""Class labels: from a table, an array, or the folders that the samples lie in."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from calib.errors import DataError, blaming
from calib.inputs import to_array
from calib.sources.tensor_files import map_npy
from calib.tables import HEADER_ROWS, Row, read_table

_HEADERS = ("label", "labels", "label_id", "class_id", "class_index", "class", "target", "category", "y")
# As spreadsheets write them: 7, 7.0, 7,00 or 7.0E+00. "1,000" is ambiguous, and is left out.
_NUMBER = re.compile(r"\+?\d{1,9}([.,]0{1,2}|([.,]\d+)?[eE]\+?0?\d)?")


def read_labels(given: Any, count: int, files: Sequence[Path] | None, partial: bool) -> list[np.ndarray]:
    """Labels [rows] for each of `count` samples. With `partial`, those are only the first of more."""
    origin = given if isinstance(given, str | Path) else "labels"
    if isinstance(given, str | Path):
        path = Path(given).expanduser()
        if not path.is_file():
            raise DataError(f"{given}: no such labels file")
        given = np.array(map_npy(path)) if path.suffix.lower() == ".npy" else _from_table(path, count, files)
    with blaming(origin, "are not a list of classes"):
        classes = np.atleast_1d(to_array(given))
    return checked(classes[:count] if partial else classes, count, origin)


def checked(classes: Any, count: int, origin: object) -> list[np.ndarray]:
    if len(classes) != count:
        raise DataError(f"{origin}: has {len(classes):,} labels for {count:,} samples")
    labels = [np.ravel(label) for label in classes]
    values = np.concatenate(labels)
    if values.dtype.kind in "US":
        return list(_numbered(values.astype(str).tolist()).reshape(count, -1))
    if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values == np.round(values))).all():
        raise DataError(f"{origin}: labels must be whole class numbers")
    one_hot = count > 2 and all(len(label) > 1 and label.sum() == 1 and label.min() == 0 for label in labels)
    return [np.array([label.argmax()]) if one_hot else label.astype(np.int64) for label in labels]


def from_folders(root: Path, files: Sequence[Path]) -> list[np.ndarray] | None:
    """Labels if every sample lies directly in one of two or more subfolders."""
    folders = [file.parent.name for file in files]
    if len(set(folders)) < 2 or any(len(file.relative_to(root).parts) != 2 for file in files):
        return None
    return list(_numbered(folders)[:, None])


def _numbered(names: Sequence[str]) -> np.ndarray:
    """Class numbers as they are written, or else each name's place in sorted order."""
    numbers = [_whole_number(name) for name in names]
    if None not in numbers:
        return np.array(numbers, np.int64)
    composed = [unicodedata.normalize("NFC", name) for name in names]
    return np.unique(composed, return_inverse=True)[1].astype(np.int64)


def _whole_number(text: str) -> int | None:
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return int(number) if number is not None and number.is_integer() else None


def _from_table(path: Path, count: int, files: Sequence[Path] | None) -> np.ndarray:
    rows = read_table(path, _HEADERS)
    if not rows:
        raise DataError(f"{path}: holds no labels")
    finder = _Finder(files or ())
    column, start = _header(rows, finder)
    file_column = finder.column(rows[start:], column)
    if file_column is None:
        if files and len(rows) > start and sum(map(bool, rows[-1][1])) > 1:
            raise DataError(f"{path}: names none of the samples, such as {files[0].name}")
        if column is None and len(rows[-1][1]) > 1:
            raise DataError(f"{path}: cannot tell which column holds the class; head it 'label'")
        rows = rows[start:]
        if column is None and len(rows) == count + 1:  # a header of some other name
            rows = rows[1:]
        return _classes(rows, column or 0, path)

    first = next(at for at in range(start, len(rows)) if finder.names(_cell(rows[at][1], file_column)))
    if column is None:
        others = [at for at, cell in enumerate(rows[first][1]) if cell and at != file_column]
        if len(others) != 1:
            raise DataError(
                f"{path}, line {rows[first][0]}: cannot tell which column holds the class; head it 'label'"
            )
        column = others[0]
    # Rows for files that are not here still count when classes are numbered by name.
    suffix = bool(PurePosixPath(rows[first][1][file_column]).suffix)
    rows = [
        row
        for at, row in enumerate(rows[start:], start)
        if finder.names(name := _cell(row[1], file_column))
        or (name and _cell(row[1], column) and (bool(PurePosixPath(name).suffix) if suffix else at > first))
    ]
    return finder.match(rows, file_column, _classes(rows, column, path), path)


def _header(rows: Sequence[Row], finder: "_Finder") -> tuple[int | None, int]:
    """The class column and the first row under the header.

    A title may say "labels" too, but is narrower. A class may be called "target", but recurs or has a file.
    """
    found = [
        (sum(map(bool, cells)), at, -_HEADERS.index(name), column)
        for at, (_, cells) in enumerate(rows[:HEADER_ROWS])
        for column, cell in enumerate(cells)
        if (name := re.sub("[ -]", "_", cell.casefold())) in _HEADERS
        and sum(_cell(others, column) == cell for _, others in rows) == 1
        and not any("." in other and finder.names(other) for other in cells)
    ]
    if not found or max(found)[0] < min(2, sum(map(bool, rows[len(rows) // 2][1]))):
        return None, 0
    _, at, _, column = max(found)
    return column, at + 1


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _classes(rows: Sequence[Row], column: int, path: Path) -> np.ndarray:
    names = [_cell(cells, column) for _, cells in rows]
    numeric = 2 * sum(bool(re.fullmatch(r"[-+0-9.,eE% ]*[0-9]%?", name)) for name in names) >= len(names)
    spellings: dict[str, str] = {}
    for (line, _), name in zip(rows, names, strict=True):
        if not name or (numeric and _whole_number(name) is None):
            raise DataError(f"{path}, line {line}: {name!r} is not a class; write a whole number from 0 up")
        # A second spelling would become a class of its own and renumber those after it.
        name = unicodedata.normalize("NFC", name)
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and len(name) > 1 and not numeric:
            raise DataError(f"{path}, line {line}: {name!r} is spelled {other!r} above; write it one way")
    return _numbered(names)


class _Finder:
    """Matches the names in a table to files: by as much of the path as both give, in any letter case."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, file in enumerate(files):
            for parts in {_parts(str(file)), _parts(str(file.with_suffix("")))}:
                for start in range(len(parts)):
                    self.by_ending[parts[start:]].append(index)

    def names(self, cell: str) -> bool:
        return _parts(cell)[-1:] in self.by_ending

    def column(self, rows: Sequence[Row], class_column: int | None) -> int | None:
        """The column that names the files. Bare numbers could be classes, so they need a header."""
        for numbers in (False, True)[: 1 if class_column is None else 2]:
            for _, cells in rows:
                for at, cell in enumerate(cells):
                    if at != class_column and cell.isdigit() == numbers and self.names(cell):
                        return at
        return None

    def match(self, rows: Sequence[Row], column: int, classes: np.ndarray, path: Path) -> np.ndarray:
        claims: list[list[tuple[int, int, int]]] = [[] for _ in self.files]  # parts matched, class, line
        for (line, cells), label in zip(rows, classes, strict=True):
            parts = _parts(cells[column])
            ending = next((parts[at:] for at in range(len(parts)) if parts[at:] in self.by_ending), ())
            found = self.by_ending.get(ending, [])
            if len(found) > 1 and ending == parts:
                found = self._shallowest(found, cells[column], f"{path}, line {line}")
            if len(found) == 1:
                claims[found[0]].append((len(ending), int(label), line))
        for file, claim in zip(self.files, claims, strict=True):
            if not claim:
                raise DataError(f"{path}: has no label for {file}")
            best = [entry for entry in claim if entry[0] == max(claim)[0]]
            if min(best)[1] != max(best)[1]:
                raise DataError(
                    f"{path}: lines {min(best)[2]} and {max(best)[2]} give {file.name} different classes"
                )
        return np.array([max(claim)[1] for claim in claims])

    def _shallowest(self, found: list[int], name: str, where: str) -> list[int]:
        first, second, *_ = sorted(found, key=lambda index: len(self.files[index].parts))
        if len(self.files[first].parts) == len(self.files[second].parts):
            raise DataError(
                f"{where}: {name} could be {self.files[first]} or {self.files[second]}; write the path"
            )
        return [first]


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts
