"""FARM's attention as a custom ONNX node, with a body for runtimes that lack our kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from trt_skin_kernels import DOMAIN, NODE_ATTRIBUTES, OP_TYPE
from trt_skin_training.networks.blocks import FARM


class _Node(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        a = inputs[-1]
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{OP_TYPE}",
            inputs,
            dict(NODE_ATTRIBUTES),
            dtype=a.dtype,
            shape=a.shape,
            version=1,
        )


@contextmanager
def as_custom_node(model: nn.Module) -> Iterator[None]:
    """Within the block, `model` exports its attention as one node, and cannot compute it."""
    originals = {farm: farm.attention for farm in model.modules() if isinstance(farm, FARM)}
    for farm in originals:
        farm.register_module("attention", _Node())
    try:
        yield
    finally:
        for farm, attention in originals.items():
            farm.attention = attention


def attach_body(model: onnx.ModelProto, size: int, opset: int) -> None:
    """Define the node for `size`×`size` maps. Call this last: optimisers inline functions."""
    body = f"""
        <domain: "{DOMAIN}", opset_import: ["": {opset}]>
        {OP_TYPE} <{", ".join(NODE_ATTRIBUTES)}> (q, k, v, a) => (out) {{
            inverse = Constant <value = float {{{1 / size!r}}}> ()
            scale = CastLike(inverse, q)
            scores = MatMul(q, k)
            weights = Sigmoid(scores)
            scaled_weights = Mul(weights, scale)
            mixed = MatMul(scaled_weights, v)
            scaled_mixed = Mul(mixed, scale)
            out = MatMul(scaled_mixed, a)
        }}"""
    model.functions.append(onnx.parser.parse_function(body))
