"""A catalog: named series that serve as examples, and their file format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from icf.core.cleaning import find_implausible_values
from icf.core.panel import Panel
from icf.core.serialization import FileFormat
from icf.io.table import Table

FORMAT = FileFormat("icf-catalog", 2)  # version 2 added covariates and the checksum
MAX_POOL_SERIES = 1000  # per group; a context could not hold an example from each of more


def sample_pool_rows(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a seeded sample of each group's rows, in ascending order."""
    samples = [_sample_rows(rows, seed) for rows in group_rows(groups).values()]
    return np.sort(np.concatenate([np.empty(0, dtype=np.int64), *samples]))


def _sample_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    if len(rows) <= MAX_POOL_SERIES:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, MAX_POOL_SERIES, replace=False))


def group_rows(labels: np.ndarray) -> dict[Any, np.ndarray]:
    """Map each distinct label to its rows."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


@dataclass(frozen=True)
class Catalog:
    """Create one with `Forecaster.encode`, and pass it as `examples`."""

    panel: Panel
    names: Sequence[str]
    groups: np.ndarray | None = None
    grid: str | None = None  # of its calendar; None for arrays, which have no dates

    @classmethod
    def from_table(cls, table: Table) -> Catalog:
        return cls(table.panel, table.names, table.groups, table.calendar.grid)

    @classmethod
    def from_panel(cls, panel: Panel) -> Catalog:
        """Name the series by their indices."""
        return cls(panel, [str(row) for row in range(len(panel))])

    @cached_property
    def implausible_indices(self) -> np.ndarray:
        """Indices into `panel.values`, cached because one catalog serves many requests."""
        return find_implausible_values(self.panel)

    @cached_property
    def rows_by_name(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    @cached_property
    def _rows_by_group(self) -> dict[str, np.ndarray]:
        return {} if self.groups is None else group_rows(self.groups)

    def get_group_rows(self, group: str | None) -> np.ndarray:
        """Without groups, every series belongs to every group."""
        if group is None or self.groups is None:
            return np.arange(len(self.panel))
        return self._rows_by_group.get(group, np.empty(0, dtype=np.int64))

    def sample_rows(self, group: str | None, seed: int) -> np.ndarray:
        """Return the rows that a group's examples come from."""
        return _sample_rows(self.get_group_rows(group), seed)

    def take(self, rows: np.ndarray) -> Catalog:
        groups = None if self.groups is None else self.groups[rows]
        return Catalog(self.panel.take(rows), [self.names[row] for row in rows.tolist()], groups, self.grid)

    def truncate_at(self, date: float) -> Catalog:
        """Keep the values before `date`, and drop the series that have none."""
        truncated = replace(self, panel=self.panel.truncate_at(date))
        return truncated.take(np.flatnonzero(truncated.panel.has_values))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file with the series' names, values and covariates."""
        arrays, header = self.panel.serialize()
        groups = None if self.groups is None else self.groups.tolist()
        header |= {"names": list(self.names), "groups": groups, "grid": self.grid}
        FORMAT.save(path, arrays | {"header": np.frombuffer(json.dumps(header).encode(), dtype=np.uint8)})

    @classmethod
    def load(cls, path: str | Path) -> Catalog:
        try:
            arrays, _ = FORMAT.load(path)
            header = json.loads(arrays["header"].tobytes())
            groups = None if header["groups"] is None else np.array(header["groups"], dtype=str)
            return cls(Panel.deserialize(arrays, header), header["names"], groups, header["grid"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot read the catalog {path}: {error}") from None
