"""Replay an order-up-to policy with lost sales, and find the stock that each model needs for a 95% fill rate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm
from tqdm import tqdm

from frames import Case, Entry, build_case, read_entries, read_wide_table
from icf.core.distribution import Distribution, QuantileFunction
from icf.core.metrics import MEDIAN_INDEX, NORMAL_DECILES
from icf.core.panel import Panel
from icf.io.calendar import calendar_from_freq
from models import get_model_version, load_model
from store import ScoreStore
from tables import build_table, compute_geometric_mean, format_interval, pivot_scores, select_shared_datasets
from tasks import Task

REVIEW_PERIOD, LEAD_TIME = 2, 1
PROTECTION_STEPS = REVIEW_PERIOD + LEAD_TIME
MAX_SERIES, MAX_REVIEWS = 16, 10
FILL_RATE = 0.95
LEVELS = expit(np.linspace(-9, 9, 181))  # the service levels that are swept
SALES_DOMAINS = ("retail", "spare parts")
SALES_WITH_COVARIATES = ("walmart_weekly", "genpact_meals_weekly", "yaz_restaurant_daily")
PEER_PATTERNS = {"Chronos-2": "chronos-2", "AutoETS": "auto-ets"}


def measure_inventory(store: ScoreStore, data_directory: Path, names: Sequence[str]) -> None:
    entries = [each for each in read_entries(data_directory / "train", "validation") if each["domain"] in SALES_DOMAINS]
    with_covariates = read_entries(data_directory / "covariates", "validation")
    entries += [entry for entry in with_covariates if entry["name"] in SALES_WITH_COVARIATES]
    protocol = {"review": REVIEW_PERIOD, "lead_time": LEAD_TIME, "max_series": MAX_SERIES, "reviews": MAX_REVIEWS}
    for entry in tqdm(entries, desc="inventory", unit="panel"):
        for name in names:
            if not store.contains(
                key := ("inventory", entry["name"], name), version := get_model_version(name) | protocol
            ):
                cases, demand = build_reviews(entry)
                rules = [compute_order_levels(name, case) for case in cases]
                stocks = {
                    rule: find_required_stock(np.array([each[rule] for each in rules]), demand) for rule in rules[0]
                }
                store.save(key, version, stocks)


def build_reviews(entry: Entry) -> tuple[list[Case], np.ndarray]:
    """Return a case for each review, and the demand [series, steps] from the first review on."""
    wide, keys = read_wide_table(entry)
    review_count = min(MAX_REVIEWS, wide.shape[1] // 2 // REVIEW_PERIOD)
    start = wide.shape[1] - review_count * REVIEW_PERIOD - LEAD_TIME
    wide = wide[wide.iloc[:, start - 4 :].notna().all(axis=1)].head(MAX_SERIES).sort_index()
    cutoffs = start + REVIEW_PERIOD * np.arange(review_count)
    cases = [build_case(wide, keys, cutoff, PROTECTION_STEPS, entry["freq"]) for cutoff in cutoffs]
    return cases, wide.iloc[:, start:].to_numpy().clip(0)


def compute_order_levels(name: str, case: Case) -> dict[str, np.ndarray]:
    """Return, by rule, the quantiles [series, LEVELS] of the demand until the next order arrives.

    The peers have no sample paths, so their steps are summed as independent normal, or as comonotonic, variables.
    """
    if name == "icf":
        return {"paths": np.quantile(case.simulate_paths().values.sum(1), LEVELS, axis=-1).T}
    panel = Panel.from_series(list(case.wide_history.to_numpy()), seasons=calendar_from_freq(case.freq).seasons)
    deciles = np.sort(load_model(name)(Task(panel, panel, PROTECTION_STEPS, 1)))
    function = QuantileFunction.from_distribution(Distribution.from_deciles(deciles), np.zeros(len(panel)))
    median = deciles[..., MEDIAN_INDEX]
    deviation = np.linalg.norm(deciles[..., -1] - median, axis=1) / NORMAL_DECILES[-1]
    return {
        "independent": median.sum(1)[:, None] + deviation[:, None] * norm.ppf(LEVELS),
        "comonotonic": function.evaluate(LEVELS).sum(1),
    }


def replay_policy(order_levels: np.ndarray, demand: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each level's fill rate, and its mean stock at the end of a step, in steps of demand.

    `order_levels` is [reviews, series, levels]. Stock starts at the first level, and the first lead time is not scored.
    """
    arrivals = np.zeros((demand.shape[1] + LEAD_TIME, *order_levels.shape[1:]))
    on_hand = order_levels[0].clip(0)
    sold, held = np.zeros((2, order_levels.shape[2]))
    for step, step_demand in enumerate(demand.T):
        review, phase = divmod(step, REVIEW_PERIOD)
        if not phase and review < len(order_levels):
            arrivals[step + LEAD_TIME] = (order_levels[review] - on_hand - arrivals[step:].sum(0)).clip(0)
        on_hand += arrivals[step]
        sales = np.minimum(on_hand, step_demand[:, None])
        on_hand -= sales
        if step >= LEAD_TIME:
            sold, held = sold + sales.sum(0), held + on_hand.sum(0)
    total_demand = demand[:, LEAD_TIME:].sum()
    return sold / total_demand, held / total_demand


def find_required_stock(order_levels: np.ndarray, demand: np.ndarray) -> float:
    """Interpolate the stock at which the fill rate reaches FILL_RATE; NaN if no level reaches it."""
    fill_rates, stocks = replay_policy(order_levels, demand)
    return float(np.interp(FILL_RATE, np.maximum.accumulate(fill_rates), stocks, right=np.nan))


def build_inventory_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Each peer has the setting and rule that reach the fill rate on most panels, and of those need the least stock."""
    scores = select_shared_datasets(scores)
    paths = pivot_scores(scores, "paths")
    if "icf" not in paths:
        return pd.DataFrame()
    stocks = pd.DataFrame({"icf": paths["icf"]})
    for title, pattern in PEER_PATTERNS.items():
        by_rule = [pivot_scores(scores, rule).filter(like=pattern) for rule in ("independent", "comonotonic")]
        if candidates := [column for table in by_rule for _, column in table.items()]:
            stocks[title] = min(candidates, key=lambda column: (column.isna().sum(), compute_geometric_mean(column)))
    rows = {f"`{name}`": row.map("{:.2f}".format).replace("nan", "not reached") for name, row in stocks.iterrows()}
    comparable = stocks.dropna()
    rows[f"icf's stock over theirs ({len(comparable)} panels)"] = {
        peer: format_interval(comparable["icf"] / comparable[peer]) for peer in stocks.columns[1:]
    }
    return build_table({title: dict(row) for title, row in rows.items()}, "Panel")
