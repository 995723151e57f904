import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_long_frame
from icf import score
from icf.evaluation.accuracy import estimate_share

ACTUALS = make_long_frame([[10, 10, 10, 10], [30, 30, 30, 50]], start="2024-01-01", names=["007", "7"])
WEEKLY = make_long_frame([np.arange(10.0), np.full(10, 5.0)], "W", "2024-01-07", ["007", "7"])


def build_forecast(medians, start="2024-03-01", freq="MS"):
    frame = make_long_frame(medians, freq, start, ["007", "7"]).rename(columns={"target": "predictions"})
    median = frame["predictions"]
    return frame.assign(**{"0.1": median - 3, "0.9": median + 3, "mean": median + 1})


def build_statsforecast_frame(forecast):
    """The layout of StatsForecast.forecast(level=[80]), with a second model that has no intervals."""
    columns = {"item_id": "unique_id", "timestamp": "ds", "predictions": "AutoETS"}
    columns |= {"0.1": "AutoETS-lo-80", "0.9": "AutoETS-hi-80"}
    return forecast[list(columns)].rename(columns=columns).assign(Naive=10.0)


def test_a_forecast_is_scored_where_its_outcome_is_known():
    result = score(build_forecast([[12, 8, 0], [30, 40, 0]]).astype(str), ACTUALS.sample(frac=1, random_state=0))
    wql = 2 * (0.1 + 0.5 + 0.5 + 0.1 + 0.3 + 0.3 + 1.3 + 6.3) / 8 / 25
    expected = {"wape": 0.14, "bias": -0.06, "coverage": 0.75, "wql": wql}
    assert result.scores.loc["forecast"].to_dict() == pytest.approx(expected)
    assert result.by_series["wape"].to_dict() == {"007": 0.2, "7": 0.125}
    assert result.by_step["wape"].tolist() == [0.05, 0.2]
    assert result.calibration.iloc[:, :3].to_numpy().tolist() == [[0.1, 1, 4], [0.9, 0.25, 4]]
    assert "off by 14%, and its total was 6.0% too low" in result.answer
    assert "lack of an outcome: 2 rows" in result.answer
    assert "exceeded" in repr(result)


def test_two_forecasts_are_compared_on_shared_rows():
    result = score(build_forecast([[99, 8], [99, 40]]), ACTUALS, against=build_forecast([[9], [27]], "2024-04-01"))
    assert result.scores["wape"].to_dict() == {"forecast": 0.2, "other": 0.4}
    assert result.by_series["other_wape"].tolist() == [0.1, 0.46]
    assert "50% lower than the other's, and lower on 1 of 2 series" in result.answer


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: (
            frame.set_index(["item_id", "timestamp"]).rename(columns={"predictions": "0.5"}).iloc[:, [3, 1, 0, 2]]
        ),
        lambda frame: (
            frame.set_index(["item_id", "timestamp"]).drop(columns="mean").rename(columns={"predictions": "mean"})
        ),
        lambda frame: pd.concat([frame.iloc[:, :2].assign(target_name="target"), frame.iloc[:, 2:5]], axis=1),
        build_statsforecast_frame,
        lambda frame: build_statsforecast_frame(frame).set_index("unique_id"),
        lambda frame: build_statsforecast_frame(frame).reset_index(),
        lambda frame: build_statsforecast_frame(frame).rename(columns={"unique_id": "sku", "ds": "month"}),
    ],
    ids=["autogluon", "autogluon-no-median", "chronos", "statsforecast", "id-index", "row-index", "custom-columns"],
)
def test_frames_of_other_libraries_are_read_unchanged(convert):
    scores = score(convert(build_forecast([[12, 8], [30, 40]])), ACTUALS).scores.iloc[0]
    assert scores[["wape", "coverage"]].tolist() == [0.14, 0.75]


def test_the_row_numbers_of_a_csv_file_are_not_ids():
    text = build_statsforecast_frame(build_forecast([[12, 8], [30, 40]])).to_csv()
    assert score(pd.read_csv(io.StringIO(text), dtype=str), ACTUALS).scores["wape"]["AutoETS"] == 0.14


def test_each_statsforecast_model_gets_a_row():
    forecast = build_forecast([[12, 8], [30, 40]])
    actuals = ACTUALS.set_axis(["unique_id", "ds", "y"], axis=1)
    result = score(forecast, actuals, against=build_statsforecast_frame(forecast))
    assert result.scores["wape"].to_dict() == {"forecast": 0.14, "AutoETS": 0.14, "Naive": 0.6}
    assert result.scores["wql"]["AutoETS"] == result.scores["wql"]["forecast"]
    assert result.calibration["model"].tolist() == ["forecast", "forecast", "AutoETS", "AutoETS"]


def test_a_cross_validation_frame_is_scored_by_step_from_each_cutoff():
    windows = [build_statsforecast_frame(build_forecast([[10, 20], [30, 30]], f"2024-0{month}-01")) for month in (2, 3)]
    for month, window in enumerate(windows, 1):
        window.insert(2, "cutoff", pd.Timestamp(2024, month, 1))
        window.insert(3, "y", -1.0)
    result = score(pd.concat(windows), ACTUALS)
    assert result.scores.index.tolist() == ["AutoETS", "Naive"]
    assert result.by_step["wape"].tolist() == [0, 0.4]


