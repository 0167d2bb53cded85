"""What the quantizer knows about each ONNX op."""
