import numpy as np
import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.table import read_table

DAYS = pd.date_range("2024-01-01", periods=120)
MONTHS = pd.date_range("2021-01-01", periods=36, freq="MS")


def make_sales(dates, item="mug", seed=0):
    return pd.DataFrame(
        {"item": item, "date": dates, "sales": np.random.default_rng(seed).integers(20, 80, len(dates))}
    )


def test_ended_series_is_padded_only_with_missing_zero(read):
    frame = pd.concat([make_sales(DAYS), make_sales(DAYS[:60], "vase")])
    table = read(frame, missing="zero")
    assert table.panel[1].tolist() == frame["sales"].tolist()[120:] + [0] * 60
    assert table.get_future_times(1).tolist() == [DAYS[-1] + DAYS.freq] * 2
    assert read(frame).get_future_times(1)[1] == DAYS[60]


@pytest.mark.parametrize("missing", [None, "zero"])
@pytest.mark.parametrize(("dates", "row", "year"), [(MONTHS, 35, 2042), (MONTHS, 9, 1921), (DAYS, 119, 2025)])
def test_mistyped_year_is_rejected(read, dates, row, year, missing):
    frame = pd.concat([make_sales(dates), make_sales(dates, "jug")], ignore_index=True)
    frame.loc[row, "date"] = dates[row].replace(year=year)
    with pytest.raises(ValueError, match=rf"series 'mug'\): {year}-.* lies far"):
        read(frame, missing=missing)


def test_isolated_date_is_accepted_with_missing_unknown(read_with_advice):
    days = pd.date_range("2020-01-01", periods=900)
    assert (
        read_with_advice(make_sales(days.append(pd.DatetimeIndex(["2023-06-01"]))), "lies far")
        .get_future_times(1)[0]
        .day
        == 2
    )


@pytest.mark.parametrize("spelling", ["KÖLN", "Koln", "Kö ln", "Köln.", "<b>Köln</b>"])
def test_id_variants_are_rejected(read, spelling):
    frame = make_sales(MONTHS, "Köln")
    with pytest.raises(ValueError, match=f"Is '{spelling}', with 1 row, the series 'Köln'"):
        read(frame.assign(item=frame["item"].mask(frame.index == 7, spelling)))
    assert len(read(pd.concat([frame, make_sales(MONTHS, spelling)])).names) == 2


@pytest.mark.parametrize("name", ["revenue", "Erlös"])
def test_revenue_with_omitted_zeros(read_with_advice, name):
    rng = np.random.default_rng(0)
    daily = pd.Series(
        rng.gamma(5, 10, 120).round(2) * np.append(rng.random(119) < 0.7, 1), DAYS.rename("date"), name=name
    )
    table = read_with_advice(daily[daily > 0].reset_index(), "hardly ever 0")
    assert table.panel.values.tolist() == np.trim_zeros(daily.to_numpy()).tolist()


def test_gaps_in_smooth_series_are_missing_values(read):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"date": DAYS, "price": 80 + rng.normal(size=120).cumsum()})[rng.random(120) < 0.8]
    assert np.isnan(read(frame).panel.values).sum() > 15


@pytest.mark.parametrize(
    ("dates", "is_open", "words", "options"),
    [
        (MONTHS, lambda t: (t.month > 3) & (t.month < 11), "in November", {}),
        (pd.date_range("2022-01-01", "2023-12-31"), lambda t: (t.month > 3) & (t.month < 11), "in November", {}),
        (DAYS, lambda t: t.day_of_week < 6, "on a Sunday", {"freq": "D"}),
        (pd.date_range("2024-01-01", periods=200, freq="h"), lambda t: t.hour > 7, "at 00:00", {"freq": "h"}),
    ],
)
@pytest.mark.parametrize("empty_rows", [False, True])
def test_closure_requires_missing_option(read_with_advice, dates, is_open, words, options, empty_rows):
    frame = make_sales(dates).assign(sales=lambda frame: frame["sales"].where(is_open(dates)))
    table = read_with_advice(frame if empty_rows else frame.dropna(), f"'mug' has no values {words}", **options)
    span = frame["sales"].loc[frame["sales"].first_valid_index() : frame["sales"].last_valid_index()]
    assert table.panel.values[: len(span)].tolist() == span.fillna(0).tolist()


def test_closure_in_half_of_the_series_requires_missing_option(read_with_advice):
    table = read_with_advice(
        pd.concat([make_sales(DAYS), make_sales(DAYS[DAYS.day_of_week < 6], "vase")]), "'vase' has no .* Sunday"
    )
    assert (table.panel[1] == 0).tolist() == (DAYS.day_of_week == 6).tolist()


