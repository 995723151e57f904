"""Inference with a checkpoint of format 2: sample contexts, batch them, run the model and postprocess its output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
import torch

from icf.core.cleaning import compute_floors
from icf.core.distribution import QUANTILE_LEVELS, UNIFORM_LEVELS, Distribution, QuantileFunction, compute_skewness
from icf.core.metrics import DECILES, MEDIAN_INDEX
from icf.core.options import Align
from icf.core.panel import Panel
from icf.format2.base_forecast import forecast_base, forecast_base_with_examples, get_context_lengths
from icf.format2.cold_start import ReferenceCurves, build_reference_curves, forecast_from_curves
from icf.format2.collate import MAX_TARGETS, Layout, PackedBatch, build_layout, pack_layout
from icf.format2.jumps import include_jumps, mask_jumps
from icf.format2.large_orders import include_large_orders
from icf.format2.network import Model, ModelOutput
from icf.format2.sampler import ACTIVE, LAUNCH, WINDOW_KINDS, Context, ExamplePool, sample_context, split_cohorts
from icf.inference.constants import preserve_constants
from icf.inference.interface import OWN_HISTORY, ExampleAttention, PanelRequest, Predictor, ProgressCallback
from icf.inference.rollout import extend_horizon
from icf.model.config import OUTPUT_LENGTH

DEFAULT_MAX_EXAMPLES = 384
LONG_HORIZON_EXAMPLES = 128  # beyond OUTPUT_LENGTH steps, more examples do not improve accuracy
_CONTEXT_TARGETS, _SMALL_POOL_CONTEXT_TARGETS = 384, 64
_MAX_BATCH_STEPS = 80_000  # windows times steps in one forward pass, which bounds memory
_MAX_BATCH_TARGETS = 448  # bounds the pairs of a target and an example
_MAX_PADDING = 256  # unused target slots in a batch; more cost more than another forward pass

type BaseCache = dict[tuple[int, int, int], np.ndarray]  # deciles by target panel, row and context length


@dataclass(frozen=True)
class ContextChunk:
    """Targets of one request that share a context."""

    request: PanelRequest
    request_index: int
    rows: np.ndarray  # in the request's targets
    context: Context
    pool_rows: np.ndarray  # of the series with which the context's panel starts


def forecast_panels(
    predictor: Predictor, requests: Sequence[PanelRequest], horizon: int, align: Align, on_progress: ProgressCallback
) -> list[Distribution]:
    # Requests that share a panel keep sharing it, and with it TimesFM's output.
    panels = {
        id(panel): panel for request in requests for panel in (request.targets, request.pool) if panel is not None
    }
    masked = {key: mask_jumps(panel) for key, panel in panels.items() if predictor.model.config.in_context}
    jumps = [masked[id(request.targets)][1] if masked else np.empty(0) for request in requests]
    if masked:
        requests = [
            replace(each, targets=masked[id(each.targets)][0], pool=each.pool and masked[id(each.pool)][0])
            for each in requests
        ]
    forecasts = [Distribution.create_empty(len(request.targets), horizon) for request in requests]
    base_cache: BaseCache = {}
    for batch in batch_chunks(_sample_chunks(predictor, requests, horizon, align), horizon):
        for chunk, forecast in zip(batch, forecast_batch(predictor, batch, horizon, align, base_cache), strict=True):
            forecasts[chunk.request_index][chunk.rows] = forecast
        on_progress(sum(len(chunk.rows) for chunk in batch))
    for request, forecast in zip(requests, forecasts, strict=True):
        is_empty, ends = ~request.targets.has_values, request.targets.ends
        for date in np.unique(ends[is_empty]):
            rows = np.flatnonzero(is_empty & (ends == date))
            if request.pool is not None:
                references = _build_references(predictor, request, date, horizon, align)
                if references.pool_rows.size:
                    forecast[rows] = forecast_from_curves(references.curves)
            on_progress(len(rows))
    return list(map(include_jumps, forecasts, jumps, strict=True))


def get_example_attention(predictor: Predictor, request: PanelRequest, horizon: int, align: Align) -> ExampleAttention:
    model, steps = cast(Model, predictor.model), min(horizon, OUTPUT_LENGTH)
    if not request.targets.has_values[0]:
        references = _build_references(predictor, request, request.targets.ends[0], steps, align)
        kinds = np.array(WINDOW_KINDS)[np.where(references.is_launch, LAUNCH, ACTIVE)]
        weights = np.ones(len(kinds)) / len(kinds)
        return ExampleAttention(references.pool_rows, references.cutoffs, kinds, weights, references.curves.median)
    if not model.in_context:
        return ExampleAttention.create_empty()
    (chunk,) = _sample_chunks(predictor, [request], horizon, align)
    layout, packed, output = run_model(model, [chunk], np.full((1, steps, len(DECILES)), np.nan))
    weights = output.in_context.attention[0, 0].cpu().numpy().astype(np.float64)
    examples, weights = layout.examples[0][weights > 0], weights[weights > 0]
    outcomes = (packed.center + packed.unit * output.in_context.outcomes.to(packed.unit.device)).cpu().numpy()
    context, windows = chunk.context, layout.unsorted_indices[examples]
    pool_rows = np.append(chunk.pool_rows, OWN_HISTORY)
    pool_rows[context.series[context.targets]] = OWN_HISTORY
    kinds = np.array(WINDOW_KINDS)[context.kinds[windows]]
    return ExampleAttention(
        pool_rows[context.series[windows]], context.cutoffs[windows], kinds, weights, outcomes[examples]
    )


def sample_chunks(
    requests: Sequence[PanelRequest], horizon: int, align: Align, budget: int, seed: int
) -> Iterator[ContextChunk]:
    """Sample the contexts of the targets that have values. It is lazy, so that only one batch of them is in memory."""
    for index, request in enumerate(requests):
        pool, examples = request.pool, None
        observed_rows = np.flatnonzero(request.targets.has_values)
        targets = request.targets.take(observed_rows)
        for cohort in split_cohorts(targets, pool if budget else None):
            if pool is not None and not (examples and examples.date == cohort.date):
                examples = ExamplePool.from_panel(pool, cohort.date, budget, np.random.default_rng(seed))
            # In a small pool, each target has many private windows.
            is_small_pool = examples is not None and len(examples.panel) < budget // 8
            size = _SMALL_POOL_CONTEXT_TARGETS if is_small_pool else _CONTEXT_TARGETS
            for rows in np.array_split(cohort.rows, -(-len(cohort.rows) // size)):
                chunk_targets, rng = replace(targets.take(rows), seasons=cohort.seasons), np.random.default_rng(seed)
                context = sample_context(chunk_targets, examples, cohort.crop, min(horizon, OUTPUT_LENGTH), rng, align)
                context = replace(context, allow_negative=request.allow_negative)
                yield ContextChunk(
                    request, index, observed_rows[rows], context, examples.rows if examples else rows[:0]
                )


def batch_chunks(chunks: Iterable[ContextChunk], horizon: int) -> Iterator[list[ContextChunk]]:
    batch, batch_steps = list[ContextChunk](), 0
    for chunk in chunks:
        steps = len(chunk.context.cutoffs) * (min(horizon, OUTPUT_LENGTH) + 24)
        if batch and (batch_steps + steps > _MAX_BATCH_STEPS or _exceeds_target_limit([*batch, chunk])):
            yield batch
            batch, batch_steps = [], 0
        batch.append(chunk)
        batch_steps += steps
    if batch:
        yield batch


def forecast_batch(
    predictor: Predictor, chunks: Sequence[ContextChunk], horizon: int, align: Align, base_cache: BaseCache
) -> list[Distribution]:
    model = cast(Model, predictor.model)
    base_deciles = _forecast_base(model, chunks, horizon, base_cache)
    if model.in_context:
        direct = _predict_direct(model, chunks, base_deciles[:, :OUTPUT_LENGTH])
    else:
        direct = Distribution.from_deciles(base_deciles)
    forecasts, bounds = [], accumulate((len(chunk.rows) for chunk in chunks), initial=0)
    for chunk, (start, stop) in zip(chunks, pairwise(bounds), strict=True):
        forecast, targets = direct[start:stop], chunk.context.histories
        pool = chunk.context.panel.take(np.arange(len(chunk.pool_rows)))
        if horizon > forecast.mean.shape[1]:
            request = replace(chunk.request, pool=None if chunk.request.pool is None else pool)
            forecast_medians = partial(_forecast_medians, predictor, request, align)
            forecast = extend_horizon(forecast, targets, base_deciles[start:stop, :, MEDIAN_INDEX], forecast_medians)
        if predictor.uses_examples:
            forecast = preserve_constants(forecast, targets, pool)
        floors = np.where(chunk.request.allow_negative, -np.inf, compute_floors(targets))
        forecasts.append(extrapolate_tails(forecast, floors))
        if model.in_context:
            include_large_orders(forecasts[-1], targets)
    return forecasts


@torch.no_grad()
def run_model(
    model: Model, chunks: Sequence[ContextChunk], base_deciles: np.ndarray
) -> tuple[Layout, PackedBatch, ModelOutput]:
    assert model.in_context
    layout = build_layout([chunk.context for chunk in chunks], [base_deciles.shape[1]] * len(chunks))
    packed = pack_layout(layout, model.device, model.in_context.config.classical)
    return layout, packed, model(packed.contexts, packed.normalize(layout.pad_targets(base_deciles)))


def extrapolate_tails(forecast: Distribution, floors: np.ndarray) -> Distribution:
    """Derive the outer quantiles from the deciles, which are all that the network predicts.

    Where the mean exceeds what a right-skewed set of deciles implies, as when a part sells in one month of twenty, the
    top tenth of the levels holds the excess as an exponential tail.
    """
    forecast = forecast.apply_floors(floors)
    forecast = Distribution.from_deciles(forecast.deciles, forecast.mean)
    mean, floors = forecast.mean, np.broadcast_to(floors[:, None], forecast.mean.shape)
    function = QuantileFunction(forecast.quantiles, mean, floors, np.zeros_like(mean))
    excess = np.maximum(mean - function.evaluate(UNIFORM_LEVELS).mean(-1), 0) * compute_skewness(
        forecast.deciles, floors
    )
    forecast.quantiles[..., -2:] -= excess[..., None] * 10 * np.log(10 * (1 - np.array(QUANTILE_LEVELS[-2:])))
    return forecast


def _sample_chunks(
    predictor: Predictor, requests: Sequence[PanelRequest], horizon: int, align: Align
) -> Iterator[ContextChunk]:
    requests = requests if predictor.uses_examples else [replace(request, pool=None) for request in requests]
    return sample_chunks(requests, horizon, align, _get_budget(predictor), predictor.seed)


def _get_budget(predictor: Predictor) -> int:
    return DEFAULT_MAX_EXAMPLES if predictor.max_examples is None else predictor.max_examples


def _exceeds_target_limit(chunks: Sequence[ContextChunk]) -> bool:
    """Every row of a layout is padded to the target count of the fullest one."""
    counts = [len(chunk.rows) for chunk in chunks]
    slots = sum(-(-count // MAX_TARGETS) for count in counts) * min(max(counts), MAX_TARGETS)
    return slots > min(_MAX_BATCH_TARGETS, sum(counts) + _MAX_PADDING)


def _forecast_base(model: Model, chunks: Sequence[ContextChunk], horizon: int, cache: BaseCache) -> np.ndarray:
    """Return TimesFM's deciles [targets, horizon, 9]. `cache` spares a zero-shot control from computing them again."""
    reads_examples = [model.config.cross_layers > 0 and chunk.request.pool is not None for chunk in chunks]
    keys, pending_histories = [], []
    pending_keys: dict[tuple[int, int, int], None] = {}  # an ordered set
    for chunk, reads in zip(chunks, reads_examples, strict=True):
        histories = chunk.context.histories
        lengths = get_context_lengths(model.config, histories)
        keys.append([(id(chunk.request.targets), *pair) for pair in zip(chunk.rows, lengths, strict=True)])
        new = [row for row, key in enumerate(keys[-1]) if not (reads or key in cache or key in pending_keys)]
        pending_keys |= dict.fromkeys(keys[-1][row] for row in new)
        pending_histories += [histories.take(np.array(new))] if new else []
    if pending_histories:
        cache.update(zip(pending_keys, forecast_base(model, pending_histories, horizon), strict=True))
    return np.concatenate(
        [
            forecast_base_with_examples(model, chunk.context, horizon) if reads else [cache[key] for key in chunk_keys]
            for chunk, reads, chunk_keys in zip(chunks, reads_examples, keys, strict=True)
        ]
    )


