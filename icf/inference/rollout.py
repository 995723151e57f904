"""Autoregressive rollout for horizons beyond the OUTPUT_LENGTH steps that a network predicts directly."""

from collections.abc import Callable

import numpy as np

from icf.core.distribution import Distribution
from icf.core.panel import Panel
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH

_DRIFT_UNCERTAINTY = 0.7  # growth of the 80% interval per unit of change in the median
_MAX_MAGNITUDE = 1e120  # its square is still finite


def extend_horizon(
    direct: Distribution, targets: Panel, base_medians: np.ndarray, forecast_medians: Callable[[Panel, int], np.ndarray]
) -> Distribution:
    """Extend `direct`, the forecast of the first OUTPUT_LENGTH steps, by feeding its median back as history.

    That history is too smooth to show the spread, so the variance keeps the growth rate that it has in `direct`.

    Args:
        base_medians: [targets, horizon], TimesFM's medians or NaN. The rollout is averaged with them.
        forecast_medians: returns the medians [targets, steps] of a panel, for at most OUTPUT_LENGTH steps.
    """
    median, horizon = direct.median, base_medians.shape[1]
    while (step_count := median.shape[1]) < horizon:
        histories = [np.append(*pair) for pair in zip(targets, median, strict=True)]
        panel = Panel.from_series(histories, targets.ends + step_count, targets.seasons)
        next_medians = forecast_medians(panel, min(horizon - step_count, OUTPUT_LENGTH))
        median = np.hstack([median, next_medians.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)])
    steps, median = np.arange(OUTPUT_LENGTH, horizon), median[:, OUTPUT_LENGTH:]
    base_weight = np.minimum((steps - OUTPUT_LENGTH) / PATCH_LENGTH, 1) / 2
    median = median + np.nan_to_num(base_medians[:, OUTPUT_LENGTH:] - median) * base_weight

    # Each step copies the shape of its distribution from a late direct step in the same phase of the season.
    season, half = round(targets.seasons.short), OUTPUT_LENGTH // 2
    cycle = max(half // season, 1) * season if season <= OUTPUT_LENGTH else half
    source_steps = OUTPUT_LENGTH - cycle + (steps - OUTPUT_LENGTH) % cycle
    squared_widths = (direct.deciles[..., -1] - direct.deciles[..., 0]) ** 2
    early, late = squared_widths.reshape(len(squared_widths), 2, -1).mean(2).T[..., None]
    drift = median - direct.median[:, source_steps]
    growth = np.maximum(late - early, 0) / half * (steps - source_steps) + (_DRIFT_UNCERTAINTY * drift) ** 2
    scale = np.sqrt(1 + growth / np.where(late > 0, late, np.inf))
    quantiles = median[..., None] + (direct.quantiles - direct.median[..., None])[:, source_steps] * scale[..., None]
    mean = direct.mean[:, source_steps] + drift
    return Distribution(np.hstack([direct.quantiles, quantiles]), np.hstack([direct.mean, mean]))
