"""Runs the in-context network on many requests: their contexts in batches, and TimesFM once for each target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from icf.core.distribution import QUANTILE_LEVELS
from icf.core.panel import Panel
from icf.inference.collate import Block, build_block, collate_blocks
from icf.inference.interface import PanelRequest, ProgressCallback
from icf.inference.sampler import SamplerConfig, Source, group_targets, sample_context
from icf.model.attention import AttentionScope
from icf.model.config import PATCH_LENGTH
from icf.model.icf_model import ICFModel
from icf.model.network import BaseOutput, Output
from icf.model.windows import MAX_HISTORY, MAX_TOKENS, ScaledWindows, Tokens

MIN_BASE_HISTORY = 48  # points; TimesFM adds nothing to a shorter history on the validation panels
_BLOCK_TARGETS = 64  # more would each pay for the others' private examples
_CONTEXT_TARGETS = 512
# These bound the memory of one pass: pairs of a target and an example, and windows times steps.
_BATCH_PAIRS, _BATCH_STEPS = 150_000, 100_000
_BASE_TOKENS = {"cpu": 640, "cuda": 16_384}  # in a pass; on a CPU, this keeps the work between products in cache


def build_source(request: PanelRequest) -> tuple[Source, np.ndarray]:
    """Also each target's series in the source. A target that is in the pool is not added again."""
    targets = request.targets.drop_covariates()
    if request.pool is None or request.pool is request.targets:
        return Source(targets, None if request.pool is None else len(targets), request.pool_launched), np.arange(
            len(targets)
        )
    pool = replace(request.pool.drop_covariates(), seasons=targets.seasons)
    series = _find_in_pool(targets, pool) if len(pool) else np.full(len(targets), -1)
    new = np.flatnonzero(series < 0)
    series[new] = len(pool) + np.arange(len(new))
    return Source(pool.concatenate(targets.take(new)), len(pool), request.pool_launched), series


def _find_in_pool(targets: Panel, pool: Panel) -> np.ndarray:
    """Each target's row, or -1. Its copy may differ by rounding, where covariate effects were removed from both."""

    def compute_signatures(panel: Panel) -> np.ndarray:
        positions = np.arange(len(panel.values)) - np.repeat(panel.offsets, panel.lengths)
        return np.add.reduceat(np.append(np.nan_to_num(panel.values) * np.sqrt(positions + 2), 0), panel.offsets)

    signatures = compute_signatures(pool)
    order = np.argsort(signatures, kind="stable")
    rows = order[np.searchsorted(signatures[order][:-1] + np.diff(signatures[order]) / 2, compute_signatures(targets))]
    candidates = np.flatnonzero(
        (pool.lengths[rows] == targets.lengths) & (pool.ends[rows] == targets.ends) & targets.has_values
    )
    left, right, pool_rows = targets.take(candidates), pool.take(rows[candidates]), np.full(len(targets), -1)
    if candidates.size:
        is_close = np.isclose(left.values, right.values, 1e-6, 0, equal_nan=True)
        matches = candidates[np.logical_and.reduceat(is_close, left.offsets)]
        pool_rows[matches] = rows[matches]
    return pool_rows


