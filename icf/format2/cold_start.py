"""Forecasts for targets with no values, which the format 2 network cannot read: the median of the pool's curves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution, integrate_quantiles
from icf.core.panel import Panel
from icf.inference.interface import PanelRequest

# A few curves cannot show how much products differ, so a prior on the standard deviation of their logarithm counts as
# this many additional curves.
_PRIOR_COUNT, _PRIOR_LOG_STD = 2, 0.7
_LINEAR_RANGE = 0.05  # below this share of the typical value, differences are absolute instead of relative
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])


@dataclass(frozen=True)
class ReferenceCurves:
    """For each pool series with values, the steps that a new series should resemble."""

    pool_rows: np.ndarray
    cutoffs: np.ndarray  # the position in the series at which its curve starts
    is_launch: np.ndarray
    curves: Distribution  # a point mass at each observed step


def build_reference_curves(
    request: PanelRequest, date: float, horizon: int, forecast: Callable[[PanelRequest], Distribution]
) -> ReferenceCurves:
    """A launch gives its first steps, and an established series its forecast from `date` on."""
    assert request.pool is not None
    pool = replace(request.pool.truncate_at(date), seasons=request.targets.seasons)
    rows = np.flatnonzero(pool.has_values)
    pool = pool.take(rows)
    is_launch = np.ones(len(rows), dtype=bool) if request.pool_launched is None else request.pool_launched[rows]
    padding = np.where(is_launch, 0, np.round(date - pool.ends).clip(0)).astype(np.int64)
    series = [np.append(values, np.full(count, np.nan)) for values, count in zip(pool, padding, strict=True)]
    padded = Panel.from_series(series, pool.ends + padding, pool.seasons)
    cutoffs = np.where(is_launch, padded.first_nonzero_positions, padded.lengths)

    observed = padded.gather_windows(np.arange(len(rows)), cutoffs, horizon)
    curves = Distribution(observed[..., None].repeat(len(QUANTILE_LEVELS), -1), observed)
    incomplete = np.flatnonzero(padded.lengths - cutoffs < horizon)
    if incomplete.size:
        forecasts = forecast(PanelRequest(padded.take(incomplete), pool, allow_negative=request.allow_negative))
        for index, row in enumerate(incomplete):
            observed_count = padded.lengths[row] - cutoffs[row]
            curves[row, observed_count:] = forecasts[index, : horizon - observed_count]
    for row in range(len(rows)):
        missing = np.isnan(curves.median[row])
        filled = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), curves.median[row, ~missing])
        curves[row, missing] = Distribution(filled[:, None], filled)
    return ReferenceCurves(rows, cutoffs, is_launch, curves)


def forecast_from_curves(curves: Distribution) -> Distribution:
    """Return the distribution [horizon, ...] of one more curve: log-normal around the median of `curves`."""
    median, count = np.median(curves.median, axis=0)[:, None], len(curves.mean)
    unit = _LINEAR_RANGE * (np.abs(median).mean() or np.abs(curves.mean).mean()) or 1e-9
    squares = count * np.arcsinh(curves.median / unit).var(0) + _PRIOR_COUNT * _PRIOR_LOG_STD**2
    # The factor 1 + 1 / count is the uncertainty of the median itself.
    log_std = np.sqrt(squares / (count - 1 + _PRIOR_COUNT) * (1 + 1 / count))[:, None]
    between_curves = unit * np.sinh(np.arcsinh(median / unit) + log_std * _NORMAL_QUANTILES) - median
    within_curves = (curves.quantiles - curves.median[..., None]).mean(0)
    quantiles = median + np.sign(_NORMAL_QUANTILES) * np.hypot(between_curves, within_curves)
    return Distribution(quantiles, integrate_quantiles(quantiles))
