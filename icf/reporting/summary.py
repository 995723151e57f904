"""Every series and total of a run, compared with the year before: what the report and the workbook both show."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from icf.core.forecast import Forecast
from icf.core.panel import Column, Panel
from icf.evaluation.accuracy import format_count, format_percent
from icf.evaluation.backtest import Backtest
from icf.io.cells import format_series_names
from icf.io.table import Table
from icf.pipeline.request import ForecastRequest
from icf.reporting import formatting, totals
from icf.reporting.formatting import format_duration
from icf.simulation.paths import Paths

YEAR = pd.Timedelta(days=364)  # whole weeks, so that a Monday is compared with a Monday
MIN_COMPARABLE_SHARE = 0.5  # of a forecast must have a previous value for a change to be given
LARGE_CHANGE = 0.25
MAX_ERROR_RATIO = 1.2  # to the baseline's error, above which a series is flagged
MAX_LISTED_SERIES = 3  # that have no total and get a headline each


@dataclass(frozen=True)
class ForecastResults:
    """What one run produced: the input of the plot, the workbook and the report."""

    title: str  # the input file's name
    table: Table
    request: ForecastRequest
    forecast: Forecast  # at the requested levels and within the requested limits
    zero_shot: Forecast | None = None
    paths: Paths | None = None  # for the quantiles of totals
    backtest: Backtest | str | None = None  # a string says why none could be run
    plan_source: str | None = None  # the name of the file of future covariates

    @property
    def control(self) -> Forecast | None:
        """The forecast without examples, if `forecast` had any."""
        request = self.request
        has_examples = request.catalog is not None or (request.targets_are_examples and len(request.targets) > 1)
        return self.zero_shot if has_examples else None


class ForecastSummary:
    """A row is a total or a series. Totals come first, from the top down, in `rows` and in every array."""

    def __init__(self, results: ForecastResults) -> None:
        self.results, self.table, self.horizon = results, results.table, results.request.horizon
        self.backtest = results.backtest if isinstance(results.backtest, Backtest) else None
        self.band_name = formatting.format_band_name(results.forecast.levels)
        panel = self.table.panel
        keys, self.is_additive = totals.classify_series(self.table, results.title)
        self.is_current = totals.find_current_series(panel, self.horizon)
        self.levels = totals.build_summary_levels(self.table, keys, self.is_current & self.is_additive)
        self.members = sparse.csr_array(sparse.vstack([level.members for level in self.levels]))
        self.total_count = self.members.shape[0] - len(panel)
        self.mean = self.members @ results.forecast.mean
        # A row takes its dates from its longest series.
        self.longest_member = np.ravel((self.members @ sparse.diags_array(panel.lengths, dtype=float)).argmax(axis=1))
        total_lengths = panel.lengths[self.longest_member[: self.total_count]]
        complete, self.partial_histories = totals.sum_histories(panel, self.members[: self.total_count], total_lengths)
        self.history = Panel.from_series([*complete, *panel])

        longest = np.argmax(panel.lengths * self.is_current, keepdims=True)
        self.times = self.get_times(longest, panel.lengths[longest])
        self.step_unit = formatting.infer_step_unit(self.times)
        self.steps_per_year = _count_steps_per_year(self.times[: len(self.times) - self.horizon + 1])
        season = round(results.request.targets.seasons.short)
        lags = (self.steps_per_year, season * math.ceil(self.horizon / season), self.horizon)
        self.lag = next((lag for lag in lags if lag and self._is_comparable(self.is_current, lag)), None)

    def get_times(self, series: np.ndarray, history_lengths: np.ndarray) -> pd.Index:
        """Series by series, the times of its last `history_lengths` steps and then of its forecast."""
        counts = history_lengths + self.horizon
        offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - self.horizon, counts)
        series = np.repeat(series, counts)
        return self.table.get_times_at(series, self.table.panel.lengths[series] + offsets)

    def get_previous_values(self, panel: Panel, lag: int | None) -> np.ndarray:
        """The values `lag` steps before each step of the forecast; NaN where there are none."""
        return panel.gather_windows(np.arange(len(panel)), panel.lengths - (lag or 0), self.horizon)

    @property
    def comparison_name(self) -> str | None:
        if self.lag is None:
            return None
        return "Last year" if self.lag == self.steps_per_year else "Period before"

    @property
    def comparison_description(self) -> str | None:
        if self.lag is None:
            return None
        if self.lag == self.steps_per_year:
            return "the same period last year"
        if self.lag == self.horizon:
            return f"the {format_duration(self.lag, self.step_unit)} before"
        return f"the same period {format_count(self.lag, self.step_unit)} earlier"

    @cached_property
    def quantiles(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's median and then its quantiles: at each step, and of its sum over the horizon.

        Quantiles are not additive, so those of any sum come from sample paths, and are NaN without them.
        """
        forecast, paths = self.results.forecast, self.results.paths
        by_step = np.full((*self.mean.shape, 1 + len(forecast.levels)), np.nan)
        of_sums = by_step[:, 0].copy()
        if paths is not None:
            paths = replace(paths, keys=self.levels[-1].labels)
            is_summed = self.is_current & self.is_additive
            summed = paths.take(np.flatnonzero(is_summed)) if self.total_count and not is_summed.all() else paths
            total_paths = [summed.total(level.columns) for level in self.levels[:-1]]
            columns = ["predictions", *map(str, forecast.levels)]
            sums = [each.summary(None, self.horizon, "sum", forecast.levels) for each in (*total_paths, paths)]
            of_sums = np.concatenate([frame[columns] for frame in sums])
            if self.total_count:
                steps = [each.summary(quantile_levels=forecast.levels)[columns] for each in total_paths]
                by_step[: self.total_count] = np.concatenate(steps).reshape(self.total_count, self.horizon, -1)
        by_step[self.total_count :] = np.concatenate([forecast.median[..., None], forecast.quantiles], axis=-1)
        return by_step, by_step[:, 0] if self.horizon == 1 else of_sums

    @cached_property
    def rows(self) -> pd.DataFrame:
        """`value` is the sum of means over the horizon, or their average where the row is not `is_additive`.

        `previous`, `difference` and `change` cover only the steps of series that have a previous value.
        """
        level_sizes = [len(level.labels) for level in self.levels]
        rows = pd.DataFrame({"level": np.repeat(np.arange(len(level_sizes)), level_sizes)})
        grand_total_name = "All series" if self.is_additive.all() else "All but prices and rates"
        total_names = [format_series_names(level.labels) or [grand_total_name] for level in self.levels[:-1]]
        rows["name"] = [name for names in [*total_names, self.table.names] for name in names]
        rows["series_count"] = self.members.sum(1).astype(int)
        rows["is_additive"] = is_additive = np.append(np.ones(self.total_count, bool), self.is_additive)
        divisors = np.where(is_additive, 1, self.horizon)
        rows["value"] = self.mean.sum(1) / divisors
        rows[["low", "high"]] = self.quantiles[1][:, [1, -1]] / divisors[:, None] if self.band_name else np.nan
        rows["decimals"] = [
            formatting.choose_decimals(recent if np.nan_to_num(recent).any() else mean)
            for recent, mean in zip(self.history.tail(max(self.horizon, 60)), self.mean, strict=True)
        ]

        previous = self.get_previous_values(self.table.panel, self.lag)
        is_known, is_comparable = np.isfinite(previous), self._is_comparable(self.members, self.lag)
        divisors = np.where(is_additive, 1, np.maximum(self.members @ is_known.sum(1), 1))
        rows["is_partly_compared"] = is_comparable & (self.members @ ~is_known[:, : self.lag].all(1) > 0)
        rows["previous"] = np.where(is_comparable, self.members @ np.nansum(previous, 1) / divisors, np.nan)
        rows["compared"] = self.members @ (self.results.forecast.mean * is_known).sum(1) / divisors
        rows["difference"] = rows["compared"] - rows["previous"]
        # A percentage means nothing from zero, or across it.
        rows["change"] = rows["difference"] / rows["previous"].where((rows["previous"] > 0) & (rows["compared"] >= 0))

        rows = rows.join(self._compute_errors())
        rows["flags"] = [[] for _ in range(self.total_count)] + self._find_flags(rows.iloc[self.total_count :])
        return rows

    def describe_row(self, row: Any) -> str:
        """The forecast of a tuple of `rows`, in a sentence or two."""

        def format_amount(value: float) -> str:
            return formatting.format_number(value, row.decimals if value % 1 else 0)

        verb = "is" if self.horizon == 1 else "totals" if row.is_additive else "averages"
        duration = format_duration(self.horizon, self.step_unit)
        text = f"The forecast for the next {duration} {verb} {format_amount(row.value)}"
        if self.lag is None or np.isnan(row.previous):
            text += ", with too little history to compare it with."
        else:
            if row.difference == 0:
                relation = "the same as"
            elif abs(row.change) < 0.0005:
                relation = "the same, to within 0.1%, as"
            else:
                size = format_amount(abs(row.difference)) if np.isnan(row.change) else format_percent(row.change)
                relation = f"{size} {'more' if row.difference > 0 else 'less'} than"
            comparison = f"{relation} {self.comparison_description}"
            conditions = [f"over the first {format_duration(self.lag, self.step_unit)}"] * (self.lag < self.horizon)
            conditions += ["counting only what has an earlier value"] * bool(row.is_partly_compared)
            if conditions:
                amounts = f"{format_amount(row.compared)} against {format_amount(row.previous)}"
                text += f". {', '.join(conditions).capitalize()}, it is {comparison} ({amounts})."
            else:
                text += f", {comparison} ({format_amount(row.previous)})."
        if not np.isnan(row.low):
            text += f" The forecast's {self.band_name} runs from {format_amount(row.low)} to {format_amount(row.high)}."
        return text

    @property
    def headlines(self) -> list[str]:
        """One for the grand total or for each target, and one for all series that have no total."""
        series = self.rows[self.total_count :][self.is_current]
        additive, non_additive = series[series["is_additive"]], series[~series["is_additive"]]
        shown = [self.rows[self.rows["level"] == 0] if self.total_count else additive]
        is_listed = len(non_additive) <= MAX_LISTED_SERIES
        top_rows = pd.concat([*shown, non_additive] if is_listed else shown)
        is_named = len(top_rows) > 1 or not is_listed
        headlines = [f"{row.name}: " * is_named + self.describe_row(row) for row in top_rows.itertuples()]
        if not is_listed:
            text = f"{len(non_additive):,} series hold prices, rates or levels, so they have no total."
            if not np.isnan(change := non_additive["change"].median()):
                change_text = formatting.format_percent_cell(change, signed=True)
                text += f" Their median change on {self.comparison_description} is {change_text}."
            headlines.append(text)
        return headlines

    @property
    def verdict(self) -> str:
        if self.backtest:
            return self.backtest.verdict
        return f"This forecast is untested: no backtest was run. {self.results.backtest or ''}".strip()

    @property
    def subtitle(self) -> str:
        labels = formatting.format_times(self.times[-self.horizon - 12 :])[-self.horizon :]
        period = " to ".join(dict.fromkeys([labels[0], labels[-1]]))
        return f"{len(self.is_current):,} series, {format_count(self.horizon, self.step_unit)} ahead: {period}"

    @cached_property
    def plan_columns(self) -> dict[str, Column]:
        """The covariates that have values for the forecast's steps."""
        panel = self.table.panel
        columns = panel.covariates.select_columns("known") if panel.covariates else {}
        return {
            name: column
            for name, column in columns.items()
            if name in map(str, self.table.covariates)
            and np.isfinite(panel.wrap_covariate(column.values).tail(self.horizon).values).any()
        }

    @property
    def plan_description(self) -> str | None:
        if not self.plan_columns:
            return None
        source = f"the plan in {self.results.plan_source}" if self.results.plan_source else "a plan"
        return f"The forecast uses {source}, with future values of: {', '.join(self.plan_columns)}."

    @property
    def notes(self) -> list[str]:
        notes, series_count = [], len(self.is_current)
        if self.total_count and (count := int((~self.is_current).sum())):
            notes.append(f"Totals leave out {count:,} series whose history ends on another date than the others'.")
        if self.backtest and self.backtest.is_launch_test:
            notes.append("The test replayed past launches, so no series was tested on its own past.")
        elif self.backtest and (count := self.rows["tested_count"][self.total_count :].sum()) < series_count:
            notes.append(f"{count:,} of the {series_count:,} series were tested on their past.")
        return notes

    def _compute_errors(self) -> pd.DataFrame:
        """Each row's errors in the backtest. Those of a total cover its `tested_count` tested series."""
        backtest, names = self.backtest, self.table.names
        columns = ["wape", "baseline_wape", "steps_ahead", "baseline"]
        # Replayed launches say how similar products did, and nothing about any one of these series.
        if backtest is None or backtest.is_launch_test:
            return pd.DataFrame(np.nan, range(len(self.mean)), columns).assign(tested_count=0)
        of_series = backtest.accuracy[~backtest.accuracy.index.duplicated()][columns].reindex(names)
        is_tested, members = pd.Index(names).isin(backtest.accuracy.index), self.members[: self.total_count]
        has_fallback = members @ (is_tested & (of_series["baseline"] != backtest.baseline).to_numpy()) > 0
        of_totals = totals.compute_total_errors(backtest, names, members)
        of_totals["baseline"] = np.where(has_fallback, "its series' baselines", backtest.baseline)
        errors = pd.concat([of_totals, of_series], ignore_index=True)
        return errors.assign(tested_count=(self.members @ is_tested).astype(int))

    def _is_comparable(self, members: Any, lag: int | None) -> np.ndarray:
        """Whether enough of the forecast of each row of `members` has a value `lag` steps before it."""
        sizes = np.abs(self.results.forecast.mean[:, :lag]) + np.finfo(float).tiny
        is_known = np.isfinite(self.get_previous_values(self.table.panel, lag)[:, :lag])
        return members @ (sizes * is_known).sum(1) >= MIN_COMPARABLE_SHARE * (members @ sizes.sum(1))

    def _find_flags(self, series_rows: pd.DataFrame) -> list[list[str]]:
        """For each series, the reasons why it needs attention."""
        panel, is_discontinued, all_flags = self.table.panel, self.results.request.is_discontinued, []
        starts, stops = panel.observed_span
        min_history = min(self.horizon, np.median(stops - starts) / 2)
        for index, row in enumerate(series_rows.itertuples()):
            flags = []
            # Small counts vary by half from year to year, so a change counts only if it exceeds the band.
            if abs(row.change) >= LARGE_CHANGE and not row.low <= row.value - row.difference <= row.high:
                period = "last year" if self.lag == self.steps_per_year else "the period before"
                flags.append(f"{'Up' if row.change > 0 else 'Down'} {format_percent(row.change)} on {period}")
            if row.wape > MAX_ERROR_RATIO * row.baseline_wape + 0.01:
                flags.append(f"Tested clearly worse than {row.baseline}")
            if is_discontinued[index]:
                flags = ["Discontinued, so forecast as zero"]
            elif stops[index] == 0:
                flags.append("New, with no history")
            elif trailing_gap := panel.lengths[index] - stops[index]:
                flags.append(f"No value for its last {format_duration(trailing_gap, self.step_unit)}")
            elif stops[index] - starts[index] < min_history:
                flags.append(f"Only {format_count(stops[index] - starts[index], self.step_unit)} of history")
            if not self.is_current[index]:
                flags.append("Ends on another date" + ", so not in the totals" * bool(row.is_additive))
            all_flags.append(flags)
        return all_flags


def _count_steps_per_year(times: pd.Index) -> int | None:
    """Count from the last of `times` back to the one a year before it; None if they do not reach that far."""
    timestamps = formatting.convert_periods(times)
    if not isinstance(timestamps, pd.DatetimeIndex):
        return None
    local = timestamps.tz_localize(None).as_unit("us")
    distances = np.abs(local[-1] - local[:-1] - YEAR)
    tolerance = min((local[-1] - local[-2]) / 2, pd.Timedelta(days=8))
    return len(distances) - int(distances.argmin()) if distances.min() <= tolerance else None
