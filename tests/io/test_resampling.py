import numpy as np
import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.table import read_table


def read_summed(times, freq, names="a", **options):
    frame = pd.DataFrame({"item": names, "date": times, "qty": 1})
    return read_table(frame, TableOptions(freq=freq, aggregate="sum", **options))


def test_partial_end_periods_are_dropped(read):
    days = pd.DataFrame({"date": pd.date_range("2024-01-20", "2024-05-05"), "qty": 10})
    with pytest.warns(UserWarning, match="only part of the period: 2024-01-01 and 2024-05-01"):
        table = read(days, freq="MS", aggregate="sum")
    assert table.panel.values.tolist() == [290, 310, 300]
    assert table.get_future_times(1)[0] == pd.Timestamp("2024-05-01")


@pytest.mark.parametrize("freq", ["W", "W-WED", "2W", "3D", "MS", "ME", "2MS", "QS", "QE", "YS", "YE"])
@pytest.mark.parametrize("start", ["2021-01-01", "2021-02-17"])
def test_complete_periods_match_pandas_resample(freq, start):
    days = pd.date_range(start, "2024-08-09")
    wider = pd.Series(1, days).resample(freq).sum()
    table = read_summed(days, freq)
    steps = np.diff(pd.date_range(end=wider.index[-1], periods=len(wider) + 1, freq=freq)).astype("m8[D]").astype(int)
    if "2W" not in freq:
        assert table.panel.values.tolist() == wider[table.times].tolist()
    assert len(wider) - 3 <= len(table.times)
    assert table.panel.values.min() >= steps.min() - 1


def test_month_is_complete_on_last_business_day():
    assert read_summed(pd.bdate_range("2024-06-03", "2024-08-30"), "MS").panel.values.tolist() == [20, 23, 22]
    assert read_summed(pd.bdate_range("2024-03-01", "2024-05-29"), "MS").panel.values.tolist() == [21, 22]


@pytest.mark.parametrize(
    ("end", "freq", "last"),
    [
        ("03-20 18:00", "D", "03-20"),
        ("03-20 12:00", "D", "03-19"),
        ("03-31 18:00", "MS", "03-01"),
        ("03-29 18:00", "MS", "02-01"),
    ],
)
def test_transactions_ending_mid_period(end, freq, last):
    seconds = np.random.default_rng(0).integers(0, 91 * 86400, 20_000)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")
    table = read_summed(times[(times.hour >= 9) & (times.hour < 18) & (times < f"2024-{end}")], freq)
    assert table.times[[0, -1]].tolist() == [pd.Timestamp("2024-01-01"), pd.Timestamp(f"2024-{last}")]


def test_partial_periods_within_a_series():
    days = pd.date_range("2023-01-01", "2023-12-31")
    short = days[(days >= "2023-02-20") & (days <= "2023-11-04") & ~((days.month == 6) & (days.day > 12))]
    times, names = days.append(short), ["a"] * len(days) + ["b"] * len(short)
    np.testing.assert_array_equal(read_summed(times, "MS", names).panel[1], [31, 30, 31, np.nan, 31, 31, 30, 31])
    assert read_summed(times, "MS", names, missing="zero").panel[1].tolist() == [
        9,
        31,
        30,
        31,
        12,
        31,
        31,
        30,
        31,
        4,
        0,
    ]


def test_months_aggregate_to_complete_quarters():
    assert read_summed(pd.period_range("2023-02", "2024-01", freq="M"), "QS").panel.values.tolist() == [3, 3, 3]


def test_aggregation_across_dst_transition():
    times = pd.date_range("2024-10-26", "2024-10-29", freq="15min", tz="Europe/Berlin", inclusive="left")
    assert read_summed(times, "D").panel.values.tolist() == [96, 100, 96]
    assert read_summed(times, "h").panel.values.tolist() == [4] * 73


@pytest.mark.parametrize("freq", ["2W", "2D", "ME", "3h"])
def test_rows_at_target_frequency_are_unchanged(freq):
    times = pd.date_range("2024-01-01", periods=9, freq=freq)
    assert read_summed(times, freq).times.equals(times)


def test_unusable_frequency_is_rejected():
    with pytest.raises(ValueError, match="no whole period"):
        read_summed(pd.date_range("2024-01-30", periods=3), "MS")
    with pytest.raises(ValueError, match="limit"):
        read_summed(pd.date_range("2020-01-01", periods=1400) + pd.Timedelta("1us"), "ms")
