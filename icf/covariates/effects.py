"""All effects on a panel, removed in order: known columns, past-only columns, the calendar.

Static columns have no effect of their own. They select the examples of a series with a short history.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from icf.core.distribution import Distribution
from icf.core.panel import Column, Panel
from icf.covariates.block import sample_pool
from icf.covariates.calendar import CalendarEffects
from icf.covariates.regression import Regression
from icf.covariates.shift import Scale, Shift
from icf.covariates.smoothing import nanmean

SHORT_HISTORY = 16  # values, or two short seasons if that is more
COMPARED_STEPS = 32  # after each launch, and before the last date
MIN_GROUP_SIZE, MIN_F_RATIO = 3, 4.0
STATIC_BINS = 4  # for a number with many distinct values


@dataclass(frozen=True)
class UnpooledRegression:
    """One regression for each target, for columns that the related series lack."""

    regressions: list[Regression]

    @classmethod
    def fit(cls, targets: Panel, names: list[str], past_only: bool) -> UnpooledRegression:
        return cls([Regression.fit(targets.take(np.array([row])), names, past_only) for row in range(len(targets))])

    def remove_effects(self, panel: Panel, horizon: int) -> tuple[Panel, Shift]:
        parts = [each.remove_effects(panel.take(np.array([row])), horizon) for row, each in enumerate(self.regressions)]
        values = np.concatenate([part.values for part, _ in parts])
        return replace(panel, values=values), Shift.concatenate([shift for _, shift in parts])


type Stage = Regression | UnpooledRegression | CalendarEffects


@dataclass(frozen=True)
class RemovedEffects:
    """The effects that were removed from some histories, in that order."""

    shifts: tuple[Shift, ...] = ()
    scale_offset: float | None = None  # for series with no history, whose scale is fitted to the baseline

    def __getitem__(self, rows: np.ndarray) -> RemovedEffects:
        return replace(self, shifts=tuple(shift[rows] for shift in self.shifts))

    @property
    def has_effect(self) -> np.ndarray:
        """For each series, whether its forecast gets an effect."""
        return np.any([shift.has_effect for shift in self.shifts], 0)

    def restore_effects(self, baseline: Distribution) -> Distribution:
        """The result may be negative: the caller applies the bounds."""
        for shift in reversed(self.shifts):
            scale = shift.scale if self.scale_offset is None else Scale.fit(baseline.median, self.scale_offset)
            baseline = replace(shift, scale=scale).restore_effects(baseline)
        return baseline


@dataclass(frozen=True)
class Effects:
    """Fitted for targets whose forecasts may all use the same history of the related series."""

    stages: list[Stage]
    horizon: int
    targets: Panel
    pool: Panel | None
    adjusted: Panel  # the targets without the effects
    shifts: tuple[Shift, ...]

    @classmethod
    def fit(cls, targets: Panel, pool: Panel | None, horizon: int) -> Effects:
        assert targets.covariates
        sample = sample_pool(pool)
        shared = sample.covariates.select_columns("known", "past") if sample is not None and sample.covariates else {}
        stages: list[Stage] = []
        adjusted, shifts = targets, list[Shift]()

        def apply_stage(stage: Stage, panel: Panel) -> Panel:
            panel, shift = stage.remove_effects(panel, horizon)
            stages.append(stage)
            shifts.append(shift)
            return panel

        for kind in ("known", "past"):
            names = list(targets.covariates.select_columns(kind))
            if sample is not None and (pooled := [name for name in names if name in shared]):
                regression, is_own_pool = Regression.fit(sample, pooled, kind == "past"), sample is adjusted
                adjusted = apply_stage(regression, adjusted)
                sample = adjusted if is_own_pool else regression.remove_effects(sample, 0)[0]
            if unpooled := [name for name in names if name not in shared]:
                adjusted = apply_stage(UnpooledRegression.fit(adjusted, unpooled, kind == "past"), adjusted)
        if targets.covariates.days is not None:
            adjusted = apply_stage(CalendarEffects.fit(sample), adjusted)
        return cls(stages, horizon, targets, pool, adjusted.drop_covariates(), tuple(shifts))

    @cached_property
    def is_adjusted(self) -> np.ndarray:
        """For each target, whether its history had an effect."""
        before, after = self.targets.values, self.adjusted.values
        return np.logical_or.reduceat((before != after) & ~np.isnan(before), self.targets.offsets)

    @cached_property
    def adjusted_pool(self) -> Panel | None:
        if self.pool is None or self.pool is self.targets:
            return self.pool and self.adjusted
        return self.adjust_related(self.pool)

    def adjust_related(self, pool: Panel) -> Panel:
        """Any related series without the pooled effects, and without covariates."""
        has_days = pool.covariates is not None and pool.covariates.days is not None
        for stage in self.stages if len(pool) else ():
            if isinstance(stage, Regression) or (isinstance(stage, CalendarEffects) and has_days):
                pool = stage.remove_effects(pool, 0)[0]
        return pool.drop_covariates()

    def remove_effects(self, plan: Panel | None = None) -> RemovedEffects:
        """`plan` is the targets with other future values in their known columns."""
        if plan is None or not self.stages:
            return RemovedEffects(self.shifts or (Shift.create_zero(len(self.targets), self.horizon),))
        shifts = []
        for stage in self.stages:
            plan, shift = stage.remove_effects(plan, self.horizon)
            shifts.append(shift)
        return RemovedEffects(tuple(shifts))


@dataclass(frozen=True)
class LaunchEffects:
    """For products with no sales yet, whose plans get the effects that the older products share."""

    regression: Regression | None

    @classmethod
    def fit(cls, targets: Panel, older: Panel) -> LaunchEffects:
        names = list(targets.covariates.select_columns("known")) if targets.covariates else []
        sample = sample_pool(older) if names else None
        return cls(None if sample is None else Regression.fit(sample, names, past_only=False))

    def adjust_related(self, older: Panel) -> Panel:
        return (self.regression.remove_effects(older, 0)[0] if self.regression else older).drop_covariates()

    def predict_effects(self, planned: Panel, horizon: int) -> RemovedEffects:
        """To be restored in a forecast of `planned` that has every column at its reference value."""
        if not self.regression:
            return RemovedEffects()
        shift = self.regression.remove_effects(planned, horizon)[1]
        return RemovedEffects((shift,), self.regression.selection.scale_offset)


def group_by_fit_cutoff(starts: np.ndarray, pool: Panel | None) -> Iterator[tuple[np.ndarray, float]]:
    """Group targets by the date up to which the pool is fitted for them, which is never after their forecast `starts`.

    One fit for each start could mean thousands. The cutoffs are the dates on which many of the pool's
    series end, and those 1, 2, 4... steps before its last date.
    """
    if pool is None or not len(pool):
        yield np.arange(len(starts)), np.inf
        return
    ends, counts = np.unique(pool.ends, return_counts=True)
    dates: Sequence[float] = [-np.inf, ends[-1], *ends[counts >= len(pool) / 8], *(ends[-1] - 2.0 ** np.arange(32))]
    cutoffs = np.unique(dates)
    assigned = cutoffs[np.searchsorted(cutoffs, starts, side="right") - 1]
    for cutoff in np.unique(assigned):
        yield np.flatnonzero(assigned == cutoff), float(cutoff)


def group_by_static_covariates(targets: Panel, pool: Panel) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of short targets, each with the pool's rows in the same group of the most informative static column."""
    own, pooled = (panel.covariates.select_columns("static") if panel.covariates else {} for panel in (targets, pool))
    if not (names := [name for name in own if name in pooled]) or not len(pool):
        return
    target_ages, pool_ages = (panel.observed_span[1] - panel.observed_span[0] for panel in (targets, pool))
    is_short = target_ages <= max(SHORT_HISTORY, min(2 * targets.seasons.short, 2 * SHORT_HISTORY))
    older = np.flatnonzero(pool_ages >= max(np.median(pool_ages) / 2, 6))
    if not is_short.any() or len(older) < 2 * MIN_GROUP_SIZE:
        return
    recent_starts = np.round(pool.lengths - pool.ends + pool.ends.max()).astype(np.int64) - COMPARED_STEPS
    windows = [pool.gather_windows(older, at[older], COMPARED_STEPS) for at in (pool.observed_span[0], recent_starts)]
    pool_labels = {name: _label_groups(pooled[name], pooled[name]) for name in names}
    f_ratios = {name: max(_compute_f_ratio(each, pool_labels[name][older]) for each in windows) for name in names}
    if f_ratios[best := max(names, key=f_ratios.__getitem__)] > MIN_F_RATIO:
        labels = _label_groups(own[best], pooled[best])
        for label in np.unique(labels[is_short & (labels != "")]):
            if (pool_labels[best][older] == label).sum() >= MIN_GROUP_SIZE:
                yield np.flatnonzero(is_short & (labels == label)), np.flatnonzero(pool_labels[best] == label)


