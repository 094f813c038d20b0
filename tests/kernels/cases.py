"""Inputs for the kernel, and how far its output may be from the reference."""

import numpy as np

from trt_skin_kernels import reference

# Operands are rounded to fp16, whose half step is 5e-4, at either input type.
TOLERANCE = 2e-3


def make_inputs(shape, dtype):
    """q, k, v and a, with q·k within ±3: a saturated sigmoid would hide mistakes."""
    q, k, v, a = np.random.default_rng(shape).standard_normal((4, *shape))
    q *= 2.99 / np.abs(q @ k).max()
    return [operand.astype(dtype) for operand in (q, k, v, a)]


def relative_error(out, inputs):
    """The largest error, as a share of the largest expected value. NaN where `out` has one."""
    expected = reference.farm_attention(*inputs)
    assert out.shape == expected.shape
    return np.abs(out - expected).max() / np.abs(expected).max()
