"""Conversion of series into the tokens of the TimesFM decoder."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from icf.core.panel import Panel
from icf.model.config import PATCH_LENGTH, View
from icf.model.decoder import Tokens


@dataclass(frozen=True)
class TokenizedSequences:
    """Tokens, with the statistics that denormalize each one's forecast."""

    tokens: Tokens
    mean: np.ndarray  # of its sequence's values so far
    deviation: np.ndarray
    sequence: np.ndarray
    cutoffs: np.ndarray  # the position in that sequence at which its forecast starts


def count_tokens(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // PATCH_LENGTH)


def preprocess_histories(histories: Panel, view: View) -> Panel:
    """Crop each history to its observed span and interpolate its gaps.

    Every history needs an observed value. The decoder forecasts trailing gaps.
    """
    first, stop = histories.observed_span
    cropped = histories.crop(np.arange(len(histories)), first, stop)
    cropped = replace(cropped, values=_interpolate_gaps(cropped)).tail(view.context)
    return replace(cropped, values=-cropped.values) if view.flip else cropped


def _interpolate_gaps(panel: Panel) -> np.ndarray:
    """Interpolate between medians of three values, so that a gap never ramps up to a spike."""
    missing = np.isnan(panel.values)
    if not missing.any():
        return panel.values
    observed = np.flatnonzero(~missing)
    series = np.repeat(np.arange(len(panel)), panel.lengths)[observed]
    first, stop = (np.searchsorted(series, series, side) for side in ("left", "right"))
    middle = np.clip(np.arange(len(observed)), first + 1, stop - 2)
    anchors = np.median(panel.values[observed[np.clip(middle + np.array([[-1], [0], [1]]), first, stop - 1)]], axis=0)
    return np.where(missing, np.interp(np.arange(len(missing)), observed, anchors), panel.values)


def tokenize_sequences(sequences: Panel, has_separator: np.ndarray | None = None) -> TokenizedSequences:
    """Left-pad each sequence to whole patches, and append a separator where `has_separator`."""
    patches = count_tokens(sequences.lengths)
    counts = patches if has_separator is None else patches + has_separator
    sequence = np.repeat(np.arange(len(sequences)), counts)
    first_tokens = np.cumsum(counts) - counts
    positions = np.arange(counts.sum()) - first_tokens[sequence]
    cutoffs = sequences.lengths[sequence] - (patches[sequence] - 1 - positions) * PATCH_LENGTH

    # Subtracting the first value keeps the sums accurate at any level.
    origin = sequences.values[sequences.offsets][sequence]
    values = sequences.gather_windows(sequence, cutoffs - PATCH_LENGTH, PATCH_LENGTH) - origin[:, None]
    mask = np.isnan(values)
    values[mask] = 0
    # Sums are per sequence: one shared cumulative sum would mix different scales.
    sums = np.zeros((len(sequences), counts.max(), 3))
    sums[sequence, positions] = np.stack([(~mask).sum(1), values.sum(1), (values**2).sum(1)], 1)
    count, total, squares = sums.cumsum(1)[sequence, positions].T
    mean = total / count
    deviation = np.sqrt(np.maximum(squares / count - mean**2, 0))
    values = (values - mean[:, None]) / np.where(deviation > 0, deviation, 1)[:, None]
    values[mask] = 0

    tokens = Tokens(
        patches=torch.from_numpy(np.concatenate([values, mask], axis=1, dtype=np.float32)),
        positions=torch.from_numpy(positions),
        separators=torch.from_numpy(positions >= patches[sequence]),
        lengths=counts.tolist(),
    )
    return TokenizedSequences(tokens, mean + origin, deviation, sequence, cutoffs)


def make_calibration_tokens() -> Tokens:
    """Create synthetic trends, cycles, noise and spikes, which calibrate the int8 range of each channel."""
    rng, series = np.random.default_rng(0), []
    for length in map(int, np.geomspace(4, 400, 32)):
        steps, noise = np.arange(length), rng.standard_normal(length)
        cycle = np.sin(2 * np.pi * steps / rng.choice([4, 7, 12, 24]))
        parts = np.stack([noise, noise.cumsum() / 3, steps / 10, 3 * cycle, 5 * (noise > 1.5)])
        series.append(rng.dirichlet([0.4] * len(parts)) @ parts)
    return tokenize_sequences(Panel.from_series(series)).tokens
