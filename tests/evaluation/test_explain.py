import numpy as np
import pandas as pd
import pytest

import suites
from helpers import make_long_frame


def test_an_explanation_is_of_the_forecast_itself(tiny_forecaster):
    frame = make_long_frame()
    explanation = tiny_forecaster.explain(frame, 6, item="s2", top=3)
    for column, examples in (("in_context", "auto"), ("zero_shot", None)):
        expected = tiny_forecaster.predict_df(frame, 6, examples=examples).query("item_id == 's2'")["predictions"]
        np.testing.assert_allclose(explanation.forecast[column], expected, rtol=1e-4)
    assert len(explanation.examples) == 3
    assert "s2" not in explanation.examples.index
    assert (explanation.history["start"].iloc[0], explanation.history["end"].iloc[-1]) == (
        frame["timestamp"].min(),
        frame["timestamp"].max(),
    )
    assert explanation.windows["weight"].is_monotonic_decreasing
    with pytest.raises(ValueError, match="no series 'x'"):
        tiny_forecaster.explain(frame, 6, item="x")


def test_a_trace_shows_the_outcome_of_its_window(tiny_forecaster):
    curves = [np.arange(1.0, 21) ** 2 * scale for scale in (1, 3)]
    target = make_long_frame([np.arange(1.0, 4) ** 2 * 10], start="2022-01-01", names=["new"])
    explanation = tiny_forecaster.explain(target, 4, examples=make_long_frame(curves), align="age")
    launches = explanation.windows[explanation.windows["kind"] == "launch"]
    assert sorted(launches["series"]) == ["s0", "s1"]
    assert (launches["steps_back"] == 36).all()
    for _, trace in explanation.traces.loc[launches.index].iterrows():
        np.testing.assert_allclose(trace.loc[-3:3], np.arange(1, 8) ** 2 * 10, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:These series end before")
@pytest.mark.parametrize("examples", ["auto", None])
def test_a_product_with_no_sales_is_explained_by_the_series_that_it_resembles(tiny_forecaster, examples):
    curves = [np.r_[np.zeros(3 * row), np.arange(1.0, 21 - 3 * row) * (row + 1)] for row in range(4)]
    frame = pd.concat([make_long_frame(curves), make_long_frame([[np.nan]], start="2020-08-01", names=["new"])])
    options = {"like": ["s1", "s2", "s3"], "examples": examples}
    explanation = tiny_forecaster.explain(frame, 4, item="new", **options)
    expected = tiny_forecaster.predict_df(frame, 4, **options).query("item_id == 'new'")["predictions"]
    np.testing.assert_allclose(explanation.forecast["in_context"], expected, rtol=1e-4)
    assert set(explanation.examples.index) == set(explanation.windows["series"]) == {"s1", "s2", "s3"}
    assert explanation.traces[explanation.windows["series"] == "s2"].iloc[0].tolist() == pytest.approx([3, 6, 9, 12])
    assert explanation.history.empty
    assert "no history of its own" in str(explanation)
    assert "<img" in explanation._repr_html_()


@pytest.mark.weights
def test_removing_the_named_examples_shifts_the_forecast_more_than_removing_random_ones(shipped_forecaster):
    series = list(
        suites.load_datasets(None, names=("tourism_quarterly",))[0].panel.take(np.arange(0, 240, 10)).tail(24)
    )
    catalog, rng = make_long_frame(series[4:], "QS"), np.random.default_rng(0)
    named, random = [], []
    for history in series[:4]:
        target = make_long_frame([history[-8:]], "QS", "2023-01-01", ["new"])
        explanation = shipped_forecaster.explain(target, 4, examples=catalog, top=3)
        others = np.setdiff1d(catalog["item_id"].unique(), explanation.examples.index)
        for shifts, removed in [
            (named, explanation.examples.index),
            *((random, rng.choice(others, 3, replace=False)) for _ in range(3)),
        ]:
            median = shipped_forecaster.predict_df(target, 4, examples=catalog[~catalog["item_id"].isin(removed)])[
                "predictions"
            ]
            shifts.append(
                np.abs(median.to_numpy() - explanation.forecast["in_context"].to_numpy()).mean() / history.std()
            )
    assert np.mean(named) > 1.5 * np.mean(random)
