"""A panel: related series on one calendar."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np


class Seasons(NamedTuple):
    """Cycle lengths in steps, such as a week and a year of days. 1 means no cycle."""

    short: float = 1
    long: float = 1


@dataclass(frozen=True)
class Column:
    """One covariate. NaN marks a gap, and a category is stored as its index in `labels`."""

    kind: Literal["known", "past", "static"]
    values: np.ndarray
    labels: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Covariates:
    """A panel's covariate columns and dates.

    A static column has one value for each series. The others, and `days`, are concatenated like the panel's values, but
    continue for `ahead` steps after each series. There a past-only column is NaN.
    """

    ahead: int
    columns: Mapping[str, Column] = field(default_factory=dict)
    days: np.ndarray | None = None  # each step's local date, in days since 1970; only for steps up to a day

    def select_columns(self, *kinds: str) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.kind in kinds}


@dataclass(frozen=True)
class Panel:
    """Ragged series, concatenated in one array. NaN marks a missing value.

    `ends` is the date of the step after each series' last row, where its forecast starts. Dates count steps on the
    shared calendar. They are fractional where series fall on different weekdays or days of the month, so that comparing
    two of them is always exact.
    """

    values: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    seasons: Seasons = Seasons()
    covariates: Covariates | None = None

    @classmethod
    def from_series(
        cls, series: Sequence[np.ndarray], ends: np.ndarray | float = 0.0, seasons: Seasons = Seasons()
    ) -> Panel:
        lengths = np.array([len(values) for values in series], dtype=np.int64)
        values = np.concatenate([np.empty(0), *series], dtype=np.float64)
        return cls(values, lengths, np.zeros(len(series)) + ends, seasons)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index] + self.lengths[index]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def observed_span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each series' first observed position and one past its last; (0, 0) if it has none."""
        observed = np.flatnonzero(~np.isnan(self.values))
        low = np.searchsorted(observed, self.offsets)
        high = np.searchsorted(observed, self.offsets + self.lengths)
        observed = np.append(observed, 0)
        has_values = high > low
        return (observed[low] - self.offsets) * has_values, (observed[high - 1] + 1 - self.offsets) * has_values

    @property
    def has_values(self) -> np.ndarray:
        return self.observed_span[1] > 0

    @property
    def first_nonzero_positions(self) -> np.ndarray:
        """The position of each series' first nonzero value, or else of its first observed value."""
        nonzero = np.flatnonzero(np.abs(self.values) > 0)
        positions = np.append(nonzero, len(self.values))[np.searchsorted(nonzero, self.offsets)] - self.offsets
        return np.where(positions < self.lengths, positions, self.observed_span[0])

    def get_series_indices(self, value_indices: np.ndarray) -> np.ndarray:
        """Return the series to which each index into `values` belongs."""
        return np.searchsorted(self.offsets + self.lengths, value_indices, side="right")

    def get_dates(self, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.ends[series] - (self.lengths[series] - positions)

    def count_steps_before(self, date: float) -> np.ndarray:
        """Return how many of each series' values a forecast that starts on `date` may use."""
        return np.maximum(self.lengths - np.ceil(np.maximum(self.ends - date, 0)).astype(np.int64), 0)

    def gather_windows(self, series: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
        """Return `width` values of each series from its start position on; NaN outside the series."""
        positions = starts[..., None] + np.arange(width)
        inside = (positions >= 0) & (positions < self.lengths[series][..., None])
        windows = np.full(positions.shape, np.nan)
        windows[inside] = self.values[(self.offsets[series][..., None] + positions)[inside]]
        return windows

    def crop(self, series: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Panel:
        """Return the slices [starts, stops) of `series`, which keep their dates."""
        lengths = stops - starts
        values = self.values[concatenate_ranges(self.offsets[series] + starts, lengths)]
        covariates = self.covariates and self._crop_covariates(self.covariates, series, starts, lengths)
        return Panel(values, lengths, self.get_dates(series, stops), self.seasons, covariates)

    def _crop_covariates(
        self, covariates: Covariates, series: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> Covariates:
        ahead = covariates.ahead
        steps = concatenate_ranges(self.offsets[series] + ahead * series + starts, lengths + ahead)
        future = concatenate_ranges(np.cumsum(lengths + ahead) - ahead, np.full(len(series), ahead))
        columns = {}
        for name, column in covariates.columns.items():
            values = column.values[series if column.kind == "static" else steps]
            if column.kind == "past":
                values[future] = np.nan
            columns[name] = replace(column, values=values)
        return Covariates(ahead, columns, None if covariates.days is None else covariates.days[steps])

    def wrap_covariate(self, values: np.ndarray) -> Panel:
        """Return a covariate's `values` as a panel, which continues beyond the ends of this one."""
        ahead = self.covariates.ahead if self.covariates else 0
        return Panel(values, self.lengths + ahead, self.ends + ahead, self.seasons)

    def drop_covariates(self) -> Panel:
        return replace(self, covariates=None) if self.covariates else self

    def take(self, series: np.ndarray) -> Panel:
        return self.crop(series, np.zeros_like(series), self.lengths[series])

    def tail(self, length: int | np.ndarray) -> Panel:
        return self.crop(np.arange(len(self)), np.maximum(self.lengths - length, 0), self.lengths)

    def truncate_at(self, date: float) -> Panel:
        """Keep only the values that a forecast that starts on `date` may use."""
        stops = self.count_steps_before(date)
        return self.crop(np.arange(len(self)), np.zeros_like(stops), stops)

    def split_holdout(self, horizon: int, skip: int = 0) -> tuple[Panel, np.ndarray]:
        """Split into histories and the `horizon` values after them, `skip` steps before the end."""
        series = np.arange(len(self))
        cutoffs = self.lengths - horizon - skip
        history = self.crop(series, np.zeros_like(cutoffs), np.maximum(cutoffs, 0))
        return history, self.gather_windows(series, cutoffs, horizon)

    def align_to(self, other: Panel) -> Panel:
        """Take the seasons of `other`, and end early enough to be examples for all of its series."""
        return replace(self, ends=np.full(len(self), other.ends.min()), seasons=other.seasons)

    def concatenate(self, *others: Panel) -> Panel:
        """Concatenate the series of all panels, without covariates."""
        parts = zip(*((panel.values, panel.lengths, panel.ends) for panel in (self, *others)), strict=True)
        values, lengths, ends = map(np.concatenate, parts)
        return Panel(values, lengths, ends, self.seasons)

    def serialize(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return named arrays and a JSON-serializable header."""
        arrays = {"values": self.values, "lengths": self.lengths, "ends": self.ends}
        header: dict[str, Any] = {"seasons": self.seasons}
        if self.covariates:
            columns = self.covariates.columns
            header["ahead"] = int(self.covariates.ahead)
            header["columns"] = [(name, column.kind, column.labels) for name, column in columns.items()]
            arrays |= {f"column.{index}": column.values for index, column in enumerate(columns.values())}
            arrays |= {} if self.covariates.days is None else {"days": self.covariates.days}
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}, header

    @classmethod
    def deserialize(cls, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Panel:
        columns = {
            name: Column(kind, arrays[f"column.{index}"], None if labels is None else tuple(labels))
            for index, (name, kind, labels) in enumerate(header.get("columns", ()))
        }
        covariates = Covariates(header["ahead"], columns, arrays.get("days")) if "ahead" in header else None
        return cls(arrays["values"], arrays["lengths"], arrays["ends"], Seasons(*header["seasons"]), covariates)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` over all pairs."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
