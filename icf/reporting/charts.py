"""Matplotlib drawing primitives. Every legend lies outside its axes, so none covers data."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from icf.core.forecast import Forecast
from icf.core.metrics import MEDIAN_INDEX
from icf.evaluation.accuracy import format_count, format_percent
from icf.evaluation.explain import Explanation
from icf.reporting import formatting
from icf.reporting.labels import prepare_label

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#7b8594"
WINDOW_COLORS = ("#009e73", "#d55e00", "#cc79a7", "#e69f00", "#7057c9")
WINDOW_DESCRIPTIONS = {
    "launch": "at the same age",
    "season": "same season, {back} back",
    "alike": "similar history, {back} back",
    "running": "running now, with its forecast",
}
ROW_HEIGHT = 2.9  # inches


@dataclass(frozen=True)
class Chart:
    """One series to draw."""

    name: str
    past: pd.Series
    future: pd.Index
    forecast: Forecast
    zero_shot: np.ndarray | None = None
    explanation: Explanation | None = None
    paths: np.ndarray | None = None  # [horizon, paths]


class NotebookFigure(Figure):
    """A figure that a notebook shows whether or not pyplot was imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := BytesIO(), format="png")
        return png.getvalue()


def create_figure(width: float, row_count: int) -> NotebookFigure:
    return NotebookFigure(figsize=(width, ROW_HEIGHT * row_count + 0.4), dpi=110, layout="constrained")


def draw_forecast_figure(charts: Sequence[Chart]) -> NotebookFigure:
    """Draw a row for each chart, with a second column if any has windows to show."""
    explanations = [
        chart.explanation if chart.explanation and len(chart.explanation.windows) else None for chart in charts
    ]
    has_windows = any(explanations)
    figure = create_figure(14 if has_windows else 9, len(charts))
    grid = figure.subplots(len(charts), 1 + has_windows, squeeze=False, width_ratios=[5, 4] if has_windows else None)
    for axes, chart, explanation in zip(grid, charts, explanations, strict=True):
        if chart.paths is not None:
            for path in chart.paths.T:
                draw_line(axes[0], chart.future, path, color=GREY, lw=0.6, alpha=0.6, label="sample paths")
        past = chart.past.tail(max(4 * len(chart.future), 60))
        draw_forecast(axes[0], past, chart.future, chart.forecast, chart.zero_shot)
        set_title(axes[0], chart.name)
        if explanation:
            draw_windows(axes[1], explanation)
        elif has_windows:
            axes[1].set_axis_off()
    add_legend(figure, list(grid[:, 0]))
    return figure


def draw_forecast(
    axes: Axes, past: pd.Series, future: pd.Index, forecast: Forecast, zero_shot: np.ndarray | None = None
) -> None:
    """Draw one series: `past` by time with NaN in its gaps, and the median without examples, if that was run."""
    if past.notna().any():
        draw_line(axes, past.index, past.to_numpy(float), color="black", lw=1.2, label="history")
    if band := formatting.format_band_name(forecast.levels):
        draw_band(axes, future, forecast.quantiles[:, 0], forecast.quantiles[:, -1], band)
    else:
        for level, values in zip(forecast.levels, forecast.quantiles.T, strict=True):
            draw_line(axes, future, values, color=BLUE, lw=0.8, ls="-.", label=formatting.format_quantile_name(level))
    draw_line(axes, future, forecast.median, color=BLUE, lw=1.8, label="median")
    if not np.array_equal(forecast.mean, forecast.median):
        draw_line(axes, future, forecast.mean, color=BLUE, lw=1.4, ls=":", label="mean")
    if zero_shot is not None:
        draw_line(axes, future, zero_shot, color=ORANGE, lw=1.2, ls="--", label="median without examples")
    format_axes(axes, future)


