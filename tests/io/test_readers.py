import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_long_frame, make_seasonal_series
from icf.io.options import TableOptions
from icf.io.readers import read_file
from icf.io.table import read_table
from icf.io.writers import write_frames

FRAME = make_long_frame(np.round(make_seasonal_series(3, 14), 2), names=["001", "1", "é"])


def read_path(path, **options):
    return read_table(read_file(path), TableOptions(**options))


def assert_same_table(actual, expected):
    assert actual.names == expected.names
    assert list(actual.get_future_times(2)) == list(expected.get_future_times(2))
    np.testing.assert_allclose(actual.panel.values, expected.panel.values, rtol=1e-14)


def write_workbook(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


@given(
    st.lists(st.text("ab01=<>,;\"'é", min_size=1, max_size=5), min_size=1, max_size=2, unique=True),
    st.lists(st.floats(-1e9, 1e9, allow_subnormal=False) | st.just(np.nan), min_size=4, max_size=9),
    st.sampled_from(["h", "D", "ME"]),
    st.sampled_from([".csv", ".tsv", ".json", ".jsonl", ".parquet"]),
)
def test_each_format_round_trips(tmp_path, names, values, freq, suffix):
    frame = make_long_frame([values] * len(names), freq, names=names)
    write_frames([frame[:3], frame[3:]], tmp_path / f"table{suffix}")
    expected = read_table(frame, TableOptions(missing="unknown"))
    assert_same_table(read_path(tmp_path / f"table{suffix}", missing="unknown"), expected)


@pytest.mark.parametrize("suffix", [".csv.gz", ".tsv.bz2", ".csv.xz", ".CSV.ZIP", ".csv.zst"])
def test_compressed_text(tmp_path, suffix):
    path = tmp_path / f"table{suffix}"
    write_frames([FRAME], path)
    assert b"item_id,timestamp,target\n001,2019-01-01" not in path.read_bytes()
    assert len(pl.read_csv(path) if suffix == ".csv.zst" else pd.read_csv(path)) == len(FRAME)
    assert_same_table(read_path(path), read_table(FRAME, TableOptions()))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"Cannot read .*table"):
        read_file(path)


