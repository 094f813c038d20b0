"""A working stand-in for a GPU: host memory, work put off until a wait, ONNX Runtime as engine."""
