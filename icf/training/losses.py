"""The causal next-patch loss: every token predicts its next 128 points, and every window its own horizon.

Errors are measured in the forecast's own spread, so that easy and hard series count alike. That unit never
depends on the outcome, which would bias the quantiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icf.core.distribution import QUANTILE_LEVELS
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH
from icf.model.features import TokenStatistics, compute_masked_mean
from icf.model.icf_model import BlockScope, ICFModel
from icf.model.network import HIGH, LOW, MEDIAN, BaseOutput, Network, Prediction, get_floor
from icf.model.windows import MAX_TOKENS, Batch, ScaledWindows, Tokens
from icf.training.episodes import TrainingBatch

_MIN_BASE_HISTORY = 16


def compute_quantile_loss(quantiles: Tensor, outcome: Tensor, floor: Tensor, is_zero: Tensor, unit: Tensor) -> Tensor:
    """The pinball loss [..., h] in `unit`s. The median is the point forecast, so it counts three times.

    An outcome of zero is moved below the floor. Quantiles commute with that, so they come out as exact zeros.
    """
    indices = torch.arange(len(QUANTILE_LEVELS), device=quantiles.device)
    levels = sum(level * (indices == index) for index, level in enumerate(QUANTILE_LEVELS))  # no copy to the device
    errors = outcome.nan_to_num().where(~is_zero, floor - 0.1 * unit - 0.03)[..., None] - quantiles
    # A far tail has a unit of its own, which bounds its gradient.
    units = (0.5 * (quantiles - quantiles[..., MEDIAN, None]).detach().abs()).maximum(unit[..., None])
    return (errors * (levels - (errors < 0).float()) / units * (1 + 2 * (indices == MEDIAN))).sum(-1) / 11


def compute_token_loss(
    network: Network,
    states: Tensor,
    statistics: TokenStatistics,
    future: Tensor,
    teacher: Tensor,
    teacher_weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """The loss on what followed each token, and the distance from TimesFM's deciles for the first tokens."""
    quantiles = network.predict_next_patch(states, statistics, future.shape[1])
    outcome, spread = (
        (future - statistics.mean) / statistics.scale,
        (quantiles[..., HIGH] - quantiles[..., LOW]).detach(),
    )
    unit = 0.7 * spread + 0.3 * spread[:, :16].mean(1, keepdim=True) + 0.15 * statistics.roughness + 0.003
    step_weights = 1 / (1 + torch.arange(future.shape[1], device=future.device) / 12)
    weights = step_weights * (future == future) * statistics.has_scale
    is_zero = (future <= 0) & ~statistics.is_signed
    losses = compute_quantile_loss(quantiles, outcome.clamp(-1e4, 1e4), get_floor(statistics), is_zero, unit)
    loss = (_cap_value(losses) * weights).sum() / weights.sum().clamp(min=1)

    count = len(teacher)
    teacher = ((teacher - statistics.mean[:count, None]) / statistics.scale[:count, None]).clamp(-1e3, 1e3)
    floor = get_floor(statistics)[:count, None]
    gaps = (quantiles[:count, :, LOW : HIGH + 1].maximum(floor) - teacher.maximum(floor)) / unit[:count, :, None]
    weights = step_weights * teacher_weights
    return loss, (0.25 * (4 * gaps.square()).log1p().mean(-1) * weights).sum() / weights.sum().clamp(min=1)


@cache
def _compile_token_loss() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(compute_token_loss, dynamic=False)


def compute_forecast_loss(
    prediction: Prediction, outcome: Tensor, floor: Tensor, is_zero: Tensor, spread: Tensor, noise: Tensor, peak: Tensor
) -> Tensor:
    """[..., 1]: each window's loss. `noise` is the least unit, and `peak` the largest value of its history."""
    known = outcome == outcome
    unit = 0.6 * compute_masked_mean(spread, known) + 0.4 * spread + noise
    losses = compute_quantile_loss(prediction.quantiles, outcome, floor, is_zero, unit)
    # A rare sale lies many deviations out. Clipping its error would bias the mean, so the unit allows for it.
    quantiles = prediction.quantiles.detach().maximum(floor[..., None])
    deviation = 0.25 * (quantiles[..., -1] - quantiles[..., 0]) + 0.03 * (peak - quantiles[..., MEDIAN]).relu() + noise
    errors = (prediction.mean - outcome.nan_to_num()) / deviation
    mean_losses = F.huber_loss(errors, torch.zeros_like(errors), "none", delta=25) * (errors.abs() < 100)
    return compute_masked_mean(_cap_value(losses + 0.02 * mean_losses), known)


def _cap_value(losses: Tensor) -> Tensor:
    """The gradient is unchanged, but one outlier no longer hides the trend in the log."""
    return losses - (losses - 10).relu().detach()


