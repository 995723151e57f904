"""Stored scores: a CSV file with one row for each setting, dataset and model, which processes may share."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from icf.core.files import write_atomically

KEY_COLUMNS = ["setting", "dataset", "model"]
_FLOAT_FORMAT = "%.6g"

type Key = tuple[str, str, str]
type Version = Mapping[str, Any]  # everything that a score depends on; stored as JSON in the column `made_with`


class ScoreStore:
    """Each row is saved as soon as it is known, so that an interrupted run resumes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = read_scores(path)
        self._versions = dict(zip(map(tuple, stored[KEY_COLUMNS].to_numpy()), stored["made_with"], strict=True))

    def contains(self, key: Key, version: Version) -> bool:
        return self._versions.get(key) == json.dumps(version)

    def save(self, key: Key, version: Version, values: Mapping[str, Any]) -> None:
        """Append a row, which supersedes any earlier one with the same `key`."""
        row = pd.DataFrame([{**dict(zip(KEY_COLUMNS, key, strict=True)), **values, "made_with": json.dumps(version)}])
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path.parent):
            header = pd.read_csv(self.path, nrows=0).columns if self.path.exists() else []
            if set(row.columns) <= set(header):
                row.reindex(columns=header).to_csv(
                    self.path, mode="a", header=False, index=False, float_format=_FLOAT_FORMAT
                )
            else:
                write_scores(self.path, pd.concat([read_scores(self.path), row]))
        self._versions[key] = json.dumps(version)

    def compute_if_missing(self, key: Key, version: Version, compute: Callable[[], Mapping[str, Any]]) -> None:
        if not self.contains(key, version):
            self.save(key, version, compute())


def lock_directory(directory: Path) -> FileLock:
    return FileLock(directory / ".lock")


def read_scores(path: Path) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=[*KEY_COLUMNS, "made_with"])
    return pd.read_csv(path, dtype=dict.fromkeys(KEY_COLUMNS, str)).drop_duplicates(KEY_COLUMNS, keep="last")


def write_scores(path: Path, scores: pd.DataFrame) -> None:
    columns = [*scores.columns.drop("made_with"), "made_with"]
    with write_atomically(path) as temporary_path:
        scores[columns].to_csv(temporary_path, index=False, float_format=_FLOAT_FORMAT)


def get_checkpoint_ids(scores: pd.DataFrame) -> pd.Series:
    """Return the id of the weights behind each row; None for peers and baselines."""
    return pd.Series([json.loads(text).get("checkpoint") for text in scores["made_with"]], scores.index, dtype=object)


def get_latest_checkpoint_id(scores: pd.DataFrame) -> str | None:
    return next(iter(get_checkpoint_ids(scores).dropna().tail(1)), None)


def select_checkpoint(scores: pd.DataFrame, checkpoint_id: str | None) -> pd.DataFrame:
    """Drop the rows of other weights, so that no table mixes two checkpoints."""
    ids = get_checkpoint_ids(scores)
    return scores[ids.isna() | (ids == checkpoint_id)]
