"""PyTorch modules as ONNX, and an early trial of whether a timm network can go that way."""

import logging
import warnings
from collections.abc import Sequence
from functools import cache

import onnx
import torch
from torch import Tensor, nn

from trt_skin.backends.onnxruntime import cpu_session
from trt_skin.errors import TrtSkinError
from trt_skin_training.configs import (
    CLASSIFIER_PRESETS,
    SEGMENTER_PRESETS,
    ClassifierConfig,
    Config,
    SegmenterConfig,
)
from trt_skin_training.networks.afcf import TimmEncoder
from trt_skin_training.networks.backbone import make_backbone

OPSET = 18
IR_VERSION = 10
_PROVEN = {
    getattr(config, "backbone", None) or getattr(config, "encoder", None)
    for config in (*CLASSIFIER_PRESETS.values(), *SEGMENTER_PRESETS.values())
}


def to_onnx(
    module: nn.Module, example: Tensor, source: str, outputs: Sequence[str] | None = None
) -> onnx.ModelProto:
    """With a batch of any size. The `example` needs at least two rows."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[source],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    return model


@cache
def try_export(config: Config) -> None:
    """Refuse, before hours are spent on it, a timm network that could never be put in a bundle."""
    network: nn.Module
    if isinstance(config, ClassifierConfig) and config.backbone not in _PROVEN:
        name, size, network = config.backbone, config.crop_size, make_backbone(config)
        if not network.takes(size):
            raise TrtSkinError(
                f"{name} cannot take crops of {size}: give the --crop-size that it was made for, "
                "often 224"
            )
    elif isinstance(config, SegmenterConfig) and config.encoder and config.encoder not in _PROVEN:
        name, size, network = (
            config.encoder,
            config.size,
            TimmEncoder(config.encoder, config, False),
        )
    else:
        return
    images = torch.zeros(3, 3, size, size)
    try:
        model = to_onnx(network, images[:2], "images")
        cpu_session(model.SerializeToString(), 1).run(None, {"images": images.numpy()})
    except Exception as error:  # the exporter and ONNX Runtime raise many kinds
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TrtSkinError(
            f"{name} cannot be exported to ONNX ({cause}): choose another timm network"
        ) from error
