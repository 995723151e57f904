"""Forecasts with covariates, beside those of the peers with the same columns and the same history."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covariate_peers import CHRONOS_PEERS, COVARIATE_PEERS, KEY_COLUMNS, Peer, build_decile_frame
from icf.core import metrics
from icf.core.panel import Panel
from icf.io.datasets import read_catalog
from icf_models import load_forecaster
from models import NAIVE, get_icf_version
from store import ScoreStore
from tables import build_table, compute_geometric_mean, format_interval, pivot_scores, select_shared_datasets
from tasks import GroundTruth

MAX_SERIES, MAX_HISTORY, NOISE_COLUMN_COUNT = 16, 1024, 10
# The evaluation panels whose known columns are prices and promotions. The others have weather and holidays.
PROMOTION_DATASETS = ("orange_juice_weekly", "tuna_weekly", "analgesics_weekly", "pasta_daily")


@dataclass(frozen=True)
class Origin:
    entry: dict[str, Any]
    history: pd.DataFrame  # with the known and past-only columns
    future: pd.DataFrame  # with the known ones
    static: pd.DataFrame
    outcome: np.ndarray

    @property
    def panel(self) -> Panel:
        return Panel.from_series([values.to_numpy(float) for _, values in self.history.groupby("item_id")["target"]])

    def add_noise_columns(self) -> Origin:
        rng = np.random.default_rng(0)
        history, future = (
            frame.assign(**{f"noise_{index}": rng.normal(size=len(frame)) for index in range(NOISE_COLUMN_COUNT)})
            for frame in (self.history, self.future)
        )
        return replace(self, history=history, future=future)


def generate_origins(directory: Path, entry: dict[str, Any], max_series: int = MAX_SERIES) -> Iterator[Origin]:
    """Yield ten origins for up to ten series, else four, spread over the last third of each series."""
    frame, horizon = pd.read_parquet(directory / f"{entry['name']}.parquet").sort_values(KEY_COLUMNS), entry["horizon"]
    ids = frame["item_id"].unique()
    sampled_ids = np.random.default_rng(0).choice(ids, min(max_series, len(ids)), replace=False)
    frame = frame[frame["item_id"].isin(sampled_ids)].astype({"item_id": str}).sort_values(KEY_COLUMNS)
    steps_to_end = frame.groupby("item_id").cumcount(ascending=False)
    origin_count = 10 if len(ids) <= 10 else 4
    spacing = max(min(entry["median_length"] // 3, MAX_HISTORY) // origin_count, 1)
    static = frame.groupby("item_id")[entry["static"]].first().reset_index()
    for offset in horizon + spacing * np.arange(origin_count):
        history = frame[steps_to_end.between(offset, offset + MAX_HISTORY - 1)]
        history = history[history.groupby("item_id")["target"].transform("count") >= 8]
        future = frame[steps_to_end.between(offset - horizon, offset - 1) & frame["item_id"].isin(history["item_id"])]
        yield Origin(
            entry,
            history[[*KEY_COLUMNS, "target", *entry["known"], *entry["past"]]],
            future[[*KEY_COLUMNS, *entry["known"]]],
            static,
            future["target"].to_numpy(float).reshape(-1, horizon),
        )


def get_icf_arguments(origin: Origin) -> dict[str, Any]:
    """Return the arguments of `predict_df` or `simulate` that use every covariate of `origin`."""
    entry = origin.entry
    return {
        "df": origin.history.merge(origin.static),
        "prediction_length": entry["horizon"],
        "future_df": origin.future if origin.future.shape[1] > len(KEY_COLUMNS) else None,
        "covariates": entry["past"] + entry["static"],
        "freq": entry["freq"],
        "missing": "unknown",
    }


def forecast_origin(name: str, origin: Origin) -> pd.DataFrame:
    entry = origin.entry
    if name == NAIVE:
        deciles = metrics.forecast_seasonal_naive(origin.panel, entry["horizon"], entry["seasonality"])
        return build_decile_frame(origin.future, deciles)
    if name in COVARIATE_PEERS:
        return _load_peer(name)(origin.history, origin.future, entry["freq"])
    overrides: dict[str, dict[str, Any]] = {
        "icf-zero-shot": {"examples": None},
        "icf-no-covariates": {"df": origin.history[[*KEY_COLUMNS, "target"]], "future_df": None, "covariates": ()},
    }
    arguments = get_icf_arguments(origin.add_noise_columns() if name == "icf-noise" else origin)
    forecaster = load_forecaster(None, "small" if name == "icf-small" else "full", None)
    return forecaster.predict_df(**arguments | overrides.get(name, {}))


@cache
def _load_peer(name: str) -> Peer:
    return COVARIATE_PEERS[name]()


def score_origins(name: str, origins: Sequence[Origin]) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        frames = [forecast_origin(name, origin).sort_values(KEY_COLUMNS) for origin in origins]
    deciles = pd.concat(frames)[list(map(str, metrics.DECILES.tolist()))].to_numpy(float)
    outcome = np.concatenate([origin.outcome for origin in origins])
    scales = [metrics.compute_naive_scales(origin.panel, origin.entry["seasonality"]) for origin in origins]
    return GroundTruth(outcome, np.concatenate(scales)).score_deciles(deciles.reshape(*outcome.shape, -1))


def select_entries(directory: Path, split: str) -> list[dict[str, Any]]:
    return [entry for entry in read_catalog(directory) if entry["split"] == split and entry["known"] + entry["past"]]


def score_covariates(
    store: ScoreStore, directory: Path, split: str, names: Sequence[str], only_promotions: bool = False
) -> None:
    for entry in select_entries(directory, split):
        if only_promotions and entry["name"] not in PROMOTION_DATASETS:
            continue
        origins = list(generate_origins(directory, entry))
        for name in names:
            version = {"max_series": MAX_SERIES, "max_history": MAX_HISTORY}
            version |= get_icf_version() if name.startswith("icf") else {}
            if not store.contains(key := (split, entry["name"], name), version):
                store.save(key, version, score_origins(name, origins))


def build_covariate_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Chronos-2's setting is the one with the lower geometric mean, for each metric separately."""
    scores = select_shared_datasets(scores)
    mase, columns = pivot_scores(scores, "mase"), {}
    if "icf" not in mase:
        return pd.DataFrame()
    for metric in ("mase", "wql"):
        errors = pivot_scores(scores, metric)
        if settings := [errors[name] for name in CHRONOS_PEERS if name in errors]:
            columns[f"{metric.upper()} over Chronos-2"] = errors["icf"] / min(settings, key=compute_geometric_mean)
    if "icf-no-covariates" in mase:
        columns["MASE over no covariates"] = mase["icf"] / mase["icf-no-covariates"]
    if "icf-noise" in mase:
        columns["MASE with ten noise columns over without"] = mase["icf-noise"] / mase["icf"]
    coverage = pivot_scores(scores, "coverage")["icf"]
    rows = {
        f"`{dataset}`": {title: f"{ratios[dataset]:.3f}" for title, ratios in columns.items()}
        | {"80% coverage": f"{coverage[dataset]:.0%}"}
        for dataset in mase.index
    }
    rows["Geometric mean"] = {title: format_interval(ratios) for title, ratios in columns.items()}
    return build_table(rows, "Panel")
