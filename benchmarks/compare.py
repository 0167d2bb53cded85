"""Measures the tool, its files, the simulator and the kernels beside their peers, all in one run.

    python benchmarks/compare.py FOLDER... --out RESULTS [--parts tool files ...] [--as avx2]

Each FOLDER holds `model.onnx` and `calib/*.npz`, whose keys are the model's input names. The `tool` part
writes every quantized file under RESULTS, and the `files` and `simulator` parts read them there. Ours are
made with the defaults, with --fast, and for this machine's profile. NNCF is measured if it is installed.
Run nothing else on the machine meanwhile.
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
from random_networks import deep_network

from quant.devices.host import host_profile

PARTS = ("tool", "files", "simulator", "kernels", "depth")
DEPTHS, DEEP_INPUT = (30, 300), (1, 3, 32, 32)


def commands(folder: Path, out: Path, device: str) -> dict[str, list[object]]:
    model, data = folder / "model.onnx", folder / "calib"
    ours = ["quantize", model, "--calib", data]
    chosen = {
        "ours": [*ours, "-o"],
        "ours-fast": [*ours, "--fast", "-o"],
        device: [*ours, "--device", device, "-o"],
    }
    for peer in peers.PEERS:
        if peer != "ort-dynamic" or peers.is_transformer(onnx.load(model)):
            chosen[peer] = [sys.executable, peers.__file__, peer, model, data]
    return {name: [*words, out / f"{name}.onnx"] for name, words in chosen.items()}


def time_and_memory(command: Sequence[object]) -> tuple[float, int] | None:
    """Seconds and megabytes of the whole process, if it wrote the file that the command ends with."""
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
    return (time.perf_counter() - start, megabytes) if result.exists() else None


def speed_up(folder: Path, file: Path, seconds: float) -> float:
    """A file's speed over FP32's in plain ONNX Runtime: the median ratio of runs taken in turn.

    Only these two are open. Among more sessions, a small model's time depends on its place in the turn.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [ort.InferenceSession(path, options) for path in (folder / "model.onnx", file)]
    feeds, rounds = list(islice(peers.feeds(folder / "calib"), 4)), []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 4 or time.perf_counter() < deadline:
        marks = [time.perf_counter()]
        for session in sessions:
            for feed in feeds:
                session.run(None, feed)
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    return statistics.median(before / after for before, after in rounds[1:])


def time_depths(out: Path) -> None:
    seconds = []
    for layers in DEPTHS:
        folder, random = out / f"{layers}-layers", np.random.default_rng(0)
        (folder / "calib").mkdir(parents=True, exist_ok=True)
        onnx.save(deep_network(random, layers, DEEP_INPUT), folder / "model.onnx")
        for index in range(128):
            np.savez(folder / "calib" / f"{index}.npz", x=random.random(DEEP_INPUT, np.float32))
        seconds.append(time_and_memory(commands(folder, folder, "cpu")["ours"])[0])
        print(f"{layers} layers: {seconds[-1]:.1f} s, {seconds[-1] / seconds[0]:.1f}x", flush=True)


def print_summary(speeds: Sequence[dict[str, float]]) -> None:
    """Of our files that every model has. A model that no peer quantized counts only for the lowest speed."""
    for name in [
        name for name in speeds[0] if name not in peers.PEERS and all(name in one for one in speeds)
    ]:
        fastest = [max(one.get(peer, 0) for peer in peers.PEERS) for one in speeds]
        leads = [one[name] / peer for one, peer in zip(speeds, fastest, strict=True) if peer]
        mean = f"; geometric mean {statistics.geometric_mean(leads):.2f}x the fastest peer's" if leads else ""
        print(f"{name}: at least {min(one[name] for one in speeds):.2f}x FP32's speed{mean}")


def restart_as(cpu: str, out: Path) -> None:
    """Run this command again with the newer instruction sets hidden, from ONNX Runtime and from us."""
    library, source = out.resolve() / f"{cpu}.so", Path(__file__).with_name("older_cpu.c")
    if os.environ.get("LD_PRELOAD") != str(library):
        hidden = ["-DHIDE_AVX512"] * (cpu == "avx2")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", *hidden, source, "-o", library], check=True)
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "LD_PRELOAD": str(library)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--out", required=True, type=Path, metavar="RESULTS")
    parser.add_argument("--as", dest="cpu", choices=("avx2", "avx512"), help="hide any newer instructions")
    parser.add_argument("--device", help="a profile to make files for, in place of this machine's")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--tools", nargs="+", help="only these of: ours ours-fast PROFILE " + " ".join(peers.PEERS)
    )
    parser.add_argument("--seconds", type=float, default=2, help="to time each file for")
    options, speeds = parser.parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    if options.cpu:
        restart_as(options.cpu, options.out)
    for folder in options.folders:
        out = options.out / folder.name
        out.mkdir(exist_ok=True)
        tools = commands(folder, out, options.device or host_profile())
        tools = {name: command for name, command in tools.items() if name in (options.tools or tools)}
        if "tool" in options.parts:
            costs = {name: time_and_memory(command) for name, command in tools.items()}
            cells = (
                f"{name} {one[0]:.1f} s {one[1]} MB" if one else f"{name} failed"
                for name, one in costs.items()
            )
            print(f"{folder.name} tool: {' | '.join(cells)}", flush=True)
        files = {name: path for name in tools if (path := out / f"{name}.onnx").exists()}
        if "files" in options.parts:
            speeds.append({name: speed_up(folder, path, options.seconds) for name, path in files.items()})
            cells = (f"{name} {ratio:.2f}x" for name, ratio in speeds[-1].items())
            print(f"{folder.name} speed over FP32: {' | '.join(cells)}", flush=True)
        ours = [files[name] for name in ("ours", "ours-fast") if name in files]
        if "simulator" in options.parts and ours:
            data = ["--data", folder / "calib", "--float", folder / "model.onnx"]
            simulator.main(list(map(str, [*ours, *data, "--device", f"{host_profile()},arm64,cortex-m"])))
    if speeds:
        print_summary(speeds)
    if "kernels" in options.parts:
        kernels.main([])
    if "depth" in options.parts:
        time_depths(options.out)


if __name__ == "__main__":
    main()
