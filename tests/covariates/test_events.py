import holidays
import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame
from icf.covariates.events import OBSERVED_SUFFIX, REFERENCE_YEARS, load_public_holidays

RETAIL_WEEK = np.array([1000, 1050, 1000, 960, 900, 300, 250])
CHECKED_YEARS = range(2024, 2033)


def make_history(dates, expected, horizon, seed=0, noise=0.04):
    values = expected * np.random.default_rng(seed).normal(1, noise, len(dates))
    return pd.DataFrame({"timestamp": dates, "target": values})[:-horizon]


def find_holidays(code, dates, text=""):
    calendar = holidays.country_holidays(code, years=set(dates.year), language="en_US")
    return dates.isin(pd.to_datetime([day for day, label in calendar.items() if text in label]))


def assert_forecast(forecaster, dates, expected, horizon, events, steps=slice(None), seeds=range(3)):
    """The median over seeds is within 15% of `expected`."""
    histories = (make_history(dates, expected, horizon, seed) for seed in seeds)
    medians = [forecaster.predict_df(history, horizon, holidays=events)["predictions"] for history in histories]
    np.testing.assert_allclose(np.median(medians, 0)[steps], expected[-horizon:][steps], rtol=0.15, atol=1e-9)


def test_an_estimated_date_is_the_same_holiday(level_forecaster):
    dates = pd.date_range("2023-01-01", "2027-03-15")
    assert "estimated" in holidays.AE(years=2027, language="en_US")["2027-03-10"]
    assert_forecast(level_forecaster, dates, 100 + 100 * find_holidays("AE", dates, "Eid al-Fitr"), 14, "AE")


def test_a_holiday_seen_once_is_learned(level_forecaster):
    dates = pd.date_range("2026-01-01", "2027-03-14")
    assert_forecast(level_forecaster, dates, 100 + 100 * find_holidays("AE", dates, "Eid al-Fitr"), 10, "AE")


def test_a_shop_that_closes_on_all_holidays_closes_on_a_new_one(level_forecaster):
    dates = pd.date_range("2023-01-01", "2023-10-05")
    assert_forecast(level_forecaster, dates, np.where(find_holidays("DE", dates), 0, 100), 7, "DE")


def test_a_substituted_day_belongs_to_the_longest_holiday_nearby():
    events = load_public_holidays("CN", REFERENCE_YEARS)
    names = events.set_index(pd.to_datetime(events["start"], unit="s"))["name"]
    assert names["2025-10-06":"2025-10-07"].tolist() == ["Mid-Autumn Festival", "National Day (observed)"]


@pytest.mark.parametrize("factor", [0, 0.3])
def test_a_first_observed_day_gets_its_holidays_effect(level_forecaster, factor):
    dates = pd.date_range("2022-01-01", "2026-07-06")
    assert_forecast(
        level_forecaster, dates, np.where(find_holidays("US", dates, "Independence"), 100 * factor, 100), 7, "US"
    )


def test_an_observed_day_that_was_ordinary_stays_ordinary(level_forecaster):
    dates = pd.date_range("2016-01-01", "2022-12-28")
    assert_forecast(level_forecaster, dates, np.where(dates.strftime("%m%d") == "1225", 30, 100), 7, "US")


def test_substituted_days_and_a_new_eve_belong_to_their_holiday(weekday_forecaster):
    dates = pd.date_range("2021-06-01", "2025-02-04")
    is_festival = find_holidays("CN", dates) & (dates.day_of_year > 15) & (dates.month <= 2)
    expected = np.where(dates.day_of_week < 5, 1000, 800) * np.where(is_festival, 0.25, 1)
    assert_forecast(weekday_forecaster, dates, expected, 11, "CN")


