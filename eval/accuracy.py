"""Score models on datasets. A score whose data, options, weights and code are unchanged is not computed again."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tqdm import tqdm

from icf.core.metrics import DECILES
from icf.io.datasets import Dataset
from models import EXAMPLE_BUDGETS, RANDOM_SEEDS, forecast_with_models, get_model_version
from store import ScoreStore
from suites import has_launches
from tasks import GroundTruth, Task, generate_tasks, is_launch_setting

# An oracle sees the outcome, and picks the best of these models' forecasts for each series.
ORACLES = {
    f"icf-small-{budget}-oracle": [
        f"icf-small-{budget}-examples",
        *(f"icf-small-{budget}-random-{seed}" for seed in RANDOM_SEEDS),
    ]
    for budget in EXAMPLE_BUDGETS
}


@dataclass(frozen=True)
class Protocol:
    max_series: int = 60
    origin_count: int = 3
    checkpoint: str | None = None  # None is the shipped one


def score_models(
    store: ScoreStore, datasets: Sequence[Dataset], settings: Sequence[str], names: Sequence[str], protocol: Protocol
) -> None:
    cases = [(setting, each) for setting in settings for each in datasets]
    cases = [(setting, each) for setting, each in cases if has_launches(each) or not is_launch_setting(setting)]
    for setting, dataset in tqdm(cases, desc=", ".join(settings), unit="panel"):
        task_version = {
            "horizon": dataset.horizon,
            "seasonality": dataset.seasonality,
            "max_series": protocol.max_series,
            "origins": protocol.origin_count,
            "data_crc": zlib.crc32(dataset.panel.values.tobytes()),
        }
        versions = {
            name: get_model_version(ORACLES.get(name, [name])[0], protocol.checkpoint) | task_version for name in names
        }
        if pending := [name for name in names if not store.contains((setting, dataset.name, name), versions[name])]:
            tasks = generate_tasks(dataset, setting, protocol.max_series, protocol.origin_count, datasets)
            seen = {"seen": dataset.metadata.get("seen_by_timesfm_2_5", "unknown")}
            for name, scores in evaluate_models(pending, tasks, protocol.checkpoint).items():
                store.save((setting, dataset.name, name), versions[name], scores | seen)


def evaluate_models(
    names: Sequence[str], tasks: Iterable[tuple[Task, GroundTruth]], checkpoint: str | None = None
) -> dict[str, dict[str, float]]:
    """Return each model's scores, averaged over `tasks`."""
    required = list({member for name in names for member in ORACLES.get(name, [name])})
    rows: dict[str, list[dict[str, float]]] = {}
    for task, truth in tasks:
        forecasts = forecast_with_models(required, task, checkpoint)
        for name in names:
            candidates = [forecasts[member] for member in ORACLES.get(name, [name])]
            deciles = select_in_hindsight(np.array(candidates), truth.outcome) if name in ORACLES else candidates[0]
            rows.setdefault(name, []).append(truth.score_deciles(deciles))
    return {name: pd.DataFrame(scores).mean().to_dict() for name, scores in rows.items()}


def select_in_hindsight(candidates: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """From `candidates` [models, series, horizon, 9], take each series' forecast with the lowest quantile loss."""
    errors = outcome[..., None] - candidates
    losses = np.nansum(np.maximum(DECILES * errors, (DECILES - 1) * errors), axis=(2, 3))
    return candidates[losses.argmin(0), np.arange(len(outcome))]
