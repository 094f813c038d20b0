"""Rounding a network to fp16 once, so that PyTorch and the ONNX graph hold the same weights."""

import copy

import torch
from torch import Tensor, nn

from trt_skin_training.checkpoint import Tensors


@torch.no_grad()
def round_weights(network: nn.Module, example: Tensor) -> None:
    """Move each batch norm's scale into the convolution before it, then round the filters.

    Folding the norms at export then multiplies each filter by 1, so nothing is rounded twice.
    The norms keep statistics that match their new input, so the network can still be trained.
    """
    before, original = network(example), copy.deepcopy(network.state_dict())
    for conv, norm in _conv_norm_pairs(network, example):
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        conv.weight *= scale[:, None, None, None]
        if conv.bias is not None:
            conv.bias *= scale
        norm.running_mean *= scale
        norm.running_var *= scale**2
        norm.weight.copy_((norm.running_var + norm.eps).sqrt())
    if not torch.allclose(
        network(example), before, rtol=1e-3, atol=1e-3 * before.abs().max().item()
    ):
        # Some convolution also feeds a shortcut, as in pre-activation networks.
        network.load_state_dict(original)
    for parameter in network.parameters():
        if parameter.ndim > 1:
            parameter.copy_(parameter.half())


def narrowed(tensors: Tensors) -> Tensors:
    """The tensors in fp16, where that loses nothing."""
    return {
        name: t.half() if t.is_floating_point() and torch.equal(t.half().float(), t) else t
        for name, t in tensors.items()
    }


def _conv_norm_pairs(network: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """The convolutions whose output goes straight to a batch norm, found by running `network`."""
    makers: dict[int, tuple[nn.Conv2d, Tensor]] = {}  # holding a tensor keeps its id unique
    pairs = []

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            makers[id(output)] = module, output
        elif isinstance(module, nn.BatchNorm2d) and id(inputs[0]) in makers:
            pairs.append((makers[id(inputs[0])][0], module))

    with nn.modules.module.register_module_forward_hook(note):
        network(example)
    return pairs
