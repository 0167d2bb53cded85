"""Turns the arguments of `quantize` into a recipe, data options and a command line."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from calib import DataOptions
from quant.options import Options
from quant.recipe import Recipe, load_recipe, recipe_path
from quant.shipped import CONFIGS
from quant.toml_files import build

_READING = ("preprocess", "tokenizer", "text_column", "max_tokens", "labels")
_SAMPLING = ("samples", "sampling", "batch_size", "seed")


def settle_recipe(arguments: Mapping[str, Any]) -> Recipe:
    """The named recipe, with the options that were given in place of its own."""
    recipe = load_recipe(recipe_path(arguments["recipe"])) if "recipe" in arguments else Recipe()
    given = {
        field.name: arguments[field.name] for field in dataclasses.fields(Options) if field.name in arguments
    }
    if isinstance(given.get("exclude"), str):
        given["exclude"] = [given["exclude"]]
    checked = build(Options, _plain(given), "arguments")
    options = dataclasses.replace(recipe.options, **{name: getattr(checked, name) for name in given})
    return dataclasses.replace(recipe, options=options)


def _plain(value: Any) -> Any:
    """As TOML would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def data_options(arguments: Mapping[str, Any], options: Options) -> DataOptions:
    return DataOptions(
        presets=CONFIGS / "preprocess",
        **{name: arguments[name] for name in _READING if name in arguments},
        **{name: getattr(options, name) for name in _SAMPLING},
    )


def paths_among(arguments: Mapping[str, Any], options: Options) -> list[Path]:
    """The files and folders that the run reads, other than the model."""
    named = [arguments.get(name) for name in ("calib", "eval", "recipe", "cache", "metric", *_READING)]
    texts = [os.fspath(value) for value in (*named, options.device) if isinstance(value, str | os.PathLike)]
    return [Path(text) for whole in texts for text in {whole, whole.rpartition(":")[0] or whole}]


def command_line(arguments: Mapping[str, Any]) -> str:
    """The command that does the same. Python objects appear as their type in angle brackets."""
    words = ["quantize"]
    for name, value in arguments.items():
        flag = [] if name == "model" else [f"--{name.replace('_', '-')}"]
        if isinstance(value, bool):
            words += flag if value else []
        elif name == "input_shape":
            words += [
                word for key, sizes in value.items() for word in (*flag, f"{key}:{'x'.join(map(str, sizes))}")
            ]
        elif name == "exclude" and not isinstance(value, str):
            words += [word for pattern in value for word in (*flag, pattern)]
        elif isinstance(value, str | os.PathLike | int | float):
            words += [*flag, str(_plain(value))]
        else:
            words += [*flag, f"<{type(value).__name__}>"]
    return shlex.join(words)
