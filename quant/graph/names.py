"""Names that are unique across a model and all its bodies."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from quant.graph.values import tensors


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


def make_names_unique(model: ir.Model) -> None:
    """Rename the later holders of a repeated name. The top graph comes first, so it keeps its names."""
    graphs = list(model.graphs())
    nodes = [node for graph in graphs for node in graph]
    values = list(dict.fromkeys(value for graph in graphs for value in tensors(graph)))
    for group in (nodes, values):
        names, seen = Names(item.name for item in group), set()
        for item in group:
            if item.name in seen:
                item.name = names.fresh(item.name or "unnamed")
            seen.add(item.name)
