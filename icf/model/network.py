"""The in-context network: one patched decoder that reads its examples through separators.

    example window -> patch decoder -> SEP (reads the outcome) ------+
                                                                     v
    target history -> patch decoder ----------> last token -> cross-example layers -> output head
    target history -> TimesFM 2.5 (size "full") ----^

- Every token predicts its next 128 points, which is the training signal of the patch decoder.
- An example is one key and one value, its separator, so it costs the same however many targets see it.
- Attention across examples is causal by date: the sampler's `visible` mask is all that says so.
- Copy heads average the examples' outcomes, and the output head may move the forecast to those averages.
  Reproducing an outcome through the residual stream alone takes far longer to learn.
- TimesFM is frozen and optional, so one set of weights serves both sizes.

Shapes: w windows, t tokens, b contexts with q targets and m examples each, h steps, k = 13 quantile levels,
d = the model's width, c = candidate forecasts. Forecasts are normalized by their own window's mean and scale.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icf.core.distribution import QUANTILE_LEVELS
from icf.model import features
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH, NetworkConfig
from icf.model.features import TokenStatistics, compute_masked_mean
from icf.model.linear import Projection, create_zero_linear
from icf.model.windows import Batch, ScaledWindows, Tokens, attend_within_windows

LOW, MEDIAN, HIGH = (QUANTILE_LEVELS.index(level) for level in (0.1, 0.5, 0.9))
_GAPS = len(QUANTILE_LEVELS) - 1
_RELATION_WIDTH, _COPY_WIDTH, _MEAN_SPANS = 32, 32, (16, 96, 1024)
# Copy heads by what they average: log shapes, absolute log values, linear shapes and forecast errors.
_COPY_HEADS = _LOG_HEADS, _ABSOLUTE_HEADS, _LINEAR_HEADS, _RESIDUAL_HEADS = 4, 1, 2, 4
_TEMPLATE_HEADS, _ALL_HEADS = sum(_COPY_HEADS[:3]), sum(_COPY_HEADS)
_MASKED = -1e4


class Prediction(NamedTuple):
    quantiles: Tensor  # [..., h, k]
    mean: Tensor  # [..., h]

    @property
    def spread(self) -> Tensor:
        return (self.quantiles[..., HIGH] - self.quantiles[..., LOW]).detach() + 1e-4


class BaseOutput(NamedTuple):
    """TimesFM's last token of each target, in the units of `ScaledWindows`."""

    states: Tensor  # [b, q, TimesFM's width]
    deciles: Tensor  # [b, q, h, 9]
    is_read: Tensor  # [b, q]


class Encoded(NamedTuple):
    """Each window on its own."""

    states: Tensor  # [w, d]
    statistics: TokenStatistics  # [w, 1] each
    history: Tensor  # [w, history_width]
    zero: Tensor  # [w, 1]: where the value 0 lies
    lag_forecasts: Tensor  # [w, h, c]
    history_means: Tensor  # [w, 3]
    zero_shot: Prediction


class Examples(NamedTuple):
    """What each window offers as an example. Its trajectories run from 32 steps before the cutoff to h after."""

    separators: Tensor  # [w, d]
    logs: Tensor  # [w, 64 + h], over the level
    linear: Tensor  # [w, 32 + h]
    residuals: Tensor  # [w, h], in spreads of its zero-shot forecast
    level: Tensor  # [w, 1]: of the last patch above zero, normalized
    log_size: Tensor  # [w]: that level in the series' units; NaN for a window of nothing but zeros


@dataclass(frozen=True)
class Output:
    prediction: Prediction  # [b, q]: the forecast is location + scale * prediction
    location: Tensor  # [b, q, 1], float64
    scale: Tensor  # [b, q, 1], float64; 0 where neither the history nor an example has a size
    attention: Tensor  # [b, q, m]: each example's share of what the copy heads read
    window_medians: Tensor  # [w, h], float64: each window's zero-shot forecast, in its series' units
    encoded: Encoded
    token_states: Tensor  # [t, d], for `predict_next_patch`
    token_statistics: TokenStatistics


