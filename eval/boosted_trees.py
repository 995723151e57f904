"""Gradient-boosted trees on lag and calendar features, pooled over the panel and refitted for each task."""

import numpy as np
import pandas as pd

from icf.core.metrics import MEDIAN_INDEX, NORMAL_DECILES
from icf.core.panel import Panel
from tasks import Model, Task

RECENT_LAGS = 8
MEAN_SPANS = (4, 16, 64)
MAX_CUTOFF_LAG = 1024  # training cutoffs lie within so many steps of a series' end


def create_boosted_trees(row_count: int, iterations: int) -> Model:
    """One direct model for all steps, at each of the levels 0.1, 0.5 and 0.9; other deciles are split-normal."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    def forecast(task: Task) -> np.ndarray:
        history, horizon = task.history, task.horizon
        series = np.repeat(np.arange(len(history)), horizon)
        steps, max_history = np.tile(np.arange(horizon), len(history)), int(history.lengths.max())
        features, center, scale = build_features(history, series, history.lengths[series], steps, max_history)
        # Where series end on different dates, the model sees the others' later values, which favors it.
        pool = task.related
        training_features, labels = _sample_training_rows(pool, horizon, max_history, row_count)
        is_used = np.isfinite(training_features).any(0)
        low, median, high = np.sort(
            [
                HistGradientBoostingRegressor(loss="quantile", quantile=level, max_iter=iterations, random_state=0)
                .fit(training_features[:, is_used], labels)
                .predict(features[:, is_used])
                for level in (0.1, 0.5, 0.9)
            ],
            axis=0,
        )[..., None]
        half_widths = np.where(np.arange(len(NORMAL_DECILES)) < MEDIAN_INDEX, median - low, high - median)
        deciles = center[:, None] + scale[:, None] * (median + half_widths * NORMAL_DECILES / NORMAL_DECILES[-1])
        deciles = deciles.reshape(len(history), horizon, -1)
        return deciles.clip(0) if np.nanmin(np.r_[history.values, pool.values]) >= 0 else deciles

    return forecast


def _sample_training_rows(pool: Panel, horizon: int, max_history: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng, spans = np.random.default_rng(0), np.clip(pool.lengths - 1, 0, MAX_CUTOFF_LAG)
    series = rng.choice(len(pool), row_count, p=spans / spans.sum())
    steps = rng.integers(np.minimum(spans[series], horizon))
    cutoffs = pool.lengths[series] - 1 - steps - rng.integers(spans[series] - steps)
    features, center, scale = build_features(pool, series, cutoffs, steps, max_history)
    labels = (pool.gather_windows(series, cutoffs + steps, 1)[:, 0] - center) / scale
    return features[np.isfinite(labels)], labels[np.isfinite(labels)]


def build_features(
    panel: Panel, series: np.ndarray, cutoffs: np.ndarray, steps: np.ndarray, max_history: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features for the value at `cutoffs + steps`, and the center and scale that normalize them."""
    width = MEAN_SPANS[-1]
    window = panel.gather_windows(series, cutoffs - width, width)
    window[:, : max(width - max_history, 0)] = np.nan
    frame = pd.DataFrame(window)
    means = [frame.iloc[:, -span:].mean(axis=1).to_numpy() for span in MEAN_SPANS]
    center = pd.DataFrame(means).bfill().iloc[0].fillna(0).to_numpy()
    scale = np.nan_to_num(frame.std(axis=1, ddof=0).to_numpy() + 0.02 * np.abs(means[-1]))
    scale = np.where(scale > 0, scale, 1)
    values, phases = [*window[:, -RECENT_LAGS:].T, *means, np.zeros(len(series))], []
    for period in panel.seasons:
        phases.append(panel.get_dates(series, cutoffs + steps) % period)
        for order in (1, 2, 3):
            lags = np.round((steps // period + order) * period).astype(np.int64)
            seasonal = panel.gather_windows(series, cutoffs + steps - lags, 1)[:, 0]
            values.append(np.where((lags > steps) & (lags - steps <= max_history), seasonal, np.nan))
    normalized = (np.array(values) - center) / scale
    return np.column_stack([*normalized, *phases, steps, np.isfinite(window).sum(1)]), center, scale
