"""Locating the table in a sheet, from the types of its cells alone.

The body is the longest run of rows whose types agree with those of their columns. The rows above it are titles,
headers, units or metadata, and the rows below it are footnotes.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from icf.io.cells import Names, format_list, get_patterns, is_missing, is_number, is_unnamed, match_columns, to_text
from icf.io.dates import TIME_NAMES, check_calendar_years, is_date_column, parse_part

# Cell types. MISSING is a marker such as NA, PERIOD a number such as 2024 or 202401, and CODE other text with a digit.
EMPTY, MISSING, NUMBER, PERIOD, CODE, TEXT = range(6)
MIN_BODY_ROWS = 3  # a shorter run of rows above a header is metadata
_MAX_TABLES = 20
_FRAME_EDGE_ROWS = 60  # only so many rows at each end of a frame are searched for headers and footnotes
_BLANK = r"|[-_=+*]{5,}|```\w*"  # also a horizontal rule or a code fence
_DATE_CODE = r"\d+[-/:]\d.*|0\d\d?\.(?:19|20)\d\d"
_PERIOD = r"(?:19|20)\d\d(?:[0-5]\d(?:[0-3]\d)?)?"


@dataclass(frozen=True)
class Sheet:
    """A grid of cells, in which an empty cell is "". Arrays have the axes [row, column] or [row]."""

    cells: np.ndarray

    @cached_property
    def types(self) -> np.ndarray:
        codes, distinct = pd.factorize(self.cells.ravel("F"), use_na_sentinel=False)
        text = to_text(pd.Series(distinct, dtype=object))
        # Few cells are left for the slower tests.
        tests = [text.str.fullmatch(pattern) for pattern in (_PERIOD, _DATE_CODE, r"-?\d+(?:[.,]\d+)?")]
        types = np.select([np.asarray(test, bool) for test in tests], [PERIOD, CODE, NUMBER], TEXT).astype(np.int8)
        rest = text[is_rest := types == TEXT]
        tests = [rest.str.fullmatch(_BLANK), is_missing(rest), is_number(rest), rest.str.contains(r"\d")]
        types[is_rest] = np.select([np.asarray(test, bool) for test in tests], [EMPTY, MISSING, NUMBER, CODE], TEXT)
        types = types[codes].reshape(self.cells.shape, order="F")
        # A delimiter in a block of comment lines separates nothing.
        is_comment = [re.match("#([ #-]|$)", str(cell)) is not None for cell in self.cells[:500, 0]]
        types[: count if (count := np.cumprod(is_comment).sum()) > 1 else 0, 1:] = EMPTY
        return types

    @cached_property
    def cell_counts(self) -> np.ndarray:
        return np.count_nonzero(self.types, axis=1)

    @cached_property
    def has_number(self) -> np.ndarray:
        return (self.types == NUMBER) | (self.types == PERIOD)

    @cached_property
    def is_period_row(self) -> np.ndarray:
        """Flag the rows whose numbers count periods from left to right, as in "Country, 2023, 2024"."""
        is_period = self.types == PERIOD
        flags = (is_period.sum(axis=1) > 1) & (self.types != NUMBER).all(axis=1)
        for row in np.flatnonzero(flags):
            periods = self.cells[row, is_period[row]].astype(np.int64)
            steps = set(np.diff(periods)) - {0}
            is_regular = steps in ({1}, {-1}) or (len(set(np.diff(periods))) == 1 and len(periods) > 2)
            is_monotone = len(set(np.sign(list(steps)))) == 1
            flags[row] = is_monotone and (is_regular or periods.min() > 9999) and not self.holds_dates([row], 0)
        return flags

    @cached_property
    def is_record(self) -> np.ndarray:
        return self.has_number.any(axis=1) & ~self.is_period_row

    @cached_property
    def is_header(self) -> np.ndarray:
        """Flag the rows with labels above most numbers of the next record, except a header repeated on each page."""
        records = np.flatnonzero(self.is_record)
        rows = np.flatnonzero((~self.is_record & (self.cell_counts > 1))[: records.max(initial=0)])
        next_records = records[records.searchsorted(rows)]
        numbers = self.has_number[next_records]
        is_above = 2 * (numbers & (self.types[rows] >= PERIOD)).sum(axis=1) > numbers.sum(axis=1)
        is_above &= ~((self.types[rows] == CODE) & (self.types[next_records] == CODE)).any(axis=1)  # a dated row
        flags = np.zeros(len(self.cells), dtype=bool)
        first_keys: dict[tuple, tuple] = {}
        for row, record in zip(rows[is_above], next_records[is_above], strict=True):
            # Under a repeated header, a new table starts again with the same labels, and a new page does not.
            key = tuple(self.cells[record, self.types[record] >= PERIOD])
            flags[row] = first_keys.setdefault(tuple(self.cells[row]), key) == key
        return flags

    def holds_dates(self, rows: np.ndarray | list[int] | int, columns: np.ndarray | int) -> bool:
        cells = pd.Series(self.cells[rows, columns], dtype=object)
        return bool((self.types[rows, columns] >= NUMBER).all()) and is_date_column(cells)

    def get_text(self, row: int) -> np.ndarray:
        return np.where(self.types[row] == EMPTY, "", [str(cell).strip() for cell in self.cells[row]]).astype(object)


@dataclass(frozen=True)
class Region:
    """One table of a sheet."""

    header: np.ndarray  # the rows that may name the columns
    body: np.ndarray
    footer: np.ndarray
    date_columns: list[int]
    value_columns: np.ndarray


def find_table(cells: np.ndarray, is_delimited: bool) -> tuple[np.ndarray, np.ndarray, Names, list[str]]:
    """Return the indices of the table's rows and columns, the column names, and notes on what is left out."""
    sheet = Sheet(cells)
    if not cells.size or not sheet.cell_counts.any():
        raise ValueError("it is empty. It needs a header row, a column of dates and a column of values.")
    region, notes = _select_region(sheet)
    names = _name_columns(sheet, region, notes)
    rows = np.concatenate([region.header, region.body])
    columns = np.flatnonzero(sheet.types[rows].any(axis=0))
    last_named = np.flatnonzero(sheet.types[region.header].any(axis=0)).max(initial=0) if len(region.header) else np.inf
    if (overflow := columns[columns > last_named]).size and not is_delimited:
        notes.append(f"The cells to the right of the header, from column {overflow[0] + 1}, are left out.")
        columns = columns[columns <= last_named]
    elif overflow.size:
        raise ValueError(
            f"row {rows[sheet.types[rows, overflow[0]].astype(bool).argmax()] + 1} has a cell under no column name. "
            "Name the column, or put quotes around a cell that holds the delimiter."
        )
    body = region.body
    if len(columns) == 1 and len(body):
        body = np.arange(body[0], body[-1] + 1)  # without dates, an empty row marks a missing value
    return body, columns, _fill_names([names[column] for column in columns]), notes


