"""Loading, cleaning, running and saving ONNX graphs."""
