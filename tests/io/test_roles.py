import datetime

import numpy as np
import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.table import read_table

HOURS = pd.date_range("2024-05-01", periods=72, freq="h")
MONTHS = pd.date_range("2023-01-01", periods=24, freq="MS")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_panel(**labels):
    """Make a row for each combination of the labels and each month."""
    frame = pd.MultiIndex.from_product([*labels.values(), MONTHS], names=[*labels, "Stichtag"]).to_frame(index=False)
    return frame.assign(Wert=np.random.default_rng(0).gamma(9, 10, len(frame)).round(1))


def make_orders():
    """Each day has four orders of two mugs, and one further line: a card, or on one day no SKU."""
    seconds = np.random.default_rng(0).integers(8 * 3600, 20 * 3600, (14, 4)) + 86_400 * np.arange(14)[:, None]
    times = pd.Timestamp("2024-05-01") + pd.to_timedelta(seconds.ravel(), "s")
    orders = pd.DataFrame({"Name": [f"#{index}" for index in range(56)], "Email": "a@example.com", "Paid at": times})
    orders = orders.assign(**{f"Note {index}": "" for index in range(8)}, Total=np.arange(56) + 0.5)
    orders = orders.assign(**{"Created at": times, "Count": 2, "Line sku": "MUG", "Id": range(9000, 9056)})
    lines = orders[::4][["Name", "Created at"]].assign(**{"Count": 1, "Line sku": ["CARD"] * 6 + [""] + ["CARD"] * 7})
    return pd.concat([orders, lines]).sort_index(kind="stable")


@pytest.mark.parametrize("options", [{}, {"aggregate": "mean", "freq": "h"}])
def test_flag_is_not_an_id(read, options):
    frame = pd.DataFrame({"timestamp": HOURS, "kWh": np.arange(72) / 8, "kind": ["measured"] * 64 + ["estimated"] * 8})
    assert read(frame, **options).panel.values.tolist() == frame["kWh"].tolist()


def test_interval_end_is_neither_id_nor_time(read):
    table = read(pd.DataFrame({"kWh": np.arange(72) / 8, "Start": HOURS, "End": HOURS + HOURS.freq}))
    assert (table.names, table.get_future_times(1)[0]) == (["kWh"], pd.Timestamp("2024-05-04"))


def test_id_is_the_smallest_identifying_set(read):
    frame = make_panel(geo=["DE", "FR"], adjustment=["NSA", "SA"], sector=["A", "B"])
    frame = frame.assign(unit="EUR", country=frame["geo"].str.lower(), scale=3, revised=["no", "yes"] * 96)
    frame.insert(0, "updated", "2025-02-03")
    table = read(frame)
    assert (list(table.ids), table.time_column) == (["geo", "adjustment", "sector"], "Stichtag")
    assert table.panel.values.tolist() == frame["Wert"].tolist()


def test_order_export_without_options_asks_for_the_target(read):
    with pytest.raises(ValueError, match=r"for each 'Created at'.*--target"):
        read(make_orders())


def test_order_number_is_not_an_id(read):
    table = read(make_orders(), target="Count", aggregate="sum", freq="D")
    assert (table.names, set(table.panel.values)) == (["Count"], {9})


def test_rows_without_an_id_are_dropped_with_a_note(read):
    with pytest.warns(UserWarning, match="'Line sku' is empty, 1 row"):
        table = read(make_orders(), id_column="Line sku", target="Count", aggregate="sum", freq="D", missing="zero")
    assert (table.names, set(table.panel[1])) == (["CARD", "MUG"], {8})
    np.testing.assert_array_equal(table.panel[0], [1] * 6 + [np.nan] + [1] * 7)


def test_one_row_without_an_id_does_not_hide_the_zeros_of_several_series(read):
    frame = make_panel(item=["a", "b", "c"]).drop(index=[5, 29])
    frame.loc[53, "item"] = ""
    assert [values[5] for values in read(frame, missing="zero").panel] == [0, 0, 0]


def test_whitespace_in_ids_is_preserved(read):
    ids = [" A 1", "A  1", "A 1", "SKU-7   "]
    assert read(make_panel(item_id=ids)).ids["item_id"].tolist() == ids


def test_whitespace_variant_without_shared_dates_is_merged_with_a_note(read):
    frame = make_panel(item_id=["A 1", "B"])
    frame.loc[0, "item_id"] = "A\u00a01 "
    with pytest.warns(UserWarning, match="differ only in whitespace"):
        table = read(frame)
    assert (table.names, table.panel.values.tolist()) == (["A 1", "B"], frame["Wert"].tolist())


def test_hierarchy_level_may_be_empty(read):
    frame = make_panel(store=["a", "b"]).assign(region="west", district=["d1"] * 24 + [None] * 24)
    table = read(frame, id_column="store", hierarchy=["region", "district"])
    assert table.keys.fillna("").to_dict("list") == {"region": ["west", "west"], "district": ["d1", ""]}


def test_primary_key_of_a_table_without_dates_is_not_an_id(read):
    table = read(pd.DataFrame({"id": range(1, 9), "value": range(11, 19)}))
    assert (table.names, table.panel.lengths.tolist()) == (["value"], [8])


def test_struct_column_is_unused():
    frame = make_panel(name=["a", "b"]).assign(metadata=[{"source": "api"}] * 48)
    assert read_table(frame, TableOptions()).names == ["a", "b"]


def test_ids_of_unorderable_types():
    frame = pd.DataFrame({"item_id": [True, datetime.time(1, 2)] * 3, "target": range(6)})
    assert read_table(frame, TableOptions()).names == ["01:02:00", "True"]
