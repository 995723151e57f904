"""Plots of forecasts, backtests, sample paths and explanations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from icf.core.forecast import Forecast
from icf.core.metrics import MEDIAN_INDEX
from icf.core.options import DEFAULT_LEVELS
from icf.evaluation.backtest import Backtest
from icf.evaluation.explain import Explanation
from icf.io.cells import TARGET_NAME, format_series_names
from icf.io.options import TableOptions
from icf.io.reshape import to_pandas
from icf.io.table import Table
from icf.pipeline.demand import read_demand_table
from icf.reporting import charts, formatting
from icf.reporting.charts import BLUE, GREY, Chart, NotebookFigure
from icf.reporting.summary import ForecastResults
from icf.simulation.paths import Paths

DEFAULT_PLOT_COUNT = 4  # series, unless others are named
MAX_PLOT_COUNT = 100
MAX_DRAWN_PATHS = 20


def plot_results(
    results: ForecastResults, rows: Sequence[int], explanations: Mapping[int, Explanation]
) -> NotebookFigure:
    """Draw these series of a run, each beside its attended windows if it has an explanation."""
    table, horizon, control = results.table, results.request.horizon, results.control
    future = table.get_future_times(horizon)
    return charts.draw_forecast_figure(
        [
            Chart(
                table.names[row],
                _get_history(table, row),
                future[row * horizon : (row + 1) * horizon],
                results.forecast[row],
                control.median[row] if control is not None and table.panel.has_values[row] else None,
                explanations.get(row),
            )
            for row in rows
        ]
    )


def plot_explanation(explanation: Explanation) -> NotebookFigure:
    median, steps = explanation.quantiles[:, MEDIAN_INDEX], explanation.forecast
    forecast = Forecast(median, explanation.quantiles, DEFAULT_LEVELS, median)
    zero_shot = steps["zero_shot"].to_numpy() if steps["difference"].any() else None
    return charts.draw_forecast_figure(
        [Chart(explanation.name, explanation.past, steps.index, forecast, zero_shot, explanation)]
    )


def plot_forecast(forecast: Forecast, items: Any = None) -> NotebookFigure:
    """Draw a forecast of arrays, whose series are numbered from 0."""
    series_count, horizon = np.atleast_2d(forecast.median).shape
    series_charts = []
    for row in _find_rows([str(row) for row in range(series_count)], items):
        values = np.empty(0) if forecast.history is None else forecast.history[row]
        past, future = pd.Series(values, pd.RangeIndex(1 - len(values), 1)), pd.RangeIndex(1, horizon + 1)
        is_single = forecast.median.ndim == 1
        series_charts.append(
            Chart("" if is_single else f"Series {row}", past, future, forecast if is_single else forecast[row])
        )
    return charts.draw_forecast_figure(series_charts)


def plot(forecast: Any, history: Any = None, items: Any = None, **options: Any) -> NotebookFigure:
    """Draw a frame from `predict_df` or `Paths.summary`.

    Args:
        history: the frame that was forecast.
        items: the id of a series, or a list of ids. By default the first four are drawn.
        options: those of `predict_df` that say how to read `history`, such as `target` and `missing`.
    """
    frame = to_pandas(forecast).reset_index(drop=True)
    if "predictions" not in frame.columns[1:]:
        raise ValueError("The first argument must be a forecast from predict_df: it has no column 'predictions'.")
    *keys, time = frame.columns[: frame.columns.get_loc("predictions")]
    names = pd.Series(_get_names(frame[keys]))
    levels = {
        level: column for column in frame.columns[len(keys) + 1 :] if (level := formatting.parse_quantile_level(column))
    }
    levels = dict(sorted(levels.items()))
    if history is None and options:
        raise ValueError(f"{min(options)} says how to read history, which was not passed.")
    table = None if history is None else _read_history(to_pandas(history), keys, time, options)
    series_charts, distinct = [], names.unique().tolist()
    for name in (distinct[row] for row in _find_rows(distinct, items)):
        rows = frame[names == name]
        future, median = pd.Index(rows[time]), rows["predictions"].to_numpy(float)
        if future.dtype == object:
            future = pd.DatetimeIndex(future)
        quantiles, mean = rows[list(levels.values())].to_numpy(float), np.asarray(rows.get("mean", median), float)
        past = (
            _get_history(table, table.find_series(name if keys else None)) if table else pd.Series(np.nan, future[:0])
        )
        series_charts.append(Chart(name, past, future, Forecast(median, quantiles, tuple(levels), mean)))
    return charts.draw_forecast_figure(series_charts)


def plot_paths(paths: Paths, items: Any = None) -> NotebookFigure:
    names, horizon = _get_names(paths.ids), paths.values.shape[1]
    series_charts = []
    for row in _find_rows(names, items):
        future = paths.times[row * horizon : (row + 1) * horizon]
        past = _get_history(paths.history, row) if paths.history else pd.Series(np.nan, future[:0])
        forecast = paths.take(np.array([row])).forecast()[0]
        series_charts.append(Chart(names[row], past, future, forecast, paths=paths.values[row, :, :MAX_DRAWN_PATHS]))
    return charts.draw_forecast_figure(series_charts)


def plot_backtest(backtest: Backtest, items: Any = None) -> NotebookFigure:
    """Draw the error by step, and then each series' past forecasts over what happened."""
    row_names = np.asarray(backtest.row_series_names)
    names = pd.unique(row_names).tolist()
    rows = _find_rows(names, items)
    figure = charts.create_figure(9, len(rows) + 1)
    error_axes, *grid = figure.subplots(len(rows) + 1)
    steps = backtest.by_step
    charts.draw_line(error_axes, steps.index, steps["wape"].to_numpy(), color=BLUE, lw=1.8, label="forecast")
    charts.draw_line(
        error_axes, steps.index, steps["baseline_wape"].to_numpy(), color=GREY, ls=":", label=backtest.baseline
    )
    charts.format_axes(error_axes, steps.index)
    error_axes.set(xlabel="steps ahead", ylim=(0, None))
    error_axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    error_axes.set_title("Error (WAPE) by step", loc="left", fontsize=11)

    table = backtest.table
    for axes, name in zip(grid, (names[row] for row in rows), strict=True):
        tests = backtest.forecasts[row_names == name]
        if backtest.is_launch_test:
            times, starts = tests["age"] + tests["step"], tests["age"]
            past = tests["actual"].groupby(times).first()
            axes.set_xlabel("steps since launch")
        else:
            times, starts = tests[table.time_column], tests["cutoff"]
            past = _get_history(table, table.find_series(name))
            first = max(int(past.index.searchsorted(times.min())) - max(len(steps), 12), 0)
            past = past.iloc[first : int(past.index.searchsorted(times.max())) + 1]
        charts.draw_line(axes, past.index, past.to_numpy(), color="black", lw=1.2, label="what happened")
        for _, test in tests.groupby(starts):
            future = pd.Index(times[test.index])
            charts.draw_band(axes, future, test["0.1"].to_numpy(), test["0.9"].to_numpy(), "80% band")
            charts.draw_line(axes, future, test["predictions"].to_numpy(), color=BLUE, lw=1.8, label="forecast")
            charts.draw_line(axes, future, test["baseline"].to_numpy(), color=GREY, ls=":", label=backtest.baseline)
        charts.format_axes(axes, past.index)
        charts.set_title(axes, name)
    charts.add_legend(figure, [error_axes, *grid])
    return figure


