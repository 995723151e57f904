import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from icf.io.options import TableOptions
from icf.io.table import read_table

DATES = pd.date_range("2022-01-01", periods=24, freq="MS", name="date")
WIDE = pd.DataFrame(np.random.default_rng(0).integers(100, 900, (24, 4)), DATES, list("abcd"))
LONG = WIDE.reset_index().melt("date", var_name="item", value_name="sales")


def transpose(wide, form="%Y-%m-%d"):
    return wide.set_axis(wide.index.strftime(form)).T.rename_axis("item").reset_index()


def assert_reads(table, wide=WIDE, names=None, expected_times="2024-01"):
    assert table.names == list(wide.columns if names is None else names)
    np.testing.assert_array_equal(table.panel.values, wide.to_numpy().ravel("F"))
    assert str(table.get_future_times(1)[0]).startswith(expected_times)


def test_totals_are_not_series(read):
    wide = WIDE.assign(Total=WIDE.sum(axis=1))
    pivot = wide.assign(**{"West Total": WIDE.a + WIDE.b, "Summe Ost": WIDE.c + WIDE.d})
    pivot = pivot[["a", "b", "West Total", "c", "d", "Summe Ost", "Total"]]
    for frame in (wide.reset_index(), transpose(pivot), pivot.reset_index().melt("date", var_name="item")):
        with pytest.warns(UserWarning, match="Totals are left out"):
            assert_reads(read(frame))
    assert read(wide.reset_index(), totals="keep").names == ["Total", *"abcd"]
    assert read(wide.reset_index(), target="Total").names == ["Total"]


def test_subtotals_of_an_id_in_two_columns(read):
    wide = WIDE.assign(e=WIDE.a + WIDE.b, f=WIDE.c + WIDE.d)
    frame = transpose(wide).assign(store=list("xxyyxy"), item=["a", "b", "a", "b", "Total", "Total"])
    assert_reads(read(frame), names=["a/x", "a/y", "b/x", "b/y"], wide=WIDE[list("acbd")])


def test_unnamed_total_requires_totals_option(read_with_advice):
    compact = WIDE.assign(West=WIDE.a + WIDE.b, East=WIDE.c + WIDE.d)[["West", "a", "b", "East", "c", "d"]]
    assert_reads(read_with_advice(transpose(compact), "sums of others: 'West', 'East'"))
    assert_reads(read_with_advice(WIDE.assign(Germany=WIDE.sum(axis=1)).reset_index(), "'Germany'"))


def test_numbered_total_is_kept(read):
    wide = WIDE.assign(e=WIDE.c + WIDE.d).set_axis([f"T{number}" for number in range(5)], axis=1)
    with pytest.warns(UserWarning, match="counts them twice: 'T4'"):
        assert len(read_table(wide.reset_index(), TableOptions()).names) == 5
    assert read(wide.reset_index(), totals="drop").names == ["T0", "T1", "T2", "T3"]


def test_false_totals_are_kept(read):
    wide = pd.DataFrame({"Colgate Total": WIDE.d, "a": WIDE.a, "b": 2 * WIDE.a, "c": 3 * WIDE.a})
    assert_reads(read(wide.reset_index()), wide)


def test_totals_over_time_are_dropped(read):
    frame = transpose(WIDE, "%b %Y")
    frame.insert(13, "2022", WIDE[:12].sum().to_numpy())
    frame.insert(4, "Q1 2022", WIDE[:3].sum().to_numpy())
    assert_reads(read(frame.assign(**{"2023 Total": WIDE[12:].sum().to_numpy(), "YTD": 1})))
    lines = WIDE.to_csv().splitlines()
    assert_reads(read("\n".join([*lines[:13], "2022 Total,1,2,3,4", *lines[13:], "Grand Total,1,2,3,4"])))


@pytest.mark.parametrize("label", ["Mrx 2022", "Mar 2022 (p)", "March"])
def test_unparsable_date_column_is_rejected(read, label):
    with pytest.raises(ValueError, match=f"Column '{label[:5]}"):
        read(transpose(WIDE, "%b %Y").rename(columns={"Mar 2022": label}))


def test_date_attribute_in_transposed_table(read):
    assert_reads(read(transpose(WIDE).assign(date=DATES[:4], value=1)))


def test_german_month_headers(read):
    names = {"Mar": "Mär", "May": "Mai", "Oct": "Okt", "Dec": "Dez"}
    frame = transpose(WIDE, "%b %Y").rename(columns=lambda name: names.get(name[:3], name[:3]) + name[3:])
    assert_reads(read(frame, delimiter=";"))


@pytest.mark.parametrize("spread", [False, True])
def test_years_above_months(read, spread):
    years = ",".join(str(date.year) if spread or date.month == 1 else "" for date in DATES)
    assert_reads(read(f",{years}\n{transpose(WIDE, '%b').to_csv(index=False)}"))


def test_cross_tables_of_years_and_months(read):
    cross = pd.DataFrame(
        WIDE.a.to_numpy().reshape(2, 12), pd.Index([2022, 2023], name="Year"), DATES[:12].strftime("%b")
    )
    for frame in (cross.reset_index(), cross.T.rename_axis("Month").reset_index()):
        assert_reads(read(frame), WIDE[["a"]], ["target"])


