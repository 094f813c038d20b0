"""FARM's attention as one CUDA kernel, for TensorRT and PyTorch.

Importing this package loads neither of them, nor CUDA.
"""

DOMAIN = "trt_skin"
OP_TYPE = "FarmAttention"

# Without `plugin_namespace`, TensorRT's parser silently takes the node's function body.
NODE_ATTRIBUTES: dict[str, str | int] = {"plugin_namespace": DOMAIN, "aot": 1}

# The largest side of a map that the kernel serves.
MAX_SIZE = 64
