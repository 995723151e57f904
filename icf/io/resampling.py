"""Parsed rows, and their aggregation into the periods of a frequency. A period counts only if it is complete."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from icf.core.notes import emit_note
from icf.io.calendar import (
    DAY,
    SECOND,
    Calendar,
    FiscalWeekCalendar,
    find_first_rows,
    find_last_rows,
    find_regular_calendar,
    format_time,
    from_microseconds,
    parse_offset,
    to_microseconds,
    to_timestamps,
)

_END_LABELED_RULES = {"W", "ME", "QE", "YE", "BME", "BQE", "BYE", "SME"}
_MIN_DENSITY = 0.9  # a series with rows at this share of its steps holds measurements, not transactions


@dataclass(frozen=True)
class Rows:
    """The parsed rows of a table, sorted by series and time."""

    series: np.ndarray
    times: pd.Index
    values: np.ndarray
    sources: np.ndarray  # each row's index in `LongRows`
    covariates: pd.DataFrame

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, selection: np.ndarray) -> Rows:
        if selection.dtype == bool and selection.all():
            return self
        columns = (self.series, self.times, self.values, self.sources)
        series, times, values, sources = (column[selection] for column in columns)
        return Rows(series, times, values, sources, self.covariates.iloc[selection].reset_index(drop=True))

    @cached_property
    def firsts(self) -> np.ndarray:
        return find_first_rows(self.series)

    @cached_property
    def lasts(self) -> np.ndarray:
        return find_last_rows(self.series)

    @cached_property
    def is_observed(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def has_values(self) -> np.ndarray:
        """For each row, whether its series has any."""
        return (np.bincount(self.series, self.is_observed) > 0)[self.series]

    @cached_property
    def is_duplicate(self) -> np.ndarray:
        """For each row, whether the previous one has the same series and time."""
        return np.append(False, (self.series[1:] == self.series[:-1]) & (self.times[1:] == self.times[:-1]))

    @cached_property
    def observed_times(self) -> pd.Index:
        """The distinct times that have a value, in order."""
        return self.times[self.is_observed].unique().sort_values()

    def sort(self) -> Rows:
        ranks = pd.factorize(self.times, sort=True)[0]
        return self[np.argsort(self.series * (ranks.max() + 1) + ranks, kind="stable")]

    def drop_series(self, series: np.ndarray) -> Rows:
        rows = self[~np.isin(self.series, series)]
        return replace(rows, series=pd.factorize(rows.series)[0])

    def merge_duplicates(self, aggregate: str) -> Rows:
        if not self.is_duplicate.any():
            return self
        groups = np.cumsum(~self.is_duplicate)
        grouped = pd.Series(self.values).groupby(groups)
        values = (grouped.sum(min_count=1) if aggregate == "sum" else grouped.mean()).to_numpy()
        return replace(self[~self.is_duplicate], values=values, covariates=merge_covariates(self.covariates, groups))


def merge_covariates(covariates: pd.DataFrame, groups: np.ndarray) -> pd.DataFrame:
    """Reduce each group to the mean of its numbers and the first of its labels. `groups` are consecutive integers."""
    if not covariates.shape[1]:
        return pd.DataFrame(index=pd.RangeIndex(np.ptp(groups) + 1 if len(groups) else 0))
    reductions = {name: "mean" if dtype.kind == "f" else "first" for name, dtype in covariates.dtypes.items()}
    return covariates.groupby(groups).agg(reductions).reset_index(drop=True)


class Spans(NamedTuple):
    """Each time's period, in microseconds: its label, its start, and the start of the next."""

    labels: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


