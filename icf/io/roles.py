"""Inferring which columns hold the times, the ids and the values.

A conventional name decides first. Otherwise the time is the column of dates that identifies the most rows, and the id
is the smallest set of columns that, with the time, identifies a row.
"""

import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from icf.core.options import ID, TARGET, TIME
from icf.io.calendar import SECOND, to_microseconds
from icf.io.cells import (
    Names,
    find_numeric_columns,
    format_list,
    is_empty,
    is_total_label,
    is_unnamed,
    match_columns,
    normalize_name,
    quote_option,
    resolve_columns,
    sample_rows,
    to_text,
)
from icf.io.dates import (
    TIME_NAMES,
    find_date_parts,
    holds_part,
    infer_part_from_count,
    is_date_column,
    parse_time_columns,
    select_finest_parts,
)
from icf.io.options import ColumnRoles, TableOptions

_SOLE_ID_NAMES = [ID, "unique_id", "series_id", "series", "id"]
_ID_SUFFIX = r"(_?(id|code|no|nr|nbr|number))?"
_ID_NAME = re.compile(rf"(store|shop|location|site|region|sku|item|product|article|customer){_ID_SUFFIX}")
_CODE_NAME = re.compile(rf"(material|part|artikel|filiale|plant|branch|dept|account|ean|upc|gtin|plu){_ID_SUFFIX}")
_FLAG_NAME = re.compile("status|flag|qualit|remark|comment")
_STEP_NAMES = ["time_idx", "time_step", "timestep", "step", "t", "idx"]
_TARGET_NAMES = [TARGET, "y", "value", "sales", "demand", "quantity", "qty", "units", "obs_value"]
_MAX_CANDIDATES = 30  # columns that are tested for one role
_MAX_DUPLICATE_SHARE = 0.05  # more duplicate rows than this are transactions, not errors


def is_id_name(name: Hashable) -> bool:
    key = normalize_name(name)
    return key in _SOLE_ID_NAMES or bool(_ID_NAME.fullmatch(key) or _CODE_NAME.fullmatch(key))


def find_time_columns(frame: pd.DataFrame, requested: Any = TIME) -> Names:
    """Find the column of times, or the columns of their parts. The result is empty if the table has neither."""
    parts = find_date_parts(frame)
    part_columns = select_finest_parts(parts, frame) if "year" in parts else []
    if requested != TIME:
        columns = resolve_columns(frame, requested, "timestamp_column")
        return part_columns if len(columns) == 1 and columns[0] in part_columns[1:] else columns
    others = [name for name in frame.columns if name not in parts.values()]
    # A column "day" without digits holds the names of weekdays.
    named = match_columns(others, TIME_NAMES)
    if named := [name for name in named if re.search(r"\d|^$", "".join(to_text(frame[name].iloc[:100])))]:
        return [_select_time_column(frame, named[:1] + [name for name in named[1:] if is_date_column(frame[name])])]
    lone_part = match_columns(parts.values(), TIME_NAMES)[:1]
    fallback = part_columns or lone_part
    step_count = count_distinct(frame, fallback) if fallback and lone_part != [parts.get("hour")] else 0
    numeric = set(find_numeric_columns(frame)) if len(others) > _MAX_CANDIDATES else set()
    candidates = [name for name in others if name not in numeric or name in others[:8]][:_MAX_CANDIDATES]
    dated = [name for name in candidates if not is_id_name(name) and _holds_times(frame[name], frame.shape[1])]
    if dated := [name for name in dated if not step_count or frame[name].nunique() >= step_count]:
        return [_select_time_column(frame, dated)]
    return fallback or _find_step_column(frame)


