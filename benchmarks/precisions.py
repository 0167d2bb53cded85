"""Compares `w4` and `w8` with ONNX Runtime's round-to-nearest 4-bit quantizer on a decoder with a cache.

    python benchmarks/precisions.py model.onnx --tokenizer tokenizer.json --text wiki.txt --folder out

The first half of the text calibrates and the second gives the perplexity. Every file runs in plain
ONNX Runtime. Files that are already in the folder are used again.
"""

import argparse
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from scipy.special import logsumexp
from tokenizers import Tokenizer

import quant
from quant.options import Precision

WINDOW = 256
GENERATED = 24
FLOAT, PEER = "FP32", "ONNX Runtime 4-bit"


class Decoder:
    """A model whose inputs are input_ids, attention_mask, perhaps position_ids, and its cache."""

    def __init__(self, path: Path, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = ort.InferenceSession(path, options)
        self._names = {spec.name for spec in self._session.get_inputs()}
        self._empty_cache = {
            spec.name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32)
            for spec in self._session.get_inputs()
            if "past" in spec.name
        }

    def perplexity(self, windows: np.ndarray) -> float:
        losses = []
        for ids in windows:
            logits = self._step(ids, 0, self._empty_cache)[0][:-1]
            losses.append(logsumexp(logits, 1) - logits[np.arange(len(logits)), ids[1:]])
        return float(np.exp(np.mean(losses)))

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Greedy decoding. After the prompt, each token is one run through the cache."""
        ids, seen, cache = list(prompt), 0, self._empty_cache
        for _ in range(GENERATED):
            logits, cache = self._step(ids, seen, cache)
            ids, seen = [int(logits[-1].argmax())], seen + len(ids)
            yield ids[0]

    def token_seconds(self, prompt: Sequence[int]) -> float:
        return float(np.median(np.diff([time.perf_counter() for _ in self.generate(prompt)])))

    def _step(
        self, ids: Sequence[int], seen: int, cache: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        feed = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, seen + len(ids)), np.int64),
            "position_ids": np.arange(seen, seen + len(ids), dtype=np.int64)[None],
        }
        logits, *present = self._session.run(
            None, {n: v for n, v in feed.items() if n in self._names} | cache
        )
        return logits[0], dict(zip(cache, present, strict=True))


def round_to_nearest(arguments: argparse.Namespace, op_types: tuple[str, ...], path: Path) -> None:
    """With the int8 kernels that our files use; the tool's default is a slower float kernel."""
    logging.disable(logging.INFO)
    model = onnx.load(arguments.model)
    if "Gather" in op_types:  # the tool then declares opset 21, but does not convert the ops
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=arguments.block_size, accuracy_level=4, op_types_to_quantize=op_types
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def ours(arguments: argparse.Namespace, text: Path | None, precision: Precision, path: Path) -> None:
    quant.quantize(
        arguments.model,
        text,
        output=path,
        tokenizer=arguments.tokenizer,
        precision=precision,
        format=arguments.format,
        block_size=arguments.block_size,
        samples=arguments.samples,
    )


def make_files(arguments: argparse.Namespace, calibration_text: str) -> dict[str, Path]:
    folder, size = arguments.folder, arguments.block_size
    folder.mkdir(parents=True, exist_ok=True)
    text = folder / "calibration.txt"
    text.write_text(calibration_text, encoding="utf-8")
    makers: dict[str, tuple[str, Callable[[Path], None]]] = {
        PEER: ("ort", partial(round_to_nearest, arguments, ("MatMul",))),
        f"{PEER}, table too": ("ort-table", partial(round_to_nearest, arguments, ("MatMul", "Gather"))),
        "w4": (f"w4-{arguments.format}", partial(ours, arguments, text, "w4")),
        "w8, no data": (f"w8-{arguments.format}", partial(ours, arguments, None, "w8")),
    }
    files = {FLOAT: arguments.model}
    for label, (stem, make) in makers.items():
        files[label] = folder / f"{stem}-{size}.onnx"
        if not files[label].exists():
            make(files[label])
    return files


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="where the quantized files go")
    parser.add_argument("--format", choices=["qdq", "qlinear"], default="qdq")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--samples", type=int, default=32, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, default=32, help="windows to measure the perplexity on")
    parser.add_argument("--rounds", type=int, default=5, help="timed generations for each file")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prompt", default="The capital of France is")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_file(str(arguments.tokenizer))
    ids = tokenizer.encode(text[len(text) // 2 :], add_special_tokens=False).ids
    windows = np.reshape(ids[: len(ids) // WINDOW * WINDOW], (-1, WINDOW))
    windows = windows[:: max(1, len(windows) // arguments.windows)][: arguments.windows]
    prompt = tokenizer.encode(arguments.prompt).ids

    files = make_files(arguments, text[: len(text) // 2])
    decoders = {label: Decoder(path, arguments.threads) for label, path in files.items()}
    perplexity = {label: decoder.perplexity(windows) for label, decoder in decoders.items()}
    # The files take turns, so that a change in the machine's load falls on all of them.
    rounds = [
        {label: one.token_seconds(prompt) for label, one in decoders.items()} for _ in range(arguments.rounds)
    ]

    print(f"ONNX Runtime {ort.__version__}, {arguments.threads} thread(s), {windows.size} tokens\n")
    print("| File | MB | Perplexity | Loss | Share of the 4-bit tool's loss | Tokens/s |")
    print("|---|---|---|---|---|---|")
    for label, path in files.items():
        loss = perplexity[label] - perplexity[FLOAT]
        print(
            f"| {label} | {path.stat().st_size / 1e6:.1f} | {perplexity[label]:.2f} "
            f"| {loss / perplexity[FLOAT]:+.2%} | {loss / (perplexity[PEER] - perplexity[FLOAT]):.2f} "
            f"| {1 / statistics.median(one[label] for one in rounds):.1f} |"
        )
    for label, decoder in decoders.items():
        print(f"\n{label}: {tokenizer.decode([*prompt, *decoder.generate(prompt)])!r}")


if __name__ == "__main__":
    main()
