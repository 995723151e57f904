"""Reshaping a frame of any layout (long, wide, transposed, cross table or lists) to one row per series and time."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool

from icf.core.options import ID, TARGET, TIME
from icf.io.calendar import find_calendar
from icf.io.cells import (
    TARGET_NAME,
    Names,
    NumberFormat,
    find_numeric_columns,
    format_list,
    is_empty,
    is_missing,
    is_total_label,
    is_unnamed,
    match_columns,
    resolve_columns,
    stack_columns,
    to_text,
)
from icf.io.dates import (
    CLOCK,
    QUARTER_NAME,
    STEP,
    TIME_NAMES,
    find_date_parts,
    get_part_by_name,
    holds_part,
    infer_part_from_count,
    is_date_column,
    parse_part,
    parse_times,
    rank_resolutions,
    try_parse_times,
)
from icf.io.detection import trim_frame
from icf.io.options import ColumnRoles, TableOptions
from icf.io.roles import (
    find_key,
    find_named_ids,
    find_row_keys,
    find_time_columns,
    infer_roles,
    is_id_name,
    resolve_extra_columns,
    select_labels,
    separates_series,
)

_LIST = (list, np.ndarray)
_SUMMARY_NAME = r"(?i)ytd|avg|average|mean|growth|change|diff|\bvs\b|%|budget|forecast|plan|target|\bfy|^[qh]\d$"


@dataclass(frozen=True)
class LongRows:
    """The unparsed cells of a table, one row per series and time. The index holds the labels of the source rows."""

    ids: pd.DataFrame
    times: pd.DataFrame  # one column, or the parts of a date
    values: pd.Series
    others: pd.DataFrame  # the group, the keys, the covariates and the unused columns
    roles: ColumnRoles
    is_wide: bool
    delimiter: str | None = None
    is_splittable: bool = False  # the frame can be read in partitions of whole series
    notes: tuple[str, ...] = ()  # on the rows that were left out
    unidentified_times: pd.DataFrame | None = None  # of the rows that were left out for having no id

    @property
    def time_column(self) -> Hashable:
        """The name of the forecast's column of times."""
        first = self.times.columns[0]
        if self.times.shape[1] == 1:
            return first
        return TIME if get_part_by_name(first) or is_unnamed(first) or "year" in self.times else first

    def get_number_format(self, decimal: str | None) -> NumberFormat:
        has_dotted_dates = re.match(r"\d\d?\.\d\d?\.\d\d", str(self.times.iloc[0, 0])) is not None
        return NumberFormat(decimal, self.delimiter, has_dotted_dates)

    def locate_row(self, row: int) -> str:
        return f"Row {self.ids.index[row]} (series {'/'.join(map(str, self.ids.iloc[[row]].astype(object).iloc[0]))!r})"

    def locate_time(self, row: int, column: Hashable) -> str:
        if column in self.roles.times:
            return f"Row {self.ids.index[row]}, column {column!r}"
        return f"Column {self.times[column].iloc[row]!r}"


def to_pandas(frame: Any) -> pd.DataFrame:
    """Convert from pandas, polars or Arrow. The result may share the caller's data, and is never modified."""
    # narwhals would make this same call, and has no type for periods and indexes.
    if not isinstance(frame, pd.DataFrame) and hasattr(frame, "to_pandas"):
        frame = frame.to_pandas()
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"Expected a pandas or polars DataFrame, not {type(frame).__name__}. For arrays, use predict.")
    if any(map(is_bool, frame.columns)):
        # pandas takes a list of such names for a row mask.
        frame = frame.rename(columns=lambda name: str(name) if is_bool(name) else name)
    index_holds_data = any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex)
    if index_holds_data and not set(frame.index.names) & set(frame.columns):
        frame = frame.rename_axis([name or TIME for name in frame.index.names]).reset_index()
    elif frame.index.names == [None] and frame.index.inferred_type in ("string", "date"):
        frame = frame.reset_index(names=TIME if is_date_column(frame.index.to_series()) else ID, allow_duplicates=True)
    return frame