def trim_frame(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Find the table in a frame that pandas read from a sheet. Also return notes on what is left out."""
    if isinstance(frame.columns, pd.MultiIndex):
        return frame.set_axis(_flatten_columns(frame.columns), axis=1), []
    if "delimiter" in frame.attrs or any(dtype.kind == "M" for dtype in set(frame.dtypes)) or _is_clean(frame):
        return frame, []
    positions = np.arange(len(frame))
    positions = positions[(positions < _FRAME_EDGE_ROWS) | (positions >= len(frame) - _FRAME_EDGE_ROWS)]
    names = _restore_header(frame)
    cells = np.vstack([names, frame.iloc[positions].to_numpy(object)])
    sheet = Sheet(np.where(pd.isna(cells), "", cells))
    region = _find_region(sheet, np.arange(len(cells)))
    if not len(region.body) or (region.header.tolist() in ([0], []) and region.body[0] > 0 and not len(region.footer)):
        return frame, []
    notes: list[str] = []
    new_names = _fill_names(_name_columns(sheet, region, notes))
    start = positions[region.body[0] - 1] if region.body[0] else 0
    trimmed = frame.iloc[start : positions[region.body[-1] - 1] + 1 if len(region.footer) else None]
    if region.body[0] == 0:  # the header is the first row of data
        first_row = pd.DataFrame([names], ["header"], frame.columns, dtype=object)
        trimmed = pd.concat([first_row, trimmed.astype(object)]).apply(to_text)
    return trimmed.set_axis(new_names if names.any() or len(region.header) else frame.columns, axis=1), notes


def _select_region(sheet: Sheet) -> tuple[Region, list[str]]:
    """Split the sheet at each header that follows an empty row or a title, and select the table with dates."""
    headers, records = np.flatnonzero(sheet.is_header), np.flatnonzero(sheet.is_record)
    previous_records = np.append(-1, records)[records.searchsorted(headers)]
    gap_counts = np.cumsum(np.append(0, sheet.cell_counts < 2))
    is_split = (previous_records >= 0) & (gap_counts[headers] > gap_counts[previous_records + 1])
    starts, firsts = np.unique(previous_records[is_split] + 1, return_index=True)
    sections = list(map(np.arange, [0, *starts], [*headers[is_split][firsts], len(sheet.cells)], strict=True))
    sections = [rows for rows in sections if sheet.is_header[rows].any() or sheet.is_record[rows].sum() > 2]
    if len(sections) < 2:
        return _find_region(sheet, np.arange(len(sheet.cells))), []
    regions = [_find_region(sheet, rows) for rows in sections[:_MAX_TABLES]]
    regions = [region for region in regions if len(region.body)]
    time_counts = [_count_times(sheet, region) for region in regions]
    dated = [region for region, count in zip(regions, time_counts, strict=True) if count >= MIN_BODY_ROWS]
    selected = dated or [region for region in regions if len(region.body) >= MIN_BODY_ROWS] or regions[-1:]
    listing = "; ".join(
        f"rows {region.body[0] + 1} to {region.body[-1] + 1} "
        f"({format_list(filter(None, sheet.get_text([*region.header, region.body[0]][0])), 3)})"
        for region in regions
    )
    if len(selected) != 1 or len(sections) > _MAX_TABLES:
        raise ValueError(f"it holds several tables: {listing}. Keep only the one to forecast.")
    return selected[0], [f"Of several tables, only that from row {selected[0].body[0] + 1} is read: {listing}."]


def _count_times(sheet: Sheet, region: Region) -> int:
    """Count the distinct dates down a column or across a header row."""
    down = [len(set(sheet.cells[region.body[:1000], column])) for column in region.date_columns]
    columns = region.value_columns[:3]
    return max([0, *down, *(len(region.value_columns) for row in region.header if sheet.holds_dates(row, columns))])


def _find_region(sheet: Sheet, rows: np.ndarray) -> Region:
    runs = np.cumsum(sheet.is_header[rows])
    is_sample = sheet.is_record[rows] if sheet.is_record[rows].any() else sheet.cell_counts[rows] > 0
    sample = rows[is_sample & (runs == _find_longest_run(runs[is_sample]))]
    sample = sample[:: len(sample) // 500 + 1]
    date_patterns = _find_date_columns(sheet, sample)
    is_value = sheet.has_number[sample].sum(axis=0) > (sheet.types[sample] >= CODE).sum(axis=0)
    is_value[list(date_patterns)] = False
    is_body = _flag_body_rows(sheet, rows, is_value, date_patterns)
    if not is_body.any():  # neither numbers nor dates: the first of the fullest rows is the header
        header = rows[sheet.cell_counts[rows].argmax(keepdims=True)]
        body = rows[(rows > header) & (sheet.cell_counts[rows] > 0)]
        return Region(header, body, rows[:0], [], np.flatnonzero(sheet.types[header[0]]))
    is_full = is_body & (sheet.cell_counts[rows] > 0.75 * np.median(sheet.cell_counts[sample]))
    first_run = min([_find_longest_run(runs[is_body]), *np.flatnonzero(np.bincount(runs[is_full]) >= MIN_BODY_ROWS)])
    body = rows[is_body & (runs >= first_run)]
    if len(body) > 1 and set(date_patterns.values()) - {"9"} and (sheet.types[body[-1], ~is_value] == EMPTY).all():
        body = body[:-1]  # a total without a label
    value_columns = np.flatnonzero(is_value if is_value.any() else sheet.types[sample].any(axis=0))
    header, start = _find_header(sheet, rows[rows < body[0]], body, list(date_patterns), value_columns)
    stop = body[-1] + 1 if date_patterns else _extend_over_empty_series(sheet, body, rows[-1], is_value)
    kept = np.arange(start, stop)
    kept = kept[(sheet.cell_counts[kept] > 0) & ~_flag_page_breaks(sheet, kept, header, body)]
    footer = rows[(rows >= stop) & (sheet.cell_counts[rows] > 0)]
    return Region(header, kept, footer, list(date_patterns), value_columns)


def _find_longest_run(runs: np.ndarray) -> int:
    """Break a tie in favor of the last run, since metadata comes first."""
    counts = np.bincount(runs, minlength=1)
    return len(counts) - 1 - int(counts[::-1].argmax())


def _find_date_columns(sheet: Sheet, sample: np.ndarray) -> dict[int, str]:
    """Map each column of dates to the most common pattern of its cells."""
    is_candidate = np.isin(sheet.types[sample], (PERIOD, CODE))
    patterns = {}
    is_common = 2 * is_candidate.sum(axis=0) >= np.count_nonzero(sheet.types[sample], axis=0)
    for column in np.flatnonzero(is_common & is_candidate[len(sample) // 2 :].any(axis=0))[:12]:
        rows = sample[is_candidate[:, column]]
        row_patterns = pd.Series(get_patterns(pd.Series(sheet.cells[rows, column], dtype=object)))
        pattern = row_patterns.mode()[0]
        # To the right of the first columns, a number such as 2024 is a quantity.
        if (pattern != "9" or column < 3) and sheet.holds_dates(rows[row_patterns == pattern][-24:], column):
            patterns[int(column)] = pattern
    return patterns


def _flag_body_rows(sheet: Sheet, rows: np.ndarray, is_value: np.ndarray, date_patterns: dict[int, str]) -> np.ndarray:
    """Flag the rows that have a date, or numbers where the body has numbers."""
    types = sheet.types[rows]
    matches = (sheet.has_number[rows] & is_value).sum(axis=1)
    conflicts = ((types >= CODE) & is_value).sum(axis=1) + (types[:, list(date_patterns)] == TEXT).sum(axis=1)
    is_body = (matches > 0) & (matches >= conflicts) & ~sheet.is_period_row[rows]
    if 0 in date_patterns:
        is_body &= types[:, 0] != TEXT  # a line of metadata, such as "Observations, 48, 48"
    for column, pattern in date_patterns.items():
        pending = np.flatnonzero(~is_body & np.isin(types[:, column], (PERIOD, CODE)) & ~sheet.is_period_row[rows])
        is_body[pending] = get_patterns(pd.Series(sheet.cells[rows[pending], column], dtype=object)) == pattern
    return is_body


def _find_header(
    sheet: Sheet, above: np.ndarray, body: np.ndarray, date_columns: list[int], value_columns: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the header rows, and the row at which the body starts."""
    is_title = (sheet.cell_counts[above] == 1) & (sheet.types[above, 0] != EMPTY) & sheet.types[body, 1:].any()
    label_counts = np.count_nonzero(sheet.types[above][:, value_columns] >= NUMBER, axis=1) * ~is_title
    if (covering := above[2 * label_counts >= len(value_columns)]).size:
        # Without a column of dates, rows between the header and the first number are series with no values.
        last, start = covering[-1], body[0] if date_columns else covering[-1] + 1
    else:
        # The first full row is the header, though it holds numbers, unless it has a date or a fraction.
        last = body[np.argmax(sheet.cell_counts[body] >= 0.75 * np.median(sheet.cell_counts[body]))]
        text = sheet.get_text(last)
        has_fraction = not date_columns and any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in text[value_columns])
        is_lone_number = sheet.cell_counts[body].max() == 1 and text[value_columns[0]] != "0"
        if any(sheet.holds_dates([last], column) for column in date_columns) or has_fraction or is_lone_number:
            partial = above[~is_title & (sheet.cell_counts[above] > 1)][-1:]
            return partial[partial == body[0] - 1], body[0]
        start = last + 1
    first = max(above[(sheet.cell_counts[above] == 0) & (above < last)], default=above.min(initial=last) - 1) + 1
    header = np.arange(first, start)
    return header[(sheet.cell_counts[header] > 0) & ~(np.isin(header, above[is_title]) & (header < last))], start


