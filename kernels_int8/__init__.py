"""Runs a quantized ONNX graph with a given device's integer arithmetic."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from kernels_int8.errors import ModelError
from kernels_int8.fusion_rules import Fusion

__all__ = ["Fusion", "ModelError"]
