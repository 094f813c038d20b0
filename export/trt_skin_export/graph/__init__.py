"""Making bundles: `export` from checkpoints, and `refit`, which needs no PyTorch."""
