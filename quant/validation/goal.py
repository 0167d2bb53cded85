"""The accuracy that a quantized model has to reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quant.errors import InputError

COLLAPSE_DB = 10.0


@dataclass(frozen=True)
class Goal:
    """Limits on the loss against FP32. No output or slice may fall under 10 dB, whatever they say."""

    max_drop: float | None = None  # in points of the metric
    min_snr: float | None = None  # in dB, for the worst output or slice
    metric: str | Callable[..., Any] | None = None  # a built-in's name, file.py:function, or the function

    def __post_init__(self) -> None:
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"--max-drop must be zero or more points, not {self.max_drop}")
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise InputError(f"--min-snr must be a number of dB, not {self.min_snr}")

    @property
    def snr_limit(self) -> float:
        return COLLAPSE_DB if self.min_snr is None else max(self.min_snr, COLLAPSE_DB)
