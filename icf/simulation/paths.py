"""Sample paths, and their aggregation over series and steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

from icf.core.distribution import Distribution
from icf.core.forecast import Forecast
from icf.core.notes import emit_note
from icf.core.options import OutputOptions, Statistic, SummaryOptions, check_number
from icf.core.renderers import plot_result, render_html
from icf.io.cells import format_series_names
from icf.io.table import Table, build_forecast_frame
from icf.pipeline.forecast import format_forecast
from icf.pipeline.request import ForecastRequest
from icf.simulation.hierarchy import (
    ColumnNames,
    Level,
    align_group_starts,
    build_summing_matrix,
    get_group_indices,
    resolve_columns,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SORTED_VALUES = 1 << 22  # at a time
_SERIES_ARRAYS = ("values", "starts", "is_launch", "is_discontinued", "is_integer")


@dataclass(frozen=True, repr=False, eq=False)
class Paths:
    """Joint samples of the future of all series. Create them with `Forecaster.simulate`."""

    values: np.ndarray  # [series, horizon, paths]
    keys: pd.DataFrame  # a row for each series: its id, and its other static columns
    id_columns: list[Hashable]
    time_column: Hashable
    times: pd.Index  # series by series
    starts: np.ndarray  # the date of each series' first step, on the shared calendar
    is_launch: np.ndarray  # such a series is 0 before its start
    is_discontinued: np.ndarray
    is_integer: np.ndarray
    output: OutputOptions = field(default_factory=OutputOptions)
    levels: list[Level] = field(default_factory=lambda: [()])
    history: Table | None = None
    marginals: tuple[Distribution, ForecastRequest] | None = None  # what `values` were sampled from; None for totals
    convert: Callable[[pd.DataFrame], Any] = pd.DataFrame  # to the caller's type of frame

    def __repr__(self) -> str:
        return "Paths({:,} series, {:,} steps, {:,} paths)".format(*self.values.shape)

    @property
    def ids(self) -> pd.DataFrame:
        return self.keys[self.id_columns]

    @property
    def quantile_levels(self) -> tuple[float, ...]:
        return self.output.levels

    def summary(
        self,
        by: ColumnNames | None = None,
        over: int | str = 1,
        statistic: Statistic = "sum",
        quantile_levels: Sequence[float] | None = None,
    ) -> Any:
        """Return a frame with the columns of `predict_df`.

        Args:
            by: sum the series that share these columns. `[]` is the grand total, and None keeps each series.
            over: combine so many steps into one row, dated by the first. A static column gives each series' own.
            statistic: combine them by their "sum" or their "max".
        """
        SummaryOptions(by=by, over=over, statistic=statistic)
        horizon = self.values.shape[1]
        lengths = get_span_lengths(self.keys, over, horizon, self.is_discontinued)
        paths = self if by is None else self.total(by)
        if over == 1:
            frame = build_forecast_frame(paths.ids, self.time_column, paths.times, paths.forecast(quantile_levels))
            return self.convert(frame)
        if not isinstance(over, str) and horizon % over:
            emit_note(
                f"Steps after {horizon - horizon % over} do not fill a span of {over}, and are left out. "
                f"A horizon of {horizon - horizon % over + over} would include them.",
            )
        if by is not None:
            groups = get_group_indices(build_summing_matrix(self.keys, by)[1])
            lengths = get_group_span_lengths(lengths, groups, self.is_discontinued)
        values, first_steps = aggregate_spans(paths.values, lengths, statistic)
        rows, levels = first_steps // horizon, self._override_levels(quantile_levels).levels
        forecast = summarize_samples(values[:, None], levels, paths.is_integer[rows])
        return self.convert(
            build_forecast_frame(paths.ids.iloc[rows], self.time_column, paths.times[first_steps], forecast)
        )

    def forecast(self, quantile_levels: Sequence[float] | None = None) -> Forecast:
        """Return each series and step as arrays. Only totals have a sampling error."""
        output = self._override_levels(quantile_levels)
        if self.marginals:
            return format_forecast(*self.marginals, output)
        return summarize_samples(self.values, output.levels, self.is_integer)

    def total(self, by: ColumnNames) -> Paths:
        """Return the paths of each group's sum."""
        labels, matrix = build_summing_matrix(self.keys, by)
        earliest, delays = align_group_starts(matrix, self.starts, self.is_launch, self.is_discontinued, self.ids)
        series_count, horizon, path_count = self.values.shape
        values = np.zeros((len(labels), horizon, path_count))
        for delay in np.unique(delays[delays < horizon]):
            members = scipy.sparse.csr_array(matrix.multiply(delays == delay))
            members.eliminate_zeros()
            sums = (members @ self.values.reshape(series_count, -1)).reshape(values.shape)
            values[:, delay:] += sums[:, : horizon - delay]
        return replace(
            self,
            values=values,
            keys=labels,
            id_columns=list(labels),
            times=self._take_times(earliest),
            starts=self.starts[earliest],
            is_launch=matrix @ ~(self.is_launch | self.is_discontinued) == 0,
            is_discontinued=matrix @ ~self.is_discontinued == 0,
            is_integer=matrix @ ~(self.is_integer | self.is_discontinued) == 0,
            levels=[()],
            history=None,
            marginals=None,
        )

    def plot(self, items: Any = None) -> Figure:
        """Draw some paths of the first few series, or of `items`."""
        return plot_result(self, items)

    def _repr_html_(self) -> str:
        return render_html(self)

    def take(self, rows: np.ndarray) -> Paths:
        """Return the paths of these series, which must be in ascending order."""
        return replace(
            self,
            keys=self.keys.iloc[rows].reset_index(drop=True),
            times=self._take_times(rows),
            history=self.history and self.history.take(rows),
            marginals=self.marginals and (self.marginals[0][rows], self.marginals[1].take(rows)),
            **{name: getattr(self, name)[rows] for name in _SERIES_ARRAYS},
        )

    @staticmethod
    def concatenate(parts: Sequence[Paths]) -> Paths:
        """Combine the paths of the partitions of one table."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _SERIES_ARRAYS
        }
        keys = pd.concat([part.keys for part in parts], ignore_index=True)
        times = parts[0].times.append([part.times for part in parts[1:]])
        return replace(parts[0], keys=keys, times=times, history=None, marginals=None, **arrays)

    def _take_times(self, rows: np.ndarray) -> pd.Index:
        return self.times[np.arange(len(self.times)).reshape(len(self.values), -1)[rows].ravel()]

    def _override_levels(self, quantile_levels: Sequence[float] | None) -> OutputOptions:
        return self.output if quantile_levels is None else replace(self.output, quantile_levels=quantile_levels)


def get_span_lengths(keys: pd.DataFrame, over: int | str, horizon: int, is_optional: Any = False) -> np.ndarray:
    """Validate `over`, a step count or a column of `keys`, and return each series' step count.

    An invalid cell of a series that `is_optional`, such as a discontinued one, gives `horizon`.
    """
    if not isinstance(over, str):
        check_number("over", over, int, 1, horizon)
        return np.full(len(keys), over)
    cells = keys[resolve_columns(keys, over, "over")[0]]
    lengths = pd.to_numeric(cells.astype(str), errors="coerce").to_numpy(float)
    is_valid = np.isin(lengths, np.arange(1, horizon + 1))
    if (rows := np.flatnonzero(~(is_valid | is_optional))).size:
        raise ValueError(
            f"The column {over!r} (over) must hold whole numbers of steps from 1 to the horizon, {horizon:,}, "
            f"but it is {str(cells.iloc[rows[0]])!r} for {format_series_names(keys.iloc[rows[:1], :1])[0]!r}."
        )
    return np.where(is_valid, lengths, horizon).astype(np.int64)


def get_group_span_lengths(lengths: np.ndarray, groups: np.ndarray, is_optional: Any = False) -> np.ndarray:
    """Return each group's step count, which all its series must share unless they are optional."""
    order = np.argsort(np.broadcast_to(is_optional, groups.shape), kind="stable")
    group_lengths = lengths[order[np.unique(groups[order], return_index=True)[1]]]
    if not ((group_lengths[groups] == lengths) | is_optional).all():
        raise ValueError("The series of one total differ in the column that over names. Give over a number of steps.")
    return group_lengths