def to_long_rows(frame: pd.DataFrame, options: TableOptions) -> LongRows:
    """Detect the layout and reshape the frame. It raises no warning: the caller decides whether to show `notes`."""
    if frame.empty:
        raise ValueError("The table has no rows.")
    notes: list[str] = []
    if options.schema:
        roles = options.schema.roles
        frame = _drop_unidentified_rows(_drop_undated_rows(frame, roles.times, notes), roles.ids, notes)
        return replace(_stack_targets(frame, roles), notes=tuple(notes))
    if structs := _find_nested_columns(frame, dict):
        frame = frame.astype(dict.fromkeys(frame.columns[structs], str))  # a dict is not hashable
    source, has_lists = frame, bool(_find_nested_columns(frame, _LIST))
    if not has_lists:
        frame, notes = trim_frame(frame)
    if frame.columns.has_duplicates:
        raise ValueError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    is_unchanged = len(frame) == len(source) and frame.columns.equals(source.columns) and not has_lists
    frame = pd.DataFrame(frame)  # without its attrs, which pandas would copy for every column accessed
    frame = explode_lists(frame, options.freq, options.day_first) if has_lists else _fill_group_labels(frame)
    rows = _stack_dates(frame, options, notes) if options.timestamp_column == TIME else None
    if rows is None:
        times = find_time_columns(frame, options.timestamp_column)
        frame = _drop_undated_rows(frame, times, notes)
        roles = infer_roles(frame, times, options)
        rows = _stack_targets(_drop_unidentified_rows(frame, roles.ids, notes), roles)
        rows = replace(rows, is_splittable=is_unchanged and bool(roles.ids and roles.times))
        if roles.times and len(rows.ids) < len(frame) * len(roles.targets):
            has_no_id = np.all([is_empty(frame[name]) for name in roles.ids], axis=0)
            rows = replace(rows, unidentified_times=frame.loc[has_no_id, roles.times])
    return replace(rows, delimiter=source.attrs.get("delimiter"), notes=tuple(notes))


def _fill_group_labels(frame: pd.DataFrame) -> pd.DataFrame:
    """Fill down the leading columns in which a pivot table prints each label only in the first row of its group."""
    grouped: Names = []
    is_continuation = np.ones(len(frame), dtype=bool)
    for name in frame.columns[:-2]:
        is_blank = is_empty(frame[name])
        if is_blank[0] or is_blank.mean() < 0.3 or (is_blank & ~is_continuation).any():
            break
        labels = frame[name][~is_blank]
        if (labels.eq(labels.shift()).to_numpy(bool, na_value=False) & is_continuation[~is_blank]).any():
            break
        grouped, is_continuation = [*grouped, name], is_blank
    if not grouped:
        return frame
    filled = frame.copy()
    for name in grouped:
        filled[name] = frame[name].mask(is_empty(frame[name])).ffill()
    inner = frame.iloc[:, len(grouped) :]
    inner_labels = [inner.columns[0], *inner.columns[1:].difference(find_numeric_columns(inner), sort=False)]
    is_needed = is_id_name(grouped[0]) or frame.duplicated(inner_labels).any()
    return filled if is_needed and not filled.duplicated(grouped + inner_labels).any() else frame


def _drop_undated_rows(frame: pd.DataFrame, times: Names, notes: list[str]) -> pd.DataFrame:
    """Drop empty rows, and totals over time: their date is a word such as "Total", or a year among months."""
    is_total, is_undated = np.zeros((2, len(frame)), dtype=bool)
    for name in times:
        is_undated |= is_empty(frame[name])
        if frame[name].dtype.kind == "O":
            codes, distinct = frame[name].array.factorize(use_na_sentinel=False)
            text = to_text(pd.Series(distinct))
            is_total |= (is_total_label(text) | text.str.fullmatch("(?i)m13|annual.*").to_numpy(bool))[codes]
            if len(times) == 1 and 1 < text.str.fullmatch(r"(?:19|20)\d\d").sum() < len(text) / 3:
                ranks = rank_resolutions(text)
                is_total |= ((ranks > ranks.min()) & (ranks < 3))[codes]
    if (undated := np.flatnonzero(is_undated)).size:
        cells = stack_columns(frame.iloc[undated])
        is_total[undated] |= is_total_label(cells).reshape(-1, len(undated)).any(axis=0)
        is_undated[undated] = is_missing(cells).reshape(-1, len(undated)).all(axis=0)
    if is_undated.all():
        raise ValueError("The table has no rows.")
    if is_total.any() and not (is_total | is_undated).all():
        notes.append(f"Rows of totals are left out: {format_list(frame.index[is_total].tolist())}.")
        is_undated |= is_total
    return frame[~is_undated] if is_undated.any() else frame


