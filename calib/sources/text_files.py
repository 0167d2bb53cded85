"""The texts in a file: its lines, or one column of a CSV, TSV or JSON Lines table."""

import json
from collections.abc import Sequence
from pathlib import Path

from calib.errors import DataError, blaming
from calib.tables import HEADER_ROWS, read_table, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_USUAL_COLUMNS = ("text", "sentence", "content", "prompt")


def read_texts(path: Path, column: str | None) -> list[tuple[str, str]]:
    """The name and the content of each text that is not blank."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        texts = _from_table(path, column)
    else:
        texts = [(line, text) for line, text in enumerate(read_text(path).split("\n"), 1) if text.strip()]
        if suffix in TABLE_SUFFIXES:
            texts = [(line, _from_record(text, column, f"{path}, line {line}")) for line, text in texts]
        elif column:
            raise DataError(f"{path}: --text-column is for {', '.join(TABLE_SUFFIXES)} files")
    return [(f"{path}, line {line}", text) for line, text in texts if text.strip()]


def _wanted(column: str | None) -> Sequence[str]:
    return [column.strip().casefold()] if column else _USUAL_COLUMNS


def _find(names: Sequence[str], column: str | None) -> int | None:
    folded = [name.casefold() for name in names]
    return next((folded.index(name) for name in _wanted(column) if name in folded), None)


def _no_column(where: object, names: Sequence[str], column: str | None) -> DataError:
    wanted = f"no column '{column}'" if column else "no 'text' column"
    held = ", ".join(repr(name[:40]) for name in names[:12])
    return DataError(f"{where}: has {wanted}; choose one of {held} with --text-column")


def _from_table(path: Path, column: str | None) -> list[tuple[int, str]]:
    rows = read_table(path, _wanted(column))
    if not rows:
        return []
    top = [cells for _, cells in rows[:HEADER_ROWS]]
    headers = [(at, found) for at, cells in enumerate(top) if (found := _find(cells, column)) is not None]
    if not headers:
        raise _no_column(path, max(top, key=lambda cells: sum(map(bool, cells))), column)
    start, position = max(headers, key=lambda header: sum(map(bool, top[header[0]])))
    for line, cells in rows[start + 1 :]:
        if any(cells[len(top[start]) :]):
            raise DataError(
                f"{path}, line {line}: has more cells than the header; put the text in double quotes"
            )
    return [(line, cells[position]) for line, cells in rows[start + 1 :] if position < len(cells)]


def _from_record(line: str, column: str | None, where: str) -> str:
    with blaming(where, "is not valid JSON"):
        record = json.loads(line)
    if isinstance(record, dict):
        position = _find(list(record), column)
        if position is None:
            raise _no_column(where, list(record), column)
        record = list(record.values())[position]
    if not isinstance(record, str | None):
        raise DataError(f"{where}: holds {json.dumps(record)[:40]} where text is expected")
    return record or ""