def infer_roles(frame: pd.DataFrame, times: Names, options: TableOptions) -> ColumnRoles:
    """Assign the roles in a table with a row for each time, or for each series and time."""
    group, keys, covariates = resolve_extra_columns(frame, options)
    parts = find_date_parts(frame)
    named_ids = [] if options.id_column == ID else resolve_columns(frame, options.id_column, "id_column")
    targets = [] if options.target == TARGET else resolve_columns(frame, options.target, "target")
    assigned = {*times, *named_ids, *targets, *covariates, *parts.values(), *find_row_keys(frame, times)}
    rest = [name for name in frame.columns if name not in assigned]
    numeric = find_numeric_columns(frame[[name for name in rest if name != ID]])
    # A column "Units" may hold "kWh". One named target is the target whatever it holds.
    targets = targets or match_columns(rest, [TARGET]) or match_columns(numeric, _TARGET_NAMES)[:1]
    rest, numeric = ([name for name in names if name not in targets] for names in (rest, numeric))
    text = list(pd.Index(rest, dtype=object).difference([*numeric, group], sort=False))
    values = [name for name in numeric if name not in (group, *keys, *options.planned)]
    clock = [parts[part] for part in ("hour", "minute") if part in parts and parts[part] not in times]

    ids = named_ids
    if options.id_column == ID:
        _check_unnamed_part(frame, times, values)
        codes = (values if targets else values[:-1])[:_MAX_CANDIDATES]
        has_one_value = not targets and len(values) == 1
        ids = _infer_ids(frame, times + clock, find_named_ids(frame, rest), text, codes, has_one_value, options)
    if len(times) == 1 and options.timestamp_column == TIME and clock:
        times = times + clock * (count_distinct(frame, ids + times + clock) > count_distinct(frame, ids + times))
    if not times:
        _check_unread_dates(frame, ids, text, parts)
    targets = targets or _select_targets(frame, [name for name in values if name not in ids], ids, times, text)
    if group is not None and not ids:
        raise ValueError("group_column needs a table with an id column.")
    used = {*times, group, *ids, *targets, *keys, *covariates}
    unused = [name for name in frame.columns if name not in used]
    if options.covariates == "all":
        covariates, unused = unused + [name for name in keys if name in options.planned and name not in ids], []
    return ColumnRoles(ids, times, targets, group, keys, covariates, unused)


def resolve_extra_columns(frame: pd.DataFrame, options: TableOptions) -> tuple[Hashable, Names, Names]:
    """Find the group column, the keys and the covariates that the options name."""
    group = next(iter(resolve_columns(frame, options.group_column, "group_column")), None)
    covariates = [] if options.covariates == "all" else resolve_columns(frame, options.covariates, "covariates")
    return group, resolve_columns(frame, options.hierarchy, "hierarchy"), covariates


def find_named_ids(frame: pd.DataFrame, columns: Names) -> Names:
    names = match_columns(columns, _SOLE_ID_NAMES)[:1]
    names = names or [name for name in columns if _ID_NAME.fullmatch(normalize_name(name))]
    return [name for name in names if not is_empty(frame[name]).all()]


def find_row_keys(frame: pd.DataFrame, times: Names) -> Names:
    """Find the columns that number the rows: an index that pandas or R wrote, a primary key or an order number."""
    if frame.shape[1] <= len(times) + 1 or len(frame) < 3:
        return []
    first = frame.columns[0]
    numbers = _parse_first_numbers(frame[first]) if is_unnamed(first) else np.array([np.nan])
    index = [first] if numbers[0] in (0, 1) and (np.diff(numbers) == 1).all() else []
    return index + [name for name in match_columns(frame, ["id", "index"]) if _is_order_number(frame, name, times)]


def find_key(frame: pd.DataFrame, fixed: Names, candidates: Names, min_rows: int) -> Names:
    """Find the fewest `candidates` that identify a row with `fixed`, and whose groups average `min_rows` rows."""
    codes = pd.DataFrame({name: pd.factorize(frame[name])[0] for name in fixed + candidates}, range(len(frame)))
    cardinalities = {name: codes[name].nunique() for name in candidates}
    key = [name for name in candidates if 1 < cardinalities[name] <= len(frame) / min_rows]
    best = count_distinct(codes, fixed + key)
    if best == count_distinct(codes, fixed) or best < (1 - _MAX_DUPLICATE_SHARE) * len(frame):
        return []
    key = next(([name] for name in key if count_distinct(codes, [*fixed, name]) == best), key)
    for name in sorted(key, key=cardinalities.__getitem__)[::-1]:
        if count_distinct(codes, fixed + (smaller := [other for other in key if other != name])) == best:
            key = smaller
    return key if count_distinct(codes, key) <= len(frame) / min_rows else []


def separates_series(frame: pd.DataFrame, fixed: Names, key: Names) -> bool:
    """Series share their times. The values of a status flag alternate, and coincide only by exception."""
    if not key or any(is_empty(frame[name]).mean() > 0.1 for name in key):
        return False
    minority_count = len(frame) - frame.value_counts(key, dropna=False).max()
    return bool(count_distinct(frame, fixed + key) - count_distinct(frame, fixed) > 0.1 * minority_count)


