"""Forecasts of the TimesFM decoder: views, batching by length, trailing gaps and long horizons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from icf.core.metrics import MEDIAN_INDEX
from icf.core.panel import Panel
from icf.inference.tokenization import count_tokens, preprocess_histories, tokenize_sequences
from icf.model.attention import AttentionScope, KeysValues
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH, View
from icf.model.decoder import Decoder, Tokens

# On a CPU, a batch of this size keeps the activations in cache.
BATCH_TOKENS = {"cpu": 640, "cuda": 16_384}
MAX_GAP = 1024  # a longer trailing gap is shortened by whole seasons


@dataclass(frozen=True)
class ExampleMemory:
    """The examples' keys and values in each cross-example layer, sorted by end date."""

    layers: Sequence[KeysValues]
    token_ends: np.ndarray  # for each token, the date after its example's last value


@torch.no_grad()
def encode_examples(decoder: Decoder, view: View, examples: Panel, add_separators: bool) -> ExampleMemory | None:
    """`examples` are sorted by end date. If `add_separators`, a separator follows each."""
    examples = examples.take(np.flatnonzero(examples.has_values))
    if not len(examples):
        return None
    tokenized = tokenize_sequences(preprocess_histories(examples, view), np.full(len(examples), add_separators))
    return ExampleMemory(decoder.encode_examples(tokenized.tokens), examples.ends[tokenized.sequence])


@torch.no_grad()
def decode_deciles(
    decoder: Decoder, views: Sequence[View], histories: Panel, horizon: int, memory: ExampleMemory | None = None
) -> np.ndarray:
    """Return deciles [series, horizon, 9], averaged over `views`. Every history needs an observed value."""
    gaps = histories.lengths - histories.observed_span[1]
    gaps = np.minimum(gaps, MAX_GAP + (gaps - MAX_GAP) % round(histories.seasons.long))
    deciles = np.zeros((len(histories), horizon, 9))
    for view in views:
        sequences = preprocess_histories(histories, view)
        autoregressive = gaps + horizon > max(OUTPUT_LENGTH, 0 if view.feeds_back else decoder.config.spread_steps)
        for rows in _split_batches(count_tokens(sequences.lengths), autoregressive, decoder.device):
            steps = horizon + int(gaps[rows].max())
            batch_deciles = _decode_batch(decoder, sequences.take(rows), steps, memory, bool(autoregressive[rows[0]]))
            batch_deciles = batch_deciles[np.arange(len(rows))[:, None], gaps[rows, None] + np.arange(horizon)]
            deciles[rows] += (-batch_deciles[..., ::-1] if view.flip else batch_deciles) / len(views)
    # Make the deciles monotone without changing the median.
    deciles[..., MEDIAN_INDEX:] = np.maximum.accumulate(deciles[..., MEDIAN_INDEX:], axis=-1)
    deciles[..., MEDIAN_INDEX::-1] = np.minimum.accumulate(deciles[..., MEDIAN_INDEX::-1], axis=-1)
    return deciles


def _decode_batch(
    decoder: Decoder, sequences: Panel, steps: int, memory: ExampleMemory | None, autoregressive: bool
) -> np.ndarray:
    tokenized, visible = tokenize_sequences(sequences), None
    if memory is not None:
        visible = torch.from_numpy(np.searchsorted(memory.token_ends, sequences.ends, side="right")).to(decoder.device)
    scopes = decoder.build_target_scopes(
        tokenized.tokens, memory.layers if memory else (), visible, cached=autoregressive
    )
    last_tokens = np.cumsum(tokenized.tokens.lengths) - 1
    states = decoder(tokenized.tokens, scopes, torch.from_numpy(last_tokens))
    mean, deviation = tokenized.mean[last_tokens], tokenized.deviation[last_tokens]
    scaled = decoder.predict_median(states, min(steps, OUTPUT_LENGTH))
    if steps > OUTPUT_LENGTH and not autoregressive:
        scaled = torch.cat([scaled, decoder.predict_long_median(states, steps)], 1)
    median = mean[:, None] + deviation[:, None] * scaled.cpu().numpy()
    if autoregressive:
        median = _decode_autoregressively(decoder, sequences, scopes, median, steps)
    return median[..., None] + deviation[:, None, None] * decoder.predict_decile_offsets(states, steps).cpu().numpy()


def _split_batches(counts: np.ndarray, autoregressive: np.ndarray, device: torch.device) -> Iterator[np.ndarray]:
    """Batch sequences of similar length. Autoregressive ones get larger batches: a round adds only four tokens each."""
    size = BATCH_TOKENS.get(device.type, BATCH_TOKENS["cpu"])
    for group, limit in ((~autoregressive, size), (autoregressive, 2 * size)):
        order = np.flatnonzero(group)[np.argsort(counts[group], kind="stable")]
        if order.size:
            totals = np.cumsum(counts[order])
            batch = (totals - 1) * -(-totals[-1] // limit) // totals[-1]
            yield from np.split(order, np.flatnonzero(np.diff(batch)) + 1)


def _decode_autoregressively(
    decoder: Decoder, sequences: Panel, scopes: Sequence[AttentionScope], median: np.ndarray, steps: int
) -> np.ndarray:
    """Extend the median by treating it as observed. The key-value cache skips the earlier tokens."""
    new_tokens = OUTPUT_LENGTH // PATCH_LENGTH
    scopes = [scope.extend(new_tokens) for scope in scopes]
    while median.shape[1] < steps:
        tokenized = tokenize_sequences(
            Panel.from_series([np.append(*pair) for pair in zip(sequences, median, strict=True)])
        )
        last_tokens = np.cumsum(tokenized.tokens.lengths) - 1
        new = (last_tokens[:, None] + np.arange(1 - new_tokens, 1)).ravel()
        old = tokenized.tokens
        tokens = Tokens(old.patches[new], old.positions[new], old.separators[new], [new_tokens] * len(last_tokens))
        hidden = decoder(tokens, scopes, torch.arange(new_tokens - 1, len(new), new_tokens))
        next_median = decoder.predict_median(hidden, OUTPUT_LENGTH).cpu().numpy()
        median = np.hstack(
            [median, tokenized.mean[last_tokens, None] + tokenized.deviation[last_tokens, None] * next_median]
        )
    return median[:, :steps]