def _drop_unidentified_rows(frame: pd.DataFrame, ids: Names, notes: list[str]) -> pd.DataFrame:
    """Drop the rows without an id. One empty column of a composite id is a value like any other."""
    blanks = {name: is_empty(frame[name]) for name in ids}
    if not any(is_blank.any() for is_blank in blanks.values()):
        return frame
    if (has_no_id := np.all(list(blanks.values()), axis=0)).all():
        raise ValueError(f"The id {format_list(ids)} is empty in every row. Fill it in, or name another column.")
    if has_no_id.any():
        labels = format_list(frame.index[has_no_id].tolist())
        notes.append(f"Left out, since {format_list(ids)} is empty, {has_no_id.sum():,} row(s): {labels}.")
    frame = frame.copy()
    for name, is_blank in blanks.items():
        if (is_blank & ~has_no_id).any():
            frame[name] = frame[name].astype(object).mask(is_blank, "")
    return frame[~has_no_id]


def _stack_targets(frame: pd.DataFrame, roles: ColumnRoles) -> LongRows:
    count = len(roles.targets)
    if roles.times:
        times = frame[roles.times]
    else:
        steps = frame.groupby(roles.ids, sort=False, dropna=False).cumcount() if roles.ids else range(len(frame))
        times = pd.DataFrame({TIME: np.asarray(steps) + 1}, frame.index)
    ids, times, others = _tile_columns(frame, roles, frame[roles.ids], times)
    if count > 1 or not roles.ids:
        ids = ids.assign(**{TARGET_NAME if roles.ids else ID: pd.Index(roles.targets).repeat(len(frame))})
    values = stack_columns(frame[roles.targets]) if count > 1 else frame[roles.targets[0]]
    return LongRows(ids, times, values, others, roles, is_wide=count > 1 and not roles.ids)


def _stack_dates(frame: pd.DataFrame, options: TableOptions, notes: list[str]) -> LongRows | None:
    """Reshape a table whose column names are times, or parts of times. Return None for another layout."""
    dates, part, row_times = _find_time_axes(frame)
    if not dates:
        return None
    frame = _drop_undated_rows(frame, row_times, notes)
    labels = list(frame.columns.difference(pd.Index(dates + row_times, dtype=object), sort=False))
    group, keys, covariates = resolve_extra_columns(frame, options)
    ids = _find_row_ids(frame, labels, group, row_times, options)
    frame = _drop_unidentified_rows(frame, ids, notes)
    unused = [name for name in labels if name not in (group, *ids, *keys, *covariates)]
    _check_unparsed_dates(frame, dates, unused)

    if options.covariates == "all":
        # A numeric column beside the dates summarizes them, and would leak the future.
        summaries = find_numeric_columns(frame[unused])
        covariates, unused = [name for name in unused if name not in summaries], summaries
    roles = ColumnRoles(ids, row_times, dates, group, keys, covariates, unused)
    names = frame[ids] if ids else pd.DataFrame({ID: TARGET if row_times else np.arange(len(frame)) + 1}, frame.index)
    names, times, others = _tile_columns(frame, roles, names, frame[row_times])
    times = times.assign(**{part: pd.Series(pd.Index(dates, dtype=object).repeat(len(frame)), times.index, object)})
    return LongRows(names, times, stack_columns(frame[dates]), others, roles, is_wide=True)


