"""Ragged series as dense, right-aligned arrays, a few series at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icf.core.panel import Panel
from icf.covariates.smoothing import MAX_FIT_LENGTH, nanmean, nanquantile

MAX_SAMPLE_SERIES, MAX_SAMPLE_STEPS = 128, 150_000  # of the related series that shared effects are fitted on
OUTLIER_RATIO = 100  # to the upper decile of a series' nonzero magnitudes
MAX_REFUND_SHARE = 0.02  # of a series' values; if more are negative, the series is signed


@dataclass(frozen=True)
class Block:
    """The last `length` steps of some series, and the `horizon` steps after them."""

    panel: Panel
    rows: np.ndarray
    length: int
    horizon: int

    @classmethod
    def from_panel(cls, panel: Panel, max_length: int, horizon: int = 0, rows: np.ndarray | None = None) -> Block:
        rows = np.arange(len(panel)) if rows is None else rows
        return cls(panel, rows, int(min(max_length, panel.lengths[rows].max())), horizon)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.panel.lengths[self.rows] - self.length

    @cached_property
    def values(self) -> np.ndarray:
        return self.panel.gather_windows(self.rows, self.starts, self.length)

    @cached_property
    def days(self) -> np.ndarray | None:
        """[series, length + horizon]: each step's date, for daily or finer steps."""
        days = self.panel.covariates.days if self.panel.covariates else None
        return None if days is None else self._gather(days)

    def gather_column(self, name: str) -> np.ndarray:
        """[series, length + horizon]; all NaN if the panel has no such time-varying column."""
        column = self.panel.covariates.select_columns("known", "past").get(name) if self.panel.covariates else None
        return self._gather(column.values) if column else np.full((len(self.rows), self.length + self.horizon), np.nan)

    def get_labels(self, name: str) -> tuple[str, ...]:
        column = self.panel.covariates.columns.get(name) if self.panel.covariates else None
        return (column.labels or ()) if column else ()

    def _gather(self, covariate: np.ndarray) -> np.ndarray:
        return self.panel.wrap_covariate(covariate).gather_windows(self.rows, self.starts, self.length + self.horizon)

    def mask_outliers(self) -> np.ndarray:
        """The values to fit on: NaN for extreme ones and for rare negative ones. The history itself keeps them."""
        magnitudes = np.where(self.values == 0, np.nan, np.abs(self.values))
        is_refund = (self.values < 0) & (nanmean(np.heaviside(-self.values, 0)) <= MAX_REFUND_SHARE)[:, None]
        is_extreme = magnitudes > OUTLIER_RATIO * nanquantile(magnitudes, 0.9)[:, None]
        return np.where(is_refund | is_extreme, np.nan, self.values)

    def scatter(self, values: np.ndarray, output: np.ndarray) -> None:
        """Write [series, length] values into `output`, which is laid out like the panel's values."""
        positions = self.starts[:, None] + np.arange(self.length)
        output[(self.panel.offsets[self.rows, None] + positions)[positions >= 0]] = values[positions >= 0]


def iterate_blocks(panel: Panel, max_length: int, horizon: int, block_steps: int) -> Iterator[Block]:
    """All series in order, in blocks of about `block_steps` steps."""
    count = max(block_steps // (min(max_length, panel.lengths.max()) + horizon), 1)
    for first in range(0, len(panel), count):
        yield Block.from_panel(panel, max_length, horizon, np.arange(first, min(first + count, len(panel))))


def sample_pool(pool: Panel | None) -> Panel | None:
    """An even sample of the series that have values; None if there are none."""
    if pool is None or not pool.has_values.any():
        return None
    count = min(MAX_SAMPLE_SERIES, max(MAX_SAMPLE_STEPS // min(MAX_FIT_LENGTH, pool.lengths.max()), 1))
    rows = subsample_evenly(np.flatnonzero(pool.has_values), count)
    return pool.take(rows) if len(rows) < len(pool) else pool


def subsample_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(np.int64)]
