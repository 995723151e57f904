import contextlib
import functools
import io
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import click
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.cli import main
from icf.cli.program import cli
from icf.pipeline.effects import compute_adjusted_targets


class Case(NamedTuple):
    """A run with `arguments` must differ from one without them, or else fail with `error`."""

    arguments: str
    context: str = ""
    file: str = "sales.parquet"
    error: str | None = None


CASES = {
    "--id-column": Case("--id-column nope", error="nope"),
    "--timestamp-column": Case("--timestamp-column nope", error="nope"),
    "--target": Case("--target visits"),
    "--freq": Case("--freq QS", "--aggregate sum"),
    "--missing": Case("--missing zero", file="gaps.csv"),
    "--aggregate": Case("--aggregate sum", file="duplicates.csv"),
    "--totals": Case("--totals keep", file="with_total.csv"),
    "--decimal": Case("--decimal ,", file="sales.csv", error="number"),
    "--day-first": Case("--month-first", file="day_first.csv", error=""),
    "--availability": Case("--availability in_stock"),
    "--sheet": Case("--sheet Sales", file="book.xlsx"),
    "--encoding": Case("--encoding utf-16", file="utf16.csv"),
    "--quiet": Case("--quiet"),
    "--horizon": Case("--horizon 2"),
    "--examples": Case("--examples none"),
    "--future": Case("--future plan.csv"),
    "--covariates": Case("--covariates promo"),
    "--known": Case("--known promo"),
    "--holidays": Case("--holidays XQ", error="XQ"),
    "--hierarchy": Case("--hierarchy region"),
    "--group-column": Case("--group-column region"),
    "--season": Case("--season 5"),
    "--align": Case("--align age"),
    "--like": Case("--like s3=s1", file="launches.csv"),
    "--discontinued": Case("--discontinued s0"),
    "--keep-outliers": Case("--keep-outliers", file="outlier.csv"),
    "--model": Case("--model ./empty", error="empty"),
    "--size": Case("--size small", file="long.csv"),
    "--device": Case("--device nope", error="nope"),
    "--precision": Case("--precision bfloat16"),
    "--max-examples": Case("--max-examples 1"),
    "--seed": Case("--seed 1", "--max-examples 2"),
    "--ray-workers": Case("--ray-workers 1", file="sales.csv", error="Ray"),
    "--ray-address": Case("--ray-address local", file="sales.csv", error="Ray"),
    "--output": Case("--output other.csv"),
    "--quantile-levels": Case("--quantile-levels 0.9"),
    "--lower": Case("--lower 500"),
    "--upper": Case("--upper 5"),
    "--whole-numbers": Case("--whole-numbers"),
    "--by": Case("--by region"),
    "--over": Case("--over lead_time"),
    "--statistic": Case("--statistic max", "--over 3"),
    "--paths": Case("--paths 20", "--over 3"),
    "--totals-output": Case("--totals-output totals.csv", "--by total"),
    "--lead-time-output": Case("--lead-time-output lead.csv", "--over 3"),
    "--report": Case("--report report.html"),
    "--plot": Case("--plot plot.png"),
    "--item": Case("--item s1"),
    "--origins": Case("--origins 1"),
    "--cutoffs": Case("--cutoffs 2020-06-01"),
    "--ages": Case("--ages 2"),
    "--baseline": Case("--baseline baseline.csv"),
    "--forecasts": Case("--forecasts past.csv"),
    "--calibration": Case("--calibration calibration.csv"),
    "--against": Case("--against saved.parquet"),
    "--top": Case("--top 1"),
    "--method": Case("--method head"),
    "--steps": Case("--steps 2"),
    "--seconds": Case("--seconds 5"),
    ("forecast", "--item"): Case("--item s1", "--plot plot.png"),
    ("score", "--freq"): Case("--freq QS", "--aggregate sum", error="frequency"),
    ("explain", "--discontinued"): Case("--discontinued s0", error="discontinued"),
    ("explain", "--like"): Case("--like s3=s1", "--item s3", "launches.csv"),
    ("encode", "--output"): Case("--output other.safetensors"),
    ("finetune", "--output"): Case("--output other"),
    ("finetune", "--seed"): Case("--seed 1"),
}
DEFAULT_ARGUMENTS = {
    "forecast": "--horizon 3 --model ./tiny --precision float32",
    "backtest": "--horizon 3 --model ./tiny --precision float32 --output errors.csv",
    "score": "",
    "explain": "--horizon 3 --model ./tiny --precision float32 --item s0",
    "encode": "--output catalog.safetensors",
    "finetune": "--horizon 3 --model ./tiny --output tuned --steps 1",
}
OPTIONS = [
    (name, parameter.opts[0])
    for name, command in cli.commands.items()
    for parameter in command.params
    if isinstance(parameter, click.Option)
]


