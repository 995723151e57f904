"""Probes for the biases that patching, embedding and the loss give a forecasting model.

The kinds are those of Yu and others, "Understanding the Implicit Biases of Design Choices for Time Series Foundation
Models", ICLR 2026. The series and the measures are our own. No model is told a season.
"""

from functools import partial

import numpy as np
from numpy.random import Generator

from icf.core.metrics import MEDIAN_INDEX
from icf.core.panel import Seasons
from probing import Probe, forecast_series
from tasks import Model

HISTORY_LENGTH, HORIZON = 384, 32
STEPS = np.arange(HISTORY_LENGTH + HORIZON)


def forecast_median(model: Model, series: np.ndarray) -> np.ndarray:
    return forecast_series(model, series[:HISTORY_LENGTH], HORIZON, Seasons())[:, MEDIAN_INDEX]


def compute_pattern_loss(model: Model, rng: Generator, pattern: np.ndarray, background: np.ndarray | float) -> float:
    """Return the share of `pattern` that the forecast lacks or adds: 0 if it is kept, 1 if it is smoothed away."""
    clean = pattern + background
    error = clean[HISTORY_LENGTH:] - forecast_median(model, clean + rng.normal(0, 0.05 * pattern.std(), len(clean)))
    # An error in the background's level or curvature is unrelated to the pattern, so those are fitted beside it.
    terms = np.c_[pattern[HISTORY_LENGTH:], np.vander(np.linspace(-1, 1, HORIZON), 3)]
    return abs(float(np.linalg.lstsq(terms, error)[0][0]))


def sample_wave(rng: Generator, min_period: float, max_period: float) -> np.ndarray:
    return np.sin(2 * np.pi * (STEPS / rng.uniform(min_period, max_period) + rng.random()))


def probe_frequency(model: Model, rng: Generator, periods: tuple[float, float]) -> float:
    return compute_pattern_loss(model, rng, sample_wave(rng, *periods), 10 + sample_wave(rng, 70, 110))


def probe_motif(model: Model, rng: Generator, periods: tuple[int, ...]) -> float:
    return compute_pattern_loss(model, rng, np.resize(rng.standard_normal(rng.choice(periods)), len(STEPS)), 10)


def probe_amplitude_ratio(model: Model, rng: Generator, ratio: float) -> float:
    return compute_pattern_loss(model, rng, sample_wave(rng, 7, 10), ratio * (2 + sample_wave(rng, 70, 110)))


def probe_two_levels(model: Model, rng: Generator, is_low: bool) -> float:
    """The series changes level every 64 steps, and is forecast from the middle of one."""
    is_high = is_low == (STEPS + 32) // 64 % 2
    return compute_pattern_loss(model, rng, sample_wave(rng, 7, 10), 1 + 40 * is_high)


def probe_two_states(model: Model, rng: Generator, stall_probability: float) -> float:
    """A square wave whose clock stalls at random. A true median is 0 or 1, and 1 is returned for a flat one half."""
    states = np.cumsum(rng.random(len(STEPS)) >= stall_probability) // 4 % 2
    median = forecast_median(model, states + rng.normal(0, 0.01, len(STEPS)))
    return 2 * float(np.minimum(np.abs(median), np.abs(1 - median)).mean())


BIASES = {
    title: Probe(compute_error, limit=None)
    for title, compute_error in {
        "A wave of 12 to 16 steps, on a slow one": partial(probe_frequency, periods=(12, 16)),
        "A wave of 2.2 to 4 steps, on a slow one": partial(probe_frequency, periods=(2.2, 4)),
        "A motif that fits the patch: 16 or 32 steps": partial(probe_motif, periods=(16, 32)),
        "A motif that does not: 19, 23, 29 or 37 steps": partial(probe_motif, periods=(19, 23, 29, 37)),
        "A wave on one 4 times as large": partial(probe_amplitude_ratio, ratio=4),
        "A wave on one 40 times as large": partial(probe_amplitude_ratio, ratio=40),
        "A wave at the high one of two levels": partial(probe_two_levels, is_low=False),
        "A wave at the level near zero": partial(probe_two_levels, is_low=True),
        "Regression to the mean: two states, on time": partial(probe_two_states, stall_probability=0),
        "Regression to the mean: two states, stalling": partial(probe_two_states, stall_probability=0.2),
    }.items()
}
