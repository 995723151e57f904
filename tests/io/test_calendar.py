import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date

from icf.io.calendar import parse_calendar
from icf.io.options import TableOptions
from icf.io.table import read_table

MONTHS = pd.period_range("2021-01", periods=30, freq="M")
MONDAYS = pd.date_range("2019-11-04", periods=60, freq="W-MON")


def make_sales(times, name="date"):
    columns = times if isinstance(times, dict) else {name: times}
    frame = pd.DataFrame({key: list(cells) for key, cells in columns.items()})
    return frame.assign(sales=np.arange(len(frame)) + 100)


def make_table(times, **options):
    return read_table(pd.DataFrame({"date": times, "sales": np.arange(len(times)) + 100}), TableOptions(**options))


def assert_continues(table, count, expected_times):
    assert table.panel.values.tolist() == list(range(100, 100 + count))
    assert table.get_future_times(len(expected_times)).astype(str).tolist() == expected_times


@pytest.mark.parametrize(
    "parts",
    [
        {"year": MONTHS.year, "month": MONTHS.month},
        {"Month": MONTHS.strftime("%B"), "Year": MONTHS.year},
        {"year": MONTHS.year, "quarter": MONTHS.strftime("Q%q"), "month": MONTHS.strftime("%b")},
        {"Jahr": MONTHS.year, "Monat": [format_date(month.start_time, "MMMM", "de") for month in MONTHS]},
        {"year": np.where(MONTHS.month == 1, MONTHS.year.astype(str), ""), "month": MONTHS.month},
        {"month": MONTHS.strftime("%m%Y")},
        {"month": MONTHS.strftime("%Y.%m")},
        {"yr": MONTHS.year % 100, "mo": MONTHS.strftime("%m - %b")},
        {"year": MONTHS.year, "period": MONTHS.strftime("M%m")},
        {"year": MONTHS.year, "label": MONTHS.strftime("%B")},
        {"period": MONTHS.strftime("%YM%m")},
        {"month": [f"{month.year}年{month.month}月" for month in MONTHS]},
    ],
)
def test_months_from_parts_and_codes(read, parts):
    assert_continues(read(make_sales(parts)), 30, ["2023-07", "2023-08"])


@pytest.mark.parametrize(
    "parts",
    [
        {"year": MONDAYS.strftime("%G"), "week": MONDAYS.strftime("%V")},
        *({"week": MONDAYS.strftime(form)} for form in ("%G%V", "%G W%V", "%G-%V", "KW %V/%G", "%V/%G")),
        {"period": MONDAYS.strftime("%G%V")},
    ],
)
def test_weeks_from_parts_and_codes(read, parts):
    assert_continues(read(make_sales(parts)), 60, ["2020-12-28", "2021-01-04"])


def test_column_name_disambiguates_weeks_and_months(read):
    codes = range(202401, 202413)
    assert_continues(read(make_sales(codes, "week")), 12, ["2024-03-25"])
    assert_continues(read(make_sales(codes, "month")), 12, ["2025-01"])


def test_other_parts_and_codes(read):
    hours, quarters = pd.date_range("2024-02-27", periods=72, freq="h"), pd.period_range("2022Q1", "2023Q4", freq="Q")
    days = {"year": hours.year, "month": hours.month, "day": hours.day}
    for parts in (
        days | {"hour": hours.hour},
        {"date": hours.strftime("%d.%m.%Y"), "time": hours.strftime("%I:%M %p")},
        {"Order date": hours.date, "hour": hours.hour},
        {"time": hours.strftime("%Y%m%d%H")},
    ):
        assert_continues(read(make_sales(parts)), 72, ["2024-03-01 00:00:00", "2024-03-01 01:00:00"])
    for parts in (
        {"year": quarters.year, "quarter": quarters.quarter},
        {"year": quarters.year, "period": quarters.quarter},
        {"date": quarters.strftime("%qQ%y")},
    ):
        assert_continues(read(make_sales(parts)), 8, ["2024Q1"])
    assert_continues(read(make_sales(["2022 H2", "2023 H1", "2023 H2"])), 3, ["2024-01-01", "2024-07-01"])
    assert_continues(read(make_sales(["2009/10", "2010/11", "2011/12"], "year")), 3, ["2012"])
    assert_continues(read(make_sales(["Week 9", "Week 10", "Week 11"], "week")), 3, ["12"])


def test_monthly_serial_dates(read):
    assert_continues(
        read(make_sales((MONTHS.to_timestamp() - pd.Timestamp("1899-12-30")).days, "timestamp")), 30, ["2023-07-01"]
    )