def test_json_preserves_small_numbers_offsets_and_nulls(tmp_path):
    times = pd.date_range("2024-07-01", periods=2, freq="h", tz="Europe/Berlin")
    write_frames([pd.DataFrame({"id": [7, 8], "time": times, "y": [1.2345678e-13, np.nan]})], tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [
        {"id": 7, "time": "2024-07-01T00:00:00+02:00", "y": 1.2345678e-13},
        {"id": 8, "time": "2024-07-01T01:00:00+02:00", "y": None},
    ]


@pytest.mark.parametrize("names", [["001", "1", "a/b"], [3, 20, 100]])
def test_partitioned_parquet_directory(tmp_path, names):
    frame = make_long_frame(make_seasonal_series(3, 14), names=names)
    frame.to_parquet(tmp_path / "sales", partition_cols=["item_id"])
    (tmp_path / "sales" / "_SUCCESS").touch()
    (tmp_path / "sales" / "README.md").write_text("Sales")
    actual = read_path(tmp_path / "sales")
    assert_same_table(actual, read_table(frame, TableOptions()))
    assert actual.ids["item_id"].tolist() == read_table(frame, TableOptions()).ids["item_id"].tolist()
    (tmp_path / "sales" / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="deleted rows"):
        read_file(tmp_path / "sales")


def test_parquet_schemas_are_unified(tmp_path):
    pd.DataFrame({"y": [1]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"price": [9], "y": [2.5]}).to_parquet(tmp_path / "b.parquet")
    np.testing.assert_array_equal(read_file(tmp_path)[["y", "price"]], [[1, np.nan], [2.5, 9]])


@pytest.mark.parametrize("ids", [["north", "south"], [101, 102]])
def test_only_vertically_merged_labels_are_filled(tmp_path, ids):
    rows = [[name, f"2024-0{month}-01", 10 * month] for name in ids for month in (1, 2, 3, 4)]
    merged = ["A1:C1", "A3:A6", "A7:A10", "C4:C5"]
    frame = read_file(write_workbook(tmp_path / "in.xlsx", [["Sales"], ["id", "date", "sales"], *rows], merged))
    assert frame["id"].tolist() == [row[0] for row in rows]
    assert frame["sales"].tolist()[:4] == [10, 20, "", 40]


def test_error_cell_is_not_a_missing_value(tmp_path):
    rows = [["date", "y"], ["2024-01-01", 1], ["2024-02-01", "#N/A"], ["2024-03-01", "#DIV/0!"], ["2024-04-01", 4]]
    with pytest.raises(ValueError, match=r"Row 4.*#DIV/0!"):
        read_path(write_workbook(tmp_path / "in.xlsx", rows))


def test_long_ids_must_be_stored_as_text(tmp_path):
    ids = [123456789012345678, 123456789012345679]
    rows = [[name, f"2024-0{month}-01", month] for name in ids for month in (1, 2, 3)]
    with pytest.raises(ValueError, match="15 digits"):
        read_path(write_workbook(tmp_path / "in.xlsx", [["id", "date", "y"], *rows]), aggregate="sum")
    as_text = [["id", "date", "y"], *([str(name), *rest] for name, *rest in rows)]
    assert read_path(write_workbook(tmp_path / "in.xlsx", as_text)).names == list(map(str, ids))


def test_sheet_selection_skips_hidden_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "in.xlsx", engine="openpyxl") as writer:
        for name, rows in (("Sales", 5), ("Plans", 2)):
            FRAME[:rows].to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(ValueError, match="'Sales', 'Plans'"):
        read_file(tmp_path / "in.xlsx")
    assert len(read_file(tmp_path / "in.xlsx", "Plans")) == len(read_file(tmp_path / "in.xlsx#Plans")) == 2
    book = openpyxl.load_workbook(tmp_path / "in.xlsx")
    book["Plans"].sheet_state = "hidden"
    book.save(tmp_path / "in.xlsx")
    assert len(read_file(tmp_path / "in.xlsx")) == 5


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("load\n3\n\n5\n\n", ["load"], [["3"], [""], ["5"]]),
        ("id,y\ne\u0301\u00a0a,1\n", ["id", "y"], [["e\u0301\u00a0a", "1"]]),
        ("load\n3,5\n4,25\n5,0\n", ["load"], [["3,5"], ["4,25"], ["5,0"]]),
        ("date,y\r2024-01-01,1\r", ["date", "y"], [["2024-01-01", "1"]]),
        ("2024-01-01,,2\n2024-01-02,3,4\n2024-01-03,5,6", ["column 1", "column 2", "column 3"], None),
        ("Sales\n,2023,,2024\nitem,Nov,Dec,Jan\na,1,2,3\nb,4,5,6", ["item", "2023 Nov", "2023 Dec", "2024 Jan"], None),
        ("Shop:,North\n\ndate,y,remark\n2024-01-01,1\n2024-01-02,2\n", ["date", "y", "remark"], None),
        ("date;y\n2024-01-01;1\ndate;y\n2024-01-02\n", ["date", "y"], [["2024-01-01", "1"], ["2024-01-02", ""]]),
    ],
)
def test_header_detection(tmp_path, text, names, rows):
    (tmp_path / "in.csv").write_bytes(text.encode())
    frame = read_file(tmp_path / "in.csv")
    assert list(frame) == names
    assert rows is None or frame.to_numpy().tolist() == rows


def test_short_header_is_rejected(tmp_path):
    (tmp_path / "in.csv").write_text("date,y\n" + "".join(f"2024-01-0{day},1,234\n" for day in range(1, 9)))
    with pytest.raises(ValueError, match="row 2 has a cell under no column name"):
        read_file(tmp_path / "in.csv")


@pytest.mark.parametrize("transposed", [False, True])
def test_very_wide_file(tmp_path, transposed):
    days = pd.date_range("2024-01-01", periods=120, name="date")
    values = np.random.default_rng(0).integers(50, 99, (120, 120)).astype(float)
    values[7, 3] = np.nan
    wide = pd.DataFrame(values, days, pd.Index([f"{number:03}x" for number in range(120)], name="item_id"))
    (wide.T if transposed else wide).to_csv(tmp_path / "wide.csv", sep=";", decimal=",")
    table = read_table(read_file(tmp_path / "wide.csv"), TableOptions())
    assert table.names == list(wide.columns)
    np.testing.assert_array_equal(table.panel.values, values.T.ravel())
