"""Data sets: finding their files, holding their frames and augmenting them."""
