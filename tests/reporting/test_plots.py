import subprocess
import sys
import warnings
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series
from icf.core.metrics import NORMAL_DECILES
from icf.evaluation.explain import Explanation
from icf.reporting import labels
from icf.reporting.plots import plot, plot_results

NAMES = ["$\\oops$", "Very long product name " * 9 + "A", "_hidden", "東京店"]


@pytest.fixture
def explanation():
    past, future = np.split(pd.date_range("2022-01-01", periods=30, freq="MS", name="timestamp"), [24])
    steps = np.arange(-12, 6)
    return Explanation(
        name="<b>kettle</b>",
        forecast=pd.DataFrame({"in_context": 90.0, "zero_shot": 120.0, "difference": -30.0}, future),
        examples=pd.DataFrame({"effect": [3.0], "shift": [-2.0]}, pd.Index(["<i>mug</i>"], name="series")),
        history=pd.DataFrame({"start": past[:1], "end": past[-1:], "effect": 4.0}),
        past=pd.Series(100.0 + np.arange(24), past),
        quantiles=np.tile(90 + 5 * NORMAL_DECILES, (6, 1)),
        windows=pd.DataFrame(
            {
                "series": NAMES[:3],
                "kind": ["season", "launch", "running"],
                "steps_back": [12, 30, 0],
                "weight": [0.5, 0.3, 0.2],
            }
        ),
        traces=pd.DataFrame([110.0 - slope * np.abs(steps) for slope in (1, 2, 3)], columns=steps),
    )


def get_line_values(axes):
    return {line.get_label(): line.get_ydata() for line in axes.lines}