def normalize_rms(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


def select_rows(x: Tensor, indices: Tensor) -> Tensor:
    """As x[indices], whose backward pass is many times slower on a GPU."""
    return x.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def build_quantiles(median: Tensor, gaps: Tensor) -> Tensor:
    """From positive gaps between neighboring levels, so that quantiles never cross."""
    is_lower = (torch.arange(_GAPS, device=gaps.device) < MEDIAN)[:, None].float()
    with torch.autocast(gaps.device.type, enabled=False):
        return median + gaps @ (gaps.new_ones(_GAPS, _GAPS + 1).triu(1) - is_lower)


def create_output_projection(inputs: int, outputs: int, rank: int = 0) -> Projection:
    """The last layer of a residual branch starts at zero."""
    layer = Projection(inputs, outputs, rank)
    nn.init.zeros_(layer.weight)
    return layer


class FeedForward(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.up = Projection(config.width, config.hidden, config.lora_rank, norm=True, silu=True)
        self.down = create_output_projection(config.hidden, config.width, config.lora_rank)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x))


class CausalLayer(nn.Module):
    """Attention within a window, with rotary positions."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = Projection(config.width, 3 * config.width, config.lora_rank, norm=True)
        self.out = create_output_projection(config.width, config.width, config.lora_rank)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(x), "t (part heads d) -> t part heads d", part=3, heads=self.heads)
        real, imaginary = normalize_rms(qkv[:, :2]).chunk(2, -1)
        q, k = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).to(qkv.dtype).unbind(1)
        return self.feed_forward(x + self.out(attend_within_windows(q * q.shape[-1] ** -0.5, k, qkv[:, 2], mask)))


def compute_attention_weights(queries: Tensor, keys: Tensor, bias: Tensor, null_logits: Tensor) -> Tensor:
    """[b, heads, q, m]. They sum to under 1, since a head may attend to no example."""
    logits = (
        normalize_rms(queries).transpose(1, 2) @ normalize_rms(keys).permute(0, 2, 3, 1) * queries.shape[-1] ** -0.5
    )
    return torch.cat([logits + bias, null_logits.float().mT[..., None]], -1).softmax(-1)[..., :-1]


class CrossExampleLayer(nn.Module):
    """Attention from each target's last token to the separators, biased by how the two windows relate."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        width, rank, self.heads = config.width, config.lora_rank, config.heads
        self.query, self.key_value = Projection(width, width, rank, norm=True), Projection(width, 2 * width, rank)
        self.null, self.bias = create_zero_linear(width, self.heads), nn.Linear(_RELATION_WIDTH, self.heads)
        self.out = create_output_projection(width + self.heads * _RELATION_WIDTH, width, rank)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, separators: Tensor, examples: Tensor, relations: Tensor, mask: Tensor) -> Tensor:
        keys, values = select_rows(self.key_value(separators), examples).unflatten(-1, (2, self.heads, -1)).unbind(2)
        bias = 3 * self.bias(relations).permute(0, 3, 1, 2) + mask
        queries = self.query(x).unflatten(-1, (self.heads, -1))
        weights = compute_attention_weights(queries, keys, bias, self.null(normalize_rms(x))).to(relations.dtype)
        mixed = rearrange(weights @ values.transpose(1, 2).to(weights.dtype), "b heads q d -> b q (heads d)")
        pooled = (weights.transpose(1, 2) @ relations).flatten(2)
        return self.feed_forward(x + self.out(torch.cat([mixed, pooled], -1)))


class Copies(NamedTuple):
    candidates: Tensor  # [b, q, h, template heads]: forecasts; NaN where no example has an outcome
    residuals: Tensor  # [b, q, h, residual heads]: the examples' average errors
    step_features: Tensor  # [b, q, h, 2 * heads]: the variance and the weight behind each
    summary: Tensor  # [b, q, d]
    attention: Tensor  # [b, q, m]


