import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf import Forecaster


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sales():
    frame = make_long_frame(np.round(make_seasonal_series(), 2))
    frame.to_csv("sales.csv", index=False)
    return frame


@pytest.fixture
def promotions(save_table):
    """Three years in which a promotion doubles the units, and the plans for three more months."""
    frame, rng = make_long_frame(make_seasonal_series(8, 39), names=list(range(8))), np.random.default_rng(0)
    frame = frame.assign(promotion=rng.integers(0, 2, len(frame)), visits=rng.integers(50, 99, len(frame)))
    frame = frame.assign(units=(frame.pop("target") * (1 + frame["promotion"])).round())
    is_past = frame["timestamp"] < "2022"
    return frame[is_past], frame.loc[~is_past, ["item_id", "timestamp", "promotion"]]


@pytest.fixture
def shops():
    """Twelve shops whose errors are mostly shared."""
    shared_noise = np.random.default_rng(1).normal(0, 4, 48)
    frame = make_long_frame([values + shared_noise for values in make_seasonal_series(12, 48)], names=list(range(12)))
    return frame.assign(
        region=frame["item_id"] % 2 + 1, district=frame["item_id"] % 4, lead_time=frame["item_id"] % 2 + 2
    )


def assert_output_equals(result, expected, tolerance=1e-4):
    assert_same_forecast(result.frame(parse_dates=["timestamp"]), expected, tolerance)


def test_output_matches_predict_df(icf, tiny_forecaster, sales):
    assert_output_equals(icf("forecast", "sales.csv", "--horizon", 4), tiny_forecaster.predict_df(sales, 4))


def test_size_selects_the_model(icf, tiny_model_directory, sales):
    small = Forecaster.from_pretrained(tiny_model_directory, size="small", precision="float32")
    assert_output_equals(icf("forecast", "sales.csv", "-H", 4, "--size", "small"), small.predict_df(sales, 4))


def test_untidy_spreadsheets_match_the_clean_file(icf, sales, tmp_path):
    wide = sales.pivot(index="timestamp", columns="item_id", values="target")
    lines = wide.rename_axis("Date").to_csv(sep=";", decimal=",", date_format="%d/%m/%Y").splitlines()
    untidy = ["Sales, by shop;;;;;;", "", *lines[:9], ";;;;;;", *lines[9:], "Total;1;2;3;4;5;6"]
    (tmp_path / "untidy.csv").write_bytes("\r\n".join(untidy).encode("utf-8-sig"))
    wide.T.to_excel("transposed.xlsx", startrow=2)
    expected = icf("forecast", "sales.csv", "-H", 3).frame()
    for name in ("untidy.csv", "transposed.xlsx"):
        assert_same_forecast(icf("forecast", name, "-H", 3).frame().set_axis(expected.columns, axis=1), expected, 0)


def test_standard_input_and_output(icf, sales, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "sales.csv").read_bytes())))
    assert_same_forecast(
        icf("forecast", "-", "-H", 2, "-o", "-").frame(), icf("forecast", "sales.csv", "-H", 2).frame(), 0
    )
    assert [path.name for path in tmp_path.iterdir()] == ["sales.csv"]


def test_parquet_of_lists_matches_the_long_table(icf, save_table, monkeypatch):
    frame = make_long_frame(make_seasonal_series(12, 14))
    frame = frame.assign(target=frame["target"].astype(int).astype("Int64").mask(frame.index == 160))
    expected = icf("forecast", save_table(frame), "-H", 2).frame()
    pl.from_pandas(frame).group_by("item_id").agg(pl.all()).write_parquet("lists.parquet")
    monkeypatch.setattr("icf.distributed.partition.ExplodedTable._count_series", lambda *_: 1)
    assert_same_forecast(icf("forecast", "lists.parquet", "-H", 2).frame(), expected)


def test_ids_are_returned_and_matched_as_given(icf, save_table):
    names = ["001", "1", "1.0", "NA", "SKU  12", "SKU 12", "kettle, red", "é"]
    path = save_table(make_long_frame(make_seasonal_series(8, 30), names=names))
    result = icf("forecast", path, "-H", 1, "--discontinued", '001,SKU  12,"kettle, red"')
    means = result.frame(dtype={"item_id": str}, keep_default_na=False).set_index("item_id")["mean"]
    assert sorted(means.index) == sorted(names)
    assert set(means.index[means == 0]) == {"001", "SKU  12", "kettle, red"}


