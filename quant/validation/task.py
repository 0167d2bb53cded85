"""Work out what a model predicts, and so which built-in metrics mean something for it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calib import Batch, Dataset
from quant.errors import InputError
from quant.validation.goal import Goal
from quant.validation.metrics import Metric, Sample, hit_rate, users_metric
from quant.validation.slices import is_distribution

ACCURACY = "top-1 accuracy"
BUILT_IN = ("top1", "agreement", "perplexity")
_SCORE_NAME = re.compile(r"logit|prob|softmax|class", re.IGNORECASE)
_FEATURE_NAME = re.compile(r"embed|hidden|feat|pool|latent|box|present|state|regress", re.IGNORECASE)
_TOP = 5


@dataclass(frozen=True)
class Task:
    """The metrics to report. The first is the one that --max-drop bounds."""

    metrics: tuple[Metric, ...]
    guessed_output: int | None = None  # the output taken for class scores on its shape alone
    classes: int | None = None  # how many, where labels are scored
    doubts_labels: bool = False  # they are only the names of folders, which may not be the model's classes


@dataclass(frozen=True)
class _Head:
    """An output that holds a score for each class along `axis`, or, with no axis, the class itself."""

    output: int
    axis: int | None
    tokens: str | None = None  # the input of a language model

    def rows(self, outputs: Sequence[np.ndarray], sample: Sample) -> np.ndarray:
        """[predictions, classes], without the positions that an attention mask leaves out."""
        values = outputs[self.output]
        values = values[..., None] if self.axis is None else np.moveaxis(values, self.axis, -1)
        real = _real_positions(sample.feed, values.shape[:-1])
        return values.reshape(-1, values.shape[-1]) if real.all() else values[real]

    def best(self, outputs: Sequence[np.ndarray], sample: Sample) -> np.ndarray:
        rows = self.rows(outputs, sample)
        return rows[:, 0] if self.axis is None else np.where(np.isnan(rows.max(1)), -1, rows.argmax(1))

    def agrees(self, sample: Sample) -> np.ndarray:
        theirs = self.best(sample.reference, sample)
        return self.best(sample.outputs, sample) == theirs if self._comparable(sample) else theirs != theirs

    def agrees_in_top(self, sample: Sample) -> np.ndarray:
        """Whether FP32's class is among the model's five best. Ties count against it."""
        theirs = self.best(sample.reference, sample)
        if not self._comparable(sample):
            return theirs != theirs
        rows = self.rows(sample.outputs, sample)
        rivals = (rows >= rows[np.arange(len(rows)), theirs, None]).sum(1)
        return (rivals <= _TOP) & ~np.isnan(rows.max(1))

    def is_right(self, sample: Sample) -> np.ndarray:
        labels, best = (
            np.ravel(sample.label if sample.label is not None else ()),
            self.best(sample.outputs, sample),
        )
        if labels.size != best.size:
            raise InputError(f"{sample.name} has {labels.size} labels for {best.size} predictions")
        classes = math.inf if self.axis is None else sample.outputs[self.output].shape[self.axis]
        if labels.size and labels.max() >= classes:
            raise InputError(f"{sample.name} has label {labels.max()}, but the model has {classes} classes")
        return best == labels

    def surprise(self, sample: Sample) -> tuple[float, int]:
        """The summed negative log likelihood of each next token, and how many there are."""
        ids, logits = sample.feed[str(self.tokens)], sample.outputs[self.output]  # [n, t], [n, t, vocabulary]
        real = _real_positions(sample.feed, ids.shape)
        scored = np.argwhere(real[:, :-1] & real[:, 1:])
        total = 0.0
        for row, position in scored:
            shifted = logits[row, position].astype(np.float32) - logits[row, position].max()
            total += float(np.log(np.exp(shifted).sum()) - shifted[ids[row, position + 1]])
        return total, len(scored)

    def _comparable(self, sample: Sample) -> bool:
        return sample.outputs[self.output].shape == sample.reference[self.output].shape


def find_task(
    names: Sequence[str],
    outputs: Sequence[np.ndarray],
    batch: Batch,
    goal: Goal,
    dataset: Dataset,
) -> Task:
    """Judge from FP32's outputs for the first batch. Refuses a goal that no metric can measure."""
    feed, labels = batch.feed, batch.labels
    asked = goal.metric if goal.metric in BUILT_IN else None
    own = [] if goal.metric is None or asked else [users_metric(_checked(goal.metric))]
    if asked == "top1" and labels is None:
        raise InputError("--metric top1 needs labels: give --labels, or a folder for each class")
    head, certain = _find_head(names, outputs, feed, insist=bool(asked))
    if asked == "perplexity" and not (head and head.tokens):
        raise InputError(
            "--metric perplexity needs a model from token ids [batch, length] "
            "to logits [batch, length, vocabulary]"
        )
    if head is None:
        if not own and (asked or goal.max_drop is not None):
            raise InputError(
                f"no output ({', '.join(names[:4])}) holds class scores, so top-1 cannot be measured: "
                "give --metric file.py:function, or limit the error with --min-snr"
            )
        return Task(tuple(own))
    shape = outputs[head.output].shape
    classes = None if head.axis is None else shape[head.axis]
    # Folders give labels to a detector's photos too, so they count only where each has one prediction.
    fits = labels is not None and labels.size * (classes or 1) == math.prod(shape) and not head.tokens
    if fits and classes and dataset.labels_from_folders:
        fits = max(int(label.max()) for label in dataset.labels or ()) < classes
    labelled = asked == "top1" or (fits and not own)
    metrics = [hit_rate("next-token agreement" if head.tokens else "top-1 agreement", head.agrees)]
    if classes and classes > 2 * _TOP:
        metrics.append(hit_rate("top-5 agreement", head.agrees_in_top))
    if head.tokens:
        perplexity = Metric("perplexity", head.surprise, _perplexity, lower_is_better=True)
        metrics.insert(0 if asked == "perplexity" else 1, perplexity)
    elif labelled:
        metrics.insert(1 if asked == "agreement" else 0, hit_rate(ACCURACY, head.is_right))
    guessed = not (certain or asked or labelled)
    doubtful = dataset.labels_from_folders and asked != "top1"
    return Task((*own, *metrics), head.output if guessed else None, classes if labelled else None, doubtful)


