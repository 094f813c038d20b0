"""Generated pictures of nothing in particular, which teach a head what is not dermoscopy."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray


def clutter(rng: Generator, size: int) -> NDArray[np.uint8]:
    """Shapes of all sizes that hide one another, as things do in a photograph, in a few colours."""
    palette = rng.uniform(0, 255, (rng.integers(2, 7), 3))
    palette += (palette.mean(1, keepdims=True) - palette) * rng.uniform(0, 0.8)
    corners = rng.choice(palette, (3, 2)).astype(np.uint8)
    image = cv2.resize(corners, (size, size), interpolation=cv2.INTER_CUBIC)
    for _ in range(int(np.exp(rng.uniform(1, 6)))):
        colour = (rng.choice(palette) * rng.uniform(0.5, 1.3)).clip(0, 255).tolist()
        centre, reach = rng.uniform(0, size, 2), size * np.exp(rng.uniform(-4.4, -1.1))
        if rng.random() < 0.5:
            axes = 2 * reach, 2 * reach * rng.uniform(0.1, 1)
            cv2.ellipse(
                image, (centre.tolist(), axes, rng.uniform(0, 180)), colour, -1, cv2.LINE_AA
            )
        else:
            points = rng.normal(centre, reach, (rng.integers(3, 6), 2))
            cv2.fillPoly(image, [points.astype(np.int32)], colour, cv2.LINE_AA)
        if rng.random() < 0.03:
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 4))
    grain = rng.normal(0, rng.uniform(0, 6), (size, size, 1))
    return (image + grain).clip(0, 255).astype(np.uint8)
