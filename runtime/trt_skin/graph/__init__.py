"""A bundle's graph at a precision. Needs `onnx`, and never PyTorch."""
