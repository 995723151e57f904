"""Causal attention over concatenated sequences, without padding tokens.

Queries, keys and values are [tokens, heads, head_width]. Adjacent sequences of equal length form a run, which is
computed as one batch.
"""

from dataclasses import dataclass, field
from itertools import groupby

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

KeysValues = tuple[Tensor, Tensor]  # each [sequences, heads, tokens, head_width]


@dataclass
class AttentionScope:
    """What the tokens of one layer may attend to."""

    lengths: list[int]
    # Each run's keys and values so far. The call adds its own; None keeps no cache.
    cache: dict[int, KeysValues] | None = None
    # The examples' keys and values, and how many of those tokens each sequence may see.
    memory: KeysValues | None = None
    visible: Tensor | None = None
    # (sequence count, length) pairs. They must not change while a cache is in use.
    runs: list[tuple[int, int]] = field(init=False)

    def __post_init__(self) -> None:
        self.runs = [(len(list(run)), length) for length, run in groupby(self.lengths)]

    def extend(self, tokens: int) -> AttentionScope:
        """Return the scope for `tokens` more tokens of every sequence."""
        scope = AttentionScope([], self.cache, self.memory, self.visible)
        scope.runs = [(count, tokens) for count, _ in self.runs]
        return scope

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs, token, sequence = [], 0, 0
        for run, (count, length) in enumerate(self.runs):
            q, k, v = (
                part[token : token + count * length].unflatten(0, (count, length)).transpose(1, 2)
                for part in (queries, keys, values)
            )
            if self.cache is not None:
                if run in self.cache:
                    k, v = (torch.cat(pair, 2) for pair in zip(self.cache[run], (k, v), strict=True))
                self.cache[run] = k, v
            if self.memory is not None and self.visible is not None:
                visible = self.visible[sequence : sequence + count]
                attended = _attend_with_memory(q, k, v, self.memory, visible)
            elif k.shape[2] == 1:
                attended = v
            elif k.shape[2] == length:
                attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
            else:
                attended = F.scaled_dot_product_attention(q, k, v, _causal_mask(q, k), scale=1.0)
            outputs.append(attended.transpose(1, 2).reshape(count * length, -1))
            token, sequence = token + count * length, sequence + count
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    return mask.tril(k.shape[2] - q.shape[2])


def _attend_with_memory(q: Tensor, k: Tensor, v: Tensor, memory: KeysValues, visible: Tensor) -> Tensor:
    """One softmax over examples and own tokens, without a copy of the examples for each sequence."""
    shared_keys, shared_values = memory[0][0], memory[1][0]
    size = shared_keys.shape[1]
    is_masked = torch.arange(size, device=q.device) >= visible[:, None, None, None]
    memory_scores = einsum(q, shared_keys, "s h q d, h m d -> s h q m").masked_fill(is_masked, -torch.inf)
    own_scores = (q @ k.mT).masked_fill(~_causal_mask(q, k), -torch.inf)
    weights = torch.cat([memory_scores, own_scores], dim=-1).softmax(-1)
    from_examples = einsum(weights[..., :size], shared_values, "s h q m, h m d -> s h q d")
    return from_examples + weights[..., size:] @ v
