"""Rounding a network to 16 bits once, so that every back end and precision has the same weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from trt_skin_training.networks.pretrained import Normalize

INPUT_SCALE = 64.0  # a power of two, so that scaling pixels rounds nothing
LARGEST_WEIGHT = 2048.0  # with its norm's scale. The shipped networks stay in the hundreds


@torch.no_grad()
def round_weights(network: nn.Module, example: Tensor) -> None:
    """Move each scale into a convolution, then round to values that fp16 and bf16 both hold.

    Folding the batch norms at export then multiplies each filter by 1, so nothing is rounded twice.
    The norms keep statistics that match their new input, so the network can still be trained.
    """
    pairs = _fed_pairs(network, example)
    for first, second in pairs:
        if not isinstance(first, Normalize):
            _silence_starved_filters(first, second)
    before, original = network(example), copy.deepcopy(network.state_dict())
    for first, second in pairs:
        (_absorb_input_scale if isinstance(first, Normalize) else _absorb_norm)(first, second)
    if (network(example) - before).abs().max() > 1e-3 * before.abs().max():
        # Some convolution also feeds a shortcut, as in pre-activation networks.
        network.load_state_dict(original)
    for conv in network.modules():
        if isinstance(conv, nn.Conv1d | nn.Conv2d):
            for parameter in conv.parameters():
                parameter.copy_(_rounded(parameter))
    for first, second in pairs:
        if isinstance(first, Normalize):
            first.mean.round_()
        else:
            second.bias.copy_(second.running_mean + _rounded(second.bias - second.running_mean))


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().half().float()


def _absorb_input_scale(normalize: Any, conv: Any) -> None:
    conv.weight *= INPUT_SCALE / normalize.std
    normalize.std.fill_(INPUT_SCALE)


def _scale(norm: Any) -> Tensor:
    return norm.weight / (norm.running_var + norm.eps).sqrt()


def _silence_starved_filters(conv: Any, norm: Any) -> None:
    """Leave only its mean output to a filter whose input died while a bundle was fine-tuned.

    With no variance left, its norm would scale it past what fp16 holds.
    """
    starved = conv.weight.abs().amax((1, 2, 3)) * _scale(norm).abs() > LARGEST_WEIGHT
    for tensor in (*conv.parameters(), norm.running_mean, norm.running_var):
        tensor[starved] = 0


def _absorb_norm(conv: Any, norm: Any) -> None:
    scale = _scale(norm)
    conv.weight *= scale[:, None, None, None]
    if conv.bias is not None:
        conv.bias *= scale
    norm.running_mean *= scale
    norm.running_var *= scale**2
    norm.weight.copy_((norm.running_var + norm.eps).sqrt())


def _fed_pairs(network: nn.Module, example: Tensor) -> list[tuple[Any, Any]]:
    """Each convolution that feeds a batch norm, and the input scaling with its convolution."""
    makers: dict[int, tuple[nn.Module, Tensor]] = {}  # holding a tensor keeps its id unique
    pairs = []

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        maker, _ = makers.get(id(inputs[0]), (None, None))
        for wanted, kind in ((nn.Conv2d, nn.BatchNorm2d), (Normalize, nn.Conv2d)):
            if isinstance(module, kind) and isinstance(maker, wanted):
                pairs.append((maker, module))
        if isinstance(module, nn.Conv2d | Normalize):
            makers[id(output)] = module, output

    with nn.modules.module.register_module_forward_hook(note):
        network(example)
    return pairs
