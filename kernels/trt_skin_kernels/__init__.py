"""The fused CUDA kernel for FARM's attention."""
