"""Aggregation and formatting that all tables share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import bootstrap, gmean

from models import NAIVE

NOT_RUN = "not run"


def select_setting(scores: pd.DataFrame, setting: str) -> pd.DataFrame:
    return scores[scores["setting"] == setting]


def select_shared_datasets(scores: pd.DataFrame) -> pd.DataFrame:
    """Keep the datasets on which icf and at least one other model are scored, for tables that list each dataset."""
    is_icf = scores["model"] == "icf"
    return scores[scores["dataset"].isin(set(scores["dataset"][is_icf]) & set(scores["dataset"][~is_icf]))]


def pivot_scores(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return [datasets, models], for the models that have a row for every dataset."""
    if metric not in scores:
        return pd.DataFrame()
    is_complete = scores.groupby("model")["dataset"].transform("size") == scores["dataset"].nunique()
    return scores[is_complete].pivot(index="dataset", columns="model", values=metric)


def compute_relative_errors(scores: pd.DataFrame, metric: str, reference: str = NAIVE) -> pd.DataFrame:
    """Divide each model's errors by those of `reference`. The result is empty if that is not scored everywhere."""
    errors = pivot_scores(scores, metric)
    return errors.div(errors[reference], axis=0) if reference in errors else pd.DataFrame()


def compute_geometric_mean(ratios: pd.Series) -> float:
    return float(gmean(ratios, nan_policy="omit"))


def compute_interval(ratios: pd.Series) -> tuple[float, float, float]:
    """Return the geometric mean, and the bounds of its 95% bootstrap interval over datasets."""
    logs = np.log(ratios.dropna().to_numpy(float))
    if len(logs) < 2:
        return compute_geometric_mean(ratios), np.nan, np.nan
    bounds = bootstrap([logs], np.mean, method="percentile", rng=np.random.default_rng(0)).confidence_interval
    return float(np.exp(logs.mean())), float(np.exp(bounds.low)), float(np.exp(bounds.high))


def format_interval(ratios: pd.Series) -> str:
    mean, low, high = compute_interval(ratios)
    return f"{mean:.3f}" if np.isnan(low) else f"{mean:.3f} ({low:.3f} to {high:.3f})"


def format_count(flags: pd.Series) -> str:
    return f"{flags.sum()} of {len(flags)}"


def build_table(rows: Mapping[str, Mapping[str, str]], index_name: str) -> pd.DataFrame:
    return pd.DataFrame(list(rows.values()), list(rows)).fillna("").rename_axis(index_name)


def format_markdown(table: pd.DataFrame) -> str:
    """Cells are not padded, so that one new figure changes one line."""
    if table.empty:
        return "| Not measured for this release |\n| --- |\n"
    table = table.reset_index()
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
