import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.schema import infer_schema
from icf.io.table import read_table

DAYS = pd.date_range("2024-01-03", "2024-06-05")


def make_sales(**dates):
    rng = np.random.default_rng(0)
    parts = [
        pd.DataFrame({"item": name, "date": days, "sales": rng.integers(9, 99, len(days))})
        for name, days in dates.items()
    ]
    return pd.concat(parts, ignore_index=True)


def infer_batched_schema(frame, options):
    return infer_schema(
        lambda names: (frame[names or list(frame)][index : index + 100] for index in range(0, len(frame), 100)), options
    )


@pytest.mark.parametrize(
    "options",
    [
        {"freq": "2W", "aggregate": "sum"},
        {"freq": "3D", "aggregate": "mean"},
        {"missing": "zero"},
        {"freq": "MS", "aggregate": "sum", "missing": "zero"},
        {"empty_end": "future"},
    ],
)
@pytest.mark.parametrize("form", [None, "%d/%m/%Y"])
def test_partition_matches_whole_table(options, form):
    frame = make_sales(a=DAYS, b=DAYS[8:], c=DAYS[:70], d=DAYS[29:41])
    if "empty_end" in options:
        frame = frame.assign(sales=frame["sales"].where(frame["date"] < "2024-06"), price=2.5)
    frame = frame.assign(date=frame["date"].dt.strftime(form)) if form else frame
    options = TableOptions(**options)
    whole = read_table(frame, options)
    shared = pickle.loads(pickle.dumps(replace(options, schema=infer_batched_schema(frame, options))))
    for series, name in enumerate("abcd"):
        part = read_table(frame[frame["item"] == name], shared)
        np.testing.assert_array_equal(part.panel[0], whole.panel[series])
        assert (part.get_future_times(1)[0], part.panel.ends[0]) == (
            whole.get_future_times(1)[series],
            whole.panel.ends[series],
        )
        assert (list(part.covariates), part.describe(4)) == (list(whole.covariates), whole.describe())


def test_partition_uses_calendar_of_whole_table():
    hours = pd.date_range("2024-01-01", periods=160, freq="bh")
    frame = make_sales(a=hours, b=hours[-6:])
    part = read_table(frame[-6:], TableOptions(schema=infer_batched_schema(frame, TableOptions())))
    assert part.get_future_times(1)[0] == pd.Timestamp("2024-01-29 09:00")


def test_validation_spans_all_batches():
    frame = make_sales(a=DAYS, b=DAYS)
    total = frame.groupby("date", as_index=False)["sales"].sum().assign(item="Total")
    for invalid, message in [
        (frame.assign(item=frame["item"].mask(frame.index == 200, "B")), "Is 'B'"),
        (frame.assign(date=frame["date"].mask(frame.index == 200, pd.Timestamp("2042-01-01"))), "Row 200: 2042"),
        (pd.concat([frame, total]), "sums of others: 'Total'"),
    ]:
        with pytest.raises(ValueError, match=message):
            infer_batched_schema(invalid, TableOptions())
