"""Directories of panels: long tables, or one Parquet row per series as in the public Chronos datasets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icf.core.panel import Panel
from icf.io.calendar import calendar_from_freq


@dataclass(frozen=True)
class Dataset:
    """A panel with its catalog entry. `seasonality` is MASE's lag, and never reaches a model."""

    name: str
    panel: Panel
    freq: str
    horizon: int
    seasonality: int
    metadata: dict[str, Any]


def read_catalog(directory: Path) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = json.loads((directory / "catalog.json").read_bytes())
    return entries


def read_dataset(directory: Path, entry: dict[str, Any]) -> Dataset:
    """Read `NAME.parquet`, or the shards in the directory `NAME`. A long table must be in order and miss no row."""
    name = entry["name"]
    files = sorted((directory / name).glob("**/*.parquet")) or [directory / f"{name}.parquet"]
    table = pa.concat_tables(pq.read_table(file) for file in files)
    if "item_id" in table.column_names and not hasattr(table["timestamp"].type, "value_type"):
        table = table.group_by("item_id", use_threads=False).aggregate([("timestamp", "list"), ("target", "list")])
        table = table.rename_columns({"timestamp_list": "timestamp", "target_list": "target"})
    # A multivariate set has several columns of lists.
    lists = [field.name for field in table.schema if hasattr(field.type, "value_type") and field.name != "timestamp"]
    panel = panel_from_lists(table, "timestamp", ["target"] if "target" in lists else lists, entry["freq"])
    return Dataset(name, panel, entry["freq"], entry["horizon"], entry["seasonality"], entry)


def panel_from_lists(table: pa.Table, time: str, targets: Sequence[str], freq: str) -> Panel:
    """Each cell of a target column is a series. The order is column by column."""
    lengths = pc.list_value_length(table[time]).to_numpy().astype(np.int64)
    last_times = pc.list_flatten(table[time]).to_numpy()[np.cumsum(lengths) - 1]
    calendar = calendar_from_freq(freq)
    ends = calendar.to_steps(pd.DatetimeIndex(last_times), np.arange(len(lengths))) + 1
    values = np.concatenate([pc.list_flatten(table[name]).to_numpy() for name in targets], dtype=np.float64)
    return Panel(values, np.tile(lengths, len(targets)), np.tile(ends, len(targets)), calendar.seasons)
