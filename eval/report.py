"""The full report: every model in every setting, each panel's scores, and the panels on which icf loses."""

from collections.abc import Sequence

import pandas as pd

from models import NAIVE
from store import get_latest_checkpoint_id
from tables import (
    build_table,
    compute_geometric_mean,
    compute_relative_errors,
    format_count,
    format_interval,
    format_markdown,
    pivot_scores,
    select_setting,
)
from tasks import SETTINGS, is_launch_setting

FOCUS = "icf"
RELEASE_PREFIX = "0.2.0:"  # of the models that the code and weights of that release scored
LOSS_THRESHOLD = 0.03


def build_summary_table(scores: pd.DataFrame) -> pd.DataFrame:
    mase, wql = (compute_relative_errors(scores, metric) for metric in ("mase", "wql"))
    coverage, rows = pivot_scores(scores, "coverage"), {}
    for model in sorted(mase, key=lambda model: compute_geometric_mean(mase[model])):
        rows[model] = {
            "MASE": format_interval(mase[model]),
            "WQL": format_interval(wql[model]),
            "Median MASE": f"{mase[model].median():.3f}",
            "80% coverage": f"{coverage[model].mean():.0%}",
        }
        if FOCUS in mase and model != FOCUS:
            rows[model][f"{FOCUS} over it, MASE"] = format_interval(mase[FOCUS] / mase[model])
            rows[model][f"{FOCUS} wins"] = format_count(mase[FOCUS] < mase[model])
    return build_table(rows, "Model")


def build_loss_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Compare with every scored model, except for icf's own variants."""
    rows = {}
    for setting in SETTINGS:
        # A launch has too little history to give MASE a scale.
        errors = pivot_scores(select_setting(scores, setting), "wape" if is_launch_setting(setting) else "mase")
        others = [name for name in errors if not name.startswith((FOCUS, RELEASE_PREFIX))]
        others += [name for name in (f"{FOCUS}-zero-shot", RELEASE_PREFIX + FOCUS) if name in errors]
        for name in others if FOCUS in errors else ():
            changes = (errors[FOCUS] / errors[name] - 1).sort_values(ascending=False)
            panels = ", ".join(
                f"`{panel}` {change:+.0%}" for panel, change in changes[changes > LOSS_THRESHOLD].items()
            )
            rows[f"`{setting}`, against `{name}`"] = {"Panels": panels or "None"}
    return build_table(rows, "Setting")


def render_report(scores: pd.DataFrame, excluded_datasets: Sequence[str] = ()) -> str:
    sections = {}
    for setting, title in SETTINGS.items():
        rows = select_setting(scores, setting)
        included = rows[~rows["dataset"].isin(excluded_datasets)]
        if is_launch_setting(setting) and len(rows):
            errors = rows.set_index(["dataset", "model"])[["wape", "wql", "coverage"]].sort_index()
            sections[title] = errors.map("{:.3f}".format)
        elif len(included):
            sections[f"{title} ({included['dataset'].nunique()} panels)"] = build_summary_table(included)
        if setting == "whole" and len(included):
            for seen, relation in (("no", "not in"), ("yes", "in")):
                if len(subset := included[included["seen"] == seen]):
                    title = f"Of those, the {subset['dataset'].nunique()} {relation} TimesFM's pretraining data"
                    sections[title] = build_summary_table(subset)
            by_panel = compute_relative_errors(rows, "mase").drop(columns=NAIVE, errors="ignore")
            sections["MASE of each panel"] = by_panel.map("{:.3f}".format)
    text = "# Results\n\nMASE (mean absolute scaled error) and WQL (weighted quantile loss) are geometric means over "
    text += "seasonal naive, with 95% bootstrap intervals over panels.\n"
    if excluded_datasets:
        text += f"They leave out {', '.join(f'`{name}`' for name in excluded_datasets)}. "
    text += "Scores of launches are not normalized. [Evaluation](../evaluation.md) has the method.\n"
    if checkpoint_id := get_latest_checkpoint_id(scores):
        text += f"The icf models have the weights `{checkpoint_id}`.\n"
    if scores["model"].str.startswith(RELEASE_PREFIX).any():
        text += f"Models that start with `{RELEASE_PREFIX}` were scored with the code and weights of that release.\n"
    text += "".join(f"\n## {title}\n\n{format_markdown(table)}" for title, table in sections.items())
    text += (
        f"\n## Where we lose\n\nPanels on which the error of `{FOCUS}`'s median is over {LOSS_THRESHOLD:.0%} higher."
    )
    return f"{text}\n\n{format_markdown(build_loss_table(scores))}"
