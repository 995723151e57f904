import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.io.options import TableOptions
from icf.io.table import read_table


def make_table(times, values=None, **options):
    values = np.arange(len(times)) + 0.5 if values is None else values
    return read_table(pd.DataFrame({"item_id": "a", "timestamp": times, "target": values}), TableOptions(**options))


@given(
    st.sampled_from(
        ["15min", "h", "6h", "D", "2D", "B", "W-WED", "2W", "4W", "SMS", "MS", "ME", "BME", "QS", "QE", "YS", "YE"]
    ),
    st.dates(pd.Timestamp("1975-01-01").date(), pd.Timestamp("2030-01-01").date()),
    st.sampled_from([None, "Asia/Kolkata", "Europe/Berlin"]),
    st.integers(14, 40),
)
@settings(max_examples=150)
def test_forecast_times_continue_each_frequency(freq, start, zone, count):
    times = pd.date_range(start, periods=count + 5, freq=freq, tz=zone)
    table = make_table(list(times[:count]))
    assert list(table.get_future_times(5)) == list(times[count:])
    assert table.panel.lengths.tolist() == [count]


@pytest.mark.parametrize(
    ("times", "expected_times"),
    [
        (["2024-01-31", "2024-02-29", "2024-03-31"], "2024-04-30"),
        (["2024-01-15", "2024-02-15", "2024-03-15"], "2024-04-15"),
        (["2023-12-30", "2024-01-30", "2024-02-29"], "2024-03-30"),
        (["1500-01-01", "1501-01-01", "1502-01-01"], "1503-01-01"),
        (["2024-01-03", "2024-01-04", "2024-01-05", "2024-01-08"], "2024-01-09"),
        ([1, 2, 3], "4"),
        ([10, 20, 30], "40"),
        (["2023Q3", "2023Q4", "2024Q1"], "2024Q2"),
        (["2024-11", "2024-12"], "2025-01"),
        (["Nov-24", "Dec-24"], "2025-01"),
        ([202411, 202412], "2025-01"),
        ([20240227, 20240228, 20240229], "2024-03-01"),
        (["29/01/2024", "30/01/2024", "31/01/2024"], "2024-02-01"),
        (["1/29/24", "1/30/24", "1/31/24"], "2024-02-01"),
        (["01.01.2024", "01.02.2024", "01.03.2024"], "2024-04-01"),
        (["1 Jan 2024", "January 2, 2024", "03-Jan-24"], "2024-01-04"),
        (["2024-W01", "2024-W02", "2024-W03"], "2024-01-22"),
        (["2024-10-27T01:00+02:00", "2024-10-27T02:00+02:00", "2024-10-27T02:00+01:00"], "2024-10-27 03:00:00+01:00"),
        (pd.period_range("2024-01-01", periods=2, freq="W"), "2024-01-15/2024-01-21"),
    ],
)
def test_forecast_times_continue_each_format(times, expected_times):
    assert make_table(times).get_future_times(1).astype(str)[0] == expected_times


def test_dst_transition_preserves_hours():
    times = pd.date_range("2024-10-26 12:00", periods=30, freq="h", tz="Europe/Berlin")
    for count in (10, 20):
        future = make_table(times[:count]).get_future_times(30 - count)
        assert list(future) == list(times[count:])
        assert str(future.tz) == "Europe/Berlin"


def test_missing_row_is_a_missing_value():
    table = make_table(pd.date_range("2024-01-01", periods=6).delete(2), [1, 2, 4, 5, None])
    np.testing.assert_array_equal(table.panel[0], [1, 2, np.nan, 4, 5, np.nan])
    assert table.get_future_times(1)[0] == pd.Timestamp("2024-01-07")


def test_omitted_zeros_require_missing_option():
    rng = np.random.default_rng(0)
    kept = np.append(True, rng.random(89) > 1 / 3)
    times, sales = pd.date_range("2024-01-01", periods=90)[kept], rng.integers(1, 5, kept.sum())
    with pytest.raises(ValueError, match=r"'a'.*--missing zero.*--missing unknown"):
        make_table(times, sales)
    zero, unknown = (make_table(times, sales, missing=missing).panel[0] for missing in ("zero", "unknown"))
    np.testing.assert_array_equal(zero == 0, ~kept[: len(zero)])
    np.testing.assert_array_equal(np.isnan(unknown), zero == 0)


