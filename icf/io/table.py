"""Conversion of a frame to a panel on a calendar, and of a forecast back to a frame."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from icf.core.forecast import Forecast
from icf.core.notes import emit_note
from icf.core.panel import Panel, concatenate_ranges
from icf.io import validation
from icf.io.calendar import (
    STEP_TOLERANCE,
    BusinessDayCalendar,
    BusinessHourCalendar,
    Calendar,
    IntegerCalendar,
    compute_step_gaps,
    find_calendar,
    fits_calendar,
    format_time,
    is_on_grid,
    remove_closed_steps,
)
from icf.io.cells import (
    TARGET_NAME,
    NumberFormat,
    factorize_series,
    find_numeric_columns,
    format_list,
    format_series_names,
    is_missing,
    parse_columns,
    parse_numbers,
    to_text,
)
from icf.io.dates import get_part_by_name, parse_time_columns
from icf.io.options import ColumnRoles, TableOptions
from icf.io.resampling import Bins, Rows, find_bins, resample_rows
from icf.io.reshape import LongRows, to_long_rows, to_pandas
from icf.io.validation import MAX_HISTORY, MAX_OUTLIER_SHARE


@dataclass(frozen=True)
class TableSource:
    """How a table was parsed, so that its future covariates can be parsed in the same way."""

    roles: ColumnRoles
    time_sample: pd.DataFrame  # unparsed cells, which determine the date format
    number_format: NumberFormat
    bins: Bins | None
    future_rows: pd.DataFrame | None  # the covariates at the empty last dates, indexed by series and time


@dataclass(frozen=True)
class Table:
    """A panel, with what is needed to label its forecasts. Series are in the order of their ids."""

    panel: Panel
    ids: pd.DataFrame
    groups: np.ndarray | None
    calendar: Calendar
    time_column: Hashable
    times: pd.Index  # of the table's rows, sorted by series and time
    row_series: np.ndarray
    row_positions: np.ndarray
    covariates: pd.DataFrame  # a row for each of `times`: numbers as float64, the rest as text or None
    keys: pd.DataFrame  # a row for each series: the static columns
    options: TableOptions
    source: TableSource

    @cached_property
    def names(self) -> list[str]:
        return format_series_names(self.ids)

    @property
    def target_name(self) -> str:
        """The name of the column of values, or "" if there are several."""
        return str(self.source.roles.targets[0]) if len(self.source.roles.targets) == 1 else ""

    @property
    def span(self) -> tuple[Any, Any]:
        """The first and last time: of the whole table, if this is a partition."""
        return self.options.schema.span if self.options.schema else (self.times.min(), self.times.max())

    def get_future_times(self, horizon: int) -> pd.Index:
        return self.calendar.get_future_times(self.times, self.row_series, horizon)

    def get_times_at(self, series: np.ndarray, positions: np.ndarray) -> pd.Index:
        """Compute the time of any position in a series, whether or not it has a row."""
        deltas = positions + 1 - self.panel.lengths[series]
        return self.calendar.shift_times(self.times, self.row_series, series, deltas)

    def get_step_times(self) -> pd.Index:
        """Compute the time of each of the panel's values."""
        series = np.repeat(np.arange(len(self.panel)), self.panel.lengths)
        return self.get_times_at(series, np.arange(len(series)) - self.panel.offsets[series])

    def get_series_times(self, series: int) -> pd.Series:
        positions = np.arange(self.panel.lengths[series])
        return pd.Series(self.get_times_at(np.full(len(positions), series), positions))

    def take(self, series: np.ndarray) -> Table:
        """Select series, whose indices must be in ascending order."""
        rows, future = np.isin(self.row_series, series), self.source.future_rows
        if future is not None:
            new_indices = dict(zip(series, range(len(series)), strict=True))
            future = future[future.index.isin(series, level=0)].rename(new_indices, level=0)
        return replace(
            self,
            panel=self.panel.take(series),
            ids=self.ids.iloc[series].reset_index(drop=True),
            groups=None if self.groups is None else self.groups[series],
            times=self.times[rows],
            row_series=np.searchsorted(series, self.row_series[rows]),
            row_positions=self.row_positions[rows],
            covariates=self.covariates[rows].reset_index(drop=True),
            keys=self.keys.iloc[series].reset_index(drop=True),
            source=replace(self.source, future_rows=future),
        )

    def extend_series(self, series: np.ndarray) -> Table:
        """Pad these series with missing values up to the table's last time. The panel must have no covariates yet."""
        indices = np.arange(len(self.times))
        rows = Rows(self.row_series, self.times, np.zeros(len(indices)), indices, self.covariates)
        is_selected = np.isin(np.arange(len(self.panel)), series)
        rows = _extend_rows(rows, self.calendar, self.span[1], is_selected, value=np.nan)
        steps = self.calendar.to_steps(rows.times, rows.series)
        positions = np.round(steps - steps[rows.firsts][rows.series]).astype(np.int64)
        panel = _build_panel(rows, positions, self.calendar, absent_is_zero=False)
        panel.values[concatenate_ranges(panel.offsets, self.panel.lengths)] = self.panel.values
        return replace(
            self,
            panel=replace(panel, seasons=self.panel.seasons),
            times=rows.times,
            row_series=rows.series,
            row_positions=positions,
            covariates=rows.covariates,
        )

    def describe(self, series_count: int | None = None) -> str:
        """Summarize the table in a line. For a partition, `series_count` is that of the whole table."""
        first, last = self.span
        is_yearly = self.calendar == IntegerCalendar(1) and 1800 <= first <= last <= 2100
        name = "yearly" if is_yearly else self.calendar.name
        return f"{series_count or len(self.ids):,} {name} series from {format_time(first)} to {format_time(last)}."

    def find_series(self, item: Any) -> int:
        """Find a series by its id. A composite id is a tuple, or its parts joined by slashes."""
        name = "/".join(map(str, item)) if isinstance(item, tuple | list) else str(item)
        if item is None and len(self.names) == 1:
            return 0
        if name not in self.names:
            problem = "Name the series" if item is None else f"There is no series {name!r}. Name one"
            raise ValueError(f"{problem} with --item (item= in Python), such as {self.names[0]!r}.")
        return self.names.index(name)

    def build_forecast_frame(self, forecast: Forecast) -> pd.DataFrame:
        times = self.get_future_times(forecast.median.shape[1])
        return build_forecast_frame(self.ids, self.time_column, times, forecast)


