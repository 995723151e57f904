import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf import Catalog, Forecaster
from icf.core.options import MAX_HORIZON
from icf.training.finetune import finetune


def test_output_shapes_and_columns(tiny_forecaster):
    series = make_seasonal_series(3)
    single, batch = tiny_forecaster.predict(series[0], 5, series[1:], 12), tiny_forecaster.predict(series, 5)
    assert (single.median.shape, single.quantiles.shape) == ((5,), (5, 9))
    assert (batch.median.shape, batch.quantiles.shape) == ((3, 5), (3, 5, 9))
    for equivalent in (np.array(series), torch.tensor(np.array(series)), [pd.Series(y) for y in series]):
        np.testing.assert_array_equal(tiny_forecaster.predict(equivalent, 5).quantiles, batch.quantiles)
    columns = tiny_forecaster.predict_df(make_long_frame(), prediction_length=5).columns.tolist()
    assert columns == ["item_id", "timestamp", "predictions", *(f"0.{digit}" for digit in range(1, 10)), "mean"]


@pytest.mark.parametrize("length", [1, 2, 14, 31, 32, 33])
@pytest.mark.parametrize("horizon", [1, 130, 300])
def test_short_histories_get_ordered_forecasts(any_forecaster, length, horizon):
    forecast = any_forecaster.predict(make_seasonal_series(1)[0][:length], horizon, make_seasonal_series(3), season=12)
    assert np.isfinite(forecast.quantiles).all()
    assert (np.diff(forecast.quantiles) >= 0).all()
    np.testing.assert_allclose(forecast.median, forecast.quantiles[:, 4])


@given(st.floats(-8, 12), st.sampled_from([0, -60]), st.integers(0, 99))
def test_scaling_a_table_scales_its_forecast(tiny_forecaster, exponent, shift, seed):
    series, scale = np.array(make_seasonal_series(4, 40, seed=seed)) + shift, 10**exponent
    expected = tiny_forecaster.predict(series, 6, "auto", 12).quantiles
    np.testing.assert_allclose(
        tiny_forecaster.predict(series * scale, 6, "auto", 12).quantiles / scale, expected, atol=2e-3
    )


def test_a_large_offset_preserves_precision(tiny_forecaster):
    # The level is a model input, so the reference also has a level far above the variation.
    y = make_seasonal_series(1)[0]
    high, higher = (tiny_forecaster.predict(y + level, 6).median - level for level in (1e6, 1e9))
    np.testing.assert_allclose(higher, high, atol=1e-3)
    assert np.ptp(higher) > 1


@pytest.mark.parametrize("constant", [7, 0, -0.1])
def test_a_constant_stays_constant(any_forecaster, constant):
    # Series that always sell say nothing about a long run of zeros, so these examples have zeros too.
    examples = [np.where(np.arange(len(values)) % 5 == 0, 0, values) for values in make_seasonal_series(3)]
    forecast = any_forecaster.predict(np.full(40, constant), 140, examples, season=12)
    np.testing.assert_allclose(forecast.median, constant, rtol=1e-12)
    assert (forecast.quantiles[:, -1] > constant).any()  # the others vary
    without_examples = any_forecaster.predict(np.full(40, constant), 140, season=12)
    np.testing.assert_allclose(np.c_[without_examples.quantiles, without_examples.mean], constant, rtol=1e-12)


def test_a_history_that_was_never_negative_has_no_negative_quantile(tiny_forecaster):
    counts = np.random.default_rng(0).poisson(0.3, (8, 50))
    assert tiny_forecaster.predict(counts, 12, "auto", quantile_levels=[0.001, 0.1, 0.5]).quantiles.min() == 0


