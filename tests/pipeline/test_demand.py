import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf import Catalog
from icf.core.options import ForecastOptions, ReadOptions
from icf.pipeline.forecast import prepare_request

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build_stock_outs(seed=0):
    """Return a frame with zero sales where it is out of stock, and the same frame with those values missing."""
    frame = make_long_frame(make_seasonal_series(3, 40, seed=seed))
    in_stock = np.random.default_rng(seed).random(len(frame)) < 0.85
    in_stock[-6:] = False
    sales = frame.assign(target=frame["target"] * in_stock, in_stock=in_stock)
    return sales, frame.assign(target=frame["target"].where(in_stock))


@given(st.integers(0, 99), st.sampled_from([(False, True), (0, 37), ("No", "yes"), ("FALSE", None), (-2.0, 0.5)]))
def test_unavailable_steps_are_missing_values(seed, flags):
    sales, demand = build_stock_outs(seed)
    sales["in_stock"] = [flags[available] for available in sales["in_stock"]]
    table, request = prepare_request(sales, 3, ReadOptions(availability="in_stock"), ForecastOptions())
    np.testing.assert_array_equal(request.targets.values, demand["target"])
    assert table.panel is request.targets
    assert request.targets.covariates is None


def test_availability_applies_to_examples_and_catalogs(tiny_forecaster, tmp_path):
    (sales, demand), target = build_stock_outs(), make_long_frame(make_seasonal_series(1, 40, seed=7), names=["other"])
    expected = tiny_forecaster.predict_df(target, 3, examples=demand)
    assert_same_forecast(tiny_forecaster.predict_df(target, 3, examples=sales, availability="in_stock"), expected, 0)
    tiny_forecaster.encode(sales, 3, availability="in_stock").save(tmp_path / "catalog.safetensors")
    assert_same_forecast(
        tiny_forecaster.predict_df(target, 3, examples=Catalog.load(tmp_path / "catalog.safetensors")), expected, 0
    )
    # The examples need not have the column.
    expected = tiny_forecaster.predict_df(demand, 3, examples=target)
    assert_same_forecast(tiny_forecaster.predict_df(sales, 3, examples=target, availability="in_stock"), expected, 0)


def test_a_plan_does_not_turn_availability_into_a_covariate(tiny_forecaster):
    sales, demand = (frame.assign(price=np.arange(len(frame)) % 3) for frame in build_stock_outs())
    plan = pd.DataFrame({"timestamp": pd.date_range("2022-05-01", periods=3, freq="MS"), "price": 1})
    forecast = tiny_forecaster.predict_df(sales, 3, future_df=plan.assign(in_stock=False), availability="in_stock")
    assert_same_forecast(forecast, tiny_forecaster.predict_df(demand, 3, future_df=plan), 0)


def test_an_aggregated_step_is_scaled_to_full_availability():
    in_stock = np.ones((6, 7), dtype=bool)
    in_stock[2, :2] = in_stock[4, :5] = False
    frame = make_long_frame([10.0 * in_stock.ravel()], freq="D", start="2024-01-01").assign(in_stock=in_stock.ravel())
    read_options = ReadOptions(availability="in_stock", freq="W", aggregate="sum")
    _, request = prepare_request(frame, 2, read_options, ForecastOptions())
    np.testing.assert_allclose(request.targets.values, [70, 70, 70, 70, np.nan, 70])


def test_a_flag_that_is_neither_true_nor_false_is_refused(tiny_forecaster):
    with pytest.raises(ValueError, match="'in_stock' must hold true, false or numbers, not 'soon'"):
        tiny_forecaster.predict_df(make_long_frame().assign(in_stock="soon"), 3, availability="in_stock")


def test_a_product_that_is_out_of_stock_is_forecast_at_its_demand(shipped_forecaster):
    rng = np.random.default_rng(0)
    frame = make_long_frame([np.r_[rng.integers(41, 112, 80), np.zeros(16)]], freq="W")
    forecast = shipped_forecaster.predict_df(frame.assign(in_stock=frame["target"] > 0), 4, availability="in_stock")
    assert forecast["predictions"].between(55, 95).all()


@pytest.fixture
def assortment():
    """`s1` was discontinued five steps before the table's end."""
    series = make_seasonal_series(3, 40)
    return make_long_frame([series[0], series[1][:35], series[2]]).assign(region="north")


@pytest.mark.parametrize("discontinued", [["s1"], "s1", "delisted", ["delisted"]])
def test_a_discontinued_series_is_zero_on_the_dates_of_the_others(tiny_forecaster, assortment, discontinued):
    frame = assortment.drop(columns="region")
    if "delisted" in discontinued:
        flags = np.where(frame["item_id"] == "s1", *(("yes", "no") if discontinued == "delisted" else (1, 0)))
        frame = frame.rename(columns={"target": "revenue"}).assign(delisted=flags)
    forecast = tiny_forecaster.predict_df(frame, 3, discontinued=discontinued).set_index("item_id")
    assert forecast.loc["s1", "timestamp"].tolist() == forecast.loc["s0", "timestamp"].tolist()
    assert (forecast.loc["s1", "predictions":] == 0).all(axis=None)
    assert (forecast.loc[["s0", "s2"], "predictions"] > 0).all()


def test_a_discontinued_series_needs_no_plan_and_blocks_no_total(tiny_forecaster, assortment):
    frame = assortment.assign(price=np.arange(len(assortment)) % 3)
    plan = make_long_frame([np.ones(3)] * 2, start="2022-05-01", names=["s0", "s2"]).rename(columns={"target": "price"})
    paths = tiny_forecaster.simulate(frame, 3, future_df=plan, hierarchy=["region"], discontinued=["s1"])
    np.testing.assert_array_equal(paths.values[1], 0)
    assert paths.summary(by="region")["mean"].to_numpy() == pytest.approx(paths.values.sum(0).mean(-1))


def test_a_discontinued_id_covers_each_target(tiny_forecaster):
    frame = make_long_frame(make_seasonal_series(2)).assign(revenue=lambda rows: 3 * rows["target"])
    forecast = tiny_forecaster.predict_df(frame, 2, target=["target", "revenue"], discontinued=["s1"])
    assert ((forecast["mean"] == 0) == (forecast["item_id"] == "s1")).all()


@pytest.mark.parametrize("values", [make_seasonal_series(1)[0], np.arange(60) % 2])
def test_a_column_of_a_wide_table_is_a_series_and_not_a_flag(tiny_forecaster, values):
    frame = make_long_frame([make_seasonal_series(1)[0], values, make_seasonal_series(1, seed=1)[0]])
    frame = frame.pivot(index="timestamp", columns="item_id", values="target").reset_index()
    assert (tiny_forecaster.predict_df(frame, 1, discontinued=["s1"])["mean"] == 0).tolist() == [False, True, False]
