import warnings

import numpy as np
import pandas as pd
import pytest

from helpers import assert_same_forecast, make_long_frame
from icf.core.options import ForecastOptions, ReadOptions
from icf.core.panel import Panel
from icf.pipeline.effects import remove_effects
from icf.pipeline.forecast import prepare_request
from icf.pipeline.launches import MAX_RECENT_LAUNCHES, find_launches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WEEKS = pd.date_range("2022-01-03", periods=140, freq="W-MON")
LAUNCH_WEEK = 120
CURVE = 100 * np.exp(-np.arange(140) / 10) + 10


def build_product(name, start, values, **columns):
    return make_long_frame([np.asarray(values, float)], "W-MON", WEEKS[start], [name]).assign(**columns)


def build_catalog(count=8, stop=LAUNCH_WEEK):
    """Launches two weeks apart. The odd ones are toys, which sell ten times as much as books."""
    return pd.concat(
        build_product(f"p{index}", 2 * index, CURVE[: stop - 2 * index] * [1, 10][index % 2], kind=kind)
        for index, kind in zip(range(count), ["book", "toy"] * count, strict=False)
    )


def build_new_product(age, **columns):
    return build_product("new", LAUNCH_WEEK - max(age, 1), CURVE[:age] if age else [np.nan], **columns)


def find_group(frame, name="new", **options):
    _, request = prepare_request(frame, 4, ReadOptions(), ForecastOptions(**options))
    return next(group for group in remove_effects(request, 0) if request.names.index(name) in group.rows)


@pytest.mark.parametrize("age", [0, 1, 5, 40])
@pytest.mark.parametrize("like", [["p2", "p4"], {"new": ["p2", "p4"]}])
def test_like_selects_the_examples_at_every_age(age, like):
    catalog, new = build_catalog().drop(columns="kind"), build_new_product(age)
    for group in (find_group(new, examples=catalog, like=like), find_group(pd.concat([catalog, new]), like=like)):
        assert (list(group.pool_names), len(group.rows)) == (["p2", "p4"], 1)
        assert group.panels.pool_launched.all()
        np.testing.assert_array_equal(group.panels.pool[0], CURVE[: LAUNCH_WEEK - 4])


@pytest.mark.parametrize("age", [0, 3])
def test_series_that_like_does_not_name_have_no_effect(tiny_forecaster, age):
    catalog, new = build_catalog().drop(columns="kind"), build_new_product(age)
    changed = catalog.assign(target=catalog["target"].where(catalog["item_id"].isin(["p2", "p4"]), 5000))
    first, second = (
        tiny_forecaster.predict_df(new, 4, examples=each, like=["p2", "p4"]) for each in (catalog, changed)
    )
    assert_same_forecast(first, second, 0)


@pytest.mark.parametrize(("age", "like"), [(0, ()), (0, ["p1", "p2"]), (5, ["p1", "p2"])])
def test_no_analog_holds_a_value_from_after_the_start(age, like):
    with warnings.catch_warnings(action="ignore"):
        group = find_group(build_new_product(age), examples=build_catalog(stop=140), like=like)
    assert (group.panels.pool.ends == group.panels.targets.ends[0]).all()


def test_zeros_before_the_first_sale_are_not_history():
    catalog, new = build_catalog().drop(columns="kind"), build_product("new", LAUNCH_WEEK - 5, [0, 0, 0, 9, 0])
    np.testing.assert_array_equal(find_group(new, examples=catalog, like=["p2"]).panels.targets[0][-3:], [np.nan, 9, 0])


def test_a_product_without_sales_takes_the_recent_launches_of_its_kind():
    catalog, new = build_catalog(40), build_new_product(0, kind="toy")
    toys = [f"p{index}" for index in range(1, 40, 2)]
    with pytest.warns(UserWarning, match="Forecast from recent launches.*'new'.*like="):
        assert sorted(find_group(new, examples=catalog, covariates=["kind"]).pool_names) == sorted(toys)
        assert sorted(find_group(pd.concat([catalog, new]), group_column="kind").pool_names) == sorted(toys)
        latest = find_group(new.drop(columns="kind"), examples=catalog.drop(columns="kind")).pool_names
    assert sorted(latest) == [f"p{index}" for index in range(40 - MAX_RECENT_LAUNCHES, 40)]


def test_a_product_without_sales_or_launches_to_follow_is_refused(tiny_forecaster):
    established = pd.concat(build_product(name, 0, CURVE[:LAUNCH_WEEK]) for name in "ab")
    with pytest.raises(ValueError, match=r"No series has any values: 'new'.*--like"):
        tiny_forecaster.predict_df(build_new_product(0), 3, examples=established)
    with pytest.raises(ValueError, match="no values before"):
        tiny_forecaster.predict_df(
            make_long_frame([[np.nan]], "W-MON", "2020-01-06", ["new"]), 3, examples=established, like=["a"]
        )


def test_launches_are_told_from_established_products():
    steady, sparse = np.full(40, 9.0), np.tile([0.0, 0, 0, 1], 10)
    panel = Panel.from_series([steady, steady, sparse, steady[:25], np.r_[np.zeros(10), steady[:30]]], 40)
    assert find_launches(panel).tolist() == [False, False, False, True, True]
    assert find_launches(Panel.from_series([steady, steady[:30], steady[:20]], 40)).all()
    assert find_launches(Panel.from_series([steady, steady], 40), date=100).all()


def test_a_list_applies_to_the_new_products_and_says_so():
    catalog = build_catalog().drop(columns="kind")
    frame = pd.concat([catalog, build_new_product(0), build_new_product(3).assign(item_id="recent")])
    with pytest.warns(UserWarning, match="like applies to 'new', 'recent'"):
        _, request = prepare_request(frame, 4, ReadOptions(), ForecastOptions(like=["p2"]))
    assert request.like == {"new": ["p2"], "recent": ["p2"]}


def test_a_launch_starts_as_its_analogs_did(shipped_forecaster):
    catalog = build_catalog().drop(columns="kind")
    forecast = shipped_forecaster.predict_df(build_new_product(0), 4, examples=catalog, like=["p2", "p4", "p6"])
    assert forecast["predictions"].to_numpy() == pytest.approx(CURVE[:4], rel=0.2)
    assert forecast["timestamp"].iloc[0] == WEEKS[LAUNCH_WEEK]


def test_established_analogs_give_their_values_on_the_same_dates(shipped_forecaster):
    rng, sales = np.random.default_rng(0), 105 - 85 * np.cos(2 * np.pi * np.arange(128) / 52.18)
    fans = pd.concat(build_product(f"fan{index}", 0, rng.normal(sales[:126], 3)) for index in range(3))
    frame = pd.concat([fans, build_product("new", 125, [np.nan])])
    forecast = shipped_forecaster.predict_df(frame, 2, like=["fan0", "fan1", "fan2"]).query("item_id == 'new'")
    assert forecast["predictions"].to_numpy() == pytest.approx(sales[126:], rel=0.15)


@pytest.mark.parametrize("age", [0, 3])
def test_predict_df_and_simulate_agree_on_a_launch(tiny_forecaster, age):
    arguments = {"examples": build_catalog().drop(columns="kind"), "like": ["p1", "p2", "p3"]}
    new = build_new_product(age)
    assert_same_forecast(
        tiny_forecaster.simulate(new, 4, **arguments).summary(), tiny_forecaster.predict_df(new, 4, **arguments)
    )
