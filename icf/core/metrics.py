"""Error metrics and the seasonal naive baseline. Outcomes are [series, horizon], with NaN where unknown."""

from statistics import NormalDist

import numpy as np

from icf.core.panel import Panel

DECILES = np.arange(1, 10) / 10
MEDIAN_INDEX = 4  # its index in DECILES
NORMAL_DECILES = np.array([NormalDist().inv_cdf(level) for level in DECILES])


def compute_finite_mean(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else np.nan


def compute_naive_scales(history: Panel, lag: int) -> np.ndarray:
    """Each series' mean absolute change over `lag` steps; NaN where that is zero or undefined."""
    scales = np.array([compute_finite_mean(np.abs(values[lag:] - values[:-lag])) for values in history])
    return np.where(scales > 0, scales, np.nan)


def is_scorable(outcome: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.isfinite(scales) & np.isfinite(outcome).any(1)


def compute_mase(median: np.ndarray, outcome: np.ndarray, scales: np.ndarray) -> float:
    return compute_finite_mean(np.abs(outcome - median) / scales[:, None])


def compute_wql(deciles: np.ndarray, outcome: np.ndarray) -> float:
    """Weighted quantile loss: twice the mean pinball loss over the mean absolute outcome."""
    error = outcome[..., None] - deciles
    pinball = np.maximum(DECILES * error, (DECILES - 1) * error)
    size = compute_finite_mean(np.abs(outcome))
    return 2 * compute_finite_mean(pinball) / size if size > 0 else np.nan


def compute_coverage(deciles: np.ndarray, outcome: np.ndarray) -> float:
    """Return the share of observed outcomes inside the 80% interval."""
    inside = (deciles[..., 0] <= outcome) & (outcome <= deciles[..., -1])
    return compute_finite_mean(np.where(np.isnan(outcome), np.nan, inside))


def forecast_seasonal_naive(history: Panel, horizon: int, lag: int) -> np.ndarray:
    """Return deciles that repeat the last season, with the normal interval of a seasonal random walk."""
    deciles = np.empty((len(history), horizon, len(DECILES)))
    steps = np.arange(horizon)
    for row, values in enumerate(history):
        period = lag if len(values) >= lag else 1
        # A missing value is forward-filled, or else takes the first observed one.
        observed = np.flatnonzero(~np.isnan(values))
        source_positions = len(values) - period + steps % period
        median = values[observed[np.maximum(np.searchsorted(observed, source_positions, side="right") - 1, 0)]]
        variance = np.nan_to_num(compute_finite_mean((values[period:] - values[:-period]) ** 2))
        spread = np.sqrt(variance * (steps // period + 1))
        deciles[row] = median[:, None] + spread[:, None] * NORMAL_DECILES
    return deciles
