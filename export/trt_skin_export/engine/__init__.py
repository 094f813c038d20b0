"""ONNX to a TensorRT engine. Imports no PyTorch."""