class CopyHeads(nn.Module):
    """Each head averages the examples' trajectories, and shifts that template onto the target's last patch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = (Projection(width, _ALL_HEADS * _COPY_WIDTH) for _ in range(2))
        self.bias = nn.Linear(_RELATION_WIDTH + features.PAIR_FEATURES, _ALL_HEADS)
        self.controls = create_zero_linear(width, 2 * _ALL_HEADS + _TEMPLATE_HEADS * PATCH_LENGTH)
        self.summarize = create_zero_linear(_ALL_HEADS * (_RELATION_WIDTH + 1) + _TEMPLATE_HEADS, width)
        with torch.no_grad():  # each head starts on one pair feature, such as the same date, age or phase
            self.bias.weight.mul_(0.3)
            for head, column in enumerate([1, 2, 3, 15, 2, 1, 3, 0, 3, 2, 4]):
                self.bias.weight[head, _RELATION_WIDTH + column] += 1

    def forward(
        self, x: Tensor, batch: Batch, encoded: Encoded, examples: Examples, pairs: Tensor, target_sizes: Tensor
    ) -> Copies:
        """`pairs` holds the learned relations and then the pair features."""
        x, statistics = normalize_rms(x), encoded.statistics
        null_logits, sharpness, kernels = (
            self.controls(x).float().split([_ALL_HEADS, _ALL_HEADS, _TEMPLATE_HEADS * PATCH_LENGTH], -1)
        )
        has_logs = ~statistics.is_signed & ~examples.log_size.isnan()[:, None]
        has_residuals = statistics.has_scale & (batch.outcome_lengths > 0)[:, None]
        kinds = (has_logs, has_logs, statistics.has_scale, has_residuals)
        usable = torch.cat([kind.expand(-1, count) for kind, count in zip(kinds, _COPY_HEADS, strict=True)], 1)
        bias = (3 * self.bias(pairs) * (0.3 * sharpness).clamp(-2, 2).exp()[:, :, None]).permute(0, 3, 1, 2)
        bias = bias.where(batch.visible[:, None] & usable[batch.examples].mT[:, :, None], _MASKED)
        queries, keys = self.query(x), select_rows(self.key(examples.separators), batch.examples)
        queries, keys = (part.unflatten(-1, (_ALL_HEADS, -1)) for part in (queries, keys))
        weights = compute_attention_weights(queries, keys, bias, null_logits)
        pooled = (weights.transpose(1, 2).to(pairs.dtype) @ pairs)[..., :_RELATION_WIDTH].flatten(2)

        # Sizes are measured from one of the context's, which keeps their squares accurate in float32.
        origin = target_sizes[:, :1]
        logs, sizes = examples.logs[:, PATCH_LENGTH:], examples.log_size[batch.examples][..., None] - origin
        sources = [logs[batch.examples], logs[batch.examples] + sizes, examples.linear[batch.examples]]
        sources.append(examples.residuals[batch.examples])
        shifts: list[Tensor | float] = [0, (origin - target_sizes)[..., None], 0, 0]
        *templates, residuals = map(_average_rows, weights.split(_COPY_HEADS, 1), sources, shifts, strict=True)
        template, variance, support = (torch.cat(parts, 2) for parts in zip(*templates, strict=True))
        log_heads = _LOG_HEADS + _ABSOLUTE_HEADS
        own = [logs[batch.targets, :PATCH_LENGTH]] * log_heads
        own += [examples.linear[batch.targets, :PATCH_LENGTH]] * _LINEAR_HEADS
        gaps = torch.stack(own, 2).nan_to_num() - template[..., :PATCH_LENGTH]
        observed = ~torch.stack(own, 2).isnan()
        kernels = kernels.unflatten(-1, (-1, PATCH_LENGTH)) + 0.25 * torch.arange(PATCH_LENGTH, device=x.device)
        kernels = (kernels + (support[..., :PATCH_LENGTH] + 1e-6).log()).where(observed, _MASKED).softmax(-1)
        offsets = (kernels * gaps).sum(-1, keepdim=True)
        misfit = (compute_masked_mean((gaps - offsets).abs(), observed)[..., 0] + 0.003).log() / 2
        is_absolute = (torch.arange(_TEMPLATE_HEADS, device=x.device) == _LOG_HEADS)[:, None]
        copies = template[..., PATCH_LENGTH:] + offsets * ~is_absolute
        zero, level, is_signed = (
            part[batch.targets][..., None] for part in (encoded.zero, examples.level, statistics.is_signed)
        )
        ratios = (copies[:, :, :log_heads].clamp(max=9).exp() - 0.01).relu()
        copies = torch.cat([(zero + level * ratios).masked_fill(is_signed, torch.nan), copies[:, :, log_heads:]], 2)
        variance, support = variance[..., PATCH_LENGTH:], support[..., PATCH_LENGTH:]
        residual, residual_variance, residual_support = residuals
        step_features = [(variance + 1e-3).log() / 3, support, (residual_variance + 1e-2).log() / 2, residual_support]
        return Copies(
            candidates=copies.clamp(-1e4, 1e4).masked_fill(support < 0.01, torch.nan).mT,
            residuals=(residual * residual_support).mT,
            step_features=torch.cat(step_features, 2).mT,
            summary=self.summarize(torch.cat([pooled.float(), weights.sum(-1).mT, misfit], -1)),
            attention=weights.detach().mean(1),
        )


def _average_rows(weights: Tensor, rows: Tensor, shift: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted mean and variance of [b, m, steps], and the weight of its known values: [b, q, heads, steps]."""
    values = rows.nan_to_num()
    with torch.autocast(rows.device.type, enabled=False):
        sums = weights.flatten(1, 2) @ torch.cat([values, values.square(), (rows == rows).float()], -1)
    total, squares, support = sums.unflatten(1, weights.shape[1:3]).transpose(1, 2).chunk(3, -1)
    # Both fade with the support only after `shift` is added, so that neither depends on the origin of `rows`.
    mean, fade = total / support.clamp(min=1e-12), support / (support + 1e-6)
    return fade * (mean + shift), fade * (squares / support.clamp(min=1e-12) - mean.square()).relu(), support


