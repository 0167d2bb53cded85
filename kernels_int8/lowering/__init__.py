"""From an ONNX file to a graph of integer kernels and float ops, as a given runtime would fuse it."""
