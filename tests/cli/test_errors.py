import os
import resource
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from helpers import make_long_frame
from icf.io import writers


@pytest.fixture(autouse=True)
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_long_frame().to_csv("sales.csv", index=False)
    return make_long_frame()


def assert_refused(result, message):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result.err
    assert message in result.err


@contextmanager
def limit_file_size(byte_count):
    """A write past this size fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("forecast -H 2 -o out.xml", ".csv, .tsv"),
        ("forecast -H 2 -o out", ".csv, .tsv"),
        ("forecast -H 2 -o out.xls", ".xlsx"),
        ("forecast -H 2 -o out.parquet.gz", "for text"),
        ("forecast -H 2 -o absent/out.csv --plot plot.png", "does not exist"),
        ("forecast -H 2 -o ./sales.csv", "overwrite"),
        ("forecast -H 2 --future plans.csv -o plans.csv", "overwrite"),
        ("forecast -H 2 --over 2 -o out.csv --lead-time-output ./out.csv", "overwrite"),
        ("forecast -H 2 --by total --totals-output -", "Only one"),
        ("forecast -H 2 --plot out.doc", ".png"),
        ("forecast -H 2 --report out.pdf", ".html"),
        ("forecast -H 5000", "4,096"),
        ("backtest -H 2 -o out.xml", ".csv, .tsv"),
        ("backtest -H 2 --baseline other.csv --calibration other.csv", "overwrite"),
        ("explain -H 2 --plot absent/why.png", "does not exist"),
        ("encode -o absent/catalog.safetensors", "does not exist"),
        ("finetune -H 2 -o sales.csv/tuned", "does not exist"),
    ],
)
def test_bad_arguments_are_refused_before_reading(icf, monkeypatch, arguments, message):
    monkeypatch.setattr("icf.io.readers.read_file", lambda *_: pytest.fail("A file was read."))
    command, *options = arguments.split()
    assert_refused(icf(command, "sales.csv", *options), message)
    assert os.listdir() == ["sales.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over 7", "from 1 to 6"),
        ("--over region", "whole numbers"),
        ("--by country", "'country'"),
        ("--by region", "--missing zero"),
        ("--hierarchy region", "--missing zero"),
        ("--plot plot.png --item nope", "'nope'"),
    ],
)
def test_bad_totals_are_refused_before_the_model_loads(icf, sales, monkeypatch, arguments, message):
    sales.assign(region="north")[:-2].to_csv("sales.csv", index=False)
    monkeypatch.setattr("icf.cli.inputs.load_checkpoint", lambda _: pytest.fail("The model was loaded."))
    result = icf("forecast", "sales.csv", "-H", 6, *arguments.split())
    assert result.status == 2
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize("arguments", ["--discontinued nope", "--like nope=s1", "--like s5=nope", "--holidays nope"])
def test_unknown_names_are_refused(icf, sales, save_table, arguments):
    result = icf("forecast", save_table(sales), "-H", 2, *arguments.split())
    assert result.status == 2
    assert "'nope'" in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "header row"),
        (b"date,y\n", "no rows"),
        (b"date,y\n2024-01-01,1\n2024-01-02,n/a 5\n2024-01-03,3\n", "Row 3"),
        (b"date,y\n2024-01-01,1\n2024-01-02,1,234\n2024-01-03,3\n", "row 3"),
        ("date,caf\xe9\n2024-01-01,1\n".encode("cp1252"), "--encoding"),
    ],
)
def test_bad_input_is_one_line_and_preserves_the_output(icf, content, message):
    Path("in.csv").write_bytes(content)
    Path("out.csv").write_text("previous")
    assert_refused(icf("forecast", "in.csv", "-H", 2, "-o", "out.csv"), message)
    assert Path("out.csv").read_text() == "previous"


def test_unknown_input_format_is_refused(icf):
    os.rename("sales.csv", "sales.feather")
    assert_refused(icf("forecast", "sales.feather", "-H", 2), "not a known format")


@pytest.mark.parametrize(
    ("stream", "mode", "arguments"), [("stdin", "r", "- -o sales.csv"), ("stdout", "a", "sales.csv")]
)
def test_redirected_input_is_not_overwritten(icf, monkeypatch, stream, mode, arguments):
    original = Path("sales.csv").read_bytes()
    with open("sales.csv", mode) as file, monkeypatch.context() as patch:
        patch.setattr(sys, stream, file)
        result = icf("forecast", *arguments.split(), "-H", 2)
    assert_refused(result, "overwrite")
    assert Path("sales.csv").read_bytes() == original


def test_output_inside_the_input_directory_is_refused(icf, sales):
    sales.to_parquet("sales", partition_cols=["item_id"])
    assert_refused(icf("forecast", "sales", "-H", 2, "-o", "sales/forecast.parquet"), "input directory")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.xlsx", "out.safetensors"])
def test_full_disk_is_one_line_and_preserves_the_old_file(icf, name):
    Path(name).write_text("previous")
    with limit_file_size(2000):
        result = icf("encode" if name.endswith("safetensors") else "forecast", "sales.csv", "-H", 12, "-o", name)
    assert_refused(result, name)
    assert sorted(os.listdir()) == [name, "sales.csv"]
    assert Path(name).read_text() == "previous"


def test_no_output_appears_if_a_later_one_fails(icf):
    with limit_file_size(4000):
        result = icf("forecast", "sales.csv", "-H", 1, "-o", "out.csv", "--plot", "plot.png")
    assert_refused(result, "plot.png")
    assert os.listdir() == ["sales.csv"]


def test_error_in_a_late_partition_writes_nothing(icf, sales, monkeypatch):
    sales.loc[350, "target"] = float("inf")
    sales.to_parquet("sales.parquet")
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 130)
    assert_refused(icf("forecast", "sales.parquet", "-H", 2), "Row 350 ")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_standard_output_is_one_line(icf, monkeypatch):
    with open("/dev/full", "w") as full_device, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full_device)
        result = icf("forecast", "sales.csv", "-H", 1)
    assert_refused(result, "No space left")


def test_sigterm_leaves_no_copy_of_the_data(icf, sales, tmp_path, monkeypatch):
    sales.to_parquet("sales.parquet")

    def write_and_terminate(frames, file):
        file.write(next(frames).to_csv().encode())
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 200)
    monkeypatch.setattr("icf.distributed.spill.MAX_BYTES_IN_MEMORY", 1)
    monkeypatch.setitem(writers.WRITERS, ".csv", write_and_terminate)
    assert icf("forecast", "sales.parquet", "-H", 2, "-o", "out.csv").status == 143
    assert sorted(os.listdir()) == ["sales.csv", "sales.parquet"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
