"""The renderers of result objects. In a notebook, each shows a sentence, a plot and a few tables."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from icf.core.forecast import Forecast
from icf.core.renderers import Renderer, register_renderer
from icf.evaluation.accuracy import format_count
from icf.evaluation.backtest import Backtest
from icf.evaluation.explain import Explanation
from icf.reporting import plots
from icf.reporting.charts import NotebookFigure
from icf.reporting.html_tables import TEMPLATES, render_backtest_tables, render_table
from icf.simulation.paths import Paths

MAX_ROWS = 12
_DISPLAY_TEMPLATE = TEMPLATES.from_string(
    # The classes keep Jupyter from reading a name with dollar signs as mathematics.
    '<div class="tex2jax_ignore mathjax_ignore"><p>{{ sentence }}</p>'
    '<img src="data:image/png;base64,{{ figure }}" alt="{{ sentence }}" style="max-width: 100%">'
    '<div style="display: flex; flex-wrap: wrap; gap: 2em; align-items: start">'
    "{% for table in tables %}<div>{{ table }}</div>{% endfor %}</div></div>"
)


def render_forecast_html(forecast: Forecast) -> str:
    series_count, horizon = np.atleast_2d(forecast.median).shape
    series, steps = np.divmod(np.arange(series_count * horizon), horizon)
    columns = {"series": series} if forecast.median.ndim > 1 else {}
    columns |= {"step": steps + 1, "predictions": forecast.median.ravel()}
    columns |= {str(level): forecast.quantiles[..., index].ravel() for index, level in enumerate(forecast.levels)}
    frame = pd.DataFrame(columns | {"mean": forecast.mean.ravel()})
    sentence = f"A forecast of {series_count:,} series, {format_count(horizon, 'step')} ahead."
    return _render_display(sentence, plots.plot_forecast(forecast), [render_table(frame, "Step by step", MAX_ROWS)])


def render_backtest_html(backtest: Backtest) -> str:
    return _render_display(backtest.answer, plots.plot_backtest(backtest), render_backtest_tables(backtest))


def render_paths_html(paths: Paths) -> str:
    series_count, horizon, path_count = paths.values.shape
    head = replace(paths.take(np.arange(min(series_count, MAX_ROWS))), convert=pd.DataFrame)
    caption = f"Totals over the horizon{f' (the first {MAX_ROWS} series)' * (series_count > MAX_ROWS)}"
    sentence = (
        f"{format_count(path_count, 'sample path')} of {series_count:,} series, {format_count(horizon, 'step')} ahead."
    )
    totals = head.summary(over=horizon, quantile_levels=[*head.quantile_levels[:1], *head.quantile_levels[-1:]])
    return _render_display(sentence, plots.plot_paths(paths), [render_table(totals, caption)])


def render_explanation_html(explanation: Explanation) -> str:
    frames = {
        "Step by step": explanation.forecast.reset_index(),
        "Related series that moved it most": explanation.examples.reset_index(),
        "How far it moves when a segment of the history is masked": explanation.history,
    }
    tables = [render_table(frame, caption, MAX_ROWS) for caption, frame in frames.items() if len(frame)]
    return _render_display(str(explanation).splitlines()[0], plots.plot_explanation(explanation), tables)


def _render_display(sentence: str, figure: NotebookFigure, tables: Sequence[str]) -> str:
    return _DISPLAY_TEMPLATE.render(sentence=sentence, figure=b64encode(figure._repr_png_()).decode(), tables=tables)


register_renderer(Forecast, Renderer(plots.plot_forecast, render_forecast_html))
register_renderer(Backtest, Renderer(plots.plot_backtest, render_backtest_html))
register_renderer(Paths, Renderer(plots.plot_paths, render_paths_html))
register_renderer(Explanation, Renderer(plots.plot_explanation, render_explanation_html))
