"""Compare a quantized model with its FP32 reference, and find the layers to blame."""
