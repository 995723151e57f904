import numpy as np
import pandas as pd
import pytest

from icf.io.future_covariates import read_future_covariates
from icf.io.options import TableOptions
from icf.io.table import read_table

DAYS = pd.date_range("2024-01-08", periods=28)
FRAME = pd.DataFrame(
    {
        "item": np.repeat(["b", "a"], 28),
        "date": DAYS.append(DAYS),
        "sales": np.arange(56.0) % 11,
        "price": np.arange(56.0),
    }
).assign(region=lambda frame: frame["item"].str.upper())
PAST = FRAME[FRAME["date"] < "2024-02-01"]


def test_covariates_and_keys_follow_their_rows():
    table = read_table(FRAME.sample(frac=1, random_state=0), TableOptions(covariates=["Price"], hierarchy=["region"]))
    assert table.covariates["price"].tolist() == [*range(28, 56), *range(28)]
    assert table.keys.to_dict("list") == {"region": ["A", "B"]}
    assert table.take(np.array([1])).covariates["price"].tolist() == list(range(28))
    with pytest.raises(ValueError, match="needs the same 'price'"):
        read_table(FRAME, TableOptions(hierarchy=["price", "region"]))


def test_static_columns_can_be_kept_as_keys():
    table = read_table(FRAME, TableOptions(id_column="item", keep_keys=True))
    assert table.keys.to_dict("list") == {"region": ["A", "B"]}


def test_future_dates_use_the_history_format():
    history, plans = (part.assign(date=part["date"].dt.strftime("%d/%m/%Y")) for part in (PAST, FRAME.drop(PAST.index)))
    table = read_table(history, TableOptions(covariates="all"))
    actual = read_future_covariates(table, plans[["item", "date", "price"]].rename(columns=str.title), 2)
    assert actual.to_dict("list") == {"price": [52, 53, 24, 25]}
    assert read_future_covariates(table, plans[["date", "price"]][:4], 2)["price"].tolist() == [24, 25, 24, 25]
    for frame, horizon, message in [
        (plans, 5, "'a/A' has no row for 2024-02-05"),
        (plans.assign(cost=1), 2, "no column 'cost'"),
        (plans.drop(columns=["item", "region"]), 2, "second plan"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_future_covariates(table, frame, horizon)


def test_future_covariates_use_the_history_bins():
    table = read_table(FRAME[FRAME["date"] < "2024-01-29"], TableOptions(covariates="all", freq="W", aggregate="sum"))
    assert table.covariates["price"].tolist() == [31, 38, 45, 3, 10, 17]
    assert read_future_covariates(table, FRAME, 1)["price"].tolist() == [52, 24]


def test_trailing_empty_rows_are_future_covariates(read):
    frame = FRAME.drop(columns="region").assign(sales=PAST["sales"])
    table = read(frame, empty_end="future")
    assert table.get_future_times(1).tolist() == [pd.Timestamp("2024-02-01")] * 2
    assert read_future_covariates(table, None, 2)["price"].tolist() == [52, 53, 24, 25]
    assert read_future_covariates(table.take(np.array([1])), None, 2)["price"].tolist() == [24, 25]
    assert read(frame).get_future_times(1)[0] == pd.Timestamp("2024-02-05")


def test_empty_series_keeps_its_launch_date():
    launch = pd.DataFrame({"item": ["new"], "date": [DAYS[-1]], "sales": np.nan})
    table = read_table(pd.concat([PAST[list(launch)], launch]), TableOptions(empty_end="future"))
    assert table.get_future_times(1).day.tolist() == [1, 1, 5]


def test_future_covariate_is_not_a_series_of_a_wide_table():
    wide = PAST.pivot(index="date", columns="item", values="sales").assign(promo=1)
    table = read_table(wide, TableOptions(covariates="all", planned=["date", "promo"]))
    assert (table.names, table.covariates["promo"].tolist()) == (["a", "b"], [1] * 48)


def test_several_targets(tiny_forecaster):
    frame = tiny_forecaster.predict_df(FRAME.drop(columns="region"), 1, target=["sales", "price"])
    assert list(frame)[:4] == ["item", "date", "target_name", "predictions"]
    assert frame["target_name"].tolist() == ["sales", "price"] * 2


def test_every_step_has_a_time():
    table = read_table(FRAME.drop(index=[3, 40], columns=["price", "region"]), TableOptions())
    assert table.get_step_times().equals(DAYS.append(DAYS))


def test_extended_series_needs_no_future_covariates():
    history = PAST[(PAST["item"] == "b") | (PAST["date"] < "2024-01-20")].drop(columns="region")
    table = read_table(history, TableOptions(covariates="all"))
    extended = table.extend_series(np.array([0]))
    np.testing.assert_array_equal(extended.panel[0], [*table.panel[0], *[np.nan] * 12])
    assert extended.get_future_times(1).tolist() == [pd.Timestamp("2024-02-01")] * 2
    future = FRAME[FRAME["item"] == "b"][["item", "date", "price"]]
    prices = read_future_covariates(extended, future, 1, optional=np.array([True, False]))["price"]
    np.testing.assert_array_equal(prices, [np.nan, 24])
