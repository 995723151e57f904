"""Other packages' forecasters. Each is imported on first use; `make peers` installs them."""

import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import torch

from icf.core.metrics import DECILES, NORMAL_DECILES, forecast_seasonal_naive
from tasks import Model, Task


def fill_gaps(history: np.ndarray) -> np.ndarray:
    """Interpolate, for peers that reject NaN. A trailing gap gets the recent median, not the last value."""
    series = pd.Series(history).interpolate(limit_area="inside")
    series = series.loc[series.first_valid_index() :]
    return series.fillna(series.dropna().tail(28).median()).to_numpy(copy=True)


@cache
def _load_timesfm() -> Any:
    import timesfm

    return timesfm.TimesFM_2p5_200M_torch.from_pretrained("google/timesfm-2.5-200m-pytorch")


def compile_timesfm(context: int, horizon: int, batch_size: int, **options: Any) -> Any:
    import timesfm

    config = timesfm.ForecastConfig(
        max_context=-(-context // 32) * 32,
        max_horizon=-(-horizon // 128) * 128,
        per_core_batch_size=batch_size,
        use_continuous_quantile_head=True,
        fix_quantile_crossing=True,
        **options,
    )
    _load_timesfm().compile(config)
    return _load_timesfm()


def create_official_timesfm(max_context: int, batch_size: int) -> Model:
    def forecast(task: Task) -> np.ndarray:
        context = min(int(task.history.lengths.max()), max_context)
        # It pads a short batch with dummy series, which would be an unfair cost.
        model = compile_timesfm(context, task.horizon, min(batch_size, len(task.history)))
        histories = [fill_gaps(values) if np.isnan(values[-1]) else values.copy() for values in task.history]
        return np.asarray(model.forecast(task.horizon, histories)[1][..., 1:], dtype=np.float64)

    return forecast


@cache
def load_chronos_pipeline(name: str) -> Any:
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained(name, device_map="cpu")


def create_chronos(name: str, batch_size: int, bfloat16: bool = False, **options: Any) -> Model:
    pipeline = load_chronos_pipeline(name)

    def forecast(task: Task) -> np.ndarray:
        deciles = np.empty((len(task.history), task.horizon, len(DECILES)))
        for rows, related in generate_batches(task, batch_size, options.get("cross_learning", False)):
            histories = [torch.tensor(values, dtype=torch.float32) for values in (*task.history.take(rows), *related)]
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                quantiles, _ = pipeline.predict_quantiles(
                    histories, prediction_length=task.horizon, quantile_levels=DECILES.tolist(), **options
                )
            deciles[rows] = [row.reshape(task.horizon, -1).double().numpy() for row in quantiles[: len(rows)]]
        return deciles

    return forecast


def generate_batches(task: Task, size: int, with_related: bool) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield rows of the histories, and the related series that pad the batch to `size`, cut at its first date."""
    history = task.history
    # The related series of a launch must be cut at that launch's own date.
    is_per_series = with_related and task.is_launch
    for rows in np.array_split(np.arange(len(history)), len(history) if is_per_series else -(-len(history) // size)):
        target_bytes = {values.tobytes() for values in history.take(rows)}
        known = task.related.truncate_at(history.ends[rows].min()) if with_related else history.take(rows[:0])
        # The latest to end come first, since the model aligns series at their ends.
        order = np.random.default_rng(0).permutation(np.flatnonzero(known.has_values))
        related = [
            values
            for values in known.take(order[np.argsort(-known.ends[order], kind="stable")])
            if values.tobytes() not in target_bytes
        ]
        yield rows, related[: size - len(rows)]


def fit_statistical_model(name: str, history: np.ndarray, season: int) -> Any:
    """Fit a model of statsforecast."""
    from statsforecast import models

    # R's auto.arima approximates the likelihood under this same rule.
    options = {"approximation": len(history) > 150 or season > 12} if name == "AutoARIMA" else {}
    fit = getattr(models, name)(season_length=season, **options).fit(history)
    # Relative errors so wide that one step's 80% band passes zero compound, to thousands of times the series' peak.
    if name == "AutoETS" and fit.model_["components"][0] == "M" and fit.model_["sigma2"] * NORMAL_DECILES[-1] ** 2 > 1:
        return models.AutoETS(season_length=season, model="AZZ").fit(history)
    return fit


def create_statistical(name: str, max_context: int, max_season: int) -> Model:
    import_module("statsforecast.models")  # here, where a missing package is not taken for a failed fit

    def forecast(task: Task) -> np.ndarray:
        season = round(task.history.seasons.short)
        season = season if season <= max_season else 1
        deciles = forecast_seasonal_naive(task.history, task.horizon, task.seasonality)
        for row, history in enumerate(task.history):
            values = fill_gaps(history)[-max_context:]
            try:
                with warnings.catch_warnings(action="ignore"):
                    fit = fit_statistical_model(name, values, season).predict(task.horizon, level=[20, 40, 60, 80])
            except Exception:  # too short or too flat to fit: the series keeps seasonal naive
                continue
            keys = ["lo-80", "lo-60", "lo-40", "lo-20", "mean", "hi-20", "hi-40", "hi-60", "hi-80"]
            quantiles = np.stack([np.asarray(fit[key]) for key in keys], axis=-1)
            if np.isfinite(quantiles).all():
                deciles[row] = quantiles
        return deciles

    return forecast