def build_forecast_frame(ids: pd.DataFrame, time_column: Hashable, times: pd.Index, forecast: Forecast) -> pd.DataFrame:
    """Make a row for each series and step. `times` is ordered by series."""
    frame = ids.take(np.repeat(np.arange(len(ids)), forecast.median.shape[1])).reset_index(drop=True)
    columns: dict[Hashable, Any] = {"predictions": forecast.median.ravel()}
    columns |= {str(level): forecast.quantiles[..., index].ravel() for index, level in enumerate(forecast.levels)}
    columns["mean"] = forecast.mean.ravel()
    if conflicts := set(columns) & {time_column, *frame.columns}:
        raise ValueError(f"The forecast needs the column name {conflicts.pop()!r}. Rename that column.")
    frame.insert(frame.shape[1] - (TARGET_NAME in frame.columns[-1:]), time_column, times)  # as in Chronos-2
    return pd.concat([frame, pd.DataFrame(columns)], axis=1)


def read_table(frame: Any, options: TableOptions, fallback: Calendar | None = None) -> Table:
    """`fallback` is the calendar of related data. It replaces `freq` if these times fit it."""
    schema = options.schema
    cells = to_long_rows(to_pandas(frame), options)
    if not options.aggregate:
        validation.check_row_limit(cells)
    rows = _parse_rows(cells, options)
    if schema is None:  # `infer_schema` has checked a partitioned table
        cells, rows = _merge_id_variants(cells, rows, options)
        rows = _check_rows(cells, rows, options)
    cells = replace(cells, roles=_assign_unused_columns(cells, rows, options))
    for note in cells.notes + _describe_unused_columns(cells.roles, options):
        emit_note(note)
    rows, bins = _aggregate_rows(_parse_covariates(cells, rows, options), cells, options)
    calendar, rows = _select_calendar(rows, options, [fallback, schema.calendar if schema else None])
    rows = _drop_irregular_series(rows, calendar, cells, options)
    rows, future_rows = _trim_rows(rows, calendar, options, cells.is_wide)
    positions = _find_positions(rows, calendar, cells)
    roles, sources = cells.roles, rows.sources[rows.firsts]
    keys = cells.others[roles.keys].iloc[sources].reset_index(drop=True)
    time_sample = schema.time_sample if schema else sample_times(cells.times)
    table = Table(
        panel=_build_panel(rows, positions, calendar, options.missing == "zero"),
        ids=cells.ids.iloc[sources].reset_index(drop=True),
        groups=None if roles.group is None else to_text(cells.others[roles.group].iloc[sources]).to_numpy(str),
        calendar=calendar,
        time_column=cells.time_column,
        times=rows.times,
        row_series=rows.series,
        row_positions=positions,
        covariates=rows.covariates,
        keys=keys,
        options=options,
        source=TableSource(roles, time_sample, cells.get_number_format(options.decimal), bins, future_rows),
    )
    if options.missing is None:
        _check_gaps(table, rows, cells)
    elif options.missing == "zero":
        table.panel.values[validation.find_closures(table.panel, calendar, table.get_times_at) > 0] = 0
        if cells.unidentified_times is not None:
            table.panel.values[_find_unidentified_steps(table, cells.unidentified_times)] = np.nan
    return table


