"""TimesFM's forecast in a format 2 model. With cross-example layers, it reads examples as in the paper."""

from collections.abc import Sequence

import numpy as np

from icf.core.panel import Panel
from icf.format2.network import Model
from icf.format2.sampler import MAX_WINDOW_LENGTH, Context
from icf.inference.decoding import decode_deciles, encode_examples
from icf.model.config import PATCH_LENGTH, ModelConfig

MIN_BASE_HISTORY = 48  # steps; TimesFM does not improve the in-context decoder's forecast of a shorter history
# By the long season. On the validation panels, TimesFM does not help quarterly series, nor does a weekly history
# of more than ten years.
MAX_BASE_HISTORY = {4: 0, 52: 512}


def forecast_base(model: Model, targets: Sequence[Panel], horizon: int) -> np.ndarray:
    """Return TimesFM's zero-shot deciles [targets, horizon, 9]; NaN for a history that it does not read."""
    panel = targets[0].concatenate(*targets[1:])
    points = np.concatenate([get_context_lengths(model.config, histories) for histories in targets])
    deciles, rows = np.full((len(panel), horizon, 9), np.nan), np.flatnonzero(points)
    if model.decoder and rows.size:
        histories = panel.crop(rows, (panel.observed_span[1] - points)[rows], panel.lengths[rows])
        deciles[rows] = decode_deciles(model.decoder, model.config.views, histories, horizon)
    return deciles


def get_context_lengths(config: ModelConfig, histories: Panel) -> np.ndarray:
    """Return how many steps of each history, back from its last value, TimesFM receives."""
    if not config.decoder:
        return np.zeros_like(histories.lengths)
    first, stop = histories.observed_span
    points = span = stop - first
    if config.fuses_zero_shot_base:
        known = np.add.reduceat(~np.isnan(histories.values), histories.offsets, dtype=np.int64)
        points = np.minimum(
            span - count_droppable_points(span, known),
            MAX_BASE_HISTORY.get(round(histories.seasons.long), MAX_WINDOW_LENGTH),
        )
    return np.where(span >= MIN_BASE_HISTORY * bool(config.in_context), points, 0)


def count_droppable_points(steps: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A partial first token costs as much as a full one, so it is dropped unless it could hold much of the history.

    The history spans `steps`, of which `known` are observed.
    """
    return np.where(4 * (steps % PATCH_LENGTH) <= known, steps % PATCH_LENGTH, 0)


def forecast_base_with_examples(model: Model, context: Context, horizon: int) -> np.ndarray:
    """Return TimesFM's deciles with the context's shared windows packed before each target, as in the paper."""
    assert model.decoder
    config, examples = model.config, select_base_examples(model.config, context, horizon)
    memory = encode_examples(model.decoder, config.views[0], examples, config.cross_separator)
    return decode_deciles(model.decoder, config.views, context.histories, horizon, memory)


def select_base_examples(config: ModelConfig, context: Context, horizon: int) -> Panel:
    """Sample shared windows with their outcomes, sorted by end date."""
    panel = context.panel
    windows = context.shared[context.source_windows[context.shared] < 0]
    windows = np.random.default_rng(0).permutation(windows)[: config.cross_examples]
    series = context.series[windows]
    stops = np.minimum(context.cutoffs[windows] + horizon, panel.lengths[series])
    examples = panel.crop(series, np.maximum(stops - config.cross_length, 0), stops)
    return examples.take(np.argsort(examples.ends, kind="stable"))
