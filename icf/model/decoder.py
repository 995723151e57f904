"""The TimesFM 2.5 patch decoder.

- The tokens of all sequences are concatenated on one axis, so matrix products include no padding.
- The residual stream and the output layers stay in float32, whatever the precision of the other products.
- Rotary pairs are adjacent, which makes the rotation one complex product.
- The heads compute only the requested tokens and steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icf.model.attention import AttentionScope, KeysValues
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH, DecoderConfig, ModelConfig
from icf.model.linear import Projection, inverse_rms

CHANNELS = 10  # of a head at each step: the mean, then nine deciles
MEDIAN_CHANNEL = 5


@dataclass(frozen=True)
class Tokens:
    """Concatenated sequences of tokens. A sequence is one example or one target."""

    patches: Tensor  # [tokens, 64]: normalized values, then their mask bits
    positions: Tensor  # [tokens], from 0 in each sequence
    separators: Tensor  # [tokens], true where the separator replaces a patch
    lengths: list[int]  # tokens in each sequence


class ResidualMLP(nn.Module):
    """An input layer has a `bias`, and a head has none. Layers that read or write series values stay in float32."""

    def __init__(self, inputs: int, hidden: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.hidden = (
            nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU()) if bias else Projection(inputs, hidden, silu=True)
        )
        self.output = Projection(hidden, outputs, bias=True) if bias else nn.Linear(hidden, outputs, bias)
        self.skip = nn.Linear(inputs, outputs, bias)

    def forward(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """`rows` selects the outputs of a head to compute."""
        if self.skip.bias is not None:
            return self.skip(x) + self.output(self.hidden(x))
        return F.linear(self.hidden(x).float(), self.output.weight[rows]) + F.linear(x, self.skip.weight[rows])


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, lora_rank: int) -> None:
        super().__init__()
        width, head_width = config.width, config.width // config.heads
        self.heads = config.heads
        self.qkv = Projection(width, 3 * width, lora_rank, norm=True)
        self.mix = Projection(width, width, lora_rank)
        self.expand = Projection(width, config.hidden, lora_rank, norm=True, silu=True)
        self.contract = Projection(config.hidden, width, lora_rank)
        self.after_attention = nn.Parameter(torch.ones(width))
        self.after_feed_forward = nn.Parameter(torch.ones(width))
        # The norms of queries and keys, and the learned scale, act as this one factor on scores.
        self.score_scale = nn.Parameter(torch.full((head_width,), head_width**-0.5))

    def forward(
        self, x: Tensor, rotation: Tensor | None, scope: AttentionScope, selected: Tensor | None = None
    ) -> Tensor:
        """Only the `selected` tokens are computed after attention, which is all that the last layer needs."""
        qkv = self.qkv(x).float()
        qkv = rearrange(qkv, "t (part h d) -> t part h d", part=3, h=self.heads)
        qk = qkv[:, :2]
        if rotation is not None:
            pairs = torch.view_as_complex(qk.unflatten(-1, (-1, 2)))
            qk = torch.view_as_real(pairs * rotation).flatten(-2)
        qk = qk * inverse_rms(qk)
        y = scope.attend(qk[:, 0] * self.score_scale, qk[:, 1], qkv[:, 2])
        if selected is not None:
            x, y = x[selected], y[selected]
        y = self.mix(y).float()
        x = torch.addcmul(x, y * inverse_rms(y), self.after_attention)

        y = self.contract(self.expand(x)).float()
        return torch.addcmul(x, y * inverse_rms(y), self.after_feed_forward)


class Decoder(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        assert model.decoder
        self.config = config = model.decoder
        width, lora_rank, self.cross_layer_count = config.width, model.lora_rank, model.cross_layers
        self.separator = nn.Parameter(torch.randn(width, device="cpu")) if self.cross_layer_count else None
        self.embed = ResidualMLP(2 * PATCH_LENGTH, width, width, bias=True)
        self.layers = nn.ModuleList(Layer(config, lora_rank) for _ in range(config.layers))
        self.point_head = ResidualMLP(width, width, OUTPUT_LENGTH * CHANNELS, bias=False)
        self.spread_head = ResidualMLP(width, width, config.spread_steps * CHANNELS, bias=False)

    @property
    def device(self) -> torch.device:
        return self.embed.skip.weight.device

    def forward(self, tokens: Tokens, scopes: Sequence[AttentionScope], selected: Tensor | None = None) -> Tensor:
        """Return the final state of every token, or of the `selected` ones."""
        x = self.embed(tokens.patches.to(self.device)).float()
        if self.separator is not None:
            x = torch.where(tokens.separators.to(self.device)[:, None], self.separator, x)
        rotation = self._compute_rotation(tokens.positions.to(self.device)) if self.config.rotary else None
        for layer, scope in zip(self.layers, scopes, strict=True):
            x = layer(x, rotation, scope, selected if layer is self.layers[-1] else None)
        return x

    def predict_median(self, states: Tensor, steps: int) -> Tensor:
        """Return [tokens, steps], normalized as the tokens are, for at most OUTPUT_LENGTH steps."""
        return self.point_head(states, slice(MEDIAN_CHANNEL, steps * CHANNELS, CHANNELS)).float()

    def predict_long_median(self, states: Tensor, steps: int) -> Tensor:
        """Return the spread head's median for the steps from OUTPUT_LENGTH on."""
        return self.spread_head(
            states, slice(OUTPUT_LENGTH * CHANNELS + MEDIAN_CHANNEL, steps * CHANNELS, CHANNELS)
        ).float()

    def predict_decile_offsets(self, states: Tensor, steps: int) -> Tensor:
        """Return each decile minus the median: [tokens, steps, 9]."""
        direct_steps = min(steps, self.config.spread_steps)
        spread = self.spread_head(states, slice(direct_steps * CHANNELS)).float()
        spread = spread.unflatten(-1, (direct_steps, CHANNELS))
        offsets = spread[..., 1:] - spread[..., MEDIAN_CHANNEL, None]
        if steps == direct_steps:
            return offsets
        # Beyond `spread_steps`, the interval grows like that of a random walk.
        growth = (torch.arange(direct_steps + 1, steps + 1, device=states.device) / direct_steps).sqrt()
        return torch.cat([offsets, offsets[:, -OUTPUT_LENGTH:].mean(1, keepdim=True) * growth[:, None]], 1)

    def build_packed_scopes(self, tokens: Tokens, contexts: list[int]) -> list[AttentionScope]:
        """`contexts` are token counts of adjacent sequences; the cross-example layers attend across each context."""
        lower_scopes = [AttentionScope(tokens.lengths)] * (self.config.layers - self.cross_layer_count)
        return lower_scopes + [AttentionScope(contexts) for _ in range(self.cross_layer_count)]

    def encode_examples(self, examples: Tokens) -> list[KeysValues]:
        """Encode a context's examples once, as the keys and values of each cross-example layer."""
        scopes = self.build_packed_scopes(examples, [sum(examples.lengths)])
        caches: list[dict[int, KeysValues]] = [{} for _ in range(self.cross_layer_count)]
        for scope, cache in zip(scopes[-len(caches) :], caches, strict=True):
            scope.cache = cache
        self(examples, scopes)
        return [cache[0] for cache in caches]

    def build_target_scopes(
        self, targets: Tokens, memory: Sequence[KeysValues] = (), visible: Tensor | None = None, cached: bool = False
    ) -> list[AttentionScope]:
        """Each target sees itself and the first `visible` tokens of `memory`, but no other target."""
        by_layer = [None] * (self.config.layers - len(memory)) + list(memory)
        return [
            AttentionScope(targets.lengths, {} if cached else None, layer_memory, visible) for layer_memory in by_layer
        ]

    def _compute_rotation(self, positions: Tensor) -> Tensor:
        pairs = self.config.width // self.config.heads // 2
        frequencies = torch.exp(-math.log(10_000) / pairs * torch.arange(pairs, device=positions.device))
        angles = positions[:, None, None, None] * frequencies
        return torch.polar(torch.ones_like(angles), angles)


class ForecastModel(nn.Module):
    """The base class of every checkpoint format's model. `decoder` is TimesFM, or None in the small size."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.decoder = Decoder(config) if config.decoder else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
