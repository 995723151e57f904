"""A Gaussian copula over steps and series, estimated from the panel's own history.

The estimate needs residuals from many dates, and the model's would cost a forecast for each. So they are the
residuals of exponential smoothing. Only the ranks of the samples come from here; their values are the model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import scipy

from icf.core.panel import Panel

MAX_WINDOW = 256  # past steps
SMOOTHING_RATES = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0], dtype=np.float32)
PRIOR_WEIGHT = 4  # of the panel's average, in residuals of a series
PRIOR_RATE, PRIOR_CORRELATION = 0.5, 0.1  # for a panel with no residuals
LAG_DECAY = 4  # a correlation at a lag of window / LAG_DECAY keeps 1/e of its estimate
# The model's errors persist longer than the smoother's, so the level starts with an error of this many residuals
# times sqrt(rate). Chosen by the calibration of totals on the validation panels.
INITIAL_LEVEL_ERROR = 0.9
CLIP_THRESHOLD = 3  # root mean squares


@dataclass(frozen=True)
class Copula:
    """The covariance of two series is the dot product of their `residuals`, plus an equicorrelated prior."""

    residuals: np.ndarray  # [series, window] one step ahead, right-aligned, and 0 where unknown
    common_loadings: np.ndarray  # [series, 1] on a shock that all series share
    unique_loadings: np.ndarray  # [series, 1] on each series' own shock
    rates: np.ndarray  # [series, 1] the share of a shock that persists into all later steps

    @classmethod
    def fit(cls, panel: Panel) -> Self:
        residuals, rates = _compute_residuals(panel)
        norms = np.linalg.norm(np.nan_to_num(residuals), axis=1, keepdims=True)
        counts = (~np.isnan(residuals)).sum(1, keepdims=True) * (norms > 1e-4)
        residuals = np.nan_to_num(residuals) * (counts > 0) / norms.clip(1e-4)
        weights = counts / (counts + PRIOR_WEIGHT)

        mean_rate = ((rates * counts).sum() + PRIOR_RATE * PRIOR_WEIGHT) / (counts.sum() + PRIOR_WEIGHT)
        rates = weights * rates + (1 - weights) * mean_rate
        rates[~panel.has_values] = 1  # a launch that starts low stays low
        correlation = _compute_mean_correlation(residuals, int(np.count_nonzero(counts)))
        common, unique = np.sqrt((1 - weights) * correlation), np.sqrt((1 - weights) * (1 - correlation))
        return cls(*(array.astype(np.float32) for array in (residuals * np.sqrt(weights), common, unique, rates)))

    def compute_sum_variances(self, matrix: scipy.sparse.csr_array) -> np.ndarray:
        """Compute the variance of each weighted sum, a row of `matrix`, of the series' unit shocks."""
        shared = matrix @ np.hstack([self.residuals, self.common_loadings])
        return (shared**2).sum(1) + matrix.power(2) @ self.unique_loadings[:, 0] ** 2

    def sample_steps(
        self, path_count: int, shared_rng: np.random.Generator, unique_rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Yield normal errors [series, paths], one step after another.

        Each path gives the past dates random weights, the same for all series, and the weights shift by one date
        with each step. That reproduces the covariances at every lag with no matrix of series by series. Panels whose
        `shared_rng` has the same seed are correlated as if they were one panel.
        """
        series_count, window = self.residuals.shape
        retention = np.float32(np.exp(-LAG_DECAY / window))

        def sample_shared(row_count: int) -> np.ndarray:
            return shared_rng.standard_normal((row_count, path_count), np.float32)

        def sample_shock(weights: np.ndarray) -> np.ndarray:
            unique = self.unique_loadings * unique_rng.standard_normal((series_count, path_count), np.float32)
            return self.residuals @ weights[-window:] + self.common_loadings * sample_shared(1) + unique

        weights = sample_shared(MAX_WINDOW)
        level = INITIAL_LEVEL_ERROR * np.sqrt(self.rates) * sample_shock(sample_shared(MAX_WINDOW))
        while True:
            shock = sample_shock(weights)
            yield level + shock
            level += self.rates * shock
            weights[1:] = retention * weights[:-1] + np.sqrt(1 - retention**2) * sample_shared(MAX_WINDOW - 1)
            weights[:1] = sample_shared(1)


def _compute_residuals(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' clipped residuals [series, window] under its best smoothing rate, and that rate."""
    window = int(min(panel.lengths.max(), MAX_WINDOW))
    values = _compute_normal_scores(panel.gather_windows(np.arange(len(panel)), panel.lengths - window, window))
    for season in sorted({round(season) for season in panel.seasons if 1.5 <= season < window}):
        values = _remove_season(values, season)
    rates = _select_rates(values)
    residuals = np.stack(list(_iterate_smoothing_errors(values, rates)), axis=1)
    limit = CLIP_THRESHOLD * np.sqrt(_compute_row_means(residuals**2))
    clipped = residuals.clip(-limit, limit)
    # The mean is a trend's lag, which persists. Clipping must not change it.
    return clipped + _compute_row_means(residuals - clipped), rates[:, None]


def _compute_mean_correlation(unit_residuals: np.ndarray, series_count: int) -> float:
    if series_count < 2:
        return PRIOR_CORRELATION
    off_diagonal_sum = (unit_residuals.sum(0) ** 2).sum() - series_count
    return float(np.clip(off_diagonal_sum / (series_count * (series_count - 1)), 0, 1))


def _compute_row_means(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, 1, keepdims=True) / (~np.isnan(values)).sum(1, keepdims=True).clip(1)


def _compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Replace each row by the normal quantiles of its ranks, so that a few large sales do not dominate."""
    counts = (~np.isnan(values)).sum(1, keepdims=True)
    ranks = pd.DataFrame(values).rank(axis=1).to_numpy()
    return scipy.special.ndtri(ranks / (counts + 1)).astype(np.float32)


def _select_rates(values: np.ndarray) -> np.ndarray:
    """Take the lowest rate whose loss is close to the best. Rare sales are a small sample, and get more tolerance."""
    losses = sum(np.nan_to_num(errors) ** 2 for errors in _iterate_smoothing_errors(values, SMOOTHING_RATES[:, None]))
    squares, counts = (values - _compute_row_means(values)) ** 2, (~np.isnan(values)).sum(1).clip(1)
    kurtosis = (_compute_row_means(squares**2) / (_compute_row_means(squares) ** 2).clip(1e-12))[:, 0]
    tolerances = (kurtosis - 3).clip(0) / counts
    return SMOOTHING_RATES[np.argmax(losses <= np.min(losses, axis=0) * (1 + tolerances), axis=0)]


def _remove_season(values: np.ndarray, season: int) -> np.ndarray:
    """Subtract the leave-one-out mean of each phase, shrunk by its regression coefficient."""
    sums, counts = (
        scipy.ndimage.uniform_filter1d(array, season, mode="constant")
        for array in (np.nan_to_num(values), 1.0 * ~np.isnan(values))
    )
    detrended = values - sums / counts.clip(1e-9)
    cycles = np.pad(detrended, ((0, 0), (0, -values.shape[1] % season)), constant_values=np.nan)
    cycles = cycles.reshape(len(values), -1, season)
    other_counts = (~np.isnan(cycles)).sum(1, keepdims=True) - 1
    pattern = (np.nansum(cycles, 1, keepdims=True) - cycles) / other_counts.clip(1)
    pattern = np.nan_to_num(pattern.reshape(len(values), -1)[:, : values.shape[1]])
    coefficient = _compute_row_means(detrended * pattern) / _compute_row_means(pattern**2).clip(1e-9)
    return (values - coefficient.clip(0, 1) * pattern).astype(np.float32)


def _iterate_smoothing_errors(values: np.ndarray, rates: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each step's errors. The level starts as a running mean, so a low rate is not tied to the first value."""
    level = np.zeros(np.broadcast_shapes(rates.shape, (len(values),)), np.float32)
    observed_counts = np.zeros(len(values), np.float32)
    for value in np.ascontiguousarray(values.T):
        is_observed = ~np.isnan(value)
        error = np.where(is_observed, value - level, 0)
        yield np.where(is_observed & (observed_counts > 0), error, np.nan)
        observed_counts += is_observed
        level += np.maximum(rates, 1 / np.maximum(observed_counts, 1)) * error
