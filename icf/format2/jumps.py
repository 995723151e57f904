"""A last value far outside its series' range, which is either a spike or a new level.

The network of format 2 was trained without such values, and follows them. So it forecasts from the values before,
and the interval is then widened to hold both levels.
"""

from dataclasses import replace

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.core.panel import Panel

_RECENT_STEPS, _MIN_POINTS = 512, 12
_MIN_RANGES = 5  # outside the range of the earlier values
_PERSISTENCE = 0.15  # the probability that the new level stays


def mask_jumps(panel: Panel) -> tuple[Panel, np.ndarray]:
    """Return the panel with those values missing, and each series' masked value or NaN."""
    rows, stops = np.arange(len(panel)), panel.observed_span[1]
    recent = panel.gather_windows(rows, stops - (width := min(_RECENT_STEPS, stops.max(initial=2))), width)
    last, earlier = recent[:, -1], recent[:, :-1]
    low, high = (reduce.reduce(earlier, 1, initial=np.nan) for reduce in (np.fmin, np.fmax))
    margin = _MIN_RANGES * np.maximum(high - low, 0.1 * np.maximum(-low, high))
    is_jump = ((last > high + margin) | (last < low - margin)) & ((np.abs(earlier) > 0).sum(1) >= _MIN_POINTS)
    if not is_jump.any():
        return panel, np.full(len(panel), np.nan)
    values = panel.values.copy()
    values[(panel.offsets + stops - 1)[is_jump]] = np.nan
    return replace(panel, values=values), np.where(is_jump, last, np.nan)


def include_jumps(forecast: Distribution, jumps: np.ndarray) -> Distribution:
    """Give each series' value in `jumps` its share of the mean, and the outer quantiles on its side."""
    if np.isnan(jumps).all():
        return forecast
    shifts, levels = np.nan_to_num(jumps[:, None] - forecast.median), np.array(QUANTILE_LEVELS)
    is_moved = np.where(shifts[..., None] > 0, levels > 1 - _PERSISTENCE, levels < _PERSISTENCE)
    return Distribution(forecast.quantiles + shifts[..., None] * is_moved, forecast.mean + _PERSISTENCE * shifts)
