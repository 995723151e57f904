import pickle

import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series
from icf.core.options import BacktestOptions, ForecastOptions, OutputOptions, ReadOptions
from icf.evaluation.backtest import BASELINE, summarize_trials
from icf.evaluation.trials import run_trials
from icf.pipeline.forecast import prepare_request
from stub_predictor import NORMAL_QUANTILES, create_stub_forecaster

pytestmark = pytest.mark.filterwarnings("ignore:These series end before")
SEASON = 100 + 30 * np.sin(2 * np.arange(12))


def make_growing_series(count=4, length=60):
    """Each year is 12 above the one before."""
    return [(np.resize(SEASON, length) + np.arange(length)) * (1 + row) for row in range(count)]


def make_oracle(factor=1.0, spread=0.05):
    """A rule that is right about `make_growing_series`, up to a factor."""

    def forecast(history, horizon):
        expected = history[-12:][:horizon] + history[-1] - history[-13]
        return factor * expected[:, None] * (1 + spread * NORMAL_QUANTILES), factor * expected

    return forecast


def make_normal_rule(mean, deviation):
    return lambda _, horizon: (np.tile(mean + deviation * NORMAL_QUANTILES, (horizon, 1)), np.full(horizon, mean))


def make_noise(count=40, length=80, seed=0):
    return np.random.default_rng(seed).normal(100, 10, (count, length))


def make_launches(count=8, length=20, gap=3):
    curve = np.arange(1, length + 1) ** 2 * np.exp(-np.arange(1, length + 1) / 5)
    starts = pd.date_range("2020-01-05", periods=count, freq=f"{gap}W")
    frames = [make_long_frame([curve * (10 + row)], "W", start, [f"p{row}"]) for row, start in enumerate(starts)]
    return pd.concat(frames, ignore_index=True)


def make_cross_validation_frame(frame, cutoffs, horizon):
    """The layout of StatsForecast.cross_validation, with models that are 1% and 50% too high."""
    windows = []
    for cutoff in pd.to_datetime(cutoffs):
        rows = frame[frame["timestamp"] > cutoff].groupby("item_id").head(horizon)
        window = pd.DataFrame({"unique_id": rows["item_id"], "ds": rows["timestamp"], "cutoff": cutoff})
        windows.append(window.assign(y=rows["target"], AutoETS=rows["target"] * 1.01, Naive=rows["target"] * 1.5))
    return pd.concat(windows)


def test_a_backtest_scores_the_forecast_of_predict_df(tiny_forecaster):
    series = np.array(make_seasonal_series())
    result = tiny_forecaster.backtest(make_long_frame(series), 6, origins=1)
    scales = np.abs(series[:, 12:54] - series[:, :42]).mean(1, keepdims=True)
    for method, examples in (("zero-shot", None), ("in-context", "auto")):
        expected = tiny_forecaster.predict_df(make_long_frame(series[:, :54]), 6, examples=examples)
        errors = np.abs(expected["predictions"].to_numpy().reshape(6, 6) - series[:, 54:])
        scores = result.scores.loc[method]
        assert scores["mase"] == pytest.approx((errors / scales).mean(), rel=1e-4)
        assert scores["wape"] == pytest.approx(errors.sum() / series[:, 54:].sum(), rel=1e-4)
        assert scores["bias"] == pytest.approx(expected["mean"].sum() / series[:, 54:].sum() - 1, abs=1e-5)
    assert result.scores["mase"]["zero-shot"] != result.scores["mase"]["in-context"]
    np.testing.assert_allclose(result.by_step["wape"], errors.sum(0) / series[:, 54:].sum(0), rtol=1e-4)
    pd.testing.assert_frame_equal(result.forecasts[expected.columns], expected, rtol=1e-4)
    np.testing.assert_array_equal(result.forecasts["actual"], series[:, 54:].ravel())
    np.testing.assert_array_equal(result.forecasts["baseline"], series[:, 42:48].ravel())


