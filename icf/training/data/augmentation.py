"""New samples from real panels, changed so that a model which sees millions of them cannot memorize them."""

from dataclasses import replace

import numpy as np
import scipy

from icf.core.panel import Seasons
from icf.training.data.sample import PanelSample, compute_mean_magnitude, sample_cutoff_index, sample_log_uniform

MAX_VALUES = 50_000  # in a sample, which bounds the time that it takes
MAX_LENGTH = 1500
# For a short season: how many steps to merge, and the seasons and horizon of the result.
_DOWNSAMPLING = {
    1: [(2, Seasons(1, 1), 5)],
    4: [(4, Seasons(1, 1), 6)],
    12: [(3, Seasons(4, 4), 8), (12, Seasons(1, 1), 6)],
    52: [(4, Seasons(13, 13), 12), (13, Seasons(4, 4), 6)],
    7: [(7, Seasons(52.18, 52.18), 13), (30, Seasons(12, 12), 12)],
    24: [(2, Seasons(12, 84), 24), (24, Seasons(7, 365.25), 14)],
}


def sample_real_panel(
    rng: np.random.Generator, values: np.ndarray, seasons: Seasons, horizon: int, count: int, launches: bool
) -> PanelSample:
    """`count` of the rows, around a random date. With `launches`, some are moved to have just begun."""
    values = values[rng.permutation(len(values))[: min(count, MAX_VALUES // min(values.shape[1], MAX_LENGTH))]]
    if not launches:
        if (options := _DOWNSAMPLING.get(round(seasons.short))) and rng.random() < 0.25:
            factor, coarse, coarse_horizon = options[rng.integers(len(options))]
            if values.shape[1] > 4 * coarse_horizon * factor:
                values, seasons, horizon = _downsample_rows(rng, values, factor), coarse, min(horizon, coarse_horizon)
        values = values[:, ::-1] if rng.random() < 0.1 else values
    dates = np.flatnonzero(~np.isnan(values[0]))
    index = sample_cutoff_index(rng, len(dates) - horizon // 2 - 1)
    start = 1 + (dates[index] if len(dates) else 0)
    window = np.full((len(values), min(start, MAX_LENGTH) + horizon), np.nan)
    part = values[:, max(start - MAX_LENGTH, 0) : start + horizon]
    window[:, : part.shape[1]] = part
    launch_count = _move_launches(rng, values, window, horizon) if launches else 0
    return PanelSample(_augment_rows(rng, window, seasons), horizon, seasons, launch_count)


def cross_panels(rng: np.random.Generator, sample: PanelSample, other: PanelSample) -> PanelSample:
    """Multiplied by another panel's relative changes, so that no panel's dates can be recognized. Zeros stay zeros."""
    width = min(sample.values.shape[1], other.values.shape[1])
    if (
        other.seasons != sample.seasons
        or width <= sample.horizon
        or (sample.values < 0).any()
        or (other.values < 0).any()
    ):
        return sample
    factors = other.values[rng.integers(len(other.values), size=len(sample.values)), -width:]
    values, factors = sample.values[:, -width:], factors / compute_mean_magnitude(factors)
    # Each moves about as much as the other, or the rougher would hide the smoother.
    steps, other_steps = (
        np.median(compute_mean_magnitude(np.diff(each))) for each in (values / compute_mean_magnitude(values), factors)
    )
    share = min(sample_log_uniform(rng, 0.4, 1.5) * steps / other_steps, 0.9)
    return replace(sample, values=values * (1 + share * (factors - 1)))


def _move_launches(rng: np.random.Generator, values: np.ndarray, window: np.ndarray, horizon: int) -> int:
    count, age = min(-(-len(values) // 4), 16), min(int(24 ** rng.random() + 0.3), window.shape[1] - horizon)
    window[:count] = np.nan
    for row in range(count):
        life = values[row, np.argmax(~np.isnan(values[row])) :][: age + horizon]
        window[row, -age - horizon :][: len(life)] = life
    return count


def _downsample_rows(rng: np.random.Generator, values: np.ndarray, factor: int) -> np.ndarray:
    """Sums of so many steps, or one step in so many."""
    values = values[:, rng.integers(factor) :]
    blocks = values[:, : values.shape[1] // factor * factor].reshape(len(values), -1, factor)
    return blocks.sum(2) if rng.random() < 0.75 else blocks[..., 0]


def _augment_rows(rng: np.random.Generator, values: np.ndarray, seasons: Seasons) -> np.ndarray:
    """At random: mixup, a power transform, another season or trend, Poisson counts, noise, level shifts, negation."""
    (count, width), positive = values.shape, not (values < 0).any()
    if rng.random() < 0.15:  # TSMixup
        share, scaled = rng.beta(1.5, 1.5, (count, 1)), values / compute_mean_magnitude(values)
        mixed = share * scaled + (1 - share) * scaled[rng.permutation(count)]
        values = np.where(np.isnan(mixed).sum(1, keepdims=True) > np.isnan(scaled).sum(1, keepdims=True), scaled, mixed)
    if positive and rng.random() < 0.2:
        values = (values / compute_mean_magnitude(values)) ** rng.uniform(0.4, 1.8)
    steps = np.nan_to_num(np.abs(np.diff(values)))
    relative_step = compute_mean_magnitude(steps) if positive else 0 * compute_mean_magnitude(steps)
    relative_step = np.minimum(relative_step / compute_mean_magnitude(values), 0.3)  # a step, as a share of the level
    if seasons.short > 1 and rng.random() < 0.25:
        period = round(seasons.short)
        shape = scipy.signal.lfilter(
            [1], [1, -rng.uniform(0, 0.8)], rng.standard_normal(period) + rng.normal(0, 0.3, (count, period))
        )
        depth = np.minimum(relative_step * rng.uniform(0.5, 3), 0.4)
        if rng.random() < 0.4:  # deep and smooth, with each series' peak a little off the others'
            peaks = rng.random() + rng.normal(0, rng.uniform(0, 0.15), (count, 1))
            shape = np.cos(2 * np.pi * (np.arange(period) / period + peaks)) + 0.1 * shape
            depth = positive * rng.uniform(0.3, 2) * np.exp(rng.normal(0, 0.5, (count, 1))).clip(max=2)
        values = values * np.exp(depth * shape[:, np.arange(width) % period])
    if rng.random() < 0.15:
        rates = rng.normal(rng.normal(0.5, 0.6), 0.4, (count, 1)) * np.minimum(relative_step / seasons.short, 3 / width)
        values = values * np.exp(rates * np.arange(width))
    if positive and rng.random() < 0.1:
        rates = values / compute_mean_magnitude(values) * 10 ** rng.normal(rng.uniform(-0.3, 3), 0.5, (count, 1))
        values = rng.poisson(np.nan_to_num(rates).clip(max=1e9)) + 0 * rates
    elif rng.random() < 0.08:
        noise = rng.standard_normal(values.shape) * rng.uniform(0.2, 1.5)
        values = values * np.exp(relative_step * noise)
    if rng.random() < 0.06:  # most of the corpus's common shocks pass; these stay
        jumps = np.where(rng.random(width) < 10 ** rng.uniform(-2.1, -1.5), rng.standard_normal(width), 0)
        values = values * np.exp((jumps.cumsum() * relative_step * rng.normal(3, 1, (count, 1))).clip(-3, 3))
    return -values if rng.random() < 0.04 else values
