"""Networks from timm, and the input scaling that their weights expect."""

import logging
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from trt_skin.errors import TrtSkinError

_SLIDING = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


class Normalize(nn.Module):
    """RGB in 0 to 255 → zero mean and unit spread."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: tuple[float, ...] = (0.5, 0.5, 0.5), std: tuple[float, ...] = (0.25, 0.25, 0.25)
    ) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.mean.dtype) - self.mean) / self.std


def create(name: str, pretrained: bool, size: int, **options: Any) -> tuple[Normalize, Any]:
    """A timm network for inputs whose side is `size`, and its input scaling."""
    if not timm.is_model(name):
        raise TrtSkinError(f"timm has no network '{name}': see timm.list_models(pretrained=True)")
    # timm warns of the classifier's weights, which are left out on purpose.
    logging.getLogger("timm.models").setLevel(logging.ERROR)
    try:
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = size
            if name.startswith("vit_"):  # so that early epochs can show it smaller crops
                options["dynamic_img_size"] = True
        network: Any = timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise TrtSkinError(
            f"cannot load {name} ({cause}): check the name and the "
            "connection to huggingface.co, or pass --no-pretrained"
        ) from error
    return Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network


class Fp32Conv(nn.Conv2d):
    """Opts out of mixed precision on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


def _timm_networks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "pretrained_cfg")]


def freeze_start(model: nn.Module, share: float) -> None:
    """Keep that share of the tensors of each timm network in `model`, from its input on."""
    for network in _timm_networks(model):
        tensors = list(network.parameters())
        for parameter in tensors[: round(share * len(tensors))]:
            parameter.requires_grad_(False)


def lighten_fine_tuning(model: nn.Module) -> None:
    """Spare the timm networks in `model` the gradients that cost a CPU most and teach the least.

    The layers above a quarter of the input's resolution keep their weights. So do the depthwise
    filters that are strided or wider than 3, for which oneDNN has no fast weight gradient; the
    strided ones lack a fast input gradient in bf16 too.
    """
    for network in _timm_networks(model):
        reduction = 1
        for layer in network.modules():
            stride = int(np.max(layer.stride)) if isinstance(layer, _SLIDING) else 1
            strided, reduction = stride > 1, reduction * stride
            depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
            if reduction < 4 or (depthwise and (strided or layer.weight.shape[-1] > 3)):  # type: ignore[index]
                for parameter in layer.parameters(recurse=False):
                    parameter.requires_grad_(False)
            if depthwise and strided and type(layer) is nn.Conv2d:
                layer.__class__ = Fp32Conv
