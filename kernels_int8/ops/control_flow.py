"""If, Loop and Scan, whose bodies run in the simulator like any other graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernels_int8.lowering.graph import Graph, Node

# (a body's attribute name, its inputs) -> its outputs
RunBody = Callable[[str, Sequence[Any]], list[Any]]


def run_control_flow(node: Node, inputs: list[Any], run_body: RunBody) -> list[Any]:
    if node.op_type == "If":
        return run_body("then_branch" if inputs[0].item() else "else_branch", [])
    return (_loop if node.op_type == "Loop" else _scan)(node, inputs, run_body)


def _loop(node: Node, inputs: list[Any], run_body: RunBody) -> list[Any]:
    limit, condition, *carried = inputs
    body = node.bodies["body"]
    going = np.array(True) if condition is None else condition
    collected: list[list[Any]] = []  # [iteration][scan output]
    while going.item() and (limit is None or len(collected) < limit.item()):
        counter = np.full(body.static_shape(body.inputs[0]) or (), len(collected), np.int64)
        going, *outputs = run_body("body", [counter, going, *carried])
        carried, scanned = outputs[: len(carried)], outputs[len(carried) :]
        collected.append(scanned)
    return [*carried, *_stacked(body, body.outputs[1 + len(carried) :], collected)]


def _scan(node: Node, inputs: list[Any], run_body: RunBody) -> list[Any]:
    body, states = node.bodies["body"], len(inputs) - node.attribute("num_scan_inputs", 1)
    carried, collected = inputs[:states], []
    axes, directions = _per_tensor(node, "scan_input", len(inputs) - states)
    sequences = [
        np.moveaxis(x, axis, 0)[:: -1 if is_backward else 1]
        for x, axis, is_backward in zip(inputs[states:], axes, directions, strict=True)
    ]
    for slices in zip(*sequences, strict=True):
        outputs = run_body("body", [*carried, *map(np.asarray, slices)])
        carried = outputs[:states]
        collected.append(outputs[states:])
    stacks = _stacked(body, body.outputs[states:], collected)
    axes, directions = _per_tensor(node, "scan_output", len(stacks))
    return carried + [
        np.moveaxis(stack[:: -1 if is_backward else 1], 0, axis)
        for stack, axis, is_backward in zip(stacks, axes, directions, strict=True)
    ]


def _per_tensor(node: Node, prefix: str, count: int) -> list[list[int]]:
    return [node.attribute(f"{prefix}_{name}") or [0] * count for name in ("axes", "directions")]


def _stacked(body: Graph, names: Sequence[str], collected: list[list[Any]]) -> list[np.ndarray]:
    if collected:
        return [np.stack(column) for column in zip(*collected, strict=True)]
    shapes = [[size if isinstance(size, int) else 0 for size in body.shape(name) or ()] for name in names]
    return [
        np.empty((0, *shape), body.dtype(name) or "float32")
        for name, shape in zip(names, shapes, strict=True)
    ]