def test_ambiguous_cross_tables_are_rejected(read):
    fiscal = pd.DataFrame(WIDE.a.to_numpy().reshape(2, 12), columns=DATES[3:15].strftime("%b"))
    with pytest.raises(ValueError, match="not the calendar's"):
        read(fiscal.assign(year=[2022, 2023]))
    with pytest.raises(ValueError, match="have no year"):
        read(fiscal.assign(Nr=[17, 18]))


def test_counter_orders_the_rows(read):
    assert_reads(read(WIDE.assign(step=range(11, 35)).sample(frac=1, random_state=0)), expected_times="35")


def test_multi_index_columns():
    assert_reads(read_table(pd.concat({"sales": WIDE}, axis=1), TableOptions()))


def test_table_without_a_header(read):
    assert_reads(read(WIDE.to_csv(header=False)), names=[f"column {index}" for index in range(2, 6)])
    assert_reads(read(LONG[["item", "date", "sales"]].to_csv(header=False, index=False)))
    assert_reads(read(WIDE[["a", "a"]].to_csv(header=False)), WIDE[["a", "a"]], ["column 2", "column 3"])


@pytest.mark.parametrize("second", [",ZZZ,ZZZ,ZZZ,ZZZ", "Ticker,EUR,EUR,kg,kg\nDate,,,,"])
def test_second_header(read, second):
    first, rest = WIDE.to_csv().split("\n", 1)
    assert_reads(read(f"{first}\n{second}\n{rest}"))


@pytest.mark.parametrize("name", ["Material", "Kst"])
def test_numeric_id(read, name):
    frame = LONG.assign(item=LONG["item"].map(ord)).rename(columns={"item": name})
    for options in ({}, {"aggregate": "sum"}):
        assert_reads(read(frame, **options), names=["97", "98", "99", "100"])
    assert_reads(read(frame.rename(columns={"sales": "Menge"})), names=["97", "98", "99", "100"])


def test_empty_rows(read):
    for frame in (LONG, WIDE.reset_index(), transpose(WIDE)):
        lines = frame.to_csv(index=False).splitlines()
        assert_reads(read("\n".join([*lines[:3], "," * (frame.shape[1] - 1), *lines[3:]])))


def test_rate_column_is_not_a_date_part(read):
    wide = (WIDE[["a"]] // 30).set_axis(["orders_per_day"], axis=1)
    assert_reads(read(wide.reset_index()), wide)


def test_row_numbers_are_neither_ids_nor_series(read):
    assert_reads(read(WIDE.reset_index().to_csv()))
    assert_reads(read(LONG.rename_axis("id").reset_index()))


def test_steps_are_counted_without_dates(read):
    assert_reads(read(WIDE[["a"]]), WIDE[["a"]], expected_times="25")
    assert_reads(read(WIDE), expected_times="25")
    assert_reads(read(LONG[["item", "sales"]]), expected_times="25")
    assert_reads(
        read(transpose(WIDE).set_axis(["id", *(f"d_{step + 1}" for step in range(24))], axis=1)), expected_times="25"
    )
    near_years = WIDE[["a", "b"]] // 5 + 1900
    assert_reads(read(near_years), near_years, expected_times="25")


def test_numbered_series_beside_dates_are_not_steps(read):
    assert_reads(
        read(WIDE.set_axis([2001, 2002, 2003, 2004], axis=1).rename_axis("Datum").reset_index()),
        names=["2001", "2002", "2003", "2004"],
    )


def test_lists_of_values():
    values = [WIDE[name].to_numpy() for name in WIDE]
    dated = pa.table({"id": list(WIDE), "timestamp": [DATES.to_numpy()] * 4, "target": values})
    assert_reads(read_table(dated, TableOptions()))
    started = pd.DataFrame({"item_id": list(WIDE), "start": DATES[0], "target": values, "static": [[1]] * 4})
    assert_reads(read_table(started, TableOptions(freq="MS")))
    assert_reads(read_table(started.assign(start=pd.Period("2022-01")), TableOptions()))
    assert_reads(read_table(started[["target"]], TableOptions()), names="0123", expected_times="25")
    with pytest.raises(ValueError, match="--freq"):
        read_table(started, TableOptions())
    with pytest.raises(ValueError, match=r"Row 0.*differ in length"):
        read_table(dated.to_pandas().assign(target=[each[1:] for each in values]), TableOptions())


@pytest.mark.parametrize("mark", [".", "..", ":", "x", "n.a.", "(D)", "…"])
def test_missing_value_markers(read, mark):
    assert_reads(
        read(WIDE.astype(str).mask(WIDE.a.iloc[5] == WIDE, mark).reset_index()), WIDE.mask(WIDE.a.iloc[5] == WIDE)
    )


def test_rounded_ids_are_rejected():
    with pytest.raises(ValueError, match="more than 15 digits"):
        read_table(LONG.assign(item=1.2345678901234567e17), TableOptions())


def test_boolean_column_names_are_read_as_text(read):
    wide = WIDE[["a", "b"]].set_axis([False, True], axis=1)
    assert_reads(read(wide.reset_index()), wide, ["False", "True"])
