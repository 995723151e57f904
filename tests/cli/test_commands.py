import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import icf as package
from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.cli import main


@pytest.fixture(autouse=True)
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_long_frame(np.round(make_seasonal_series(), 2))
    frame.to_csv("sales.csv", index=False)
    return frame


@pytest.fixture
def stocked(sales):
    """With each series' lead time, and a stock-out near the end."""
    is_out = (sales["item_id"] == "s4") & sales["timestamp"].between("2023-09", "2023-10")
    return sales.assign(
        target=sales["target"].mask(is_out, 0), in_stock=~is_out, lead_time=2 + (sales["item_id"] < "s3")
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "forecast sales.csv -H 2 --model TINY",
        "forecast sales.parquet -H 2 --model TINY",
        "backtest sales.csv -H 2 --model TINY --origins 1",
        "explain sales.csv -H 2 --model TINY --item s0",
        "encode sales.csv -o catalog.safetensors",
    ],
)
def test_commands_print_only_what_they_read_into_a_pipe(tiny_model_directory, sales, capsys, monkeypatch, arguments):
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 200)
    sales.to_parquet("sales.parquet")
    with pytest.raises(SystemExit, match="0"):
        main([str(tiny_model_directory) if word == "TINY" else word for word in arguments.split()])
    assert capsys.readouterr().err == "Read 6 monthly series from 2019-01-01 to 2023-12-01.\n"


def test_backtest_writes_forecasts_and_errors(icf, tiny_forecaster, sales):
    frame = sales.assign(region=sales["item_id"] < "s3")
    frame.to_csv("sales.csv", index=False)
    arguments = "--cutoffs 2022-06-01,2023-01-01 --hierarchy region --forecasts - -o errors.csv"
    result = icf("backtest", "sales.csv", "-H", 4, *arguments.split())
    expected = tiny_forecaster.backtest(frame, 4, cutoffs=["2022-06-01", "2023-01-01"], hierarchy=["region"])
    assert expected.answer in result.err
    assert result.frame()["mean"].tolist() == pytest.approx(expected.forecasts["mean"].tolist(), rel=1e-4)
    errors = pd.read_csv("errors.csv", index_col="series")
    assert errors["wape"].to_dict() == pytest.approx(expected.accuracy["wape"].to_dict(), rel=1e-4)


def test_backtest_checks_lead_time_quantiles_against_a_baseline(icf, tiny_forecaster, stocked, save_table):
    tested = stocked[stocked["timestamp"] > "2023-06"]
    cutoffs = pd.to_datetime(np.where(tested["timestamp"] > "2023-09", "2023-09-01", "2023-06-01"))
    columns = {"unique_id": tested["item_id"], "ds": tested["timestamp"], "cutoff": cutoffs, "y": tested["target"]}
    baseline = pd.DataFrame(columns).assign(AutoETS=60.0)
    baseline.to_csv("baseline.csv", index=False)
    arguments = "--availability in_stock --over lead_time --quantile-levels 0.001,0.999 --baseline baseline.csv"
    outputs = ["--calibration", "calibration.csv", "-o", "errors.csv", "--forecasts", "totals.csv"]
    result = icf("backtest", save_table(stocked), "-H", 3, *arguments.split(), *outputs)
    expected = tiny_forecaster.backtest(
        stocked, 3, availability="in_stock", over="lead_time", quantile_levels=[0.001, 0.999], baseline=baseline
    )
    assert "AutoETS" in result.out and "exceeded" in result.out.lower(), result.err
    assert_same_forecast(pd.read_csv("calibration.csv")[["level", "count"]], expected.calibration[["level", "count"]])
    errors = pd.read_csv("errors.csv", index_col="series")
    assert_same_forecast(errors[["wape", "baseline_wape"]], expected.accuracy[["wape", "baseline_wape"]])
    assert pd.read_csv("totals.csv")["actual"].sum() == pytest.approx(expected.totals["actual"].sum())


def test_backtest_replays_launches_at_the_given_ages(icf):
    series = enumerate(make_seasonal_series(3, 20))
    launches = [make_long_frame([values], start=f"{2010 + row}-01-01", names=[f"p{row}"]) for row, values in series]
    pd.concat(launches).to_csv("launches.csv", index=False)
    assert "2 past launches, at age 0 and 3" in icf("backtest", "launches.csv", "-H", 4, "--ages", "0,3").out


