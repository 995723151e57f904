"""Analogs of new products: the series that `like` names, or else recent launches with the same static covariates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from icf.core.options import Align
from icf.core.panel import Column, Panel
from icf.pipeline.catalog import Catalog, group_rows
from icf.pipeline.request import ForecastRequest

MAX_NEW_AGE = 16  # steps since the first sale, up to which a product counts as new
MAX_RECENT_LAUNCHES = 30
MIN_MATCHING_LAUNCHES = 2


@dataclass(frozen=True)
class Analogs:
    """The only related series of some targets, which share a group, a start date and whether they have values."""

    rows: np.ndarray  # in the request's targets
    panels: list[Panel]  # one per source catalog, truncated at the start date; a launch begins at its first sale
    names: list[str]
    launched: np.ndarray  # per series: a launch, as opposed to an established product


def compute_ages(panel: Panel) -> np.ndarray:
    """Return the number of steps since each series' first sale, which is 0 if it has had none."""
    first_sales = panel.first_nonzero_positions
    has_sales = np.abs(panel.gather_windows(np.arange(len(panel)), first_sales, 1)[:, 0]) > 0
    return (panel.lengths - first_sales) * has_sales


def find_launches(panel: Panel, date: float | None = None, reference: Panel | None = None) -> np.ndarray:
    """Return whether each series' first sale is a launch. An established product was on sale before the data begins.

    Args:
        date: the start of the forecast that the series serve; by default the panel's end.
        reference: the table that the series belong to, if it holds others.
    """
    reference = panel if reference is None else reference
    if not (panel.has_values.any() and reference.has_values.any()):
        return np.zeros(len(panel), dtype=bool)
    observed = np.flatnonzero(reference.has_values)
    first_date = reference.get_dates(observed, reference.observed_span[0][observed]).min()
    launched = _starts_after(panel, first_date)
    # Among staggered launches, the only series that sells on the first date is the first launch.
    others = (launched if reference is panel else _starts_after(reference, first_date))[observed]
    if others.sum() == len(others) - 1 >= 2:
        launched[:] = True
    # A short series that stopped long ago has no values near the forecast's dates, so only its age can be matched.
    first, stop = panel.observed_span
    idle_steps = (panel.ends.max() if date is None else date) - panel.get_dates(np.arange(len(panel)), stop)
    return (launched | (idle_steps >= stop - first)) & (compute_ages(panel) > 0)


def _starts_after(panel: Panel, date: float) -> np.ndarray:
    """Return whether each series' first sale follows `date` by more than its usual pauses between sales explain."""
    sales = np.flatnonzero(np.nan_to_num(panel.values))
    series = panel.get_series_indices(sales)
    longest_pauses = np.zeros(len(panel))
    np.maximum.at(longest_pauses, series[1:], (np.diff(sales) - 1) * (np.diff(series) == 0))
    return panel.get_dates(np.arange(len(panel)), panel.first_nonzero_positions) - date >= longest_pauses + 1


def find_analogs(request: ForecastRequest) -> list[Analogs]:
    """Cover the targets that `like` names analogs for, and those without values that have a recent launch to follow."""
    targets = request.targets
    has_like = np.array([name in request.like for name in request.names], dtype=bool)
    rows = np.flatnonzero((has_like | ~targets.has_values) & ~request.is_discontinued)
    return [
        analogs
        for date, indices in group_rows(targets.ends[rows]).items()
        for analogs in _find_analogs_at(request, rows[indices], date)
    ]


@dataclass(frozen=True, eq=False)
class _Source:
    """A catalog in which analogs are looked up, as it stood on `date`. Most lookups need only one source."""

    catalog: Catalog
    date: float
    align: Align
    reference: _Source | None = None  # the table of which `catalog` is an excerpt

    @cached_property
    def past(self) -> Catalog:
        return self.catalog.truncate_at(self.date)

    @cached_property
    def launched(self) -> np.ndarray:
        reference = self.reference.past.panel if self.reference else None
        return find_launches(self.past.panel, self.date, reference) | (self.align == "age")


