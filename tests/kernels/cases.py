"""Inputs for the kernel, and how far its output may be from the reference."""

import numpy as np

# Operands are rounded to fp16, whose half step is 5e-4, at either input type.
TOLERANCE = 2e-3


def reference(q, k, v, a):
    """((sigmoid(q·k) · v) / H · a) / H in float64, for each H×H map of the inputs."""
    q, k, v, a = (np.asarray(operand, dtype=np.float64) for operand in (q, k, v, a))
    weights = 0.5 + 0.5 * np.tanh(q @ k / 2)  # the sigmoid, in a form that cannot overflow
    return weights @ v @ a / q.shape[-1] ** 2


def make_inputs(shape, dtype):
    """q, k, v and a, with q·k within ±3: a saturated sigmoid would hide mistakes."""
    q, k, v, a = np.random.default_rng(shape).standard_normal((4, *shape))
    q *= 2.99 / np.abs(q @ k).max()
    return [operand.astype(dtype) for operand in (q, k, v, a)]


def relative_error(out, inputs):
    """The largest error, as a share of the largest expected value. NaN where `out` has one."""
    expected = reference(*inputs)
    assert out.shape == expected.shape
    return np.abs(out - expected).max() / np.abs(expected).max()
