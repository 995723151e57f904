"""The HTML report: one self-contained page that holds the data and draws one chart at a time."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from icf.core.forecast import Forecast
from icf.core.panel import Column
from icf.evaluation.accuracy import format_count, format_percent
from icf.reporting import formatting
from icf.reporting.html_tables import TEMPLATES, render_backtest_tables
from icf.reporting.summary import ForecastResults, ForecastSummary

MAX_SERIES = 20_000
MAX_ROWS = 2_000_000  # series times steps; a browser cannot parse much more
MAX_BACKTEST_SERIES = 500
MAX_PLAN_COLUMNS = 8
HISTORY_VALUE_BUDGET = 500_000  # shared among the rows, beyond the recent history that each one gets
MIN_TESTED_SHARE = 0.9  # of a total's series, below which the list marks its error as partial
TICK_INTERVALS = {
    "hour": (1, 2, 3, 6, 12, 24),
    "day": (1, 2, 7),
    "week": (1, 2, 4, 13),
    "month": (1, 2, 3, 6, 12),
    "quarter": (1, 2, 4),
}


def check_report_size(series_count: int, horizon: int = 1) -> None:
    if series_count > MAX_SERIES or series_count * horizon > MAX_ROWS:
        raise ValueError(
            f"A report holds at most {MAX_SERIES:,} series and {MAX_ROWS:,} forecast rows, not {series_count:,} and "
            f"{series_count * horizon:,}. Make one for each part of the table."
        )


def select_backtest_rows(forecast: Forecast) -> np.ndarray:
    """The series to backtest: the largest, which readers open first, and as many others at random."""
    by_size = np.argsort(-np.abs(forecast.mean).sum(1), kind="stable")
    np.random.default_rng(0).shuffle(by_size[MAX_BACKTEST_SERIES // 2 :])
    return np.sort(by_size[:MAX_BACKTEST_SERIES])


def write_report(results: ForecastResults, path: Path) -> None:
    summary = ForecastSummary(results)
    backtest = summary.backtest
    assets = {
        "plotly": files("plotly") / "package_data" / "plotly.min.js",
        "script": files("icf.reporting") / "report.js",
        "style": files("icf.reporting") / "report.css",
    }
    page = TEMPLATES.get_template("report.html").stream(
        title=results.title,
        summary=summary,
        trust=backtest.trust if backtest else "untested",
        error_scope=_describe_error_scope(summary),
        has_examples=results.control is not None,
        answer=backtest and backtest.answer.removeprefix(backtest.verdict).strip(),
        tables=render_backtest_tables(backtest) if backtest else [],
        data=_build_page_data(summary),
        **{name: file.read_text(encoding="utf-8") for name, file in assets.items()},
    )
    page.dump(str(path), encoding="utf-8")


def _build_page_data(summary: ForecastSummary) -> dict[str, Any]:
    visible_history = max(3 * summary.horizon, 36)
    max_history = max(visible_history, min(HISTORY_VALUE_BUDGET // len(summary.rows), 10_000))
    axis_indices, axes = _build_axes(summary, np.minimum(summary.history.lengths, max_history))
    parts = (_build_row_texts(summary), _build_row_numbers(summary, max_history), _build_row_plans(summary))
    rows = [
        {"axis": axis, **texts, **numbers, **plans}
        for axis, texts, numbers, plans in zip(axis_indices.tolist(), *parts, strict=True)
    ]
    key_columns, is_additive = list(summary.levels[-1].columns), summary.is_additive
    return {
        "rows": rows,
        "axes": axes,
        "levels": [
            {"name": level.name, "columns": [key_columns.index(column) for column in level.columns]}
            for level in summary.levels
        ],
        "horizon": int(summary.horizon),
        "visibleHistory": int(visible_history),
        "tickIntervals": TICK_INTERVALS.get(summary.step_unit, (1, 2, 5, 10)),
        "timeName": formatting.format_header(summary.table.time_column),
        "valueName": "Total" if is_additive.all() else "Total or average" if is_additive.any() else "Average",
        "quantileNames": [formatting.format_quantile_name(level) for level in summary.results.forecast.levels],
        "band": summary.band_name,
        "comparison": summary.comparison_name,
        "tested": summary.backtest is not None,
        "maxDecimals": formatting.MAX_DECIMALS,
    }


def _build_axes(summary: ForecastSummary, history_lengths: np.ndarray) -> tuple[np.ndarray, list[list[str]]]:
    """Each row's axis index, and each axis' labels. Rows that end on one date share the labels of the longest."""
    axis_indices = pd.factorize(summary.table.panel.ends[summary.longest_member])[0]
    longest = pd.Series(history_lengths).groupby(axis_indices).idxmax().to_numpy()
    labels = formatting.format_times(summary.get_times(summary.longest_member[longest], history_lengths[longest]))
    counts = history_lengths[longest] + summary.horizon
    return axis_indices, [labels[stop - count : stop] for stop, count in zip(np.cumsum(counts), counts, strict=True)]


def _build_row_texts(summary: ForecastSummary) -> list[dict[str, Any]]:
    all_labels = pd.concat([level.labels.astype(object) for level in summary.levels], ignore_index=True)
    codes = np.stack([pd.factorize(all_labels[column])[0] for column in summary.levels[-1].columns], axis=1)
    labels = [words for level in summary.levels for words in level.labels.to_numpy(object).astype(str).tolist()]
    texts, used_keys = [], set()
    for row in summary.rows.itertuples():
        key = f"{summary.levels[row.level].name}: {row.name}" if row.Index < summary.total_count else row.name
        while key in used_keys:
            key += "'"
        used_keys.add(key)
        error_text = formatting.format_percent_cell(row.wape) or "all zero"
        texts.append(
            {
                "key": key,
                "name": row.name,
                "labels": labels[row.Index],
                "level": row.level,
                "codes": codes[row.Index].tolist(),
                "seriesCount": row.series_count,
                "additive": row.is_additive,
                "tested": row.tested_count > 0,
                "partlyTested": 0 < row.tested_count < MIN_TESTED_SHARE * row.series_count,
                "flags": row.flags,
                "sentence": summary.describe_row(row),
                "backtestText": _describe_backtest(summary, row),
                "changeText": formatting.format_percent_cell(row.change, signed=True),
                "errorText": error_text if row.tested_count else "not tested",
            }
        )
    return texts


def _build_row_numbers(summary: ForecastSummary, max_history: int) -> list[dict[str, Any]]:
    history, quantiles, control = summary.history.tail(max_history), summary.quantiles[0], summary.results.control
    previous = summary.get_previous_values(summary.history, summary.lag)
    zero_shot = summary.members @ control.mean if control is not None else np.full_like(summary.mean, np.nan)
    numbers = []
    for index, row in enumerate(summary.rows.itertuples()):
        is_total = index < summary.total_count
        curves = {
            "mean": summary.mean[index],
            "median": quantiles[index, :, 0],
            "quantiles": quantiles[index, :, 1:].T,
            "previous": previous[index],
            "zeroShot": zero_shot[index],
            "partialHistory": summary.partial_histories[index][-max_history:] if is_total else np.empty(0),
        }
        scalars = {
            "value": row.value,
            "difference": row.difference,
            "change": row.change,
            "error": row.wape,
            "priority": max(abs(row.value), np.nan_to_num(abs(row.previous))),
            "exampleEffect": row.value - zero_shot[index].sum() / (1 if row.is_additive else summary.horizon),
        }
        numbers.append(
            {
                "decimals": row.decimals,
                "history": _round_values(history[index], row.decimals),
                **{name: _round_values(each, row.decimals) for name, each in curves.items() if np.isfinite(each).any()},
                **dict(zip(scalars, _round_values(np.array(list(scalars.values())), row.decimals), strict=True)),
            }
        )
    return numbers


def _round_values(values: np.ndarray, decimals: int) -> list[Any]:
    """Round well past the displayed decimals, which halves the page's size."""
    return formatting.to_nullable_list(values.round(min(decimals + 4, 300)))