@dataclass
class PretrainingLoss:
    sample_batch: Callable[[np.random.Generator], TrainingBatch]
    distillation: float = 0  # the weight of TimesFM's forecasts as labels
    base_share: float = 0.5  # of the tokens, which TimesFM reads; the others train the small size
    token_steps: int = OUTPUT_LENGTH
    is_compiled: bool = False

    def __call__(self, model: ICFModel, training_batch: TrainingBatch) -> Tensor:
        terms = self.compute_terms(model, training_batch)
        return (
            terms["token"] + self.distillation * terms["distillation"] + 0.4 * terms["zero_shot"] + terms["in_context"]
        )

    def compute_terms(self, model: ICFModel, training_batch: TrainingBatch) -> dict[str, Tensor]:
        batch, device = training_batch.inputs.to(model.device), model.device
        arrays = (training_batch.future_lengths, training_batch.weights, training_batch.is_target)
        future_lengths, weights, is_target = (torch.from_numpy(array).to(device) for array in arrays)
        windows = ScaledWindows.from_batch(batch)
        tokens = Tokens.from_counts(batch.token_counts, batch.token_count, batch.history_width)
        base, teacher, teacher_weights = self.run_teacher(model, batch, windows, tokens)
        output = model.network(batch, windows, tokens, base)

        raw = batch.read_values(0, OUTPUT_LENGTH, future_lengths)
        future = ((raw - windows.offset) / windows.unit).clamp(-1e9, 1e9).float()
        token_future = tokens.gather(
            torch.cat([windows.history, future], 1), torch.arange(self.token_steps, device=device)
        )
        token_loss, distillation = (_compile_token_loss() if self.is_compiled else compute_token_loss)(
            model.network, output.token_states, output.token_statistics, token_future, teacher, teacher_weights
        )

        encoded, statistics, targets = output.encoded, output.encoded.statistics, batch.targets
        in_horizon = torch.arange(batch.horizon, device=device) < batch.horizons[:, None]
        raw, future = (part[:, : batch.horizon].where(in_horizon, torch.nan) for part in (raw, future))
        floor, is_zero, spread = get_floor(statistics), (future <= 0) & ~statistics.is_signed, encoded.zero_shot.spread
        noise = (0.15 * statistics.roughness + 0.005).where(statistics.has_scale, 0.1)
        peak = encoded.history.nan_to_num().amax(1, keepdim=True)
        outcome = ((future - statistics.mean) / statistics.scale).clamp(-1e4, 1e4)
        zero_shot = compute_forecast_loss(encoded.zero_shot, outcome, floor, is_zero, spread, noise, peak)
        is_scored = statistics.has_scale & (outcome == outcome).any(1, keepdim=True)

        outcome = (
            ((raw[targets] - output.location) / output.scale)
            .clamp(-1e4, 1e4)
            .float()
            .where(output.scale > 0, torch.nan)
        )
        spread = (output.prediction.spread * spread[targets].where(statistics.has_scale[targets], 1)).sqrt()
        floor, is_zero, noise, peak = (part[targets] for part in (floor, is_zero, noise, peak))
        in_context = compute_forecast_loss(output.prediction, outcome, floor, is_zero, spread, noise, peak)[..., 0]
        weights = weights * (outcome == outcome).any(-1)

        # Unlike the losses, this compares across runs: its unit depends on the data alone.
        with torch.no_grad():
            errors = (output.prediction.quantiles[..., MEDIAN].maximum(floor) - outcome).abs() / (noise + 0.01)
            errors = (compute_masked_mean(errors, outcome == outcome)[..., 0] + 0.3).log()
        return {
            "token": token_loss,
            "distillation": distillation,
            "zero_shot": (zero_shot * is_scored).sum() / is_scored.sum().clamp(min=1),
            "in_context": (in_context * weights).sum() / weights.sum().clamp(min=1e-6),
            "validation": (errors * weights * is_target).sum() / (weights * is_target).sum().clamp(min=1e-6),
        }

    def run_teacher(
        self, model: ICFModel, batch: Batch, windows: ScaledWindows, tokens: Tokens
    ) -> tuple[BaseOutput | None, Tensor, Tensor]:
        """TimesFM on the first tokens: the full size's input, then its deciles and their weights as labels."""
        count = int(batch.token_count * self.base_share) // MAX_TOKENS * MAX_TOKENS
        if not (model.decoder and count):
            return None, windows.history.new_zeros(0, self.token_steps, 9), windows.history.new_zeros(0, 1)
        mask, selected = tokens.mask[: count // MAX_TOKENS], torch.arange(count, device=model.device)
        first = Tokens(tokens.windows[:count], tokens.positions[:count], tokens.stops[:count], tokens.last, mask)
        states, deciles = model.run_base(windows.history, first, BlockScope(mask), selected, OUTPUT_LENGTH)
        last, is_observed = tokens.last.clamp(max=count - 1), windows.history == windows.history
        is_read = (tokens.last < count) & (batch.history_lengths >= _MIN_BASE_HISTORY) & is_observed[:, -1]
        # TimesFM is a poor teacher on short histories, and after a gap that was filled for it.
        counts = first.accumulate(
            first.gather(windows.history, selected[:PATCH_LENGTH] - PATCH_LENGTH).isfinite().sum(1, keepdim=True)
        )
        weights = (counts / 48).clamp(max=1).square() * is_observed[first.windows, first.stops - 1][:, None]
        last = last[batch.targets]
        return (
            BaseOutput(states[last], deciles[last, : batch.horizon], is_read[batch.targets]),
            deciles[:, : self.token_steps],
            weights,
        )