def test_names_stay_text_in_the_workbook_report_and_plot(icf, tmp_path):
    names = ["</script><b>", "=A1", "{=A1}", "$\\oops$"]
    make_long_frame(make_seasonal_series(4), names=names).to_csv("sales.csv", index=False)
    result = icf("forecast", "sales.csv", "-H", 1, "-o", "out.xlsx", "--report", "out.html", "--plot", "out.png")
    assert result.status == 0, result.err
    assert set(pd.read_excel("out.xlsx", "Forecast", engine="openpyxl")["Series"]) == set(names)
    assert names[0] not in (tmp_path / "out.html").read_text()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("plan_path", ["plans.csv", "plans.parquet"])
def test_plans_from_a_file(icf, tiny_forecaster, promotions, save_table, plan_path):
    history, plans = promotions
    plans.to_csv("plans.csv", index=False)
    plans.to_parquet("plans.parquet", index=False)
    expected = tiny_forecaster.predict_df(history, 3, future_df=plans)
    is_promoted = plans["promotion"].to_numpy() == 1
    assert expected["mean"][is_promoted].mean() > 1.5 * expected["mean"][~is_promoted].mean()
    assert_output_equals(icf("forecast", save_table(history), "-H", 3, "--future", plan_path), expected)


def test_plans_in_the_last_rows(icf, tiny_forecaster, promotions, save_table):
    history, plans = promotions
    result = icf("forecast", save_table(pd.concat(promotions)), "-H", 3)
    assert_output_equals(result, tiny_forecaster.predict_df(history.drop(columns="visits"), 3, future_df=plans))
    assert result.err.count("known ahead: 'promotion'") == 1


def test_one_plan_for_all_series(icf, tiny_forecaster, promotions, save_table):
    history, plan = promotions[0], promotions[1][:3].drop(columns="item_id")
    plan.to_csv("plan.csv", index=False)
    result = icf("forecast", save_table(history), "-H", 3, "--future", "plan.csv")
    assert_output_equals(result, tiny_forecaster.predict_df(history, 3, future_df=plan))


def test_several_targets_with_covariates_and_events(icf, tiny_forecaster, promotions, save_table):
    events = pd.DataFrame({"date": pd.to_datetime(["2019-03-01", "2020-05-01", "2021-04-01", "2022-02-01"])})
    events.to_csv("events.csv", index=False)
    expected = tiny_forecaster.predict_df(
        promotions[0], 3, target=["units", "visits"], covariates=["promotion"], holidays=events
    )
    arguments = ["--target", "units,visits", "--covariates", "promotion", "--holidays", "events.csv"]
    assert_output_equals(icf("forecast", save_table(promotions[0]), "-H", 3, *arguments), expected)


@pytest.mark.parametrize("discontinued", ["delisted", "3"])
def test_stock_outs_and_discontinued_series(icf, tiny_forecaster, promotions, save_table, discontinued):
    history, plans = promotions
    is_out = (history["item_id"] == 6) & (history["timestamp"] > "2021-06")
    history = history.assign(units=history["units"].mask(is_out, 0), in_stock=np.where(is_out, "no", "yes"))
    history = history.assign(delisted=history["item_id"] == 3).query("item_id != 3 or timestamp < '2021-01-01'")
    plans = plans[plans["item_id"] != 3]
    plans.to_csv("plans.csv", index=False)
    expected = tiny_forecaster.predict_df(
        history, 3, future_df=plans, availability="in_stock", discontinued=discontinued
    )
    means = expected.groupby("item_id")["mean"].mean()
    assert means[3] == 0 and means[6] > 30
    arguments = ["--future", "plans.csv", "--availability", "in_stock", "--discontinued", discontinued]
    # As an example, a discontinued series is padded to the last date only in a whole table.
    assert_output_equals(icf("forecast", save_table(history), "-H", 3, *arguments), expected, 2e-3)


