"""The loss of a format 2 checkpoint's in-context decoder, on episodes from a panel's own past."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icf.core.panel import Panel
from icf.format2.collate import Layout, build_layout, pack_layout
from icf.format2.forecasting import sample_chunks
from icf.format2.heads import Prediction, compute_pinball_loss
from icf.format2.network import Model
from icf.inference.interface import PanelRequest
from icf.model.config import OUTPUT_LENGTH
from icf.training.episodes import MAX_TARGETS, sample_origin, select_trainable

_MAX_EXAMPLES = 160


@dataclass(frozen=True)
class Format2Loss:
    sample_panel: Callable[[np.random.Generator], tuple[Panel, int]]  # a panel and its horizon

    def sample_batch(self, rng: np.random.Generator) -> tuple[Layout, np.ndarray]:
        """Two episodes, and their targets' futures [2, q, h]."""
        panel, horizon = self.sample_panel(rng)
        while not len(panel := select_trainable(panel)):
            panel, horizon = self.sample_panel(rng)
        horizon, contexts, futures = min(horizon, OUTPUT_LENGTH), [], []
        for _ in range(2):
            pool, series, cutoffs = sample_origin(panel, horizon, rng)
            history = pool.crop(np.arange(len(pool)), np.zeros_like(cutoffs), cutoffs)
            request = PanelRequest(history.take(series[:MAX_TARGETS]), history.take(np.flatnonzero(history.has_values)))
            chunk = max(
                sample_chunks([request], horizon, "calendar", _MAX_EXAMPLES, int(rng.integers(1 << 31))),
                key=lambda chunk: len(chunk.rows),
            )
            contexts.append(chunk.context)
            futures.append(pool.gather_windows(series[chunk.rows], cutoffs[series[chunk.rows]], horizon))
        layout = build_layout(contexts, [horizon] * len(contexts))
        return layout, layout.pad_targets(np.concatenate(futures))

    def __call__(self, model: Model, batch: tuple[Layout, np.ndarray]) -> Tensor:
        assert model.in_context
        packed = pack_layout(batch[0], model.device, model.in_context.config.classical)
        output, future = model.in_context(packed.contexts), packed.normalize(batch[1])
        windows, targets = packed.contexts.windows, packed.contexts.targets
        floor, noise = windows.floor[targets], windows.noise[targets]
        examples = _compute_loss(output.unconditioned, windows.outcome, windows.floor, windows.noise)
        zero_shot = _compute_loss(output.unconditioned.take(targets), future, floor, noise)
        return (examples + zero_shot) / 2 + _compute_loss(output.conditioned, future, floor, noise)


def _compute_loss(prediction: Prediction, outcome: Tensor, floor: Tensor, noise: Tensor) -> Tensor:
    """The mean over the windows that have an outcome, each in units of its own 80% interval."""
    prediction, known = prediction.clamp_min(floor), ~outcome.isnan()
    step_counts = known.sum(-1, keepdim=True).clamp(min=1)
    width = prediction.interval_width.detach() + 0.03 * noise.minimum(prediction.mean.detach() - floor + 0.1 * noise)
    mean_width = (width * known).sum(-1, keepdim=True) / step_counts + 1e-6
    median_errors = (prediction.median - outcome.nan_to_num()).abs() * known
    losses = 0.6 * compute_pinball_loss(prediction.deciles, outcome) + 0.2 * median_errors
    losses = losses * (1 / (width + 0.03 * mean_width) + 1 / mean_width)
    # A rare sale lies many units out. Clipping it would bias the mean, so only absurd outcomes are left out.
    errors = (prediction.mean - outcome.nan_to_num()) / (width + 2)
    losses = losses + 0.15 * F.huber_loss(errors, torch.zeros_like(errors), "none", 15) * (known & (errors.abs() < 30))
    return (losses / step_counts).sum() / known.any(-1).sum().clamp(min=1)
