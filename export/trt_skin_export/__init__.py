"""From checkpoints to a bundle (`graph`), and from a bundle to an engine (`engine`)."""
