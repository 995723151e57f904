"""Explaining a forecast: what the examples changed, which of them mattered, and which part of the history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from icf.core.distribution import Distribution
from icf.core.panel import Panel
from icf.core.renderers import plot_result, render_html
from icf.evaluation.effects import Decomposition, decompose_forecast
from icf.inference.interface import OWN_HISTORY, ExampleAttention, PanelRequest, Predictor
from icf.io.table import Table
from icf.pipeline.effects import TargetGroup, remove_effects
from icf.pipeline.request import ForecastRequest
from icf.predictor import forecast_panels, get_example_attention

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SEGMENT_COUNT = 8  # of the history, masked in turn
MAX_WINDOWS = 10
MIN_TRACE_HISTORY = 32  # steps before a window's cutoff, if the target has so many
LEVEL_STEPS = 4  # before the cutoff, on which a trace is scaled to the target's level

type PredictMedians = Callable[[Sequence[PanelRequest]], np.ndarray]  # [targets of all requests, horizon]


@dataclass(frozen=True)
class Explanation:
    """An effect is the mean absolute change in the median, in the series' units, when an input is removed."""

    name: str
    forecast: pd.DataFrame  # a row for each step: in_context, zero_shot, difference
    examples: pd.DataFrame  # a row for each related series, largest effect first: effect, shift
    history: pd.DataFrame  # a row for each segment of the history: start, end, effect
    past: pd.Series  # the history, by time; empty before the first value
    quantiles: np.ndarray  # [horizon, 9]
    windows: pd.DataFrame  # a row for each window, most attended first: series, kind, steps_back, weight
    traces: pd.DataFrame  # a row for each window and a column for each step from its cutoff, at the target's level
    split: Decomposition | None = None  # if the series has covariates or a calendar effect

    def plot(self) -> Figure:
        """Draw the forecast, beside the windows that it attended to and their outcomes."""
        return plot_result(self)

    def _repr_html_(self) -> str:
        return render_html(self)

    def __str__(self) -> str:
        in_context, zero_shot = self.forecast[["in_context", "zero_shot"]].mean()
        control = "and has no history of its own" if np.isnan(zero_shot) else f"and {zero_shot:.5g} without"
        lines = [f"{self.name}: the forecast averages {in_context:.5g} with examples, {control}."]
        tables = {
            "Step by step": self.forecast.dropna(axis=1),
            "Related series that moved it most (shift: what each adds on average)": self.examples,
            "Windows that it attended to (weight: share of attention)": self.windows.set_index("series"),
            "How far it moves when a segment of the history is masked": self.history.set_index(["start", "end"]),
        }
        lines += [
            f"\n{title}:\n{table.to_string(float_format='{:.5g}'.format)}"
            for title, table in tables.items()
            if len(table)
        ]
        return "\n".join([*lines, f"\n{self.split}"] if self.split else lines)


def explain_forecast(predictor: Predictor, table: Table, request: ForecastRequest, row: int, top: int) -> Explanation:
    """Explain the series `row`, naming up to `top` related series. With `top` 0, covariates are not analyzed."""
    name, horizon = request.names[row], request.horizon
    if request.is_discontinued[row]:
        raise ValueError(f"Series {name!r} is discontinued, so its forecast is 0.")
    # No other series is forecast, but all remain available to `like` and as examples.
    (group,) = remove_effects(replace(request, discontinued=frozenset(request.names) - {name}), predictor.seed)

    def forecast_variants(variants: Sequence[PanelRequest]) -> list[Distribution]:
        return forecast_panels(predictor, variants, horizon, request.align) if variants else []

    def predict_medians(variants: Sequence[PanelRequest]) -> np.ndarray:
        medians = [group.restore(baseline).median for baseline in forecast_variants(variants)]
        return np.concatenate([np.empty((0, horizon)), *medians]).clip(request.lower)

    (baseline,) = forecast_variants([group.panels])
    forecast, has_values = group.restore(baseline), request.targets.has_values[row]
    median = forecast.median[0].clip(request.lower)
    zero_shot = predict_medians([replace(group.panels, pool=None, pool_launched=None)])[0] if has_values else np.nan
    times = table.get_future_times(horizon)[row * horizon : (row + 1) * horizon].rename(table.time_column)
    past = pd.Series(request.targets[row], pd.Index(table.get_series_times(row)))
    attention = get_example_attention(predictor, group.panels, horizon, request.align)
    windows, traces = _describe_windows(group, attention, name)
    return Explanation(
        name=name,
        forecast=pd.DataFrame({"in_context": median, "zero_shot": zero_shot, "difference": median - zero_shot}, times),
        examples=_ablate_examples(predict_medians, group, name, attention, median, top),
        history=_ablate_history(predict_medians, group, name, past.index, predictor.context_length),
        past=past if has_values else past[:0],
        quantiles=forecast.deciles[0].clip(request.lower),
        windows=windows,
        traces=traces,
        split=decompose_forecast(predictor, request, group, baseline, times) if top else None,
    )


