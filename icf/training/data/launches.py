"""Synthetic panels in which only the examples tell how a series goes on."""

import numpy as np

from icf.core.panel import Seasons
from icf.training.data.sample import PanelSample, sample_log_uniform

_SEASONS = [Seasons(), Seasons(), Seasons(12, 12), Seasons(52.18, 52.18), Seasons(52.18, 52.18), Seasons(7, 365.25)]


def generate_launches(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Products that follow one of a few life cycles from their launch."""
    horizon, age = (
        int(sample_log_uniform(rng, max(max_horizon / 8, 3), max_horizon + 1)),
        int(sample_log_uniform(rng, 1, rng.choice([5, 64, 64]))),
    )
    life = int((age + horizon) * sample_log_uniform(rng, 1, 3)) + 1
    older, new = int(np.clip(count, 3, 60)), 12
    count, kinds = older + new, rng.choice([1, 1, 1, 2, 2, 3])
    curves, kind = np.stack([_sample_curve(rng, life, age) for _ in range(kinds)]), rng.integers(kinds, size=count)
    kind[:new] = rng.choice(kind[new:], new)
    is_heterogeneous = rng.random() < 0.35  # real products differ, and their first sales say little about their level
    ages = np.arange(life) * np.exp(rng.normal(0, rng.uniform(0, 0.3) * is_heterogeneous, (count, 1)))
    curves_by_series = np.stack(
        [np.interp(row, np.arange(life), curves[which]) for row, which in zip(ages, kind, strict=True)]
    )
    noise = rng.standard_normal(curves_by_series.shape) * sample_log_uniform(
        rng, *((0.03, 0.5) if is_heterogeneous else (0.003, 0.12))
    )
    if is_heterogeneous:
        volatility = rng.uniform(0.02, 0.2) + rng.uniform(0, 0.8) * rng.uniform(0.3, 0.9) ** np.arange(life)
        noise += (rng.standard_normal(curves_by_series.shape) * volatility).cumsum(1)
    curves_by_series *= np.exp(noise.clip(-6, 6)) * 10 ** rng.normal(
        rng.uniform(1, 4), sample_log_uniform(rng, 0.02, 0.7), (count, 1)
    )
    if rng.random() < 0.2:
        curves_by_series = (
            np.round(curves_by_series)
            if rng.random() < 0.5
            else rng.poisson(curves_by_series.clip(max=1e9)).astype(float)
        )

    # How long ago each older product began: all of one length, or spread out, or long over, or all still selling.
    earliest, latest = [(life, life), (1, 4 * life), (life, 5 * life), (age + 1, life)][rng.integers(4)]
    launch_lags = rng.integers(earliest, latest, count, endpoint=True)
    launch_lags[:new], launch_lags[new] = age, max(launch_lags[new], age + horizon)
    at = np.arange(-launch_lags.max(), horizon) + launch_lags[:, None]
    values = np.take_along_axis(curves_by_series, at.clip(0, life - 1), 1)
    before, after = rng.choice([np.nan, 0], 2, p=[0.9, 0.1])
    values[at < 0], values[at >= life] = before, after
    seasons = _SEASONS[rng.integers(len(_SEASONS))]
    if is_heterogeneous and seasons.short > 1:
        period = round(seasons.short)
        values *= np.exp(rng.normal(0, rng.choice([0, 0.1, 0.25]), period))[np.arange(values.shape[1]) % period]
    return PanelSample(values, horizon, seasons, new)


def generate_motifs(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Long examples in which one shape comes back at any date. The targets have shown its first part."""
    horizon, visible_length = (
        int(sample_log_uniform(rng, max(max_horizon / 6, 3), max_horizon + 1)),
        int(sample_log_uniform(rng, 5, 64)),
    )
    size, older, new = int((visible_length + horizon) * rng.uniform(1, 1.3)), int(np.clip(count, 2, 24)), 8
    motif, pause = _sample_curve(rng, size, visible_length), rng.choice([0, size])
    length = int(size * sample_log_uniform(rng, 1.5, 6)) + pause + horizon
    values = np.full((new + older, length), np.nan)
    values[:new, -visible_length - horizon :] = motif[: visible_length + horizon]
    for row in values[new:]:
        parts = [np.r_[motif, np.full(rng.integers(pause + 1), motif[-1])] for _ in range(length // size + 2)]
        row[:] = np.concatenate(parts)[rng.integers(size) :][:length]
    values *= np.exp(rng.normal(0, sample_log_uniform(rng, 0.002, 0.1), values.shape))
    values *= 10 ** rng.normal(2, rng.choice([0, 0.1, 0.5]), (len(values), 1))
    return PanelSample(values, horizon, _SEASONS[rng.integers(len(_SEASONS))], new)


def _sample_curve(rng: np.random.Generator, length: int, changepoint: int) -> np.ndarray:
    """A positive curve whose peak is 1. Some change course at the `changepoint`, where no history can show it."""
    times, shape_index = np.arange(length), rng.choice(5, p=[0.32, 0.18, 0.1, 0.15, 0.25])
    if shape_index == 0:  # a rise and a fall
        power, start = rng.uniform(0.3, 3), rng.choice([1, sample_log_uniform(rng, 0.01, 3)])
        logs = power * np.log(times + start) - times * power / sample_log_uniform(rng, 2, max(length / 2, 3))
    elif shape_index == 1:  # a steady decay or growth, or one that slows down
        rate = (
            -sample_log_uniform(rng, 0.05, 1.2)
            if rng.random() < 0.8
            else min(sample_log_uniform(rng, 0.02, 0.5), 10 / length)
        )
        logs = rate * times ** rng.choice([1, rng.uniform(0.4, 1)])
    elif shape_index == 2:  # adoption that levels off, and perhaps an end of life
        logs = -np.log1p(np.exp((rng.uniform(0, 0.4) * length - times) / sample_log_uniform(rng, 0.03, 0.2) / length))
        logs -= np.maximum(times - rng.uniform(0.3, 1.5) * length, 0) * sample_log_uniform(rng, 2, 10) / length
    else:
        knots = rng.random(rng.integers(0, 4)) ** 1.5 * length
        knots = np.unique(np.r_[0, knots, [changepoint - rng.integers(2)] if rng.random() < 0.6 else [], length - 1])
        if shape_index == 3:
            logs = np.interp(times, knots, rng.normal(0, rng.uniform(0.3, 1.5), len(knots)))
        else:
            slopes = rng.choice([-1, 1, 0, rng.normal()], len(knots) - 1, p=[0.3, 0.35, 0.1, 0.25])
            line = np.interp(times, knots, np.r_[0, (slopes * np.diff(knots)).cumsum()])
            logs = np.log(line - line.min() + (np.ptp(line) + 1) * sample_log_uniform(rng, 0.03, 3))
    return np.exp(np.maximum(logs - logs.max(), -25))