def aggregate_spans(
    values: np.ndarray, lengths: np.ndarray, statistic: Statistic = "sum"
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce [series, horizon, ...] to a row for each complete span. Also return each row's first flat step index."""
    horizon = values.shape[1]
    first_steps = np.flatnonzero(np.arange(horizon) % lengths[:, None] == 0)
    is_complete = first_steps % horizon + lengths[first_steps // horizon] <= horizon
    operation = np.add if statistic == "sum" else np.maximum
    spans = operation.reduceat(values.reshape(-1, *values.shape[2:]), first_steps)
    return spans[is_complete], first_steps[is_complete]


def summarize_samples(values: np.ndarray, levels: tuple[float, ...], is_integer: np.ndarray) -> Forecast:
    """Compute the empirical quantiles and means of [series, steps, paths]."""
    chunks = np.array_split(values, min(values.size // MAX_SORTED_VALUES + 1, len(values)))
    # With Hazen's method, sorted sample k has the level (k + 0.5) / paths, as in sampling.
    quantiles = np.hstack([np.quantile(np.sort(chunk), [0.5, *levels], -1, method="hazen") for chunk in chunks])
    quantiles = np.moveaxis(quantiles, 0, -1)
    quantiles[is_integer] = np.round(quantiles[is_integer]) + 0.0
    return Forecast(quantiles[..., 0], quantiles[..., 1:], levels, values.mean(-1))
