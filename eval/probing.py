"""The probe runner: build a probe's task, store each model's median error, and tabulate the errors."""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from baselines import create_seasonal_naive
from icf.core.panel import Panel, Seasons
from models import MODELS, get_model_version, load_model
from store import ScoreStore
from tasks import Model, Task

SEEDS = range(5)


@dataclass(frozen=True)
class Probe:
    compute_error: Callable[[Model, np.random.Generator], float]
    limit: float | None = 0.15  # None if the probe only reports
    is_random: bool = True  # otherwise one seed is enough


def forecast_series(
    model: Model,
    history: np.ndarray,
    horizon: int,
    seasons: Seasons,
    related: Sequence[np.ndarray] = (),
    ends: np.ndarray | float = 0,
) -> np.ndarray:
    """Return the deciles of `history`, in a table that also contains the `related` series."""
    target = Panel.from_series([history], 0, seasons)
    return model(Task(target, Panel.from_series(related, ends, seasons).concatenate(target), horizon, 1))[0]


def compute_median_error(probe: Probe, model: Model, seeds: Sequence[int] = SEEDS) -> float:
    seeds = seeds if probe.is_random else seeds[:1]
    return float(np.median([probe.compute_error(model, np.random.default_rng(seed)) for seed in seeds]))


def compute_fingerprint(probe: Probe) -> int:
    """Return a checksum of the probe's inputs, and of seasonal naive's error on them."""
    inputs: list[Any] = []

    def record_task(task: Task) -> np.ndarray:
        inputs.extend([task.history.values, task.related.values, task.related.ends, task.history.seasons])
        return create_seasonal_naive()(task)

    error = compute_median_error(probe, record_task)
    return zlib.crc32(np.concatenate([*inputs, [round(error, 6)]], dtype=np.float32).tobytes())


def run_probes(
    store: ScoreStore, kind: str, probes: Mapping[str, Probe], names: Sequence[str], checkpoint: str | None = None
) -> None:
    for title, probe in tqdm(probes.items(), desc=kind, unit="probe"):
        protocol = {"probe_crc": compute_fingerprint(probe), "limit": probe.limit}
        for name in names:
            key, version = (kind, title, name), get_model_version(name, checkpoint) | protocol
            if not store.contains(key, version):
                store.save(key, version, {"error": compute_median_error(probe, load_model(name, checkpoint))})


def build_probe_table(scores: pd.DataFrame, titles: Sequence[str]) -> pd.DataFrame:
    """An error above the probe's limit is bold."""
    names = sorted(MODELS, key=lambda name: not name.startswith("icf"))
    cells: dict[str, dict[str, str]] = {"Limit": {}, **{name: {} for name in names}}
    for row in scores[scores["dataset"].isin(titles) & scores["model"].isin(names)].itertuples():
        limit, text = json.loads(row.made_with)["limit"], f"{row.error:.2f}"
        cells[row.model][row.dataset] = text if limit is None or row.error <= limit else f"**{text}**"
        if limit is not None:
            cells["Limit"][row.dataset] = f"{limit:.2f}"
    table = pd.DataFrame({name: column for name, column in cells.items() if column})
    return table.reindex([title for title in titles if title in table.index]).fillna("").rename_axis("Probe")
