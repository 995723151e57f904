"""A forecast request: targets, a horizon and the source of examples, independent of the calling interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from icf.core.cleaning import compute_floors
from icf.core.options import Align
from icf.core.panel import Panel
from icf.pipeline.catalog import Catalog


@dataclass(frozen=True)
class ForecastRequest:
    """Without a `catalog` or `targets_are_examples`, the request is zero-shot."""

    targets: Panel
    names: Sequence[str]
    horizon: int
    catalog: Catalog | None = None
    targets_are_examples: bool = False
    groups: np.ndarray | None = None
    align: Align = "calendar"
    like: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by target name
    like_catalog: Catalog | None = None  # resolves the names in `like` first, and supplies no other examples
    discontinued: frozenset[str] = frozenset()
    lower: float | None = None  # if negative, it lifts the floor at zero; the format step clips to it

    @cached_property
    def example_catalog(self) -> Catalog | None:
        return Catalog(self.targets, self.names, self.groups) if self.targets_are_examples else self.catalog

    @cached_property
    def is_discontinued(self) -> np.ndarray:
        return np.array([name in self.discontinued for name in self.names], dtype=bool)

    @property
    def allows_negative(self) -> bool:
        return self.lower is not None and self.lower < 0

    @cached_property
    def floors(self) -> np.ndarray:
        """Each series' implicit lower bound, 0 or -inf. A series without values takes that of the related series."""
        if self.allows_negative:
            return np.full(len(self.targets), -np.inf)
        floors = compute_floors(self.targets)
        if self.targets.has_values.all():
            return floors
        related = compute_floors(self.catalog.panel) if self.catalog and len(self.catalog.panel) else floors
        return np.where(self.targets.has_values, floors, related.min())

    def freeze_examples(self) -> ForecastRequest:
        """Return a request whose examples stay the same when a subset of its targets is taken."""
        return replace(self, catalog=self.example_catalog, targets_are_examples=False)

    def take(self, rows: Sequence[int] | np.ndarray, targets: Panel | None = None) -> ForecastRequest:
        """Return the request for these series. `targets` replaces their histories."""
        rows = np.asarray(rows, dtype=np.int64)
        groups = None if self.groups is None else self.groups[rows]
        targets = self.targets.take(rows) if targets is None else targets
        return replace(self, targets=targets, names=[self.names[row] for row in rows], groups=groups)

    def truncate(self, rows: np.ndarray, lengths: np.ndarray) -> ForecastRequest:
        """Return the request for these series when they had `lengths` steps. Later known covariates become plans."""
        targets = self.targets.crop(rows, np.zeros_like(rows), np.maximum(lengths, 1))
        # A series that had not started is one empty step, like a planned launch.
        targets.values[targets.offsets[lengths == 0]] = np.nan
        targets = replace(targets, ends=targets.ends - (lengths == 0))
        return replace(self.take(rows, targets), catalog=self.catalog and self.catalog.truncate_at(targets.ends.max()))
