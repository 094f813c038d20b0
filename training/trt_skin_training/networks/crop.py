"""From mask logits to the classifier's crop, with no step that jumps when a logit moves."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SPREADS = 2.8  # half the box's side, in standard deviations; a disc's radius is 2
LEAST_HALF_SIDE = 0.3  # of the frame, so that small lesions are not blown up
LEAST_CONTRAST = 3.0  # of 255, between patches; the guard fades out at twice this
LEAST_MASS = 0.002  # of the frame; below twice this, the box grows to the whole frame


def centres(count: int, like: Tensor) -> Tensor:
    """The pixel centres of a line of `count` pixels, in 0 to 1."""
    return (torch.arange(count, dtype=torch.float32, device=like.device) + 0.5) / count


class BlankGuard(nn.Module):
    """Empties the mask of a frame with no contrast. To the segmenter, black is all lesion."""

    def forward(self, logits: Tensor, images: Tensor) -> Tensor:
        # Noise averages out over 8×8 patches. Pooling would cost a CPU a change of layout.
        side = images.shape[2] // 8
        strips = images[:, :, : 8 * side, : 8 * side].unflatten(2, (8, side)).mean(3)
        patches = strips.unflatten(3, (8, side)).mean(4).float()
        contrast = (patches.amax((2, 3)) - patches.amin((2, 3))).amax(1)
        return logits - 100 * (2 - contrast / LEAST_CONTRAST).clamp(0.0, 1.0)[:, None, None]


class Box(nn.Module):
    """Logits, [B, M, M] → x0, y0, x1, y1 in 0 to 1, from the moments of the confident pixels."""

    def forward(self, logits: Tensor) -> Tensor:
        weights = torch.relu(2 * torch.sigmoid(logits) - 1)
        profiles = torch.stack([weights.mean(1), weights.mean(2)], dim=1)  # [B, xy, M]
        mass = profiles.mean(2).clamp_min(1e-6)
        position = centres(logits.shape[1], logits)
        centre = (profiles * position).mean(2) / mass
        variance = (profiles * (position - centre[..., None]) ** 2).mean(2) / mass
        half = (SPREADS * variance.sqrt()).clamp(LEAST_HALF_SIDE, 0.5)
        found = (mass / LEAST_MASS - 1).clamp(0.0, 1.0)
        half = 0.5 + found * (half - 0.5)
        centre = torch.minimum(torch.maximum(centre, half), 1 - half)
        return torch.cat([centre - half, centre + half], dim=1)


class BlackOut(nn.Module):
    """Fades images, [B, 3, frame, frame], to black outside their masks."""

    def forward(self, images: Tensor, logits: Tensor) -> Tensor:
        logits = F.interpolate(logits[:, None], images.shape[2:], mode="bilinear")
        return images * torch.sigmoid(logits).to(images.dtype)


class Sampling(nn.Module):
    """Boxes → the bilinear weights that resample each axis, [B, xy, crop, frame]."""

    def __init__(self, frame_size: int, crop_size: int) -> None:
        super().__init__()
        self.frame_size, self.crop_size = frame_size, crop_size

    def forward(self, box: Tensor) -> Tensor:
        low, high = box[:, :2, None], box[:, 2:, None]
        points = (low + (high - low) * centres(self.crop_size, box)) * self.frame_size - 0.5
        points = points.clamp(0.0, self.frame_size - 1.0)
        pixels = torch.arange(self.frame_size, dtype=torch.float32, device=box.device)
        return torch.relu(1 - (points[..., None] - pixels).abs())


class Crop(nn.Module):
    """Images, [B, 3, frame, frame], resampled by two matrix products."""

    def forward(self, images: Tensor, weights: Tensor) -> Tensor:
        across, down = weights.to(images.dtype).split(1, dim=1)
        return down @ images @ across.transpose(2, 3)
