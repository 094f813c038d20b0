"""FARM's attention for PyTorch."""

import torch
from torch import Tensor

from trt_skin_kernels import DOMAIN
from trt_skin_kernels.geometry import C_TYPES, LEAST_CAPABILITY


def farm_attention_layers(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """The attention as standard layers. Each H×H map of the [N, C, H, H] inputs is one matrix."""
    size = q.shape[-1]
    return torch.sigmoid(q @ k) @ v / size @ a / size


def farm_attention(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """The attention: by the fused kernel where `uses_kernel` says so, else as standard layers."""
    if uses_kernel(q, k, v, a):
        return farm_attention_kernel(q, k, v, a)
    return farm_attention_layers(q, k, v, a)


def uses_kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> bool:
    """Whether this is fp16 or fp32 inference on a GPU that the kernel runs on."""
    inputs = (q, k, v, a)
    return (
        all(x.is_cuda and x.dtype == q.dtype for x in inputs)
        and _dtype_name(q) in C_TYPES
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
        and supports_kernel(q.device)
    )


def supports_kernel(device: torch.device) -> bool:
    """Whether the device is an NVIDIA GPU from Turing on. ROCm's devices are called cuda too."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= LEAST_CAPABILITY
    )


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _launch(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    from trt_skin_kernels import driver  # training on a CPU needs no cuda-bindings

    out = _output_for(q, k, v, a)
    inputs = [x.contiguous() for x in (q, k, v, a)]
    driver.launch(
        [x.data_ptr() for x in inputs],
        out.data_ptr(),
        q.shape,
        _dtype_name(q),
        q.device.index,
        torch.cuda.current_stream(q.device).cuda_stream,
    )
    return out


def _output_for(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    for name, x in (("k", k), ("v", v), ("a", a)):
        if (x.shape, x.dtype, x.device) != (q.shape, q.dtype, q.device):
            raise ValueError(
                f"FARM attention needs inputs alike, but q is {list(q.shape)} {q.dtype} on "
                f"{q.device} and {name} is {list(x.shape)} {x.dtype} on {x.device}"
            )
    return q.new_empty(q.shape)


# The fused kernel alone, with no fallback and no gradient. It runs on the current stream; call it
# once before capturing it in a CUDA graph, since the first call loads the PTX.
farm_attention_kernel = torch.library.custom_op(
    f"{DOMAIN}::farm_attention", _launch, mutates_args=(), device_types="cuda"
)
farm_attention_kernel.register_fake(_output_for)
