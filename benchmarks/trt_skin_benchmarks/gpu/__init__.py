"""`make gpu-check`: everything that needs a GPU, from a bare checkout."""