def _find_time_axes(frame: pd.DataFrame) -> tuple[Names, str, Names]:
    """Return the columns that times name, which part of a time those are, and any column that holds the rest."""
    parts, first = find_date_parts(frame), frame.columns[0]
    part_names, part = _find_part_names(frame.columns)
    if part == "hour":
        row_times = find_time_columns(frame.drop(columns=part_names)) if len(part_names) < frame.shape[1] else []
        return part_names * bool(row_times), part, row_times
    dates = _find_date_names(frame.columns)
    if match_columns((name for name in frame.columns if name not in parts.values()), TIME_NAMES):
        # Beside many columns that are named by full dates, a column "date" is an attribute of each series.
        times = try_parse_times(pd.Series(dates[:24], dtype=object)) if len(dates) > 5 else None
        return dates if times is not None and times.dtype.kind != "i" else [], TIME, []
    has_dated_rows = first not in dates and not is_id_name(first) and is_date_column(frame[first])
    if part_names and ("year" in parts or (has_dated_rows and holds_part("year", frame[first]))):
        return part_names, part, [parts.get("year", first)]
    if part_names and not str(part_names[0]).isdigit() and not has_dated_rows:
        raise ValueError(
            f"The columns {format_list(part_names, 3)} have no year. Add the missing year to each, or a column 'year'."
        )
    names = pd.Series(dates, dtype=object)
    are_years = holds_part("year", names)
    row_parts = [parts[part] for part in ("month", "quarter") if part in parts]
    if are_years and "year" not in parts:
        has_month_rows = first not in find_numeric_columns(frame[[first]]) and holds_part("month", frame[first])
        if row_parts := row_parts or [first] * (has_month_rows and len(frame) >= 12):
            return dates, "year", row_parts[:1]
    steps = [int(match[1]) for name in dates if (match := re.match(STEP, str(name)))]
    if are_years or (len(steps) == len(dates) > 2 and set(np.diff(steps)) == {1}):
        # Above rows that have their own times, numbers are the names of series.
        has_row_times = has_dated_rows or match_columns(parts.values(), TIME_NAMES)
        return [] if has_row_times or len(dates) == frame.shape[1] < len(frame) else dates, TIME, []
    return dates if any(map(is_date_column, (names, names[:1], names[-1:]))) else [], TIME, []


def _find_date_names(columns: pd.Index) -> Names:
    """Find the columns that are named by times, without the subtotals of coarser periods among them."""
    if len(columns := columns[[re.search(r"\d", str(name)) is not None for name in columns]]) < 2:
        return []
    ranks = rank_resolutions(pd.Series(columns, dtype=object))
    return next((list(columns[ranks == rank]) for rank in range(3) if np.count_nonzero(ranks == rank) > 1), [])


def _find_part_names(columns: pd.Index) -> tuple[Names, str]:
    """Find the columns that are named by months, quarters or times of day."""
    numbered = [name for name in columns[:40] if str(name).isdigit()]
    if len(numbered) == 12 and infer_part_from_count(pd.Series(numbered)):
        return numbered, "month"
    for part, pattern in (
        ("hour", CLOCK),
        ("quarter", rf"(?i)q[1-4]|.*(?:{QUARTER_NAME}).*"),
        ("month", r"\D+|\d\d?[月월]"),
    ):
        names = pd.Index([name for name in columns[:1500] if re.fullmatch(pattern, str(name))], dtype=object)
        if len(names) > 3 and len(names := names[~np.isnan(parse_part(part, names.to_series()))]) > 3:
            return list(names), part
    return [], TIME


def _find_row_ids(
    frame: pd.DataFrame, labels: Names, group: Hashable, row_times: Names, options: TableOptions
) -> Names:
    """Start from the conventional names or the first label, and add the labels that are needed to identify a row."""
    if options.id_column != ID:
        return resolve_columns(frame, options.id_column, "id_column")
    ids = find_named_ids(frame, labels)
    labels = [name for name in labels if name != group] or labels
    numeric = [name for name in find_numeric_columns(frame[labels]) if not is_id_name(name)]
    if not row_times:
        ids = ids or [name for name in labels if len(labels) == 1 or name not in find_row_keys(frame, [])][:1]
    if ids and options.aggregate:
        return ids
    candidates = select_labels(frame, [name for name in labels if name not in ids and name not in numeric])
    key = find_key(frame, ids + row_times, candidates, min_rows=1) if candidates else []
    if separates_series(frame, ids + row_times, key):
        return ids + key
    return ids or [name for name in candidates if len(candidates) == 1 and frame[name].nunique() == 1]