@pytest.mark.parametrize(("freq", "sums"), [(None, [3, 4, 24]), ("D", [3, 4, 24])])
def test_transactions_are_summed(tiny_forecaster, freq, sums):
    times = pd.to_datetime(
        ["2024-01-30 09:10", "2024-01-30 17:45", "2024-01-31 08:03", "2024-02-01 12:00", "2024-02-01 12:00"]
    )
    frame = pd.DataFrame({"Store": 7, "Item": "tea", "Date": times, "Qty": [1, 2, 4, 8, 16]})
    assert read_table(frame, TableOptions(aggregate="sum", freq=freq)).panel[0].tolist() == sums
    assert tiny_forecaster.predict_df(frame, 1, aggregate="sum", freq=freq).iloc[0, :2].to_dict() == {
        "Store": 7,
        "Item": "tea",
    }


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        (["2024-01-01", "2024-01-02", "2024-01-02"], None, r"Row 2 \(series 'a'\).*second row.*--aggregate"),
        (["2024-01-01", "2024-01-08", "2024-01-15", "2024-01-17", "2024-01-22", "2024-01-29"], None, "irregular"),
        (["2024-01-01", "2024-01-02", "2024-01-09", "2024-01-13", "2024-02-20"], None, "irregular"),
        (["2024-01-01", "2024-01-02"], None, "too few times.*--freq"),
        (["01/02/2024", "01/03/2024", "01/04/2024"], None, "--day-first"),
        (["2024-01-01", "soon", "2024-01-03"], None, "Row 1.*'soon' is not a date"),
        (["2024-01-01", None, "2024-01-03"], None, "Row 1.*empty"),
        ([1, 2, 3], [1, np.inf, 3], r"Row 1 \(series 'a'\).*infinite"),
        ([1, 2, 3], ["1", "n/a 5", "3"], "Row 1.*'n/a 5' is not a number"),
        ([1, 2, 3], ["1,234", "2,345", "3,456"], "--decimal"),
        ([1, 2, 3, 10**12], None, "limit"),
    ],
)
def test_invalid_tables_raise_value_error(times, values, message):
    with pytest.raises(ValueError, match=message):
        make_table(times, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234.5", "-2", ""],
        ["1.234,5", "(2)", "NA"],
        ["1 234,5", "\u22122,0", "-"],
        ["$1,234.50", "-$2", "#N/A"],
        ["1'234.5", "-2e0", None],
        [1234.5, "-2,0", "null"],
        ["\uff11234\uff0e5", "-2", ":"],
    ],
)
def test_localized_numbers(cells):
    np.testing.assert_array_equal(make_table([1, 2, 3], cells).panel[0], [1234.5, -2, np.nan])


def test_two_points_use_fallback_frequency(tiny_forecaster):
    short = make_long_frame([np.array([1.5, 2.5])], start="2024-01-01", names=["z"])
    for frame, options in [
        (pd.concat([short, make_long_frame()]), {}),
        (short, {"freq": "M"}),
        (short, {"examples": make_long_frame()}),
    ]:
        assert tiny_forecaster.predict_df(frame, 1, **options)["timestamp"].iloc[-1] == pd.Timestamp("2024-03-01")


def test_mixed_frequencies_are_rejected(tiny_forecaster):
    with pytest.raises(ValueError, match="'weekly' is irregular"):
        tiny_forecaster.predict_df(
            pd.concat([make_long_frame(freq="D"), make_long_frame(make_seasonal_series(1, 9), "W", names=["weekly"])]),
            1,
        )


@pytest.mark.parametrize("kind", [object, "category", "string"])
def test_ids_are_preserved(tiny_forecaster, kind):
    frame = make_long_frame(make_seasonal_series(3), names=["1", "001", "NA"]).astype({"item_id": kind})
    ids = tiny_forecaster.predict_df(frame, 1)["item_id"]
    assert ids.tolist() == ["001", "1", "NA"]
    assert ids.dtype == frame["item_id"].dtype


def test_other_layouts_give_the_same_forecast(tiny_forecaster):
    frame = make_long_frame().iloc[25:]
    expected = tiny_forecaster.predict_df(frame, 3)
    wide = frame.pivot(index="timestamp", columns="item_id", values="target")
    nixtla = frame.set_axis(["Unique_ID", "DS", "y"], axis=1)
    for layout in (wide, wide.reset_index(), wide.T.reset_index(), nixtla, frame.set_index(["item_id", "timestamp"])):
        actual = tiny_forecaster.predict_df(layout, 3).set_axis(expected.columns, axis=1)
        assert_same_forecast(actual.astype(expected.dtypes), expected, 0)


def test_polars_input_gives_polars_output(tiny_forecaster):
    frame = pl.from_pandas(make_long_frame()).cast({"timestamp": pl.Date})
    actual = tiny_forecaster.predict_df(frame, 3)
    assert actual.schema["timestamp"] == pl.Date
    np.testing.assert_array_equal(
        actual["predictions"], tiny_forecaster.predict_df(make_long_frame(), 3)["predictions"]
    )


def test_unused_columns_warn_once(tiny_forecaster):
    with pytest.warns(UserWarning, match="Unused columns: 'price'") as caught:
        tiny_forecaster.predict_df(make_long_frame().assign(price=2.0), 1)
    assert len(caught) == 1