def _ablate_examples(
    predict_medians: PredictMedians,
    group: TargetGroup,
    name: str,
    attention: ExampleAttention,
    median: np.ndarray,
    top: int,
) -> pd.DataFrame:
    """Shortlist related series by attention, and forecast without each in turn."""
    is_related = attention.pool_rows != OWN_HISTORY
    weights = pd.Series(attention.weights[is_related], np.array(group.pool_names)[attention.pool_rows[is_related]])
    names = weights.groupby(level=0).sum().drop(name, errors="ignore").nlargest(2 * top).index
    shifts = median - predict_medians([_remove_from_pool(group, each) for each in names])
    effects = pd.DataFrame({"effect": np.abs(shifts).mean(1), "shift": shifts.mean(1)}, names.rename("series"))
    return effects.dropna().nlargest(top, "effect")


def _ablate_history(
    predict_medians: PredictMedians, group: TargetGroup, name: str, times: pd.Index, context_length: int
) -> pd.DataFrame:
    target = group.panels.targets
    first, stop = (int(bound[0]) for bound in target.observed_span)
    bounds = np.linspace(max(first, stop - context_length), stop, SEGMENT_COUNT + 1)
    segments, variants = [], []
    for start, end in pairwise(np.unique(bounds.round().astype(int))):
        values = target[0].copy()
        values[start:end] = np.nan
        if not np.isnan(values).all():
            segments.append((times[start], times[end - 1]))
            variants.append(values)
    effects = pd.DataFrame(segments, columns=["start", "end"]).assign(effect=0.0)
    if variants:
        targets = Panel.from_series([target[0], *variants], target.ends[0], target.seasons)
        # The series' own copy in the pool would leak the masked values.
        medians = predict_medians([replace(_remove_from_pool(group, name), targets=targets)])
        effects["effect"] = np.abs(medians[1:] - medians[0]).mean(1)
    return effects


def _remove_from_pool(group: TargetGroup, name: str) -> PanelRequest:
    panels, rows = group.panels, np.flatnonzero([each != name for each in group.pool_names])
    launched = None if panels.pool_launched is None else panels.pool_launched[rows]
    return replace(panels, pool=panels.pool and panels.pool.take(rows), pool_launched=launched)


def _describe_windows(group: TargetGroup, attention: ExampleAttention, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the most attended windows, and their values around the cutoff."""
    target, pool = group.panels.targets, group.panels.pool
    # With the target last, OWN_HISTORY (-1) indexes it.
    panel, names = target if pool is None else pool.concatenate(target), np.array([*group.pool_names, name])
    best = np.argsort(-attention.weights, kind="stable")[:MAX_WINDOWS]
    rows, cutoffs, outcomes = attention.pool_rows[best], attention.cutoffs[best], attention.outcomes[best]
    steps_back = np.round(target.ends[0] - panel.get_dates(rows, cutoffs)).astype(int)
    windows = pd.DataFrame(
        {
            "series": names[rows],
            "kind": attention.kinds[best],
            "steps_back": steps_back,
            "weight": attention.weights[best],
        }
    )
    length = int(min(target.lengths[0] * target.has_values[0], max(MIN_TRACE_HISTORY, 2 * outcomes.shape[1])))
    values = np.hstack([panel.gather_windows(rows, cutoffs - length, length), outcomes])
    traces = pd.DataFrame(values, columns=pd.RangeIndex(-length, outcomes.shape[1]))
    if not length:
        return windows, traces
    levels = traces.loc[:, -LEVEL_STEPS:-1].mean(axis=1)
    target_level = pd.Series(target[0]).dropna().tail(LEVEL_STEPS).mean()
    is_multiplicative = (levels > 0) & (target_level > 0)
    traces = traces.mul((target_level / levels).where(is_multiplicative, 1), axis=0)
    return windows, traces.add((target_level - levels).where(~is_multiplicative, 0), axis=0)
