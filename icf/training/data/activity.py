"""Synthetic footfall, traffic, load and weather. Real panels have too few years of days and too few weeks of hours."""

import numpy as np

from icf.core.panel import Seasons
from icf.training.data.augmentation import MAX_VALUES
from icf.training.data.sample import PanelSample, sample_log_uniform
from icf.training.data.synthetic import apply_ar1_filter, sample_profiles

_YEAR = 365.25


def generate_activity(rng: np.random.Generator, count: int, max_horizon: int) -> PanelSample:
    """On a log scale, a day has its time of year, weekday, holidays and weather. Its hours follow its kind of day."""
    per_day = 1 if rng.random() < (0.75 if max_horizon < 48 else 0.4) else int(rng.choice([24, 24, 24, 24, 48, 96]))
    horizon = int(rng.integers(max_horizon // 2, max_horizon, endpoint=True))
    length = horizon + int(
        sample_log_uniform(rng, 130, 1500) if per_day == 1 else sample_log_uniform(rng, 9 * per_day, 1500)
    )
    count, kinds = min(count, MAX_VALUES // length), int(rng.choice([1, 2, 4]))
    kind, times = rng.integers(kinds, size=count), np.arange(length) + rng.integers(per_day)
    day, hour = np.divmod(times, per_day)
    days, climate = day[-1] + 1, rng.random() < 0.2
    date, weekday = ((np.arange(days) + rng.integers(365)) % _YEAR).astype(int), (np.arange(days) + rng.integers(7)) % 7

    def scale_by_series(size: float) -> np.ndarray:
        return size * rng.normal(1, sample_log_uniform(rng, 0.05, 0.5), (count, 1))

    def sample_ar1_noise(rows: int, persistence: float) -> np.ndarray:
        return apply_ar1_filter(rng.standard_normal((rows, days)), persistence) * (1 - persistence**2) ** 0.5

    depth = sample_log_uniform(rng, 0.05, 0.8)
    year = (
        np.cos(2 * np.pi * date / _YEAR)
        + rng.uniform(0, 0.2 if climate else 0.7) * sample_profiles(rng, 1, 366)[:, date]
    )
    persistence, noise_scale = rng.uniform(0.2, 0.85), depth * sample_log_uniform(rng, 0.15, 1)
    daily = (
        scale_by_series(depth) * year
        + scale_by_series(noise_scale) * sample_ar1_noise(1, persistence)
        + noise_scale * rng.random() * sample_ar1_noise(count, persistence)
    )
    # Monday to Thursday, Friday, Saturday and Sunday. A holiday is like a Sunday.
    day_kind = np.maximum(weekday - 3, 0)
    if not climate:
        holidays = rng.random(366) < rng.choice([0, 0.02])
        for _ in range(rng.integers(4)):  # breaks and sales seasons, the same each year
            is_in_period = (date - rng.integers(365)) % 365 < sample_log_uniform(rng, 3, 45)
            daily += scale_by_series(rng.normal(0, 0.4)) * is_in_period
        day_kind = np.where(holidays[date], 3, day_kind)
        by_kind = rng.normal(0, 1, (kinds, 4)) * [0, 0.3, 0.5, 0.5] + rng.normal(-0.5, 1, (kinds, 1)) * [0, 0, 1, 1]
        daily += scale_by_series(sample_log_uniform(rng, 0.08, 0.9)) * by_kind[kind][:, day_kind]
        daily += sample_ar1_noise(count, 0.99) * sample_log_uniform(rng, 0.01, 0.2)
    level = daily[:, day]
    if per_day > 1:
        hours = _sample_daily_profiles(rng, kinds, per_day, 0 if climate else rng.random())
        own = sample_profiles(rng, count, per_day)[:, hour] * sample_log_uniform(rng, 0.03, 0.3)
        level = level + scale_by_series(sample_log_uniform(rng, 0.1, 0.5 if climate else 1.8)) * (
            hours[:, day_kind[day], hour][kind] + own
        )
    persistence = rng.uniform(0, 0.95) * (per_day > 1)
    level += (
        apply_ar1_filter(rng.standard_normal(level.shape), persistence)
        * (1 - persistence**2) ** 0.5
        * sample_log_uniform(rng, 0.02, 0.25)
    )
    seasons = Seasons(7, _YEAR) if per_day == 1 else Seasons(per_day, 7 * per_day)
    if climate:
        return PanelSample(level / depth + rng.uniform(0, 6) + rng.normal(0, 0.4, (count, 1)), horizon, seasons)
    values = np.exp(level.clip(-9, 6)) * 10 ** rng.normal(rng.uniform(-0.3, 3), rng.uniform(0.1, 0.6), (count, 1))
    return PanelSample(rng.poisson(values).astype(float), horizon, seasons)


def _sample_daily_profiles(rng: np.random.Generator, kinds: int, per_day: int, weekend_change: float) -> np.ndarray:
    """[kinds, kind of day, time of day]: a quiet night, and rush hours or other peaks that the weekend moves."""
    clock = np.arange(per_day) / per_day

    def sample_peaks() -> np.ndarray:
        at, width = rng.uniform(0.25, 0.95, (kinds, 3, 1)), 10 ** rng.uniform(-1.5, -0.8, (kinds, 3, 1))
        distances = (clock - at + 0.5) % 1 - 0.5
        return (rng.uniform(0, 1.3, (kinds, 3, 1)) * np.exp(-((distances / width) ** 2))).sum(1)

    night = -np.exp(rng.uniform(0.5, 3) * (np.cos(2 * np.pi * (clock - 0.14)) - 1)) * rng.uniform(1, 2.5)
    work, weekend = sample_peaks(), sample_peaks()
    shares = (weekend_change * np.array([0, 0.15, 0.9, 1]))[:, None]
    return night + (1 - shares) * work[:, None] + shares * weekend[:, None]
