"""Tables and curves that test the paper's claims, and show when examples help."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from icf.reporting.charts import BLUE, GREY, ORANGE
from models import EXAMPLE_BUDGETS, RANDOM_SEEDS
from report import RELEASE_PREFIX
from tables import (
    build_table,
    compute_geometric_mean,
    compute_interval,
    compute_relative_errors,
    format_count,
    format_interval,
    pivot_scores,
    select_setting,
)
from tasks import AGE_SETTINGS, HISTORY_SETTINGS, SETTINGS, is_launch_setting

PARITY_MARGIN = 0.02
MODEL_TITLES = {
    "base": "TimesFM 2.5, zero-shot",
    "base-long-history": "TimesFM 2.5, long history",
    "fine-tuned-base": "TimesFM 2.5, fine-tuned",
    "chronos-2-cross": "Chronos-2, cross-learning",
    "boosted-trees": "Pooled boosted trees",
    "icf-zero-shot": "icf, zero-shot",
    "icf-own-past": "icf, long history",
    "icf": "**icf, in-context**",
    "fine-tuned": "icf, fine-tuned and in-context",
    "icf-small-zero-shot": "icf small, zero-shot",
    "icf-small-own-past": "icf small, long history",
    "icf-small": "icf small, in-context",
    "fine-tuned-small": "icf small, fine-tuned and in-context",
    "crossing": "The literal method",
}
CLAIMS = [  # a title, a model, and the model that it is compared with
    ("Gain over the base: icf over TimesFM 2.5", "icf", "base"),
    ("Gain over the base: icf over its own zero-shot forecast", "icf", "icf-zero-shot"),
    ("Parity with fine-tuning: icf over fine-tuned TimesFM 2.5", "icf", "fine-tuned-base"),
    ("Better than a long history: icf over TimesFM 2.5 on 16,384 points", "icf", "base-long-history"),
    ("Better than a long history: icf over its own past as examples", "icf", "icf-own-past"),
    ("Better than a long history: icf small over its own past as examples", "icf-small", "icf-small-own-past"),
]
LAUNCH_MODELS = {
    "icf": "icf",
    "icf-zero-shot": "icf, no examples",
    "chronos-2": "Chronos-2",
    "chronos-2-cross-8": "Chronos-2, cross-learning",
    "median-curve": "Median curve",
}


def build_model_table(scores: pd.DataFrame) -> pd.DataFrame:
    """A model that only an earlier release scored is labelled with that release."""
    mase, wql = (compute_relative_errors(select_setting(scores, "whole"), metric) for metric in ("mase", "wql"))
    rows = {}
    for name, title in MODEL_TITLES.items():
        labelled = {name: title, RELEASE_PREFIX + name: f"{title.strip('*')} (release {RELEASE_PREFIX[:-1]})"}
        available = [model for model in labelled if model in mase]
        for model in available[:1]:
            row = {"MASE": format_interval(mase[model]), "WQL": format_interval(wql[model])}
            if "base" in mase and model != "base":
                row["MASE over TimesFM's"] = format_interval(mase[model] / mase["base"])
                row["Beats it on"] = format_count(mase[model] < mase["base"])
            rows[labelled[model]] = row
    return build_table(rows, "Model")


def build_claim_table(scores: pd.DataFrame) -> pd.DataFrame:
    mase, wql = (pivot_scores(select_setting(scores, "whole"), metric) for metric in ("mase", "wql"))
    rows = {}
    for title, model, reference in CLAIMS:
        if reference not in mase and RELEASE_PREFIX + reference in mase and "base" in reference:
            title, reference = f"{title} (tuned by release {RELEASE_PREFIX[:-1]})", RELEASE_PREFIX + reference
        if model in mase and reference in mase:
            ratios = mase[model] / mase[reference]
            rows[title] = {
                "MASE": format_interval(ratios),
                "WQL": format_interval(wql[model] / wql[reference]),
                "Better on": format_count(ratios < 1),
                "Verdict": judge_claim(ratios, 1 + PARITY_MARGIN * title.startswith("Parity")),
            }
    return build_table(rows, "Claim")


def judge_claim(ratios: pd.Series, threshold: float) -> str:
    """The claim is that the geometric mean of `ratios` is below `threshold`."""
    _, low, high = compute_interval(ratios)
    return "Holds" if high < threshold else "Does not hold" if low > threshold else "Not shown"


def build_example_gain_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for setting, title in SETTINGS.items():
        mase, wql = (
            compute_relative_errors(select_setting(scores, setting), metric, "icf-zero-shot")
            for metric in ("mase", "wql")
        )
        if "icf" in mase and not is_launch_setting(setting):
            rows[title] = {
                "MASE": format_interval(mase["icf"]),
                "WQL": format_interval(wql["icf"]),
                "Better on": format_count(mase["icf"] < 1),
                "Worst panel's MASE": f"{mase['icf'].max():.3f}",
            }
    return build_table(rows, "Setting")


def build_sampler_table(scores: pd.DataFrame) -> pd.DataFrame:
    """MASE over the zero-shot forecast's. The random sampler's is the geometric mean over its seeds."""
    rows = {}
    for setting, title in (("whole", "Whole series"), ("short", "8 points")):
        mase = compute_relative_errors(select_setting(scores, setting), "mase", "icf-small-zero-shot")
        for budget in EXAMPLE_BUDGETS:
            sampler, oracle = f"icf-small-{budget}-examples", f"icf-small-{budget}-oracle"
            seeds = [f"icf-small-{budget}-random-{seed}" for seed in RANDOM_SEEDS]
            if {sampler, oracle, *seeds} <= set(mase):
                random = np.exp(np.log(mase[seeds]).mean(axis=1))
                rows[f"{title}, {budget} examples"] = {
                    "Random": f"{compute_geometric_mean(random):.3f}",
                    "icf's sampler": f"{compute_geometric_mean(mase[sampler]):.3f}",
                    "Oracle": f"{compute_geometric_mean(mase[oracle]):.3f}",
                    "Sampler over random": format_interval(mase[sampler] / random),
                    "Oracle over sampler": format_interval(mase[oracle] / mase[sampler]),
                }
    return build_table(rows, "Setting")


def build_launch_age_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for age, setting in AGE_SETTINGS.items():
        wape, wql = (
            compute_relative_errors(select_setting(scores, setting), metric, "mean-curve") for metric in ("wape", "wql")
        )
        if "icf" in wape:
            row = {"Panels": str(len(wape))} | dict.fromkeys(LAUNCH_MODELS.values(), "")
            for name in filter(wape.__contains__, LAUNCH_MODELS):
                means = (compute_geometric_mean(errors[name]) for errors in (wape, wql))
                row[LAUNCH_MODELS[name]] = "{:.2f} / {:.2f}".format(*means)
            rows[str(age)] = row | {"icf's WAPE, with its interval": format_interval(wape["icf"])}
    return build_table(rows, "Age")


def build_launch_panel_table(scores: pd.DataFrame) -> pd.DataFrame:
    """icf's WAPE over the mean curve's, for each panel and age."""
    by_age = {
        str(age): compute_relative_errors(select_setting(scores, setting), "wape", "mean-curve")
        for age, setting in AGE_SETTINGS.items()
    }
    table = pd.DataFrame({age: errors["icf"] for age, errors in by_age.items() if "icf" in errors})
    return table.map("{:.2f}".format, na_action="ignore").fillna("").rename_axis("Panel, by age")


def draw_curves(scores: pd.DataFrame, path: Path) -> None:
    """Plot MASE over the zero-shot forecast's, against the number of examples and the history's length."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    by_count, by_length = figure.subplots(1, 2, sharey=True)
    budgets = {"0": "-zero-shot", **{str(count): f"-{count}-examples" for count in EXAMPLE_BUDGETS}, "default": ""}
    lengths = {str(length): setting for length, setting in HISTORY_SETTINGS.items()} | {"whole": "whole"}
    curves = [
        (by_count, label, color, {x: (setting, "icf-small", suffix) for x, suffix in budgets.items()})
        for setting, label, color in (("whole", "whole series", BLUE), ("short", "8 points", ORANGE))
    ]
    curves.append((by_length, "full size", BLUE, {x: (setting, "icf", "") for x, setting in lengths.items()}))
    for axes, label, color, points in curves:
        intervals = []
        for setting, model, suffix in points.values():
            ratios = compute_relative_errors(select_setting(scores, setting), "mase", f"{model}-zero-shot")
            intervals.append(compute_interval(ratios[model + suffix]) if model + suffix in ratios else (np.nan,) * 3)
        is_scored = np.isfinite(intervals)[:, 0]
        ticks, (mean, low, high) = np.array(list(points))[is_scored], np.array(intervals)[is_scored].T
        axes.errorbar(ticks, mean, np.abs([mean - low, high - mean]), fmt="o-", color=color, label=label, capsize=3)
    by_count.set(xlabel="max_examples (small size)", ylabel="MASE over zero-shot")
    by_length.set(xlabel="points in the target's history")
    for axes in figure.axes:
        axes.axhline(1, color=GREY, linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
