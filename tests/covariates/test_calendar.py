import numpy as np
import pandas as pd
import pytest

from helpers import assert_same_forecast, make_long_frame
from icf.core.options import ForecastOptions, ReadOptions
from icf.pipeline.effects import compute_adjusted_targets
from icf.pipeline.forecast import prepare_request


def make_frame(factor, end, years=3.5, count=1, seed=0, freq="D", level=200):
    dates = pd.date_range(pd.Timestamp(end) - pd.Timedelta(days=round(365 * years)), end, freq=freq)
    noise = np.random.default_rng(seed).normal(1, 0.06, (count, len(dates)))
    return make_long_frame(list(level * factor(dates) * noise), freq, dates[0])


def compute_christmas_factor(dates):
    return np.select(
        [(dates.month == 12) & dates.day.isin([21, 22, 23, 24]), dates.strftime("%m%d") == "1225"], [4, 0], 1
    )


def assert_matches_factor(forecast, factor, level=200):
    expected = level * factor(pd.DatetimeIndex(forecast["timestamp"]))
    np.testing.assert_allclose(forecast["predictions"], expected, rtol=0.12, atol=1e-9)


PATTERNS = {
    "christmas": (compute_christmas_factor, "2023-12-17", "D"),
    "first of the month": (lambda dates: np.where(dates.day == 1, 3, 1), "2024-06-25", "D"),
    "last of the month": (lambda dates: np.where(dates.is_month_end, 2, 1), "2024-01-25", "D"),
    "before the last": (lambda dates: np.where(dates.days_in_month - dates.day == 1, 2, 1), "2024-01-25", "D"),
    "last working day": (lambda dates: np.where(dates == dates + pd.offsets.BMonthEnd(0), 2, 1), "2024-02-20", "B"),
    "fourth thursday": (
        lambda d: np.where((d.month == 11) & (d.day_of_week == 3) & ((d.day - 1) // 7 == 3), 0.4, 1),
        "2023-11-10",
        "D",
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("seed", range(3))
def test_recurring_days_are_learned_with_no_option(level_forecaster, name, seed):
    factor, end, freq = PATTERNS[name]
    assert_matches_factor(level_forecaster.predict_df(make_frame(factor, end, seed=seed, freq=freq), 40), factor)


def test_hourly_series_learn_whole_days(level_forecaster):
    assert_matches_factor(
        level_forecaster.predict_df(make_frame(compute_christmas_factor, "2023-12-23 11:00", 2.2, freq="h"), 72),
        compute_christmas_factor,
    )


def test_a_signed_series_gets_additive_effects(level_forecaster):
    frame = make_frame(compute_christmas_factor, "2023-12-17").assign(target=lambda rows: rows["target"] - 300)
    forecast = level_forecaster.predict_df(frame, 14)
    assert_matches_factor(
        forecast.assign(predictions=(forecast["predictions"] + 300).where(lambda y: y > 20, 0)),
        compute_christmas_factor,
    )


def test_a_short_series_gets_pooled_effects_and_an_unaffected_one_does_not(level_forecaster):
    older = make_frame(compute_christmas_factor, "2023-12-17", count=6)
    short = make_frame(compute_christmas_factor, "2023-12-17", 0.1, seed=1).assign(item_id="short")
    unaffected = make_frame(lambda dates: np.ones(len(dates)), "2023-12-17", seed=2).assign(item_id="unaffected")
    forecast = level_forecaster.predict_df(pd.concat([older, short, unaffected]), 14).set_index("item_id")
    assert forecast.loc["short", "predictions"].iloc[3:7].between(600, 900).all()
    assert forecast.loc["unaffected", "predictions"].between(180, 220).all()


def test_an_outlier_is_not_repeated_and_does_not_mask_a_recurring_day(level_forecaster):
    frame = make_frame(compute_christmas_factor, "2023-12-17")
    frame.loc[frame["timestamp"].isin(pd.to_datetime(["2022-12-19", "2021-12-28"])), "target"] = [999999, 900]
    assert_matches_factor(level_forecaster.predict_df(frame, 14, keep_outliers=True), compute_christmas_factor)


def test_weak_evidence_changes_nothing():
    rng = np.random.default_rng(0)
    week = 100 + 30 * np.sin(2 * np.pi * np.arange(1200) / 7)
    walks = 500 + rng.normal(size=(20, 1200)).cumsum(1)
    series = [*(week + rng.normal(0, 9, (20, 1200))), *walks, *rng.poisson(0.3, (20, 1200)), np.zeros(1200)]
    _, request = prepare_request(make_long_frame(series, "D"), 28, ReadOptions(), ForecastOptions())
    changed = [
        not np.array_equal(*pair) for pair in zip(compute_adjusted_targets(request, 0), request.targets, strict=True)
    ]
    assert sum(changed) <= 3


def test_later_values_of_other_series_do_not_leak(level_forecaster):
    early = make_frame(lambda dates: np.ones(len(dates)), "2021-12-17", 0.2).assign(item_id="early")
    others = make_frame(compute_christmas_factor, "2023-12-31", 2.3, count=4)
    with pytest.warns(UserWarning, match="end before the others"):
        forecast = level_forecaster.predict_df(pd.concat([early, others]), 14)
    assert_same_forecast(forecast.head(14), level_forecaster.predict_df(early, 14))
