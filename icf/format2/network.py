"""The format 2 network: a small patch decoder that reads each example through its separator, fused with TimesFM.

    [window] SEP [window] SEP ... [target] -> in-context decoder -+
                                                                  +-> fusion head -> deciles, mean
    history -> TimesFM 2.5 with LoRA -> base deciles -------------+

1. Every window, example or target, is encoded separately. Its last token gives an unconditioned forecast.
2. A separator ends each example. It reads the outcome, and the error of that forecast.
3. A target attends to the visible separators, with a learned bias from the features of each pair.
4. Its head copies the outcomes that it attends to, and moves toward the classical forecasts that fit them best.

An example costs one key and one value, whatever the number of targets. TimesFM is batched separately, by length, so its
deciles are an argument. Shapes are as in `icf.format2.features`, with h heads.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icf.format2.features import (
    ANCHORS,
    CANDIDATES,
    MAX_PATCHES,
    PAIR_FEATURES,
    PATCH_CHANNELS,
    SLOPES,
    STEP_FEATURES,
    SUMMARY_FEATURES,
    Contexts,
    Windows,
)
from icf.format2.heads import (
    DISTRIBUTION_PARAMETERS,
    FusionHead,
    Prediction,
    Scales,
    StepHead,
    anchor_mean_to_rate,
    build_prediction,
    create_mlp,
    restore_exact_zeros,
    rms_normalize,
    soft_clip,
)
from icf.model.attention import AttentionScope
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH, DecoderConfig, InContextConfig, ModelConfig
from icf.model.decoder import ForecastModel, Layer, ResidualMLP
from icf.model.linear import Projection, create_zero_linear

COPY_HEADS, _COPY_WIDTH, _PAIR_WIDTH = 6, 16, 32
_COPY_MODES = 4 + ANCHORS  # representations of an outcome
_LINEAR_COPY_MODES = 2  # the others are on a log scale
_COPIES = COPY_HEADS * _COPY_MODES
_DIRECTIONS = CANDIDATES + COPY_HEADS  # one for each classical forecast, and one for each head's preferred mix of them


@dataclass(frozen=True)
class InContextOutput:
    unconditioned: Prediction  # [n, s]: of every window, without examples
    conditioned: Prediction  # [b, q, s]: of the targets, with examples
    attention: Tensor  # [b, q, m]: each example's share of the copy attention
    outcomes: Tensor  # [n, s]: the outcomes that the separators read


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand, self.contract = Projection(width, 2 * width, silu=True), Projection(2 * width, width)
        nn.init.zeros_(self.contract.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.contract(self.expand(rms_normalize(x)))


class SeparatorAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.feed_forward = heads, FeedForward(width)
        self.query, self.key_value = Projection(width, width // 2), Projection(width, width)
        self.mix = Projection(width // 2, width)
        nn.init.zeros_(self.mix.weight)

    def forward(self, x: Tensor, separators: Tensor, examples: Tensor, bias: Tensor) -> Tensor:
        q = rearrange(self.query(rms_normalize(x)).float(), "b q (h d) -> b h q d", h=self.heads)
        k, v = rearrange(self.key_value(separators).float()[examples], "b m (kv h d) -> kv b h m d", kv=2, h=self.heads)
        # The extra score of zero lets a head attend to nothing.
        weights = F.pad(q @ k.mT * q.shape[-1] ** -0.5 + bias, (0, 1)).softmax(-1)[..., :-1]
        return self.feed_forward(x + self.mix(rearrange(weights @ v, "b h q d -> b q (h d)")))


class InContextDecoder(nn.Module):
    def __init__(self, config: InContextConfig) -> None:
        super().__init__()
        self.config, width, hidden = config, config.width, config.step_width
        self.embed = ResidualMLP(PATCH_CHANNELS * PATCH_LENGTH, width, width, bias=True)
        self.position_embedding = nn.Parameter(0.3 * torch.randn(MAX_PATCHES, width))
        self.summary_embedding = create_mlp(SUMMARY_FEATURES, width, width)
        layer_config = DecoderConfig(width=width, heads=config.heads, hidden=width)
        self.layers = nn.ModuleList(Layer(layer_config, 0) for _ in range(config.layers))
        for name, gain in self.layers.named_parameters():
            if "after_" in name:
                nn.init.constant_(gain, 0.2)
        self.feed_forward = FeedForward(width)
        self.unconditioned_head = StepHead(
            width, CANDIDATES + STEP_FEATURES, hidden, CANDIDATES + 2 * (SLOPES + 1) + DISTRIBUTION_PARAMETERS
        )

        self.separator = nn.Parameter(0.1 * torch.randn(width))
        self.outcome_embedding = nn.Linear(3 * OUTPUT_LENGTH, width)
        self.score_embedding = create_zero_linear(CANDIDATES, width)
        self.separator_feed_forward = FeedForward(width)
        self.pair_embedding = nn.Linear(PAIR_FEATURES, _PAIR_WIDTH)
        self.biases = nn.Linear(_PAIR_WIDTH, config.separator_layers * config.heads + COPY_HEADS)
        self.attention = nn.ModuleList(SeparatorAttention(width, config.heads) for _ in range(config.separator_layers))
        self.copy_query = nn.Linear(width, COPY_HEADS * (_COPY_WIDTH + 1))
        self.copy_key = nn.Linear(width, COPY_HEADS * _COPY_WIDTH)
        self.pair_projection = nn.Linear(COPY_HEADS * (_PAIR_WIDTH + 1), width)
        inputs = _COPIES + 3 * COPY_HEADS + STEP_FEATURES + 2 + _DIRECTIONS
        self.conditioned_head = StepHead(
            width, inputs, 3 * hidden // 2, 2 * _COPIES + DISTRIBUTION_PARAMETERS + _DIRECTIONS
        )

    def forward(self, contexts: Contexts) -> InContextOutput:
        windows, targets, examples = contexts.windows, contexts.targets, contexts.examples
        states = self.encode_windows(windows)
        unconditioned = self.predict_unconditioned(windows, states)
        zero_shot = unconditioned.take(targets)
        if not examples.shape[1]:
            return InContextOutput(unconditioned, zero_shot, contexts.visible.float(), windows.outcome)

        expected = unconditioned.detach().clamp_min(windows.floor)
        imputed = expected.median[windows.source_windows] * windows.source_scale + windows.source_shift
        in_horizon = torch.arange(imputed.shape[1], device=imputed.device) < windows.horizons
        outcome = torch.where((windows.source_windows[:, None] >= 0) & in_horizon, imputed, windows.outcome)
        spread = 0.4 * expected.interval_width + 0.05 * windows.noise
        known, modes = ~outcome.isnan(), _encode_outcomes(outcome.nan_to_num(), expected.median, spread, windows)
        modes = modes * known[..., None]
        candidate_offsets = soft_clip((windows.forecasts - expected.median[..., None]) / spread[..., None], 2)
        candidate_scores = _score_candidates(candidate_offsets, modes[..., 0], known)
        separators = self.encode_separators(states, modes, known, candidate_scores, windows.horizons)

        pair_features = F.silu(_apply_over_examples(self.pair_embedding, contexts.pair_features))
        mask_bias = (contexts.visible.logical_not() * -1e4)[:, None]
        all_biases = rearrange(4 * _apply_over_examples(self.biases, pair_features).float(), "b q h m -> b h q m")
        *biases, copy_bias = all_biases.split([self.config.heads] * len(self.attention) + [COPY_HEADS], 1)
        x = states[targets]
        for layer, bias in zip(self.attention, biases, strict=True):
            x = layer(x, separators, examples, bias + mask_bias)

        query = rearrange(self.copy_query(rms_normalize(x)).float(), "b q (h d) -> b h q d", h=COPY_HEADS)
        keys = rearrange(self.copy_key(separators)[examples], "b m (h d) -> b h d m", h=COPY_HEADS)
        weights = (query[..., 1:] @ keys / 4 + copy_bias * query[..., :1].tanh().exp() + mask_bias).softmax(-1)
        weights = weights.transpose(1, 2)  # [b, q, h, m]
        concentration = weights.square().sum(-1, keepdim=True).clamp(min=0.01).log() / 2
        x = x + self.pair_projection(torch.cat([weights @ pair_features.mT, concentration], -1).flatten(-2))

        target_modes = _encode_outcomes(expected.median, expected.median, spread, windows)[targets]
        shifts, dispersion = _copy_outcomes(weights, modes[examples], known[examples], target_modes)
        preferred = (weights.flatten(1, 2) @ candidate_scores[examples]).unflatten(1, (-1, COPY_HEADS))
        directions = torch.cat(
            [candidate_offsets[targets], candidate_offsets[targets] @ preferred.mT * (8 / CANDIDATES)], -1
        )
        conditioned, copy_weights = self.predict_conditioned(
            contexts, x, expected.median[targets], spread[targets], shifts, dispersion, directions
        )
        has_examples = contexts.visible.any(-1)[..., None]
        conditioned = Prediction(
            conditioned.deciles.where(has_examples[..., None], zero_shot.deciles),
            conditioned.mean.where(has_examples, zero_shot.mean),
        )
        return InContextOutput(
            unconditioned, conditioned, (copy_weights[..., None] * weights).sum(2).detach() * contexts.visible, outcome
        )

    def encode_windows(self, windows: Windows) -> Tensor:
        """Return the state of each window's last token."""
        summary, scope = self.summary_embedding(windows.summary), AttentionScope(windows.token_counts)
        x = self.embed(windows.patches).float() + self.position_embedding[windows.positions]
        x = x.index_add(0, windows.last_tokens, summary.float())
        for layer in self.layers:
            x = layer(x, None, scope, windows.last_tokens if layer is self.layers[-1] else None)
        return self.feed_forward(x)

    def predict_unconditioned(self, windows: Windows, states: Tensor) -> Prediction:
        """Mix the classical forecasts, and add an optional trend and a correction."""
        forecasts, level = windows.forecasts, windows.level
        candidate_offsets = soft_clip((forecasts - forecasts[..., :1]) / windows.noise[..., None], 4)
        outputs = self.unconditioned_head(states, torch.cat([candidate_offsets, windows.step_features], -1))
        logits, slope, growth, parameters = outputs.split(
            [CANDIDATES, SLOPES + 1, SLOPES + 1, DISTRIBUTION_PARAMETERS], -1
        )
        steps = torch.arange(1, forecasts.shape[1] + 1, device=states.device)
        center = ((2 * logits).softmax(-1) * forecasts).sum(-1)
        growth = (_mix_with_zero(growth, windows.growths[:, None]) * steps).clamp(-8, 6)
        center = (
            center + (center + level).relu() * growth.expm1() + _mix_with_zero(slope, windows.slopes[:, None]) * steps
        )
        return build_prediction(center, windows.noise * steps**0.2, parameters, windows.floor, windows.noise)

    def encode_separators(
        self, states: Tensor, modes: Tensor, known: Tensor, candidate_scores: Tensor, horizons: Tensor
    ) -> Tensor:
        x = states + self.separator
        if self.config.reads_outcome:
            outcome_inputs = torch.stack([modes[..., 0], soft_clip(modes[..., 4], 3), known], -1).flatten(1)
            weight = self.outcome_embedding.weight[:, : outcome_inputs.shape[1]]
            x = x + F.linear(outcome_inputs * (32 / horizons).sqrt(), weight, self.outcome_embedding.bias)
            x = x + (self.score_embedding(candidate_scores))
        return rms_normalize(self.separator_feed_forward(x))

    def predict_conditioned(
        self,
        contexts: Contexts,
        x: Tensor,
        median: Tensor,
        spread: Tensor,
        shifts: Tensor,
        dispersion: Tensor,
        directions: Tensor,
    ) -> tuple[Prediction, Tensor]:
        """Shift the unconditioned forecast toward the copied outcomes. Also return the weight of each copy head."""
        windows, targets = contexts.windows, contexts.targets
        level, recent_deviation, floor, noise = (
            getattr(windows, name)[targets] for name in ("level", "recent_deviation", "floor", "noise")
        )
        height = (median + level).maximum(1e-3 * level)
        linear = (
            shifts[..., :_LINEAR_COPY_MODES]
            * torch.stack([spread, recent_deviation.expand_as(spread)], -1)[..., None, :]
        )
        scaled = shifts[..., _LINEAR_COPY_MODES:].clamp(-9, 7).expm1() * height[..., None, None]
        copy_shifts = torch.cat([linear, scaled], -1).flatten(-2)
        relative_shifts = (copy_shifts / spread[..., None]).asinh()
        features = torch.stack([(spread / noise).log(), (spread / height).log().clamp(-6, 3) / 2], -1)
        outputs = self.conditioned_head(
            x, torch.cat([relative_shifts, dispersion, windows.step_features[targets], features, directions], -1)
        )
        logits, gates, parameters, direction_weights = outputs.split(
            [_COPIES, _COPIES, DISTRIBUTION_PARAMETERS, _DIRECTIONS], -1
        )
        # A distant copy starts with a low score, or it would dominate the mixture.
        copy_weights = F.pad(3 * logits - 4 - relative_shifts.detach().abs() / 2, (0, 1)).softmax(-1)[..., :-1]
        center = median + (copy_weights * copy_shifts).sum(-1)
        # The interval scales with the level. Near zero it is wider than the level, so the factor is limited.
        new_level = center.detach() + level
        scale = spread * (new_level / height).minimum(1 + (new_level - height).relu() / spread).clamp(1e-3, 1e3) ** 0.7
        extra_shift = 0.1 * (gates * soft_clip(relative_shifts, 2)).sum(-1)
        candidate_bias, head_bias = (direction_weights * directions).split([CANDIDATES, COPY_HEADS], -1)
        extra_shift = extra_shift + 0.03 * candidate_bias.sum(-1) + 0.15 * head_bias.sum(-1)
        by_head = copy_weights.mean(-2).unflatten(-1, (COPY_HEADS, _COPY_MODES)).sum(-1)
        head_weights = by_head / by_head.sum(-1, keepdim=True).clamp(min=1e-20)
        return build_prediction(center, scale, parameters, floor, noise, extra_shift), head_weights


