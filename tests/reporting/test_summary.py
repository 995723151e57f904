from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_long_frame, make_seasonal_series
from icf.reporting import formatting
from icf.reporting.summary import ForecastSummary


def build_constant_frame(*levels, length=24):
    return make_long_frame([np.full(length, float(level)) for level in levels])


def test_every_total_is_a_sum_of_means(build_results, shops):
    results = build_results(**shops, paths=True)
    summary = ForecastSummary(results)
    totals = summary.rows.set_index("name")["value"] / (12 * 1.1)
    expected = {"All series": 3600, "North": 1000, "South/S1": 1100, "toaster": 2000, "S2/kettle": 700}
    assert totals[list(expected)].to_dict() == pytest.approx(expected)
    assert results.forecast.median.sum() < 0.995 * summary.rows["value"][0]
    band = results.paths.summary(by=[], over=12).iloc[0]
    assert summary.headlines == [
        "The forecast for the next 12 months totals 47,520, 10% more than the same period last year (43,200). "
        f"The forecast's 80% band runs from {band['0.1']:,.0f} to {band['0.9']:,.0f}."
    ]


@pytest.mark.parametrize(
    ("freq", "year"), [("MS", 12), ("ME", 12), ("QS", 4), ("YS", 1), ("W", 52), ("D", 364), ("B", 260), ("h", 8736)]
)
def test_last_year_is_the_same_season_and_weekday(build_results, freq, year):
    values = 10.0 + np.arange(year + 20)
    summary = ForecastSummary(build_results(make_long_frame([values], freq), 1))
    assert summary.comparison_name == "Last year"
    assert summary.rows["previous"][0] == values[-year]


def test_less_than_a_year_is_not_called_last_year(build_results):
    [headline] = ForecastSummary(build_results(make_long_frame([np.full(360, 100.0)], "D"), 14, growth=0.8)).headlines
    assert headline == "The forecast for the next 14 days totals 1,120, 20% less than the 14 days before (1,400)."
    weekends = make_long_frame([np.tile([100.0] * 4 + [10, 10, 10], 4)], "D")
    [headline] = ForecastSummary(build_results(weekends, 3, growth=11)).headlines
    assert "totals 330, 10% more than the same period 7 days earlier (300)" in headline
    [headline] = ForecastSummary(build_results(build_constant_frame(100, length=3))).headlines
    assert headline.endswith("with too little history to compare it with.")


def test_the_change_covers_only_steps_with_a_previous_value(build_results):
    with_new_series = pd.concat([build_constant_frame(300, 300), build_constant_frame(0, 0, 100).tail(2)])
    [headline] = ForecastSummary(build_results(with_new_series)).headlines
    assert "totals 9,240. Counting only what has an earlier value, it is 10% more" in headline
    assert "(8,140 against 7,400)" in headline
    [headline] = ForecastSummary(build_results(build_constant_frame(100), 24)).headlines
    assert "totals 2,640. Over the first 12 months, it is 10% more" in headline


def test_a_change_from_below_zero_is_an_amount(build_results):
    [headline] = ForecastSummary(build_results(build_constant_frame(-100))).headlines
    assert "-1,320, 120 less than" in headline
    assert "%" not in headline


def test_a_series_that_ended_earlier_is_not_added_to_the_future(build_results):
    df = pd.concat([build_constant_frame(100, 200), build_constant_frame(0, 0, 900, length=10).tail(10)])
    summary = ForecastSummary(build_results(df, paths=True))
    assert summary.rows["value"][0] == pytest.approx(300 * 12 * 1.1)
    assert summary.rows["high"][0] < 4000
    assert "leave out 1 series" in summary.notes[0]
    assert "not in the totals" in summary.rows["flags"].iloc[-1][-1]


def test_targets_are_not_added_together(build_results):
    df = build_constant_frame(100, 200).rename(columns={"target": "units"}).assign(revenue=lambda df: 10 * df["units"])
    summary = ForecastSummary(build_results(df, target=["units", "revenue"], paths=True))
    assert [text.partition(", 10%")[0] for text in summary.headlines] == [
        "revenue: The forecast for the next 12 months totals 39,600",
        "units: The forecast for the next 12 months totals 3,960",
    ]


def test_a_past_total_holds_only_what_was_recorded(build_results):
    large, small = np.full(24, 1000.0), np.full(24, 1.0)
    large[5], small[7], large[9] = np.nan, np.nan, 1e6
    total = ForecastSummary(build_results(make_long_frame([large, small]), keep_outliers=True)).history[0]
    np.testing.assert_array_equal(total[4:10], [1001, np.nan, 1001, 1000, 1001, 1e6 + 1])


def test_flags_name_large_changes_gaps_and_short_histories(build_results):
    series = [np.full(24, 100.0) for _ in range(4)]
    series[2][-3:], series[3][:-2] = np.nan, np.nan
    results = build_results(make_long_frame(series), growth=np.array([1.1, 0.5, 1.1, 1.1]), missing="unknown")
    assert ForecastSummary(results).rows["flags"].tolist()[1:] == [
        [],
        ["Down 50% on last year"],
        ["No value for its last 3 months"],
        ["Only 2 months of history"],
    ]