def _checked(metric: object) -> str:
    if not callable(metric) and ":" not in str(metric):
        raise InputError(f"--metric {metric}: choose {', '.join(BUILT_IN)} or file.py:function")
    return metric  # type: ignore[return-value]


def _find_head(
    names: Sequence[str], outputs: Sequence[np.ndarray], feed: Mapping[str, np.ndarray], insist: bool
) -> tuple[_Head | None, bool]:
    """The output that classifies, and whether more than its shape says so."""
    guesses, fallbacks = [], []
    for index, (name, values) in enumerate(zip(names, outputs, strict=True)):
        long_axes = [axis for axis in range(values.ndim > 1, values.ndim) if values.shape[axis] > 1]
        if values.dtype.kind != "f":
            if values.size and (not long_axes or values.ndim == 1):
                fallbacks.append(_Head(index, None))
            continue
        if not long_axes or not values.size:
            continue
        # Maps [n, classes, height, width] put classes first; sequences put them last.
        axis = long_axes[0] if values.ndim > 3 else long_axes[-1]
        if _FEATURE_NAME.search(name):
            fallbacks.append(_Head(index, axis))
        elif tokens := _token_input(feed, values):
            return _Head(index, axis, tokens), True
        elif is_distribution(values):
            sums_last = np.allclose(values.sum(-1, dtype=np.float64), 1, atol=5e-3)
            return _Head(index, values.ndim - 1 if sums_last else 1), True
        elif _SCORE_NAME.search(name) and (len(long_axes) == 1 or len(outputs) == 1):
            return _Head(index, axis), True
        elif len(long_axes) == 1 and values.ndim > 1 and not _has_unit_length(values, axis):
            guesses.append(_Head(index, axis))
        else:
            fallbacks.append(_Head(index, axis))
    if len(outputs) == 1 and fallbacks and fallbacks[0].axis is None:
        return fallbacks[0], True
    candidates = guesses + fallbacks if insist else guesses if len(guesses) == 1 else []
    return (candidates[0] if candidates else None), False


def _token_input(feed: Mapping[str, np.ndarray], logits: np.ndarray) -> str | None:
    """The input of token ids, if `logits` has a score for each of them at each position."""
    fitting = [
        name
        for name, ids in feed.items()
        if logits.ndim == 3 and ids.dtype.kind in "iu" and ids.shape == logits.shape[:2]
        if not re.search("mask|position|type", name, re.IGNORECASE)
    ]
    return fitting[0] if fitting and 1 < feed[fitting[0]].max() < logits.shape[2] else None


def _has_unit_length(values: np.ndarray, axis: int) -> bool:
    return np.allclose(np.linalg.norm(values.astype(np.float64), axis=axis), 1, atol=1e-2)


def _real_positions(feed: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """[shape], False where the feed's attention mask marks padding. A mask may cover cached tokens too."""
    mask = feed.get("attention_mask")
    if mask is None or mask.ndim != 2 or len(shape) != 2 or mask[:, -shape[1] :].shape != shape:
        return np.ones(shape, bool)
    return mask[:, -shape[1] :] != 0


def _perplexity(records: Sequence[tuple[float, int]]) -> float:
    surprise, tokens = np.sum(records, 0)
    return float(np.exp(min(surprise / tokens, 700))) if tokens else math.nan