@pytest.mark.parametrize("share", ["first day", "each day"])
def test_a_holiday_moves_between_months(level_forecaster, share):
    days, months = pd.date_range("2014", "2025-02-28"), pd.date_range("2014", "2025-02", freq="MS")
    is_festival = pd.Series(find_holidays("CN", days) & (days.day_of_year > 15) & (days.month <= 2), days)
    if share == "first day":
        is_actual = pd.Series(find_holidays("CN", days, "Spring Festival"), days)
        is_festival = 7 * (is_actual & (is_actual.groupby(days.year).cumsum() == 1))
    assert_forecast(level_forecaster, months, 1000 - 50 * is_festival.resample("MS").sum().to_numpy(), 2, "CN")


def test_an_eve_seen_only_on_weekends_borrows_from_its_holiday(weekday_forecaster):
    dates = pd.date_range("2016-01-01", "2018-12-25")
    is_closed = find_holidays("US", dates, "Christmas") | (dates.strftime("%m%d") == "1224")
    assert_forecast(
        weekday_forecaster, dates, np.where(is_closed, 220, RETAIL_WEEK[dates.day_of_week]), 4, "US", seeds=range(5)
    )


def test_a_holiday_seen_only_on_weekends_borrows_from_the_others(weekday_forecaster):
    dates = pd.date_range("2021-01-01", "2023-12-27")
    expected = np.where(find_holidays("DE", dates), 250, RETAIL_WEEK[dates.day_of_week])
    assert_forecast(weekday_forecaster, dates, expected, 7, "DE")


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_an_events_time_of_day_is_used(level_forecaster, zone):
    hours = pd.date_range("2024-03-01", "2024-04-11 13:00", freq="h", tz=zone)
    times = hours[np.r_[72 * np.arange(13) + np.random.default_rng(0).integers(8, 21, 13), -1]]
    events = pd.DataFrame(
        {"date": (times.tz_convert("UTC") if zone else times) + pd.Timedelta("20min"), "name": "push"}
    )
    assert_forecast(level_forecaster, hours, np.where(hours.isin(times), 400, 100), 14, events)


def test_an_event_with_no_time_covers_every_hour_of_its_day(level_forecaster):
    hours = pd.date_range("2024-03-01", "2024-04-11 23:00", freq="h")
    days = pd.date_range(end="2024-04-11", periods=5, freq="9D")
    assert_forecast(
        level_forecaster, hours, np.where(hours.normalize().isin(days), 200, 100), 36, pd.DataFrame({"date": days})
    )


@pytest.mark.parametrize("horizon", [5, 3], ids=["inside the horizon", "past the horizon"])
def test_weeks_around_an_event_get_their_effects(level_forecaster, horizon):
    weeks = pd.date_range("2019-01-07", "2024-09-09", freq="W-MON")
    starts = pd.to_datetime(["2019-07-08", "2020-08-10", "2021-06-14", "2022-08-22", "2023-07-17", "2024-09-02"])
    expected = np.full(len(weeks), 1000)
    expected[weeks.get_indexer(starts)[:, None] + np.arange(-2, 2)] = [1300, 1400, 100, 1300]
    days = [day for start in starts for day in pd.date_range(start, periods=7)]
    stop = len(weeks) - 5 + horizon
    assert_forecast(
        level_forecaster, weeks[:stop], expected[:stop], horizon, pd.DataFrame({"date": days, "name": "shutdown"})
    )


@pytest.mark.parametrize("freq", ["D", "W-MON", "MS"])
def test_holidays_without_an_effect_change_little(level_forecaster, freq):
    dates = pd.date_range(end="2024-12-31", periods={"D": 1100, "W-MON": 260, "MS": 96}[freq], freq=freq)
    history = make_history(dates, np.full(len(dates), 100), 12, noise=0.1)
    with_holidays, without = (
        level_forecaster.predict_df(history, 12, holidays=code)["predictions"] for code in ("US", None)
    )
    np.testing.assert_allclose(with_holidays, without, rtol=0.03)


