"""Inputs that are computed and not learned: of tokens, of seasonal lags, and of pairs of windows.

All are tensor operations on a batch. NaN marks a missing value. The legend of shapes is in `icf.model.network`.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icf.model.config import PATCH_LENGTH
from icf.model.windows import Batch, Tokens

_COMMON_PERIODS = (1, 4, 7, 12, 13, 24, 48, 52)
TOKEN_FEATURES = 7 * PATCH_LENGTH + 13 + len(_COMMON_PERIODS)
LAG_FORECASTS, DRIFTS = 9, 2
LAG_FEATURES = 3 * LAG_FORECASTS
DATE_FEATURES, PAIR_FEATURES = 15, 28  # the features of dates, ages and sizes come first
_BACKTEST_STEPS = 8


class TokenStatistics(NamedTuple):
    """[t, 1] each, of a token's window up to the end of its patch."""

    value_count: Tensor
    mean: Tensor
    scale: Tensor
    has_scale: Tensor  # false while the window is empty or all zero; `scale` is then 1
    is_signed: Tensor  # a negative value has been seen
    roughness: Tensor  # the patch's mean absolute change; this and the next two are normalized
    patch_mean: Tensor
    last_value: Tensor


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis, which is kept. It is 0 where the mask is all false."""
    return values.where(mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def compute_token_features(history: Tensor, seasons: Tensor, tokens: Tokens) -> tuple[Tensor, TokenStatistics]:
    """[t, TOKEN_FEATURES]. Each token is normalized by the statistics of its own past, so it sees no later value."""
    steps = torch.arange(PATCH_LENGTH, device=history.device)
    recent = tokens.gather(history, torch.arange(-2 * PATCH_LENGTH, 0, device=history.device))
    patches, clipped = recent[:, PATCH_LENGTH:], _clip_outliers(recent)[:, PATCH_LENGTH:]
    observed = patches == patches
    count, mean, deviation = tokens.compute_statistics(clipped)
    # A few points cannot show how much a series varies, so a share of its level is added, less with each point.
    prior = 0.3 * mean.abs() / count.clamp(min=1)
    scale = torch.hypot(deviation, prior.minimum(30 * deviation).where(deviation > 0, prior))
    has_scale = scale > 0
    scale = scale.where(has_scale, 1)
    is_signed = tokens.accumulate((patches < 0).sum(1, keepdim=True)) > 0
    roughness = (clipped.diff().abs().nanmean(1, keepdim=True) / scale).nan_to_num()
    last_value = clipped.gather(1, (observed * steps).argmax(1, keepdim=True))
    levels = ((level - mean).div(scale).nan_to_num() for level in (clipped.nanmean(1, keepdim=True), last_value))
    statistics = TokenStatistics(count, mean, scale, has_scale, is_signed, roughness, *levels)

    short, long = seasons[tokens.windows].split(1, 1)
    period, long_lag = short.round().long(), _compute_long_lags(short, long, 1)
    # The patch one long season earlier, and what the next patch would be if either season repeated.
    lags = (steps - PATCH_LENGTH - long_lag, steps % long_lag - long_lag, steps % period - period)
    lagged = [tokens.gather(history, offsets) for offsets in lags]
    size = compute_masked_mean(clipped.abs(), observed).clamp(min=1e-30)
    has_previous = (tokens.positions > 0)[:, None] & has_scale.roll(1, 0)
    features = [
        *(2 * ((part - mean) / (2 * scale)).asinh() for part in (patches, *lagged)),
        (recent.diff()[:, -PATCH_LENGTH:] / (scale * (roughness + 1e-3))).asinh(),
        (patches / size + 0.01).log().where(~is_signed, 0),
        ~observed,
        *(part.isnan().float().mean(1, keepdim=True) for part in lagged),
        count.log1p() / 3,
        (mean / scale).asinh() / 2,
        (roughness + 1e-3).log() / 2,
        is_signed,
        deviation == 0,
        compute_masked_mean((patches == 0).float(), observed),
        (scale / scale.roll(1, 0)).log().clamp(-3, 3).where(has_previous, 0),
        ((mean - mean.roll(1, 0)) / scale).clamp(-3, 3).where(has_previous, 0),
        short.log() / 2,
        long.log() / 3,
        *(period == common for common in _COMMON_PERIODS),
    ]
    return torch.cat([part.float() for part in features], 1).nan_to_num().clamp(-12, 12), statistics


def _clip_outliers(rows: Tensor) -> Tensor:
    """For the statistics only: one outlier must not flatten the other values. The network still sees it."""
    high = rows.nan_to_num(-torch.inf).topk(2).values[:, 1:]
    low = rows.nan_to_num(torch.inf).topk(2, largest=False).values[:, 1:]
    has_range = ((rows == rows).sum(1, keepdim=True) >= 8) & (high > low)
    return rows.clamp(3 * low - 2 * high, 3 * high - 2 * low).where(has_range, rows)


def _compute_long_lags(short: Tensor, long: Tensor, orders: Tensor | int) -> Tensor:
    """Whole long seasons, moved to the same phase of the short one: 364 days, 728 days..."""
    step = short.round().where(long > short, 1)
    return ((orders * long / step).round() * step).long()


def compute_lag_forecasts(history: Tensor, zero: Tensor, seasons: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
    """Seasonal naive forecasts [w, h, LAG_FORECASTS] and drifts [w, h, DRIFTS] of a normalized `history`.

    `zero` [w, 1] is where the value 0 lies. A forecast is NaN where the history is too short for it.
    """
    width, steps = history.shape[1], torch.arange(horizon, device=history.device)
    totals = F.pad(history.nan_to_num().cumsum(1, dtype=torch.float64), (1, 0))
    counts = F.pad((history == history).cumsum(1, dtype=torch.int32), (1, 0))

    def compute_levels(lags: Tensor, span: Tensor) -> Tensor:
        stop, start = (width - lags).clamp(min=0), (width - lags - span).clamp(min=0)
        total, count = (sums.gather(1, stop) - sums.gather(1, start) for sums in (totals, counts))
        return (total.float() / count).where(2 * count > span, torch.nan)[..., None]

    def gather_seasons(lags: Tensor) -> Tensor:
        columns = width - lags[..., None] + (steps % lags[:, :1])[:, None]
        return history.gather(1, columns.clamp(0, width - 1).flatten(1)).view_as(columns).where(columns >= 0, torch.nan)

    def rescale(values: Tensor, old_level: Tensor, new_level: Tensor) -> Tensor:
        return zero + (new_level - zero) * ((values - zero) / (old_level - zero).clamp(min=1e-2)).clamp(0, 20)

    (short, long), zero = seasons.split(1, 1), zero[..., None]
    period, orders = short.round().long(), torch.arange(1, 9, device=history.device)
    cycles, levels = gather_seasons(orders * period), compute_levels((orders - 1) * period, period)
    shifted, count = cycles - levels + levels[:, :1], (cycles == cycles).sum(1)
    extremes = cycles.nan_to_num(-torch.inf).amax(1) + cycles.nan_to_num(torch.inf).amin(1)
    long_lags = _compute_long_lags(short, long, orders[:3])
    span = (2 * period).where(long > short, (period // 4).clamp(min=1))
    years, year_levels = gather_seasons(long_lags), compute_levels(long_lags, span)
    level = compute_levels(torch.zeros_like(period), span)
    forecasts = [
        history[:, -1:].expand(-1, horizon),
        cycles[:, 0],
        ((cycles.nansum(1) - extremes) / (count - 2)).where(count > 2, cycles.nanmean(1)),
        shifted[:, :3].nanmean(1),
        shifted.nanmean(1),
        rescale(cycles[:, :5], levels[:, :5], levels[:, :1]).nanmean(1),
        years[:, 0],
        (years - year_levels + level).nanmean(1),
        rescale(years, year_levels, level).nanmean(1),
    ]
    slopes = -levels[..., 0].diff() / period
    distances = steps[:, None] + (1 + period[..., None]) / 2
    drifts = torch.stack([slopes[:, 0], slopes.nanmean(1)], -1).nan_to_num()[:, None] * distances
    return torch.stack(forecasts, -1).clamp(-1e4, 1e4), drifts


def compute_lag_errors(history: Tensor, zero: Tensor, seasons: Tensor, spread: Tensor) -> Tensor:
    """[w, LAG_FEATURES]: how each lag forecast did on the last steps of the history, in units of `spread`."""
    forecasts, _ = compute_lag_forecasts(history[:, :-_BACKTEST_STEPS], zero, seasons, _BACKTEST_STEPS)
    errors = (forecasts - history[:, -_BACKTEST_STEPS:, None]) / spread[..., None]
    bias = errors.nanmean(1)
    return torch.cat([errors.abs().nanmean(1).asinh(), bias.asinh(), bias.isnan().float()], 1).nan_to_num()


def compute_pair_features(batch: Batch, recent: Tensor, logs: Tensor, target_sizes: Tensor, sizes: Tensor) -> Tensor:
    """[b, q, m, PAIR_FEATURES]: how each example relates to each target, by date, age, size and history.

    `recent` and `logs` [w, 64] are the last values, normalized and on a log scale. The sizes are log levels,
    of the targets [b, q, 1] and of all windows [w].
    """

    def subtract_pairs(values: Tensor) -> Tensor:
        return (values[batch.targets][:, :, None] - values[batch.examples][:, None]).float()

    def compare_pairs(rows: Tensor) -> list[Tensor]:
        return _compare_rows(rows[batch.targets], rows[batch.examples])

    lag, ages = subtract_pairs(batch.dates).clamp(min=0), subtract_pairs(batch.ages.log1p())
    horizon, (short, long) = batch.horizons[batch.targets][..., None], batch.seasons[batch.targets].split(1, -1)
    short_phase, long_phase = (((lag / period + 0.5) % 1 - 0.5).abs() * period for period in (short, long))
    size_gap = (target_sizes - sizes[batch.examples][:, None]).clamp(-30, 30)
    similarities = [*compare_pairs(logs[:, -PATCH_LENGTH:]), *compare_pairs(recent), *compare_pairs(recent.diff())]
    # Where an example's series is running, it can also be compared with the target on the target's own dates.
    columns = batch.running_columns.clamp(min=0)[:, None].expand_as(lag)
    is_running = (batch.running_columns >= 0)[:, None] & batch.visible.gather(2, columns)
    features = [
        subtract_pairs(batch.series) == 0,
        lag == 0,
        ages == 0,
        1 / (1 + long_phase),
        short_phase < 0.5,
        (lag / horizon).log1p() / 2,
        (lag / long).log1p() / 2,
        (2 * math.pi * lag / long).cos(),
        ages.asinh(),
        subtract_pairs(batch.history_lengths.log1p()).abs().asinh(),
        size_gap.abs().log1p(),
        size_gap.asinh() / 2,
        batch.outcome_lengths[batch.examples][:, None] / horizon,
        batch.is_launched[batch.examples][:, None],
        is_running,
        *similarities,
        *compare_pairs(logs[:, -6:]),
        *(feature.gather(2, columns) * is_running for feature in similarities[:5]),
    ]
    return torch.stack([feature.float().expand_as(lag) for feature in features]).movedim(0, -1).contiguous()


def _compare_rows(left: Tensor, right: Tensor) -> list[Tensor]:
    """The correlation and the log distance [b, q, m] of [b, q, k] and [b, m, k], over the columns that both have."""
    left_mask, right_mask = (left == left).float(), (right == right).float().mT
    left, right = ((rows - rows.nanmean(-1, keepdim=True)).nan_to_num().clamp(-50, 50) for rows in (left, right))
    right, count = right.mT, (left_mask @ right_mask).clamp(min=1)
    left_mean, right_mean = left @ right_mask / count, left_mask @ right / count
    left_variance = (left.square() @ right_mask / count - left_mean.square()).relu()
    right_variance = (left_mask @ right.square() / count - right_mean.square()).relu()
    covariance, reliability = left @ right / count - left_mean * right_mean, (count - 1) / (count + 1)
    correlation = (covariance * ((left_variance + 1e-5) * (right_variance + 1e-5)).rsqrt()).clamp(-1, 1)
    distance = (left_variance + right_variance - 2 * covariance).relu() / (left_variance + 1e-4)
    return [(0.99 * correlation).atanh() * reliability, (distance + 0.003).log() * reliability / 3]
