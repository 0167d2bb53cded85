"""From what the user names as data to a Dataset."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib import labels
from calib.batching import Batching
from calib.dataset import Dataset
from calib.errors import DataError, blaming
from calib.functions import load_function
from calib.inputs import InputSpec, expected
from calib.options import DataOptions
from calib.sampling import sampled
from calib.sources import tensor_files
from calib.sources.base import LABEL_KEYS, Files, Samples
from calib.sources.folders import list_files
from calib.sources.iterables import MAX_SAMPLES, Spool, items_of
from calib.sources.stacks import Stack, open_stack
from calib.sources.text import Encoder, Texts, Windows
from calib.sources.text_files import TABLE_SUFFIXES, read_texts

_NUMPY, _RAW, _TEXT = (".npy", ".npz"), (".bin", ".raw"), (".txt", *TABLE_SUFFIXES)
_CHECKED_AT_ONCE = 256  # arrays are quick to read, so a bad one among the first is found before any work


@dataclass(frozen=True)
class _Found:
    samples: Samples
    files: Sequence[Path] | None = None  # of each sample, where it has its own
    skipped: int = 0
    partial: bool = False  # reading stopped at the number of samples asked for


def open_dataset(source: Any, inputs: Sequence[InputSpec], options: DataOptions | None = None) -> Dataset:
    """The samples in a folder, a file, an array or an iterable, fitted to a model's `inputs`."""
    options, inputs = options or DataOptions(), tuple(inputs)
    if not inputs:
        raise DataError("the model has no inputs to feed data to")
    if options.preprocess and options.tokenizer:
        raise DataError("--preprocess is for photos and --tokenizer for text; give one of them")
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    name = f"a {type(source).__name__}" if path is None else str(source)
    if path is not None and (not name or not path.exists()):
        raise DataError(f"{name}: no such file or folder")
    found = _from_python(source, name, inputs, options) if path is None else _from_path(path, inputs, options)
    samples = found.samples
    if not len(samples):
        raise DataError(f"{name}: holds no samples")

    classes = by_folder = None
    if options.labels is not None:
        classes = labels.read_labels(options.labels, len(samples), found.files, found.partial)
    elif samples.labels is not None:
        classes = labels.checked(samples.labels, len(samples), name)
    elif path is not None and path.is_dir() and found.files:
        classes = by_folder = labels.from_folders(path, found.files)
    batching = Batching.of(inputs, options.batch_size, samples.fill)
    whole = Dataset(
        name,
        samples,
        range(len(samples)),
        inputs,
        batching,
        classes,
        found.skipped,
        is_text=options.tokenizer is not None,
        labels_from_folders=by_folder is not None,
    )
    dataset = sampled(whole, options)
    for _ in itertools.islice(dataset.unbatched(), 1 if options.preprocess else _CHECKED_AT_ONCE):
        pass
    return dataset


def _from_python(source: Any, name: str, inputs: Sequence[InputSpec], options: DataOptions) -> _Found:
    if isinstance(source, Mapping | np.ndarray) or hasattr(source, "detach"):
        return _Found(_stacked(Stack(name, source, inputs, bool(options.preprocess)), inputs, options))
    items, limit = items_of(source), options.read_limit
    if options.tokenizer:
        texts = [
            (f"text {at}", text) for at, text in enumerate(itertools.islice(items, limit or MAX_SAMPLES))
        ]
        for where, text in texts:
            if not isinstance(text, str):
                raise DataError(f"{where}: is a {type(text).__name__}, and a tokenizer takes strings")
        return _Found(Texts(texts, Encoder(inputs, options)), partial=limit is not None)
    prepare = _PhotoReader(inputs, options) if options.preprocess else lambda sample, name: sample
    return _Found(Spool(items, inputs, prepare, limit), partial=limit is not None)