def compute_easter_factor(dates):
    mondays = [pd.Timestamp(year, 1, 1) + pd.offsets.Easter() + pd.offsets.Day() for year in range(2018, 2026)]
    return np.where(dates.isin(mondays), 0.3, 1)


@pytest.mark.parametrize("source", ["region", "column", "frame"])
def test_a_movable_holiday_comes_from_a_region_a_column_or_a_frame(level_forecaster, source):
    dates = pd.date_range("2020-01-01", "2024-04-04")
    factor = compute_easter_factor(dates)
    history = make_history(dates, 200 * factor, 10)
    events = {"region": "DE-BY", "column": "country", "frame": pd.DataFrame({"day": dates[factor < 1], "name": "fair"})}
    assert level_forecaster.predict_df(history, 10)["predictions"].min() > 170
    history = history.assign(country="DE") if source == "column" else history
    forecast = level_forecaster.predict_df(history, 10, holidays=events[source])
    np.testing.assert_allclose(forecast["predictions"], 200 * factor[-10:], rtol=0.12)


@pytest.mark.parametrize(("freq", "side"), [("W-SUN", "right"), ("W-MON", "left")])
def test_a_week_contains_the_holidays_of_its_days(level_forecaster, freq, side):
    days = pd.date_range("2018-02-05", "2024-04-14")
    weeks = pd.Series(200 * compute_easter_factor(days), days).resample(freq, closed=side, label=side).min()
    assert_forecast(level_forecaster, weeks.index, weeks.to_numpy(), 4, "DE")


@pytest.mark.parametrize("code", ["DE-Augsburg", "de-AUGSBURG", "CH-Stadt Zurich", "US-california", "DEU-by"])
def test_a_region_is_accepted_in_any_case(level_forecaster, code):
    assert len(level_forecaster.predict_df(make_long_frame(freq="D"), 3, holidays=code)) == 18


@pytest.mark.parametrize(("code", "start", "years"), [("UA", "2022-12-01", "2023"), ("GW", "2022-12-01", "2022")])
def test_years_that_the_package_lacks_are_named(level_forecaster, code, start, years):
    with pytest.warns(UserWarning, match=f"no holidays for '{code}' in {years},"):
        level_forecaster.predict_df(make_long_frame(freq="D", start=start), 3, holidays=code)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ("Atlantis", "Unknown holidays 'Atlantis'.*such as DE"),
        ("XX", "Unknown holidays 'XX'"),
        ("MAY", "Unknown holidays 'MAY'"),
        ("DE-ZZ", "regions of DE are .*BY"),
        (["2024-01-01"], "a frame of events"),
        (pd.DataFrame({"name": ["fair"]}), "with a date"),
    ],
)
def test_invalid_holidays_raise_a_clear_error(level_forecaster, events, message):
    with pytest.raises(ValueError, match=message):
        level_forecaster.predict_df(make_long_frame(freq="D"), 3, holidays=events)


def test_every_label_of_every_country_resolves_to_a_plain_holiday_name():
    for code in holidays.list_supported_countries(include_aliases=False):
        events = load_public_holidays(code, CHECKED_YEARS)
        names = {name.removesuffix(OBSERVED_SUFFIX) for name in events["name"]}
        assert not [name for name in names if any(word in name for word in ("estimated", "observed", "ubstitute"))], (
            code
        )
        actual = holidays.country_holidays(code, years=CHECKED_YEARS, observed=False, language="en_US")
        labels = {label.removesuffix(" (estimated)") for day in actual for label in actual.get_list(day)}
        assert names <= labels | {"Day off"}, code


def test_a_renamed_holiday_keeps_one_name():
    events = load_public_holidays("NZ", REFERENCE_YEARS)
    assert "Queen's Birthday" in holidays.NZ(years=2021).values()
    assert events.loc[events["name"].str.contains("Birthday"), "name"].unique().tolist() == ["King's Birthday"]
