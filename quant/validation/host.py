"""What plain ONNX Runtime does with a file on this machine: its speed, and the kernels it really runs."""

import json
import platform
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from quant.graph.map_types import strip_map_types
from quant.graph.sessions import CPU, DEFAULT, Style, runtime_errors
from quant.graph.values import Feed, fixed_values
from quant.graph.workspace import Workspace
from quant.ops.products import Shapes, multiplies_activations, product_work
from quant.ops.quantized import integer_form
from quant.ops.weights import find_weight

_CONVERSION = re.compile(r"uantizeLinear$|^Transpose$|^Reorder|^Cast$")
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
_SETTLED_AFTER, _SETTLED_SPREAD = 0.2, 0.1  # of the time allowed; and of the speed-up, between its quartiles

_Call = tuple[Shapes, Sequence[int]]  # the shapes of a kernel's inputs and of its first output


@dataclass(frozen=True)
class Kernel:
    """A node of the optimized graph that multiplies by weights."""

    name: str
    op_type: str
    integer: bool
    weights: int
    multiply_adds: int | None  # None if it never ran


@dataclass(frozen=True)
class Optimized:
    kernels: tuple[Kernel, ...]
    conversion_share: float | None  # of the time, spent changing type or layout
    products: tuple[tuple[bool, int], ...] = ()  # of two activations: whether integer, and the multiply-adds


@dataclass(frozen=True)
class Timing:
    reference_ms: float
    quantized_ms: float
    speedup: float


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(
        r"^model name\s*: (.+)$", cpuinfo.read_text() if cpuinfo.is_file() else "", re.MULTILINE
    )
    name = found[1] if found else platform.processor() or platform.machine()
    return " ".join(re.sub(r"\((R|TM)\)| CPU| Processor|@.*", "", name).split())


def plain_session(path: Path, workspace: Workspace, style: Style = DEFAULT) -> Any:
    """A session as a user would open it: on the CPU, whatever provider ran the float passes."""
    return replace(workspace.sessions, provider=CPU).open(path, style=style)


def read_back(path: Path, feed: Feed | None, workspace: Workspace) -> tuple[Any, Optimized]:
    """Load the file and run it on `feed`. Returns the session, and what its optimized graph holds."""
    saved = workspace.new_file(".optimized.onnx")
    traced = DEFAULT.plus(
        {"optimized_model_external_initializers_file_name": f"{saved.name}.data"},
        optimized_model_filepath=str(saved),
        enable_profiling=True,
        profile_file_prefix=str(workspace.new_file(".profile")),
    )
    session = plain_session(path, workspace, traced)
    try:
        with runtime_errors("ONNX Runtime cannot run it"):
            for _ in range(2 if feed is not None else 0):
                session.run(None, feed)
    finally:
        profile = Path(session.end_profiling())
    calls = _calls(profile)
    calls = calls[len(calls) // 2 :]  # the first run pays for warming up
    proto = onnx.load(saved, load_external_data=False)
    strip_map_types(proto)
    graph = ir.from_proto(proto).graph
    by_node = _calls_by_node(graph, calls)
    optimized = Optimized(_kernels(graph, by_node), _conversion_share(calls), _products(graph, by_node))
    for scratch in (saved, saved.with_name(f"{saved.name}.data"), profile):
        scratch.unlink(missing_ok=True)
    return session, optimized


def time_rounds(
    sessions: Sequence[Any], feeds: Sequence[Feed], seconds: float, *, may_settle: bool = True
) -> np.ndarray:
    """Seconds per feed, [rounds, sessions]. The sessions are warm, and take turns to share any noise."""
    rounds: list[list[float]] = []

    def timed(session: Any) -> float:
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        return time.perf_counter() - start

    with runtime_errors("ONNX Runtime cannot run it"):
        while len(rounds) < _LEAST_ROUNDS or (np.sum(rounds) < seconds and len(rounds) < _MOST_ROUNDS):
            rounds.append([timed(session) for session in sessions])
            if (
                may_settle
                and len(rounds) >= _LEAST_ROUNDS
                and np.sum(rounds) > _SETTLED_AFTER * seconds
                and _is_settled(rounds)
            ):
                break
    return np.array(rounds) / len(feeds)


def _is_settled(rounds: Sequence[Sequence[float]]) -> bool:
    """Whether the rounds agree on the speed-up, and on which file is the faster."""
    low, high = np.percentile([one[0] / one[-1] for one in rounds], (25, 75))
    return bool(high - low < _SETTLED_SPREAD * low and not low <= 1 <= high)


def timing(reference: np.ndarray, quantized: np.ndarray) -> Timing:
    """The second time follows from the ratio, which on a busy host two separate medians can contradict."""
    count = min(len(reference), len(quantized))
    speedup = float(np.median(reference[:count] / quantized[:count]))
    reference_ms = 1e3 * float(np.median(reference))
    return Timing(reference_ms, reference_ms / speedup, speedup)


def _calls(profile: Path) -> list[dict[str, Any]]:
    """The kernel calls in a profile, which has an event on each line and may not escape the nodes' names."""
    calls = []
    for line in profile.read_text(encoding="utf-8", errors="replace").split("\n"):
        if "_kernel_time" in line:
            with suppress(ValueError):
                calls.append(json.loads(line.rstrip(","), strict=False))
    return [call for call in calls if "op_name" in call.get("args", ())]


def _calls_by_node(graph: ir.Graph, calls: Sequence[Mapping[str, Any]]) -> dict[ir.Node, list[_Call]]:
    """A node that the optimizer left unnamed is known by its op and its place in running order."""
    names = {node.name for node in graph.all_nodes()}
    named: dict[str, list[_Call]] = defaultdict(list)
    unnamed: dict[str, list[_Call]] = defaultdict(list)
    for call in calls:
        name, details = call["name"].removesuffix("_kernel_time"), call["args"]
        inputs, outputs = (
            [s for one in details.get(f"{side}_type_shape", ()) for s in one.values()]
            for side in ("input", "output")
        )
        if outputs:
            (named[name] if name in names else unnamed[details["op_name"]]).append((inputs, outputs[0]))
    return {
        node: named[node.name]
        if node.name
        else [unnamed[node.op_type].pop(0)]
        if unnamed[node.op_type]
        else []
        for node in graph.all_nodes()
    }


def _kernels(graph: ir.Graph, calls: Mapping[ir.Node, Sequence[_Call]]) -> tuple[Kernel, ...]:
    fixed, kernels = fixed_values(graph), []
    for node, seen in calls.items():
        if (weight := find_weight(node, fixed)) and not weight.is_table:
            work = sum(weight.multiply_adds(output) for _, output in seen) if seen else None
            name = node.name or node.op_type
            kernels.append(Kernel(name, node.op_type, weight.is_integer_kernel, weight.count, work))
    return tuple(kernels)


def _products(graph: ir.Graph, calls: Mapping[ir.Node, Sequence[_Call]]) -> tuple[tuple[bool, int], ...]:
    fixed = fixed_values(graph)
    return tuple(
        (integer_form(node) is not None and not find_weight(node, fixed), product_work(node, *call))
        for node, seen in calls.items()
        if multiplies_activations(node, fixed)
        for call in seen
    )


def _conversion_share(calls: Sequence[Mapping[str, Any]]) -> float | None:
    leaves = [call for call in calls if call["args"]["op_name"] not in ("If", "Loop", "Scan")]
    total = sum(call["dur"] for call in leaves)
    converting = sum(call["dur"] for call in leaves if _CONVERSION.search(call["args"]["op_name"]))
    return converting / total if total else None