def test_saved_lead_time_totals_are_scored_against_weekly_actuals():
    totals = build_forecast([[6, 18, 0], [20, 20, 0]], "2024-01-07", "4W")
    result = score(totals, WEEKLY, over=4, quantile_levels=[0.9])
    assert result.forecasts["actual"].tolist() == [6, 22, 20, 20]
    assert result.calibration.iloc[:, :3].to_numpy().tolist() == [[0.9, 0.25, 4]]
    with pytest.raises(ValueError, match=r"--over.*4 steps apart"):
        score(totals, WEEKLY)
    with pytest.raises(ValueError, match="4 steps apart"):
        score(totals, WEEKLY, over=3)
    with pytest.raises(ValueError, match=r"quantile_levels has 0.95"):
        score(totals, WEEKLY, over=4, quantile_levels=[0.95])


def test_one_total_for_each_series_is_not_taken_for_one_step():
    actuals = make_long_frame([[10.0] * 6, [20.0] * 6, [30.0] * 6])
    totals = actuals[actuals["timestamp"] == "2019-04-01"].assign(predictions=lambda rows: 3 * rows.pop("target"))
    with pytest.raises(ValueError, match="--over 1"):
        score(totals, actuals)
    assert [score(totals, actuals, over=over).scores["wape"].item() for over in (1, 3)] == [2, 0]
    assert score(totals.assign(predictions=[11, 19, 50]), actuals).scores["wape"].item() > 0


def test_each_series_may_have_its_own_lead_time():
    actuals = WEEKLY.assign(lead_time=np.repeat([3, 2], 10))
    result = score(build_forecast([[1], [1]], "2024-01-14", "W"), actuals, over="lead_time")
    assert result.forecasts["actual"].tolist() == [6, 10]


def test_a_forecast_of_single_steps_is_summed_by_its_means_and_has_no_quantiles():
    result = score(build_forecast(np.ones((2, 5)), "2024-01-07", "W"), WEEKLY, over=2)
    assert result.forecasts[["predictions", "actual"]].to_numpy().tolist() == [[4, 1], [4, 5], [4, 10], [4, 10]]
    assert result.calibration.empty


@pytest.mark.parametrize("missing", [None, "zero"])
def test_unavailable_steps_and_their_totals_are_not_scored(missing):
    actuals = WEEKLY.assign(in_stock=np.arange(20) != 11)
    options = {"availability": "in_stock", "missing": missing}
    assert len(score(build_forecast(np.ones((2, 4)), "2024-01-07", "W"), actuals, **options).forecasts) == 7
    totals = score(build_forecast(np.ones((2, 2)), "2024-01-07", "4W"), actuals, over=4, **options)
    assert totals.forecasts["actual"].tolist() == [6, 22, 20]


def test_one_new_month_is_enough_and_an_absent_series_may_be_zero():
    forecast, april = build_forecast([[1, 2], [1, 40]]), ACTUALS.tail(1)
    assert score(forecast, april).scores["wape"].item() == 0.2
    assert score(forecast, april, missing="zero").scores["wape"].item() == 0.24


def test_a_total_counts_absent_first_steps_as_zero():
    totals = build_forecast([[1], [1]], "2024-01-07", "W")
    assert score(totals, WEEKLY.drop([10, 11]), over=4, missing="zero").forecasts["actual"].tolist() == [6, 10]


def test_a_forecast_within_one_week_does_not_make_business_days_daily():
    actuals = make_long_frame([np.arange(1.0, 31)], "B", "2024-01-01", ["7"])
    assert score(build_forecast([[1, 1], [26, 27]], "2024-02-05", "B"), actuals).scores["wape"].item() == 0


def test_a_month_is_not_scored_against_its_first_day():
    with pytest.raises(ValueError, match="frequency"):
        score(build_forecast([[1, 1], [1, 1]]), make_long_frame([np.arange(31.0)], "D", "2024-03-01", ["7"]))


def test_a_grand_total_is_scored_against_the_sum():
    total = pd.DataFrame({"timestamp": ["2024-04-01"], "predictions": [66.0]})
    assert score(total, ACTUALS).scores["bias"].item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("forecast", "message"),
    [
        (ACTUALS, "then 'predictions'"),
        ([], "then 'predictions'"),
        (build_forecast([[1, 1], [1, 1]], "2030-01-01"), "no value for any forecast row"),
        (build_forecast([[1, 1], [1, 1]], "2024-01-01", "QS"), "frequency"),
        (build_forecast([[1, np.nan], [1, 1]]), "empty cell"),
        (pd.concat([build_forecast([[1], [1]])] * 2), "repeats"),
    ],
)
def test_invalid_forecasts_are_refused(forecast, message):
    with pytest.raises(ValueError, match=message):
        score(forecast, ACTUALS)


@given(st.integers(1, 19), st.integers(2, 9))
def test_duplicating_outcomes_within_a_cluster_does_not_narrow_the_interval(positive_count, copies):
    differences, clusters = np.arange(20.0) < positive_count, np.arange(20)
    share, _, low, high = estimate_share(1.0 * differences, [clusters])
    duplicated = estimate_share(np.repeat(1.0 * differences, copies), [np.repeat(clusters, copies)])
    assert duplicated == pytest.approx((share, 20 * copies, low, high))
    assert 0 < low < share < high < 1


def test_the_interval_of_independent_outcomes_is_wilsons():
    assert estimate_share(1.0 * (np.arange(100) < 5), []) == pytest.approx((0.05, 100, 0.0215, 0.1118), abs=1e-4)