def _extend_over_empty_series(sheet: Sheet, body: np.ndarray, last_row: int, is_value: np.ndarray) -> int:
    """Return the end of a body without a column of dates. A row with only a short label is a series, not a note."""
    labels = set(map(str, sheet.cells[body, 0]))
    max_length = max(40, 2 * max(map(len, labels)))
    for row in range(body[-1] + 1, last_row + 1):
        label = str(sheet.cells[row, 0])
        is_prose = label not in labels and (len(label) > max_length or re.search("[:\uff1a\u3002]", label))
        if is_prose or not sheet.cell_counts[row] or (sheet.types[row, is_value] >= CODE).any():
            return row
    return last_row + 1


def _flag_page_breaks(sheet: Sheet, rows: np.ndarray, header: np.ndarray, body: np.ndarray) -> np.ndarray:
    """Flag each repetition of a header row, and the page titles before it."""
    flags = np.zeros(len(rows), dtype=bool)
    for header_row in header:
        same_types = rows[(sheet.types[rows] == sheet.types[header_row]).all(axis=1)]
        for row in same_types[(sheet.cells[same_types] == sheet.cells[header_row]).all(axis=1)]:
            previous = min(body[max(body.searchsorted(row) - 1, 0)], row - 1)
            flags[rows.searchsorted(previous + 1) : rows.searchsorted(row) + 1] = True
    return flags