@pytest.mark.parametrize(
    ("rule", "trust", "expected"),
    [
        (make_oracle(1.02), "fair", "its 90% quantile was exceeded 0.0% of the time, not 10%"),
        (make_oracle(1.02, spread=0.001), "fair", "only 0% of outcomes fell in its 80% band"),
        (make_oracle(1.079, spread=0.1), "fair", "no better than repeating last year, at 7.9%"),
        (make_oracle(1.3), "poor", "off by 30%, and repeating last year did better"),
    ],
)
def test_the_verdict_gives_its_reason(tiny_forecaster, rule, trust, expected):
    result = create_stub_forecaster(tiny_forecaster, rule).backtest(
        make_long_frame(make_growing_series(8)), 6, examples=None
    )
    assert result.trust == trust
    assert expected in result.verdict
    assert str(result).startswith(result.verdict)
    assert "xamples" not in str(result)


@pytest.mark.parametrize(("deviation", "trust"), [(10, "good"), (7, "fair"), (20, "fair")])
def test_the_verdict_weighs_calibration_at_the_requested_levels(tiny_forecaster, deviation, trust):
    def forecast_trend(history, horizon):
        mean = 100.0 + 20 * np.arange(len(history), len(history) + horizon)
        return mean[:, None] + deviation * NORMAL_QUANTILES, mean

    frame = make_long_frame(make_noise() + 20 * np.arange(80))
    result = create_stub_forecaster(tiny_forecaster, forecast_trend).backtest(frame, 6, quantile_levels=[0.95])
    assert result.trust == trust
    assert ("its 95% quantile was exceeded" in result.verdict) == (trust == "fair")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [1, 20])
def test_a_forecast_of_independent_noise_is_not_trusted(tiny_forecaster, seed, count):
    series = np.random.default_rng(seed).gamma(4, 25, (count, 156))
    result = create_stub_forecaster(tiny_forecaster).backtest(make_long_frame(series, "W"), 8)
    assert result.trust == "fair"
    assert "no better than a moving median" in result.verdict


def test_one_outcome_is_too_few_to_trust_a_forecast(tiny_forecaster):
    result = create_stub_forecaster(tiny_forecaster, make_oracle(1.01)).backtest(
        make_long_frame(make_growing_series(1)), 1, origins=1
    )
    assert result.trust == "fair"
    assert "may be chance" in result.verdict


def test_a_short_history_is_compared_with_a_baseline_that_applies_and_is_named(tiny_forecaster):
    short = make_long_frame([np.arange(8.0) * 10 + 100], start="2023-05-01", names=["airport"])
    result = create_stub_forecaster(tiny_forecaster).backtest(
        pd.concat([make_long_frame(make_growing_series()), short]), 2
    )
    assert result.accuracy["baseline"][["s0", "airport"]].tolist() == [
        "repeating last year",
        "repeating the last value",
    ]
    assert "repeating last year or the last value" in result.verdict
    assert result.accuracy["baseline_wape"]["airport"] == pytest.approx(90 / 870)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ((1.01, 1.02), "Examples help here: with them the error is 50% lower than without, and lower on 4 of 4"),
        ((1.02, 1.01), "Examples hurt here"),
        ((1.02, 1.02), "Examples make little difference"),
        ((1.3, 1.6), "Examples help, but not enough"),
    ],
)
def test_examples_are_compared_with_zero_shot(tiny_forecaster, factors, expected):
    forecaster = create_stub_forecaster(
        tiny_forecaster, make_oracle(factors[0]), zero_shot_rule=make_oracle(factors[1])
    )
    assert expected in forecaster.backtest(make_long_frame(make_growing_series()), 6).answer


def test_the_answer_names_the_series_that_lose_and_the_steps_that_win(tiny_forecaster):
    def forecast_with_late_bias(history, horizon):
        factor = np.where((np.arange(horizon) >= 4) | (history[0] > 350), 1.15, 1)
        quantiles, mean = make_oracle()(history, horizon)
        return quantiles * factor[:, None], mean * factor

    result = create_stub_forecaster(tiny_forecaster, forecast_with_late_bias).backtest(
        make_long_frame(make_growing_series()), 6
    )
    assert result.accuracy["steps_ahead"].to_dict() == {"s0": 4, "s1": 4, "s2": 4, "s3": 0}
    assert "Repeating last year did better on 1 of 4 series: 's3'." in result.answer