class StepHead(nn.Module):
    """Refines a forecast step by step: a softmax over candidate medians, gated corrections, new gaps and a mean."""

    def __init__(self, width: int, hidden: int, candidates: int, directions: int, extras: int) -> None:
        super().__init__()
        self.sizes = [1 + candidates, 1 + directions, 3, _GAPS, _GAPS, 1 + len(_MEAN_SPANS), 1]
        self.by_step = nn.Linear(width, OUTPUT_LENGTH * 4)
        self.from_state, self.for_all_steps = nn.Linear(width, hidden), create_zero_linear(width, sum(self.sizes))
        self.step_embedding = nn.Parameter(0.1 * torch.randn(OUTPUT_LENGTH, hidden))
        self.input = nn.Linear(2 * candidates + directions + extras + len(_MEAN_SPANS) + 9, hidden)
        self.hidden, self.output = nn.Linear(hidden, hidden), create_zero_linear(hidden, sum(self.sizes))
        # Each quantile's share of the mean, by the trapezoid rule.
        edges = torch.tensor([-QUANTILE_LEVELS[0], *QUANTILE_LEVELS, 2 - QUANTILE_LEVELS[-1]], device="cpu")
        self.register_buffer("level_weights", (edges[2:] - edges[:-2]) / 2, persistent=False)

    def forward(
        self,
        state: Tensor,
        start: Tensor,
        zero: Tensor,
        floor: Tensor,
        history_means: Tensor,
        candidates: Tensor,
        directions: Tensor,
        extras: Tensor,
    ) -> Prediction:
        """`start` [..., h, k] is the forecast so far. A NaN candidate is unavailable. `directions` are in spreads."""
        horizon, state = start.shape[-2], normalize_rms(state)
        zero, floor, history_means = zero[..., None], floor[..., None], history_means[..., None, :]
        median, spread = start[..., MEDIAN, None], start[..., HIGH, None] - start[..., LOW, None] + 1e-4
        available = candidates == candidates
        shifts = (candidates.nan_to_num() - median) * available
        steps = torch.arange(1, horizon + 1, device=start.device).log()[:, None].expand_as(median) / 2
        own = [median.asinh(), spread.log() / 2, ((median - zero) / spread).asinh() / 2, steps]
        own += [(median - start[..., LOW, None]) / spread, ((history_means - median) / spread).asinh()]
        latent = F.linear(state, self.by_step.weight[: 4 * horizon], self.by_step.bias[: 4 * horizon])
        inputs = [(2 * shifts / spread.detach()).asinh(), available, directions, extras, torch.cat(own, -1).detach()]
        inputs = [part.to(latent.dtype) for part in (*inputs, latent.unflatten(-1, (horizon, 4)))]
        x = self.input(torch.cat(inputs, -1)) + self.from_state(state)[..., None, :]
        x = F.silu(x + self.step_embedding[:horizon].to(x.dtype))
        x = self.output(x + F.silu(self.hidden(x))).float() + 0.3 * self.for_all_steps(state).float()[..., None, :]
        logits, gates, widths, shares, stretches, mean_logits, skew = x.split(self.sizes, -1)

        # A distant candidate starts out unlikely, or it would swamp the others.
        penalties = (shifts / spread).detach().abs().mul(0.5).log1p().where(available, -_MASKED)
        shift = ((logits - F.pad(penalties, (1, 0), value=-4)).softmax(-1)[..., 1:] * shifts).sum(-1, keepdim=True)
        shift = shift + 0.3 * spread * (gates[..., :1] + (gates[..., 1:] * directions).sum(-1, keepdim=True))
        median, distance = median + shift, shift.detach().abs()
        level = (median - zero).abs().minimum(10 * (spread + distance)).detach()
        width = (widths.clamp(-9, 4).exp() * torch.cat([spread, 0.01 * level, 0.1 * distance], -1)).sum(
            -1, keepdim=True
        )
        # A tail may stretch to the farthest candidate on its side, such as a peak that was seen once.
        extremes = torch.cat([shift - shifts.amin(-1, keepdim=True), shifts.amax(-1, keepdim=True) - shift], -1)
        extremes = (extremes.relu() / width).detach().log1p().repeat_interleave(MEDIAN, -1)
        factors = (shares + 0.3 * stretches * extremes).clamp(-6, 9).exp()
        quantiles = build_quantiles(median, width * (start.diff() / spread + 0.002) * factors)

        # Sales that are rarer than the top level show in no quantile, so the mean may also follow the history's.
        floored = quantiles.detach().maximum(floor)
        integral = (floored * self.get_buffer("level_weights")).sum(-1, keepdim=True)
        offsets, full_range = history_means - integral, (quantiles[..., -1:] - quantiles[..., :1]).detach() + 1e-4
        penalties = F.pad(2 * (offsets.abs() / full_range).log1p(), (1, 0), value=-3)
        mean = integral + ((mean_logits - penalties).softmax(-1)[..., 1:] * offsets).sum(-1, keepdim=True)
        return Prediction(quantiles, (mean + 0.03 * skew * (floored[..., -1:] - floored[..., :1]))[..., 0])