def _check_unparsed_dates(frame: pd.DataFrame, dates: Names, unused: Names) -> None:
    """A numeric column that lies among the dates, or whose name holds a year, must not be dropped as unused."""
    first, last = frame.columns.get_indexer(pd.Index([dates[0], dates[-1]], dtype=object))
    for name in find_numeric_columns(frame[unused]):
        label = pd.Series([name], dtype=object)
        is_suspect = re.search(r"\b(?:19|20)\d\d\b", str(name)) or first < frame.columns.get_loc(name) < last
        is_summary = is_total_label(label)[0] or re.search(_SUMMARY_NAME, str(name))
        if is_suspect and not is_summary and try_parse_times(label) is None and not is_missing(frame[name]).all():
            raise ValueError(f"Column {name!r} is not a date like the others. Write it as they are, or remove it.")


def _tile_columns(frame: pd.DataFrame, roles: ColumnRoles, *labels: pd.DataFrame) -> list[pd.DataFrame]:
    """Repeat the `labels` and the frame's other columns once for each target."""
    names = [*[roles.group] * (roles.group is not None), *roles.keys, *roles.covariates, *roles.unused]
    rows = np.tile(np.arange(len(frame)), len(roles.targets)) if len(roles.targets) > 1 else slice(None)
    return [cells.iloc[rows] for cells in (*labels, frame[list(dict.fromkeys(names))])]


def explode_lists(frame: pd.DataFrame, freq: str | None, day_first: bool | None) -> pd.DataFrame:
    """Make a row for each element of the lists. Their times are a list too, or count from a column `start`."""
    sizes = frame.iloc[:, _find_nested_columns(frame, _LIST)].map(
        lambda cell: len(cell) if isinstance(cell, _LIST) else 0
    )
    longest = sizes.sum().idxmax()
    lengths = sizes[longest].to_numpy(np.int64)
    # A list of static features has the same length in every row, and is shorter than the series.
    lists = [name for name in sizes if sizes[name].nunique() > 1 or sizes[name].max() > 0.5 * lengths.max()]
    for name in lists:
        if (differs := sizes[name] != lengths).any():
            raise ValueError(f"Row {differs.idxmax()}: {name!r} and {longest!r} differ in length. Make them equal.")
    if not lengths.all():
        raise ValueError(f"Row {frame.index[lengths.argmin()]}: {longest!r} is empty. Remove the row.")
    series = np.repeat(np.arange(len(frame)), lengths)
    rows = frame.drop(columns=list(sizes)).take(series)
    for name in lists:
        rows[name] = pd.Series(np.concatenate([np.asarray(cell) for cell in frame[name]])).infer_objects().array
    start = next(iter(match_columns(frame.columns.drop(list(sizes)), ["start", "start_date", "start_timestamp"])), None)
    if start is not None:
        starts = parse_times(frame[start], day_first, lambda row: f"Row {frame.index[row]}, column {start!r}")
        if freq is None and "freq" in frame and frame["freq"].nunique() == 1:
            freq, rows = frame["freq"].iloc[0], rows.drop(columns="freq")
        if not match_columns(lists, [TIME]):
            steps = np.arange(len(series)) - (np.cumsum(lengths) - lengths)[series]
            calendar = find_calendar(starts[:1], np.zeros(1, dtype=np.int64), freq)
            times = calendar.shift_times(starts, np.arange(len(frame)), series, steps)
            rows = rows.drop(columns=start).assign(timestamp=times)
    if frame.columns.drop([*sizes, start, "freq"], errors="ignore").empty:
        rows[ID] = series
    return rows


def _find_nested_columns(frame: pd.DataFrame, cell_type: Any) -> list[int]:
    first_row = frame.iloc[0] if len(frame) and "O" in {dtype.kind for dtype in set(frame.dtypes)} else ()
    return [index for index, cell in enumerate(first_row) if isinstance(cell, cell_type)]
