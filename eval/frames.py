"""Long frames of series that end together, for the measurements that use the public API."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from icf import Paths
from icf.core.options import ID, TARGET, TIME
from icf.io.datasets import read_catalog
from icf_models import load_forecaster

MAX_HISTORY = 512

type Entry = dict[str, Any]  # of a catalog, with the `path` of its file


@dataclass(frozen=True)
class Case:
    """One origin. Series are in the order of their ids."""

    history: pd.DataFrame  # long, with the columns of the hierarchy
    outcome: np.ndarray  # [series, horizon]
    freq: str

    @property
    def wide_history(self) -> pd.DataFrame:
        return self.history.pivot(index=ID, columns=TIME, values=TARGET)

    def simulate_paths(self, **options: Any) -> Paths:
        with warnings.catch_warnings(action="ignore"):
            return load_forecaster(None, "full", None).simulate(
                self.history, self.outcome.shape[1], freq=self.freq, missing="unknown", totals="keep", **options
            )


def read_entries(directory: Path, split: str) -> list[Entry]:
    entries = [entry for entry in read_catalog(directory) if entry["split"] == split]
    return [entry | {"path": directory / f"{entry['name']}.parquet"} for entry in entries]


def read_wide_table(entry: Entry) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each series that ends on the most common date, in a seeded order, and their hierarchy keys."""
    frame = pd.read_parquet(entry["path"]).rename(columns={"id": ID})[[ID, TIME, TARGET, *entry.get("hierarchy", ())]]
    if frame[TARGET].dtype == object:
        frame = frame.explode([TIME, TARGET]).astype({TIME: "datetime64[s]"})
    frame = frame.astype({TARGET: float}).assign(**{ID: pd.factorize(frame[ID], sort=True)[0]})
    last_times = frame.groupby(ID)[TIME].transform("max")
    frame = frame[last_times == last_times.mode()[0]]
    wide = frame.pivot(index=ID, columns=TIME, values=TARGET).sample(frac=1, random_state=0)
    return wide, frame.drop(columns=[TIME, TARGET]).drop_duplicates(ID)


def build_case(wide: pd.DataFrame, keys: pd.DataFrame, cutoff: int, horizon: int, freq: str) -> Case:
    wide = wide.sort_index()
    history = wide.iloc[:, max(cutoff - MAX_HISTORY, 0) : cutoff].melt(value_name=TARGET, ignore_index=False)
    history = history.reset_index().astype({TIME: wide.columns.dtype}).merge(keys)
    return Case(history, wide.iloc[:, cutoff : cutoff + horizon].to_numpy(), freq)


def generate_cases(entry: Entry, max_series: int, origin_count: int) -> Iterator[Case]:
    """Yield a seeded sample of the series whose outcomes are all known, at origins one horizon apart."""
    (wide, keys), horizon = read_wide_table(entry), entry["horizon"]
    for cutoff in range(wide.shape[1] - horizon, max(horizon, 6) - 1, -horizon)[:origin_count]:
        is_known = wide.iloc[:, cutoff : cutoff + horizon].notna().all(axis=1)
        is_known &= wide.iloc[:, cutoff - horizon : cutoff].notna().any(axis=1)
        if is_known.any():
            yield build_case(wide[is_known].head(max_series), keys, cutoff, horizon, entry["freq"])
