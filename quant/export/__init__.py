"""Writes a Plan as an ONNX graph. Nothing here decides a scale, a weight or a precision."""