def _predict_direct(model: Model, chunks: Sequence[ContextChunk], base_deciles: np.ndarray) -> Distribution:
    layout, packed, output = run_model(model, chunks, base_deciles)
    return Distribution.from_deciles(*(packed.denormalize(part)[layout.filled] for part in output.forecast))


def _forecast_medians(
    predictor: Predictor, request: PanelRequest, align: Align, targets: Panel, steps: int
) -> np.ndarray:
    """Run one round of the rollout, without TimesFM."""
    predictor = replace(predictor, max_examples=min(_get_budget(predictor), LONG_HORIZON_EXAMPLES))
    medians = np.empty((len(targets), steps))
    for batch in batch_chunks(_sample_chunks(predictor, [replace(request, targets=targets)], steps, align), steps):
        rows = np.concatenate([chunk.rows for chunk in batch])
        no_base = np.full((len(rows), steps, len(DECILES)), np.nan)
        medians[rows] = _predict_direct(cast(Model, predictor.model), batch, no_base).median
    return medians


def _build_references(
    predictor: Predictor, request: PanelRequest, date: float, horizon: int, align: Align
) -> ReferenceCurves:
    def forecast(pool_request: PanelRequest) -> Distribution:
        return forecast_panels(predictor, [pool_request], horizon, align, lambda _: None)[0]

    return build_reference_curves(request, date, horizon, forecast)