def draw_windows(axes: Axes, explanation: Explanation) -> None:
    """Draw the windows that the target attended to most, and what followed them, aligned at their forecast origins."""
    horizon, windows = len(explanation.forecast), explanation.windows.head(len(WINDOW_COLORS))
    traces = explanation.traces.head(len(windows))
    traces = traces.loc[:, (traces.columns >= -max(2 * horizon, 24)) & (traces.columns < horizon)]
    steps = traces.columns.to_numpy(int)
    step_unit = formatting.infer_step_unit(explanation.past.index.append(explanation.forecast.index))
    lines, labels = [], []
    for window, values, color in zip(windows.itertuples(), traces.to_numpy(float), WINDOW_COLORS, strict=False):
        draw_line(axes, steps[steps < 0], values[steps < 0], color=color, lw=1, alpha=0.55)
        # From the last step before the origin, so that each outcome is joined to its history.
        style = "--" if window.kind == "running" else "-"
        lines.append(draw_line(axes, steps[steps >= -1], values[steps >= -1], color=color, lw=1.4, ls=style))
        name, font = prepare_label(window.series, 28)
        duration = format_count(round(np.nan_to_num(window.steps_back)), step_unit)
        kind = WINDOW_DESCRIPTIONS.get(window.kind, "{back} back").format(back=duration)
        labels.append((f"{name} ({format_percent(window.weight)})\n{kind}", font))
    past = explanation.past.to_numpy(float)[min(steps.min(initial=0), -1) :]
    draw_line(axes, np.arange(-len(past), 0), past, color="black", lw=1.8)
    draw_line(axes, np.arange(horizon), explanation.quantiles[:, MEDIAN_INDEX], color=BLUE, lw=2.2)
    axes.axvline(-0.5, color=GREY, lw=0.8)
    axes.set_title("Windows it attended to, and what followed", loc="left", fontsize=10)
    axes.set_xlabel(f"{step_unit}s from the forecast origin, at this series' level", fontsize=8)
    format_axes(axes, pd.Index(steps))
    legend = axes.legend(
        lines,
        ["window"] * len(lines),
        loc="upper left",
        bbox_to_anchor=(1, 1.05),
        frameon=False,
        fontsize=8,
        title="Share of attention",
        title_fontsize=8,
        alignment="left",
    )
    # Set afterwards, since a legend drops a label that begins with an underscore.
    for text, (label, font) in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **font)


def draw_line(axes: Axes, times: Any, values: np.ndarray, **style: Any) -> Artist:
    """Draw a line that breaks at NaN. Isolated values get a marker, and so do all values of a very short line."""
    is_finite = np.isfinite(values)
    padded = np.pad(is_finite, 1)
    has_marker = is_finite if len(values) < 4 else is_finite & ~padded[:-2] & ~padded[2:]
    markers = {"marker": ".", "markevery": has_marker.tolist()} if has_marker.any() else {}
    return axes.plot(formatting.convert_periods(times), values, **markers, **style)[0]


def draw_band(axes: Axes, times: pd.Index, low: np.ndarray, high: np.ndarray, label: str) -> None:
    if len(times) == 1:
        axes.vlines(formatting.convert_periods(times), low, high, color=BLUE, alpha=0.2, lw=8, label=label)
    else:
        axes.fill_between(formatting.convert_periods(times), low, high, color=BLUE, alpha=0.18, lw=0, label=label)


def format_axes(axes: Axes, times: pd.Index) -> None:
    """Label the x axis with dates or integers, and the y axis with full values and no offset."""
    if isinstance(timestamps := formatting.convert_periods(times), pd.DatetimeIndex):
        locator = dates.AutoDateLocator(timestamps.tz, minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, timestamps.tz))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True))
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-5, 10))
    axes.spines[["top", "right"]].set_visible(False)


def set_title(axes: Axes, name: object, width: int = 56) -> None:
    text, font = prepare_label(name, width)
    axes.set_title(text, loc="left", fontsize=11, **font)


def add_legend(figure: Figure, all_axes: Sequence[Axes]) -> None:
    """Add one legend for `all_axes`, below them."""
    entries = {
        label: handle for axes in all_axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside lower left", ncols=min(len(entries), 5), frameon=False, fontsize=9
    )
