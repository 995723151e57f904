"""Synthetic panels of long series. Each generator takes a random stream, a number of series and the longest horizon."""

import numpy as np
import scipy

from icf.core.panel import Seasons
from icf.training.data.augmentation import MAX_VALUES
from icf.training.data.sample import PanelSample, sample_log_uniform

# Seasons, the usual range of lengths and horizons, and how common each frequency is.
_FREQUENCIES = [
    (Seasons(1, 1), (12, 70), (3, 8), 3),
    (Seasons(4, 4), (16, 130), (4, 12), 2),
    (Seasons(12, 12), (24, 300), (6, 24), 4),
    (Seasons(52.18, 52.18), (40, 400), (4, 26), 2),
    (Seasons(5, 261), (60, 600), (5, 40), 0.5),
    (Seasons(7, 365.25), (40, 1200), (7, 90), 3),
    (Seasons(24, 168), (150, 1000), (12, 128), 2),
    (Seasons(48, 336), (300, 1400), (24, 128), 0.5),
    (Seasons(96, 672), (400, 2000), (24, 128), 0.5),
    (Seasons(288, 2016), (600, 2000), (24, 128), 0.2),
]


def sample_frequency(rng: np.random.Generator, count: int, max_horizon: int) -> tuple[Seasons, int, int, int]:
    """Seasons, a number of series, their length with the horizon, and the horizon."""
    weights = np.array(
        [
            share * (horizons[0] <= max_horizon) * min(horizons[1] / max_horizon, 1)
            for *_, horizons, share in _FREQUENCIES
        ]
    )
    seasons, lengths, horizons, _ = _FREQUENCIES[rng.choice(len(weights), p=weights / weights.sum())]
    horizon = int(rng.integers(min(horizons[0], max_horizon), min(horizons[1], max_horizon), endpoint=True))
    length = int(sample_log_uniform(rng, *lengths)) + horizon
    return seasons, min(count, MAX_VALUES // 2 // length), length, horizon


def generate_related(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Series that share seasons, a trend or shocks. Effects add up on a log scale, with a size for each series."""
    seasons, count, length, horizon = sample_frequency(rng, count, max_horizon)
    times, kinds = np.arange(length), rng.choice([1, 1, 2, 4, 16])
    kind = rng.integers(kinds, size=count)

    def scale_by_series(effects: np.ndarray, size: float) -> np.ndarray:
        return effects[kind] * size * rng.normal(1, sample_log_uniform(rng, 0.03, 0.6), (count, 1))

    def sample_drift(rows: int) -> np.ndarray:
        persistence = 1 - sample_log_uniform(rng, 0.0005, 0.3)
        return (
            apply_ar1_filter(rng.standard_normal((rows, length)), persistence) * max(1 - persistence, 1 / length) ** 0.5
        )

    level = sample_drift(count) * sample_log_uniform(rng, 0.01, 0.5) + scale_by_series(
        sample_drift(kinds), sample_log_uniform(rng, 0.01, 0.5)
    )
    level += scale_by_series(rng.normal(0.15, 0.4, (kinds, 1)) * times / length, rng.choice([0, 1]))
    for period in sorted({*seasons} - {1}):
        cycle_length, size = (
            int(period) + 1,
            sample_log_uniform(rng, 0.02, 0.6) * (0.4 if period > seasons.short else 1),
        )
        if period == seasons.short and rng.random() < 0.3:
            size = rng.uniform(0.4, 1.8)  # as for parks and ice cream, which all but close for part of the year
        phases = (times % period).astype(int)
        season = scale_by_series(sample_profiles(rng, kinds, cycle_length)[:, phases], size)
        season += (
            sample_profiles(rng, count, cycle_length)[:, phases]
            * size
            * sample_log_uniform(rng, 0.03, 1)
            / max(2 * size, 1)
        )
        level += season * (np.exp(sample_drift(count) * 0.4 / max(4 * size, 1)) if rng.random() < 0.4 else 1)
        holidays = rng.standard_normal((kinds, cycle_length)) * (rng.random(cycle_length) < min(3 / period, 0.1))
        level += scale_by_series(holidays[:, phases], rng.choice([0, 0, 0.4]))
    if seasons.long == 7 * seasons.short:
        day = int(seasons.short)
        weekend = (times // day + rng.integers(7)) % 7 < 2
        level += scale_by_series(
            (sample_profiles(rng, kinds, day)[:, times % day] + rng.normal()) * weekend, rng.uniform(0, 0.5)
        )
    shocks = rng.standard_normal((kinds, length)) * (rng.random(length) < 0.02)
    level += scale_by_series(apply_ar1_filter(shocks, rng.random()), rng.choice([0, 0, 0.3]))
    noise = sample_log_uniform(rng, 0.004, 0.3) * np.exp(rng.normal(0, 0.5, (count, 1)))
    level += apply_ar1_filter(rng.standard_normal(level.shape), rng.choice([0, rng.random()])) * noise
    level += scale_by_series(rng.standard_normal((kinds, length)), rng.choice([0, noise.mean()]))
    if rng.random() < 0.15:
        return PanelSample(level + rng.normal(0, 0.5, (count, 1)), horizon, seasons)
    values = np.exp((level - level.mean(1, keepdims=True)).clip(-9, 9))
    values *= 10 ** rng.normal(rng.uniform(0, 2.5), rng.uniform(0.1, 0.8), (count, 1))
    return PanelSample(rng.poisson(values).astype(float) if rng.random() < 0.3 else values, horizon, seasons)


def generate_process(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Independent runs of one random process. They share their dynamics, and no shocks."""
    seasons, count, length, horizon = sample_frequency(rng, count, max_horizon)
    period = round(seasons.short)

    def sample_sizes(low: float, high: float) -> np.ndarray:
        return 10 ** (rng.uniform(low, high) + rng.normal(0, rng.uniform(0.1, 0.4), (count, 1)))

    def sample_shocks(size: np.ndarray, persistence: float) -> np.ndarray:
        return apply_ar1_filter(
            rng.standard_normal((count, length)) * np.exp(rng.normal(0, 0.4, length)) * size, persistence
        )

    growth_scale = 1 / period**0.7
    growth = rng.normal(0.7, 0.6) * sample_sizes(-0.7, 0.4) * growth_scale + sample_shocks(
        sample_sizes(-1.7, -0.2) * growth_scale, rng.uniform(0.3, 1)
    )
    level = growth.cumsum(1) + sample_shocks(sample_sizes(-0.6, 0), 1 - 10 ** rng.uniform(-3, -0.5))
    level += sample_shocks(sample_sizes(-1.2, 0.5), rng.uniform(-0.2, 0.7))
    level += (sample_profiles(rng, count, period) * sample_sizes(-1, 0.8))[:, np.arange(length) % period]
    level /= np.median(level.std(1))
    if rng.random() < 0.6:
        level = np.exp((level * sample_log_uniform(rng, 0.05, 1)).clip(-12, 12))
    elif rng.random() < 0.7:
        level += sample_log_uniform(rng, 0.5, 20) - level.min(1, keepdims=True)
    starts = rng.random((count, 1)) * rng.uniform(0, 0.7) * (length - horizon)
    return PanelSample(
        np.where(np.arange(length) < starts.astype(int), np.nan, level * sample_sizes(0, 3)), horizon, seasons
    )


def generate_plain(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Processes with a known best forecast: random walks, steady growth, lines and clean cycles."""
    seasons, count, length, _ = sample_frequency(rng, count, max_horizon)
    horizon, shape_index = int(rng.integers(max_horizon // 3, max_horizon)) + 1, rng.integers(4)
    times = np.arange(length + horizon)
    noise = rng.standard_normal((count, len(times)))
    noise_scale = noise * rng.choice([0, sample_log_uniform(rng, 0.002, 0.08)], p=[0.25, 0.75])
    rate_factors = rng.normal(1, rng.choice([0, 0.05, 0.3]), (count, 1))
    if shape_index == 0:
        values = noise.cumsum(1) + rng.choice([0, 100, 1000])
    elif shape_index == 1:
        rate = rng.choice([1, 1, -1]) * min(sample_log_uniform(rng, 0.01, 0.2), 14 / len(times))
        values = np.exp(rate * rate_factors * times + noise_scale)
    elif shape_index == 2:
        values = rng.normal(0.5, 1) * rate_factors * times / length + noise_scale + rng.uniform(0, 3)
    else:
        period = int(sample_log_uniform(rng, 3, 80))
        shapes = sample_profiles(rng, count, period)[rng.integers(rng.choice([1, count]), size=count)]
        phases = (times + rng.integers(rng.choice([1, period]), size=(count, 1))) % period
        values = np.take_along_axis(shapes, phases, 1) + 3 * noise_scale + rng.choice([0, 4, 10])
        values = values[:, -horizon - int(period * sample_log_uniform(rng, 2, 12)) :]
        seasons = Seasons(period, period) if rng.random() < 0.3 else Seasons() if rng.random() < 0.8 else seasons
    return PanelSample(values * 10 ** rng.normal(1, 0.4, (count, 1)), horizon, seasons)


def generate_sparse(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Intermittent demand: orders of random sizes at random times."""
    seasons, count, length, horizon = sample_frequency(rng, count, max_horizon)
    period, shape = round(seasons.short), (count, length)
    odds = rng.normal(rng.uniform(-4, 0.5), rng.uniform(0, 1), (count, 1))
    odds = odds + rng.standard_normal(shape).cumsum(1) / length**0.5 * rng.choice([0, 0, 0.5, 1.5])
    odds += sample_profiles(rng, 1, period)[:, np.arange(length) % period] * rng.choice([0, 0, 0.7])
    order_sizes = sample_log_uniform(rng, 0.2, 30) * np.exp(rng.normal(0, rng.uniform(0, 0.8), (count, 1)))
    spread = rng.choice([1, 3, 100])
    sizes = 1 + rng.poisson(order_sizes * rng.gamma(spread, 1 / spread, shape))
    sizes = sizes if rng.random() < 0.8 else 1 + rng.poisson(0.1, shape)
    return PanelSample(sizes * (rng.random(shape) < 1 / (1 + np.exp(-odds))) * 1.0, horizon, seasons)


def generate_lumpy(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """Steady small sales, with far larger orders at random times."""
    seasons, count, length, horizon = sample_frequency(rng, count, max_horizon)
    shape, rates = (
        (count, length),
        sample_log_uniform(rng, 0.3, 50) * np.exp(rng.normal(0, rng.uniform(0, 0.8), (count, 1))),
    )
    chances = sample_log_uniform(rng, 0.015, 0.15) * np.exp(rng.normal(0, rng.uniform(0, 0.5), (count, 1)))
    sizes = rates * sample_log_uniform(rng, 5, 300) * np.exp(rng.normal(0, rng.uniform(0, 0.7), (count, 1)))
    orders = np.round(sizes * np.exp(rng.normal(0, rng.uniform(0.02, 0.6), shape))) * (rng.random(shape) < chances)
    return PanelSample(rng.poisson(rates, shape) + orders, horizon, seasons)


def generate_peaks(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """A peak at one time of the year, in histories that have seen it only once or twice."""
    period = int(rng.choice([12, 12, 12, 52, 4]))
    horizon = int(sample_log_uniform(rng, 1, min(period, max_horizon) + 1))
    length = int(period * sample_log_uniform(rng, 1, 3.5)) + horizon
    # The peak mostly falls inside the horizon, where it teaches the most.
    phases = length - 1 - rng.integers(min(2 * horizon, period), size=(rng.choice([1, count]), 1))
    heights = sample_log_uniform(rng, 1, 25) * np.exp(
        rng.normal(0, 0.4, (count, 1)) + rng.normal(0, 0.15, (count, length))
    )
    noise = apply_ar1_filter(rng.standard_normal((count, length)), rng.uniform(0, 0.8)) * sample_log_uniform(
        rng, 0.02, 0.3
    )
    values = np.exp(noise) * (1 + heights * ((np.arange(length) - phases) % period == 0))
    season = 52.18 if period == 52 else period
    return PanelSample(values * 10 ** rng.normal(2, 0.5, (count, 1)), horizon, Seasons(season, season))


def sample_profiles(rng: np.random.Generator, rows: int, period: int) -> np.ndarray:
    """Cycles of about unit size, from smooth to jagged."""
    harmonics = np.arange(period // 2 + 1)
    spectrum = rng.standard_normal((rows, len(harmonics), 2)) @ [1, 1j] / harmonics.clip(1) ** rng.uniform(0, 2.2)
    cycles = np.fft.irfft(spectrum * (harmonics > 0), max(period, 2))
    return cycles / (cycles.std(1, keepdims=True) + 1e-9)


def apply_ar1_filter(shocks: np.ndarray, persistence: float) -> np.ndarray:
    return scipy.signal.lfilter([1], [1, -persistence], shocks)
