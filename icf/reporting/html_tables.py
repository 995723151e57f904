"""HTML tables for the report and for notebooks. Jinja escapes every name in them."""

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from icf.evaluation.backtest import BASELINE, Backtest
from icf.evaluation.trials import IN_CONTEXT, ZERO_SHOT
from icf.reporting import formatting
from icf.reporting.formatting import format_percent_cell

TEMPLATES = Environment(loader=PackageLoader("icf", "reporting"), autoescape=True)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_TABLE_TEMPLATE = TEMPLATES.from_string(
    "<table><caption>{{ caption }}</caption>"
    "<thead><tr>{% for header in headers %}<th>{{ header }}</th>{% endfor %}</tr></thead><tbody>"
    "{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}</tbody></table>"
)
MAX_STEP_ROWS = 12


def render_table(frame: pd.DataFrame, caption: str, max_rows: int | None = None) -> Markup:
    if max_rows is not None and len(frame) > max_rows:
        frame, caption = frame.head(max_rows), f"{caption} (the first {max_rows} of {len(frame):,} rows)"
    row_decimals = formatting.choose_row_decimals(frame)
    rows = zip(*(_format_cells(column, row_decimals) for _, column in frame.items()), strict=True)
    return Markup(_TABLE_TEMPLATE.render(caption=caption, headers=map(formatting.format_header, frame), rows=rows))


def render_backtest_tables(backtest: Backtest) -> list[Markup]:
    baseline_name = backtest.baseline[:1].upper() + backtest.baseline[1:]
    methods = {IN_CONTEXT: "This forecast", ZERO_SHOT: "Without examples", BASELINE: baseline_name}
    scores = backtest.scores if backtest.has_examples else backtest.scores.drop(ZERO_SHOT)
    scores = scores.reindex(list(methods)).dropna(how="all").rename(methods)
    steps = backtest.by_step
    steps = steps.iloc[np.unique(np.linspace(0, len(steps) - 1, MAX_STEP_ROWS).round().astype(int))]

    def render_scores(frame: pd.DataFrame, index_name: str, caption: str, last_column: dict[str, str]) -> Markup:
        headers = {"wape": "Error", "bias": "Bias"} | last_column
        cells = frame[list(headers)].map(format_percent_cell).rename(columns=headers)
        return render_table(cells.rename_axis(index_name).reset_index(), caption)

    baseline_column = {"baseline_wape": f"Error of {backtest.baseline}"}
    return [
        _render_calibration(backtest),
        render_scores(scores, "Method", "By method", {"coverage": "Inside the 80% band"}),
        render_scores(backtest.by_level.rename(formatting.format_header), "Level", "By level", baseline_column),
        render_scores(steps, "Steps ahead", "By step", baseline_column),
    ]


def _render_calibration(backtest: Backtest) -> Markup:
    calibration = backtest.calibration
    low, high = (calibration[bound].map(format_percent_cell) for bound in ("low", "high"))
    columns = {
        "Quantile": calibration["level"].map(lambda level: f"{100 * level:.10g}%"),
        "Expected": (1 - calibration["level"]).map(format_percent_cell),
        "Exceeded": calibration["exceeded"].map(format_percent_cell),
        "95% interval": low + " to " + high,
        "Count": calibration["count"].map("{:,}".format),
    }
    subject = "outcomes" if backtest.over == 1 else "lead-time totals"
    return render_table(pd.DataFrame(columns), f"Calibration: how often {subject} exceeded each quantile")


def _format_cells(column: pd.Series, row_decimals: np.ndarray) -> list[str]:
    if column.dtype.kind == "M":
        return formatting.format_times(pd.DatetimeIndex(column))
    if column.dtype.kind != "f":
        return [str(value) for value in column]
    if formatting.is_percentage_column(column.name):
        return [format_percent_cell(value) for value in column]
    cells = zip(column, formatting.choose_column_decimals(column, row_decimals), strict=True)
    return [formatting.format_number(value, decimals) if np.isfinite(value) else "" for value, decimals in cells]
