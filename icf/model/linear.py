"""Trainable linear layers. `quantization` converts them into faster forms for inference."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def create_zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """Create an output layer that initially returns zeros."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (norm.square() / x.shape[-1] + 1e-6).rsqrt()


class Projection(nn.Linear):
    """A linear map with an optional low-rank update.

    It owns an RMS norm before it and a SiLU after it, so that freezing can fuse them.
    """

    def __init__(
        self, inputs: int, outputs: int, rank: int = 0, norm: bool = False, silu: bool = False, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.rank, self.norm, self.silu = rank, norm, silu
        self.gain = nn.Parameter(torch.ones(inputs)) if norm else None
        if rank:
            self.lora_down = nn.Parameter(torch.empty(rank, inputs, device="cpu"))
            self.lora_up = nn.Parameter(torch.zeros(outputs, rank, device="cpu"))
            nn.init.normal_(self.lora_down, std=inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * inverse_rms(x) * self.gain
        y = F.linear(x, self.weight, self.bias)
        if self.rank:
            y = y + F.linear(F.linear(x, self.lora_down), self.lora_up)
        return F.silu(y) if self.silu else y

    def merge_weights(self) -> Tensor:
        """Return a copy of the weight, with the low-rank update and the norm's gain folded in."""
        weight = torch.addmm(self.weight, self.lora_up, self.lora_down) if self.rank else self.weight.clone()
        return weight if self.gain is None else weight.mul_(self.gain)
