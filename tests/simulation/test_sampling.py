import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from helpers import make_long_frame, make_seasonal_series
from icf.core.distribution import QUANTILE_LEVELS
from icf.simulation.paths import Paths
from icf.simulation.sampling import rescale_to_mean
from stub_predictor import NORMAL_QUANTILES, create_stub_forecaster, forecast_empirically

pytestmark = pytest.mark.filterwarnings("ignore:Unused columns", "ignore:These series end before")


def build_shops(series):
    """Regions and kinds cross each other."""
    frame = make_long_frame(series, names=[f"s{index:03}" for index in range(len(series))])
    number = frame["item_id"].str[1:].astype(int)
    return frame.assign(region=np.where(number < len(series) // 2, "north", "south"), kind=number % 3)


def estimate_deviation(summary):
    return (summary["0.9"] - summary["0.1"]).mean() / (2 * norm.ppf(0.9))


@pytest.mark.parametrize(
    "options",
    [{}, {"hierarchy": ["item_id"]}, {"like": ["s0", "s1"]}, {"lower": 50, "upper": 70}, {"whole_numbers": True}],
    ids=str,
)
def test_a_summary_of_single_steps_equals_predict_df(tiny_forecaster, options):
    frame = make_long_frame(np.round(make_seasonal_series()))
    if "like" in options:
        frame = pd.concat([frame, make_long_frame([[np.nan]], start="2023-12-01", names=["new"])])
    options |= {"quantile_levels": [0.01, 0.25, 0.999]}
    paths, expected = (
        tiny_forecaster.simulate(frame, 5, paths=200, **options),
        tiny_forecaster.predict_df(frame, 5, **options),
    )
    pd.testing.assert_frame_equal(paths.summary(), expected)
    np.testing.assert_allclose(paths.values.mean(2).ravel(), expected["mean"], atol=1 / 200)


@pytest.mark.parametrize("mean_factor", [0.95, 1, 1.05])
def test_paths_keep_both_the_quantiles_and_the_mean_of_a_skewed_forecast(tiny_forecaster, mean_factor):
    quantiles, mean = 100 * np.exp(NORMAL_QUANTILES), 100 * np.exp(0.5) * mean_factor
    forecaster = create_stub_forecaster(
        tiny_forecaster, lambda _, horizon: (np.tile(quantiles, (horizon, 1)), np.full(horizon, mean))
    )
    values = forecaster.simulate(make_long_frame(make_seasonal_series(1)), 1, paths=2000).values
    assert values.mean() == pytest.approx(mean)
    np.testing.assert_allclose(np.quantile(values, QUANTILE_LEVELS, method="hazen"), quantiles, rtol=0.02)


def test_totals_of_lumpy_demand_keep_their_mean_and_their_tail(tiny_forecaster):
    rng = np.random.default_rng(0)
    series = rng.poisson(2, (30, 104))
    for history in series:
        history[rng.choice(104, 4, replace=False)] = 400
    paths = create_stub_forecaster(tiny_forecaster).simulate(make_long_frame(series, "W"), 52)
    totals = paths.summary(over=52, quantile_levels=[0.1, 0.99])
    np.testing.assert_allclose(np.sort(totals["mean"]), np.sort(series.sum(1)) / 2, rtol=0.001)
    # Two orders a year are expected. A year has none 13% of the time, and six or more 1.4% of the time.
    assert totals["0.1"].mean() < 400
    assert totals["0.99"].min() > 2200
    assert totals["0.99"].median() < 4400
    assert paths.summary(by=[], over=52)["mean"].item() == pytest.approx(series.sum() / 2, rel=0.01)


def test_rare_sales_keep_their_mean_and_stay_integers(tiny_forecaster):
    series = np.random.default_rng(0).poisson(0.06, (40, 300))
    paths = create_stub_forecaster(tiny_forecaster).simulate(build_shops(series), 12)
    assert (paths.values % 1 == 0).all()
    assert (paths.summary()["predictions"] == 0).all()
    np.testing.assert_allclose(paths.values.mean(2), np.tile(series.mean(1)[:, None], 12), atol=1 / 500)
    total, rate = paths.summary(by=[], over=12), series.mean() * 480
    assert total["mean"].item() == pytest.approx(rate, rel=0.01)
    # Wider than Poisson's, since the rates are unknown, but far below the factor of 21 of perfect correlation.
    assert 1 < estimate_deviation(total) / np.sqrt(rate) < 2


@pytest.mark.parametrize("correlation", [0, 0.3, 0.9])
def test_series_are_correlated_as_in_their_history(tiny_forecaster, correlation):
    rng = np.random.default_rng(1)
    shocks = np.repeat(rng.normal(size=(2, 200)), 20, axis=0)
    series = 100 + np.sqrt(correlation) * shocks + np.sqrt(1 - correlation) * rng.normal(size=(40, 200))
    paths = create_stub_forecaster(tiny_forecaster).simulate(build_shops(series), 3)
    expected = np.sqrt(400 * correlation + 20 * (1 - correlation))
    assert estimate_deviation(paths.take(np.arange(20)).summary(by=[])) == pytest.approx(expected, rel=0.2)
    assert estimate_deviation(paths.summary(by=[])) == pytest.approx(expected * np.sqrt(2), rel=0.2)


def test_steps_are_correlated_as_in_their_history(tiny_forecaster):
    def forecast_random_walk(history, horizon):
        deviations = np.sqrt(np.arange(1, horizon + 1))
        return history[-1] + deviations[:, None] * NORMAL_QUANTILES, np.full(horizon, history[-1])

    noise = np.random.default_rng(2).normal(size=(20, 200))
    independent = create_stub_forecaster(tiny_forecaster).simulate(make_long_frame(100 + noise), 9)
    assert estimate_deviation(independent.summary(over=9)) == pytest.approx(3, rel=0.25)
    walks = create_stub_forecaster(tiny_forecaster, forecast_random_walk).simulate(
        make_long_frame(100 + noise.cumsum(1)), 9
    )
    assert estimate_deviation(walks.summary(over=9)) == pytest.approx(np.sqrt((np.arange(10) ** 2).sum()), rel=0.15)


@pytest.mark.parametrize("loading", [0, 1])
def test_partitions_are_correlated_as_the_whole_table_is(tiny_forecaster, loading):
    rng, forecaster = np.random.default_rng(3), create_stub_forecaster(tiny_forecaster)
    frame = build_shops(100 + loading * rng.normal(size=150) + rng.normal(size=(30, 150)))
    partitions = [forecaster.simulate(rows, 2).total([]) for _, rows in frame.groupby("kind")]
    total, expected = Paths.concatenate(partitions).summary(by=[]), forecaster.simulate(frame, 2).summary(by=[])
    assert estimate_deviation(total) == pytest.approx(estimate_deviation(expected), rel=0.12)
    np.testing.assert_allclose(total["mean"], expected["mean"])


def test_totals_and_peaks_are_those_of_the_paths(tiny_forecaster):
    paths = tiny_forecaster.simulate(build_shops(make_seasonal_series()), 6, hierarchy=["region", "kind"], paths=101)
    assert paths.levels == [(), ("region",), ("kind",)]
    peaks = paths.summary(by=["region"], over=3, statistic="max", quantile_levels=[0.95])
    assert peaks.columns.tolist() == ["region", "timestamp", "predictions", "0.95", "mean"]
    assert peaks["timestamp"].dt.month.tolist() == [1, 4, 1, 4]
    south = paths.values[3:, 3:].sum(0).max(0)
    expected = [*np.quantile(south, [0.5, 0.95], method="hazen"), south.mean()]
    assert peaks.iloc[-1, 2:].tolist() == pytest.approx(expected)
    for by in (None, ["region"], "Kind", ["region", "kind"]):
        assert paths.summary(by=by)["mean"].sum() == pytest.approx(paths.summary(by=[], over=6)["mean"].item())
    with pytest.warns(UserWarning, match="after 4 do not fill"):
        assert len(paths.summary(by=[], over=4)) == 1


def test_each_series_may_have_its_own_lead_time(tiny_forecaster):
    frame = build_shops(make_seasonal_series(4)).assign(lead_time=np.repeat(["2", "2", "5", "4"], 60))
    paths = create_stub_forecaster(tiny_forecaster).simulate(frame, 5)
    totals = paths.summary(over="lead_time")
    assert totals["timestamp"].dt.month.tolist() == [1, 3, 1, 3, 1, 1]
    expected = [paths.values[row, start:stop].sum(0).mean() for row, start, stop in ((1, 2, 4), (2, 0, 5), (3, 0, 4))]
    assert totals["mean"].tolist()[3:] == pytest.approx(expected)
    assert len(paths.take(np.arange(2)).summary(by="region", over="lead_time")) == 2
    with pytest.raises(ValueError, match="differ in the column"):
        paths.summary(by="region", over="lead_time")
    with pytest.raises(ValueError, match="horizon, 4, but it is '5' for 's002'"):
        create_stub_forecaster(tiny_forecaster).simulate(frame, 4).summary(over="lead_time")


@given(st.integers(0, 99), st.sampled_from([(None, None), (0.5, 3.5), (2, None), (None, 1)]), st.booleans())
def test_bounds_hold_and_counts_stay_integers_on_every_path(tiny_forecaster, seed, limits, is_count):
    rng = np.random.default_rng(seed)
    series = rng.poisson(rng.lognormal(size=(6, 1)), (6, rng.integers(3, 30))) * (1 if is_count else 1.37)

    def forecast_with_random_bias(history, horizon):
        factor = rng.lognormal()
        return tuple(part * factor for part in forecast_empirically(history, horizon))

    lower, upper = limits
    options = {"hierarchy": ["region", "kind"], "lower": lower, "upper": upper, "paths": 50}
    values = (
        create_stub_forecaster(tiny_forecaster, forecast_with_random_bias)
        .simulate(build_shops(series), 2, **options)
        .values
    )
    assert (lower or 0) <= values.min() <= values.max() <= (upper or np.inf)
    assert not is_count or (values % 1 == 0).all()


@given(st.floats(0, 5), st.sampled_from([0, -np.inf]), st.sampled_from([5, np.inf]))
def test_samples_get_their_mean_within_their_bounds(mean, lower, upper):
    samples = np.linspace(-3, 8, 50).clip(lower, upper)[None]
    samples = rescale_to_mean(samples, np.array([[mean]]), (np.array([[lower]]), np.array([[upper]])))
    assert samples.mean() == pytest.approx(mean, abs=1e-9)
    assert lower <= samples.min() <= samples.max() <= upper


def test_a_total_needs_one_last_date_unless_the_earlier_series_is_discontinued(tiny_forecaster):
    series = make_seasonal_series(3)
    frame = make_long_frame([series[0], series[1][:-9], series[2]])
    paths = tiny_forecaster.simulate(frame, 3)
    assert len(paths.summary(over=3)) == 3
    with pytest.raises(ValueError, match=r"'s1' ends before 's0'.*--discontinued"):
        paths.summary(by=[])
    paths = tiny_forecaster.simulate(frame, 3, discontinued=["s1"], hierarchy=["item_id"])
    assert not paths.values[1].any()
    total = paths.summary(by=[])
    assert total["timestamp"].iloc[0] == pd.Timestamp("2024-01-01")
    np.testing.assert_allclose(total["mean"], paths.values.sum(0).mean(1))


def test_a_discontinued_series_needs_no_lead_time(tiny_forecaster):
    frame = make_long_frame(make_seasonal_series(2)).assign(lead_time=np.repeat([np.nan, 2], 60))
    paths = create_stub_forecaster(tiny_forecaster).simulate(frame, 4, discontinued=["s0"])
    means = paths.summary(over="lead_time")["mean"].tolist()
    assert means[0] == 0
    assert paths.summary(by=[], over="lead_time")["mean"].tolist() == means[1:]


def test_a_launch_may_start_later_than_the_rest_of_its_total(tiny_forecaster):
    launch = make_long_frame([[np.nan]], start="2024-02-01", names=["x"])
    paths = tiny_forecaster.simulate(
        pd.concat([make_long_frame(make_seasonal_series(2)), launch]), 4, like=["s0"], hierarchy=["item_id"]
    )
    added = paths.total([]).values[0] - paths.values[:2].sum(0)
    np.testing.assert_allclose(added, [*np.zeros((2, 500)), *paths.values[2, :2]], atol=1e-9)


def test_several_targets_are_not_added_together(tiny_forecaster):
    frame = make_long_frame().assign(revenue=lambda rows: rows["target"] * 100)
    paths = create_stub_forecaster(tiny_forecaster).simulate(frame, 1, target=["target", "revenue"])
    means = paths.summary(by=[]).set_index("target_name")["mean"]
    assert means["revenue"] == pytest.approx(100 * means["target"])


def test_paths_are_deterministic_and_scale_with_the_table(tiny_forecaster):
    forecaster, series = create_stub_forecaster(tiny_forecaster), np.array(make_seasonal_series())
    frame = make_long_frame(series)
    values = forecaster.simulate(frame, 3).values
    np.testing.assert_array_equal(forecaster.simulate(frame.sample(frac=1, random_state=0), 3).values, values)
    scaled = forecaster.simulate(make_long_frame(series * 1e-8), 3).summary(by=[], over=3)
    assert scaled["0.9"].item() * 1e8 == pytest.approx(np.quantile(values.sum((0, 1)), 0.9), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "summary_options", "message"),
    [
        ({"paths": 0}, {}, "paths must"),
        ({"paths": 100_000, "prediction_length": 4000}, {}, "fewer paths"),
        ({}, {"over": 4}, "over must"),
        ({}, {"over": "weeks"}, "Cannot total over 'weeks'"),
        ({}, {"statistic": "mean"}, "'sum' or 'max'"),
        ({}, {"by": ["town"]}, "Cannot total by 'town'"),
    ],
)
def test_invalid_arguments_are_refused(tiny_forecaster, options, summary_options, message):
    with pytest.raises(ValueError, match=message):
        tiny_forecaster.simulate(make_long_frame(), **{"prediction_length": 3} | options).summary(**summary_options)