def test_days_of_a_week_or_a_year(read):
    days = pd.date_range("2020-12-01", periods=70)
    weeks = {"year": days.strftime("%G"), "week": days.strftime("%V")}
    for parts in (
        weeks | {"weekday": days.strftime("%u")},
        weeks | {"day": days.strftime("%A")},
        {"year": days.year, "day": days.day_of_year},
        {"date": days.strftime("%Y%j")},
    ):
        assert_continues(read(make_sales(parts)), 70, ["2021-02-09"])


def test_unnamed_date_part_requires_option(read_with_advice):
    assert_continues(
        read_with_advice(make_sales({"J": MONTHS.year, "M": MONTHS.month}), "If 'M' is the month"), 30, ["2023-07"]
    )


def test_thirteen_fiscal_periods_a_year(read):
    years, numbers = np.repeat([2022, 2023], 13)[:25], np.tile(np.arange(1, 14), 2)[:25]
    for parts in (
        {"fiscal year": years, "period": numbers},
        {"period": [f"FY{year % 100} P{number:02}" for year, number in zip(years, numbers, strict=True)]},
        {"period": 100 * years + numbers},
    ):
        assert_continues(read(make_sales(parts)), 25, ["202313", "202401"])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"week": MONDAYS.strftime("%g%V")}, "2001 follows 1952.*codes"),
        ({"year": [2021] * 3, "week": [51, 52, 53]}, "2021 has no ISO week 53"),
        ({"year": np.repeat([2022, 2023], 12), "month": (np.arange(24) + 3) % 12 + 1}, "not the calendar's"),
        ({"month": MONTHS.month}, "starts again"),
        ({"month": MONTHS.strftime("%b")}, "'Jan' is not a date"),
        ({"when": [f"{day} Thermidor II" for day in range(1, 9)]}, "'when' starts with '1 Thermidor II'"),
        ({"date": ["1 listopad 2024", "2 listopad 2024", "3 listopad 2024"]}, "another month in another language"),
    ],
)
def test_ambiguous_dates_are_rejected(read, parts, message):
    with pytest.raises(ValueError, match=message) as error:
        read(make_sales(parts))
    assert "--aggregate" not in str(error.value)


@pytest.mark.parametrize("language", ["de", "fr", "es", "it", "pt", "nl", "sv", "pl", "cs", "hr", "ru", "tr", "fi"])
def test_month_names_in_other_languages(language):
    for form in ("LLL yyyy", "LLLL yyyy"):
        assert_continues(
            make_table([format_date(month.start_time, form, language) for month in MONTHS]), 30, ["2023-07"]
        )
    assert_continues(make_table([format_date(day, "long", language) for day in MONDAYS]), 60, ["2020-12-28"])


@pytest.mark.parametrize("weeks", [(4, 4, 5), (4, 5, 4), (5, 4, 4), (4,), (13,)])
@pytest.mark.parametrize("extra_week", [False, True])
def test_fiscal_periods_continue(weeks, extra_week):
    lengths = np.resize(weeks, 42)
    lengths[11] += extra_week
    dates = pd.Timestamp("2021-01-02") + pd.to_timedelta(7 * np.cumsum(lengths), "D")
    table = make_table(dates[:36])
    assert_continues(table, 36, dates[36:].astype(str).tolist())
    assert table.get_step_times().equals(dates[:36])
    assert parse_calendar(table.calendar.grid) == table.calendar


def test_fiscal_periods_are_not_merged_into_months():
    dates = pd.Timestamp("2021-01-02") + pd.to_timedelta(7 * np.cumsum(np.resize((4, 4, 5), 36)), "D")
    with pytest.raises(ValueError, match="Leave out --freq"):
        make_table(dates, freq="MS", aggregate="sum")


