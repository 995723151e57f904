"""Each option that an error suggests gives the forecast of the clean table."""

import shlex

import numpy as np
import pandas as pd
import pytest

RNG = np.random.default_rng(0)
DAYS = pd.date_range("2024-01-01", periods=42)
MONTHS = pd.date_range("2021-01-01", periods=36, freq="MS")
DAILY = pd.DataFrame({"date": DAYS, "sales": 2 * RNG.integers(20, 80, 42)})
MONTHLY = pd.DataFrame({"date": MONTHS, "sales": RNG.integers(1001, 1999, 36)})
PANEL = pd.concat([DAILY.assign(item="a"), DAILY.assign(item="b", sales=RNG.integers(20, 80, 42))])
HALVES = pd.concat([DAILY.assign(sales=DAILY["sales"] // 2 + offset) for offset in (-1, 1)])
WIDE = PANEL.pivot(index="date", columns="item", values="sales").reset_index()
WEEKDAYS, SPARSE = DAYS.day_of_week != 2, np.append(RNG.random(41) < 0.7, True) | (DAYS[0] == DAYS)
STEPS = pd.DataFrame({"y": range(6)}, index=pd.Index([1, 2, 4, 7, 8, 12], name="t"))
TOTAL = PANEL.groupby("date", as_index=False)["sales"].sum().assign(item="both")
FISCAL_PERIODS = pd.Timestamp("2021-01-02") + pd.to_timedelta(7 * np.cumsum(np.resize((4, 4, 5), 36)), "D")
TRANSACTIONS = "--aggregate sum --freq D --missing zero"


def shift_dates(frame, unit, low, high):
    return frame.assign(
        date=frame["date"] + pd.to_timedelta(np.random.default_rng(0).integers(low, high, len(frame)), unit)
    )


CASES = {
    "day order": (MONTHLY[:12].assign(date=MONTHS[:12].strftime("%d/%m/%Y")), "", "--day-first", MONTHLY[:12]),
    "decimal comma": (MONTHLY.assign(sales=MONTHLY["sales"].map("{:,}".format)), "", "--decimal .", MONTHLY),
    "thousands point": (
        MONTHLY[:4].assign(sales=["980", "992", "1.004", "1.016"]),
        "",
        "--decimal ,",
        MONTHLY[:4].assign(sales=[980, 992, 1004, 1016]),
    ),
    "two dates": (DAILY[:2], "", "--freq D", DAILY[:2]),
    "two targets": (PANEL.rename(columns={"sales": "kg"}).assign(eur=range(84)), "", "--target kg", PANEL),
    "two ids": (
        PANEL.drop(columns="date").rename(columns={"item": "p"}).assign(q="kg"),
        "",
        "--id-column p,q",
        PANEL.drop(columns="date"),
    ),
    "numeric id": (PANEL.assign(size=PANEL["item"].map(ord), item="a"), "", "--id-column item,size", PANEL),
    "unnamed month": (
        pd.DataFrame({"J": MONTHS.year, "M": MONTHS.month, "sales": MONTHLY["sales"]}),
        "",
        "--timestamp-column J,M",
        MONTHLY,
    ),
    "copies": (pd.concat([DAILY, DAILY[-3:]]), "", "--aggregate mean", DAILY),
    "duplicates": (HALVES, "", "--aggregate sum", DAILY),
    "duplicates with a code": (
        pd.concat([PANEL, PANEL.assign(sales=0)])
        .assign(item=lambda frame: frame["item"].map(ord))
        .rename(columns={"item": "Gruppe"}),
        "",
        "--id-column Gruppe --aggregate sum",
        PANEL,
    ),
    "transactions": (shift_dates(HALVES, "s", 9 * 3600, 10 * 3600), "", TRANSACTIONS, DAILY),
    "simultaneous transactions": (shift_dates(HALVES, "min", 600, 603), "", TRANSACTIONS, DAILY),
    "measurements": (shift_dates(DAILY, "s", 0, 600), "", "--aggregate mean --freq D", DAILY),
    "monthly orders": (
        shift_dates(MONTHLY.drop(index=7), "D", 10, 20),
        "",
        "--aggregate sum --freq MS --missing zero",
        MONTHLY.assign(sales=MONTHLY["sales"].mask(MONTHLY.index == 7, 0)),
    ),
    "drifting month ends": (shift_dates(MONTHLY, "D", 22, 28), "", "--freq MS --aggregate mean", MONTHLY),
    "sparse steps": (STEPS.reset_index(), "", "--missing unknown", STEPS.reindex(range(1, 13)).reset_index()),
    "closure": (DAILY[WEEKDAYS], "--freq D", "--missing zero", DAILY.assign(sales=DAILY["sales"] * WEEKDAYS)),
    "omitted zeros": (DAILY[SPARSE], "", "--missing zero", DAILY.assign(sales=DAILY["sales"] * SPARSE)),
    "unknown gaps": (DAILY[SPARSE], "", "--missing unknown", DAILY.assign(sales=DAILY["sales"].where(SPARSE))),
    "dropped total": (WIDE.eval("both = a + b"), "", "--totals drop", PANEL),
    "kept total": (WIDE.eval("both = a + b"), "", "--totals keep", pd.concat([PANEL, TOTAL])),
}


def assert_advice_works(icf, tiny_forecaster, path, options, advice, expected):
    """`expected` is the clean table."""
    arguments = ["forecast", path, "-H", 2, *shlex.split(options)]
    failure = icf(*arguments)
    assert failure.status == 2
    assert advice in failure.err
    predictions = icf(*arguments, *shlex.split(advice)).frame()["predictions"]
    options = {"freq": "D"} if len(expected) < 3 else {}
    clean = tiny_forecaster.predict_df(expected, 2, totals="keep", **options)
    np.testing.assert_allclose(predictions, clean["predictions"], rtol=1e-4)


@pytest.mark.parametrize(("frame", "options", "advice", "expected"), CASES.values(), ids=CASES)
def test_table_advice(icf, tiny_forecaster, tmp_path, frame, options, advice, expected):
    frame.to_csv(tmp_path / "table.csv", index=False)
    assert_advice_works(icf, tiny_forecaster, tmp_path / "table.csv", options, advice, expected)


def test_encoding_advice(icf, tiny_forecaster, tmp_path):
    DAILY.assign(item="café").to_csv(tmp_path / "table.csv", index=False, encoding="cp1252")
    assert_advice_works(icf, tiny_forecaster, tmp_path / "table.csv", "", "--encoding cp1252", DAILY)


def test_sheet_advice(icf, tiny_forecaster, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx", engine="openpyxl") as writer:
        MONTHLY.to_excel(writer, sheet_name="Other", index=False)
        DAILY.to_excel(writer, sheet_name="NAME", index=False)
    assert_advice_works(icf, tiny_forecaster, tmp_path / "book.xlsx", "", "--sheet NAME", DAILY)


@pytest.mark.parametrize(
    ("frame", "options", "advice", "corrected_options"),
    [
        (DAILY[3:20], "--aggregate sum --freq MS", "a finer --freq", "--aggregate sum --freq D"),
        (MONTHLY.assign(date=FISCAL_PERIODS), "--aggregate sum --freq MS", "Leave out --freq", "--aggregate sum"),
    ],
    ids=["finer", "fiscal"],
)
def test_advice_to_change_the_frequency(icf, tiny_forecaster, tmp_path, frame, options, advice, corrected_options):
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    assert advice in icf("forecast", path, "-H", 2, *options.split()).err
    actual = icf("forecast", path, "-H", 2, *corrected_options.split()).frame()
    np.testing.assert_allclose(actual["predictions"], tiny_forecaster.predict_df(frame, 2)["predictions"], rtol=1e-4)


def test_advice_for_a_series_over_the_length_limit(icf, tiny_forecaster, tmp_path, monkeypatch):
    monkeypatch.setattr("icf.io.validation.MAX_HISTORY", 50)
    pd.concat([DAILY.assign(date=DAYS + pd.Timedelta(hours=hours)) for hours in (0, 12)]).to_csv(
        path := tmp_path / "table.csv", index=False
    )
    assert "--aggregate mean with a coarser --freq" in icf("forecast", path, "-H", 2).err
    actual = icf("forecast", path, "-H", 2, "--aggregate", "mean", "--freq", "D").frame()
    np.testing.assert_allclose(actual["predictions"], tiny_forecaster.predict_df(DAILY, 2)["predictions"], rtol=1e-4)


def test_item_advice(icf, tiny_forecaster, tmp_path):
    PANEL.to_csv(path := tmp_path / "table.csv", index=False)
    assert "with --item (item= in Python), such as 'a'" in icf("explain", path, "-H", 2).err
    assert str(tiny_forecaster.explain(PANEL, 2, item="a")).strip() in icf("explain", path, "-H", 2, "--item", "a").out


def test_totals_advice_on_a_partitioned_table(icf, tiny_forecaster, tmp_path, monkeypatch):
    frame = pd.concat([PANEL, TOTAL]).set_axis(["timestamp", "target", "item_id"], axis=1)
    frame.to_parquet(path := tmp_path / "table.parquet")
    monkeypatch.setattr("icf.distributed.partition.PARTITION_ROWS", 50)
    assert "Remove them, or pass --totals keep" in icf("forecast", path, "-H", 2).err
    actual = icf("forecast", path, "-H", 2, "--totals", "keep").frame().sort_values("item_id", kind="stable")
    expected = tiny_forecaster.predict_df(frame, 2, totals="keep")
    np.testing.assert_allclose(actual["predictions"], expected["predictions"], rtol=1e-4)