def _name_columns(sheet: Sheet, region: Region, notes: list[str]) -> Names:
    """Name each column from the header rows, or "". Append a note on the rows that are left out."""
    names, used_rows = np.full(sheet.cells.shape[1], "", dtype=object), region.header[:0]
    if len(region.header):
        names, used_rows = _select_names(sheet, region)
    for row in region.header[::-1]:
        text = sheet.get_text(row)
        is_label = (names == "") & (text != "") & (sheet.types[row] >= NUMBER)
        is_label[region.date_columns] = np.isin(text[region.date_columns], match_columns(text[:20], TIME_NAMES))
        names[is_label] = text[is_label]
    if (skipped := np.append(np.setdiff1d(region.header, used_rows), region.footer)).size:
        excerpts = format_list(" ".join(filter(None, sheet.get_text(row)))[:40] for row in skipped[:4])
        notes.append(f"Left out, as metadata or footnotes, {len(skipped):,} row(s): {excerpts}.")
    return list(names)


def _select_names(sheet: Sheet, region: Region) -> tuple[np.ndarray, np.ndarray]:
    """Return the names, and the rows that they come from: one that distinguishes the columns, or several joined."""
    columns, text = region.value_columns, {row: sheet.get_text(row) for row in region.header}
    rows = np.array([row for row in region.header if text[row][columns].any()] or region.header)
    for upper, lower in pairwise(rows[-3:]):
        if (names := _join_years(sheet, upper, lower, columns)) is not None:
            return names, np.array([upper, lower])
    if distinct := [row for row in rows if len(set(text[row][columns]) - {""}) == len(columns)]:
        preferred = [row for row in distinct if match_columns(text[row][:20], TIME_NAMES)]
        dated = [row for row in distinct if not region.date_columns and sheet.holds_dates(row, columns[:3])]
        row = (dated or preferred or distinct)[0]
        return np.where(text[row] == "", "", sheet.cells[row]), np.array([row])
    rows = np.array([row for row in rows if len(set(text[row][columns])) > 1][-3:] or rows[:1])
    names = text[rows[-1]].copy()
    for row in rows[-2::-1]:
        names[columns] = _prefix_names(text[row], names)[columns]
    return names, rows


