"""Conversion of arrays and lists to panels."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from icf.core.panel import Panel, Seasons
from icf.io.cells import MAX_MAGNITUDE
from icf.io.validation import MAX_HISTORY


def is_one_series(data: Any) -> bool:
    if isinstance(data, pd.DataFrame) or not hasattr(data, "__len__") or isinstance(data, str | dict):
        raise ValueError(
            f"Expected an array or a list of arrays, not {type(data).__name__}. For a frame, use predict_df."
        )
    return len(data) > 0 and not _has_length(next(iter(data)))


def _has_length(item: Any) -> bool:
    return isinstance(item, list | tuple) or np.ndim(item) > 0


def concatenate_example_pairs(examples: Any) -> Any:
    """Concatenate each example of the form (history, outcome) into one series."""
    if is_one_series(examples):
        return examples
    return [
        np.concatenate([_to_values(part, f"Example {index}") for part in item])
        if isinstance(item, list | tuple) and len(item) == 2 and all(map(_has_length, item))
        else item
        for index, item in enumerate(examples)
    ]


def read_arrays(data: Any, season: float | tuple[float, float] | None, noun: str) -> Panel:
    """The series have no dates, and are aligned at their ends. `noun` names them in errors."""
    series = [_to_values(item, f"{noun} {index}") for index, item in enumerate([data] if is_one_series(data) else data)]
    return Panel.from_series(series, seasons=read_season(season))


def _to_values(item: Any, name: str) -> np.ndarray:
    if hasattr(item, "detach"):  # a tensor
        item = item.detach().cpu().double()
    try:
        if isinstance(item, pd.Series):
            item = item.to_numpy(np.float64, na_value=np.nan)
        values = np.ma.filled(np.ma.asarray(item, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers, with NaN for a gap ({error}).") from None
    if values.ndim != 1 or not 0 < len(values) <= MAX_HISTORY:
        raise ValueError(f"{name} has the shape {values.shape}. Pass one axis of 1 to {MAX_HISTORY:,} values.")
    if (invalid := np.flatnonzero(np.abs(values) > MAX_MAGNITUDE)).size:
        raise ValueError(f"{name} is infinite or too large at position {invalid[0]}. Use NaN for a gap.")
    return values


def read_season(season: Any) -> Seasons:
    periods = np.atleast_1d(1 if season is None else season).tolist()
    if len(periods) not in (1, 2) or not all(isinstance(n, Real) and 1 <= float(n) <= 100_000 for n in periods):
        raise ValueError(
            f"season must be a number of steps from 1 to 100,000, or a pair such as (7, 365.25), not {season!r}."
        )
    return Seasons(float(min(periods)), float(max(periods)))