class Outcome(NamedTuple):
    status: int
    results: list
    stderr: str


@pytest.fixture(scope="module")
def run_command(tiny_model_directory, tmp_path_factory):
    """Runs a command in a directory of input files, and returns all that it wrote. Each distinct run happens once."""
    directory = tmp_path_factory.mktemp("options")
    with contextlib.chdir(directory):
        shutil.copytree(tiny_model_directory, "tiny")
        write_input_files()
    input_paths = set(directory.rglob("*"))

    @functools.cache
    def run(*argv):
        stdout, stderr = io.TextIOWrapper(io.BytesIO()), io.StringIO()
        with (
            contextlib.chdir(directory),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch("icf.cli.commands.finetune_request", print_training_inputs),
            pytest.raises(SystemExit) as exit_info,
        ):
            main(list(argv))
        results = [stdout.buffer.getvalue()]
        for path in sorted(set(directory.rglob("*")) - input_paths, reverse=True):
            content = path.read_bytes() if path.is_file() else None
            if path.suffix == ".safetensors":  # the order of its metadata varies between runs
                content = {name: array.tobytes() for name, array in safetensors.numpy.load(content).items()}
            results.append((path.name, content))
            path.unlink() if path.is_file() else path.rmdir()
        return Outcome(exit_info.value.code, results, stderr.getvalue())

    return run


def print_training_inputs(checkpoint, request, options, seed, progress):
    """Replaces training, which is slow, and keeps the old weights unless it gains."""
    panel = compute_adjusted_targets(request, seed)
    print(checkpoint.config, panel.values.tolist(), panel.seasons, request.horizon, options, seed)
    return SimpleNamespace(checkpoint=checkpoint, steps=0, mase_before=1, mase_after=1)


