"""The README's table and chart: what examples do for whole series, new products and promotions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from covariates import PROMOTION_DATASETS
from icf.reporting.charts import BLUE, GREY, ORANGE
from tables import (
    NOT_RUN,
    build_table,
    compute_geometric_mean,
    compute_relative_errors,
    format_interval,
    select_setting,
)
from tasks import LAUNCH_SETTINGS, SHORT_LENGTH

CHRONOS, TIMESFM = "Chronos-2", "TimesFM 2.5"
PEER_PATTERNS = {CHRONOS: "chronos-2.*", TIMESFM: "base|timesfm-.*"}  # each peer is shown at its best setting
COLUMNS = {
    "**icf**": "icf",
    "icf, no examples": "icf-zero-shot",
    CHRONOS: CHRONOS,
    TIMESFM: TIMESFM,
    "icf, small": "icf-small",
}
BARS = {"icf, no examples": ("icf-zero-shot", GREY), "icf": ("icf", BLUE), CHRONOS: (CHRONOS, ORANGE)}
LAUNCH_DATASETS = {"films": "box_office_weekly", "computers": "dell_lifecycle"}

# For each row's title, the point errors and the WQL over seasonal naive's, each [datasets, models].
type Errors = dict[str, tuple[pd.DataFrame, pd.DataFrame]]


def compute_errors(scores: pd.DataFrame, covariate_scores: pd.DataFrame, excluded_datasets: Sequence[str]) -> Errors:
    included = scores[~scores["dataset"].isin(excluded_datasets)]
    whole = select_setting(included, "whole")
    cases = {
        "Whole series ({} panels)": (whole, "mase"),
        "Of those, unseen by TimesFM ({} panels)": (whole[whole["seen"] == "no"], "mase"),
        f"New products: cut to {SHORT_LENGTH} points ({{}} panels)": (select_setting(included, "short"), "mase"),
    }
    for name, dataset in LAUNCH_DATASETS.items():
        rows = scores[(scores["dataset"] == dataset) & scores["setting"].isin(LAUNCH_SETTINGS.values())]
        title = f"New {name}, {min(LAUNCH_SETTINGS)} to {max(LAUNCH_SETTINGS)} weeks old"
        cases[title] = (rows.assign(dataset=rows["setting"]), "wape")
    cases["Promotions ({} panels)"] = (covariate_scores[covariate_scores["dataset"].isin(PROMOTION_DATASETS)], "mase")
    return {
        title.format(rows["dataset"].nunique()): (_add_best_peers(rows, metric), _add_best_peers(rows, "wql"))
        for title, (rows, metric) in cases.items()
        if len(rows)
    }


def _add_best_peers(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    errors = compute_relative_errors(scores, metric)
    for peer, pattern in PEER_PATTERNS.items():
        if len(settings := errors.filter(regex=f"^({pattern})$").columns):
            errors[peer] = errors[errors[settings].apply(compute_geometric_mean).idxmin()]
    return errors


def build_headline_table(errors: Errors) -> pd.DataFrame:
    rows = {}
    for title, (point, wql) in errors.items():
        rows[title] = {
            heading: f"{compute_geometric_mean(point[name]):.3f} / {compute_geometric_mean(wql[name]):.3f}"
            if name in point
            else NOT_RUN
            for heading, name in COLUMNS.items()
        }
        # The ages of one launch panel are not independent, so they give no interval.
        if {"icf", CHRONOS} <= set(point) and "panels" in title:
            rows[title]["Point error over Chronos-2's"] = format_interval(point["icf"] / point[CHRONOS])
    return build_table(rows, "Point error / WQL")


def draw_headline(errors: Errors, path: Path) -> None:
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(errors))
    for index, (label, (name, color)) in enumerate(BARS.items()):
        heights = [compute_geometric_mean(point[name]) if name in point else np.nan for point, _ in errors.values()]
        axes.bar_label(axes.bar(positions + 0.27 * (index - 1), heights, 0.25, color=color, label=label), fmt="%.2f")
    labels = [title.replace(" (", "\n(").replace(", ", ",\n").replace(": ", ":\n") for title in errors]
    axes.set_xticks(positions, labels, fontsize=9)
    axes.set_ylabel("Point error over\nseasonal naive's")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    figure.savefig(path, dpi=100)