def test_daily_baselines_keep_their_weekdays(tiny_forecaster):
    days = np.arange(800)
    series = 100 + days + 50 * (days % 7 == 0)
    result = create_stub_forecaster(tiny_forecaster).backtest(make_long_frame([series], "D"), 7, origins=1)
    assert "repeating last week did better" in result.verdict
    errors = result.scores["wape"] * series[-7:].mean()
    assert errors[["last year", "seasonal naive", BASELINE]].tolist() == pytest.approx([364, 7, 7])


@pytest.mark.parametrize("over", [1, 4])
def test_a_right_distribution_is_calibrated_and_a_narrow_one_is_not(tiny_forecaster, over):
    frame, options = make_long_frame(make_noise(60)), {"over": over, "quantile_levels": [0.5, 0.95], "origins": 5}
    right = (
        create_stub_forecaster(tiny_forecaster, make_normal_rule(100.0, 10)).backtest(frame, 4, **options).calibration
    )
    assert right.columns.tolist() == ["level", "exceeded", "count", "low", "high"]
    assert right["count"].tolist() == [1200 // over] * 2
    assert (1 - right["level"]).between(right["low"], right["high"]).all()
    narrow = (
        create_stub_forecaster(tiny_forecaster, make_normal_rule(100.0, 5)).backtest(frame, 4, **options).calibration
    )
    assert narrow["low"].iloc[1] > 0.1


def test_totals_are_those_of_simulate_for_each_lead_time(tiny_forecaster):
    forecaster, series = create_stub_forecaster(tiny_forecaster), make_noise(2)
    frame = make_long_frame(series).assign(lead_time=np.repeat([2, 3], 80))
    totals = forecaster.backtest(frame, 4, origins=1, over="lead_time", quantile_levels=[0.95]).totals
    paths = forecaster.simulate(frame.groupby("item_id").head(76), 4)
    expected = paths.summary(over="lead_time", quantile_levels=[0.95])
    pd.testing.assert_frame_equal(totals[expected.columns], expected)
    assert totals["actual"].tolist() == pytest.approx([*series[0, 76:].reshape(2, 2).sum(1), series[1, 76:79].sum()])


def test_unavailable_steps_and_discontinued_series_are_not_scored(tiny_forecaster):
    series = make_noise(3)
    series[0, -3:] = 0
    frame = make_long_frame(series).assign(in_stock=series.ravel() > 0)
    forecaster = create_stub_forecaster(tiny_forecaster, make_normal_rule(100.0, 10))
    result = forecaster.backtest(frame, 6, origins=1, over=3, availability="in_stock", discontinued=["s2"])
    assert result.forecasts.groupby("item_id")["actual"].count().to_dict() == {"s0": 3, "s1": 6}
    assert result.scores["wape"]["in-context"] < 0.15
    assert (result.calibration["count"] == 3).all()
    assert result.left_out == 0


def test_a_cross_validation_frame_sets_the_tests_and_is_the_baseline(tiny_forecaster):
    frame, forecaster = (
        make_long_frame(make_growing_series()),
        create_stub_forecaster(tiny_forecaster, make_oracle(1.02)),
    )
    baseline = make_cross_validation_frame(frame, ["2022-03-01", "2022-05-01"], 4)
    result = forecaster.backtest(frame, 6, baseline=baseline[baseline["unique_id"] != "s3"])
    assert sorted(set(result.forecasts["cutoff"].astype(str))) == ["2022-03-01", "2022-05-01"]
    assert result.scores["wape"][["AutoETS", "Naive", "in-context"]].tolist() == pytest.approx([0.01, 0.5, 0.02])
    assert result.forecasts["actual"].count() == 3 * 2 * 4
    assert (result.baseline, result.trust) == ("AutoETS", "poor")
    assert "96% lower than Naive's" in result.answer
    assert forecaster.backtest(frame, 4, baseline=baseline, origins=1).test_count == 1
    with pytest.raises(ValueError, match="baseline shares no"):
        forecaster.backtest(frame, 4, baseline=baseline, cutoffs=["2021-01-01"])


def test_a_list_of_forecast_frames_or_an_earlier_backtest_can_be_the_baseline(tiny_forecaster):
    frame, forecaster = (
        make_long_frame(make_growing_series()),
        create_stub_forecaster(tiny_forecaster, make_oracle(1.02)),
    )
    windows = [forecaster.predict_df(frame.groupby("item_id").head(length), 6) for length in (48, 50)]
    for baseline in (windows, forecaster.backtest(frame, 6).forecasts):
        scores = forecaster.backtest(frame, 6, baseline=baseline).scores
        assert scores.loc[BASELINE].tolist() == pytest.approx(scores.loc["in-context"].tolist())


def test_partitions_give_the_result_of_the_whole_table(tiny_forecaster):
    forecaster, frame = (
        create_stub_forecaster(tiny_forecaster),
        make_long_frame([*make_seasonal_series(4), np.arange(9.0)]),
    )
    options, output, partitions = BacktestOptions(cutoffs=["2022-01-01", "2023-01-01"]), OutputOptions(), []
    for names in (["s0", "s1"], ["s2", "s3"], ["s4"]):
        table, request = prepare_request(frame[frame["item_id"].isin(names)], 6, ReadOptions(), ForecastOptions())
        partitions.append(pickle.loads(pickle.dumps(run_trials(forecaster.predictor, table, request, options, output))))
    result, expected = (
        summarize_trials(partitions, table, options, output),
        forecaster.backtest(frame, 6, cutoffs=options.cutoffs),
    )
    assert result.answer == expected.answer
    for name in ("scores", "calibration", "by_level"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name))


