"""Formats of numbers, dates and column names, shared by the report, the workbook and notebooks."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from icf.evaluation.accuracy import format_count

MAX_DECIMALS = 15  # more switches to scientific notation
_HEADERS = {
    "item_id": "Series",
    "timestamp": "Date",
    "target_name": "Target",
    "predictions": "Median",
    "mase": "MASE",
    "wape": "WAPE",
    "wql": "WQL",
}
_DAYS_BY_UNIT = {"minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7, "month": 30, "quarter": 91, "year": 365}


def choose_decimals(values: np.ndarray) -> int:
    """Enough decimals for three digits of the values' magnitude, and two of their median change between steps."""
    finite = values[np.isfinite(values)]
    if not finite.any():
        return 0
    changes = np.abs(np.diff(finite))
    resolution = min(np.abs(finite).mean() / 10, np.median(changes[changes > 0]) if changes.any() else np.inf)
    return max(0, 1 - int(np.floor(np.log10(resolution))))


def choose_row_decimals(frame: pd.DataFrame) -> np.ndarray:
    """For rows that may differ in scale: the decimals that the columns need, or more where a row's values are small."""
    amounts = frame.select_dtypes("floating")
    amounts = amounts.loc[:, [not is_percentage_column(name) for name in amounts]]
    values = amounts.to_numpy(float, na_value=np.nan)
    column_decimals = max(map(choose_decimals, values.T), default=0)
    magnitudes = np.where(np.isfinite(values), np.abs(values), 0).max(axis=1, initial=0)
    row_decimals = 2 - np.floor(np.log10(np.where(magnitudes > 0, magnitudes, np.inf)))
    return np.clip(row_decimals, column_decimals, column_decimals + 4).astype(int)


def choose_column_decimals(column: pd.Series, row_decimals: np.ndarray) -> np.ndarray:
    """No decimals only if the whole column holds integers, so that its cells stay aligned."""
    return row_decimals if (column % 1 > 0).any() else np.zeros_like(row_decimals)


def is_percentage_column(column: Hashable) -> bool:
    pattern = r"(^|[ _(])(wape|bias|coverage|change|exceeded)\)?($|_)"
    return re.search(pattern, str(column), re.IGNORECASE) is not None


def to_nullable_list(values: np.ndarray) -> list[Any]:
    """NaN and infinities become None, since neither JSON nor Excel has them."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def format_number(value: float, decimals: int) -> str:
    if decimals > MAX_DECIMALS:
        digits = np.clip(decimals + np.floor(np.log10(abs(value))), 0, MAX_DECIMALS) if value else 0
        return f"{value:.{int(digits)}e}"
    return f"{value:z,.{decimals}f}"


def format_percent_cell(share: float, signed: bool = False) -> str:
    """Always with one decimal, for a table's column."""
    if np.isnan(share):
        return ""
    return f"{share:{'+' if signed and abs(share) >= 0.0005 else ''}z,.1%}"


def format_duration(step_count: int, unit: str) -> str:
    """To follow "the next" or "the last"."""
    return unit if step_count == 1 else format_count(step_count, unit)


def format_quantile_name(level: float) -> str:
    return f"{100 * level:.10g}% quantile"


def format_band_name(levels: Sequence[float]) -> str | None:
    """Name the band between the outermost levels; None unless they lie on both sides of the median."""
    if not levels or not levels[0] < 0.5 < levels[-1]:
        return None
    if np.isclose(levels[0] + levels[-1], 1):
        return f"{100 * (levels[-1] - levels[0]):.10g}% band"
    return f"{100 * levels[0]:.10g}% to {100 * levels[-1]:.10g}% band"


def parse_quantile_level(column: Hashable) -> float | None:
    level = pd.to_numeric(str(column), errors="coerce")
    return float(str(column)) if 0 < level < 1 else None


def format_header(column: Hashable) -> str:
    if level := parse_quantile_level(column):
        return format_quantile_name(level)
    words = " ".join(_HEADERS.get(word, word) for word in str(column).split("_"))
    return _HEADERS.get(str(column), words[:1].upper() + words[1:])


def format_times(times: pd.Index) -> list[str]:
    """Use the shortest format that these times allow: 2024, Mar 2024, 5 Mar 2024, or with the hour and zone."""
    if not isinstance(times, pd.DatetimeIndex):
        return [str(time) for time in times]
    local = times.tz_localize(None)
    if (local != local.normalize()).any():
        seconds = ":%S.%f" if local.microsecond.any() else ":%S" if local.second.any() else ""
        # The zone distinguishes the two occurrences of a repeated hour.
        time_format = f"%d %b %Y %H:%M{seconds}" + " %Z" * (times.tz is not None)
    elif local.is_year_start.all() or local.is_year_end.all():
        time_format = "%Y"
    elif (local.day == 1).all() or (local.day == local.days_in_month).all():
        time_format = "%b %Y"
    else:
        time_format = "%d %b %Y"
    return [label.lstrip("0") for label in times.strftime(time_format)]


def convert_periods(times: Any) -> Any:
    """Periods become their first timestamps; other times are unchanged."""
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


def infer_step_unit(times: pd.Index) -> str:
    """The noun for one step of these consecutive times, such as "week"."""
    timestamps = convert_periods(times)
    if not isinstance(timestamps, pd.DatetimeIndex) or len(timestamps) < 2:
        return "step"
    days = (timestamps[1:] - timestamps[:-1]).median() / pd.Timedelta(days=1)
    return next((unit for unit, unit_days in _DAYS_BY_UNIT.items() if abs(days / unit_days - 1) < 0.1), "step")