def select_labels(frame: pd.DataFrame, columns: Iterable[Hashable]) -> Names:
    """Select the columns that could be ids: those that are filled, and are neither dates nor flags."""
    sample = sample_rows(frame)
    labels = [name for name in columns if not _FLAG_NAME.search(normalize_name(name))][:_MAX_CANDIDATES]
    labels = [name for name in labels if is_empty(sample[name]).mean() < 0.5]
    return [name for name in labels if is_id_name(name) or not is_date_column(sample[name])]


def count_distinct(frame: pd.DataFrame, columns: Names) -> int:
    return len(frame) - int(frame.duplicated(columns).sum()) if columns else 1


def _infer_ids(
    frame: pd.DataFrame,
    times: Names,
    named: Names,
    text: Names,
    codes: Names,
    has_one_value: bool,
    options: TableOptions,
) -> Names:
    text = [name for name in text if name not in named]
    # With `aggregate`, rows that share an id and a time are meant to be combined.
    if named and (options.aggregate or not (times and text) or not frame.duplicated(named + times).any()):
        return named
    labels = select_labels(frame, text)
    if not times:
        if len(labels) > 1:
            raise ValueError(
                f"Cannot tell which of the columns {format_list(labels)} names the series. "
                f"Pass --id-column {quote_option(labels)}, or only some of them (id_column= in Python)."
            )
        return labels
    if named:
        key = find_key(frame, named + times, labels, min_rows=2)
        is_extended = separates_series(frame, named + times, key) and not _are_transaction_times(frame[times])
        return named + key if is_extended else named
    named = [name for name in codes if _CODE_NAME.fullmatch(normalize_name(name)) and _holds_codes(frame[name])]
    time_count = count_distinct(frame, times) if labels or codes else len(frame)
    are_transactions = bool(labels or time_count < len(frame)) and _are_transaction_times(frame[times])
    if time_count < len(frame) and not are_transactions:
        unnamed = [name for name in codes if name not in named and _holds_codes(frame[name])]
        for candidates, min_rows in ((labels, min(time_count, 2)), (labels + unnamed, 3)):
            if separates_series(frame, named + times, key := find_key(frame, named + times, candidates, min_rows)):
                return named + key
    # No key exists, or none is needed. A sole label names the one series, or groups transactions.
    labels = [name for name in labels if not _is_order_number(frame, name, times)]
    if named or len(labels) != 1:
        return named
    repeats = time_count < (1 - _MAX_DUPLICATE_SHARE) * len(frame)
    return labels if repeats or (has_one_value and (are_transactions or frame[labels[0]].nunique() == 1)) else []


def _select_targets(frame: pd.DataFrame, numeric: Names, ids: Names, times: Names, text: Names) -> Names:
    """In a wide table, each numeric column is a series. In a long one, only one may vary within the series."""
    is_long = len(numeric) > 1 and (ids or (text and times and count_distinct(frame, times) < 0.9 * len(frame)))
    if is_long:
        series_count = count_distinct(frame, ids)
        numeric = [name for name in numeric if count_distinct(frame, [*ids, name]) > series_count] or numeric
    if not numeric or (is_long and len(numeric) > 1):
        example = f" {quote_option(numeric[:1])} or another" if numeric else ""
        raise ValueError(
            f"Cannot tell which of the columns {format_list(numeric or frame.columns, 30)} holds the values"
            f"{f' for each {format_list(times)}' * bool(times)}. Pass --target{example} (target= in Python)."
        )
    return numeric


def _select_time_column(frame: pd.DataFrame, candidates: Names) -> Hashable:
    """Select the first of the best-filled columns that, with the labels, identifies about as many rows as any."""
    if len(candidates) == 1:
        return candidates[0]
    head = frame.iloc[:20_000]
    numeric = set(find_numeric_columns(head))
    labels = select_labels(head, [name for name in head if name not in numeric or is_id_name(name)])
    empty_counts = {name: is_empty(head[name]).sum() for name in candidates}
    candidates = [name for name in candidates if empty_counts[name] == min(empty_counts.values())]
    row_counts = {name: count_distinct(head, [*labels, name]) for name in candidates}
    return next(name for name in candidates if row_counts[name] >= 0.8 * max(row_counts.values()))


