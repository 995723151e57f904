"""Large orders at irregular times, which no decile shows.

The network of format 2 was trained to ignore them as outliers, so the mean and the top quantiles come from the history.
"""

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.core.panel import Panel, Seasons

_RECENT_STEPS, _MIN_POINTS = 512, 12
_MIN_RANGES = 10  # above the 80% quantile, in distances from the 20% quantile to it
_MAX_ORDERS = 48  # the most recent ones, which set the rate
_MIN_DEMAND_SHARE = 0.15  # of all orders together; less leaves the network's mean in place
_MAX_PREDICTABLE_SHARE = 0.65
_MAX_MISSED_ORDERS = 5  # expected since the last order, at the earlier rate


def include_large_orders(forecast: Distribution, targets: Panel) -> None:
    """In place, set the mean and the top quantiles as far above the median as in a history with such orders."""
    stops = targets.observed_span[1]
    width = min(_RECENT_STEPS, stops.max(initial=1))
    recent = targets.gather_windows(np.arange(len(targets)), stops - width, width)
    ordered, counts = np.sort(recent), (~np.isnan(recent)).sum(1, keepdims=True)
    low, high = (np.take_along_axis(ordered, (level * counts).astype(np.int64), 1) for level in (0.2, 0.8))
    # Where nearly all values are zero, `anchor_mean_to_rate` has set the mean.
    are_orders = (recent > high + _MIN_RANGES * np.maximum(high - low, 0.1 * high)) & (low >= 0) & (high > 0)
    for row in np.flatnonzero((are_orders.sum(1) > 1) & (counts[:, 0] >= _MIN_POINTS)):
        positions = np.flatnonzero(are_orders[row])
        start = positions[-_MAX_ORDERS - 1] + 1 if len(positions) > _MAX_ORDERS else 0
        history, positions = recent[row, start:], positions[-_MAX_ORDERS:] - start
        if _are_irregular_orders(history, positions, targets.seasons):
            median, *top = np.nanquantile(history, [0.5, *QUANTILE_LEVELS[-2:]], method="inverted_cdf")
            shift = forecast.median[row] - median
            forecast.mean[row] = shift + np.nanmean(history)
            forecast.quantiles[row, :, -2:] = np.maximum(shift[:, None] + top, forecast.quantiles[row, :, -2:])


def _are_irregular_orders(history: np.ndarray, positions: np.ndarray, seasons: Seasons) -> bool:
    """False for a seasonal peak or a burst, which the network forecasts, and for orders that have stopped."""
    steps = np.flatnonzero(~np.isnan(history))
    rate = len(positions) / (steps <= positions[-1]).sum()
    if rate * (steps > positions[-1]).sum() > _MAX_MISSED_ORDERS:
        return False
    if history[positions].sum() < _MIN_DEMAND_SHARE * history[steps].sum():
        return False
    distances = np.abs(positions[:, None] - positions)
    for period in {1, *seasons}:
        has_partner = (np.abs(distances - period) < (1.5 if period > 31 else 0.5)).any(1)
        if has_partner.mean() > _MAX_PREDICTABLE_SHARE:
            return False
    return True
