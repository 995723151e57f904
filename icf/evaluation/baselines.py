"""The simple forecasts that a backtest compares with, and the choice of the best."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from icf.core.metrics import DECILES, forecast_seasonal_naive
from icf.core.panel import Panel
from icf.io.table import Table

LAST_YEAR, SEASONAL_NAIVE, LAST_VALUE, MOVING_MEDIAN = "last year", "seasonal naive", "last value", "moving median"
MEDIAN_WINDOWS = (4, 12, 48)  # observed values
_PERIOD_DAYS = {"the last day": (0.95, 1.05), "last week": (6.9, 7.1), "last year": (357, 372)}


class Baseline(NamedTuple):
    method: str
    description: str  # as in "repeating last year"
    deciles: np.ndarray  # [series, horizon, 9]
    is_applicable: np.ndarray  # [series]; a shorter history gets a simpler forecast, which is never selected


def forecast_baselines(history: Panel, horizon: int, table: Table | None) -> Iterator[Baseline]:
    """Yield the baselines in order of preference. Without a `table`, as for launches, none is seasonal."""
    short, long = compute_seasonal_lags(history) if table else (1, 1)
    observed_lengths = history.lengths - history.observed_span[0]
    deciles = forecast_seasonal_naive(history, horizon, short)
    if long > short:
        is_applicable = observed_lengths >= long
        yearly = np.where(is_applicable[:, None, None], forecast_seasonal_naive(history, horizon, long), deciles)
        yield Baseline(LAST_YEAR, _describe_lag(long, table), yearly, is_applicable)
    yield Baseline(SEASONAL_NAIVE, _describe_lag(short, table), deciles, observed_lengths >= short)
    if short > 1:
        yield Baseline(
            LAST_VALUE, _describe_lag(1, table), forecast_seasonal_naive(history, horizon, 1), history.has_values
        )
    for window in MEDIAN_WINDOWS:
        deciles = np.repeat(_compute_recent_deciles(history, window)[:, None], horizon, axis=1)
        yield Baseline(f"{MOVING_MEDIAN} {window}", "a moving median", deciles, history.has_values)


def forecast_previous_launch(launches: Panel, rows: np.ndarray, horizon: int) -> Iterator[Baseline]:
    """Yield the methods of `forecast_baselines` for age 0, where all repeat what was known of the launch before."""
    dates = launches.ends - launches.lengths
    order = np.argsort(dates, kind="stable")
    previous = order[np.searchsorted(dates[order], dates[rows] - 1, "right") - 1]
    values = launches.gather_windows(previous, np.zeros_like(rows), horizon)
    values[launches.get_dates(previous[:, None], np.arange(horizon) + 1) > dates[rows, None]] = np.nan
    deciles = np.repeat(pd.DataFrame(values).ffill(axis=1).to_numpy()[..., None], len(DECILES), -1)
    for method in (SEASONAL_NAIVE, *(f"{MOVING_MEDIAN} {window}" for window in MEDIAN_WINDOWS)):
        yield Baseline(method, "repeating the launch before", deciles, np.full(len(rows), method == SEASONAL_NAIVE))


def compute_seasonal_lags(panel: Panel) -> tuple[int, int]:
    """Return the short season, and the long one as a multiple of it, so that a year of days keeps its weekdays."""
    short = max(round(panel.seasons.short), 1)
    return short, short * max(round(panel.seasons.long / short), 1)


def select_best_baseline(candidates: Mapping[str, pd.DataFrame], actual: pd.Series) -> pd.DataFrame:
    """Among the rows to which the same candidates apply, take the candidate with the least absolute error.

    A candidate has the columns of a forecast, and a `description` that is missing where it does not apply.
    """
    frames = list(candidates.values())
    descriptions = pd.concat([frame["description"] for frame in frames], axis=1, ignore_index=True)
    classes = descriptions.groupby(list(descriptions), dropna=False).ngroup()
    errors = pd.concat([(frame["predictions"] - actual).abs() for frame in frames], axis=1, ignore_index=True)
    total_errors = errors.fillna(0).where(descriptions.notna(), np.inf).groupby(classes).sum()
    choices = total_errors.to_numpy().argmin(1)[classes]
    return pd.concat([frame[choices == index] for index, frame in enumerate(frames)]).sort_index()


def _compute_recent_deciles(history: Panel, window: int) -> np.ndarray:
    is_observed = ~np.isnan(history.values)
    counts = np.add.reduceat(is_observed, history.offsets, dtype=np.int64)
    observed = Panel(history.values[is_observed], counts, history.ends)
    ordered = np.sort(observed.gather_windows(np.arange(len(history)), counts - window, window))
    positions = (np.minimum(counts, window)[:, None] - 1) * DECILES
    below, above = (np.take_along_axis(ordered, each(positions).astype(np.int64), 1) for each in (np.floor, np.ceil))
    return below + positions % 1 * (above - below)


def _describe_lag(lag: int, table: Table | None) -> str:
    if table:
        times = table.get_times_at(np.zeros(2, dtype=np.int64), table.panel.lengths[0] - np.array([1, 1 + lag]))
        times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
        days = (times[0] - times[1]) / pd.Timedelta(days=1) if isinstance(times, pd.DatetimeIndex) else 0
        for period, (low, high) in _PERIOD_DAYS.items():
            if low <= days <= high and (lag > 1 or period == "last year"):
                return f"repeating {period}"
    return f"repeating the last {f'{lag} steps' if lag > 1 else 'value'}"
