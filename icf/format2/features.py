"""The inputs of the in-context decoder, and the hand-made features among them.

A window is a series and a cutoff: its history lies before the cutoff, and its outcome after it. Values are normalized
by the window's recent level and unit, and NaN is unobserved. An active series has values up to the forecast origin.

Shapes: n windows, s steps, b contexts, and q targets and m examples in each context.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icf.format2.heads import soft_clip

MAX_PATCHES = 4  # the maximum number of tokens in a window
PATCH_CHANNELS = 4  # values, their mask, their differences, and their seasonally adjusted differences
SUMMARY_FEATURES, STEP_FEATURES, PAIR_FEATURES = 58, 14, 34
CANDIDATES, SLOPES, ANCHORS = 55, 5, 3
CYCLES, LOOKBACK = 4, 24  # the earlier seasons that are read, and the steps before the cutoff in each
_MAX_PERIOD = 128


@dataclass(frozen=True)
class Windows:
    patches: Tensor  # [tokens, PATCH_CHANNELS * PATCH_LENGTH], concatenated over windows
    positions: Tensor  # [tokens]: the number of patches between this one and the cutoff
    last_tokens: Tensor  # [n]
    token_counts: list[int]
    summary: Tensor  # [n, SUMMARY_FEATURES]: statistics of the history
    step_features: Tensor  # [n, s, STEP_FEATURES]
    forecasts: Tensor  # [n, s, CANDIDATES]: classical forecasts. The first is the default.
    slopes: Tensor  # [n, SLOPES]: change per step, over several spans
    growths: Tensor  # [n, SLOPES]: the same on a log scale
    anchors: Tensor  # [n, ANCHORS]: the last value, and two recent means
    points: Tensor  # [n, 1]: the number of observed values in the history
    short_season: Tensor  # [n, 1]: in steps
    long_season: Tensor
    rate: Tensor  # [n, 1]: the mean of the last few dozen values
    zeros: Tensor  # [n, 1]: the share of them that are zero
    missed_sales: Tensor  # [n, 1]: the expected number of sales since the last one, at the earlier rate
    noise: Tensor  # [n, 1]: the mean absolute change in one step
    recent_deviation: Tensor  # [n, 1]: the mean absolute deviation of the last patch
    floor: Tensor  # [n, 1]: zero in normalized units, or -_MAX_NORMALIZED if the series can be negative
    level: Tensor  # [n, 1]: the recent level over the origin of the log scale, which is just under zero
    log_size: Tensor  # [n, 1]: that level, in the user's units
    outcome: Tensor  # [n, s]; NaN where it is unknown
    horizons: Tensor  # [n, 1]: the horizon of its context, which in training may be less than s
    # A window whose cutoff is the forecast origin has no outcome. A forecast from its whole history is imputed.
    source_windows: Tensor  # [n]: the window that produces that forecast, or -1
    source_scale: Tensor  # [n, 1]: from the units of that window to those of this one
    source_shift: Tensor


@dataclass(frozen=True)
class Contexts:
    windows: Windows
    targets: Tensor  # [b, q] windows
    examples: Tensor  # [b, m] windows
    visible: Tensor  # [b, q, m]; false for an outcome dated after the target's cutoff
    pair_features: Tensor  # [b, q, PAIR_FEATURES, m]: compare the two windows' dates, series and histories


@dataclass(frozen=True)
class Decomposition:
    forecasts: Tensor  # [n, s, 22]
    multiplicative: Tensor  # [n, s]: the forecast with a slowly decaying seasonal profile on a log scale
    adjusted: Tensor  # [4, n, points]: the history minus each profile
    season: Tensor  # [n, s]: the slowly decaying additive profile
    log_season: Tensor  # [n, LOOKBACK + s]: that profile on a log scale, around the cutoff
    slopes: Tensor  # [n, 5]
    growths: Tensor


def to_log_scale(values: Tensor, level: Tensor) -> Tensor:
    """Map to a log scale with slope 1 at the recent level."""
    return level * (values / level).clamp(min=-0.9999).log1p()


def from_log_scale(values: Tensor, level: Tensor) -> Tensor:
    return level * (values / level).clamp(max=10).expm1()


def get_observed_mask(values: Tensor) -> Tensor:
    """Return 1 or 0 in the dtype of `values`: torch does not vectorize a comparison that returns booleans."""
    return torch.eq(values, values, out=torch.empty_like(values))


def compute_ewm(values: Tensor, *spans: float) -> Tensor:
    """Return exponentially weighted means of the observed values on the last axis, one for each span."""
    weights = _get_decay_weights(values, spans)
    return values.nan_to_num() @ weights / (get_observed_mask(values) @ weights).clamp(min=1e-35)


def get_last_observed(values: Tensor) -> Tensor:
    """Return the last observed value, as a column."""
    positions = (values == values) * torch.arange(values.shape[-1], device=values.device, dtype=torch.int16)
    return values.gather(-1, positions.amax(-1, keepdim=True).long()).nan_to_num()


def decompose(history: Tensor, level: Tensor, period: Tensor, steps: int) -> Decomposition:
    """Fit four seasonal profiles: additive with slow and fast decay, log-scale with slow decay, and that smoothed."""
    count, points = history.shape
    period = period.round().long().where(period <= _MAX_PERIOD, 1)
    times = torch.arange(-points, 0, device=history.device)
    scales = torch.stack([history, to_log_scale(history, level)])
    cycles = scales - _compute_moving_mean(scales, period)
    phases, known = times % period, cycles[0] == cycles[0]
    cycles, age = cycles.nan_to_num(), (-1 - times) // period
    slow, fast = (known * (age * rate).clamp(min=-60).exp() for rate in (-0.15, -0.8))
    components = torch.stack([cycles[0] * slow, cycles[0] * fast, cycles[1] * slow, slow, fast])
    sums = components.new_zeros(5, count, _MAX_PERIOD).scatter_add_(2, phases.expand(5, -1, -1), components)
    profiles, has_phase = sums[:3] / sums[[3, 4, 3]].clamp(min=1e-30), sums[3] > 0
    profiles = (profiles - profiles.sum(2, keepdim=True) / has_phase.sum(1, keepdim=True).clamp(min=1)) * has_phase
    all_phases = torch.arange(_MAX_PERIOD, device=history.device)
    neighbors = sum(profiles[2].gather(1, (all_phases + shift) % period) for shift in (-1, 1))
    profiles = torch.cat([profiles, (0.4 * profiles[2] + 0.3 * neighbors)[None]])

    adjusted = scales[[0, 0, 1, 1]] - profiles.gather(2, phases.expand(4, -1, -1))
    future = profiles.gather(2, (torch.arange(steps, device=history.device) % period).expand(4, -1, -1))
    slopes, ends = _fit_lines(adjusted[::2], 2, 6, 20, 200, 50)
    levels = torch.cat([compute_ewm(adjusted, 1.5, 5, 20), get_last_observed(adjusted)], -1)
    linear, log_scale = (
        torch.cat(
            [
                *(levels[index, :, None] + future[index, ..., None] for index in (first, first + 1)),
                ends[first // 2, :, None, 1:3] + future[first, ..., None],
            ],
            -1,
        )
        for first in (0, 2)
    )
    long_run = compute_ewm(adjusted[::3], 150) + future[::3]
    forecasts = torch.cat([linear, from_log_scale(log_scale, level[..., None])], -1)
    return Decomposition(
        forecasts=torch.cat([forecasts, torch.stack([long_run[0], from_log_scale(long_run[1], level)], -1)], -1),
        multiplicative=forecasts[..., linear.shape[-1]],
        adjusted=adjusted,
        season=future[0],
        log_season=profiles[2].gather(1, torch.arange(-LOOKBACK, steps, device=history.device) % period),
        slopes=slopes[0],
        growths=(slopes[1] / level).clamp(-2, 2),
    )


def forecast_seasonal_repeats(history: Tensor, earlier: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """Return nine seasonal naive forecasts [n, s, 9], and four features of their reliability.

    `earlier` is [n, CYCLES, LOOKBACK + s]: the steps around the cutoff in each earlier season, latest first.
    """
    known, filled = earlier == earlier, earlier.nan_to_num()
    count, total = known.sum(1), filled.sum(1)
    last, two_mean, all_mean = earlier[:, 0], filled[:, :2].sum(1) / known[:, :2].sum(1), total / count
    extremes = earlier.nan_to_num(-1e9).amax(1) + earlier.nan_to_num(1e9).amin(1)
    trimmed_mean = ((total - extremes) / (count - 2)).where(count > 2, all_mean)
    recent = history[:, -LOOKBACK:]
    errors, log_two_mean = recent - last[:, :LOOKBACK], to_log_scale(two_mean, level)
    shift = compute_ewm(errors, 2, 12)
    log_shift = compute_ewm(to_log_scale(recent, level) - log_two_mean[:, :LOOKBACK], 4)
    future = last[:, LOOKBACK:]
    forecasts = [future, two_mean[:, LOOKBACK:], trimmed_mean[:, LOOKBACK:]]
    forecasts += [future + shift[:, :1], future + shift[:, 1:]]
    forecasts.append(from_log_scale(log_two_mean[:, LOOKBACK:] + log_shift, level))
    smoothed, log_all_mean = _smooth(all_mean, 3)[:, LOOKBACK:], to_log_scale(all_mean, level)
    forecasts += [smoothed, smoothed + compute_ewm(recent - all_mean[:, :LOOKBACK], 8)]
    long_log_shift = compute_ewm(to_log_scale(recent, level) - log_all_mean[:, :LOOKBACK], 24)
    forecasts.append(from_log_scale(log_all_mean[:, LOOKBACK:] + long_log_shift, level))
    dispersion = ((filled - all_mean[:, None].nan_to_num()).abs() * known).sum(1) / count.clamp(min=1)
    features = [
        count[:, LOOKBACK:] / CYCLES,
        dispersion[:, LOOKBACK:],
        compute_ewm(errors.abs(), 12),
        compute_ewm((errors - shift[:, 1:]).abs(), 12),
    ]
    return torch.stack(forecasts, -1), torch.stack(torch.broadcast_tensors(*features), -1)


def forecast_seasonal_drift(components: Decomposition, earlier: Tensor, level: Tensor) -> Tensor:
    """Return [n, s, 4]: the short season at the current level, with the drift of the `earlier` long seasons."""
    earlier_adjusted = to_log_scale(earlier, level[..., None]).nanmean(1) - components.log_season
    shift = compute_ewm(components.adjusted[2][:, -LOOKBACK:] - earlier_adjusted[:, :LOOKBACK], 5, 20)
    future = [
        _smooth(earlier_adjusted, width)[:, LOOKBACK:] + shift[:, index, None]
        for index, width in ((0, 3), (0, 7), (1, 7), (1, 21))
    ]
    return from_log_scale(torch.stack(future, -1) + components.log_season[:, LOOKBACK:, None], level[..., None])


def _smooth(values: Tensor, width: int) -> Tensor:
    """Return the centered moving average of the observed values."""
    times = torch.arange(values.shape[-1], device=values.device)
    kernel = ((times[:, None] - times).abs() <= width // 2).to(values.dtype)
    return values.nan_to_num() @ kernel / (get_observed_mask(values) @ kernel)


def _compute_moving_mean(values: Tensor, period: Tensor) -> Tensor:
    """Return the centered mean over one period, extrapolated near the cutoff with the slope of the last two periods."""
    points, known = values.shape[-1], values[0] == values[0]
    sums = F.pad(torch.cat([values.nan_to_num(), known[None]]).cumsum(-1), (1, 0))
    times, first = torch.arange(points, device=values.device), known.byte().argmax(1, keepdim=True)
    centered_starts = times - period // 2
    starts = centered_starts.maximum(first).minimum(points - period)
    starts = torch.cat([starts, points - 2 * period], 1)
    totals = sums.gather(2, (starts + period).clamp(0, points).expand(3, -1, -1))
    totals = totals - sums.gather(2, starts.clamp(min=0).expand(3, -1, -1))
    means = (totals[:2] / totals[2]).where((totals[2] >= 0.6 * period) & (points - first >= period), torch.nan)
    slope = ((means[..., -2:-1] - means[..., -1:]) / period).nan_to_num()
    return means[..., :-1] + slope * (centered_starts - starts[:, :-1]).clamp(min=0)


def _fit_lines(values: Tensor, *spans: float) -> tuple[Tensor, Tensor]:
    """Return the slopes of exponentially weighted linear fits, and their values at the last point."""
    times = torch.arange(1 - values.shape[-1], 1, device=values.device)[:, None]
    weights = _get_decay_weights(values, spans)
    powers = torch.cat([weights, weights * times, weights * times**2], 1)
    count, time, square = (get_observed_mask(values) @ powers).chunk(3, -1)
    total, product, _ = (values.nan_to_num() @ powers).chunk(3, -1)
    time, square, total, product = (part / count.clamp(min=1e-35) for part in (time, square, total, product))
    slopes = (product - time * total) / ((square - time**2).relu() + 0.01 + 1e-5 * square)
    return slopes, total - slopes * time


def _get_decay_weights(values: Tensor, spans: tuple[float, ...]) -> Tensor:
    ages = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device, dtype=values.dtype)
    return torch.stack([ages / -span for span in spans], 1).clamp(min=-60).exp()


def compute_step_features(
    decomposition: Decomposition, reliabilities: tuple[Tensor, ...], noise: Tensor, level: Tensor, short: Tensor
) -> Tensor:
    season = decomposition.season
    steps = torch.arange(1, season.shape[1] + 1, device=season.device)
    features = [
        steps.log() / 2 - 1,
        1 / steps,
        (steps / short).log1p(),
        (2 * torch.pi * steps / short).cos(),
        (season / noise).asinh(),
        (decomposition.multiplicative / level + 1).clamp(0.01, 100).log(),
    ]
    for reliability in reliabilities:
        features += [reliability[..., 0], *(reliability[..., 1:] / noise[..., None] + 0.05).log().unbind(-1)]
    return torch.stack(torch.broadcast_tensors(*features), -1)


def compute_summary_features(
    raw_history: Tensor,
    history: Tensor,
    changes: Tensor,
    decomposition: Decomposition,
    noise: Tensor,
    level: Tensor,
    positive: Tensor,
    count: Tensor,
    seasons: Tensor,
) -> Tensor:
    def compute_frequency(condition: Tensor, *spans: float) -> Tensor:
        return compute_ewm(condition + 0 * history, *spans)

    adjusted, (short, long) = decomposition.adjusted[0], seasons.split(1, 1)
    innovations = soft_clip(changes[1] / noise, 3)
    innovations = innovations - compute_ewm(innovations, 48)
    variance = compute_ewm(innovations.square(), 48) + 0.01
    by_scale = compute_ewm(decomposition.adjusted.diff().abs(), 24).squeeze(-1).T
    logs = [
        count / 30,
        noise,
        level / 3,
        short,
        long / short,
        (count / short).clamp(max=8),
        by_scale / noise + 0.02,
        compute_ewm(changes[0].abs(), 3, 24) / noise + 0.02,
        compute_ewm(changes[1].abs(), 3, 8, 100) / noise + 0.02,
        *(
            compute_ewm((adjusted[:, lag:] - adjusted[:, :-lag]).abs(), 100) / noise + 0.1
            for lag in (2, 4, 8, 16, 32, 60)
        ),
    ]
    features = [
        torch.cat(logs, 1).clamp(min=1e-3).log() / 2,
        positive,
        torch.cat([short.round() == period for period in (1, 4, 7, 12, 24, 52)], 1),
        2 * compute_frequency(raw_history == 0, 3, 12, 100),
        2 * compute_frequency(changes[0] == 0, 6, 48),
        2 * compute_ewm((changes[1] / noise * 20).tanh(), 4, 24),
        compute_ewm(history.isnan().float(), 3),
        *(2 * compute_ewm(innovations[:, lag:] * innovations[:, :-lag], 48) / variance for lag in (1, 2, 3, 4)),
        compute_ewm(innovations**3, 48).asinh(),
        (decomposition.slopes / noise * 3).asinh(),
        (decomposition.growths * 20).asinh(),
        ((compute_ewm(adjusted, 1.5, 5, 20, 60, 400) - get_last_observed(adjusted)) / noise).asinh(),
        (compute_ewm(history, 48)).asinh(),
        (get_last_observed(history) / noise).asinh(),
    ]
    return torch.cat(features, 1)


class _Similarity(NamedTuple):
    """Of two histories, on the steps that both observe."""

    correlation: Tensor
    variance_ratio: Tensor
    relative_distance: Tensor  # between their shapes, relative to their variances
    distance: Tensor


def compute_pair_features(log_history: Tensor, windows: Windows, layout: dict[str, Tensor]) -> Tensor:
    """Return [b, q, PAIR_FEATURES, m]. `log_history` is on a log scale, and `layout` holds the layout as tensors."""
    targets, examples = layout["targets"], layout["examples"]

    def gather_targets(column: Tensor) -> Tensor:
        return column.flatten()[targets][:, :, None]

    def gather_examples(column: Tensor) -> Tensor:
        return column.flatten()[examples][:, None, :]

    levels, recent = (gather_targets(windows.level), gather_examples(windows.level)), log_history[:, -49:]
    long_run, changes, last_12, last_4 = (
        _compare_histories(values[targets], values[examples], *levels, centered)
        for values, centered in (
            (recent, True),
            (recent.diff(), False),
            (recent[:, -12:], True),
            (recent[:, -4:], True),
        )
    )
    # An example's series that is active at the origin can be compared with the target on the same dates.
    is_active = (layout["active"][:, None, :] >= 0).float()
    columns = layout["active"][:, None, :].clamp(min=0).expand_as(long_run.correlation)
    same_dates = [long_run.correlation, long_run.relative_distance, long_run.distance]
    same_dates += [changes.correlation, changes.relative_distance, last_12.correlation]
    same_dates = [feature.gather(2, columns) * is_active for feature in same_dates]
    full_lengths = windows.points.where(windows.source_windows[:, None] < 0, windows.points[windows.source_windows])

    steps_back = gather_examples(layout["steps_back"].float())
    short, long = (
        ((steps_back / gather_examples(season) + 0.5) % 1 - 0.5).abs() * gather_examples(season)
        for season in layout["seasons"].unbind(1)
    )
    size_ratios = (gather_examples(windows.log_size) - gather_targets(windows.log_size)).clamp(-50, 50).asinh()
    features = [
        gather_targets(layout["series"]) == gather_examples(layout["series"]),
        gather_examples(layout["source_windows"] >= 0),
        gather_examples(layout["launches"]) & (gather_targets(layout["ages"]) == gather_examples(layout["ages"])),
        gather_examples(layout["late"]),
        is_active,
        steps_back.relu().log1p() / 3,
        (-short).exp(),
        (-long / 4).exp(),
        size_ratios,
        (size_ratios.abs() + 0.05).log() / 2,
        gather_examples(layout["known"] / layout["horizons"]),
        (gather_examples(full_lengths) / gather_targets(windows.points)).log() / 2,
    ]
    features = [*long_run, *changes, *last_12, *last_4, *same_dates, *features]
    return torch.stack([feature.float().expand_as(columns) for feature in features], 2)


def _compare_histories(x: Tensor, y: Tensor, x_level: Tensor, y_level: Tensor, centered: bool) -> _Similarity:
    x_known, y_known, x, y = get_observed_mask(x), get_observed_mask(y).mT, x.nan_to_num(), y.nan_to_num().mT
    count = x_known @ y_known
    inverse_count = 1 / count.clamp(min=1)
    xx, yy, xy = x.square() @ y_known * inverse_count, x_known @ y.square() * inverse_count, x @ y * inverse_count
    if centered:
        x_mean, y_mean = x @ y_known * inverse_count, x_known @ y * inverse_count
        xx, yy, xy = (xx - x_mean.square()).relu(), (yy - y_mean.square()).relu(), xy - x_mean * y_mean
    correlation = (xy * ((xx + 1e-4) * (yy + 1e-4)).rsqrt()).clamp(-1, 1) * (count - 2).clamp(0, 1)
    # Relative to each level, so that a rise of 10% differs from a rise of 100%.
    xx, yy, xy = xx / x_level.square() + 1e-6, yy / y_level.square() + 1e-6, xy / (x_level * y_level)
    distance = (xx + yy - 2 * xy).relu()
    features = [
        (0.998 * correlation).atanh(),
        (xx / yy).log().abs() / 4,
        (distance / (xx + yy) + 0.002).log() / 2,
        (distance + 1e-4).log() / 4 + 1,
    ]
    has_overlap = (count - int(centered)).clamp(0, 1)
    return _Similarity(*(feature * has_overlap for feature in features))