type _Member = tuple[_Source, int]  # a row of the source's `past`
type _Attributes = tuple[tuple[str, object], ...]  # static columns and their values


def _find_analogs_at(request: ForecastRequest, rows: np.ndarray, date: float) -> list[Analogs]:
    own = _Source(Catalog(request.targets, request.names, request.groups), date, request.align)
    examples = _Source(request.catalog, date, request.align) if request.catalog else own
    sources = [examples, own]
    if request.like_catalog:
        sources.insert(0, _Source(request.like_catalog, date, request.align, examples))

    find_recent_launches = cache(partial(_find_recent_launches, examples))
    rows_by_key = defaultdict(list)
    for row in rows.tolist():
        name, group = request.names[row], None if request.groups is None else str(request.groups[row])
        members: tuple[_Member, ...] = ()
        if name in request.like:
            members = tuple(_locate_series(analog, name, sources) for analog in sorted(set(request.like[name])))
        elif request.example_catalog:
            members = find_recent_launches(group, _get_attributes(request.targets, row))
        if members:
            rows_by_key[group, request.targets.has_values[row], members].append(row)
    return [_collect_analogs(np.array(rows), members) for (*_, members), rows in rows_by_key.items()]


def _locate_series(name: str, target: str, sources: Sequence[_Source]) -> _Member:
    for source in sources:
        if name in source.past.rows_by_name:
            return source, source.past.rows_by_name[name]
    if any(name in source.catalog.rows_by_name for source in sources):
        raise ValueError(f"like names {name!r}, which has no values before {target!r} starts. Name an older series.")
    raise ValueError(f"like names {name!r}, which is in neither the table nor the examples.")


def _find_recent_launches(source: _Source, group: str | None, attributes: _Attributes) -> tuple[_Member, ...]:
    """Return the latest launches of `group` among those that share the most static `attributes`."""
    panel, rows = source.past.panel, source.past.get_group_rows(group)
    rows = rows[source.launched[rows]]
    columns, match_counts = _get_static_columns(panel), np.zeros(len(rows), dtype=np.int64)
    for name, value in attributes:
        if name in columns:
            match_counts += _decode_values(columns[name], rows) == value
    if match_counts.any():
        rows = rows[match_counts >= max(np.sort(match_counts)[-MIN_MATCHING_LAUNCHES:][0], 1)]
    order = np.argsort(panel.get_dates(rows, panel.first_nonzero_positions[rows]), kind="stable")
    return tuple((source, row) for row in rows[order[-MAX_RECENT_LAUNCHES:]].tolist())


def _get_attributes(panel: Panel, row: int) -> _Attributes:
    columns = _get_static_columns(panel).items()
    return tuple((name, _decode_values(each, [row])[0]) for name, each in columns if not np.isnan(each.values[row]))


def _get_static_columns(panel: Panel) -> dict[str, Column]:
    return panel.covariates.select_columns("static") if panel.covariates else {}


def _decode_values(column: Column, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return labels in place of category codes, which differ between tables."""
    values = column.values[rows]
    if column.labels is None:
        return values
    return np.array([None if np.isnan(code) else column.labels[int(code)] for code in values], dtype=object)


def _collect_analogs(rows: np.ndarray, members: Sequence[_Member]) -> Analogs:
    panels, names, launched = [], list[str](), []
    for source in dict.fromkeys(source for source, _ in members):
        source_rows = np.array([row for each, row in members if each is source])
        panel, is_launch = source.past.panel, source.launched[source_rows]
        starts = panel.first_nonzero_positions[source_rows] * is_launch
        panels.append(panel.crop(source_rows, starts, panel.lengths[source_rows]))
        names += [source.past.names[row] for row in source_rows]
        launched.append(is_launch)
    return Analogs(rows, panels, names, np.concatenate(launched))