def _read_history(history: pd.DataFrame, keys: list[Any], time_column: Any, options: dict[str, Any]) -> Table:
    """The forecast's id and time columns are the defaults for those of `history`. A wide table has neither."""
    ids = [key for key in keys if key != TARGET_NAME]
    defaults: dict[str, Any] = {"id_column": ids} if ids and set(ids) <= set(history) else {}
    defaults |= {"timestamp_column": time_column} if time_column in history else {}
    return read_demand_table(history, TableOptions(**defaults | options))


def _get_history(table: Table, row: int) -> pd.Series:
    """Every step that the model saw, with the gaps and zeros that have no row in the table."""
    return pd.Series(table.panel[row], pd.Index(table.get_series_times(row)))


def _get_names(ids: pd.DataFrame) -> list[str]:
    return format_series_names(ids) or ["Total"] * len(ids)


def _find_rows(names: list[str], items: Any) -> list[int]:
    """An id in several columns is a tuple, so several ids come in any other collection."""
    if items is None:
        return list(range(min(len(names), DEFAULT_PLOT_COUNT)))
    is_collection = pd.api.types.is_list_like(items) and not isinstance(items, tuple)
    requested = [
        "/".join(map(str, item)) if isinstance(item, tuple) else str(item)
        for item in (items if is_collection else [items])
    ]
    if not 1 <= len(requested) <= MAX_PLOT_COUNT:
        raise ValueError(f"Name from 1 to {MAX_PLOT_COUNT} series to draw, not {len(requested):,}.")
    if unknown := [name for name in requested if name not in names]:
        raise ValueError(f"There is no series {unknown[0]!r} to draw. Name one such as {names[0]!r}.")
    return [names.index(name) for name in requested]