@dataclass(frozen=True)
class Bins:
    """The periods of a whole table, which all its partitions share."""

    offset: offsets.BaseOffset
    anchor: int  # the label of a period at or before the table's first
    source_calendar: Calendar | None = None  # of the rows, if they are regular
    partial: tuple[int, ...] = ()  # the labels of the table's first and last period, if they are incomplete

    @property
    def wall(self) -> bool:
        """Periods of up to an hour count elapsed time, so that a clock change merges none."""
        return not (isinstance(self.offset, offsets.Tick) and self.offset.nanos <= 3600 * SECOND * 1000)

    def get_spans(self, times: pd.Index) -> Spans:
        microseconds = to_microseconds(times, self.wall)
        if isinstance(self.offset, offsets.Tick):
            size = self.offset.nanos // 1000
            starts = microseconds - (microseconds - self.anchor) % size
            return Spans(starts, starts, starts + size)
        first, last = (pd.Timestamp(time, unit="us") for time in (self.anchor, max(microseconds.max(), self.anchor)))
        labels = to_microseconds(pd.date_range(first, last + 2 * self.offset, freq=self.offset, unit="us"), wall=True)
        shift = _is_end_labeled(self.offset)
        edges = labels + DAY * shift
        indices = np.maximum(edges.searchsorted(microseconds, "right") - 1, 0)
        return Spans(labels[indices + shift], edges[indices], edges[indices + 1])

    def get_labels(self, times: pd.Index) -> pd.Index:
        codes, distinct = pd.factorize(times)
        return from_microseconds(self.get_spans(distinct).labels, times, self.wall)[codes]


def find_bins(times: pd.Index, freq: str | None) -> Bins | None:
    """`times` are a whole table's, sorted and distinct. Return None if they need no bins. The default is days."""
    if not len(times) or times.dtype.kind == "i" or (freq is None and isinstance(times, pd.PeriodIndex)):
        return None
    timestamps = to_timestamps(times)
    source_calendar = find_regular_calendar(timestamps)
    if freq is None and (source_calendar or len(times) < 3):
        return None
    bins = _anchor_bins(Bins(parse_offset(freq or "D"), 0, source_calendar), timestamps)
    labels = bins.get_labels(timestamps)
    if labels.equals(timestamps) or (isinstance(times, pd.PeriodIndex) and labels.is_unique):
        return None
    if isinstance(source_calendar, FiscalWeekCalendar):
        raise ValueError(f"The dates are fiscal periods, which do not add up to steps of {freq!r}. Leave out --freq.")
    partial = _find_partial_ends(bins, timestamps)
    if len(partial) >= labels.nunique():
        raise ValueError(
            f"From {format_time(times[0])} to {format_time(times[-1])}, the table covers no whole period of "
            f"{bins.offset.freqstr!r}. Add more history, or pass a finer --freq."
        )
    if partial:
        periods = " and ".join(map(format_time, from_microseconds(np.array(partial), timestamps, bins.wall)))
        emit_note(f"Left out, since the table covers only part of the period: {periods}.")
    return replace(bins, partial=partial)


def resample_rows(rows: Rows, bins: Bins, aggregate: str, absent_is_zero: bool) -> Rows:
    """Make a row for each series and period. An incomplete period has no value and, at a series' end, no row."""
    codes, distinct = pd.factorize(rows.times)
    labels = bins.get_spans(distinct).labels[codes]
    is_partial = np.isin(labels, bins.partial)
    if bins.source_calendar and not absent_is_zero and rows.is_observed.any():
        is_partial |= _flag_partial_periods(rows, bins, bins.source_calendar, labels, aggregate)
    times = from_microseconds(labels, rows.times, bins.wall)
    rows = replace(rows, times=times, values=np.where(is_partial, np.nan, rows.values))
    is_partial, rows = is_partial[~rows.is_duplicate], rows.merge_duplicates(aggregate)
    return rows[~(is_partial & np.isin(np.arange(len(rows)), np.setdiff1d(rows.lasts, rows.firsts)))]


