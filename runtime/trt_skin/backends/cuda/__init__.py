"""Everything that touches an NVIDIA GPU. Only `presence` imports without `cuda-bindings`."""
