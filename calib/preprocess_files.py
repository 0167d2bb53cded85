"""Reading preprocessing settings: our TOML, or Hugging Face's preprocessor_config.json."""

import json
import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from PIL import Image

from calib.errors import DataError, blaming
from calib.preprocessing import MAX_SIDE, Preprocess
from calib.tables import read_text

FORMAT_VERSION = 1


def choices(presets: Path | None) -> str:
    names = sorted(path.stem for path in presets.glob("*.toml")) if presets else []
    return ", ".join([*names, "a .toml file", "a preprocessor_config.json", "or file.py:function"])


def load_preprocess(choice: str | Path, presets: Path | None) -> Preprocess:
    path = Path(choice).expanduser()
    if presets and isinstance(choice, str) and (presets / f"{choice.lower()}.toml").is_file():
        path = presets / f"{choice.lower()}.toml"
    if not path.is_file():
        raise DataError(f"--preprocess {choice}: no such preset or file; choose {choices(presets)}")
    if path.suffix.lower() == ".json":
        with blaming(path, "is not a usable preprocessor_config.json"):
            return _build(_from_hugging_face(json.loads(read_text(path)), path), path)
    with blaming(path, "is not valid TOML"):
        table = tomllib.loads(read_text(path))
    version = table.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise DataError(f"{path}: has format_version {version!r} and this release reads {FORMAT_VERSION}")
    if not table:
        raise DataError(f"{path}: holds no settings")
    return _build(table, path)


def _build(table: Mapping[str, Any], path: Path) -> Preprocess:
    hints, settings = get_type_hints(Preprocess), dict[str, Any]()
    for key, value in table.items():
        if key not in hints:
            raise DataError(f"{path}: unknown setting '{key}'; there are {', '.join(hints)}")
        if key in _NUMBERS:
            wanted, lengths, is_valid = _NUMBERS[key]
            numbers = value if isinstance(value, list) else [value]
            valid = len(numbers) in lengths and all(
                type(number) in (int, float) and math.isfinite(number) and is_valid(number)
                for number in numbers
            )
            settings[key] = tuple(numbers * 2)[:2] if key == "size" else tuple(numbers)
            if valid and lengths == (1,):
                settings[key] = numbers[0]
        else:
            wanted, settings[key] = "one of " + ", ".join(get_args(hints[key])), str(value).lower()
            valid = settings[key] in get_args(hints[key])
        if not valid:
            raise DataError(f"{path}: {key} must be {wanted}, not {value!r}")
    return Preprocess(**settings)


# For each numeric setting: what it must be, how many numbers it takes, and the test of each.
_NUMBERS: dict[str, tuple[str, tuple[int, ...], Any]] = {
    "size": (
        f"a side or [height, width], 1 to {MAX_SIDE}",
        (1, 2),
        lambda n: type(n) is int and 0 < n <= MAX_SIDE,
    ),
    "crop_fraction": ("a number from 0.1 to 1", (1,), lambda n: 0.1 <= n <= 1),
    "pad_value": ("a whole number from 0 to 255", (1,), lambda n: type(n) is int and 0 <= n <= 255),
    "scale": ("a positive number", (1,), lambda n: n > 0),
    "mean": ("one number or three", (1, 3), lambda n: True),
    "std": ("one positive number or three", (1, 3), lambda n: n > 0),
}


def _from_hugging_face(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if not {"image_mean", "do_normalize", "do_rescale", "rescale_factor"} & set(config):
        raise DataError(
            f"{path}: says nothing of image normalisation; it is not an image preprocessor_config.json"
        )
    table: dict[str, Any] = {"interpolation": Image.Resampling(config.get("resample", 2)).name}
    if config.get("do_rescale", True):
        table["scale"] = config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", "image_mean" in config):
        if not (config.get("image_mean") and config.get("image_std")):
            raise DataError(
                f"{path}: normalises but gives no image_mean and image_std; add the model's values"
            )
        table |= {"mean": config["image_mean"], "std": config["image_std"]}
    if config.get("do_flip_channel_order"):
        table["channel_order"] = "bgr"
    size = config.get("size") if config.get("do_resize", True) else None
    crop = config.get("crop_size") if config.get("do_center_crop", True) else None
    by_shortest_edge = isinstance(size, Mapping) and "shortest_edge" in size
    if size and crop:
        table["size"] = _sides(crop)
        table["crop_fraction"] = min(1, _sides(crop)[0] / _sides(size)[0])
        table["resize"] = "crop" if by_shortest_edge or isinstance(size, int) else "stretch"
    elif size and config.get("crop_pct"):
        table["size"] = _sides(size)
        if table["size"][0] < 384:  # ConvNeXt's processor, which ResNets share, only stretches from here up
            table |= {"resize": "crop", "crop_fraction": config["crop_pct"]}
    elif size or crop:
        table |= {"size": _sides(size or crop), "resize": "crop" if by_shortest_edge or crop else "stretch"}
    return table


def _sides(size: Any) -> list[Any]:
    if not isinstance(size, Mapping):
        return size if isinstance(size, list) else [size, size]
    if "height" in size:
        return [size["height"], size["width"]]
    return [size.get("shortest_edge") or size.get("longest_edge")] * 2
