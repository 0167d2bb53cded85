"""Progress bars, drawn only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Yield `items` behind a bar that disappears when they are done."""
    return tqdm(items, desc=label, total=total, leave=False, disable=None, dynamic_ncols=True)