@given(st.lists(st.integers(1, 300), min_size=2, max_size=5), st.integers(0, 140))
def test_a_forecast_is_independent_of_its_batch(any_forecaster, lengths, gap):
    histories = [y[:length] for y, length in zip(make_seasonal_series(5, 300, 7), lengths, strict=False)]
    histories[-1] = np.append(histories[-1], np.full(gap, np.nan))
    catalog = any_forecaster.encode(make_seasonal_series(4, 90, 7, seed=1), 10, season=7)
    batched = any_forecaster.predict(histories, 10, catalog, 7).quantiles
    for history, expected in zip(histories, batched, strict=True):
        np.testing.assert_allclose(any_forecaster.predict(history, 10, catalog, 7).quantiles, expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore:These series end before")
@given(st.integers(0, 1000))
def test_row_order_does_not_matter(tiny_forecaster, seed):
    frame = make_long_frame([y[: 20 + 9 * index] for index, y in enumerate(make_seasonal_series(4))])
    assert_same_forecast(
        tiny_forecaster.predict_df(frame.sample(frac=1, random_state=seed), 4), tiny_forecaster.predict_df(frame, 4), 0
    )


def test_arrays_and_frames_agree(tiny_forecaster):
    from_frame = (
        tiny_forecaster.predict_df(make_long_frame(), 6, examples=None)["predictions"].to_numpy().reshape(-1, 6)
    )
    np.testing.assert_allclose(
        tiny_forecaster.predict(make_seasonal_series(), 6, None, 12).median, from_frame, rtol=1e-5
    )


def test_the_callers_data_is_unchanged(tiny_forecaster):
    series = make_seasonal_series()
    series[0][[3, 59]] = np.nan
    frame, copies = make_long_frame(series).iloc[::-1], [y.copy() for y in series]
    before = frame.copy()
    tiny_forecaster.predict(series, 4, series)
    tiny_forecaster.predict_df(frame, 4, missing="zero")
    np.testing.assert_array_equal(series, copies)
    pd.testing.assert_frame_equal(frame, before)


def test_only_the_selected_source_of_examples_is_used(tiny_forecaster):
    frame = make_long_frame().assign(region=lambda table: np.where(table["item_id"] < "s3", "north", "south"))
    north, ungrouped = (frame[frame["region"] == "north"].drop(columns="region"), frame.drop(columns="region"))
    assert_same_forecast(
        tiny_forecaster.predict_df(frame, 4, group_column="region").head(12), tiny_forecaster.predict_df(north, 4)
    )
    others = make_long_frame(make_seasonal_series(seed=3))
    assert_same_forecast(
        tiny_forecaster.predict_df(ungrouped, 4, examples=others).head(12),
        tiny_forecaster.predict_df(north, 4, examples=others),
    )
    medians = [
        tiny_forecaster.predict_df(ungrouped, 4, examples=source)["predictions"].sum()
        for source in ("auto", others, None)
    ]
    assert len(set(medians)) == 3


def test_levels_beyond_the_deciles_are_extrapolated(tiny_forecaster):
    frame = tiny_forecaster.predict_df(make_long_frame(), 3, quantile_levels=[0.975, 0.025, 0.1, 0.5, 0.9, 0.25])
    assert frame.columns[3:-1].tolist() == ["0.025", "0.1", "0.25", "0.5", "0.9", "0.975"]
    assert (np.diff(frame.iloc[:, 3:-1]) >= 0).all()
    deciles = tiny_forecaster.predict_df(make_long_frame(), 3)
    np.testing.assert_allclose(frame["0.975"] > frame["0.9"], deciles["0.9"] > deciles["0.8"])
    np.testing.assert_allclose(frame["0.1"], deciles["0.1"])


def test_bounds_and_whole_numbers(tiny_forecaster):
    values = (
        tiny_forecaster.predict_df(make_long_frame(), 12, lower=50.5, upper=60.5, whole_numbers=True)
        .iloc[:, 2:-1]
        .to_numpy()
    )
    assert (values.min(), values.max()) == (51, 60)
    assert (values % 1 == 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": [1, np.inf]}, "History 0 is infinite"),
        ({"history": ["n/a 5", 2]}, "only numbers"),
        ({"history": [[1, 2], [np.nan]]}, "History 1 has no values"),
        ({"history": []}, "empty"),
        ({"history": np.ones((2, 2, 2))}, "shape"),
        ({"history": make_long_frame()}, "predict_df"),
        ({"prediction_length": 0}, "whole number from 1"),
        ({"prediction_length": 2.5}, "whole number from 1"),
        ({"prediction_length": MAX_HORIZON + 1}, "whole number from 1"),
        ({"examples": "all"}, "'auto', None"),
        ({"examples": [[1, -np.inf]]}, "Example 0"),
        ({"season": 0}, "season must"),
        ({"quantile_levels": [0.5, 1]}, "between 0 and 1"),
        ({"lower": 3, "upper": 2}, "No forecast fits"),
    ],
)
def test_bad_input_gets_a_clear_error(tiny_forecaster, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_forecaster.predict(**{"history": [1, 2, 3], "prediction_length": 2} | arguments)


def test_a_saved_catalog_gives_the_same_forecast(any_forecaster, tmp_path):
    targets, examples = make_long_frame(make_seasonal_series(2, seed=5)), make_long_frame()
    expected = any_forecaster.predict_df(targets, 6, examples=examples)
    any_forecaster.encode(examples, 6).save(tmp_path / "catalog.safetensors")
    catalog = Catalog.load(tmp_path / "catalog.safetensors")
    assert_same_forecast(any_forecaster.predict_df(targets, 6, examples=catalog), expected, 1e-6)
    assert_same_forecast(
        any_forecaster.predict_df(targets, 9, examples=catalog),
        any_forecaster.predict_df(targets, 9, examples=examples),
    )


def test_a_catalog_serves_another_model_but_not_another_frequency(tiny_forecaster, cross_layer_forecaster):
    catalog, targets = tiny_forecaster.encode(make_long_frame(), 6), make_long_frame(make_seasonal_series(2, seed=5))
    assert_same_forecast(
        cross_layer_forecaster.predict_df(targets, 6, examples=catalog),
        cross_layer_forecaster.predict_df(targets, 6, examples=make_long_frame()),
    )
    with pytest.raises(ValueError, match="frequency"):
        tiny_forecaster.predict_df(make_long_frame(freq="D"), 6, examples=catalog)


def test_aligning_by_age_changes_the_examples(tiny_forecaster):
    new_product = make_long_frame([make_seasonal_series(1, seed=4)[0][:6]], start="2023-07-01", names=["new"])
    by_date, by_age = (
        tiny_forecaster.predict_df(new_product, 4, examples=make_long_frame(), align=align)
        for align in ("calendar", "age")
    )
    assert not np.allclose(by_date["predictions"], by_age["predictions"])


@pytest.mark.filterwarnings("ignore:These series end before")
def test_no_example_holds_a_value_from_after_the_forecasts_start(tiny_forecaster):
    target, others = make_long_frame([make_seasonal_series(1, seed=4)[0][:40]], names=["early"]), make_long_frame()
    later = others["timestamp"] > target["timestamp"].max()

    def predict_with_changes(changed):
        modified = others.assign(target=others["target"].mask(changed, others["target"] * 1.5 + 20))
        return (
            tiny_forecaster.predict_df(pd.concat([target, modified]), 6)
            .query("item_id == 'early'")
            .iloc[:, 2:]
            .to_numpy()
        )

    reference = predict_with_changes(later & False)
    np.testing.assert_allclose(predict_with_changes(later), reference, rtol=1e-4)
    # The same change made a year earlier does reach it, so the test can fail.
    assert not np.allclose(
        predict_with_changes(others["timestamp"] > target["timestamp"].iloc[-13]), reference, rtol=1e-4
    )


def test_a_pickled_forecaster_keeps_its_options(tiny_forecaster):
    forecaster = Forecaster(tiny_forecaster.checkpoint, precision="float32", max_examples=8, seed=3)
    copy = pickle.loads(pickle.dumps(forecaster))
    assert_same_forecast(copy.predict_df(make_long_frame(), 3), forecaster.predict_df(make_long_frame(), 3), 0)
    assert (copy.predictor.max_examples, copy.predictor.seed) == (8, 3)


def test_examples_may_be_pairs_of_history_and_outcome(tiny_forecaster):
    history, *examples = make_seasonal_series(4)
    expected = tiny_forecaster.predict(history, 6, examples, 12).quantiles
    pairs = [(values[:-6], list(values[-6:])) for values in examples]
    for source in (pairs, tiny_forecaster.encode(pairs, 6, season=12)):
        np.testing.assert_array_equal(tiny_forecaster.predict(history, 6, source, 12).quantiles, expected)
    with pytest.raises(ValueError, match="Example 0 must hold only numbers"):
        tiny_forecaster.predict(history, 6, [([1, 2], ["three"])])


def test_an_option_without_effect_gets_a_note(tiny_forecaster, monkeypatch):
    with pytest.warns(UserWarning, match="align='age' has no effect"):
        tiny_forecaster.predict(make_seasonal_series(1)[0], 3, None, align="age")
    monkeypatch.setattr(type(tiny_forecaster.predictor), "uses_examples", False)
    with pytest.warns(UserWarning, match="cannot use examples"):
        tiny_forecaster.predict(make_seasonal_series(1)[0], 3, make_seasonal_series(2))
    with warnings.catch_warnings(action="error"):
        tiny_forecaster.predict(make_seasonal_series(1)[0], 3)


def test_series_with_no_values_are_left_out_and_all_named(tiny_forecaster):
    empty = make_long_frame([np.full(60, np.nan)] * 12, names=[f"empty{index}" for index in range(12)])
    with pytest.warns(UserWarning, match="no values") as notes:
        assert_same_forecast(
            tiny_forecaster.predict_df(pd.concat([empty, make_long_frame()]), 3),
            tiny_forecaster.predict_df(make_long_frame(), 3),
        )
    assert all(repr(name) in str(notes[0].message) for name in empty["item_id"].unique())


def test_chronos_calls_work(tiny_forecaster):
    frame = make_long_frame().assign(twice=lambda rows: 2 * rows["target"] + 7)
    on_cpu = Forecaster(tiny_forecaster.checkpoint, device_map="cpu", precision="float32")
    zero_shot = on_cpu.predict_df(
        frame, prediction_length=3, target=["target", "twice"], cross_learning=False, batch_size=9
    )
    assert zero_shot.columns[:4].tolist() == ["item_id", "timestamp", "target_name", "predictions"]
    assert_same_forecast(zero_shot, tiny_forecaster.predict_df(frame, 3, target=["target", "twice"], examples=None))


def test_finetune_trains_without_the_effects_of_covariates(tiny_forecaster, monkeypatch):
    frame = make_long_frame().assign(promotion=lambda rows: (np.random.default_rng(0).random(len(rows)) < 0.2) * 1.0)
    frame["target"] *= 1 + 2 * frame["promotion"]
    panels = []

    def record_panel(checkpoint, panel, *settings):
        panels.append(panel)
        return finetune(checkpoint, panel, *settings)

    monkeypatch.setattr("icf.forecaster.finetune", record_panel)
    expected = tiny_forecaster.predict(make_seasonal_series(), 3).quantiles
    tuned = tiny_forecaster.finetune(frame, 3, known=["promotion"], steps=1)
    promoted, regular = (panels[0].values[frame["promotion"] == flag].mean() for flag in (1, 0))
    assert promoted / regular == pytest.approx(1, abs=0.15)
    assert tuned is not tiny_forecaster
    assert tuned.options == tiny_forecaster.options
    np.testing.assert_array_equal(tiny_forecaster.predict(make_seasonal_series(), 3).quantiles, expected)


def test_forecasting_does_not_import_the_slow_scipy_modules():
    code = "import sys, icf.forecaster; sys.exit(bool({'scipy.signal', 'scipy.stats'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
