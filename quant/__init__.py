"""Quantize ONNX models, and judge them with a device's own arithmetic."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
