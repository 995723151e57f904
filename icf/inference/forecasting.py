"""The forecasts of a format 3 checkpoint, at any horizon."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from icf.core.cleaning import compute_floors
from icf.core.distribution import Distribution
from icf.core.options import Align
from icf.core.panel import Panel
from icf.inference.batching import forecast_directly, run_base, run_blocks, sample_blocks
from icf.inference.constants import is_constant, preserve_constants
from icf.inference.interface import OWN_HISTORY, ExampleAttention, PanelRequest, Predictor, ProgressCallback
from icf.inference.rollout import extend_horizon
from icf.inference.sampler import SamplerConfig
from icf.model.config import OUTPUT_LENGTH
from icf.model.icf_model import ICFModel
from icf.model.network import MEDIAN


def forecast_panels(
    predictor: Predictor, requests: Sequence[PanelRequest], horizon: int, align: Align, on_progress: ProgressCallback
) -> list[Distribution]:
    model, config = cast(ICFModel, predictor.model), _get_sampler_config(predictor, align)
    shifts = [_compute_shifts(request) for request in requests]
    shifted = [_shift_targets(request, shift) for request, shift in zip(requests, shifts, strict=True)]
    forecasts = []
    results = forecast_directly(model, shifted, min(horizon, OUTPUT_LENGTH), config, on_progress)
    for original, request, shift, values in zip(requests, shifted, shifts, results, strict=True):
        forecast = Distribution(values[..., :-1], values[..., -1])
        if horizon > OUTPUT_LENGTH:
            forecast = _roll_out(
                model, request, forecast.apply_floors(compute_floors(request.targets)), horizon, config
            )
        if shift.any():
            forecast = Distribution(forecast.quantiles - shift[:, None, None], forecast.mean - shift[:, None])
        forecasts.append(_handle_degenerate_targets(original, forecast))
    return forecasts


def get_example_attention(predictor: Predictor, request: PanelRequest, horizon: int, align: Align) -> ExampleAttention:
    model, horizon = cast(ICFModel, predictor.model), min(horizon, OUTPUT_LENGTH)
    ((block, rows),) = sample_blocks(request, horizon, _get_sampler_config(predictor, align))
    if not block.visible.any():
        return ExampleAttention.create_empty()
    context, output = block.context, run_blocks(model, [block], run_base(model, [request.targets], horizon), [rows])
    weights, source = output.attention[0, 0].cpu().numpy(), context.source
    windows, kinds = source.unpack_keys(block.examples), np.full(len(weights), "", object)
    for kind, keys in reversed([*context.shared.items(), *context.private.items()]):
        kinds[np.isin(block.examples, keys)] = kind
    outcomes = source.panel.gather_windows(windows.series, windows.cutoffs, horizon)
    outcomes[np.arange(horizon) >= windows.outcome_lengths[:, None]] = np.nan
    forecasts = output.window_medians.cpu().numpy()[
        np.searchsorted(np.union1d(block.targets, block.examples), block.examples)
    ]
    outcomes = np.where((windows.outcome_lengths == 0)[:, None], forecasts, outcomes)
    pool_rows = np.where(windows.series == source.unpack_keys(block.targets).series, OWN_HISTORY, windows.series)
    parts = (pool_rows, windows.cutoffs, kinds.astype(str), weights / max(weights.sum(), 1e-30), outcomes)
    return ExampleAttention(*(part[weights > 0] for part in parts))


def _get_sampler_config(predictor: Predictor, align: Align) -> SamplerConfig:
    config = SamplerConfig(align=align, seed=predictor.seed)
    return config if predictor.max_examples is None else replace(config, max_examples=predictor.max_examples)


def _compute_shifts(request: PanelRequest) -> np.ndarray:
    """The network holds a non-negative history at zero, so one that may go below is moved up for the forecast."""
    targets = request.targets
    if not request.allow_negative:
        return np.zeros(len(targets))
    low, high = (reduce.reduceat(targets.values, targets.offsets) for reduce in (np.fmin, np.fmax))
    return np.where(low >= 0, np.maximum(3 * (high - low) - low, 0), 0)


def _shift_targets(request: PanelRequest, shifts: np.ndarray) -> PanelRequest:
    targets = request.targets
    if not shifts.any():
        return request
    shifted = replace(targets, values=targets.values + np.repeat(shifts, targets.lengths))
    return replace(request, targets=shifted, pool=shifted if request.pool is targets else request.pool)


def _roll_out(
    model: ICFModel, request: PanelRequest, direct: Distribution, horizon: int, config: SamplerConfig
) -> Distribution:
    """Each date apart, since a rollout passes its forecast's start, and must not see the pool's later values."""
    targets, forecast = request.targets, Distribution.create_empty(len(request.targets), horizon)
    for date in np.unique(targets.ends):
        rows, pool = np.flatnonzero(targets.ends == date), request.pool and request.pool.truncate_at(date)

        def forecast_medians(panel: Panel, steps: int, pool: Panel | None = pool) -> np.ndarray:
            # TimesFM would take most of the time, on a history that is partly a forecast.
            (values,) = forecast_directly(model, [PanelRequest(panel, pool)], steps, config, with_base=False)
            return np.maximum(values[..., MEDIAN], compute_floors(panel)[:, None])

        forecast[rows] = extend_horizon(
            direct[rows], targets.take(rows), np.full((len(rows), horizon), np.nan), forecast_medians
        )
    return forecast


def _handle_degenerate_targets(request: PanelRequest, forecast: Distribution) -> Distribution:
    """A constant keeps its value as the median, and a target with neither values nor examples has no forecast."""
    targets, pool = request.targets, request.pool or request.targets.take(np.arange(0))
    is_degenerate = is_constant(targets) | ~targets.has_values
    for date in np.unique(targets.ends[is_degenerate]):
        known, is_chosen = pool.truncate_at(date), is_degenerate & (targets.ends == date)
        known, rows = known.take(np.flatnonzero(known.has_values)), np.flatnonzero(is_chosen & targets.has_values)
        if rows.size:
            forecast[rows] = preserve_constants(forecast[rows], targets.take(rows), known)
        if not len(known):
            forecast[is_chosen & ~targets.has_values] = Distribution.create_empty(1, forecast.mean.shape[1])
    return forecast