def _apply_over_examples(layer: nn.Linear, x: Tensor) -> Tensor:
    """Apply `layer` to [b, q, inputs, m]. The examples remain the last axis, as attention needs."""
    weight = layer.weight.expand(x.shape[0] * x.shape[1], -1, -1)
    return torch.baddbmm(layer.bias[:, None], weight, x.flatten(0, 1)).unflatten(0, x.shape[:2])


def _encode_outcomes(values: Tensor, median: Tensor, spread: Tensor, windows: Windows) -> Tensor:
    """Return [n, s, _COPY_MODES]: `values` as forecast errors, as changes from a recent level, and unchanged."""

    def to_log(x: Tensor) -> Tensor:
        return (x / windows.level).clamp(min=-0.9999).log1p()

    log_values = to_log(values)
    modes = [
        soft_clip((values - median) / spread, 4),
        soft_clip((values - windows.anchors[:, 1:2]) / windows.recent_deviation, 60),
        (log_values - to_log(median)).clamp(-4, 4),
        *((log_values - anchor).clamp(-8, 8) for anchor in to_log(windows.anchors).split(1, -1)),
        log_values + windows.log_size,
    ]
    return torch.stack(modes, -1)


def _score_candidates(candidate_offsets: Tensor, errors: Tensor, known: Tensor) -> Tensor:
    """Return [n, CANDIDATES] in [-1, 1]: the correlation of each candidate's offset with the forecast errors."""
    with torch.autocast(candidate_offsets.device.type, enabled=False):
        shares = (known / known.sum(1, keepdim=True).clamp(min=1))[:, None]
        covariance = (shares * (2 * errors[:, None]).tanh()) @ candidate_offsets
        return (covariance * (shares @ candidate_offsets.square() + 0.05).rsqrt())[:, 0]


