"""Decides which nodes compute in FP16."""

from collections.abc import Collection

from quant.options import Options
from quant.planning.plan import Plan
from quant.planning.statistics import Statistics


def place_half(
    plan: Plan, statistics: Statistics | None, excluded: Collection[str], options: Options
) -> None:
    """Set `plan.half_nodes`, and move the layers that would overflow FP16 to FP32."""
    plan.half_nodes = frozenset()
