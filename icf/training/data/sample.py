"""A sample: related series around one forecast start."""

from dataclasses import dataclass

import numpy as np

from icf.core.panel import Panel, Seasons


@dataclass(frozen=True)
class PanelSample:
    """`values` is [series, dates]. NaN stands before a series begins, after it ends, and in gaps."""

    values: np.ndarray
    horizon: int  # the last so many dates are the future
    seasons: Seasons
    launch_count: int = 0  # if positive, the first series are launches, and the only targets

    @property
    def past(self) -> np.ndarray:
        return self.values[:, : -self.horizon]

    @property
    def future(self) -> np.ndarray:
        return self.values[:, -self.horizon :]


def rows_to_panel(values: np.ndarray, seasons: Seasons, keep_ends: bool = False) -> Panel:
    """Each row from its first value to its last, or with `keep_ends` to the last date. That date is -1."""
    known, (count, width) = ~np.isnan(values), values.shape
    stops = np.full(count, width) if keep_ends else width - known[:, ::-1].argmax(1)
    cycle_length = Panel(values.ravel(), np.full(count, width), np.zeros(count), seasons)
    return cycle_length.crop(np.arange(count), np.where(known.any(1), known.argmax(1), stops), stops)


def panel_to_rows(panel: Panel) -> np.ndarray:
    """[series, dates], from the panel's first date to its last."""
    starts = np.floor(panel.ends - panel.lengths).astype(np.int64)
    starts -= starts.min()
    return panel.gather_windows(np.arange(len(panel)), -starts, (starts + panel.lengths).max())


def compute_mean_magnitude(values: np.ndarray) -> np.ndarray:
    """Each row's mean absolute value, as a column; 1 where it has none."""
    size = np.nansum(np.abs(values), 1, keepdims=True) / np.maximum((values == values).sum(1, keepdims=True), 1)
    return np.where(size > 0, size, 1)


def sample_cutoff_index(rng: np.random.Generator, max_index: np.ndarray | int) -> np.ndarray:
    """An index in [0, max_index), with a density that grows toward `max_index`, where real forecasts start."""
    return (np.sqrt(rng.random(np.shape(max_index))) * np.maximum(max_index, 0)).astype(np.int64)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
