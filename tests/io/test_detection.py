import numpy as np
import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.readers import read_file
from icf.io.table import read_table

MONTHS = pd.date_range("2022-01-01", periods=24, freq="MS")
VALUES = np.random.default_rng(0).integers(100, 900, (2, 24))
RUSSIAN_MONTHS = "Январь,Февраль,Март,Апрель,Май,Июнь,Июль,Август,Сентябрь,Октябрь,Ноябрь,Декабрь"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def format_body(time_format="%Y-%m-%d"):
    return "".join(f"{month.strftime(time_format)},{a},{b}\n" for month, a, b in zip(MONTHS, *VALUES, strict=True))


def join_cells(cells):
    return ",".join(map(str, cells))


def assert_panel(table, names=("a", "b"), values=VALUES):
    assert table.names == list(names)
    np.testing.assert_array_equal(table.panel.values, np.ravel(values))
    assert str(table.get_future_times(1)[0]).startswith("2024-01")


@pytest.fixture
def read_text(tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return read_table(read_file(tmp_path / "table.csv"), TableOptions())

    return read


@pytest.mark.parametrize(
    ("header", "time_format", "footer"),
    [
        ("date,a,b\n,-,$\n", "%Y-%m-%d", ""),
        (",a,b\nUnit,kg,kg\nMonth,1,1\nStart,2022-01-01,2022-01-01\nCount,24,24\nSeries ID,X1,X2\n", "%Y-%m-%d", ""),
        ("数据库:示例,,\n时间,a,b\n", "%Y年%m月", "注:2022年3月起口径有所调整。,,\n数据来源:示例,,"),
        ("Table: 61111-0002,,,\n,,a,b\n,,2020=100,in (%)\n", "%Y,%B", "__________\nOffice 2024"),
        ("Station,Lat,Lon\nDate,a,b\n", "%d.%m.%Y", "Average,500,500"),
        ("date,a,b\n", "%Y-%m-%d", ",12000,12000"),
        ("Title,a,b\n2022,1,1\n2023,1,1\n2022 Q1,1,1\n2022 Q2,1,1\n", "%Y %b", ""),
    ],
)
def test_body_is_found_between_metadata_and_footnotes(read, header, time_format, footer):
    assert_panel(read(header + format_body(time_format) + footer))


def test_numeric_column_names_are_a_header(read_text):
    body = "".join(f"kg,{line}\n" for line in format_body().splitlines())
    assert_panel(read_text(f"unit,month,0.1,0.9\n{body}"), ["0.1", "0.9"])


@pytest.mark.parametrize("row", [0, 1, 22, 23])
def test_invalid_value_near_an_end_is_an_error_and_not_metadata(read, row):
    lines = [f"{month:%Y-%m-%d},{'n/a 5' if index == row else 7}" for index, month in enumerate(MONTHS)]
    with pytest.raises(ValueError, match="'n/a 5' is not a number"):
        read("\n".join(["date,y", *lines]))


def test_year_blocks_with_grouped_labels(read):
    rows = [("Чайник,Цена", VALUES[0]), (",Штук", VALUES[1]), ("Утюг,Цена", VALUES[0] + 1), (",Штук", VALUES[1] + 2)]
    body = "".join(f"{labels},{join_cells(values[12:])},,{join_cells(values[:12])}\n" for labels, values in rows)
    table = read(f",,2023 год{',' * 13}2022 год{',' * 11}\n,,{RUSSIAN_MONTHS},,{RUSSIAN_MONTHS}\n{body}")
    names = ["Утюг/Цена", "Утюг/Штук", "Чайник/Цена", "Чайник/Штук"]
    assert_panel(table, names, [rows[index][1] for index in (2, 3, 0, 1)])


def test_fiscal_years_above_months_are_rejected(read):
    months = join_cells((MONTHS + pd.DateOffset(months=3)).strftime("%b"))
    with pytest.raises(ValueError, match="not the calendar's"):
        read(f",2022{',' * 12}2023{',' * 11}\nitem,{months}\na,{join_cells(VALUES[0])}\n")


def test_transposed_table_keeps_an_empty_series_and_drops_a_footnote(read):
    header = join_cells(MONTHS.strftime("%Y%m"))
    table = read(f"item,{header}\na,{join_cells(VALUES[0])}\nnew kettle\n注:虚构\n")
    assert (table.names, table.panel.has_values.tolist()) == (["a", "new kettle"], [True, False])


def test_table_with_dates_is_selected_among_several(read_text):
    others = "Page,Views,Users,Events\nHome,9,3,2\nShop,4,2,1\nHelp,3,1,1\n"
    with pytest.warns(UserWarning, match="only that from row 8"):
        assert_panel(read_text(f"{others}\n# Daily\ndate,a,b\n{format_body()}\n{others}"))


def test_several_tables_with_dates_are_listed(read_text):
    with pytest.raises(ValueError, match=r"several tables: rows 3 to 26 .*; rows 29 to 52"):
        read_text(f"Units\ndate,a,b\n{format_body()}Revenue\ndate,a,b\n{format_body()}")


def test_months_without_a_year_are_rejected(read):
    body = "".join(f"{month:%b},{value}\n" for month, value in zip(MONTHS[:12], VALUES[0], strict=False))
    for header in ("Row Labels,Sum of Qty", "Month,Qty"):
        with pytest.raises(ValueError, match="the year is missing"):
            read(f"{header}\n{body}Grand Total,1\n")


def test_times_of_day_as_columns(read):
    rows = [
        f"{day:%Y-%m-%d},{join_cells(VALUES[0] + index)}"
        for index, day in enumerate(pd.date_range("2023-12-30", periods=2))
    ]
    header = join_cells(f"{hour:02}:00" for hour in range(24))
    assert_panel(read("\n".join([f"Date,{header}", *rows])), ["target"], [VALUES[0], VALUES[0] + 1])


@pytest.mark.parametrize(
    "rows",
    [
        ["new-1,2024-12-23,"],
        ["new-1,2024-12-23,", "new-2,2024-12-30,"],
        ["new-1,2024-12-23,", "old,2024-12-09,4", "old,2024-12-16,5", "new-2,2024-12-30,"],
        ["new,7,"],
    ],
)
def test_dated_row_without_a_value_is_data(read, rows):
    table = read("\n".join(["item_id,timestamp,target", *rows]), freq="W-MON")
    assert len(table.times) == len(rows)


def test_transposed_table_of_only_empty_series(read):
    assert read("item,2024-01,2024-02,2024-03\nnew,,,\n").names == ["new"]