def test_series_are_flagged_where_the_baseline_has_a_lower_error(build_results):
    results = build_results(make_long_frame(make_seasonal_series(3)), growth=1.0, tested=[0, 1])
    accuracy = results.backtest.accuracy.assign(wape=[0.5, 0.1], baseline_wape=0.2)
    rows = ForecastSummary(replace(results, backtest=replace(results.backtest, accuracy=accuracy))).rows[1:]
    assert ["clearly worse" in " ".join(flags) for flags in rows["flags"]] == [True, False, False]
    assert rows["tested_count"].tolist() == [1, 1, 0]


@given(st.integers(-12, 12), st.sampled_from([0, 1e3, 1e9]))
def test_formatted_numbers_preserve_differences(exponent, level):
    values = (level + np.array([1.0, 2.5, 1.7, 3.1])) * 10.0**exponent
    formatted = [
        float(formatting.format_number(value, formatting.choose_decimals(values)).replace(",", "")) for value in values
    ]
    np.testing.assert_allclose(np.diff(formatted), np.diff(values), rtol=0.15)


def test_both_occurrences_of_a_repeated_hour_have_distinct_labels():
    times = pd.date_range("2024-10-27 02:00+02:00", periods=2, freq="h").tz_convert("Europe/Berlin")
    assert formatting.format_times(times) == ["27 Oct 2024 02:00 CEST", "27 Oct 2024 02:00 CET"]


def test_the_error_of_a_total_covers_its_tested_series(build_results, shops):
    df = shops["df"].assign(target=lambda df: df["target"] + np.random.default_rng(0).normal(0, 20, len(df)))
    results = build_results(**shops | {"df": df}, horizon=3, tested=range(5))
    rows = ForecastSummary(results).rows.set_index("name")
    north = results.backtest.forecasts.query("store < 'S'").groupby("timestamp")[["mean", "actual"]].sum()
    assert rows["wape"]["North"] == pytest.approx((north["mean"] - north["actual"]).abs().sum() / north["actual"].sum())
    assert rows["tested_count"][["North", "South", "South/S2", "All series"]].tolist() == [4, 1, 0, 5]
    assert np.isnan(rows["wape"]["South/S2"])


@pytest.mark.parametrize(
    "name", ["price", "Unit Price", "avgPrice", "Verkaufspreis", "Цена", "单价", "churn_rate", "margin %"]
)
def test_prices_and_rates_are_averaged_and_have_no_total(build_results, name):
    df = build_constant_frame(2, 3, 4, 5).rename(columns={"target": name})
    summary = ForecastSummary(build_results(df, target=name, paths=True))
    rows = summary.rows
    assert rows["name"].tolist() == ["s0", "s1", "s2", "s3"]
    assert rows[["value", "previous", "change"]].iloc[0].tolist() == pytest.approx([2.2, 2, 0.1])
    assert rows["value"].between(rows["low"] - 0.3, rows["high"] + 0.3).all()
    assert summary.headlines == [
        "4 series hold prices, rates or levels, so they have no total. "
        "Their median change on the same period last year is +10.0%."
    ]


@pytest.mark.parametrize(
    ("name", "options", "is_summed"),
    [
        ("total_price", {}, True),
        ("price", {"aggregate": "sum"}, True),
        ("corporate", {}, True),
        ("units", {"title": "prices.csv"}, True),
        ("target", {"title": "sales_and_prices.csv"}, True),
        ("target", {"title": "fuel_prices.csv"}, False),
        ("target", {"aggregate": "mean"}, False),
    ],
)
def test_additivity_follows_the_target_the_file_name_and_aggregate(build_results, name, options, is_summed):
    df = build_constant_frame(2, 3).rename(columns={"target": name})
    assert ForecastSummary(build_results(df, target=name, **options)).total_count == is_summed


def test_a_product_named_like_a_measure_is_summed(build_results):
    df = make_long_frame([np.full(24, 10.0)] * 5, names=["Price tag", "Storage units", "mug", "cup", "jug"])
    assert ForecastSummary(build_results(df)).rows["value"][0] == pytest.approx(50 * 12 * 1.1)


def test_the_measures_of_a_wide_table_are_not_added_together(build_results):
    levels = {"north units": 10, "south units": 20, "north revenue": 300, "south revenue": 400, "price": 7}
    df = pd.DataFrame({"timestamp": pd.date_range("2023-01-01", periods=24, freq="MS"), **levels})
    headlines = ForecastSummary(build_results(df, paths=True)).headlines
    assert sorted(text.partition(", 10%")[0] for text in headlines) == [
        "price: The forecast for the next 12 months averages 7.70",
        "revenue: The forecast for the next 12 months totals 9,240",
        "units: The forecast for the next 12 months totals 396",
    ]


@pytest.mark.parametrize(
    ("columns", "expected_totals"),
    [
        (["north", "south", "east", "Shelf price"], {"All but prices and rates": 396}),
        (["Price index", "Change on month", "Change on year"], {}),
    ],
)
def test_columns_of_prices_and_changes_are_in_no_total(build_results, columns, expected_totals):
    df = pd.DataFrame({"timestamp": pd.date_range("2023-01-01", periods=24, freq="MS"), **dict.fromkeys(columns, 10)})
    summary = ForecastSummary(build_results(df))
    assert summary.rows[: summary.total_count].set_index("name")["value"].to_dict() == pytest.approx(expected_totals)
