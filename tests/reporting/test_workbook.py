from datetime import datetime
from functools import partial
from itertools import repeat

import numpy as np
import openpyxl
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series
from icf.reporting import workbook
from icf.reporting.workbook import read_forecast, write_sheet, write_workbook

NAMES = ["001", "1", "=A1", "{=A1}", "<r>&</r>", "NA", "mailto:a", "東京店"]
read_sheet = partial(pd.read_excel, engine="openpyxl")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.xlsx"


def test_a_workbook_has_a_summary_totals_and_history(build_results, shops, path):
    write_workbook(build_results(**shops, levels=[0.05, 0.95], paths=True), path)
    sheets = openpyxl.load_workbook(path)
    assert [sheet.title for sheet in sheets if sheet.sheet_state == "visible"] == [
        "Summary",
        "Forecast",
        "Totals",
        "History",
    ]
    assert "totals 47,520, 10% more than the same period last year" in sheets["Summary"]["A3"].value
    summary = read_sheet(path, "Summary", header=5).set_index("Name")
    assert summary.loc["North", ["Total (sum of means)", "Last year", "Change"]].tolist() == pytest.approx(
        [13200, 12000, 0.1]
    )

    headers, first = ([*row] for row in sheets["Forecast"].iter_rows(max_row=2))
    assert [cell.value for cell in headers] == [
        "Store",
        "Product",
        "Date",
        "Median",
        "5% quantile",
        "95% quantile",
        "Mean",
    ]
    assert (first[2].value, first[2].number_format) == (datetime(2025, 1, 1), "yyyy-mm-dd")
    assert (first[-1].value, first[-1].number_format) == (pytest.approx(110), "#,##0")

    totals = read_sheet(path, "Totals").groupby("Level")["Total (sum of means)"].sum()
    assert totals.to_dict() == pytest.approx(dict.fromkeys(["Total", "Region", "Region and Store", "Product"], 47520))
    assert read_sheet(path, "History")["Value"].sum() == shops["df"]["target"].sum()


def test_each_series_is_rounded_for_its_own_scale(build_results, path):
    wave = np.sin(np.arange(24))
    write_workbook(build_results(make_long_frame([5000 + 900 * wave, 0.02 + 0.01 * wave, 1e9 + 0.1 * wave]), 1), path)
    formats = [row[-1].number_format for row in openpyxl.load_workbook(path)["Forecast"].iter_rows(min_row=2)]
    assert formats == ["#,##0", "#,##0.0000", "#,##0.000"]


def test_names_stay_text_on_every_sheet(build_results, path):
    write_workbook(build_results(make_long_frame(make_seasonal_series(len(NAMES), 14), names=NAMES), 1), path)
    sheets = openpyxl.load_workbook(path)
    for name in ("Summary", "Forecast", "History"):
        assert {cell.value for row in sheets[name] for cell in row if cell.data_type == "s"} >= set(NAMES)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-01-31", periods=5, freq="ME"),
        pd.date_range("2024-01-01 07:45", periods=5, freq="15min"),
        pd.date_range("2024-10-26 20:00", periods=5, freq="h", tz="Europe/Berlin"),
        pd.date_range("1850-01-01", periods=5, freq="YS"),
        pd.period_range("2024Q1", periods=5, freq="Q"),
        pd.RangeIndex(5),
    ],
    ids=lambda times: str(times[0]),
)
def test_a_forecast_is_read_back_as_it_was(build_results, path, times):
    df = pd.DataFrame({"sku_code": NAMES}).merge(pd.DataFrame({"when": times, "target": np.pi}), how="cross")
    results = build_results(df, 3, id_column="sku_code", timestamp_column="when")
    expected = results.table.build_forecast_frame(results.forecast)
    for write in (lambda: write_workbook(results, path), lambda: write_sheet([expected[:4], expected[4:]], path)):
        write()
        actual = read_forecast(path)
        assert list(actual) == list(expected)
        assert actual["sku_code"].tolist() == expected["sku_code"].tolist()
        assert actual["when"].astype(str).tolist() == expected["when"].astype(str).tolist()
        np.testing.assert_allclose(actual.iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-14)


def test_only_an_intact_forecast_is_read_back(build_results, path):
    write_sheet([pd.DataFrame({"series": ["a"], "wape": [0.25]})], path)
    assert read_forecast(path) is None
    assert openpyxl.load_workbook(path).active["B2"].number_format == "0.0%"
    write_workbook(build_results(make_long_frame()), path)
    sheets = openpyxl.load_workbook(path)
    sheets["Forecast"].delete_cols(3)
    sheets.save(path)
    with pytest.raises(ValueError, match="must begin with the columns Series, Date, Median"):
        read_forecast(path)


def test_history_over_the_row_limit_loses_its_oldest_steps(build_results, path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 25)
    write_workbook(build_results(make_long_frame([np.arange(60.0), np.arange(5.0)]), 1), path)
    history = read_sheet(path, "History")
    assert history["Value"].tolist() == [*range(40, 60), *range(5)]
    assert history["Date"][0] == pd.Timestamp("2022-05-01")
    assert any("last 20 steps" in str(cell.value) for cell in openpyxl.load_workbook(path)["Summary"]["A"])


def test_too_many_rows_are_refused_before_anything_is_written(path):
    with pytest.raises(ValueError, match="at most 1,048,575 rows"):
        write_sheet(repeat(pd.DataFrame({"a": np.zeros(600_000)})), path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["x" * 32_768, "\U0001f600" * 16_384], ids=["ascii", "surrogate pairs"])
def test_an_id_longer_than_a_cell_is_refused(build_results, path, name):
    results = build_results(make_long_frame(make_seasonal_series(2, 14), names=[name, "b"]), 1)
    with pytest.raises(ValueError, match="at most 32,767 characters"):
        write_workbook(results, path)
    with pytest.raises(ValueError, match="at most 32,767 characters"):
        write_sheet([pd.DataFrame({"item_id": [name]})], path)
    assert not path.exists()
    write_sheet([pd.DataFrame({"item_id": [name[:-1]]})], path)
    assert read_sheet(path)["Series"][0] == name[:-1]


def test_prices_are_averaged_and_left_out_of_totals(build_results, path):
    df = make_long_frame([np.full(24, 100.0)] * 2).rename(columns={"target": "units"}).assign(price=2.0)
    write_workbook(build_results(df, target=["units", "price"], paths=True), path)
    cells = read_sheet(path, "Summary", header=None)
    header_row = cells.index[cells[0] == "Level"][0]
    summary = read_sheet(path, "Summary", header=header_row).set_index("Name")
    totals = summary["Total (sum of means)"].dropna().to_dict()
    assert totals == pytest.approx({"units": 2640, "s0/units": 1320, "s1/units": 1320})
    assert summary["Average"].dropna().to_dict() == pytest.approx({"s0/price": 2.2, "s1/price": 2.2})
    assert set(read_sheet(path, "Totals")["Name"]) == {"units"}