def _find_step_column(frame: pd.DataFrame) -> Names:
    """Find a column of integers with a counter's name, or a first column that increments by one."""
    named = match_columns(frame.columns, _STEP_NAMES)
    name = named[0] if named else frame.columns[0]
    numbers = _parse_first_numbers(frame[name])
    is_counter = (numbers % 1 == 0).all() if named else len(numbers) > 3 and (np.diff(numbers) == 1).all()
    return [name] if is_counter and frame.shape[1] > 1 and not (is_id_name(name) or is_unnamed(name)) else []


def _holds_times(cells: pd.Series, column_count: int) -> bool:
    """Quantities near 2,000 parse as years, but are not evenly spaced. Totals may be mixed in among the dates."""
    numbers = _parse_first_numbers(cells)
    if len(numbers) >= 4 and (numbers % 1 == 0).all() and numbers.max() <= 2100:
        return column_count > 1 and len(set(np.diff(np.unique(numbers)))) <= 2 and is_date_column(cells)
    ends = (cells.iloc[:1000], cells.iloc[-12:])
    return any(is_date_column(sample[~is_total_label(sample)]) for sample in ends)


def _holds_codes(cells: pd.Series) -> bool:
    text = to_text(sample_rows(cells).drop_duplicates())
    return bool((text.str.fullmatch(r"\d+") | is_total_label(text)).all() and cells.nunique() <= len(cells) / 3)


def _is_order_number(frame: pd.DataFrame, name: Hashable, times: Names) -> bool:
    """Test whether each value of a column occurs at one time only, in a table with several times."""
    if not times:
        return frame[name].is_unique
    filled = frame[~is_empty(frame[name])]
    return count_distinct(filled, [name, *times]) == count_distinct(filled, [name]) and count_distinct(frame, times) > 2


def _are_transaction_times(cells: pd.DataFrame) -> bool:
    """Test whether the times have a resolution of a minute or less, and occupy few of its steps."""
    distinct = cells.drop_duplicates()
    with suppress(ValueError):
        times = parse_time_columns(distinct.iloc[:500], True, lambda row, name: "")
        if isinstance(times, pd.DatetimeIndex) and len(gaps := np.diff(np.unique(to_microseconds(times, wall=True)))):
            resolution = np.gcd.reduce(gaps)
            return bool(resolution <= 60 * SECOND and len(distinct) < 0.1 * gaps.sum() / resolution)
    return False


def _parse_first_numbers(cells: pd.Series) -> np.ndarray:
    return (
        pd.to_numeric(to_text(cells.iloc[:1000]), errors="coerce")
        .to_numpy(np.float64, na_value=np.nan)
        .clip(-1e18, 1e18)
    )


def _check_unnamed_part(frame: pd.DataFrame, times: Names, numeric: Names) -> None:
    """Beside a column of years, the numbers 1 to 12 may be months or ids."""
    if len(times) != 1 or not holds_part("year", frame[times[0]]) or frame[times[0]].is_unique:
        return
    for name in numeric[:_MAX_CANDIDATES]:
        if not is_id_name(name) and (part := infer_part_from_count(frame[name])) and part != "half":
            raise ValueError(
                f"If {name!r} is the {part} of each {times[0]!r}, pass --timestamp-column "
                f"{quote_option([*times, name])}. If it names the series, pass --id-column {quote_option([name])}."
            )


def _check_unread_dates(frame: pd.DataFrame, ids: Names, text: Names, parts: dict[str, Hashable]) -> None:
    """Rows count as steps only if no column may have been meant to date them."""
    first, numbers = frame.columns[0], _parse_first_numbers(frame.iloc[:, 0])
    ascends = len(numbers) > 5 and (numbers % 1 == 0).all() and (np.diff(numbers) > 0).all() and frame.shape[1] > 1
    is_code = ascends and not find_row_keys(frame, []) and normalize_name(first) not in _TARGET_NAMES
    for name in [*text, *parts.values(), *[first] * bool(is_code)]:
        cells = to_text(frame[name].iloc[:1000])
        if name in text and name != ID and cells.nunique() > 3 and holds_part("month", cells):
            raise ValueError(f"In {name!r}, {cells.iloc[0]!r} is not a date: the year is missing. Add a column 'year'.")
        if name in ids:
            is_suspect = count_distinct(frame, ids) > len(frame) / 2
        else:
            is_suspect = name not in text or cells.str.contains(r"\d").mean() > 0.5
        if is_suspect or match_columns([name], TIME_NAMES):
            raise ValueError(
                f"None of the columns {format_list(frame.columns)} holds dates that can be parsed; {name!r} starts "
                f"with {cells.iloc[0]!r}. Write dates as 2024-01-31."
            )
