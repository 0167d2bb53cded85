"""Measures the tool, its files, the simulator and the kernels beside their peers, all in one run.

    python benchmarks/compare.py FOLDER... --out RESULTS [--device x86-vnni] [--parts tool files ...]

Each FOLDER holds `model.onnx` and `calib/*.npz`, whose keys are the model's input names. The `tool` part
writes every quantized file under RESULTS, and the `files` and `simulator` parts read them there. NNCF is
measured if it is installed. Run nothing else on the machine meanwhile.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import kernels
import numpy as np
import onnx
import onnxruntime as ort
import peers
import simulator

PARTS = ("tool", "files", "simulator", "kernels")


def commands(folder: Path, out: Path, device: str) -> dict[str, list[object]]:
    model, data = folder / "model.onnx", folder / "calib"
    ours = ["quantize", model, "--calib", data, "--device", device]
    chosen = {"ours": [*ours, "-o"], "ours-fast": [*ours, "--fast", "-o"]}
    for peer in peers.PEERS:
        if peer != "ort-dynamic" or peers.is_transformer(onnx.load(model)):
            chosen[peer] = [sys.executable, peers.__file__, peer, model, data]
    return {name: [*words, out / f"{name}.onnx"] for name, words in chosen.items()}


def time_and_memory(command: Sequence[object]) -> str:
    """Of the whole process, which has worked if it wrote the file that the command ends with."""
    result = Path(str(command[-1]))
    result.unlink(missing_ok=True)
    # A child's peak memory starts from its parent's, so a small process in between does the measuring.
    meter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", meter, *map(str, command)]))
    megabytes = peak >> (20 if sys.platform == "darwin" else 10)
    return f"{time.perf_counter() - start:.1f} s {megabytes} MB" if result.exists() else "failed"


def speed_ups(folder: Path, files: Sequence[Path], seconds: float) -> list[float]:
    """Each file's speed over FP32's in plain ONNX Runtime: the median ratio of runs taken in turn."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [ort.InferenceSession(path, options) for path in (folder / "model.onnx", *files)]
    feeds, rounds = list(islice(peers.feeds(folder / "calib"), 4)), []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 6 or time.perf_counter() < deadline:
        marks = [time.perf_counter()]
        for session in sessions:
            for feed in feeds:
                session.run(None, feed)
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    return [statistics.median(times[0] / times[i + 1] for times in rounds[1:]) for i in range(len(files))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--out", required=True, type=Path, metavar="RESULTS")
    parser.add_argument("--device", default="cpu", help="the profile that our files are made for")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tools", nargs="+", help="only these of: ours ours-fast " + " ".join(peers.PEERS))
    parser.add_argument("--seconds", type=float, default=10, help="to time each model's files for")
    options = parser.parse_args()
    for folder in options.folders:
        out = options.out / folder.name
        out.mkdir(parents=True, exist_ok=True)
        tools = commands(folder, out, options.device)
        tools = {name: command for name, command in tools.items() if name in (options.tools or tools)}
        if "tool" in options.parts:
            cells = (f"{name} {time_and_memory(command)}" for name, command in tools.items())
            print(f"{folder.name} tool: {' | '.join(cells)}", flush=True)
        if "files" in options.parts:
            files = [path for name in tools if (path := out / f"{name}.onnx").exists()]
            ratios = zip(files, speed_ups(folder, files, options.seconds), strict=True)
            cells = (f"{path.stem} {ratio:.2f}x" for path, ratio in ratios)
            print(f"{folder.name} speed over FP32: {' | '.join(cells)}", flush=True)
        if "simulator" in options.parts:
            simulator.main([str(out / "ours.onnx"), "--data", str(folder / "calib")])
    if "kernels" in options.parts:
        kernels.main([])


if __name__ == "__main__":
    main()
