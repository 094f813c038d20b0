"""The record of an output folder: what was read, what was answered, and which files are ours."""