@pytest.mark.parametrize("name", ["forecast.csv", "forecast.parquet", "forecast.xlsx"])
def test_score_reads_every_forecast_format(icf, tiny_forecaster, name):
    series, names = np.array(make_seasonal_series(3)), ["007", "010", "7"]
    columns = {"item_id": "Article", "timestamp": "Month", "target": "Sold"}
    for path, length in (("history.csv", 58), ("actuals.csv", 60)):
        make_long_frame(series[:, :length], names=names).rename(columns=columns).to_csv(path, index=False)
    icf("forecast", "history.csv", "-H", 3, "--target", "Sold", "-o", name)
    icf("forecast", "history.csv", "-H", 3, "--target", "Sold", "--upper", 0, "-o", "zero.csv")
    result = icf("score", name, "actuals.csv", "--target", "Sold", "--against", "zero.csv", "-o", "errors.csv")
    assert "Over 3 series and 6 values" in result.out, result.err

    forecast = tiny_forecaster.predict_df(make_long_frame(series[:, :58], names=names), 3)
    medians = forecast.pivot(index="item_id", columns="timestamp", values="predictions").loc[names].to_numpy()
    expected = np.abs(medians[:, :2] - series[:, 58:]).sum(1) / series[:, 58:].sum(1)
    errors = pd.read_csv("errors.csv", dtype={"series": str}, index_col="series").loc[names]
    assert errors["wape"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert errors["other_wape"].tolist() == [1, 1, 1]


def test_score_checks_saved_lead_time_totals(icf, tiny_forecaster, stocked, save_table):
    paths = tiny_forecaster.simulate(stocked[stocked["timestamp"] <= "2023-06"], 6, availability="in_stock")
    totals = paths.summary(over="lead_time", quantile_levels=[0.5, 0.95])
    totals.to_csv("totals.csv", index=False)
    arguments = "--availability in_stock --over lead_time --quantile-levels 0.95 --calibration -"
    result = icf("score", "totals.csv", save_table(stocked), *arguments.split())
    expected = package.score(totals, stocked, availability="in_stock", over="lead_time", quantile_levels=[0.95])
    assert expected.calibration["count"].tolist() == [len(totals) - 1]
    assert_same_forecast(result.frame(), expected.calibration)
    assert expected.answer in result.err


def test_explain_prints_and_plots(icf, tmp_path):
    assert icf("explain", "sales.csv", "-H", 6, "--item", "s1", "--plot", "why.svg").out.startswith("s1: ")
    assert "<svg" in (tmp_path / "why.svg").read_text()


def test_encoded_catalog_is_equivalent_to_its_file(icf, tmp_path):
    (tmp_path / "new.csv").write_text("item_id,date,sales\nyoung,2023-11-01,50\nyoung,2023-12-01,54\nnew,2023-12-01,\n")
    assert icf("encode", "sales.csv", "-o", "catalog.safetensors").status == 0
    from_file, from_catalog = (
        icf("forecast", "new.csv", "-H", 3, "--examples", source, "--like", "new=s0").frame()
        for source in ("sales.csv", "catalog.safetensors")
    )
    assert len(from_file) == 6
    assert_same_forecast(from_file, from_catalog)


def test_finetune_exits_cleanly_and_its_checkpoint_forecasts(icf, tiny_model_directory):
    arguments = ["finetune", "sales.csv", "-H", "6", "-o", "tuned", "--method", "full", "--steps", "4"]
    process = subprocess.run(
        [sys.executable, "-m", "icf", *arguments, "--model", tiny_model_directory],
        capture_output=True,
        text=True,
        check=True,
    )
    # No progress bar, and no report of leaks at exit.
    assert [line.split()[0] for line in process.stderr.splitlines()] == ["Read", "After"]
    tuned = icf("forecast", "sales.csv", "-H", 6, "--model", "tuned").frame()
    assert not np.allclose(tuned["predictions"], icf("forecast", "sales.csv", "-H", 6).frame()["predictions"])
    assert "already in use" in icf(*arguments).err
