"""FARM's attention in NumPy and float64: the standard that the kernel is held to."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def farm_attention(q: ArrayLike, k: ArrayLike, v: ArrayLike, a: ArrayLike) -> NDArray[np.float64]:
    """((sigmoid(q·k) · v) / H · a) / H, for each H×H map of the inputs."""
    q, k, v, a = (np.asarray(operand, dtype=np.float64) for operand in (q, k, v, a))
    weights = 0.5 + 0.5 * np.tanh(q @ k / 2)  # the sigmoid, in a form that cannot overflow
    return weights @ v @ a / q.shape[-1] ** 2
