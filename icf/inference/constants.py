"""Constant histories, which have no variance to normalize by."""

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.core.panel import Panel

_MIN_CONSTANT_POINTS = 4  # fewer equal values may be a coincidence
_MAX_PRELAUNCH_ZEROS = 6  # a product is often listed a few steps before its first sale


def is_constant(panel: Panel) -> np.ndarray:
    return np.fmin.reduceat(panel.values, panel.offsets) == np.fmax.reduceat(panel.values, panel.offsets)


def preserve_constants(forecast: Distribution, histories: Panel, pool: Panel) -> Distribution:
    """Hold the median of a constant history at its value. Every series needs an observed value.

    It keeps an interval if the history is very short or a series in `pool` varies. If both hold and the constant is not
    zero, the forecast is unchanged.
    """
    constant_rows = is_constant(histories)
    if not constant_rows.any():
        return forecast
    varying = pool.take(np.flatnonzero(~is_constant(pool))) if len(pool) else pool
    pool_varies = bool(len(varying))
    constant = np.fmax.reduceat(histories.values, histories.offsets)[:, None, None]
    point_counts = np.add.reduceat(~np.isnan(histories.values), histories.offsets)
    is_short = point_counts < _MIN_CONSTANT_POINTS
    signs = np.sign(np.array(QUANTILE_LEVELS) - 0.5) * (is_short | pool_varies)[:, None, None]
    quantiles = constant + signs * np.maximum(signs * (forecast.quantiles - constant), 0)
    change_probability = signs.any(-1) * np.minimum(2 * _MIN_CONSTANT_POINTS / point_counts[:, None], 1) ** 2
    mean = constant[..., 0] + change_probability * (forecast.mean - constant[..., 0])
    # Zeros carry no scale, so their interval is capped at the peak of the smallest series in the pool. A long run of
    # them is unlike series that always sell, and takes no interval from those.
    peaks = np.fmax.reduceat(np.abs(varying.values), varying.offsets) if pool_varies else np.zeros(1)
    pool_has_zeros = pool_varies and np.add.reduceat(varying.values == 0, varying.offsets).max() > _MAX_PRELAUNCH_ZEROS
    ceiling = np.where(
        is_short, np.median(peaks), peaks.min() * (pool_has_zeros | (point_counts <= _MAX_PRELAUNCH_ZEROS))
    )
    ceiling = np.where(constant == 0, ceiling[:, None, None], np.inf)
    rows = constant_rows & ~(is_short & pool_varies & (constant[:, 0, 0] != 0))
    result = Distribution(forecast.quantiles.copy(), forecast.mean.copy())
    result[rows] = Distribution(np.minimum(quantiles, ceiling), np.minimum(mean, ceiling[..., 0]))[rows]
    return result
