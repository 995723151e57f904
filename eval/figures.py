"""The figures of the walk-throughs in docs/covariates.md and docs/new-product.md."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
from matplotlib.dates import DateFormatter
from matplotlib.figure import Figure

from icf import Forecaster
from icf.reporting.charts import BLUE, GREY, ORANGE

SAMPLES = Path(__file__).parents[1] / "docs" / "samples"
TITLES = {"cola": "cola", "ginger": "ginger, never promoted"}
HORIZON, WEEKS_SHOWN = 8, 30


def build_plans(drinks: pd.DataFrame) -> dict[str, pd.DataFrame]:
    weeks = pd.DataFrame({"timestamp": pd.date_range("2024-12-30", periods=HORIZON, freq="W-MON")})
    regular = drinks.groupby("item_id", as_index=False)["price"].max().merge(weeks, how="cross").assign(flyer=0)
    is_promoted = regular["timestamp"].between("2025-01-13", "2025-01-20")
    return {
        "promotion": regular.assign(price=regular["price"] * (1 - 0.2 * is_promoted), flyer=1 * is_promoted),
        "as now": regular,
    }


def draw_promotion(path: Path) -> None:
    drinks = pd.read_csv(SAMPLES / "drinks.csv", parse_dates=["timestamp"])
    plans = build_plans(drinks)
    forecasts = Forecaster.from_pretrained().compare_plans(drinks, HORIZON, dict(plans.items()))

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (item, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        past = drinks[drinks["item_id"] == item].tail(WEEKS_SHOWN)
        promoted = past[(past["flyer"] == 1) | (past["price"] < past["price"].max())]
        axes.plot("timestamp", "units", data=past, color=GREY, label="sales")
        axes.plot("timestamp", "units", "o", data=promoted, color=GREY, markersize=4, label="price cut or flyer")
        for plan, color in zip(plans, (ORANGE, BLUE), strict=True):
            forecast = forecasts[(forecasts["item_id"] == item) & (forecasts["plan"] == plan)]
            axes.plot("timestamp", "predictions", data=forecast, color=color, label=f"{plan}, with 80% band")
            axes.fill_between(
                forecast["timestamp"], forecast["0.1"], forecast["0.9"], color=color, alpha=0.2, linewidth=0
            )
        axes.set(title=title, ylim=0, ylabel="units a week")
        axes.xaxis.set_major_formatter(DateFormatter("%b"))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def draw_launch(path: Path) -> None:
    arguments = [SAMPLES / "launched.csv", "--horizon=16", "--examples", SAMPLES / "catalog.csv", "--whole-numbers"]
    subprocess.run([sys.executable, "-m", "icf", "forecast", *map(str, arguments), f"--plot={path}"], check=True)
