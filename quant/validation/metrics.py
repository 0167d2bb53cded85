"""Task metrics. Each turns a sample into a small record, and a list of records into one figure."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from calib import DataError, load_function
from quant.errors import InputError
from quant.validation.intervals import Interval, jackknife, paired_proportions, wilson


@dataclass(frozen=True)
class Sample:
    """What a metric sees. Arrays keep their batch axis."""

    name: str
    feed: Mapping[str, np.ndarray]
    outputs: Sequence[np.ndarray]  # of the model being scored, in the model's order
    reference: Sequence[np.ndarray]  # of the FP32 model
    label: np.ndarray | None


@dataclass(frozen=True)
class Metric:
    name: str
    record: Callable[[Sample], Any]
    combine: Callable[[Sequence[Any]], float]
    lower_is_better: bool = False
    counts_hits: bool = False  # records are (hits, tries)

    def loss(self, reference: float, quantized: float) -> float:
        return quantized - reference if self.lower_is_better else reference - quantized


@dataclass(frozen=True)
class Score:
    """One metric under both models. `drop` is positive where the quantized model is worse."""

    metric: Metric
    reference_records: Sequence[Any]
    records: Sequence[Any]
    reference: float
    quantized: float

    @property
    def drop(self) -> float:
        drop = self.metric.loss(self.reference, self.quantized)
        return drop if math.isfinite(drop) else math.inf

    @property
    def tries(self) -> int:
        """How many predictions were scored."""
        return sum(tries for _, tries in self.records) if self.metric.counts_hits else len(self.records)

    def interval(self) -> Interval | None:
        """The paired 95% interval of `drop`."""
        if not math.isfinite(self.drop) or not self.tries:
            return None
        if not self.metric.counts_hits:
            return jackknife(self._drop_on, self.drop, len(self.records))
        (before, tries), (after, _) = np.array(self.reference_records).T, np.array(self.records).T
        lost, gained = (int(np.maximum(change, 0).sum()) for change in (before - after, after - before))
        is_agreement = (before == tries).all()
        low, high = wilson(lost, self.tries) if is_agreement else paired_proportions(lost, gained, self.tries)
        # The predictions of one sample, such as its tokens, may go wrong together.
        if tries.max() > 1 and (grouped := jackknife(self._drop_on, self.drop, len(self.records))):
            return max(min(low, grouped[0]), 0 if is_agreement else -100), min(max(high, grouped[1]), 100)
        return low, high

    def _drop_on(self, chosen: Sequence[int]) -> float:
        sides = (self.reference_records, self.records)
        try:
            return self.metric.loss(*(self.metric.combine([side[i] for i in chosen]) for side in sides))
        except InputError:  # a user's metric may be undefined on part of the samples
            return math.nan


def score(metric: Metric, reference_records: Sequence[Any], records: Sequence[Any]) -> Score:
    reference = metric.combine(reference_records)
    if not math.isfinite(reference):
        raise InputError(f"the metric {metric.name} is {reference} for the FP32 model on these samples")
    return Score(metric, reference_records, records, reference, metric.combine(records))


def hit_rate(name: str, hits: Callable[[Sample], np.ndarray]) -> Metric:
    """The percentage of true values in what `hits` returns."""
    return Metric(name, partial(_count, hits), _percentage, counts_hits=True)


def _count(hits: Callable[[Sample], np.ndarray], sample: Sample) -> tuple[int, int]:
    found = hits(sample)
    return int(found.sum()), found.size


def _percentage(records: Sequence[tuple[int, int]]) -> float:
    hits, tries = np.sum(records, 0)
    return float(100 * hits / tries) if tries else 100.0


def users_metric(source: str | Callable[..., Any]) -> Metric:
    """The metric in `file.py:function`, or in a function. Its mistakes become one clear message."""
    function = _function(source)
    name = str(getattr(function, "__name__", "metric"))
    lower = bool(getattr(function, "lower_is_better", False))
    # Holding the source, not the function, lets a worker on another machine load the file for itself.
    return Metric(name, partial(_users_record, source, name), partial(_users_figure, source, name), lower)


def _function(source: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(source):
        return source
    file = Path(source.rpartition(":")[0]).expanduser()
    return _loaded(source, file.read_bytes() if file.is_file() else None)


@lru_cache(maxsize=4)
def _loaded(source: str, _content: bytes | None) -> Callable[..., Any]:
    try:
        return load_function(source)
    except DataError as error:
        raise InputError(f"--metric {error}") from error


def _users_record(source: str | Callable[..., Any], name: str, sample: Sample) -> Any:
    function = _function(source)
    try:
        record = function(sample)
    except Exception as error:
        raise InputError(
            f"the metric {name} raised {type(error).__name__} on {sample.name}: {error}"
        ) from error
    if not hasattr(function, "combine") and not isinstance(record, numbers.Real | np.bool_):
        raise InputError(
            f"the metric {name} returned {type(record).__name__} for {sample.name}: "
            f"return a number to be averaged, or set {name}.combine to a function of all the records"
        )
    return record


def _users_figure(source: str | Callable[..., Any], name: str, records: Sequence[Any]) -> float:
    combine = getattr(_function(source), "combine", np.mean)
    try:
        return float(combine(list(records)))
    except Exception as error:
        raise InputError(f"{name}.combine raised {type(error).__name__}: {error}") from error
