"""The PyTorch modules that the pipeline is made of."""