def _build_row_plans(summary: ForecastSummary) -> list[dict[str, Any]]:
    """Each series' planned values and the steps at which they are unusual; for a total, how many of its series' are."""
    if not summary.plan_columns:
        return [{"plan": []}] * len(summary.rows)
    columns = {
        formatting.format_header(name): _read_plan(summary, column)
        for name, column in list(summary.plan_columns.items())[:MAX_PLAN_COLUMNS]
    }
    is_unusual = np.any([mask for _, mask in columns.values()], axis=0)
    plans = [
        [("Series with an unusual plan", counts.astype(str).tolist())]
        for counts in (summary.members[: summary.total_count] @ is_unusual).astype(int)
    ]
    plans += [[(name, cells[row].tolist()) for name, (cells, _) in columns.items()] for row in range(len(is_unusual))]
    masks = summary.members @ is_unusual > 0
    return [{"plan": plan, "plannedSteps": mask.tolist()} for plan, mask in zip(plans, masks, strict=True)]


def _read_plan(summary: ForecastSummary, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The planned values [series, horizon] as text, and where they differ from what most recent steps had."""
    panel, recent_length = summary.table.panel, 60
    values = column.values if column.labels is None else np.nan_to_num(column.values, nan=-1)
    window = panel.wrap_covariate(values).gather_windows(
        np.arange(len(panel)), panel.lengths - recent_length, recent_length + summary.horizon
    )
    recent, planned = pd.DataFrame(window[:, :recent_length]), window[:, recent_length:]
    baseline = recent.median(axis=1)
    baseline = baseline.where(2 * recent.eq(baseline, axis=0).sum(axis=1) > recent.count(axis=1))
    codes, distinct = pd.factorize(planned.ravel())
    if column.labels is None:
        decimals = next((count for count in range(6) if np.allclose(distinct.round(count), distinct, 0, 1e-9)), 6)
        texts = [formatting.format_number(value, decimals) for value in distinct]
    else:
        texts = [column.labels[int(code)] if code >= 0 else "" for code in distinct]
    cells = np.array([*texts, ""], dtype=object)[codes].reshape(planned.shape)
    return cells, np.abs(planned - baseline.to_numpy()[:, None]) > 0


def _describe_error_scope(summary: ForecastSummary) -> str | None:
    """Tell the verdict's error, which is by series, from that of the total, which stands next to it."""
    rows = summary.rows[: summary.total_count]
    if (rows := rows[(rows["level"] == 0) & rows["wape"].notna() & (rows["tested_count"] > 1)]).empty:
        return None
    errors = ", ".join(format_percent(row.wape) + f" ({row.name})" * (len(rows) > 1) for row in rows.itertuples())
    return f"That error is measured series by series. For their total, in which errors partly cancel, it was {errors}."


def _describe_backtest(summary: ForecastSummary, row: Any) -> str:
    if not row.tested_count:
        return "This was not tested on its past."
    if np.isnan(row.wape):
        return "It was zero throughout the test, so it has no error in per cent."
    subject = "this total" if row.Index < summary.total_count else "the forecast"
    if row.tested_count < row.series_count:
        subject = f"the total of {row.tested_count:,} of these {row.series_count:,} series"
    text = f"Tested on its past, {subject} was off by {format_percent(row.wape)}"
    if np.isnan(row.baseline_wape):
        return f"{text}."
    text += f", and {row.baseline} by {format_percent(row.baseline_wape)}."
    if row.steps_ahead > 0:
        text += f" The forecast did better up to {format_count(int(row.steps_ahead), summary.step_unit)} ahead."
    return text
