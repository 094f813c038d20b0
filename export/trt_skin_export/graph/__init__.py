"""Checkpoints to ONNX. Needs PyTorch."""
