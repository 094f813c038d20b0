"""FARM's attention for PyTorch."""

import torch
from torch import Tensor


def farm_attention_layers(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """The attention as standard layers. Each H×H map of the [N, C, H, H] inputs is one matrix."""
    size = q.shape[-1]
    return torch.sigmoid(q @ k) @ v / size @ a / size


def farm_attention(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """The attention, by the fastest route that serves these tensors."""
    return farm_attention_layers(q, k, v, a)