class Network(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.embed, self.embed_mlp = nn.Linear(features.TOKEN_FEATURES, width), FeedForward(config)
        self.layers = nn.ModuleList(CausalLayer(config) for _ in range(config.layers))
        self.output_mlp = FeedForward(config)
        self.patch_head = create_zero_linear(width, 2 + OUTPUT_LENGTH * len(QUANTILE_LEVELS))
        self.read_lags, self.zero_shot_mlp = nn.Linear(features.LAG_FEATURES + 3, width), FeedForward(config)
        self.zero_shot_head = StepHead(width, config.step_width, features.LAG_FORECASTS, features.DRIFTS, 0)

        self.separator = nn.Parameter(0.5 * torch.randn(width))
        self.read_outcome, self.separator_mlp = nn.Linear(3 * OUTPUT_LENGTH + 4, width), FeedForward(config)
        self.read_base = create_zero_linear(config.base_width + 3, width)
        self.relation_mlp = nn.Sequential(
            nn.Linear(features.PAIR_FEATURES, _RELATION_WIDTH),
            nn.SiLU(),
            nn.Linear(_RELATION_WIDTH, _RELATION_WIDTH),
            nn.SiLU(),
        )
        self.cross_layers = nn.ModuleList(CrossExampleLayer(config) for _ in range(config.cross_layers))
        self.copy_heads, self.in_context_mlp = CopyHeads(width), FeedForward(config)
        candidates, extras = _TEMPLATE_HEADS + 1 + features.LAG_FORECASTS // 2 + 1, 2 * _ALL_HEADS + 2
        self.in_context_head = StepHead(width, 3 * config.step_width // 2, candidates, _RESIDUAL_HEADS, extras)

    def forward(self, batch: Batch, windows: ScaledWindows, tokens: Tokens, base: BaseOutput | None = None) -> Output:
        token_states, token_statistics = self.decode_tokens(batch, windows, tokens)
        statistics = TokenStatistics(*(part[tokens.last] for part in token_statistics))
        encoded = self.encode_windows(batch, windows, select_rows(token_states, tokens.last), statistics)
        examples = self.close_examples(batch, windows, encoded)

        # A history that is empty or all zero has no size of its own, so it is normalized by its examples'.
        targets, sizes = batch.targets, examples.log_size
        has_size = batch.visible & ~sizes[batch.examples].isnan()[:, None]
        example_size = compute_masked_mean(sizes[batch.examples][:, None].expand_as(has_size), has_size)
        has_scale = statistics.has_scale[targets]
        target_sizes = sizes[targets][..., None].where(has_scale, example_size)
        scale = (windows.unit * statistics.scale)[targets]
        scale = scale.where(has_scale, example_size.double().exp() * has_size.any(-1, keepdim=True))

        with torch.autocast(targets.device.type, enabled=False):
            recent, logs = encoded.history[:, -2 * PATCH_LENGTH :], examples.logs[:, : 2 * PATCH_LENGTH]
            pairs = features.compute_pair_features(batch, recent, logs, target_sizes, sizes.nan_to_num())
        if "similarity" in self.config.disabled:
            pairs[..., features.DATE_FEATURES :] = 0
        relations = self.relation_mlp(pairs)
        x, base_median, base_features = self.add_base(batch, encoded, base)
        mask = torch.where(batch.visible[:, None], 0.0, _MASKED)
        for layer in self.cross_layers:
            x = layer(x, examples.separators, batch.examples, relations, mask)
        pairs = torch.cat([relations, pairs.to(relations.dtype)], -1)
        copies = self.copy_heads(x, batch, encoded, examples, pairs, target_sizes)
        if "copy_heads" in self.config.disabled:
            copies = Copies(copies.candidates.detach() * torch.nan, *(0 * part.detach() for part in copies[1:]))

        prediction = self.in_context_head(
            self.in_context_mlp(x + copies.summary),
            select_rows(encoded.zero_shot.quantiles, targets),
            encoded.zero[targets],
            get_floor(statistics)[targets],
            encoded.history_means[targets],
            torch.cat([copies.candidates, base_median, encoded.lag_forecasts[..., ::2][targets]], -1),
            copies.residuals,
            torch.cat([copies.step_features, base_features], -1),
        )
        location = windows.offset + windows.unit * statistics.mean
        medians = location + windows.unit * statistics.scale * encoded.zero_shot.quantiles[..., MEDIAN].detach()
        return Output(
            prediction, location[targets], scale, copies.attention, medians, encoded, token_states, token_statistics
        )

    def decode_tokens(self, batch: Batch, windows: ScaledWindows, tokens: Tokens) -> tuple[Tensor, TokenStatistics]:
        inputs, statistics = features.compute_token_features(windows.history, batch.seasons, tokens)
        pair_count = self.config.width // self.config.heads // 2
        speeds = (-math.log(200) / pair_count * torch.arange(pair_count, device=inputs.device)).exp()
        angles = tokens.positions[:, None, None, None] * speeds
        x, cos, sin = self.embed_mlp(self.embed(inputs).float()), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin, tokens.mask)
        return x, statistics

    def predict_next_patch(self, states: Tensor, statistics: TokenStatistics, steps: int = OUTPUT_LENGTH) -> Tensor:
        """The 128-point output MLP: quantiles [tokens, steps, k] around each token's recent level."""
        rows, head = 2 + steps * len(QUANTILE_LEVELS), self.patch_head
        outputs = F.linear(normalize_rms(self.output_mlp(states)), head.weight[:rows], head.bias[:rows]).float()
        anchor = statistics.patch_mean.lerp(statistics.last_value, (0.3 * outputs[:, :1]).sigmoid())
        unit = (0.3 * outputs[:, 1:2] + 0.5 * (statistics.roughness + 0.01).log()).clamp(-7, 4).exp()[..., None]
        offsets, gaps = outputs[:, 2:].unflatten(-1, (steps, -1)).split([1, _GAPS], -1)
        return build_quantiles(anchor[..., None] + unit * offsets, unit * 0.5 * F.softplus(gaps))

    def encode_windows(
        self, batch: Batch, windows: ScaledWindows, states: Tensor, statistics: TokenStatistics
    ) -> Encoded:
        """Each window's last token, and its forecast without examples."""
        history = ((windows.history - statistics.mean) / statistics.scale).clamp(-1e5, 1e5)
        zero, start = -statistics.mean / statistics.scale, self.predict_next_patch(states, statistics, batch.horizon)
        spread = (start[..., HIGH] - start[..., LOW]).detach() + 1e-4
        forecasts, drifts = features.compute_lag_forecasts(history, zero, batch.seasons, batch.horizon)
        errors = features.compute_lag_errors(history, zero, batch.seasons, spread[:, :1])
        if "lags" in self.config.disabled:
            forecasts, drifts, errors = forecasts * torch.nan, 0 * drifts, 0 * errors
        window_features = torch.stack([batch.history_lengths.log1p() / 3, batch.ages.log1p() / 3, batch.is_launched], 1)
        states = self.zero_shot_mlp(states + self.read_lags(torch.cat([errors, window_features], 1)))
        means = torch.stack([history[:, -span:].nanmean(1) for span in _MEAN_SPANS], 1).nan_to_num()
        drifts = (drifts / spread[..., None]).asinh()
        zero_shot = self.zero_shot_head(
            states, start, zero, get_floor(statistics), means, forecasts, drifts, drifts[..., :0]
        )
        return Encoded(states, statistics, history, zero, forecasts, means, zero_shot)

    def close_examples(self, batch: Batch, windows: ScaledWindows, encoded: Encoded) -> Examples:
        """The separator reads each outcome. A running series has none yet, and shows its own forecast instead."""
        statistics, horizon = encoded.statistics, batch.horizon
        median, is_running = encoded.zero_shot.quantiles[..., MEDIAN].detach(), (batch.outcome_lengths == 0)[:, None]
        outcome = ((windows.outcome - statistics.mean) / statistics.scale).clamp(-1e5, 1e5)
        known = outcome == outcome
        residuals = (2 * (outcome - median) / encoded.zero_shot.spread).asinh()
        in_horizon = torch.arange(horizon, device=median.device) < batch.horizons[:, None]
        outcome = median.maximum(get_floor(statistics)).where(is_running & in_horizon & statistics.has_scale, outcome)

        x = normalize_rms(encoded.states)
        if "separator" not in self.config.disabled:
            by_step = [
                F.pad(part, (0, OUTPUT_LENGTH - horizon)) for part in (outcome.asinh(), residuals, known.float())
            ]
            summary = [3 * compute_masked_mean(part, known) for part in (residuals, residuals.abs())]
            summary += [is_running.float(), batch.outcome_lengths[:, None].log1p()]
            x = x + self.separator + 2 * self.read_outcome(torch.cat([*by_step, *summary], 1).nan_to_num())

        trajectory = torch.cat([encoded.history[:, -2 * PATCH_LENGTH :], outcome], 1)
        heights = (trajectory - encoded.zero).abs()
        patch_level, outcome_level = (
            part.nanmean(1, keepdim=True) for part in (heights[:, PATCH_LENGTH:-horizon], heights[:, -horizon:])
        )
        level = patch_level.where(patch_level > 1e-6, 1)
        # Only as an example may a window without a size take that of its outcome.
        example_level = level.where(statistics.has_scale, outcome_level.where(outcome_level > 0, torch.nan))
        logs = (((trajectory - encoded.zero) / example_level.nan_to_num(1)).relu() + 0.01).log()
        log_size = (windows.unit * statistics.scale * example_level).log().float()[:, 0]
        linear = trajectory[:, PATCH_LENGTH:].clamp(-50, 50)
        return Examples(normalize_rms(self.separator_mlp(x)), logs, linear, residuals, level, log_size)

    def add_base(self, batch: Batch, encoded: Encoded, base: BaseOutput | None) -> tuple[Tensor, Tensor, Tensor]:
        """The targets' tokens with TimesFM's added, its median [b, q, h, 1], and its band's two sides."""
        targets, zero_shot = batch.targets, encoded.zero_shot
        states, median = select_rows(encoded.states, targets), zero_shot.quantiles[..., MEDIAN, None].detach()[targets]
        if base is None:
            return states, median * torch.nan, median.new_zeros(*targets.shape, batch.horizon, 2)
        mean, scale, spread = (
            part[targets][..., None] for part in (encoded.statistics.mean, encoded.statistics.scale, zero_shot.spread)
        )
        deciles, is_read = ((base.deciles[..., ::4] - mean) / scale).clamp(-1e3, 1e3), base.is_read[..., None]
        sides = (2 * deciles.diff().abs() / spread + 0.02).log().clamp(max=4).where(is_read[..., None], 0)
        gap = ((deciles[..., 1:2] - median) / spread).asinh()
        inputs = torch.cat([0.3 * normalize_rms(base.states), 2 * gap[:, :, 0], 2 * sides[:, :, 0]], -1).where(
            is_read, 0
        )
        return states + self.read_base(inputs) * is_read, deciles[..., 1:2].where(is_read[..., None], torch.nan), sides


def get_floor(statistics: TokenStatistics) -> Tensor:
    """Where zero lies for a history that was never negative, and otherwise far below any forecast."""
    return (-statistics.mean / statistics.scale).where(~statistics.is_signed, -1e9)