def _find_unidentified_steps(table: Table, time_cells: pd.DataFrame) -> np.ndarray:
    """Find the absent steps that are not known to be zero: the rows without an id at their time could fill them all."""
    combined = pd.concat([time_cells, table.source.time_sample], ignore_index=True)
    try:
        times = parse_time_columns(combined, table.options.day_first, lambda row, name: "")[: len(time_cells)]
    except ValueError:  # rows without an id need no valid time
        return np.empty(0, dtype=np.int64)
    times = table.source.bins.get_labels(times) if table.source.bins else times
    indices = np.delete(np.arange(len(table.panel.values)), table.panel.offsets[table.row_series] + table.row_positions)
    absent = table.get_step_times()[indices]
    row_counts, absent_counts = (index.value_counts().reindex(absent, fill_value=0).array for index in (times, absent))
    return indices[row_counts >= absent_counts]


def sample_times(cells: pd.DataFrame) -> pd.DataFrame:
    distinct = cells.iloc[:: max(len(cells) // 100_003, 1)].drop_duplicates()
    return distinct.iloc[:: len(distinct) // 1000 + 1]


def parse_row_times(cells: LongRows, sample: pd.DataFrame | None, day_first: bool | None) -> pd.Index:
    """Parse the times together with any sample of the whole table's, which determines their format."""
    if sample is None or cells.times.dtypes.iloc[0].kind == "M":
        return parse_time_columns(cells.times, day_first, cells.locate_time)
    combined = pd.concat([cells.times, sample], ignore_index=True)
    return parse_time_columns(combined, day_first, cells.locate_time)[: len(cells.times)]


def assign_future_covariates(roles: ColumnRoles, future: pd.DataFrame) -> ColumnRoles:
    """Make covariates of the unused columns that are filled in the `future` rows."""
    filled = [name for name in roles.unused if not get_part_by_name(name) and not is_missing(future[name]).all()]
    unused = [name for name in roles.unused if name not in filled]
    return replace(roles, covariates=roles.covariates + filled, unused=unused)


def _parse_rows(cells: LongRows, options: TableOptions) -> Rows:
    series = factorize_series(cells.ids)
    times = parse_row_times(cells, options.schema.time_sample if options.schema else None, options.day_first)
    values = parse_numbers(cells.values, cells.get_number_format(options.decimal), cells.locate_row)
    return Rows(series, times, values, np.arange(len(series)), pd.DataFrame(index=range(len(series)))).sort()


def _parse_covariates(cells: LongRows, rows: Rows, options: TableOptions) -> Rows:
    columns = cells.others[cells.roles.covariates]
    numeric = options.schema.numeric_columns if options.schema else find_numeric_columns(columns)
    covariates = parse_columns(columns, numeric, cells.get_number_format(options.decimal))
    return replace(rows, covariates=covariates.iloc[rows.sources].reset_index(drop=True))


def _merge_id_variants(cells: LongRows, rows: Rows, options: TableOptions) -> tuple[LongRows, Rows]:
    """Give the most frequent spelling to the rows of ids that differ only in whitespace."""
    sources, observed = rows.sources[rows.firsts], rows.is_observed
    canonical = validation.match_id_variants(
        cells.ids.iloc[sources], rows.series[observed], rows.times[observed], bool(options.aggregate), not cells.is_wide
    )
    if (canonical == np.arange(len(canonical))).all():
        return cells, rows
    ids = cells.ids.iloc[sources[canonical][rows.series][np.argsort(rows.sources)]]
    cells = replace(cells, ids=ids.set_axis(cells.ids.index))
    return cells, replace(rows, series=factorize_series(cells.ids)[rows.sources]).sort()


def _check_rows(cells: LongRows, rows: Rows, options: TableOptions) -> Rows:
    """Run the checks that need the whole table, and leave out the series that are totals."""

    def locate_time(time: object) -> str:
        return cells.locate_row(rows.sources[(rows.is_observed & (rows.times == time)).argmax()])

    validation.check_isolated_dates(rows.observed_times, options.missing, locate_time)
    if options.decimal is None or (options.decimal == "," and cells.values.dtype.kind == "f"):
        validation.check_thousands_separators(rows, cells)
    # Targets that the user named are kept, whatever they add up to.
    if len(rows.firsts) < 2 or (isinstance(options.target, list | tuple) and len(options.target) > 1):
        return rows
    order = np.argsort(np.minimum.reduceat(rows.sources, rows.firsts))
    ids = cells.ids.iloc[rows.sources[rows.firsts][order]]
    sketches = validation.compute_sketches(rows.series, rows.times, rows.values)[order]
    if not (is_total := validation.find_totals(ids, sketches, options.totals)).any():
        return rows
    emit_note(
        f"Totals are left out: {format_list(format_series_names(ids[is_total]))}. "
        "To forecast them too, pass --totals keep (totals= in Python)."
    )
    return rows.drop_series(order[is_total])


def _assign_unused_columns(cells: LongRows, rows: Rows, options: TableOptions) -> ColumnRoles:
    """Check the static columns, and assign the roles that only the parsed rows can show."""
    roles = cells.roles
    for name in [*roles.keys, *[roles.group] * (roles.group is not None)]:
        if (differs := _flag_changes(cells.others[name], rows)).any():
            raise ValueError(
                f"{cells.locate_row(rows.sources[differs.argmax()])} needs the same {name!r} in every row."
            )
    if options.keep_keys:
        filled = [name for name in cells.others if name not in roles.keys and not is_missing(cells.others[name]).all()]
        static = [name for name in filled if not _flag_changes(cells.others[name], rows).any()]
        roles = replace(roles, keys=roles.keys + static, unused=[name for name in roles.unused if name not in static])
    if options.empty_end == "future" and not options.schema and roles.unused and rows.is_observed.any():
        is_future = rows.has_values & (rows.times > rows.observed_times[-1])
        roles = assign_future_covariates(roles, cells.others.iloc[rows.sources[is_future]])
    return roles


def _flag_changes(column: pd.Series, rows: Rows) -> np.ndarray:
    """Flag the rows in which a column differs from the first row of the series."""
    codes = pd.factorize(to_text(column))[0][rows.sources]
    return codes != codes[rows.firsts][rows.series]


def _describe_unused_columns(roles: ColumnRoles, options: TableOptions) -> tuple[str, ...]:
    advice = "To use them, pass --covariates or --future (covariates= or future_df= in Python)."
    if options.aggregate and not roles.ids:
        advice += " All rows are aggregated together; if a column names the series, pass it as --id-column."
    return (f"Unused columns: {format_list(roles.unused)}. {advice}",) * bool(roles.unused)


def _check_gaps(table: Table, rows: Rows, cells: LongRows) -> None:
    """Report the gaps that may be zeros or missing values."""
    panel = table.panel
    starts, stops = panel.observed_span
    absent_counts = panel.lengths - np.bincount(rows.series)
    if cells.is_wide:
        absent_counts = stops - starts - np.bincount(rows.series, rows.is_observed).astype(np.int64)
    elif absent_counts.any() and not table.options.freq:
        _check_density(rows, table.row_positions, table.names)
    is_closed = validation.check_closures(panel, table.calendar, table.get_times_at, table.names)
    is_affected = validation.flag_omitted_zeros(panel, absent_counts, cells, table.options.aggregate == "sum")
    if (is_affected := is_affected & ~is_closed).any():
        problem = f"is hardly ever 0, but has no value for {absent_counts[is_affected][0]} of its dates"
        advice = "Pass --missing zero if nothing was sold on them, or --missing unknown"
        validation.report_ambiguous_gaps(is_affected, table.names, problem, advice)


def _aggregate_rows(rows: Rows, cells: LongRows, options: TableOptions) -> tuple[Rows, Bins | None]:
    """Reduce to one row for each series and step. Also return the bins, if the rows were resampled."""
    if not options.aggregate:
        if rows.is_duplicate.any():
            if not validation.is_clock_change(rows):
                raise ValueError(validation.describe_duplicates(rows, cells))
            times = format_list(rows.times[rows.is_duplicate].unique().astype(str), 3)
            emit_note(f"The hour that a clock change repeats is averaged: {times}.")
        return rows.merge_duplicates("mean"), None
    times = rows.observed_times if rows.is_observed.any() else rows.times.unique().sort_values()
    if (bins := options.schema.bins if options.schema else find_bins(times, options.freq)) is None:
        return rows.merge_duplicates(options.aggregate), None
    return resample_rows(rows, bins, options.aggregate, options.missing == "zero"), bins


def _select_calendar(rows: Rows, options: TableOptions, fallbacks: list[Calendar | None]) -> tuple[Calendar, Rows]:
    """Return the calendar, and the rows without the empty ones at its closed days and hours."""
    for calendar in fallbacks:
        if calendar and not options.freq and calendar.accepts(rows.times):
            kept = _drop_closed_rows(rows, calendar)
            gaps = compute_step_gaps(calendar.to_steps(kept.times, kept.series), kept.series)
            # A fallback applies to times too few for inference, and to those that have its stride.
            if is_on_grid(gaps).all() and (len(gaps) < 2 or np.round(gaps).min() == 1):
                return calendar, kept
    calendar = find_calendar(rows.times, rows.series, options.freq)
    if options.freq or options.missing == "zero":
        return calendar, _drop_closed_rows(rows, calendar)
    reduced = remove_closed_steps(calendar, rows.observed_times)
    kept = _drop_closed_rows(rows, reduced)
    return (
        (reduced, kept) if reduced == calendar or fits_calendar(reduced, kept.times, kept.series) else (calendar, rows)
    )


def _drop_closed_rows(rows: Rows, calendar: Calendar) -> Rows:
    if not isinstance(calendar, BusinessDayCalendar | BusinessHourCalendar) or rows.is_observed.all():
        return rows
    is_kept = rows.is_observed | is_on_grid(calendar.to_steps(rows.times, rows.series))
    return rows[is_kept | ~np.logical_or.reduceat(is_kept, rows.firsts)[rows.series]]


def _drop_irregular_series(rows: Rows, calendar: Calendar, cells: LongRows, options: TableOptions) -> Rows:
    """Leave out the series that are off the calendar or on a coarser one, if they are few."""
    if len(rows.firsts) * MAX_OUTLIER_SHARE < 1 or not calendar.accepts(rows.times):
        return rows
    gaps = pd.Series(compute_step_gaps(calendar.to_steps(rows.times, rows.series), rows.series))
    series = np.delete(rows.series, rows.firsts)
    irregular = np.unique(series[~is_on_grid(gaps.to_numpy()) | (gaps < 0.5)])
    if not (options.missing or options.freq) and gaps.max() > 1.5:
        stats = gaps.groupby(series).agg(["min", "max", "size"])
        is_coarser = (stats["min"] > 1.5) & (stats["min"] > 0.8 * stats["max"]) & (stats["size"] > 2)
        irregular = np.union1d(irregular, stats.index[is_coarser])
    if not 0 < len(irregular) <= MAX_OUTLIER_SHARE * len(rows.firsts):
        return rows
    names = format_list(format_series_names(cells.ids.iloc[rows.sources[rows.firsts[irregular]]]))
    emit_note(f"Left out, since their dates do not fit the {calendar.name} calendar: {names}.")
    return rows.drop_series(irregular)


def _trim_rows(
    rows: Rows, calendar: Calendar, options: TableOptions, is_wide: bool
) -> tuple[Rows, pd.DataFrame | None]:
    """Keep the rows from each series' start to its end. Also return the covariates of the future rows removed."""
    if not (options.schema or rows.is_observed.any()):
        return rows, None
    last = options.schema.span[1] if options.schema else rows.times[rows.is_observed].max()
    future = None
    if options.empty_end == "future":
        # A series that has only later rows keeps them: they give its launch date.
        is_future = (rows.times > last) & (rows.times[rows.firsts] <= last)[rows.series]
        index = pd.MultiIndex.from_arrays([rows.series[is_future], rows.times[is_future]])
        rows, future = rows[~is_future], rows.covariates[is_future].set_axis(index)
    # Empty rows before a series' first value, as a wide table has them, are not part of it.
    rows = rows[pd.Series(rows.is_observed).groupby(rows.series).cummax().to_numpy() | ~rows.has_values]
    if options.missing == "zero":
        if is_wide:  # an empty cell is an absent row
            rows = replace(rows, values=np.where(rows.has_values, np.nan_to_num(rows.values), np.nan))
        rows = _extend_rows(rows, calendar, last, rows.has_values[rows.lasts], value=0)
    return rows, future


def _extend_rows(rows: Rows, calendar: Calendar, last: Any, is_selected: np.ndarray, value: float) -> Rows:
    """Append a row with `value` to each selected series that ends before the time `last`, at its step nearest to it."""
    end = calendar.to_steps(rows.times[:0].insert(0, last), np.zeros(1, dtype=np.int64))[0]
    deltas = np.floor(end - calendar.to_steps(rows.times, rows.series)[rows.lasts] + STEP_TOLERANCE).astype(np.int64)
    if not (series := np.flatnonzero((deltas > 0) & is_selected)).size:
        return rows
    return Rows(
        np.append(rows.series, series),
        rows.times.append(calendar.shift_times(rows.times, rows.series, series, deltas[series])),
        np.append(rows.values, np.full(len(series), value)),
        np.append(rows.sources, rows.sources[rows.lasts[series]]),
        rows.covariates.reindex(range(len(rows) + len(series))),
    ).sort()


def _find_positions(rows: Rows, calendar: Calendar, cells: LongRows) -> np.ndarray:
    """Compute each row's position in its series, and check that it is a step of the calendar."""
    steps = calendar.to_steps(rows.times, rows.series)
    positions = steps - steps[rows.firsts][rows.series]
    shares_step = (np.diff(np.round(positions), prepend=-1) == 0) & (np.diff(rows.series, prepend=-1) == 0)
    if (is_irregular := ~is_on_grid(positions) | shares_step).any():
        raise ValueError(validation.describe_irregular_row(rows, int(is_irregular.argmax()), cells))
    lengths = np.round(positions[rows.lasts]) + 1
    if lengths.max() > MAX_HISTORY or lengths.sum() > MAX_HISTORY + 50 * len(rows):
        first = rows.firsts[lengths.argmax()]
        advice = "." if rows.times.dtype.kind == "i" else f" or, {validation.suggest_aggregation(rows)}"
        raise ValueError(
            f"{cells.locate_row(rows.sources[first])}: from {format_time(rows.times[first])}, the series spans "
            f"{lengths.max():,.0f} steps. The limit is {MAX_HISTORY:,}, and most must have rows. Check it{advice}"
        )
    return np.round(positions).astype(np.int64)


def _build_panel(rows: Rows, positions: np.ndarray, calendar: Calendar, absent_is_zero: bool) -> Panel:
    lengths = positions[rows.lasts] + 1
    ends = calendar.to_steps(rows.times, rows.series)[rows.lasts] + 1
    values = np.repeat(np.where(rows.has_values[rows.firsts] & absent_is_zero, 0, np.nan), lengths)
    panel = Panel(values, lengths, ends, calendar.seasons)
    values[panel.offsets[rows.series] + positions] = rows.values
    return panel


def _check_density(rows: Rows, positions: np.ndarray, names: list[str]) -> None:
    """Reject series whose rows are rarely adjacent: they have another frequency, or are transactions."""
    row_counts, lengths = np.bincount(rows.series), positions[rows.lasts] + 1
    adjacent_counts = np.bincount(rows.series[1:], np.diff(positions) == 1, len(names))
    is_sparse = (adjacent_counts == 0) & (row_counts > 3)
    if is_sparse.mean() > MAX_OUTLIER_SHARE or adjacent_counts.sum() < 0.5 * (row_counts - 1).sum():
        series = int(is_sparse.argmax() if is_sparse.any() else (lengths - row_counts).argmax())
        advice = "pass --missing unknown." if rows.times.dtype.kind == "i" else validation.suggest_aggregation(rows)
        raise ValueError(
            f"Series {names[series]!r} is irregular: it has {row_counts[series]} rows over {lengths[series]} steps. "
            f"Give every series one frequency or, {advice}"
        )