def write_input_files():
    rng = np.random.default_rng(0)
    frame = make_long_frame(make_seasonal_series(4, 39))
    is_north = frame["item_id"] < "s2"
    frame = frame.assign(promo=rng.integers(0, 2, len(frame)), visits=rng.integers(50, 99, len(frame)))
    frame = frame.assign(region=np.where(is_north, "north", "south"), lead_time=np.where(is_north, 2, 3))
    frame = frame.assign(target=(frame["target"] * (1 + frame["promo"])).round(2), in_stock=frame.index % 39 != 34)
    is_future = frame["timestamp"] >= "2022"
    frame.loc[is_future, ["item_id", "timestamp", "promo"]].to_csv("plan.csv", index=False)
    sales = frame[~is_future]
    total = sales.groupby("timestamp", as_index=False)["target"].sum().assign(item_id="Total")
    variants = {
        "sales": sales,
        "launches": sales[sales.index % 39 >= sales.index // 39 * 6],
        "long": make_long_frame(make_seasonal_series(4, 72)),
        "gaps": sales.drop(index=34),
        "duplicates": pd.concat([sales, sales[:1]]),
        "with_total": pd.concat([sales[total.columns], total]),
        "day_first": sales.assign(timestamp=(sales["timestamp"] + pd.Timedelta(days=14)).dt.strftime("%d/%m/%Y")),
        "outlier": sales.assign(target=sales["target"].mask(sales.index == 28, 999999)),
    }
    for name, variant in variants.items():
        variant.to_csv(f"{name}.csv", index=False)
    sales.to_parquet("sales.parquet", index=False)
    sales.to_csv("utf16.csv", index=False, encoding="utf-16")
    with pd.ExcelWriter("book.xlsx") as writer:
        for sheet_name in ("Sales", "Copy"):
            sales.to_excel(writer, sheet_name=sheet_name, index=False)
    saved = variants["with_total"].query("timestamp >= '2021-10-01'")[["item_id", "timestamp"]]
    saved = saved.assign(predictions=90, **{"0.1": 50, "0.9": 130})
    saved.to_parquet("saved.parquet", index=False)
    saved.assign(cutoff="2021-09-01").to_csv("baseline.csv", index=False)
    Path("empty").mkdir()


def build_argv(command, file, *argument_texts):
    """A later value of an option replaces an earlier one."""
    options = {}
    for text in (DEFAULT_ARGUMENTS[command], *argument_texts):
        options |= {option.split()[0]: option.split()[1:] for option in text.split("--")[1:]}
    files = ["saved.parquet", file] if command == "score" else [file]
    return [command, *files, *(word for name, values in options.items() for word in (f"--{name}", *values))]


@pytest.mark.parametrize(("command", "flag"), OPTIONS)
def test_every_option_changes_the_result_or_raises(run_command, command, flag):
    case = CASES.get((command, flag)) or CASES[flag]
    with_option = run_command(*build_argv(command, case.file, case.context, case.arguments))
    if case.error is not None:
        assert with_option.status == 2
        assert with_option.stderr.splitlines()[-1].startswith("error: ")
        assert case.error in with_option.stderr.splitlines()[-1]
        return
    without_option = run_command(*build_argv(command, case.file, case.context))
    assert with_option.status == 0, with_option.stderr
    if flag == "--quiet" or (command, flag) == ("encode", "--horizon"):
        assert with_option.stderr != without_option.stderr
    else:
        assert with_option.results != without_option.results


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("forecast", "--item s0", "--item has no effect without --plot"),
        ("forecast", "--by total --statistic max", "--statistic has no effect without --over"),
        ("forecast", "--paths 500", "--paths has no effect"),
        ("forecast", "--totals-output totals.csv", "--by or --hierarchy"),
        ("forecast", "--lead-time-output lead.csv", "without --over"),
        ("forecast", "--sheet Sales", "no workbook"),
        ("score", "--sheet Sales", "no workbook"),
        ("forecast", "--horizon 4", "--horizon takes one value"),
        ("forecast", "--missing zero --missing unknown", "--missing takes one value"),
        ("forecast", "--day-first --month-first", "takes one value"),
        ("forecast", "--quantile-levels 0.5,high", "'high'"),
        ("forecast", "--like s0 --like s1=s2", "not both"),
        ("backtest", "--origins 2 --cutoffs 2020-06-01", "only one"),
        ("explain", "--item s1", "--item takes one value"),
    ],
)
def test_ineffective_or_repeated_options_are_refused(run_command, command, arguments, message):
    outcome = run_command(*build_argv(command, "sales.csv"), *arguments.split())
    assert (outcome.status, outcome.results) == (2, [b""])
    assert message in outcome.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "arguments"), [("book.xlsx#Sales", "--sheet Copy"), ("book.xlsx#Sales", "--encoding cp1252")]
)
def test_file_options_without_a_matching_input_are_refused(run_command, file, arguments):
    assert "has no effect" in run_command(*build_argv("forecast", file, arguments)).stderr


def test_repeated_list_options_accumulate(icf, tiny_forecaster, tmp_path):
    frame = make_long_frame(make_seasonal_series(4, 30)).assign(visits=lambda rows: rows["target"] * 2 + 1)
    frame = frame.assign(store=frame["item_id"] < "s2", item=frame.pop("item_id").isin(["s0", "s2"])).replace(
        {True: "a", False: "b"}
    )
    frame.to_csv(tmp_path / "sales.csv", index=False)
    arguments = "--id-column store --id-column item --target target --target visits"
    arguments += " --quantile-levels 0.2,0.8 --quantile-levels 0.95"
    expected = tiny_forecaster.predict_df(
        frame, 2, id_column=["store", "item"], target=["target", "visits"], quantile_levels=[0.2, 0.8, 0.95]
    )
    actual = icf("forecast", tmp_path / "sales.csv", "-H", 2, *arguments.split()).frame(parse_dates=["timestamp"])
    assert_same_forecast(actual, expected.astype({"store": str, "item": str}))


def test_column_name_may_contain_a_comma(icf, tmp_path):
    make_long_frame().rename(columns={"target": "Sales, EUR"}).assign(units=1).to_csv(
        tmp_path / "sales.csv", index=False
    )
    run = functools.partial(icf, "forecast", tmp_path / "sales.csv", "-H", 1, "--target")
    assert run("Sales, EUR").frame()["predictions"].min() > 10
    assert set(run('"Sales, EUR",units').frame()["target_name"]) == {"Sales, EUR", "units"}


def test_help_imports_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "icf", "forecast", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--availability" in process.stdout
    assert not {"torch", "pandas", "numpy"} & set(process.stderr.split())