def _label_groups(column: Column, pool_column: Column) -> np.ndarray:
    """Labels that are comparable with those of `pool_column`; empty for a missing value."""
    if column.labels is not None:
        return np.array([*column.labels, ""])[np.nan_to_num(column.values, nan=-1).astype(np.int64)]
    groups, distinct = column.values, np.unique(pool_column.values[~np.isnan(pool_column.values)])
    if len(distinct) > 3 * STATIC_BINS:
        groups = np.searchsorted(np.quantile(distinct, np.arange(1, STATIC_BINS) / STATIC_BINS), groups)
    return np.where(np.isnan(column.values), "", groups.astype(str))


def _compute_f_ratio(windows: np.ndarray, labels: np.ndarray) -> float:
    """The variance of the normalized `windows` between groups, over that within them."""
    shapes = windows / (nanmean(np.abs(windows))[:, None] + 1e-300)
    shapes = np.nan_to_num(shapes - nanmean(shapes.T))
    groups, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if not 1 < len(groups) <= len(labels) / 2:
        return 0
    means = np.eye(len(groups))[indices].T @ shapes / counts[:, None]
    between, within = counts @ (means**2).sum(1), ((shapes - means[indices]) ** 2).sum()
    return float(between / (len(groups) - 1) / (within / (len(labels) - len(groups)) + 1e-12))
