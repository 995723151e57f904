"""Service levels on the validation panels: how often the upper quantiles are exceeded, and the bias of the mean."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap
from tqdm import tqdm

from covariates import generate_origins, get_icf_arguments, select_entries
from frames import Entry, generate_cases, read_entries
from icf import Paths
from icf_models import load_forecaster
from models import get_icf_version
from store import ScoreStore
from tables import build_table, format_count, select_setting

MAX_SERIES, ORIGIN_COUNT = 8, 1
TOTAL_STEPS = 3
PRICE_CUT = 0.9  # a step is promoted if its price is below this share of the series' median price
BIAS_TOLERANCE = 0.05
LEVELS = (0.1, 0.9, 0.95, 0.99)
GROUPS = {"plain": "Without covariates", "covariates": "With covariates", "promoted": "With a price cut"}

type Sample = tuple[Paths, np.ndarray, np.ndarray]  # the outcome, and which of its steps are promoted


def measure_calibration(store: ScoreStore, data_directory: Path) -> None:
    version = get_icf_version() | {"max_series": MAX_SERIES, "origins": ORIGIN_COUNT}
    directory = data_directory / "covariates"
    panels = [("covariates", entry) for entry in select_entries(directory, "validation")]
    panels += [("plain", entry) for entry in read_entries(data_directory / "train", "validation")]
    for group, entry in tqdm(panels, desc="calibration", unit="panel"):
        if store.contains((group, entry["name"], f"icf over {TOTAL_STEPS}"), version):
            continue
        samples = list(_sample_plain(entry) if group == "plain" else _sample_with_covariates(directory, entry))
        for step_count in (1, TOTAL_STEPS) if samples else ():
            spans = pd.concat([tabulate_spans(*sample, step_count) for sample in samples]).dropna()
            for setting, rows in (("promoted", spans[spans["is_promoted"]]), (group, spans)):
                if len(rows):
                    store.save((setting, entry["name"], f"icf over {step_count}"), version, summarize_spans(rows))


def _sample_plain(entry: Entry) -> Iterator[Sample]:
    for case in generate_cases(entry, MAX_SERIES, ORIGIN_COUNT):
        yield case.simulate_paths(), case.outcome, np.zeros(case.outcome.shape, dtype=bool)


def _sample_with_covariates(directory: Path, entry: Entry) -> Iterator[Sample]:
    has_prices = "price" in entry["known"]
    # Few steps are promoted, so a panel with prices contributes more series.
    for origin in list(generate_origins(directory, entry, MAX_SERIES * (1 + 7 * has_prices)))[: ORIGIN_COUNT + 1]:
        with warnings.catch_warnings(action="ignore"):
            paths = load_forecaster(None, "full", None).simulate(**get_icf_arguments(origin))
        is_promoted = np.zeros(origin.outcome.size, dtype=bool)
        if has_prices:
            regular_prices = origin.future["item_id"].map(origin.history.groupby("item_id")["price"].median())
            is_promoted = (origin.future["price"] < PRICE_CUT * regular_prices).to_numpy()
        yield paths, origin.outcome, is_promoted.reshape(origin.outcome.shape)


def tabulate_spans(paths: Paths, outcome: np.ndarray, is_promoted: np.ndarray, step_count: int) -> pd.DataFrame:
    """Return a row for each series and complete span of `step_count` steps."""
    with warnings.catch_warnings(action="ignore"):  # that an incomplete span is left out
        summary = paths.summary(over=step_count, quantile_levels=LEVELS)
    length = outcome.shape[1] // step_count * step_count
    actual, promoted_steps = (array[:, :length].reshape(-1, step_count).sum(1) for array in (outcome, is_promoted))
    return summary.assign(actual=actual, is_promoted=promoted_steps > 0)


def summarize_spans(spans: pd.DataFrame) -> dict[str, float]:
    actual = spans["actual"]
    return {
        "count": len(spans),
        "coverage": actual.between(spans["0.1"], spans["0.9"]).mean(),
        "exceeded_95": (actual > spans["0.95"]).mean(),
        "exceeded_99": (actual > spans["0.99"]).mean(),
        "bias": (spans["mean"].sum() - actual.sum()) / actual.abs().sum(),
    }


def build_calibration_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for group, title in GROUPS.items():
        for model, panels in select_setting(scores, group).groupby("model"):
            is_single = model == "icf over 1"
            rows[f"{title}, {'single steps' if is_single else f'totals of {TOTAL_STEPS}'}"] = {
                "Panels": str(len(panels)),
                "Outcomes": f"{panels['count'].sum():,.0f}",
                "95% quantile exceeded": _format_mean_share(panels["exceeded_95"]),
                "99% quantile exceeded": _format_mean_share(panels["exceeded_99"]),
                "80% coverage": f"{panels['coverage'].mean():.1%}",
            }
    return build_table(rows, "Forecasts")


def build_bias_table(scores: pd.DataFrame) -> pd.DataFrame:
    panels = scores[(scores["model"] == "icf over 1") & (scores["setting"] != "promoted")]
    if panels.empty:
        return pd.DataFrame()
    bias = panels.set_index("dataset")["bias"]
    largest = bias[bias.abs().nlargest(5).index]
    rows = {
        f"Within {BIAS_TOLERANCE:.0%} of the outcome": format_count(bias.abs() <= BIAS_TOLERANCE),
        "Median bias": f"{bias.median():+.1%}",
        "Spare parts": ", ".join(f"`{name}` {value:+.0%}" for name, value in bias.filter(like="_skus_").items()),
        "Largest": ", ".join(f"`{name}` {value:+.0%}" for name, value in largest.items()),
    }
    return build_table({title: {"Panels": text} for title, text in rows.items()}, "Summed means")


def _format_mean_share(shares: pd.Series) -> str:
    """The mean over panels, with its 95% bootstrap interval."""
    if len(shares) < 2:
        return f"{shares.mean():.1%}"
    bounds = bootstrap([shares], np.mean, method="percentile", rng=np.random.default_rng(0)).confidence_interval
    return f"{shares.mean():.1%} ({bounds.low:.1%} to {bounds.high:.1%})"