def _copy_outcomes(weights: Tensor, modes: Tensor, known: Tensor, target_modes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each head's mean outcome minus `target_modes`, [b, q, s, h, _COPY_MODES], and the outcomes' dispersion."""
    with torch.autocast(weights.device.type, enabled=False):
        compared = modes[..., 0:5:4]  # errors, and changes from the recent mean
        values = torch.cat([modes, compared.square(), known[..., None]], -1)
        sums = weights.flatten(1, 2).float() @ values.flatten(2)
        sums = rearrange(sums, "b (q h) (s c) -> b q s h c", h=COPY_HEADS, s=modes.shape[2])
        mass = sums[..., -1:]
        shifts = (sums[..., :_COPY_MODES] - mass * target_modes[..., None, :]) / (mass + 1e-3)
        variance = (
            (sums[..., _COPY_MODES:-1] / (mass + 1e-5) - (sums[..., 0:5:4] / (mass + 1e-5)).square()).detach().relu()
        )
        return shifts, torch.cat([(variance + 1e-4).log() / 3, mass], -1).flatten(-2)


def _mix_with_zero(scores: Tensor, options: Tensor) -> Tensor:
    """Mix `options` and zero, which has the highest initial score. The factor 1.2 allows slight extrapolation."""
    # A softmax over a short last axis is many times slower than one over the first.
    scores = 2 * scores.movedim(-1, 0).contiguous()
    scores[-1] += 3
    return 1.2 * (scores.softmax(0)[:-1] * options.movedim(-1, 0)).sum(0)


@dataclass(frozen=True)
class ModelOutput:
    forecast: Prediction  # of the targets, [b, q, ...], each in its own window's units
    in_context: InContextOutput


class Model(ForecastModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # the base supplies none of these weights
            self.in_context = InContextDecoder(config.in_context) if config.in_context else None
            self.join = FusionHead() if config.in_context else None

    def forward(self, contexts: Contexts, base_deciles: Tensor) -> ModelOutput:
        """`base_deciles` is [b, q, s, 9], NaN where TimesFM did not run."""
        assert self.in_context and self.join
        output, scales = self.in_context(contexts), get_scales(contexts)
        unconditioned = output.unconditioned.take(contexts.targets)
        conditioned = output.conditioned if contexts.examples.shape[1] else unconditioned
        forecast = restore_exact_zeros(
            self.join(base_deciles, unconditioned, conditioned, scales), conditioned, scales.floor
        )
        history = [
            getattr(contexts.windows, name)[contexts.targets] for name in ("floor", "rate", "zeros", "missed_sales")
        ]
        return ModelOutput(anchor_mean_to_rate(forecast, *history), output)


def get_scales(contexts: Contexts) -> Scales:
    windows = contexts.windows
    active = (contexts.visible & (windows.source_windows[contexts.examples] >= 0)[:, None]).sum(-1, keepdim=True)
    fields = {name: getattr(windows, name)[contexts.targets] for name in Scales._fields[:-1]}
    return Scales(**fields, active=active.float())
