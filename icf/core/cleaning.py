"""Plausibility of a panel's values: data-entry errors, and which series cannot be negative."""

import re

import numpy as np

from icf.core.panel import Panel

# Minimum ratios of an implausible magnitude to every plausible one in its series.
_SENTINEL_RATIO = 30  # a missing-value code such as 999999 or -9999
_SINGLE_RATIO = 300  # a value that occurs once
_REPEATED_RATIO = 10_000  # several values; anything smaller that recurs is demand
_MIN_REFERENCE_COUNT = 5  # nonzero plausible values, without which only a sentinel is recognized
_MIN_COUNT_REFERENCE = 10  # small counts are too coarse to bound an order: 1 or 2 a month, and then 900
_MIN_POINTS_FOR_RETURNS = 12


def find_implausible_values(panel: Panel) -> np.ndarray:
    """Return the indices into `panel.values` of the values that are errors beyond doubt, in ascending order."""
    indices = np.flatnonzero(np.abs(panel.values) > 0)
    series, magnitudes = panel.get_series_indices(indices), np.abs(panel.values[indices])
    peaks = np.zeros(len(panel))
    np.maximum.at(peaks, series, magnitudes)
    large_counts = np.bincount(series[magnitudes * _SENTINEL_RATIO > peaks[series]], minlength=len(panel))
    nonzero_counts = np.bincount(series, minlength=len(panel))
    candidates = np.flatnonzero((large_counts > 0) & (large_counts <= nonzero_counts // 3))
    indices_by_series = [panel.offsets[row] + _find_implausible_positions(panel[row]) for row in candidates.tolist()]
    return np.sort(np.concatenate([np.empty(0, dtype=np.int64), *indices_by_series]))


def compute_floors(panel: Panel) -> np.ndarray:
    """Return each series' lower bound: zero if it was never negative, apart from rare returns, and otherwise -inf."""
    negative_counts = np.bincount(panel.get_series_indices(np.flatnonzero(panel.values < 0)), minlength=len(panel))
    floors = np.where(negative_counts > 0, -np.inf, 0)
    for row in np.flatnonzero((negative_counts > 0) & (negative_counts <= np.maximum(panel.lengths / 50, 1))).tolist():
        if _are_negatives_returns(panel[row][~np.isnan(panel[row])]):
            floors[row] = 0
    return floors


def _find_implausible_positions(values: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(np.abs(values) > 0)
    positions = positions[np.argsort(-np.abs(values[positions]), kind="stable")]
    magnitudes = np.abs(values[positions])
    max_count = len(positions) // 3
    gaps = np.flatnonzero(magnitudes[:max_count] >= _SENTINEL_RATIO * magnitudes[1 : max_count + 1])
    for count in (gaps[::-1] + 1).tolist():
        outliers, plausible = magnitudes[:count], magnitudes[count:]
        reference = max(plausible[0], _MIN_COUNT_REFERENCE if (plausible == plausible.round()).all() else 0)
        if all(re.fullmatch(r"9{4,}(\.9+)?", f"{value:.15g}") for value in outliers):
            min_ratio = _SENTINEL_RATIO
        elif len(plausible) >= _MIN_REFERENCE_COUNT and count <= max(len(values) // 20, 1):
            min_ratio = _SINGLE_RATIO if count == 1 else _REPEATED_RATIO
        else:
            continue
        if outliers[-1] >= min_ratio * reference:
            return positions[:count]
    return positions[:0]


def _are_negatives_returns(history: np.ndarray) -> bool:
    """Returns are sudden drops, or occur among many zeros. A gradual decline below zero is neither."""
    if len(history) < _MIN_POINTS_FOR_RETURNS:
        return False
    changes, is_negative = np.diff(history, prepend=history[1]), history < 0
    are_sudden = (-changes[is_negative] > 3 * np.median(np.abs(changes))).all()
    return bool(are_sudden or (history == 0).sum() >= 3 * is_negative.sum())
