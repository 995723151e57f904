"""The causal next-patch loss for TimesFM itself, alone or attending across examples as in the paper."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icf.core.metrics import DECILES
from icf.core.panel import Panel
from icf.inference.tokenization import count_tokens, preprocess_histories, tokenize_sequences
from icf.model.config import OUTPUT_LENGTH, ModelConfig, View
from icf.model.decoder import ForecastModel
from icf.training.data.sample import sample_cutoff_index

_BEYOND_HORIZON = 0.15  # the share of a token's loss that goes to the steps past the horizon


@dataclass(frozen=True)
class PackedContext:
    """Sequences that attend to each other, in the order in which they ended."""

    sequences: Panel
    futures: list[np.ndarray]  # each sequence again, extended by OUTPUT_LENGTH points; NaN if unknown
    min_cutoffs: np.ndarray  # before these, an earlier example would hold part of the future
    horizon: int


@dataclass(frozen=True)
class DecoderLoss:
    sample_panel: Callable[[np.random.Generator], tuple[Panel, int]]  # a panel and its horizon
    config: ModelConfig
    tokens: int = 512  # in a batch, at least
    max_length: int = 512  # points in a sequence, where no layer attends across examples
    series_per_panel: int = 3

    def sample_batch(self, rng: np.random.Generator) -> list[PackedContext]:
        contexts, token_count = [], 0
        for _ in range(10 * self.tokens):
            context = self.sample_context(rng)
            if len(context.sequences):
                contexts.append(context)
                token_count += count_tokens(context.sequences.lengths).sum()
            if token_count >= self.tokens:
                break
        if not contexts:
            raise ValueError("The series are too short to learn from. Each needs at least 4 values.")
        return contexts

    def sample_context(self, rng: np.random.Generator) -> PackedContext:
        config, (panel, horizon) = self.config, self.sample_panel(rng)
        pool = panel.take(np.flatnonzero(panel.has_values & (panel.lengths > 2)))
        series, max_length = rng.permutation(len(pool))[: self.series_per_panel], self.max_length
        if config.cross_layers:
            # Half the contexts come from one series and half from one panel, as in the paper.
            count = int(rng.integers(config.cross_examples + 1)) + 1
            series = rng.permutation(len(pool))[: 1 if rng.random() < 0.5 else count]
            series, max_length = np.resize(series, count * bool(len(pool))), config.cross_length
        first, stop = (bound[series] for bound in pool.observed_span)
        cutoffs = first + 2 + sample_cutoff_index(rng, stop - horizon // 2 - first - 2)
        order = np.argsort(pool.get_dates(series, cutoffs), kind="stable")
        order = order[~np.isnan(pool.gather_windows(series[order], cutoffs[order] - 1, 1)[:, 0])]
        series, cutoffs = series[order], cutoffs[order]
        if rng.random() < 0.3:
            max_length = int(8 * (max_length / 8) ** rng.random())
        histories = pool.crop(series, np.maximum(cutoffs - max_length, 0), cutoffs)
        sequences = preprocess_histories(histories, View(max_length))
        futures = [
            pool.gather_windows(row, cutoff - length, length + OUTPUT_LENGTH)
            for row, cutoff, length in zip(series, cutoffs, sequences.lengths, strict=True)
        ]
        min_cutoffs = np.zeros(len(sequences))
        if config.cross_layers:
            min_cutoffs[1:] = sequences.lengths[1:] - np.diff(sequences.ends)
        return PackedContext(sequences, futures, min_cutoffs, horizon)

    def __call__(self, model: ForecastModel, contexts: list[PackedContext]) -> Tensor:
        config, decoder, counts = self.config, model.decoder, [len(context.sequences) for context in contexts]
        assert decoder
        sequences = [values for context in contexts for values in context.sequences]
        futures = Panel.from_series([values for context in contexts for values in context.futures])
        order = np.arange(len(sequences)) if config.cross_layers else np.argsort(futures.lengths, kind="stable")
        has_separator = np.full(len(order), bool(config.cross_layers) and config.cross_separator)
        packed = tokenize_sequences(Panel.from_series([sequences[index] for index in order]), has_separator)
        sizes = np.add.reduceat(packed.tokens.lengths, np.cumsum(counts) - counts)
        states = decoder(packed.tokens, decoder.build_packed_scopes(packed.tokens, sizes.tolist()))

        rows, cutoffs = order[packed.sequence], packed.cutoffs
        # A gap just before the cutoff was interpolated toward a later value.
        is_scored = ~np.isnan(futures.gather_windows(rows, cutoffs - 1, 1)[:, 0]) & ~packed.tokens.separators.numpy()
        is_scored &= (cutoffs >= np.concatenate([each.min_cutoffs for each in contexts])[rows]) & (packed.deviation > 0)
        outcome = futures.gather_windows(rows, cutoffs, OUTPUT_LENGTH) - packed.mean[:, None]
        outcome /= np.where(is_scored, packed.deviation, np.nan)[:, None]
        horizons = np.repeat([min(each.horizon, OUTPUT_LENGTH) for each in contexts], counts)[rows, None]
        step_weights = np.where(np.arange(OUTPUT_LENGTH) < horizons, 1 / horizons, _BEYOND_HORIZON / OUTPUT_LENGTH)
        arrays = (np.nan_to_num(outcome).clip(-50, 50), step_weights * ~np.isnan(outcome), DECILES)
        target, weights, levels = (torch.from_numpy(array).float().to(states.device) for array in arrays)

        offsets = decoder.predict_decile_offsets(states, OUTPUT_LENGTH)
        errors = (target - decoder.predict_median(states, OUTPUT_LENGTH))[..., None] - offsets
        # In units of the model's own spread, easy and hard series count alike.
        spread = ((offsets[..., -1] - offsets[..., 0]).detach().abs() * weights).sum(1) / (weights.sum(1) + 1e-9) + 0.1
        losses = torch.maximum(levels * errors, (levels - 1) * errors).mean(-1) / spread[:, None]
        return (losses * weights).sum() / (weights.sum() + 1e-9)
