"""Period detection for series whose calendar gives no season."""

import numpy as np

from icf.core.panel import Panel

_MAX_POINTS, _MIN_POINTS = 1024, 12
_MAX_SAMPLED_SERIES = 16


def detect_periods(panel: Panel) -> np.ndarray:
    """Return each series' shortest significant period in steps, or 1. A period must occur twice."""
    periods = np.ones(len(panel), dtype=np.int64)
    rows = np.flatnonzero(panel.lengths >= _MIN_POINTS)
    for batch in np.array_split(rows, len(rows) // 512 + 1) if rows.size else ():
        width = min(panel.lengths[batch].max(), _MAX_POINTS)
        periods[batch] = _estimate_periods(panel.gather_windows(batch, panel.lengths[batch] - width, width))
    return periods


def detect_shared_period(pool: Panel) -> int:
    """Return the period that at least 40% of the longest series have, or 1."""
    periods = detect_periods(pool.take(np.argsort(-pool.lengths, kind="stable")[:_MAX_SAMPLED_SERIES]))
    period_counts = np.bincount(periods[periods > 1], minlength=2)
    return int(period_counts.argmax()) if period_counts.max() >= max(0.4 * len(periods), 1) else 1


def _estimate_periods(values: np.ndarray) -> np.ndarray:
    times = _center_rows(np.where(np.isnan(values), np.nan, np.arange(values.shape[1])))
    centered = _center_rows(values)
    slope = np.nansum(centered * times, 1, keepdims=True) / np.maximum(np.nansum(times**2, 1, keepdims=True), 1)
    epsilon = 1e-9 * np.nansum(
        centered**2, 1, keepdims=True
    )  # so that the rounding error of a straight line has no period
    levels, pairs = _compute_autocorrelation(centered - slope * times, epsilon)
    changes = _compute_autocorrelation(_center_rows(np.diff(values, prepend=np.nan)), epsilon)[0]
    lags = np.arange(levels.shape[1])
    # An irregular profile peaks sharply in the differences. A smooth one peaks in the levels, after a trough.
    rise, sharp = levels - np.minimum.accumulate(levels, 1), np.roll(changes, -1, 1) < changes / 2
    in_changes = (np.arctanh(changes.clip(0, 0.999)) * np.sqrt(pairs) > 4.4) & (sharp | (rise > 0.5))
    in_levels = (rise > 0.9) & (levels > 0.45) & (pairs >= 2.5 * lags + 12)
    score = levels + changes
    peaks = (score >= np.roll(score, 1, 1)) & (score >= np.roll(score, -1, 1)) & (levels > 0.1)
    score = np.where(peaks & (in_changes | in_levels) & (lags >= 2) & (pairs >= lags), score, 0)
    return np.maximum(np.argmax(score > 0.75 * score.max(1, keepdims=True), 1), 1)


def _center_rows(values: np.ndarray) -> np.ndarray:
    return values - np.nansum(values, 1, keepdims=True) / np.maximum((values == values).sum(1, keepdims=True), 1)


def _compute_autocorrelation(values: np.ndarray, epsilon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation at each lag, 1 for an exact repeat and about 0 for noise, and its number of pairs."""
    width, filled = values.shape[1], np.nan_to_num(values)
    spectrum, squared, known = np.fft.rfft([filled, filled**2, values == values], 2 * width)
    spectra = [np.abs(spectrum) ** 2, (squared * known.conj()).real, np.abs(known) ** 2]
    products, energy, pairs = np.fft.irfft(spectra)[..., : width // 2 + 2]
    return products / (np.abs(energy) + epsilon + 1e-300), np.round(pairs).clip(0)
