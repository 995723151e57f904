"""Baselines that need no training: seasonal naive, parroting, and the mean curve of earlier launches."""

import numpy as np

from icf.core.metrics import DECILES, MEDIAN_INDEX, NORMAL_DECILES, forecast_seasonal_naive
from icf.core.panel import Panel
from peers import fill_gaps
from tasks import Model, Task


def create_seasonal_naive() -> Model:
    return lambda task: forecast_seasonal_naive(task.history, task.horizon, task.seasonality)


def create_parroting(motif: int, examples: bool = False) -> Model:
    """Copy what followed the window closest to the last `motif` points: an earlier one, or one of the `examples`."""

    def forecast(task: Task) -> np.ndarray:
        deciles = forecast_seasonal_naive(task.history, task.horizon, task.seasonality)
        for row, history in enumerate(task.history):
            values = fill_gaps(history)
            width = min(max(motif, round(task.history.seasons.short)), len(values) // 3)
            if not width:
                continue
            matches = [_find_closest_window(values, values[-width:], 1)]
            for other in task.related.truncate_at(task.history.ends[row]) if examples else ():
                if np.isfinite(other).sum() >= width + task.horizon:
                    matches.append(_find_closest_window(fill_gaps(other), values[-width:], task.horizon))
            distance, continuation = min(matches, key=lambda match: match[0])
            deciles[row] = np.resize(continuation, task.horizon)[:, None] + distance * NORMAL_DECILES
        return deciles

    return forecast


def _find_closest_window(series: np.ndarray, motif: np.ndarray, min_continuation: int) -> tuple[float, np.ndarray]:
    """Return the distance of the closest window, and the values after it."""
    windows = np.lib.stride_tricks.sliding_window_view(series[:-min_continuation], len(motif))
    distances = np.sqrt(((windows - motif) ** 2).mean(axis=1))
    return distances.min(), series[distances.argmin() + len(motif) :]


def create_mean_curve(scale_steps: int, average: str) -> Model:
    """Average earlier launches at the same ages, scaled to the product's last `scale_steps` values.

    `average` is "mean" or "median". The other deciles are those of the earlier launches, each scaled likewise.
    """

    def forecast(task: Task) -> np.ndarray:
        histories = zip(task.history, task.history.ends, strict=True)
        return np.array(
            [forecast_one(values, task.related.truncate_at(end), task.horizon) for values, end in histories]
        )

    def forecast_one(history: np.ndarray, earlier: Panel, horizon: int) -> np.ndarray:
        age = 0 if np.isnan(history).all() else len(history)
        curves = earlier.gather_windows(np.arange(len(earlier)), earlier.observed_span[0], age + horizon)
        recent = slice(max(age - scale_steps, 0), age)
        size = np.nansum(history[recent]) if age else 1.0
        sizes = np.nansum(curves[:, recent] * np.isfinite(history[recent]), 1) if age else np.ones(len(curves))
        deciles = np.full((horizon + 1, len(DECILES)), np.nan_to_num(history[-1]))
        for step, values in enumerate(curves[:, age:].T, 1):
            if (is_known := np.isfinite(values) & (sizes > 0)).any():
                deciles[step] = size * np.quantile(values[is_known] / sizes[is_known], DECILES)
                if average == "mean":
                    center = size * values[is_known].sum() / sizes[is_known].sum()
                    deciles[step, :MEDIAN_INDEX] = deciles[step, :MEDIAN_INDEX].clip(max=center)
                    deciles[step, MEDIAN_INDEX:] = np.r_[center, deciles[step, MEDIAN_INDEX + 1 :].clip(center)]
            else:  # no earlier launch is that old yet
                deciles[step] = deciles[step - 1]
        return deciles[1:]

    return forecast