def _join_years(sheet: Sheet, upper: int, lower: int, columns: np.ndarray) -> np.ndarray | None:
    """Prefix each month, quarter or week with the year that spans it. Return None for other header rows."""
    top, names = pd.Series(sheet.get_text(upper)), sheet.get_text(lower)
    years = top.str.extract(r"^(?:[FC]Y ?)?((?:19|20)\d\d)(?: ?[^\W\d_]{0,4}\.?)$")[0]
    is_year = years.notna().to_numpy()[columns]
    has_own_years = pd.Series(names[columns]).str.contains(r"\d{4}").mean() > 0.5
    if not is_year.any() or 2 * is_year.sum() < (top[columns] != "").sum() or has_own_years or len(columns) < 3:
        return None
    names[columns] = _prefix_names(years.fillna(top).to_numpy(object), names)[columns]
    months = parse_part("month", pd.Series(sheet.get_text(lower)[columns]))
    check_calendar_years(years.ffill()[columns].array, "month", months, lambda index: f"Column {names[columns][index]}")
    return names


def _prefix_names(upper: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Each label of the `upper` row spans the columns up to the next one."""
    spans = upper[np.maximum.accumulate(np.arange(len(upper)) * (upper != ""))]
    return np.array([name.strip() for name in spans + " " + names], dtype=object)


def _fill_names(names: Names) -> Names:
    return [f"column {index + 1}" if name == "" else name for index, name in enumerate(names)]


def _is_clean(frame: pd.DataFrame) -> bool:
    """A header of words, above a numeric column that is filled at both ends, leaves nothing to trim."""
    if any(is_unnamed(name) or re.search(r"\d", str(name)) for name in frame.columns):
        return False
    ends = frame.iloc[[0, -1]]
    return bool(ends.iloc[:, 0].notna().all() and ends.select_dtypes("number").notna().all().any())


def _restore_header(frame: pd.DataFrame) -> np.ndarray:
    """Undo what pandas does to a header: "Unnamed: 2" was empty, and "2022.1" after "2022" was a repetition."""
    if frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return np.full(frame.shape[1], "", dtype=object)
    names = []
    for name, dtype in frame.dtypes.items():
        stem, _, suffix = str(name).rpartition(".")
        is_repetition = suffix.isdigit() and stem in frame.columns and (dtype.kind != "f" or "." in stem)
        names.append("" if is_unnamed(name) else stem if is_repetition else name)
    return np.array(names, dtype=object)


def _flatten_columns(columns: pd.MultiIndex) -> list[str]:
    """Join the levels that distinguish the columns."""
    levels = [columns.get_level_values(level).astype(str) for level in range(columns.nlevels)]
    labels = [np.array(["" if is_unnamed(name) else name for name in level], dtype=object) for level in levels]
    varying = [level for level in labels if len(set(level[labels[-1] != ""])) > 1] or labels[-1:]
    names = [" ".join(filter(None, parts)) for parts in zip(*varying, strict=True)]
    return [name or top for name, top in zip(names, labels[0], strict=True)]