@pytest.mark.parametrize(
    ("freq", "is_open", "seasons"),
    [
        ("h", lambda t: (t.hour >= 8) & (t.hour < 18), (10, 70)),
        ("30min", lambda t: (t.hour >= 10) & (t.hour < 16) & (t.day_of_week < 5), (12, 60)),
        (
            "h",
            lambda t: (t.hour >= 9) & (t.hour < np.where(t.day_of_week == 5, 13, 17)) & (t.day_of_week < 6),
            (44, 44),
        ),
        ("h", lambda t: t.hour.isin([11, 12, 13, 18, 19, 20]), (6, 42)),
        ("h", lambda t: t.hour.isin([9, 14]), (2, 14)),
        ("h", lambda t: t.day_of_week < 5, (24, 120)),
        ("D", lambda t: t.day_of_week != 0, (6, 6 * 365.25 / 7)),
    ],
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_closed_hours_and_days_are_skipped(freq, is_open, seasons, zone):
    every = pd.date_range("2024-10-07", "2024-11-18", freq=freq, tz=zone, inclusive="left")
    times = every[is_open(every)]
    count = len(times) * 2 // 3
    empty_when_closed = pd.DataFrame({"sales": np.arange(count) + 100}, times[:count]).reindex(
        every[every < times[count]]
    )
    empty_when_closed = empty_when_closed[: times[count - 1]]
    for table in (make_table(times[:count]), read_table(empty_when_closed, TableOptions())):
        assert_continues(table, count, times[count:].astype(str).tolist())
        assert table.panel.seasons == seasons
        assert parse_calendar(table.calendar.grid) == table.calendar


def test_outage_is_not_a_closure():
    hours = pd.date_range("2024-01-01", periods=24 * 9, freq="h")
    table = make_table(hours.delete(range(50, 80)))
    assert (table.calendar.name, table.panel.lengths[0]) == ("hourly", len(hours))


@pytest.mark.parametrize("freq", [None, "bh"])
def test_business_hours_keep_their_season(freq):
    hours = pd.date_range("2024-01-01", periods=43, freq="bh")
    table = make_table(hours[:40], freq=freq)
    assert_continues(table, 40, hours[40:].astype(str).tolist())
    assert table.panel.seasons == (8, 40)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_business_day_periods():
    assert_continues(make_table(pd.period_range("2024-01-01", periods=10, freq="B")), 10, ["2024-01-15", "2024-01-16"])


@pytest.mark.parametrize("count", [6, 40])
def test_six_hourly_local_times_across_dst_transition(count):
    times = pd.date_range("2024-03-30 06:00", periods=count + 2, freq="6h").tz_localize("Europe/Berlin")
    for table in (
        make_table(times[:count]),
        make_table(times[:count], freq="6h"),
        make_table(times[:count].astype(str)),
    ):
        assert_continues(table, count, times[count:].astype(str).tolist())


def test_describe_summarizes_table():
    assert make_table(MONTHS).describe() == "1 monthly series from 2021-01 to 2023-06."
    assert make_table([2021, 2022, 2023]).describe() == "1 yearly series from 2021 to 2023."
    assert make_table(MONDAYS).describe(1200) == "1,200 weekly series from 2019-11-04 to 2020-12-21."


@pytest.mark.parametrize(
    ("alias", "freq"), [("BM", "BME"), ("BQ", "BQE"), ("SM", "SME"), ("BH", "bh"), ("L", "ms"), ("LWOM-FRI",) * 2]
)
def test_legacy_and_rare_frequency_aliases(alias, freq):
    times = pd.date_range("2024-01-01 09:00", periods=14, freq=freq)
    table = make_table(times[:12], freq=alias)
    assert list(table.get_future_times(2)) == list(times[12:])
    assert list(table.get_step_times()) == list(times[:12])


@pytest.mark.parametrize(
    "grid",
    [
        *("Counter 5", "Numbered 13", "Clock 86400000000", "Workdays 1111100", "OpeningHours 32400,36000"),
        *("Fiscal 18629 4,4,5 ", "Fiscal 18629 4 12,80", "Months 3", "Offsets BME"),
    ],
)
def test_stored_calendar_names_round_trip(grid):
    assert parse_calendar(grid).grid == grid


def test_five_days_without_a_gap_do_not_imply_a_closed_weekend():
    assert_continues(make_table(pd.date_range("1999-02-01", periods=20, freq="6h")), 20, ["1999-02-06"])


@pytest.mark.parametrize(
    ("times", "expected_time"),
    [
        (44928 + 7 * np.arange(12), "2023-03-27"),
        (44928 + np.arange(12) / 24, "2023-01-02 12:00:00"),
        (pd.date_range("2024-01-01", periods=12, freq="h") - pd.to_timedelta(range(12), "ms"), "2024-01-01 12:00:00"),
        (range(2022001, 2022013), "2023-01"),
        ([f"{month:03}/2022" for month in range(1, 13)], "2023-01"),
        ([f"01.01.2024 {hour}:00 - 01.01.2024 {hour + 1}:00" for hour in range(10, 22)], "2024-01-01 22:00:00"),
        ([f"2024-01-01 {hour}:00" for hour in range(13, 25)], "2024-01-02 01:00:00"),
        ([f"{quarter}. Quartal {year}" for year in (2021, 2022, 2023) for quarter in (1, 2, 3, 4)], "2024Q1"),
        (range(45_000, 45_120, 10), "45120"),
    ],
)
def test_spreadsheet_and_erp_time_formats(read, times, expected_time):
    assert_continues(read(make_sales(times, "timestamp")), 12, [expected_time])
