"""The workbook and the report hold the distribution that `predict_df` and `simulate` return."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from helpers import make_long_frame, make_seasonal_series

LEVELS, HORIZON = [0.05, 0.95], 3
COLUMNS = ["predictions", "0.05", "0.95", "mean"]


def build_sales():
    df = make_long_frame([values.round() for values in make_seasonal_series(4, 36)])
    return df.assign(region=np.where(df["item_id"] < "s2", "north", "south"))


def build_launch():
    planned = make_long_frame([[np.nan]], start="2021-12-01", names=["s9"])
    return pd.concat([make_long_frame(make_seasonal_series(3, 36)), planned])


@pytest.mark.parametrize(
    ("df", "arguments", "options"),
    [
        (make_long_frame(make_seasonal_series(3, 36)), ["--upper", 70], {"upper": 70}),
        (build_sales(), ["--hierarchy", "region"], {"hierarchy": ["region"]}),
        (build_launch(), ["--like", "s0,s1"], {"like": ["s0", "s1"]}),
    ],
    ids=["upper", "hierarchy", "like"],
)
def test_all_outputs_agree_on_median_mean_and_quantiles(icf, tiny_forecaster, tmp_path, df, arguments, options):
    source, workbook, report = (tmp_path / name for name in ("in.parquet", "out.xlsx", "out.html"))
    df.to_parquet(source)
    outputs = ["-o", workbook, "--report", report]
    assert icf("forecast", source, "-H", HORIZON, "--quantile-levels", "0.05,0.95", *outputs, *arguments).status == 0
    series = tiny_forecaster.predict_df(df, HORIZON, quantile_levels=LEVELS, **options)[COLUMNS].to_numpy()
    paths = tiny_forecaster.simulate(df, HORIZON, quantile_levels=LEVELS, **options)
    total, horizon_total = paths.summary(by=[])[COLUMNS].to_numpy(), paths.summary(by=[], over=HORIZON).iloc[0]
    np.testing.assert_allclose(paths.summary()[COLUMNS], series, rtol=1e-6)
    expected = np.concatenate([total, series])

    sheets = pd.read_excel(workbook, None, engine="openpyxl")
    headers = ["Median", "5% quantile", "95% quantile"]
    in_totals = sheets["Totals"].query("Name == 'All series'")[[*headers, "Total (sum of means)"]]
    in_workbook = np.concatenate([in_totals, sheets["Forecast"][[*headers, "Mean"]]])
    data = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', report.read_text(encoding="utf-8"))[1])
    rows = [row for row in data["rows"] if row["level"] in (0, len(data["levels"]) - 1)]
    in_report = np.concatenate([np.transpose([row["median"], *row["quantiles"], row["mean"]]) for row in rows])
    for actual in (in_workbook, in_report):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    band = re.search(r"band runs from (\S+) to (\S+)\.$", rows[0]["sentence"]).groups()
    bounds = [float(text.replace(",", "")) for text in band]
    assert bounds == pytest.approx([horizon_total["0.05"], horizon_total["0.95"]], abs=0.51)
