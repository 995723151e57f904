"""Where a backtest forecasts from: past dates, or the ages of past launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from icf.core.options import check_number
from icf.core.panel import Panel
from icf.evaluation.saved_forecast import STEP_KEY, SavedForecast
from icf.io.dates import parse_times
from icf.io.table import Table
from icf.pipeline.catalog import Catalog
from icf.pipeline.launches import MAX_NEW_AGE, compute_ages
from icf.pipeline.request import ForecastRequest

DEFAULT_ORIGIN_COUNT = 3
DEFAULT_AGES = (2, 4, 8)  # unless the table has new series
NEW_SERIES_AGE = 8  # a series is new below this age, or while it is too short to test at the horizon
MAX_LAUNCHES = 300


@dataclass(frozen=True)
class Origin:
    """One test: some series, and their request as it was at the time."""

    test_index: int
    rows: np.ndarray
    lengths: np.ndarray  # of their histories
    request: ForecastRequest


def compute_rolling_lengths(panel: Panel, horizon: int, origin_count: int) -> list[np.ndarray]:
    """Return the history lengths at origins one horizon apart, counted back from each series' end."""
    return [panel.lengths - (index + 1) * horizon for index in range(min(origin_count, panel.lengths.max() // horizon))]


def compute_cutoff_lengths(table: Table, cutoffs: Sequence[Any]) -> list[np.ndarray]:
    """Return the history lengths for each cutoff, which is the last time that a forecast may know."""
    times = table.get_step_times()
    return [
        np.add.reduceat(times <= _parse_cutoff(cutoff, times, table), table.panel.offsets, dtype=np.int64)
        for cutoff in cutoffs
    ]


def locate_saved_rows(saved: SavedForecast, table: Table) -> pd.DataFrame:
    """Return the table's `row`, the history `length` and the `step` of each saved row that the table has."""
    steps = saved.list_steps(table).drop(columns="actual").drop_duplicates(STEP_KEY)
    rows = saved.select_rows(steps["series"].unique())
    rows = rows.merge(steps, "left", STEP_KEY).set_axis(rows.index)
    if "cutoff" in rows:
        cutoffs = steps.rename(columns={"time": "cutoff"})
        rows["length"] = rows[["series", "cutoff"]].merge(cutoffs, "left")["position"].to_numpy() + 1
    else:
        rows["length"] = rows.groupby("window")["position"].transform("first", skipna=False)
    rows["step"] = rows["position"] - rows["length"] + 1
    return rows.loc[rows["step"] > 0, ["row", "length", "step"]].drop_duplicates().astype(np.int64)


def compute_saved_lengths(saved_rows: pd.DataFrame, series_count: int) -> list[np.ndarray]:
    """Return the history lengths at each series' latest saved cutoff, then at the one before, and so on."""
    windows = saved_rows[["row", "length"]].drop_duplicates()
    ranks = windows.groupby("row")["length"].rank(ascending=False)
    return [
        rows.set_index("row")["length"].reindex(range(series_count), fill_value=0).to_numpy()
        for _, rows in windows.groupby(ranks)
    ]


def iterate_dated_origins(
    request: ForecastRequest, history_lengths: Sequence[np.ndarray], candidates: np.ndarray
) -> Iterator[Origin]:
    """Yield a test of the `candidates` for each distinct array of `history_lengths` that leaves an outcome."""
    panel, seen = request.targets, set()
    first, stop = panel.observed_span
    for test_index, lengths in enumerate(history_lengths):
        has_history = panel.has_values & (lengths > first)
        rows = candidates[(has_history & (lengths < panel.lengths))[candidates]]
        if (lengths < stop)[rows].any() and lengths.tobytes() not in seen:
            seen.add(lengths.tobytes())
            # Series that are not tested still serve as examples.
            source = request if len(rows) == has_history.sum() else request.freeze_examples()
            yield Origin(test_index, rows, lengths[rows], source.truncate(rows, lengths[rows]))


def find_new_series_ages(request: ForecastRequest) -> np.ndarray:
    ages = compute_ages(request.targets)
    return ages[ages < max(request.horizon + 2, NEW_SERIES_AGE)]


def select_launch_ages(request: ForecastRequest, ages: Sequence[Any], origin_count: int) -> list[int]:
    """Return the ages at which to replay launches: none, unless the request is about new products."""
    for age in ages:
        check_number("Each of ages", age, int, 0)
    if ages:
        return sorted(set(map(int, ages)))
    if request.like:
        like_ages = compute_ages(request.targets)[np.isin(request.names, list(request.like))]
        max_age = min(MAX_NEW_AGE, extract_launches(request).targets.lengths.max(initial=0) - 1)
        return _select_most_common(like_ages[like_ages <= max_age], origin_count) or [0]
    new_ages = find_new_series_ages(request)
    all_new = len(new_ages) == len(request.targets)
    if request.align != "age" and request.targets.has_values.any() and not (all_new and request.catalog):
        return []
    launches = extract_launches(request).targets
    if request.align != "age" and len(np.unique(launches.ends - launches.lengths)) < 2:
        return []
    # A table of only short series, with no other examples, is a catalog and not a batch of new products.
    new_ages = new_ages[(new_ages < launches.lengths.max(initial=0)) & (request.catalog is not None or not all_new)]
    return _select_most_common(new_ages, origin_count) or list(DEFAULT_AGES[:origin_count])


def extract_launches(request: ForecastRequest) -> ForecastRequest:
    """Return the request for past launches, each from its first sale: the table's own, or else the examples'."""
    source = replace(request.freeze_examples(), discontinued=frozenset())
    if request.catalog and len(find_new_series_ages(request)) == len(request.targets):
        panel = replace(request.catalog.panel.drop_covariates(), seasons=request.targets.seasons)
        groups = None if request.groups is None else request.catalog.groups
        source = replace(source, targets=panel, names=request.catalog.names, groups=groups)
    panel = source.targets
    rows = np.flatnonzero(panel.has_values)
    return source.take(rows, panel.crop(rows, panel.first_nonzero_positions[rows], panel.lengths[rows]))


def iterate_launch_origins(launches: ForecastRequest, ages: Sequence[int], like_count: int) -> Iterator[Origin]:
    """Yield a test for each age. Each launch is given, as `like`, the `like_count` launches just before it."""
    panel = launches.targets
    if not len(panel):
        return
    dates = panel.ends - panel.lengths
    order = np.argsort(dates, kind="stable")
    earlier_counts = np.searchsorted(dates[order], dates - 1, "right")
    # Series that are there from the first date may be far older than the table.
    candidates = order[dates[order] > dates.min()] if np.ptp(dates) else order
    catalog = Catalog(panel, launches.names, launches.groups)
    for test_index, age in enumerate(ages):
        rows = candidates[(panel.observed_span[1] > age)[candidates] & ((earlier_counts > 0) | (age > 0))[candidates]]
        if not (rows := np.sort(rows[-MAX_LAUNCHES:])).size:
            continue
        source = replace(launches, like={})
        if like_count:
            earlier = {row: order[: earlier_counts[row]][-like_count:] for row in rows if earlier_counts[row]}
            like = {launches.names[row]: [launches.names[each] for each in older] for row, older in earlier.items()}
            source = replace(launches, like=like, like_catalog=catalog)
        lengths = np.full(len(rows), age)
        yield Origin(test_index, rows, lengths, source.truncate(rows, lengths))


def _select_most_common(ages: np.ndarray, count: int) -> list[int]:
    return sorted(pd.Series(ages).value_counts().index[:count].tolist())


def _parse_cutoff(cutoff: Any, times: pd.Index, table: Table) -> Any:
    try:
        if isinstance(times, pd.PeriodIndex):
            return pd.Period(cutoff, times.freq)
        if not isinstance(times, pd.DatetimeIndex):
            return int(cutoff)
        time = parse_times(pd.Series([cutoff]), table.options.day_first, lambda _: "The cutoff")[0]
        time = time.to_timestamp() if isinstance(time, pd.Period) else pd.Timestamp(str(time))
        return time.tz_convert(times.tz) if time.tz else time.tz_localize(times.tz)
    except ValueError, TypeError, AttributeError:
        raise ValueError(f"Cannot read the cutoff {cutoff!r}. Write it like the table's {times.max()}.") from None
