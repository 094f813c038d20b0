"""The kernel extreme learning machine, solved in closed form."""

import torch
from torch import Tensor


class Kelm:
    """Weighted least squares on kernel values, for any regularisation.

    It minimises `C Σ wᵢ |kᵢ β - tᵢ|² + βᵀ Ω β`, where `kᵢ` holds sample i's kernel values against
    the landmarks and `Ω` holds theirs against each other. When every sample is a landmark, that
    is the paper's `β = (W⁻¹/C + Ω)⁻¹ T`. Fewer landmarks give the reduced KELM.
    """

    def __init__(self, kernel: Tensor, omega: Tensor, targets: Tensor, weights: Tensor) -> None:
        weighted = kernel.double().T * weights.double()
        self.gram, self.moments = weighted @ kernel.double(), weighted @ targets.double()
        # The jitter keeps near-identical landmarks from making the system singular.
        self.omega = omega.double() + 1e-4 * torch.eye(len(omega), dtype=torch.float64)

    def beta(self, c: float) -> Tensor:
        return torch.linalg.solve(self.gram + self.omega / c, self.moments).float()


def exact_beta(omega: Tensor, targets: Tensor, c: float) -> Tensor:
    """The paper's `β = (I/C + Ω)⁻¹ T`, in the memory and time that 20,000 images allow."""
    system = omega.clone()
    system.diagonal().add_(1 / c)
    return torch.cholesky_solve(targets.to(omega.dtype), torch.linalg.cholesky(system))
