"""The output heads, which predict deciles and a mean for each step, and the fusion of both decoders' outputs."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icf.core.metrics import MEDIAN_INDEX
from icf.model.config import OUTPUT_LENGTH
from icf.model.linear import Projection, create_zero_linear

DISTRIBUTION_PARAMETERS = 12  # log scale, shift, two for the mean, and eight decile spacings
_LATENT = 6  # outputs of the 128-step MLP for each step
_MAX_LOG_RATE_RATIO = 1.6  # a log ratio; a mean further than this from the past rate is left unchanged
_MISSED_SALES = 6
_ZERO_TOLERANCE = 0.04  # as a share of the 80% interval


class Prediction(NamedTuple):
    deciles: Tensor  # [..., s, 9]
    mean: Tensor  # [..., s]

    @property
    def median(self) -> Tensor:
        return self.deciles[..., MEDIAN_INDEX]

    @property
    def interval_width(self) -> Tensor:
        return self.deciles[..., -1] - self.deciles[..., 0]

    def take(self, rows: Tensor) -> Prediction:
        return Prediction(self.deciles[rows], self.mean[rows])

    def detach(self) -> Prediction:
        return Prediction(self.deciles.detach(), self.mean.detach())

    def clamp_min(self, floor: Tensor) -> Prediction:
        return Prediction(self.deciles.maximum(floor[..., None]), self.mean.maximum(floor))


def compute_pinball_loss(deciles: Tensor, outcome: Tensor) -> Tensor:
    """Return the mean over the deciles. A NaN outcome has zero loss."""
    error, levels = outcome.nan_to_num()[..., None] - deciles, torch.arange(1, 10, device=deciles.device) / 10
    return torch.maximum(levels * error, (levels - 1) * error).mean(-1) * ~outcome.isnan()


def soft_clip(x: Tensor, limit: float) -> Tensor:
    return x * (x * x).mul_(limit**-2).add_(1).rsqrt()


def build_prediction(
    center: Tensor, scale: Tensor, parameters: Tensor, floor: Tensor, noise: Tensor, extra_shift: Tensor | float = 0
) -> Prediction:
    """Build a distribution near `center`. Its shift is relative to its width, so a narrow one is located precisely."""
    log_scale, shift, skew, rare_event = parameters[..., :4].unbind(-1)
    width = scale * (2 * log_scale).clamp(-8, 6).exp()
    offsets = F.pad(0.4 * parameters[..., 4:].clamp(-8, 5).exp().cumsum(-1), (1, 0))
    median = center + width.detach() * (0.5 * shift + extra_shift)
    deciles = median[..., None] + width[..., None] * (offsets - offsets[..., MEDIAN_INDEX, None])
    # Sales with a probability below 0.1 appear in no decile, but do in the mean.
    floored_mean = deciles.detach().maximum(floor[..., None]).mean(-1)
    interval_width = (deciles[..., -1] - deciles[..., 0]).detach()
    return Prediction(
        deciles, floored_mean + 0.2 * interval_width * skew + noise * (2 * rare_event - 3).clamp(max=2).exp()
    )


class StepHead(nn.Module):
    """The 128-step output MLP, followed by a small MLP over each step's own inputs."""

    def __init__(self, width: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.expand = Projection(width, width, silu=True)
        self.step_projection = nn.Linear(width, OUTPUT_LENGTH * _LATENT)
        self.bias_projection = nn.Linear(width, 2 * hidden)
        self.first = Projection(inputs + _LATENT, hidden, bias=True)
        self.second = Projection(hidden, hidden, bias=True)
        self.output = create_zero_linear(hidden, outputs)

    def forward(self, state: Tensor, inputs: Tensor) -> Tensor:
        state, rows = self.expand(rms_normalize(state)).float(), inputs.shape[-2] * _LATENT
        latent = F.linear(state, self.step_projection.weight[:rows], self.step_projection.bias[:rows])
        latent = latent.unflatten(-1, (-1, _LATENT))
        hidden = self.first(torch.cat([inputs.to(latent.dtype), latent], -1))
        first_bias, second_bias = self.bias_projection(state).to(hidden.dtype)[..., None, :].chunk(2, -1)
        hidden = F.silu(hidden.add_(first_bias))
        return self.output(F.silu(self.second(hidden).add_(second_bias)).add_(hidden).float()).float()


def rms_normalize(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def create_mlp(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class Scales(NamedTuple):
    """Of each target, [b, q, 1]. All but the last are as in `Windows`."""

    floor: Tensor
    points: Tensor
    noise: Tensor
    level: Tensor
    short_season: Tensor
    long_season: Tensor
    active: Tensor  # the number of visible active series


class FusionHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = create_mlp(21, 32, 32), create_zero_linear(32, 4)

    def forward(
        self, base_deciles: Tensor, unconditioned: Prediction, conditioned: Prediction, scales: Scales
    ) -> Prediction:
        """`base_deciles` are TimesFM's. Where they are NaN, the unconditioned forecast replaces them."""
        missing = base_deciles[..., MEDIAN_INDEX].isnan()
        base = Prediction(torch.where(missing[..., None], unconditioned.deciles, base_deciles), unconditioned.mean)
        unconditioned, conditioned, base = (
            prediction.clamp_min(scales.floor) for prediction in (unconditioned, conditioned, base)
        )
        width, example_effect = conditioned.interval_width, conditioned.median - unconditioned.median
        unit = base.interval_width + width + 1e-4
        differences = (example_effect, conditioned.median - base.median, unconditioned.median - base.median)
        log_width_ratios = [
            ((width + 0.01 * unit) / (other.interval_width + 0.01 * unit)).log() for other in (base, unconditioned)
        ]
        comparisons = torch.stack(
            [*((difference.abs() / unit * 5).log1p() for difference in differences), *log_width_ratios], -1
        )
        features = [
            missing.float(),
            (5 * example_effect / unit).tanh() * (5 * differences[2] / unit).tanh(),
            torch.arange(1, unit.shape[-1] + 1, device=unit.device).log() / 2 - 1,
            scales.points.log() / 2 - 2,
            scales.noise.log() / 2,
            scales.short_season.log() / 2,
            (scales.long_season / scales.short_season).log() / 2,
            (width / scales.noise + 0.05).log() / 2,
            (width / (conditioned.median + scales.level).clamp(min=0.01) + 0.01).log().clamp(max=2) / 2,
            (conditioned.deciles <= scales.floor[..., None]).float().mean(-1),
            16 / (4 + scales.active) - 1,
        ]
        mean_comparisons = comparisons.mean(-2, keepdim=True).expand_as(comparisons)
        inputs = torch.cat([comparisons, mean_comparisons, torch.stack(torch.broadcast_tensors(*features), -1)], -1)
        mix_logit, transfer_logit, above, below = self.output(F.silu(self.hidden(inputs))).float().split(1, -1)
        # The effect of the examples may apply to TimesFM's forecast too.
        shifted_base = base.deciles + transfer_logit.sigmoid() * example_effect[..., None]
        deciles = torch.lerp(
            shifted_base, conditioned.deciles, (2 * mix_logit - log_width_ratios[0][..., None]).sigmoid()
        )
        offsets = deciles - deciles[..., MEDIAN_INDEX, None]
        deciles = deciles + offsets * (torch.where(offsets > 0, above, below).tanh() / 2).expm1()
        deciles = deciles.maximum(scales.floor[..., None])
        return Prediction(deciles, conditioned.mean + (deciles - conditioned.deciles).mean(-1)).clamp_min(scales.floor)


def restore_exact_zeros(fused: Prediction, source: Prediction, floor: Tensor) -> Prediction:
    """Restore a decile that `source` puts at zero, if fusion raised it only slightly.

    Otherwise a step without sales would fall outside the interval.
    """
    floor = floor[..., None]
    is_near_zero = (source.deciles <= floor) & (
        fused.deciles - floor < _ZERO_TOLERANCE * fused.interval_width[..., None]
    )
    return Prediction(torch.where(is_near_zero, floor, fused.deciles), fused.mean)


def anchor_mean_to_rate(
    forecast: Prediction, floor: Tensor, rate: Tensor, zeros: Tensor, missed_sales: Tensor
) -> Prediction:
    """Scale the mean of intermittent demand to the history's `rate`, unless the forecast is far from that rate.

    A rare sale changes the loss too little for the head to learn its rate. The tensors are as in `Windows`.
    """
    height = forecast.mean - floor
    expected_zeros = (forecast.deciles <= floor[..., None]).float().mean((-2, -1))[..., None]
    log_ratio = ((rate - floor + 1e-6) / (height.mean(-1, keepdim=True) + 1e-6)).clamp(1e-3, 1e3).log()
    weight = (3 * zeros.minimum(expected_zeros) - 0.2).clamp(0, 1) * (-((log_ratio / _MAX_LOG_RATE_RATIO) ** 4)).exp()
    mean = forecast.mean + height * (weight * log_ratio).expm1()
    # For very rare sales, a mean near zero is replaced too, unless many expected sales have not occurred.
    rare_weight = ((zeros - 0.75) / 0.1).clamp(0, 1) * (-((missed_sales / _MISSED_SALES) ** 4)).exp() * (log_ratio > 0)
    return Prediction(forecast.deciles, torch.lerp(mean, rate, rare_weight))
