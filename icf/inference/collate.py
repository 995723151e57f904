"""From sampled contexts to the network's tensors. Training and inference both collate through here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from icf.inference.sampler import NO_WINDOW, Context, Source, Windows
from icf.model.config import PATCH_LENGTH
from icf.model.windows import MAX_HISTORY, MAX_TOKENS, Batch


class Block(NamedTuple):
    """Some of a context's targets with their examples: one index of a batch's first axis."""

    context: Context
    targets: np.ndarray  # [q] keys
    examples: np.ndarray  # [m] keys, sorted
    visible: np.ndarray  # [q, m]


def build_block(context: Context, rows: slice) -> Block:
    targets = context.targets[rows]
    shared = np.concatenate([targets[:0], *context.shared.values()])
    private = np.hstack([np.full((len(targets), 1), NO_WINDOW), *(keys[rows] for keys in context.private.values())])
    examples = np.union1d(shared, private)
    visible = np.zeros((len(targets), len(examples)), dtype=bool)
    visible[:, np.searchsorted(examples, shared)] = True
    visible[np.arange(len(targets))[:, None], np.searchsorted(examples, private)] = True
    examples, visible = examples[1:], visible[:, 1:]  # the first is NO_WINDOW
    own, others = context.source.unpack_keys(targets), context.source.unpack_keys(examples)
    is_itself = (own.series[:, None] == others.series) & (others.outcome_lengths == 0)
    return Block(context, targets, examples, visible & ~is_itself)


def collate_blocks(blocks: Sequence[Block], token_count: int = 0) -> tuple[Batch, np.ndarray]:
    """Also each window's number of values after its cutoff, which only a training loss may read.

    Blocks of one source share their windows. Empty windows pad the batch to `token_count` tokens.
    """
    groups: dict[tuple[Source, tuple[float, float], int], list[int]] = {}
    for index, block in enumerate(blocks):
        groups.setdefault((block.context.source, block.context.seasons, block.context.horizon), []).append(index)
    shape = (
        len(blocks),
        max(len(block.targets) for block in blocks),
        max(1, *(len(block.examples) for block in blocks)),
    )
    targets, examples = np.zeros(shape[:2], np.int64), np.zeros(shape[::2], np.int64)
    visible, running_columns = np.zeros(shape, bool), np.full(shape[::2], -1)
    tables, values, window_count, value_count = [], [np.zeros(1)], 0, 1
    for (source, seasons, horizon), indices in groups.items():
        keys = np.unique(np.concatenate([part for index in indices for part in blocks[index][1:3]]))
        windows = source.unpack_keys(keys)
        for index in indices:
            _, own, others, mask = blocks[index]
            rows = np.searchsorted(keys, others)
            targets[index] = window_count + np.resize(np.searchsorted(keys, own), shape[1])
            examples[index, : len(others)] = window_count + rows
            visible[index, : len(own), : len(others)] = mask
            series, is_running = windows.series[rows], windows.outcome_lengths[rows] == 0
            matches = (series[:, None] == series[is_running]) * (1 + np.flatnonzero(is_running))
            running_columns[index, : len(others)] = matches.max(1, initial=0) - 1
        used, inverse = np.unique(windows.series, return_inverse=True)
        panel = source.panel.take(used)
        columns = _describe_windows(source, windows)
        columns["cutoffs"] = value_count + panel.offsets[inverse] + windows.cutoffs
        columns["seasons"] = np.full((len(keys), 2), seasons, np.float32)
        columns["horizons"] = np.full(len(keys), horizon)
        tables.append(columns)
        values.append(panel.values)
        window_count, value_count = window_count + len(keys), value_count + len(panel.values)

    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    max_tokens = max(-(-int(columns["history_lengths"].max()) // PATCH_LENGTH), 2)
    if (missing := token_count - columns["token_counts"].sum()) > 0:
        max_tokens, count = max(max_tokens, MAX_TOKENS), -(-missing // MAX_TOKENS)
        defaults = {"seasons": 1, "horizons": 1, "token_counts": np.diff(np.linspace(0, missing, count + 1).round())}
        for name, column in columns.items():
            padding = np.full((count, *column.shape[1:]), defaults.get(name, 0), column.dtype)
            columns[name] = np.concatenate([column, padding])
    future_lengths = columns.pop("future_lengths")
    columns |= {"values": np.concatenate(values), "targets": targets, "examples": examples}
    columns |= {"visible": visible, "running_columns": running_columns}
    batch = Batch(
        **{name: torch.from_numpy(column) for name, column in columns.items()},
        token_count=int(columns["token_counts"].sum()),
        history_width=max_tokens * PATCH_LENGTH,
        horizon=int(columns["horizons"].max()),
    )
    return batch, future_lengths


def _describe_windows(source: Source, windows: Windows) -> dict[str, np.ndarray]:
    panel, series, cutoffs, pool = source.panel, windows.series, windows.cutoffs, np.arange(source.pool_size or 0)
    launches = np.minimum(source.first_sales[series], cutoffs)
    is_launched = (
        panel.get_dates(series, launches) > panel.get_dates(pool, source.first_values[pool]).min(initial=np.inf) + 2
    )
    if source.pool_launched is not None:
        is_launched = np.append(source.pool_launched, True)[np.minimum(series, len(pool))]
    return {
        "history_lengths": windows.history_lengths,
        "outcome_lengths": windows.outcome_lengths,
        "token_counts": windows.token_counts,
        "series": series,
        "dates": panel.get_dates(series, cutoffs).astype(np.float64),
        "ages": np.minimum(cutoffs - launches, MAX_HISTORY),
        "is_launched": is_launched,
        "future_lengths": panel.lengths[series] - cutoffs,
    }
