"""Muon (Jordan et al., 2024): momentum, made orthogonal. In as many steps, it trains a small model further than AdamW.

PyTorch's own always works in bfloat16, and on a CPU without those instructions takes 25 times as long as this one.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.775, 2.0315)  # applied five times, it takes each singular value near 1


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        matrices = sorted((matrix for matrix in group["params"] if matrix.grad is not None), key=Tensor.size)
        # Matrices of one shape go together, since a GPU spends its time on starting small products.
        for shape, same_shape in groupby(matrices, Tensor.size):
            weights = list(same_shape)
            gradients = [matrix.grad for matrix in weights]
            for matrix in weights:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momenta = [self.state[matrix]["momentum"] for matrix in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            directions = _orthogonalize_matrices(torch.stack(gradients).lerp(torch.stack(momenta), _MOMENTUM))
            # At this size a step is as large as AdamW's, so the two can share a learning rate.
            size = 0.2 * max(shape) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, directions.float().unbind(), alpha=group["lr"] * size)


def _orthogonalize_matrices(x: Tensor) -> Tensor:
    if x.shape[1] > x.shape[2]:
        return _orthogonalize_matrices(x.mT).mT
    x, (first, third, fifth) = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7), _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x