def _anchor_bins(bins: Bins, times: pd.DatetimeIndex) -> Bins:
    if isinstance(bins.offset, offsets.Tick):
        return replace(bins, anchor=int(to_microseconds(times[:1].normalize(), bins.wall)[0]))
    day = times[0].tz_localize(None).normalize()
    starts = (day, day - pd.Timedelta(days=int(_is_end_labeled(bins.offset))))
    anchors = to_microseconds(pd.Index([bins.offset.base.rollback(start) - bins.offset for start in starts]), wall=True)
    # The first anchor leaves rows unchanged if they already have this frequency.
    bins = replace(bins, anchor=int(anchors[0]))
    return bins if bins.get_labels(times).equals(times) else replace(bins, anchor=int(anchors[1]))


def _find_partial_ends(bins: Bins, times: pd.DatetimeIndex) -> tuple[int, ...]:
    spans, microseconds = bins.get_spans(times), to_microseconds(times, bins.wall)
    ends, days, period = np.array([0, -1]), times.normalize().unique(), spans.stops[0] - spans.starts[0]
    is_partial = np.zeros(2, dtype=bool)
    if bins.source_calendar:
        is_partial |= _contains_neighbors(bins, bins.source_calendar, times[ends]).diagonal()
    elif period > DAY and (daily := find_regular_calendar(days)):
        is_partial |= _contains_neighbors(bins, daily, days[ends]).diagonal()
    if not bins.source_calendar and len(times) > 1:
        # Transactions have no grid. An end is partial if it leaves more of its period idle than the others do.
        firsts = np.flatnonzero(np.diff(spans.labels, prepend=spans.labels[0] - 1))
        lasts = np.append(firsts[1:], len(times)) - 1
        margin = max(0.05 * period, float(np.median(np.diff(microseconds))))
        sides = [(microseconds - spans.starts)[firsts], (spans.stops - microseconds)[lasts][::-1]]
        is_partial |= [idle[0] > np.quantile(idle[1:] if len(idle) > 1 else 0, 0.9) + margin for idle in sides]
    return tuple(np.unique(spans.labels[ends][is_partial]).tolist())


def _contains_neighbors(bins: Bins, calendar: Calendar, times: pd.Index) -> np.ndarray:
    """For each time, test whether its period contains the previous step (row 0) and the next step (row 1)."""
    indices, spans = np.arange(len(times)), bins.get_spans(times)
    neighbors = (calendar.shift_times(times, indices, indices, np.full(len(times), delta)) for delta in (-1, 1))
    before, after = (to_microseconds(shifted, bins.wall) for shifted in neighbors)
    return np.array([before >= spans.starts, after < spans.stops])


def _flag_partial_periods(rows: Rows, bins: Bins, calendar: Calendar, labels: np.ndarray, aggregate: str) -> np.ndarray:
    """Flag the rows of each period in which a dense series starts, stops or has a long gap."""
    observed = replace(rows, times=to_timestamps(rows.times))[rows.is_observed]
    row_periods = np.cumsum(np.append(0, (np.diff(rows.series) != 0) | (np.diff(labels) != 0)))
    periods, observed = row_periods[rows.is_observed][~observed.is_duplicate], observed[~observed.is_duplicate]
    series = pd.factorize(observed.series)[0]
    steps = calendar.to_steps(observed.times, series)
    is_dense = np.bincount(series) >= _MIN_DENSITY * (steps[observed.lasts] - steps[observed.firsts] + 1)
    is_partial = np.zeros(row_periods[-1] + 1, dtype=bool)
    for side, ends in enumerate((observed.firsts, observed.lasts)):
        is_partial[periods[ends]] |= is_dense & _contains_neighbors(bins, calendar, observed.times[ends])[side]
    if aggregate == "sum":
        counts = pd.Series(np.bincount(periods)[periods])
        is_partial[periods[is_dense[series] & (counts < 0.75 * counts.groupby(series).transform("median"))]] = True
    return is_partial[row_periods]


def _is_end_labeled(offset: offsets.BaseOffset) -> bool:
    return offset.rule_code.split("-")[0] in _END_LABELED_RULES