@pytest.mark.parametrize(
    ("arguments", "like"), [("", ()), ("--like p1,p2", ["p1", "p2"]), ("--like p8=p1", {"p8": ["p1"]})]
)
def test_launches(icf, tiny_forecaster, save_table, monkeypatch, arguments, like):
    if like:
        monkeypatch.setattr("icf.pipeline.catalog.MAX_POOL_SERIES", 3)  # the analogs need not be in the pool
    starts = pd.date_range("2019-01-01", periods=8, freq="3MS")
    launches = [
        make_long_frame([values[: 48 - 3 * index]], start=start, names=[f"p{index}"])
        for index, (values, start) in enumerate(zip(make_seasonal_series(8, 48), starts, strict=True))
    ]
    new = (
        make_long_frame([[70.0, 75.0]], start="2022-11-01", names=["p8"]),
        make_long_frame([[np.nan]], start="2022-12-01", names=["p9"]),
    )
    frame = pd.concat([*launches, *new], ignore_index=True)
    expected = tiny_forecaster.predict_df(frame, 3, like=like)
    assert {"p8", "p9"} <= set(expected["item_id"])
    actual = icf("forecast", save_table(frame), "-H", 3, *arguments.split()).frame(parse_dates=["timestamp"])
    # p9 has no values, and so also depends on the launches in the pool.
    compared = slice(-3) if like else slice(None)
    assert_same_forecast(actual[compared], expected[compared])


@pytest.mark.parametrize(
    ("arguments", "hierarchy", "summary"),
    [
        ("--hierarchy region --by region --over 3", ["region"], {"by": ["region"], "over": 3}),
        ("--by total", [], {"by": []}),
        ("--over 2 --statistic max", [], {"over": 2, "statistic": "max"}),
        ("--over lead_time", [], {"over": "lead_time"}),
        ("--by region --over lead_time", [], {"by": ["region"], "over": "lead_time"}),
    ],
)
def test_totals_match_simulate(icf, tiny_forecaster, shops, arguments, hierarchy, summary):
    shops.to_csv("shops.csv", index=False)
    expected = tiny_forecaster.simulate(shops, 6, hierarchy=hierarchy, paths=50).summary(**summary)
    assert_output_equals(icf("forecast", "shops.csv", "-H", 6, "--paths", 50, *arguments.split()), expected)


def test_one_run_writes_series_hierarchy_totals_and_lead_time_totals(icf, tiny_forecaster, shops):
    shops.to_csv("shops.csv", index=False)
    arguments = "--hierarchy region,district --over lead_time --totals-output totals.csv --lead-time-output lead.csv"
    result = icf("forecast", "shops.csv", "-H", 6, *arguments.split())
    paths = tiny_forecaster.simulate(shops, 6, hierarchy=["region", "district"])
    assert_output_equals(result, tiny_forecaster.predict_df(shops, 6, hierarchy=["region", "district"]))
    assert_same_forecast(pd.read_csv("lead.csv", parse_dates=["timestamp"]), paths.summary(over="lead_time"))
    totals = pd.read_csv("totals.csv", parse_dates=["timestamp"], dtype={"region": str, "district": str})
    assert list(totals)[:4] == ["level", "region", "district", "timestamp"]
    assert set(totals["region"].dropna()) == {"1", "2"}
    for level, by in {"total": [], "region": ["region"], "region/district": ["region", "district"]}.items():
        actual = totals[totals["level"] == level].loc[:, "timestamp":].reset_index(drop=True)
        assert_same_forecast(actual, paths.summary(by=by).drop(columns=by))


def test_partitioned_totals_keep_their_mean_and_interval(icf, shops, monkeypatch):
    def run_forecast(path):
        arguments = "--by region --over lead_time --totals-output totals.csv --lead-time-output lead.csv"
        series = icf("forecast", path, "-H", 6, *arguments.split()).frame()
        return series, pd.read_csv("totals.csv"), pd.read_csv("lead.csv")

    shops.to_parquet("shops.parquet")
    whole_results = run_forecast("shops.parquet")
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 220)
    monkeypatch.setattr("icf.simulation.sampling.MAX_CHUNK_VALUES", 3 * 6 * 500)
    monkeypatch.setattr("icf.cli.inputs.TableInput.read_frame", lambda _: pytest.fail("The table was read whole."))
    for actual, expected in zip(run_forecast("shops.parquet"), whole_results, strict=True):
        exact_columns = [*expected.columns[: expected.columns.get_loc("predictions")], "mean"]
        assert_same_forecast(actual[exact_columns], expected[exact_columns], 1e-3)
        # Independent partitions would give about half the width.
        widths = [(frame["0.9"] - frame["0.1"]).sum() for frame in (actual, expected)]
        assert widths[0] == pytest.approx(widths[1], rel=0.15)