def sample_blocks(request: PanelRequest, horizon: int, config: SamplerConfig) -> list[tuple[Block, np.ndarray]]:
    """Blocks that cover the request's targets, each with the indices of its own."""
    source, series = build_source(request)
    blocks = []
    for cohort in group_targets(source, series, source.panel.lengths[series]):
        for start in range(0, len(cohort.indices), _CONTEXT_TARGETS):
            part = slice(start, start + _CONTEXT_TARGETS)
            chunk = replace(
                cohort, indices=cohort.indices[part], series=cohort.series[part], cutoffs=cohort.cutoffs[part]
            )
            context, count = sample_context(source, chunk, horizon, config), len(chunk.indices)
            size = -(-count // -(-count // _BLOCK_TARGETS))
            rows = [slice(first, first + size) for first in range(0, count, size)]
            blocks += [(build_block(context, each), chunk.indices[each]) for each in rows]
    return blocks


@torch.no_grad()
def run_base(model: ICFModel, panels: Sequence[Panel], horizon: int) -> BaseOutput | None:
    """TimesFM's output for every series of the `panels`, in order."""
    if not model.decoder:
        return None
    panel, device = panels[0].concatenate(*panels[1:]), model.device
    first, stop = panel.observed_span
    lengths = (stop - first) * (stop == panel.lengths)
    # A part-filled first token costs as much as a full one, so it is left out unless it holds much of the history.
    counts = np.minimum(lengths // PATCH_LENGTH + (5 * (lengths % PATCH_LENGTH) > lengths), MAX_TOKENS)
    rows = np.flatnonzero(lengths >= MIN_BASE_HISTORY)
    rows = rows[np.argsort(counts[rows], kind="stable")]
    states = torch.zeros(len(panel), model.network.config.base_width, device=device)
    deciles = torch.zeros(len(panel), horizon, 9, device=device)
    passes = np.cumsum(counts[rows]) // _BASE_TOKENS.get(device.type, _BASE_TOKENS["cpu"])
    for chosen in np.split(rows, np.flatnonzero(np.diff(passes)) + 1) if rows.size else ():
        width = min(lengths[chosen].max() + PATCH_LENGTH, MAX_HISTORY)
        values = torch.from_numpy(panel.gather_windows(chosen, stop[chosen] - width, width)).to(device)
        history = ScaledWindows.from_values(values, values[:, -1:]).history
        tokens = Tokens.from_counts(torch.from_numpy(counts[chosen]).to(device), int(counts[chosen].sum()), width)
        scope, indices = AttentionScope(counts[chosen].tolist()), torch.from_numpy(chosen).to(device)
        states[indices], deciles[indices] = model.run_base(history, tokens, scope, tokens.last, horizon)
    return BaseOutput(states, deciles, torch.from_numpy(lengths >= MIN_BASE_HISTORY).to(device))


@torch.no_grad()
def run_blocks(
    model: ICFModel, blocks: Sequence[Block], base: BaseOutput | None, base_rows: Sequence[np.ndarray]
) -> Output:
    """`base_rows` holds each block's rows in `base`."""
    batch = collate_blocks(blocks)[0].to(model.device)
    if base is not None:
        rows = torch.from_numpy(np.stack([np.resize(each, batch.targets.shape[1]) for each in base_rows]))
        base = BaseOutput(*(part[rows.to(model.device)] for part in base))
    tokens = Tokens.from_counts(batch.token_counts, batch.token_count, batch.history_width)
    return model.network(batch, ScaledWindows.from_batch(batch), tokens, base)


def forecast_directly(
    model: ICFModel,
    requests: Sequence[PanelRequest],
    horizon: int,
    config: SamplerConfig,
    on_progress: ProgressCallback = int,
    with_base: bool = True,
) -> list[np.ndarray]:
    """For each request, [targets, horizon, 13 quantiles and the mean], for a `horizon` of at most 128 steps."""
    # Requests for the same targets, such as a forecast and its zero-shot control, share TimesFM's work.
    panels = {id(request.targets): request.targets for request in requests}
    base = run_base(model, list(panels.values()), horizon) if with_base else None
    base_starts = dict(zip(panels, np.cumsum([0, *map(len, panels.values())]), strict=False))
    results = [np.empty((len(request.targets), horizon, len(QUANTILE_LEVELS) + 1)) for request in requests]
    items = [
        (block, indices, base_starts[id(request.targets)] + indices, result)
        for request, result in zip(requests, results, strict=True)
        for block, indices in sample_blocks(request, horizon, config)
    ]
    for batch in plan_batches([item[0] for item in items], horizon):
        blocks, all_indices, base_rows, outputs = zip(*(items[index] for index in batch), strict=True)
        output = run_blocks(model, blocks, base, base_rows)
        normalized = torch.cat([output.prediction.quantiles, output.prediction.mean[..., None]], -1)
        location, values = output.location[..., None], output.scale[..., None] * normalized
        # Single precision leaves a forecast at the floor a rounding error off zero.
        values = (location + values).where((location + values).abs() > 3e-7 * location.abs(), 0).cpu().numpy()
        for result, indices, rows in zip(outputs, all_indices, values, strict=True):
            result[indices] = rows[: len(indices)]
        on_progress(sum(map(len, all_indices)))
    return results


def plan_batches(blocks: Sequence[Block], horizon: int) -> list[list[int]]:
    """Indices of blocks with like numbers of targets, since a batch is padded to its largest block."""
    batches: list[list[int]] = []
    target_count = example_count = 0
    windows: set[tuple[int, int]] = set()
    for index in sorted(range(len(blocks)), key=lambda index: -len(blocks[index].targets).bit_length()):
        block = blocks[index]
        keys = {(id(block.context.source), key) for key in np.r_[block.targets, block.examples].tolist()}
        target_count, example_count = max(target_count, len(block.targets)), max(example_count, len(block.examples))
        windows |= keys
        slots = (len(batches[-1]) + 1) * target_count if batches else 0
        is_full = slots * example_count > _BATCH_PAIRS or (len(windows) + slots) * (horizon + 24) > _BATCH_STEPS
        if not batches or is_full or 2 * len(block.targets) < target_count:
            batches.append([])
            target_count, example_count, windows = len(block.targets), len(block.examples), keys
        batches[-1].append(index)
    return batches
