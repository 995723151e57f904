"""Level and seasonal components of arrays whose last axis is time. A `mask` or `weights` of 0 excludes a step."""

from dataclasses import dataclass

import numpy as np

from icf.core.panel import Seasons

MAX_FIT_LENGTH = 4096  # most recent steps of each series that covariate effects are fitted on and removed from
DRIFT_RADIUS = 7  # days on either side that determine the current daily profile
MIN_CYCLES = 3  # to estimate a seasonal profile
WEEKS, MIN_YEARS_OF_WEEKS = 52, 1.6  # few weekly series have three years, and seasonality must not pass for an effect


@dataclass(frozen=True)
class SeasonalWindows:
    """Window lengths for one frequency, in steps."""

    radius: int  # of the moving level
    steps_per_day: int  # 1 unless steps are shorter than a day
    period: int  # the week, the day or the year; 1 if none is a whole number of steps
    half_lives: tuple[float, ...]  # of carryover effects

    @classmethod
    def from_seasons(cls, seasons: Seasons) -> SeasonalWindows:
        short, long = (round(season) if abs(season - round(season)) < 0.01 else 1 for season in seasons)
        if short > 1 and 5 * short <= long <= 7 * short:
            period = long if MIN_CYCLES * long <= MAX_FIT_LENGTH else short
            return cls(round(3.5 * short), short, period, (short / 8, short / 2, 2 * short))
        if 4 < short < 12:
            # Daily steps: the level must not absorb a month of unusual weather.
            return cls(6 * short, 1, short, (1.5, 5, 15))
        return cls(max(short // 2, 6), 1, WEEKS if round(seasons.short) == WEEKS else short, (1.5, 5))

    @property
    def min_length(self) -> float:
        """Observations needed to estimate the seasonal profile."""
        return self.period * (MIN_YEARS_OF_WEEKS if self.period == WEEKS else MIN_CYCLES)

    def estimate_profile(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """[..., period]: the mean cycle. A series that is too short for it gets the daily profile, or zeros."""
        count, profile = mask.sum(-1, keepdims=True), compute_phase_means(values, mask, self.period)
        if (count >= self.min_length).all():
            return profile
        daily = tile_profile(compute_phase_means(values, mask, self.steps_per_day), self.period)
        return np.where(count >= self.min_length, profile, daily * (count >= MIN_CYCLES * self.steps_per_day))

    def remove_level(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        detrended = values - compute_moving_mean(values, mask, self.radius)
        if self.period > 1:
            # At both ends the window covers part of a cycle, which would bias the level.
            seasonal = tile_profile(self.estimate_profile(detrended, mask), values.shape[-1])
            detrended += compute_moving_mean(seasonal, mask, self.radius)
        return detrended * mask

    def remove_profile_drift(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Subtract the difference between the nearby days' profile and the mean daily profile."""
        if (day := self.steps_per_day) == 1:
            return values
        local = compute_moving_mean(_split_cycles(values, day).mT, _split_cycles(mask, day).mT, DRIFT_RADIUS)
        drift = local.mT - compute_phase_means(values, mask, day)[..., None, :]
        return values - drift.reshape(*values.shape[:-1], drift.shape[-2] * day)[..., -values.shape[-1] :] * mask

    def compute_residuals(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[series, steps] minus level and seasonality; NaN where `values` is. `weights` are in [0, 1]."""
        mask, filled = 1.0 * ~np.isnan(values), np.nan_to_num(values)
        profile = self.estimate_profile(self.remove_level(filled, mask) * weights, mask)
        adjusted = filled - tile_profile(profile, values.shape[-1])
        residuals = self.remove_profile_drift(adjusted - compute_moving_mean(adjusted, weights, self.radius), mask)
        return np.where(mask, residuals, np.nan)


def compute_moving_mean(values: np.ndarray, weights: np.ndarray, radius: int) -> np.ndarray:
    return _compute_moving_sum(values * weights, radius) / np.maximum(_compute_moving_sum(weights, radius), 1e-3)


def _compute_moving_sum(values: np.ndarray, radius: int) -> np.ndarray:
    length = values.shape[-1]
    totals = np.zeros((*values.shape[:-1], length + 2 * radius + 1), values.dtype)
    np.cumsum(values, -1, out=totals[..., radius + 1 : radius + 1 + length])
    totals[..., radius + 1 + length :] = totals[..., radius + length, None]
    return totals[..., 2 * radius + 1 :] - totals[..., :length]


def _split_cycles(values: np.ndarray, period: int) -> np.ndarray:
    """[..., cycle, phase], left-padded with zeros so that the last cycle is complete."""
    *outer, length = values.shape
    padded = np.concatenate([np.zeros((*outer, -length % period), values.dtype), values], -1)
    return padded.reshape(*outer, padded.shape[-1] // period, period)


def compute_phase_means(values: np.ndarray, weights: np.ndarray, period: int) -> np.ndarray:
    return _split_cycles(values * weights, period).sum(-2) / np.maximum(_split_cycles(weights, period).sum(-2), 1)


def tile_profile(profile: np.ndarray, length: int, horizon: int = 0) -> np.ndarray:
    """Repeat a profile over the `length` steps that it was estimated on, and `horizon` more."""
    return profile[..., np.arange(-length, horizon) % profile.shape[-1]]


def shift_steps(values: np.ndarray, lag: int) -> np.ndarray:
    """Each step gets the value from `lag` steps earlier, or zero."""
    shifted, length = np.zeros_like(values), values.shape[-1]
    if abs(lag) < length:
        shifted[..., max(lag, 0) : length + min(lag, 0)] = values[..., max(-lag, 0) : length - max(lag, 0)]
    return shifted


def compute_ewma(values: np.ndarray, half_life: float) -> np.ndarray:
    """The exponentially weighted moving average, by a parallel scan."""
    decay, stride = 0.5 ** (1 / half_life), 1
    mean = values * (1 - decay)
    while decay**stride > 1e-3:
        mean[..., stride:] += decay**stride * mean[..., :-stride]
        stride *= 2
    return mean


def compute_autocorrelation(values: np.ndarray) -> np.ndarray:
    """[..., 1]: at lag 1, for centered values."""
    return (values[..., 1:] * values[..., :-1]).sum(-1, keepdims=True) / ((values**2).sum(-1, keepdims=True) + 1e-30)


def nanquantile(values: np.ndarray, level: float) -> np.ndarray:
    """Along the last axis. Much faster than `np.nanquantile` on many short rows."""
    ordered = np.sort(values)
    rank = level * np.maximum(np.isfinite(ordered).sum(-1, keepdims=True) - 1, 0)
    below, above = (np.take_along_axis(ordered, side(rank).astype(np.int64), -1) for side in (np.floor, np.ceil))
    return ((below + above) / 2)[..., 0]


def nanmean(values: np.ndarray) -> np.ndarray:
    """Along the last axis. A row of NaN gives zero, and no warning."""
    observed = ~np.isnan(values)
    return np.where(observed, values, 0).sum(-1) / np.maximum(observed.sum(-1), 1)