def test_random_gaps_are_not_closures():
    frame = pd.concat([make_sales(MONTHS, f"s{item}", item) for item in range(300)]).rename(columns={"sales": "y"})
    frame["y"] = frame["y"].mask(np.random.default_rng(0).random(len(frame)) < 0.1)
    assert len(read_table(frame, TableOptions()).names) == 300


def test_ambiguous_thousands_separator_is_rejected(read):
    values = np.arange(880, 1168, 12)
    text = "Datum\tAbsatz\n" + "".join(f"{d:%d.%m.%Y}\t{v:,}\n" for d, v in zip(MONTHS, values, strict=False)).replace(
        ",", "."
    )
    with pytest.raises(ValueError, match="--decimal ,"):
        read(text, delimiter="\t")


def test_decimal_option_resolves_thousands_separator():
    frame = pd.DataFrame({"date": MONTHS[:4], "sales": ["980", "992", "1.004", "1.016"]})
    assert read_table(frame, TableOptions(decimal=",")).panel.values.tolist() == [980, 992, 1004, 1016]
    with pytest.raises(ValueError, match="may mean 1004"):
        read_table(frame.astype({"sales": float}), TableOptions(decimal=","))


def test_duplicate_row_advice_separates_series(read_with_advice, read):
    frame = pd.concat([make_sales(MONTHS).assign(size=1), make_sales(MONTHS, seed=1).assign(size=2)])
    table = read_with_advice(frame, "--id-column item,size")
    assert (table.names, table.panel.values.tolist()) == (["mug/1", "mug/2"], frame["sales"].tolist())
    once = make_sales(MONTHS)
    assert read_with_advice(pd.concat([once, once[-5:]]), "copies").panel.values.tolist() == once["sales"].tolist()
    sheet = pd.DataFrame([["x", "a", 1, 2, 3], ["x", "b", 4, 5, 6]], columns=["town", "kind", 2021, 2022, 2023])
    assert read(sheet).names == ["x/a", "x/b"]


def test_transaction_advice_keeps_numeric_id(read_with_advice):
    frame = pd.DataFrame({"Gruppe": np.tile([7, 7, 8], 120), "date": DAYS.repeat(3), "qty": np.arange(360) % 3 + 1})
    assert [set(values) for values in read_with_advice(frame, "If 'Gruppe' names the series").panel] == [{3}, {3}]


def test_irregular_month_advice_merges_no_rows(read_with_advice):
    frame = make_sales(MONTHS + pd.to_timedelta(np.random.default_rng(0).integers(22, 28, 36), "D"))
    table = read_with_advice(frame, "irregular")
    assert (table.panel.values.tolist(), table.get_future_times(1)[0]) == (
        frame["sales"].tolist(),
        pd.Timestamp("2024-01-01"),
    )


def make_panel(last_dates):
    series = [make_sales(DAYS, f"shop-{index}", index) for index in range(11)]
    return pd.concat([*series, make_sales(last_dates, "outlier")])


@pytest.mark.parametrize("is_kept", [DAYS.day_of_week < 6, np.random.default_rng(1).random(120) < 0.7])
def test_gaps_in_one_series_are_missing_values_with_a_note(is_kept):
    with pytest.warns(UserWarning, match="'outlier' .* read as unknown"):
        table = read_table(make_panel(DAYS[is_kept]), TableOptions())
    assert (~np.isnan(table.panel[table.find_series("outlier")])).tolist() == np.trim_zeros(is_kept).tolist()


@pytest.mark.parametrize("dates", [DAYS[::7], DAYS.insert(5, pd.Timestamp("2024-01-05 13:00"))])
def test_one_irregular_series_is_dropped_with_a_note(dates):
    with pytest.warns(UserWarning, match="do not fit the daily calendar: 'outlier'"):
        table = read_table(make_panel(dates), TableOptions())
    assert table.panel.lengths.tolist() == [120] * 11


def test_hour_repeated_by_dst_is_averaged(read):
    times = pd.date_range("2024-10-26", periods=49, freq="h", tz="Europe/Berlin").tz_localize(None)
    frame = pd.DataFrame({"Tag": times.date, "Uhrzeit": times.strftime("%H:%M"), "DateTime": times, "Last": range(49)})
    with pytest.warns(UserWarning, match="2024-10-27 02:00"):
        table = read(frame, target="Last")
    assert table.panel.values[25:28].tolist() == [25, 26.5, 28]
    assert table.get_future_times(1)[0] == pd.Timestamp("2024-10-28")


def test_row_limit_is_checked_before_parsing(monkeypatch):
    monkeypatch.setattr("icf.io.validation.MAX_HISTORY", 119)
    frame = make_sales(DAYS).assign(sales="not a number")
    with pytest.raises(ValueError, match="120 rows, and the limit is 119"):
        read_table(frame, TableOptions(target="sales"))
