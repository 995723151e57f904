"""From sampled contexts to the network's inputs: indices in NumPy, then features in torch, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icf.format2.features import (
    CYCLES,
    LOOKBACK,
    MAX_PATCHES,
    Contexts,
    Windows,
    compute_ewm,
    compute_pair_features,
    compute_step_features,
    compute_summary_features,
    decompose,
    forecast_seasonal_drift,
    forecast_seasonal_repeats,
    from_log_scale,
    get_last_observed,
    to_log_scale,
)
from icf.format2.heads import soft_clip
from icf.format2.sampler import LAUNCH, Context
from icf.inference.tokenization import count_tokens
from icf.model.config import PATCH_LENGTH

MAX_TARGETS = 32  # per layout row; each target in a row is also scored against the others' private examples
MAX_HISTORY = 256  # points that a window reads, besides the earlier seasons
_MIN_UNIT = 1e-200
_MAX_LEVEL = 1e3  # normalized; a higher level would cost float32 precision
_MAX_NORMALIZED = 1e4  # normalized values are clipped to this


@dataclass(frozen=True)
class Layout:
    """Contexts as indices into their values, sorted by token count. Shapes are as in `icf.format2.features`."""

    horizon: int
    values: torch.Tensor  # all series concatenated; a tensor passes between processes without a copy
    cutoffs: np.ndarray  # [n]: indices into `values`
    lengths: np.ndarray  # [n]: of the history
    known: np.ndarray  # [n]: the observed steps of the outcome
    horizons: np.ndarray  # [n]: of its context
    seasons: np.ndarray  # [n, 2]
    series: np.ndarray  # [n]
    steps_back: np.ndarray  # [n]: from the forecast origin to the cutoff
    ages: np.ndarray  # [n]
    late: np.ndarray  # [n]: whether the series began after the earliest ones
    launches: np.ndarray  # [n]
    source_windows: np.ndarray  # [n]
    fallback_scale: np.ndarray  # [n]: the scale of the pool, for a history of zeros
    allow_negative: np.ndarray  # [n]
    targets: np.ndarray  # [b, q]
    filled: np.ndarray  # [b, q]: false for padding. In order, the others are the contexts' targets.
    examples: np.ndarray  # [b, m]
    visible: np.ndarray  # [b, q, m]
    active: np.ndarray  # [b, m]: the column of the active window of each example's series, or -1
    unsorted_indices: np.ndarray  # [n]: each window's index before sorting

    def pad_targets(self, values: np.ndarray) -> np.ndarray:
        """Pad `values`, which have a row for each target, to [b, q, ...]."""
        padded = np.full((*self.filled.shape, *values.shape[1:]), np.nan)
        padded[self.filled] = values
        return padded


def count_window_tokens(lengths: np.ndarray) -> np.ndarray:
    return np.minimum(count_tokens(lengths), MAX_PATCHES)


def build_layout(contexts: Sequence[Context], horizons: Sequence[int]) -> Layout:
    parts, rows, values, windows = [], [], 0, 0
    for context, horizon in zip(contexts, horizons, strict=True):
        parts.append(_describe_windows(context, horizon, values, windows))
        rows += [
            _build_row(context, slice(index, index + MAX_TARGETS), windows)
            for index in range(0, len(context.targets), MAX_TARGETS)
        ]
        values, windows = values + len(context.panel.values), windows + len(context.cutoffs)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(count_window_tokens(columns["lengths"]), kind="stable")
    sorted_index, columns = np.argsort(order), {name: column[order] for name, column in columns.items()}
    columns["source_windows"] = np.where(columns["source_windows"] >= 0, sorted_index[columns["source_windows"]], -1)

    count, width = np.max([row[2].shape for row in rows], 0)
    targets, examples = np.zeros((len(rows), count), dtype=np.int64), np.zeros((len(rows), width), dtype=np.int64)
    filled, visible = np.zeros(targets.shape, dtype=bool), np.zeros((len(rows), count, width), dtype=bool)
    active = np.full(examples.shape, -1)
    for index, (row_targets, row_examples, row_visible, row_active) in enumerate(rows):
        targets[index, : len(row_targets)], filled[index, : len(row_targets)] = sorted_index[row_targets], True
        examples[index, : len(row_examples)] = sorted_index[row_examples]
        active[index, : len(row_examples)] = row_active
        visible[index, : len(row_targets), : len(row_examples)] = row_visible
    flat = torch.from_numpy(np.concatenate([context.panel.values for context in contexts]))
    return Layout(
        max(horizons),
        flat,
        **columns,
        targets=targets,
        filled=filled,
        examples=examples,
        visible=visible,
        active=active,
        unsorted_indices=order,
    )


def _describe_windows(context: Context, horizon: int, values: int, windows: int) -> dict[str, np.ndarray]:
    panel, series, cutoffs = context.panel, context.series, context.cutoffs
    launch_dates = panel.get_dates(series, cutoffs - context.ages)
    sizes = np.abs(panel.values[panel.offsets[series[context.shared]] + cutoffs[context.shared] - 1])
    sizes = np.sort(sizes[sizes > 0])
    known = np.minimum(panel.lengths[series] - cutoffs, horizon)
    return {
        "cutoffs": values + panel.offsets[series] + cutoffs,
        "lengths": context.lengths,
        "known": known,
        "horizons": np.full(len(cutoffs), horizon),
        "seasons": np.full((len(cutoffs), 2), panel.seasons, dtype=np.float32),
        "allow_negative": np.full(len(cutoffs), context.allow_negative),
        "series": series,
        "steps_back": context.date - panel.get_dates(series, cutoffs),
        "ages": context.ages,
        "late": launch_dates > launch_dates[context.shared].min(initial=context.date) + 2,
        "launches": context.kinds == LAUNCH,
        "source_windows": np.where(context.source_windows >= 0, context.source_windows + windows, -1),
        "fallback_scale": np.full(len(cutoffs), sizes[len(sizes) // 2] if sizes.size else 0),
    }


def _build_row(
    context: Context, target_slice: slice, windows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    targets, private = context.targets[target_slice], context.private[target_slice]
    visible = np.zeros((len(targets), len(context.cutoffs) + 1), dtype=bool)
    visible[:, context.shared] = True
    visible[np.arange(len(targets))[:, None], private] = True
    examples = np.flatnonzero(visible[:, :-1].any(0))
    series, is_active = context.series[examples], context.source_windows[examples] >= 0
    columns = np.full(len(context.panel), -1)
    columns[series[is_active]] = np.flatnonzero(is_active)
    is_target_itself = is_active & (series == context.series[targets, None])
    return targets + windows, examples + windows, visible[:, examples] & ~is_target_itself, columns[series]


@dataclass(frozen=True)
class PackedBatch:
    contexts: Contexts
    center: Tensor  # [n, 1], float64: value = center + unit * normalized value
    unit: Tensor

    def normalize(self, values: np.ndarray) -> Tensor:
        """Normalize `values` [b, q, ...]. Those of a target with no unit become NaN."""
        center, unit = self._get_target_scales(values.ndim)
        normalized = ((torch.as_tensor(values, device=unit.device) - center) / unit).clamp(
            -_MAX_NORMALIZED, _MAX_NORMALIZED
        )
        return normalized.where(unit > _MIN_UNIT, torch.nan).float().to(self.contexts.targets.device)

    def denormalize(self, values: Tensor) -> np.ndarray:
        center, unit = self._get_target_scales(values.ndim)
        offsets = unit * (unit > _MIN_UNIT) * values.to(unit.device)
        # float32 rounding leaves a forecast at the floor slightly off zero.
        return (center + offsets).where((center + offsets).abs() > 2e-7 * center.abs(), 0).cpu().numpy()

    def _get_target_scales(self, axes: int) -> tuple[Tensor, Tensor]:
        targets = self.contexts.targets.to(self.unit.device)
        shape = (*targets.shape, *[1] * (axes - 2))
        return self.center[targets].view(shape), self.unit[targets].view(shape)


@torch.no_grad()
def pack_layout(layout: Layout, device: torch.device, with_classical: bool = True) -> PackedBatch:
    """Compute the network's inputs. `with_classical=False` is the ablation: no trends, and only one candidate."""
    if device.type == "mps":  # MPS has no float64
        packed = pack_layout(layout, torch.device("cpu"), with_classical)
        return replace(packed, contexts=_move_to_device(packed.contexts, device))
    with torch.autocast(device.type, enabled=False):
        tensors = {name: torch.as_tensor(value).to(device) for name, value in vars(layout).items() if name != "horizon"}
        cutoffs, lengths = tensors["cutoffs"][:, None], tensors["lengths"][:, None]
        values = F.pad(tensors["values"], (0, 1), value=torch.nan)

        def gather_values(offsets: Tensor) -> Tensor:
            """Return the values [n, k] at `offsets` from each cutoff; NaN outside the window."""
            return values[(cutoffs + offsets).where((offsets >= -lengths) & (offsets < tensors["known"][:, None]), -1)]

        width = int(np.clip(-(-layout.lengths.max() // PATCH_LENGTH) * PATCH_LENGTH, 2 * PATCH_LENGTH, MAX_HISTORY))
        raw = gather_values(torch.arange(-width, 0, device=device))
        short, long = tensors["seasons"].split(1, 1)
        earlier = [gather_values(_get_seasonal_offsets(season, short, layout.horizon)) for season in (short, long)]
        # A history of zeros takes its unit from earlier years, or else from the pool.
        earlier_scale = earlier[1].abs().nan_to_num().amax(1, keepdim=True) / 4
        center, unit, level, positive = _estimate_scales(
            raw,
            earlier_scale.where(earlier_scale > 0, tensors["fallback_scale"][:, None]),
            tensors["allow_negative"][:, None],
        )

        def normalize(raw_values: Tensor) -> Tensor:
            return ((raw_values - center) / unit).clamp(-_MAX_NORMALIZED, _MAX_NORMALIZED).float()

        history, steps = normalize(raw), layout.horizon
        earlier = [normalize(part).unflatten(1, (CYCLES, -1)) for part in earlier]
        floor = (-center / unit).clamp(min=-_MAX_NORMALIZED).where(positive, -_MAX_NORMALIZED).float()
        decomposition = decompose(history, level, short if with_classical else torch.ones_like(short), steps)
        changes = F.pad(torch.stack([history, decomposition.adjusted[0]]).diff(), (1, 0), value=torch.nan)
        count = (history == history).sum(1, keepdim=True).float()
        noise = compute_ewm(changes.abs(), 24).mean(0) + 0.01 + 1 / count.square()
        anchors = torch.cat([get_last_observed(history), compute_ewm(history, 2, 12)], 1)

        repeats, reliabilities = zip(
            *(forecast_seasonal_repeats(history, part, level) for part in earlier), strict=True
        )
        lowest = history.nan_to_num(_MAX_NORMALIZED).amin(1, keepdim=True)
        median = history[:, -15:].nanmedian(1, keepdim=True).values
        log_history = to_log_scale(history, level)
        levels = [anchors, compute_ewm(history, 40, 400), median, lowest, floor.where(floor > -30, lowest)]
        levels.append(history[:, -2 * PATCH_LENGTH :].nanmedian(1, keepdim=True).values)
        levels.append(from_log_scale(compute_ewm(log_history, 12, 150), level))
        flat = torch.cat(levels, 1)[:, None].expand(-1, steps, -1)
        forecasts = torch.cat(
            [decomposition.forecasts, flat, *repeats, forecast_seasonal_drift(decomposition, earlier[1], level)], -1
        )
        forecasts = forecasts.where(forecasts == forecasts, forecasts[..., :1]).clamp(-_MAX_NORMALIZED, _MAX_NORMALIZED)

        counts, tokens = count_window_tokens(layout.lengths), MAX_PATCHES * PATCH_LENGTH
        token_windows = np.repeat(np.arange(len(counts)), counts)
        last_tokens = np.cumsum(counts) - 1
        positions = torch.as_tensor(last_tokens[token_windows] - np.arange(len(token_windows)), device=device)
        channels = torch.stack([history, (history == history).float(), *(changes / noise)])[..., -tokens:]
        patches = channels.unflatten(-1, (-1, PATCH_LENGTH))
        patches = patches[:, torch.as_tensor(token_windows, device=device), -1 - positions]
        source_windows = tensors["source_windows"]
        windows = Windows(
            patches=soft_clip(patches.transpose(0, 1).flatten(1).nan_to_num(), 4),
            positions=positions,
            last_tokens=torch.as_tensor(last_tokens, device=device),
            token_counts=counts.tolist(),
            summary=compute_summary_features(
                raw, history, changes, decomposition, noise, level, positive, count, tensors["seasons"]
            ),
            step_features=compute_step_features(decomposition, reliabilities, noise, level, short),
            forecasts=forecasts if with_classical else forecasts[..., :1].expand_as(forecasts),
            slopes=decomposition.slopes * with_classical,
            growths=decomposition.growths * with_classical,
            anchors=anchors,
            points=count,
            short_season=short,
            long_season=long,
            rate=compute_ewm(history, 40),
            zeros=compute_ewm((raw == 0) + 0 * history, 40),
            missed_sales=_count_missed_sales(raw),
            noise=noise,
            recent_deviation=compute_ewm((history - anchors[:, 2:]).abs()[:, -PATCH_LENGTH:], 400) + 0.3 * noise,
            floor=floor,
            level=level,
            log_size=(level * unit).log().float(),
            outcome=normalize(gather_values(torch.arange(steps, device=device))),
            horizons=tensors["horizons"][:, None],
            source_windows=source_windows,
            source_scale=(unit[source_windows] / unit).clamp(max=_MAX_NORMALIZED).float(),
            source_shift=((center[source_windows] - center) / unit).clamp(-_MAX_NORMALIZED, _MAX_NORMALIZED).float(),
        )
        pair_features = compute_pair_features(log_history, windows, tensors)
        return PackedBatch(
            Contexts(windows, tensors["targets"], tensors["examples"], tensors["visible"], pair_features), center, unit
        )


def _move_to_device(inputs: Any, device: torch.device) -> Any:
    if is_dataclass(inputs) and not isinstance(inputs, type):
        return replace(inputs, **{name: _move_to_device(part, device) for name, part in vars(inputs).items()})
    return inputs.to(device) if isinstance(inputs, Tensor) else inputs


def _estimate_scales(
    raw: Tensor, fallback_scale: Tensor, allow_negative: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each window's center and unit, its level in that unit, and whether it has a floor at zero."""
    last, count = get_last_observed(raw), (raw == raw).sum(1, keepdim=True)
    center, slow_mean = (last + compute_ewm(raw - last, 4, 48)).split(1, 1)
    magnitude, recent_deviation = compute_ewm(raw.abs(), 48), compute_ewm((raw - slow_mean).abs(), 48)
    # Few points cannot estimate the deviation, so the magnitude is added, with a weight that decays with their count.
    prior_deviation = magnitude.minimum(_MAX_LEVEL * recent_deviation) * 0.3 ** count.double()
    unit = (recent_deviation + prior_deviation).where(recent_deviation > 0, 0.3 * magnitude / count.clamp(1, 10))
    unit = unit.where(unit > 0, fallback_scale).clamp(min=_MIN_UNIT)
    lowest = raw.nan_to_num(torch.inf).amin(1, keepdim=True)
    # The log scale needs an offset for zeros, which must not distort a series that has none.
    level = (center / unit + (0.2 * magnitude / unit + 0.05).where(lowest == 0, 1e-6)).clamp(max=_MAX_LEVEL)
    positive = (lowest >= 0) & ~allow_negative
    return center, unit, level.where(positive, 30 + (center - lowest) / unit).float(), positive


def _count_missed_sales(raw: Tensor) -> Tensor:
    sales, zeros = (raw.abs() > 0).flip(1).cumsum(1), (raw == 0).flip(1)
    steps_since_sale = (zeros & (sales == 0)).sum(1, keepdim=True)
    return (
        steps_since_sale * sales[:, -1:] / (zeros.sum(1, keepdim=True) + sales[:, -1:] - steps_since_sale).clamp(min=1)
    )


def _get_seasonal_offsets(season: Tensor, short: Tensor, steps: int) -> Tensor:
    """Return the offsets from the cutoff to the same phase of each earlier season, for the steps around it."""
    around = torch.arange(-LOOKBACK, steps, device=season.device)
    cycles_back = (around.clamp(min=0) // season.round())[:, None] + torch.arange(1, CYCLES + 1, device=season.device)[
        :, None
    ]
    lags = cycles_back * season[..., None]
    lags = ((lags / short[..., None]).round() * short[..., None]).where((season > short)[..., None], lags)
    return (around - lags.round().long()).flatten(1)