def _from_path(path: Path, inputs: Sequence[InputSpec], options: DataOptions) -> _Found:
    if not path.is_dir() and path.suffix.lower() in _NUMPY:
        return _Found(_stacked(open_stack(path, inputs, bool(options.preprocess)), inputs, options))
    files, hidden = list_files(path) if path.is_dir() else ([path], 0)
    if path.is_dir() and isinstance(options.labels, str | Path):
        given = Path(options.labels).expanduser()
        files = [file for file in files if file.name != given.name or file.resolve() != given.resolve()]
    total = len(files) + hidden

    def having(suffixes: Any) -> list[Path]:
        return [
            file for file in files if file.suffix.lower() in suffixes and file.stem.lower() not in LABEL_KEYS
        ]

    if options.tokenizer:
        chosen = [file for file in having(_TEXT) if file.stem.lower() not in ("readme", "license")]
        chosen = chosen if path.is_dir() else files
        return _Found(_text(path, chosen, inputs, options), skipped=total - len(chosen))
    samples: Samples
    if options.preprocess and (chosen := having(_photo_suffixes())):
        samples = Files(chosen, _PhotoReader(inputs, options))
    elif chosen := having(_NUMPY):
        samples = _numpy_files(chosen, inputs, options)
    elif tensors := [file for file in files if file.match("input_*.pb")]:
        folders = list(dict.fromkeys(file.parent for file in tensors))
        samples = Files(folders, partial(tensor_files.read_test_data, inputs=inputs))
        return _Found(samples, folders, total - len(having([".pb"])))
    elif chosen := having(_RAW):
        samples = Files(chosen, partial(tensor_files.read_raw, inputs=inputs))
    elif having(_photo_suffixes()):
        raise _needs_preprocess(f"{path}: photos", options)
    elif having(_TEXT) and all(np.dtype(spec.dtype).kind in "iu" for spec in inputs[:1]):
        raise DataError(f"{path}: text needs --tokenizer with the model's tokenizer.json")
    else:
        raise DataError(
            f"{path}: holds no samples (.npy, .npz, photos, input_*.pb, .bin or .raw); {expected(inputs)}"
        )
    return _Found(samples, chosen, total - len(chosen))


def _numpy_files(files: Sequence[Path], inputs: Sequence[InputSpec], options: DataOptions) -> Samples:
    samples = Files(files, tensor_files.read_numpy)
    if tensor_files.read_stored_label(files[0], inputs) is not None:
        stored = [tensor_files.read_stored_label(file, inputs) for file in files]
        if all(label is not None and label.ndim < 2 and label.dtype.kind in "iu" for label in stored):
            samples.labels = [label for label in stored if label is not None]
    return _stacked(samples, inputs, options)


def _stacked(samples: Samples, inputs: Sequence[InputSpec], options: DataOptions) -> Samples:
    """Arrays as they are, or as the pixels of photos if there is preprocessing to do."""
    if options.preprocess:
        return _Pixels(samples, _PhotoReader(inputs, options))
    if len(samples) and len(inputs) == 1 and np.dtype(inputs[0].dtype).kind == "f":
        first = samples.read(0)
        first = first.get(inputs[0].name) if isinstance(first, Mapping) else first
        if isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim > 1 and first.max() > 1:
            raise _needs_preprocess(f"{samples.name(0)}: uint8 pixels for a float input", options)
    return samples


def _text(path: Path, files: Sequence[Path], inputs: Sequence[InputSpec], options: DataOptions) -> Samples:
    encoder = Encoder(inputs, options)
    texts = [text for file in files for text in read_texts(file, options.text_column)]
    if encoder.is_decoder and options.labels is None:
        return Windows(str(path), texts, encoder, options.read_limit)
    return Texts(texts, encoder)


def _photo_suffixes() -> set[str]:
    from calib.sources.photos import photo_suffixes

    return photo_suffixes()


def _needs_preprocess(subject: str, options: DataOptions) -> DataError:
    from calib.preprocess_files import choices

    return DataError(f"{subject} need --preprocess, as the model was trained: {choices(options.presets)}")


class _PhotoReader:
    """Decodes a photo and applies the user's preprocessing."""

    def __init__(self, inputs: Sequence[InputSpec], options: DataOptions) -> None:
        from calib.preprocess_files import load_preprocess

        self.inputs, self.options = inputs, options
        choice = options.preprocess or ""
        self.function: Callable[..., Any]
        if callable(choice):
            self.function = choice
        elif ".py:" in str(choice) or str(choice).endswith(".py"):
            self.function = load_function(str(choice))
        elif len(inputs) > 1 or (inputs[0].shape is not None and len(inputs[0].shape) not in (2, 3, 4)):
            raise DataError(
                f"--preprocess {choice} makes one image tensor, but {expected(inputs)}; use file.py:function"
            )
        else:
            self.function = partial(load_preprocess(choice, options.presets).apply, spec=inputs[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.inputs, self.options)  # a user's file is loaded again, not pickled

    def __call__(self, sample: Any, name: str | None = None) -> Any:
        from calib.sources.photos import to_photo

        photo = to_photo(sample, name or str(sample))
        with blaming(name or sample, "preprocessing failed"):
            return self.function(photo)


class _Pixels(Samples):
    """Stored uint8 arrays, read as photos."""

    def __init__(self, arrays: Samples, reader: _PhotoReader) -> None:
        self.arrays, self.reader, self.labels = arrays, reader, arrays.labels

    def __len__(self) -> int:
        return len(self.arrays)

    def name(self, index: int) -> str:
        return self.arrays.name(index)

    def read(self, index: int) -> Any:
        return self.reader(self.arrays.read(index), self.name(index))