def test_cutoffs_are_the_last_known_dates_and_all_origins_share_one_call(tiny_forecaster):
    forecaster, catalog = (
        create_stub_forecaster(tiny_forecaster),
        make_long_frame(make_seasonal_series(seed=1), names=list("abcdef")),
    )
    catalog = catalog[(catalog["item_id"] != "f") | (catalog["timestamp"] > "2022-01-01")]
    result = forecaster.backtest(make_long_frame(), 6, cutoffs=["2021-06-15", "2023-10-01"], examples=catalog)
    assert sorted(set(result.forecasts["cutoff"].astype(str))) == ["2021-06-01", "2023-10-01"]
    assert result.forecasts["actual"].count() == 6 * (6 + 2)
    (requests,) = forecaster.predictor.calls
    shapes = {(each.targets.lengths.max(), each.pool.lengths.max(), len(each.pool)) for each in requests}
    assert shapes == {(30, 30, 5), (58, 58, 6)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoffs": ["2030-01-01"]}, "needs values up to it"),
        ({"cutoffs": ["soon"]}, "Cannot read the cutoff"),
        ({"cutoffs": ["2022-01-01"], "origins": 2}, "replace origins"),
        ({"cutoffs": ["2022-01-01"], "ages": 2}, "only one kind"),
        ({"ages": [-1]}, "ages must be"),
        ({"ages": 2, "hierarchy": ["item_id"]}, "has no totals"),
        ({"like": {"s0": ["absent"]}}, "like names 'absent'"),
        ({"over": 7}, "over must be"),
        ({"prediction_length": 60}, "shorter horizon"),
    ],
)
def test_invalid_arguments_are_refused(tiny_forecaster, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_forecaster.backtest(make_long_frame(), **{"prediction_length": 6} | options)


def test_later_values_do_not_affect_a_forecast(tiny_forecaster):
    series = np.array(make_seasonal_series())
    changed = series + 50 * (np.arange(60) >= 48)
    first, second = (
        tiny_forecaster.backtest(make_long_frame(each), 6, cutoffs="2022-12-01").forecasts for each in (series, changed)
    )
    pd.testing.assert_frame_equal(*(frame.drop(columns=["actual", "baseline"]) for frame in (first, second)))


def test_errors_cancel_within_a_level_and_a_hierarchy_is_tested_after_reconciliation(tiny_forecaster):
    def forecast_with_opposite_errors(history, horizon):
        return make_oracle({100: 1.2, 200: 0.9}.get(round(history[0]), 1.0))(history, horizon)

    frame = make_long_frame(make_growing_series()).assign(region=lambda rows: rows["item_id"].isin(["s0", "s1"]))
    levels = (
        create_stub_forecaster(tiny_forecaster, forecast_with_opposite_errors)
        .backtest(frame, 6, hierarchy=["region"])
        .by_level
    )
    assert levels["wape"].to_dict() == pytest.approx({"total": 0, "region": 0, "series": 0.04}, abs=1e-3)
    result = tiny_forecaster.backtest(frame, 6, origins=1, hierarchy=["region"])
    expected = tiny_forecaster.predict_df(frame[frame["timestamp"] < "2023-07-01"], 6, hierarchy=["region"])
    np.testing.assert_allclose(result.forecasts["mean"], expected["mean"], rtol=1e-3)


def test_new_products_are_tested_on_past_launches_at_their_own_age(tiny_forecaster):
    forecaster, launches = create_stub_forecaster(tiny_forecaster), make_launches()
    result = forecaster.backtest(launches, 8, align="age")
    assert result.is_launch_test
    assert "on 7 past launches, at age 2, 4 and 8" in result.verdict
    assert {each.targets.lengths.max() for each in forecaster.predictor.calls[0]} == {2, 4, 8}
    result = forecaster.backtest(make_long_frame([[1.0, 3, 6]], "W", "2021-01-03", ["new"]), 8, examples=launches)
    assert set(result.forecasts["age"]) == {3}
    expected = launches.query("item_id == 'p4'")["target"][3:11]
    np.testing.assert_array_equal(result.forecasts.query("series == 'p4'")["actual"], expected)


def test_each_age_is_reported_separately(tiny_forecaster):
    result = tiny_forecaster.backtest(make_launches(gap=10), 8, ages=[0, 4], over=4)
    assert result.by_age["baseline"][0] == "repeating the launch before"
    for age, rows in result.forecasts.groupby("age"):
        wape = (rows["predictions"] - rows["actual"]).abs().sum() / rows["actual"].sum()
        assert result.by_age["wape"][age] == pytest.approx(wape)
        assert f"At age {age} it was off by" in result.answer
    assert result.totals.groupby("age")["actual"].sum().tolist() == pytest.approx(
        result.forecasts.groupby("age")["actual"].sum().tolist()
    )


def test_like_is_replayed_from_earlier_launches_only(tiny_forecaster):
    forecaster, launches = create_stub_forecaster(tiny_forecaster), make_launches(gap=10)
    new = make_long_frame([[np.nan]], "W", "2022-01-02", ["new"])
    result = forecaster.backtest(new, 8, examples=launches, like=["p7"])
    assert result.forecasts["series"].unique().tolist() == [f"p{row}" for row in range(1, 8)]
    first_values = [each.pool[0][0] for each in forecaster.predictor.calls[0]]
    assert first_values == launches.groupby("item_id")["target"].first().tolist()[:7]
    assert "xamples" not in result.answer


def test_like_is_tested_at_age_zero_in_a_table_with_no_new_product(tiny_forecaster):
    result = create_stub_forecaster(tiny_forecaster).backtest(make_launches(), 8, like=["p0", "p1"])
    assert result.by_age.index.tolist() == [0]


def test_flat_and_very_short_series_are_left_out_and_counted(tiny_forecaster):
    result = tiny_forecaster.backtest(make_long_frame([*make_seasonal_series(3), np.full(60, 5.0), np.arange(4.0)]), 6)
    assert result.left_out == 2
    assert "2 flat or very short" in result.answer
    assert result.by_series.index.tolist() == result.accuracy.index.tolist() == ["s0", "s1", "s2"]
    assert np.isfinite(result.scores.to_numpy()).all()