def assert_readable(figure):
    """Drawing gives no warning, every chart has room, and no legend overlaps a chart or leaves the figure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert figure._repr_png_().startswith(b"\x89PNG")
    legends = [*figure.legends, *(axes.get_legend() for axes in figure.axes if axes.get_legend())]
    assert legends
    for axes in figure.axes:
        assert axes.bbox.width > 3.5 * figure.dpi
        assert axes.bbox.height > 1.7 * figure.dpi
        for box in (legend.get_window_extent() for legend in legends):
            assert not box.overlaps(axes.bbox)
            assert figure.bbox.padded(1).count_contains(box.corners()) == 4


def test_an_explanation_draws_its_windows_and_what_followed(explanation):
    figure = explanation.plot()
    assert_readable(figure)
    windows = figure.axes[1]
    drawn = [(line.get_xdata().tolist(), line.get_ydata().tolist()) for line in windows.lines[:6]]
    for _, trace in explanation.traces.iterrows():
        for part in (trace.loc[:-1], trace.loc[-1:]):
            assert (part.index.tolist(), part.tolist()) in drawn
    entries = [text.get_text() for text in windows.get_legend().get_texts()]
    assert entries[0] == "$\\oops$ (50%)\nsame season, 12 months back"
    assert entries[2].startswith("_hidden (20%)\nrunning")
    without_windows = replace(explanation, windows=explanation.windows[:0], traces=explanation.traces[:0]).plot()
    assert len(without_windows.axes) == 1


@pytest.mark.parametrize("fonts", [True, False], ids=["installed fonts", "no fonts"])
def test_any_name_leaves_the_charts_readable(build_results, explanation, monkeypatch, fonts):
    if not fonts:
        monkeypatch.setattr(labels, "_find_font_family", lambda character: None)
    results = build_results(make_long_frame(make_seasonal_series(4), names=NAMES), 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = plot_results(results, range(4), {0: explanation, 3: explanation})
    assert_readable(figure)
    titles = [axes.get_title("left") for axes in figure.axes[::2]]
    has_font = labels._find_font_family("東") is not None
    assert titles[3] == ("東京店" if has_font else "[6771][4EAC][5E97]")
    assert len(caught) == (not has_font)
    assert titles[1].endswith("name A")


@pytest.mark.parametrize(("missing", "absent"), [("zero", 0), ("unknown", np.nan)])
def test_a_plot_shows_the_history_and_the_levels_that_were_run(build_results, missing, absent):
    df = make_long_frame([np.full(8, 7.0)], "D").drop([3, 4])
    results = build_results(df, 2, levels=[0.025, 0.975], missing=missing, examples=None)
    frame = results.table.build_forecast_frame(results.forecast)
    for figure in (plot_results(results, [0], {}), plot(frame, df, missing=missing)):
        np.testing.assert_array_equal(get_line_values(figure.axes[0])["history"], [7, 7, 7, absent, absent, 7, 7, 7])
        assert [text.get_text() for text in figure.legends[0].get_texts()] == ["history", "95% band", "median", "mean"]


def test_a_frame_is_drawn_by_its_ids(build_results, shops):
    import polars

    results = build_results(**shops, paths=True)
    frame = polars.from_pandas(results.table.build_forecast_frame(results.forecast))
    [axes] = plot(frame, shops["df"].drop(columns="region"), ("S1", "toaster")).axes
    assert get_line_values(axes)["history"][-1] == 600
    assert get_line_values(axes)["mean"] == pytest.approx([660] * 12)
    [axes] = plot(results.paths.summary(by=[], over=3)).axes
    assert get_line_values(axes)["mean"] == pytest.approx([3 * 3960] * 4, rel=0.01)
    with pytest.raises(ValueError, match="no series 'S9' to draw"):
        plot(frame, items="S9")
    with pytest.raises(ValueError, match="must be a forecast"):
        plot(shops["df"])
    with pytest.raises(ValueError, match="missing says how to read history"):
        plot(frame, missing="zero")


def test_forecasts_of_arrays_draw_their_own_history(tiny_forecaster):
    series = make_seasonal_series(3, 30)
    many, one = tiny_forecaster.predict(series, 4), tiny_forecaster.predict(series[1], 4)
    for figure, median in [(many.plot(1), many.median[1]), (one.plot(), one.median)]:
        drawn = get_line_values(figure.axes[0])
        np.testing.assert_array_equal(drawn["history"], series[1])
        np.testing.assert_array_equal(drawn["median"], median)
    assert f"<td>{one.median[0]:.1f}</td>" in one._repr_html_()


def test_paths_and_backtests_draw_what_they_hold(build_results):
    results = build_results(make_long_frame(make_seasonal_series(2)), 6, paths=True, tested=[0, 1])
    figure = results.paths.plot("s1")
    assert_readable(figure)
    np.testing.assert_array_equal(figure.axes[0].lines[3].get_ydata(), results.paths.values[1, :, 3])
    assert results.paths.total([]).plot().axes[0].get_title("left") == "Total"

    backtest = results.backtest
    figure = backtest.plot(["s1"])
    assert_readable(figure)
    errors, series = map(get_line_values, figure.axes)
    np.testing.assert_array_equal(errors["forecast"], backtest.by_step["wape"])
    tests = backtest.forecasts.query("item_id == 's1'")
    np.testing.assert_array_equal(series["forecast"], tests["predictions"])
    np.testing.assert_array_equal(series["what happened"][-6:], tests["actual"])
    assert escape(backtest.verdict.split("'")[0]) in backtest._repr_html_()


def test_names_stay_text_in_a_notebook(build_results, explanation):
    paths = build_results(make_long_frame(make_seasonal_series(1), names=["<b>kettle</b>"]), paths=True).paths
    for html in (explanation._repr_html_(), paths._repr_html_()):
        assert "&lt;b&gt;kettle" in html
        assert "<b>" not in html
        assert "<i>" not in html
        assert '<img src="data:image/png;base64,iVBOR' in html


def test_launches_are_drawn_before_their_first_sale_and_in_a_replay(tiny_forecaster):
    older = [
        make_long_frame([values], start=f"2019-{index + 1}-01", names=[f"s{index}"])
        for index, values in enumerate(make_seasonal_series(4, 20))
    ]
    df = pd.concat([*older, make_long_frame([[np.nan]], start="2020-11-01", names=["new"])])
    with pytest.warns(UserWarning, match="end before the others"):
        explanation = tiny_forecaster.explain(df, 3, item="new", like=["s0", "s1"])
        backtest = tiny_forecaster.backtest(pd.concat(older), 3, ages=[2])
    assert set(get_line_values(explanation.plot().axes[0])) == {"median"}
    assert backtest.plot("s1").axes[1].get_xlabel() == "steps since launch"
    assert "Calibration" in backtest._repr_html_()


def test_results_are_imported_without_matplotlib():
    code = "import sys, icf; icf.Forecast, icf.Paths; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
