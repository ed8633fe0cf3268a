"""ONNX's operators and their gradients, written once for NumPy and CuPy."""
