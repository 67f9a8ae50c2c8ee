"""Muon for the matrices and Adam for the norms. In a short run Muon gets much further."""

from collections import defaultdict
from collections.abc import Iterable

import torch

MOMENTUM = 0.95
WEIGHT_DECAY = 0.05
NORM_RATE_SHARE = 0.3
# Muon's published coefficients, which move every singular value near 1 in five iterations.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """About the nearest semi-orthogonal matrix to each of [matrices, rows, columns]."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).bfloat16()
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.mT if is_tall else x


class Optimiser:
    """Matrices of one shape are updated together, as launching kernels costs more than they do."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = list(parameters)
        by_shape = defaultdict(list)
        for parameter in self.parameters:
            by_shape[parameter.shape].append(parameter)
        self.groups = [group for shape, group in by_shape.items() if len(shape) == 2]
        self.momenta = [group[0].new_zeros(len(group), *group[0].shape) for group in self.groups]
        norms = [parameter for parameter in self.parameters if parameter.dim() == 1]
        self.adam = torch.optim.Adam(norms, betas=(0.9, 0.98), eps=1e-12, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients and drop them."""
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in group])
            momentum.lerp_(gradients, 1.0 - MOMENTUM)
            updates = orthogonalise(gradients.lerp_(momentum, MOMENTUM)).float().contiguous()
            rows, columns = group[0].shape
            torch._foreach_mul_(group, 1.0 - rate * WEIGHT_DECAY)
            torch._foreach_add_(
                group, updates.unbind(), alpha=-rate * max(rows / columns, 1) ** 0.5
            )
        self.adam.param_groups[0]["lr"] = rate * NORM_RATE_SHARE
        self.adam.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        """Forget the last backward pass."""
        for parameter in self.parameters:
            parameter.grad = None
