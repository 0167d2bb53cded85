"""Text files and tables, as editors and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from calib.errors import DataError, blaming

MAX_TEXT_BYTES = 256 << 20
HEADER_ROWS = 20  # how far down a header may be
_SEPARATORS = ",;\t|"

Row = tuple[int, list[str]]  # line number and cells


def read_text(path: Path) -> str:
    with blaming(path, "cannot be read"):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DataError(
                f"{path}: is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text; use a part of it"
            )
    with blaming(path, "cannot be read as UTF-8 text; save it as UTF-8"):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise DataError(f"{path}: is not UTF-8 text; save it as UTF-8")
    return text


def read_table(path: Path, header_names: Collection[str] = ()) -> list[Row]:
    """The rows that are not blank, with their cells stripped.

    Prose is full of commas, so a line that has one of `header_names` decides the separator if there is one.
    Otherwise the last lines do, as a title may come before the first.
    """
    text = read_text(path)
    lines = [line for line in text.split("\n") if line.strip(_SEPARATORS + ' "')]
    headers = [line for line in lines[:HEADER_ROWS] if set(_words(line)) & set(header_names)]
    sample = [max(headers, key=lambda line: len(_words(line)))] if headers else lines[len(lines) // 2 :][-20:]
    try:
        separator = csv.Sniffer().sniff("\n".join(line[:500] for line in sample), _SEPARATORS).delimiter
    except csv.Error:  # there is one column
        separator = "\0"
    # In tab-separated data sets a quote is part of the text, unless a spreadsheet wrapped the cell in a pair.
    bare = separator == "\t" or path.suffix.lower() == ".tsv"
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quotechar=None if bare else '"', skipinitialspace=True
    )
    with blaming(path, "is not a readable table"):
        rows = [
            (reader.line_num, [_unwrapped(c.strip()) if bare else c.strip() for c in cells])
            for cells in reader
        ]
    return [(line, cells) for line, cells in rows if any(cells)]


def _words(line: str) -> list[str]:
    return [cell.strip(' "').casefold() for cell in re.split(f"[{_SEPARATORS}]", line)]


def _unwrapped(cell: str) -> str:
    inner = cell[1:-1]
    wrapped = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if wrapped else cell
