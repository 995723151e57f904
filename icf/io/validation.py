"""Checks against misreading. Each error names the cause, and advice that gives the right result."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from icf.core.notes import emit_note
from icf.core.panel import Panel, concatenate_ranges
from icf.io.calendar import (
    CLOSURE_SIGNIFICANCE,
    DAY,
    Calendar,
    IntegerCalendar,
    compute_step_gaps,
    find_fiscal_periods,
    find_regular_calendar,
    format_time,
    to_microseconds,
    to_timestamps,
)
from icf.io.cells import (
    fold_cells,
    format_list,
    format_series_names,
    is_total_label,
    normalize_name,
    normalize_whitespace,
    quote_option,
    to_text,
)
from icf.io.dates import find_date_parts, get_part_by_name
from icf.io.resampling import Rows
from icf.io.reshape import LongRows
from icf.io.roles import find_key, select_labels

type TimeLookup = Callable[[np.ndarray, np.ndarray], pd.Index]  # from series and positions

MAX_HISTORY = 10_000_000
MAX_OUTLIER_SHARE = 0.1  # up to this share of the series may be anomalous without blocking the table
# Spaces, markup left from a web page or a terminal, and stray punctuation at either end.
_ID_NOISE = r"""[\s\x00]|</?[a-z]+>|&nbsp;|\x1b\[[0-9;]*m|^[*_'"`]+|[*_'"`.,;:]+$"""
_SALES_NAME = "sales|sold|revenue|turnover|demand|quantity|qty|units|orders|amount|umsatz|absatz|menge|ventas"
_ROUNDED_TOLERANCE, _EXACT_TOLERANCE = 5e-3, 1e-9  # for a total with and without a name that says so
_MIN_NONZERO_COUNT = 6  # a shorter series may equal a sum by coincidence


def check_row_limit(cells: LongRows) -> None:
    """Reject a series that is too long, before any cell is parsed."""
    if len(cells.ids) > MAX_HISTORY and (row_count := cells.ids.value_counts().max()) > MAX_HISTORY:
        raise ValueError(
            f"A series has {row_count:,} rows, and the limit is {MAX_HISTORY:,}. "
            "Keep its latest rows, or pass --aggregate mean with a coarser --freq."
        )


def check_isolated_dates(times: pd.Index, missing: str | None, locate: Callable[[object], str]) -> None:
    """Reject one or two of the sorted, distinct `times` that lie far from the rest, as a mistyped year does."""
    if len(times) < 6:
        return
    if are_dates := times.dtype.kind != "i":
        positions = to_microseconds(times, wall=False)
    else:
        positions = (find_fiscal_periods(times) or IntegerCalendar(1)).to_steps(times, np.zeros(len(times)))
    gaps = np.diff(positions)
    inner_gaps = gaps[2:-2]
    for index in (-1, -2, 0, 1):
        gap, is_long = gaps[index], gaps[index] >= 300 * DAY
        is_far = gap > max(positions[-3] - positions[2], 12 * np.median(inner_gaps)) and (is_long or not are_dates)
        is_year_off = are_dates and is_long and gap >= 11 * np.median(inner_gaps) and missing != "unknown"
        if gap > 3 * inner_gaps.max() and (is_far or is_year_off):
            side, neighbor = ("after", times[index - 1]) if index < 0 else ("before", times[index + 1])
            raise ValueError(
                f"{locate(times[index])}: {format_time(times[index])} lies far {side} the other dates, the nearest of "
                f"which is {format_time(neighbor)}. Correct it or remove the row."
                + ("" if is_far else " If it is right, pass --missing unknown.")
            )


def group_similar_ids(ids: pd.DataFrame) -> np.ndarray:
    """Number the groups of distinct ids that differ only in case, accents or punctuation. Other ids get -1."""
    if len(ids) < 2:
        return np.full(len(ids), -1)
    keys = pd.DataFrame({name: fold_cells(ids[name]).str.replace(_ID_NOISE, "", regex=True).array for name in ids})
    groups = keys.groupby(list(keys)).ngroup().to_numpy()
    return np.where(np.bincount(groups)[groups] > 1, groups, -1)


def match_id_variants(
    ids: pd.DataFrame, series: np.ndarray, times: pd.Index, are_transactions: bool, can_merge: bool
) -> np.ndarray:
    """Map each series to the one of which it is a spelling variant, or to itself. `ids` has a row for each series.

    Similar ids are separate series only if they share a time. Variants that differ visibly are an error.
    """
    groups, canonical = group_similar_ids(ids), np.arange(len(ids))
    if not (rows := np.flatnonzero(groups[series] >= 0)).size:
        return canonical
    dated = pd.DataFrame({"group": groups[series[rows]], "series": series[rows], "time": times[rows]}).drop_duplicates()
    dated["shared"] = dated.duplicated(["group", "time"], keep=False)
    stats = dated.groupby("series").agg(group=("group", "first"), rows=("shared", "size"), shared=("shared", "any"))
    stats["main"] = stats.groupby("group")["rows"].transform("idxmax")
    is_rare = stats["rows"] < 0.2 * stats.groupby("group")["rows"].transform("max")
    variants = stats[(~stats["shared"] | (is_rare & are_transactions)) & (stats["main"] != stats.index)]
    names = format_series_names(ids)
    for variant, count, main in variants.sort_values("rows")[["rows", "main"]].itertuples():
        keys = {tuple(map(normalize_whitespace, names[index].split("/"))) for index in (variant, main)}
        if len(keys) > 1 or not can_merge:
            raise ValueError(
                f"Is {names[variant]!r}, with {count:,} row{'s' * (count > 1)}, the series {names[main]!r}? If so, "
                "spell them alike. If not, rename one so that they differ in more than case, accents or punctuation."
            )
        canonical[variant] = main
    if len(variants):
        merged = format_list(names[index] for index in variants.index)
        emit_note(f"These ids are merged with those that differ only in whitespace: {merged}.")
    return canonical


def check_thousands_separators(rows: Rows, cells: LongRows) -> None:
    """Reject 880, 992, 1.004: a thousands separator that was parsed as a decimal point, perhaps by the caller."""
    values = np.abs(np.nan_to_num(rows.values))
    is_integer, thousandths = values % 1 == 0, np.round(values * 1000)
    is_suspect = ~is_integer & (values > 1) & (values < 10) & (np.abs(values * 1000 - thousandths) < 1e-6)
    is_consistent = np.logical_and.reduceat(is_suspect | (is_integer & (values < 1000)), rows.firsts)
    hundred_counts = np.bincount(rows.series, is_integer & (values >= 300))
    third_digit_counts = np.bincount(rows.series, is_suspect & (thousandths % 10 > 0))
    is_suspect &= (is_consistent & (hundred_counts > 1) & (third_digit_counts > 0))[rows.series]
    if is_suspect.any():
        row = int(is_suspect.argmax())
        raise ValueError(
            f"{cells.locate_row(rows.sources[row])}: among whole hundreds, {rows.values[row]} may mean "
            f"{rows.values[row] * 1000:.0f}. If so, pass --decimal , or in Python read the file with thousands='.'. "
            "If not, pass --decimal . (decimal= in Python)."
        )


def is_clock_change(rows: Rows) -> bool:
    """Test whether the only duplicates are of a night hour that local time repeats when daylight saving ends."""
    if not isinstance(rows.times, pd.DatetimeIndex) or rows.times.tz is not None:
        return False
    times = rows.times[rows.is_duplicate]
    is_possible = (times.day_of_week == 6) & (times.hour < 4) & times.month.isin([3, 4, 9, 10, 11])
    has_triples = (rows.is_duplicate[1:] & rows.is_duplicate[:-1]).any()
    return bool(is_possible.all() and not has_triples and rows.times.unique().hour.nunique() == 24)


def describe_duplicates(rows: Rows, cells: LongRows) -> str:
    """Explain rows of one series and time. Aggregation is advised only if no column distinguishes them."""
    row = int(rows.is_duplicate.argmax())
    problem = f"{cells.locate_row(rows.sources[row])}: a second row for {format_time(rows.times[row])}."
    if isinstance(rows.times, pd.DatetimeIndex) and not find_regular_calendar(rows.times.unique().sort_values()):
        return f"{problem} Remove it or, {suggest_aggregation(rows)}"
    unused = cells.others[cells.roles.unused].iloc[rows.sources]
    frame = unused.assign(__series=rows.series, __time=rows.times)
    key: list = ["__series", "__time"]
    if parts := [name for name in find_date_parts(unused).values() if not frame.duplicated([*key, name]).any()]:
        return f"{problem} {parts[0]!r} distinguishes them. Add one column with the full date and time."
    labels = select_labels(unused, unused.columns)
    if (more := find_key(frame, key, labels, min_rows=3)) and not frame.duplicated(key + more).any():
        option = quote_option(cells.roles.ids + more)
        return f"{problem} Name all the id columns with --id-column {option} (id_column= in Python)."
    previous = np.flatnonzero(rows.is_duplicate) - 1
    if np.array_equal(rows.values[previous], rows.values[previous + 1], equal_nan=True):
        return (
            f"{problem} Each such row repeats the value too. If they are copies, pass --aggregate mean to count them "
            "once; if they are further sales, --aggregate sum (aggregate= in Python)."
        )
    codes = [name for name in labels if not to_text(unused[name]).str.contains(r"\d[.,]\d").any()]
    if not cells.roles.ids and (codes := [name for name in codes if 1 < unused[name].nunique() <= len(unused) / 20]):
        return (
            f"{problem} If {codes[0]!r} names the series, pass --id-column {quote_option(codes[:1])} --aggregate sum. "
            "If not, --aggregate sum alone adds up all the rows (id_column= and aggregate= in Python)."
        )
    if _is_cyclic(rows) and get_part_by_name(cells.time_column) not in (None, "year"):
        return f"{problem} {cells.time_column!r} starts again from 1, and the year is missing. Add a column 'year'."
    return f"{problem} Remove it, or pass --aggregate sum to add up such rows (aggregate= in Python)."


def _is_cyclic(rows: Rows) -> bool:
    """Test whether, in source order, small integers increment and wrap around, as months without a year do."""
    if rows.times.dtype.kind != "i" or rows.times.max() not in (4, 12, 13, 52, 53):
        return False
    gaps = compute_step_gaps(rows.times.to_numpy()[np.lexsort([rows.sources, rows.series])], rows.series)
    return bool((gaps < -2).any() and (gaps == 1).mean() > 0.5)


def suggest_aggregation(rows: Rows) -> str:
    """Advise how to read rows at uneven times, with a frequency at which most periods have a row."""
    days = np.unique(to_microseconds(rows.times, wall=True)) / DAY
    gap = np.median(np.diff(days)) if len(days) > 1 else 0
    freq = "MS" if gap > 10 else "W" if gap > 2 else "D" if np.ptp(days) > 2 else "h"
    return (
        f"if the rows are transactions, pass --aggregate sum --freq {freq} --missing zero; "
        f"if they are measurements, --aggregate mean --freq {freq} (aggregate= and freq= in Python)."
    )


def describe_irregular_row(rows: Rows, row: int, cells: LongRows) -> str:
    advice = "Correct it."
    if isinstance(rows.times, pd.DatetimeIndex):
        times = rows.times[rows.series == rows.series[row]]
        advice = f"Correct it or, {suggest_aggregation(rows)}"
        if set(np.diff(times.year * 12 + times.month)) == {1}:
            advice = "Correct it or, since each month has one row, pass --freq MS --aggregate mean."
    return (
        f"{cells.locate_row(rows.sources[row])}: {format_time(rows.times[row])} is irregular: "
        f"it is not a whole number of steps after {format_time(rows.times[row - 1])}. {advice}"
    )


def report_ambiguous_gaps(is_affected: np.ndarray, names: Sequence[str], problem: str, advice: str) -> None:
    """Raise an error or, if only a few series are affected, note that their gaps are read as missing values."""
    count, first = np.count_nonzero(is_affected), names[is_affected.argmax()]
    if count > max(MAX_OUTLIER_SHARE * len(names), len(names) > 2):
        raise ValueError(f"Series {first!r} {problem}. {advice} (missing= in Python).")
    affected = format_list(np.array(names, dtype=object)[is_affected])
    emit_note(f"Series {first!r} {problem}. Such gaps are read as unknown in {affected}. {advice}.")


def flag_omitted_zeros(panel: Panel, absent_counts: np.ndarray, cells: LongRows, is_summed: bool) -> np.ndarray:
    """Flag sales with many absent dates and hardly a zero: the export may have omitted the zeros."""
    observed_counts = np.add.reduceat(~np.isnan(panel.values), panel.offsets, dtype=np.int64)
    flags = (absent_counts >= np.maximum(3, 0.1 * (absent_counts + observed_counts))) & (observed_counts > 0)
    flags &= np.count_nonzero(panel.values == 0) <= 0.05 * absent_counts.sum()
    are_sales = is_summed or (
        not cells.is_wide and bool(re.search(_SALES_NAME, normalize_name(cells.roles.targets[0])))
    )
    for series in np.flatnonzero(flags):
        history = panel[series][panel.observed_span[0][series] :]
        values, gap_count = history[~np.isnan(history)], np.count_nonzero(np.diff(np.isnan(history).astype(int)) == 1)
        are_counts = not (values % 1).any() and abs(values.min()) <= 5
        # A price or a temperature changes little between steps, and one long gap is an outage.
        is_erratic = len(values) > 1 and np.median(np.abs(np.diff(values))) > 0.2 * np.median(values)
        flags[series] = are_counts or (gap_count >= 3 and (values < 0).mean() < 0.1 and (are_sales or is_erratic))
    return flags


def find_closures(panel: Panel, calendar: Calendar, get_times: TimeLookup) -> np.ndarray:
    """Label each missing value whose series never has one in that hour (1), weekday (2) or month (3); others get 0."""
    closures = np.zeros(len(panel.values), dtype=np.int8)
    starts, stops = panel.observed_span
    observed_counts = np.add.reduceat(~np.isnan(panel.values), panel.offsets, dtype=np.int64)
    series = np.flatnonzero(stops - starts - observed_counts > 1)
    if not series.size or calendar.accepts(pd.Index([0])):
        return closures
    # With one step on each side: a season that ends where the previous one did is further evidence of a closure.
    lengths = (stops - starts + 2)[series]
    groups = np.repeat(np.arange(len(series)), lengths)
    positions = concatenate_ranges(starts[series] - 1, lengths)
    is_inside = (positions >= starts[series][groups]) & (positions < stops[series][groups])
    indices = np.where(is_inside, panel.offsets[series][groups] + positions, 0)
    is_observed = is_inside & ~np.isnan(panel.values[indices])
    times = to_timestamps(get_times(series[groups], positions))
    for label, (phases, period) in enumerate(((times.hour, 24), (times.day_of_week, 7), (times.month - 1, 12)), 1):
        slots = groups * period + phases.to_numpy()
        visits, steps, values = (
            np.bincount(slots, weights, len(series) * period).reshape(-1, period)
            for weights in (np.diff(slots, prepend=-1) != 0, is_inside, is_observed)
        )
        is_closed = (values <= 0.1 * steps) & (steps > 0)  # one open Sunday before Christmas is an exception
        gap_rates = (((steps - values) * ~is_closed).sum(axis=1) + 1) / ((steps * ~is_closed).sum(axis=1) + 2)
        p_values = period * len(series) * gap_rates[:, None] ** np.where(values > 0, visits / 2, visits)
        recurs = (is_closed & (visits > 1) & (p_values < CLOSURE_SIGNIFICANCE)).any(axis=1)
        recurs &= (steps * is_closed).sum(axis=1) > 1
        if period == 12 and np.count_nonzero(~values.any(axis=0)) > 2 and len(series) == panel.has_values.sum():
            recurs |= (steps > 0).all(axis=1)  # one winter without a row in any series
        closures[indices[is_inside & ~is_observed & (is_closed & recurs[:, None]).ravel()[slots]]] = label
    return closures


def check_closures(panel: Panel, calendar: Calendar, get_times: TimeLookup, names: Sequence[str]) -> np.ndarray:
    """Report recurring gaps, and flag the series that have them."""
    closures = find_closures(panel, calendar, get_times)
    if (is_affected := np.maximum.reduceat(closures, panel.offsets) > 0).any():
        index, series = (closures > 0).argmax(), is_affected.argmax(keepdims=True)
        time = get_times(series, index - panel.offsets[series])[0]
        problem = time.strftime(f"has no values {['at %H:%M', 'on a %A', 'in %B'][closures[index] - 1]}")
        advice = "Pass --missing zero if it is closed then, or --missing unknown if it is only not measured"
        report_ambiguous_gaps(is_affected, names, problem, advice)
    return is_affected


def compute_sketches(series: np.ndarray, times: pd.Index, values: np.ndarray) -> np.ndarray:
    """For each series, compute its count of nonzero values and eight random projections of them.

    Sketches add up as their series do, also across partitions, and their size is independent of the number of times.
    """
    codes, distinct = pd.factorize(times)
    weights = pd.util.hash_pandas_object(distinct, index=False).to_numpy().view(np.int8).reshape(-1, 8) / 128
    values = np.nan_to_num(values)
    columns = (values != 0, *(values * projection[codes] for projection in weights.T))
    return np.column_stack([np.bincount(series, column) for column in columns])


def find_totals(ids: pd.DataFrame, sketches: np.ndarray, option: str | None) -> np.ndarray:
    """Flag the series to leave out as sums of others. In source order, a subtotal is adjacent to its parts."""
    if option == "keep" or len(ids) < 2:
        return np.zeros(len(ids), dtype=bool)
    counts, sums = sketches[:, 0], sketches[:, 1:]
    names = pd.Series(format_series_names(ids), dtype=object)
    is_total = is_ambiguous = is_named = is_total_label(names)
    if is_named.any():
        is_total = is_named & (counts > 0) & _matches_parts(ids, sums, is_named)
        # The total of a filtered export is not the sum of its rows, but is no series either.
        norms = np.linalg.norm(sums, axis=1)
        is_largest = norms > norms[~is_named].max(initial=np.inf if is_named.all() else 0)
        is_ambiguous = is_total_label(names, exact=True) & ~is_total & is_largest
    while (is_sum := _find_unnamed_totals(sums, counts, ~(is_total | is_ambiguous))).any():
        is_ambiguous = is_ambiguous | is_sum
    if option is not None or not is_ambiguous.any():
        return is_total | is_ambiguous
    # A sum that is numbered like the other series was included deliberately, as in public hierarchies.
    stems = names.str.replace(r"\d+", "#", regex=True)
    if (is_undecided := is_ambiguous & ~(stems.str.contains("#") & stems.isin(stems[~is_ambiguous]))).any():
        raise ValueError(
            f"These series look like sums of others: {format_list(names[is_undecided])}. "
            "Pass --totals drop to leave them out, or --totals keep to forecast them too (totals= in Python)."
        )
    emit_note(
        f"These series are sums of others, so a grand total counts them twice: {format_list(names[is_ambiguous])}. "
        "To leave them out, pass --totals drop (totals= in Python)."
    )
    return is_total


def _matches_parts(ids: pd.DataFrame, sums: np.ndarray, is_named: np.ndarray) -> np.ndarray:
    """A total's parts are all the other series, those just before or after it, or those that share an id with it."""
    parts = pd.DataFrame(sums * ~is_named[:, None])
    groupings = [np.zeros(len(ids)), np.cumsum(is_named), np.cumsum(is_named[::-1])[::-1]]
    for name in ids if ids.shape[1] > 1 else ():
        groupings.append(pd.factorize(ids[name].astype(str).str.replace(r"(?i)\s*total$", "", regex=True))[0])
        groupings.append(ids.groupby([other for other in ids if other != name], sort=False).ngroup().to_numpy())
    group_sums = (parts.groupby(grouping).transform("sum").to_numpy() for grouping in groupings)
    return np.any([_is_close(sums, expected, _ROUNDED_TOLERANCE) for expected in group_sums], axis=0)


def _find_unnamed_totals(sums: np.ndarray, counts: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Flag the candidates that are the sum of all the others, or exactly that of an adjacent run."""
    flags = np.zeros(len(sums), dtype=bool)
    for order in (np.flatnonzero(is_candidate), np.flatnonzero(is_candidate)[::-1]):
        ordered, is_long = sums[order], counts[order] >= _MIN_NONZERO_COUNT
        prefixes = np.cumsum(ordered, axis=0) - ordered
        # A run that ends before a series starts where the prefix sum was smaller by that series.
        ranks = np.argsort(prefixes[:, 0])
        indices = prefixes[ranks, 0].searchsorted(prefixes[:, 0] - ordered[:, 0])
        for starts in (ranks[np.clip(indices - side, 0, len(ordered) - 1)] for side in (0, 1)):
            is_possible = is_long & (starts < np.arange(len(ordered)) - 1)
            for row in np.flatnonzero(is_possible & _is_close(ordered, prefixes - prefixes[starts], _EXACT_TOLERANCE)):
                flags[order[row]] |= not _are_collinear(ordered[row], ordered[starts[row] : row])
        for row in np.flatnonzero(is_long & _is_close(ordered, ordered.sum(axis=0) - ordered, 1e-4)):
            flags[order[row]] |= not _are_collinear(ordered[row], np.delete(ordered, row, axis=0))
    return flags


def _is_close(sums: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    return np.linalg.norm(sums - expected, axis=1) <= tolerance * np.linalg.norm(sums, axis=1)


def _are_collinear(total: np.ndarray, parts: np.ndarray) -> bool:
    """Multiples of one curve can add up to another by coincidence."""
    residuals = parts - np.outer(parts @ total / (total @ total), total)
    return not np.linalg.norm(residuals) > 1e-3 * np.linalg.norm(parts)
