"""The error that bad data raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataError(ValueError):
    """Samples, labels or a file that describes them cannot be used. The message names it and the cause."""


@contextmanager
def blaming(subject: object, failure: str) -> Iterator[None]:
    """Report whatever a decoder or the user's own code raises as a fault of `subject`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise DataError(f"{subject}: {failure}: {' '.join(cause.split()) or type(error).__name__}") from error
