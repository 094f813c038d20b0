"""Scoring a bundle as `infer` runs it. Imports no PyTorch."""
