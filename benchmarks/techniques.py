"""Measures what each accuracy technique adds, by switching them on one after another.

    python benchmarks/techniques.py FOLDER... [--device NAME] [--samples N]

Each FOLDER holds `model.onnx` and `calib/*.npz`. The last quarter of the samples is kept out of every
run. A figure is the signal-to-noise ratio of the first output on those, in plain ONNX Runtime.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

import numpy as np
import onnxruntime as ort
import peers

import quant

TECHNIQUES = (
    "effect_ranges",
    "equalization",
    "smoothing",
    "bias_correction",
    "error_feedback",
    "refit",
    "float_layers",
)


def first_outputs(model: Path, feeds: Sequence[dict[str, np.ndarray]]) -> np.ndarray:
    session = ort.InferenceSession(model)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds])


def figures(folder: Path, device: str, samples: int | None) -> Iterator[float]:
    feeds = list(peers.feeds(folder / "calib"))[:samples]
    calibration, held_out = feeds[: len(feeds) * 3 // 4], feeds[len(feeds) * 3 // 4 :]
    expected = first_outputs(folder / "model.onnx", held_out)
    with tempfile.TemporaryDirectory() as scratch:
        recipe, out = Path(scratch, "recipe.toml"), Path(scratch, "out.onnx")
        for count in range(len(TECHNIQUES) + 1):
            lines = (f"{name} = {str(index < count).lower()}" for index, name in enumerate(TECHNIQUES))
            recipe.write_text("\n".join(["[techniques]", *lines]))
            settings = {"device": device, "recipe": recipe, "cache": Path(scratch, "statistics")}
            quant.quantize(folder / "model.onnx", calibration, eval=held_out[:1], output=out, **settings)
            noise = np.square(first_outputs(out, held_out) - expected).sum(dtype=float)
            yield 10 * np.log10(np.square(expected).sum(dtype=float) / noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int)
    options = parser.parse_args()
    print("| dB | min-max, nearest | " + " | ".join(f"+ {name}" for name in TECHNIQUES) + " |")
    for folder in options.folders:
        cells = (f"{figure:.1f}" for figure in figures(folder, options.device, options.samples))
        print(f"| {folder.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
