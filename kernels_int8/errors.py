"""The package's error."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """A model that cannot be run, or feeds that do not suit it. The message names the cause."""


# What NumPy, the kernels and protobuf raise when tensors and attributes do not fit together.
MISFITS = (ValueError, IndexError, KeyError, TypeError, AttributeError, ZeroDivisionError, OverflowError)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns a misfit into a ModelError whose message starts with the file or node at fault."""
    try:
        yield
    except MISFITS as error:
        raise ModelError(f"{culprit}: {error}") from error
