"""Group the targets by their pool of related series, and remove covariate and calendar effects from both."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from icf.core.distribution import Distribution
from icf.core.panel import Panel, concatenate_ranges
from icf.covariates.effects import (
    Effects,
    LaunchEffects,
    RemovedEffects,
    group_by_fit_cutoff,
    group_by_static_covariates,
)
from icf.inference.interface import PanelRequest
from icf.pipeline.catalog import Catalog, group_rows
from icf.pipeline.launches import Analogs, find_analogs
from icf.pipeline.request import ForecastRequest


@dataclass(frozen=True)
class TargetGroup:
    """Targets and the pool that they share, as the model sees them, with what is needed to restore their effects."""

    rows: np.ndarray  # in the request's targets
    panels: PanelRequest
    pool_names: Sequence[str]
    effects: Sequence[RemovedEffects]  # under the request's own plan, then under each alternative
    floors: np.ndarray

    def restore(self, baseline: Distribution, plan_index: int = 0) -> Distribution:
        """Turn the model's forecast of `panels` into that of the original series."""
        return self.effects[plan_index].restore_effects(baseline).apply_floors(self.floors)


def remove_effects(request: ForecastRequest, seed: int, plans: Sequence[Panel] = ()) -> list[TargetGroup]:
    """Cover each target that can be forecast and is not discontinued.

    Args:
        plans: the targets with alternative future values in their known covariates.
    """
    targets, groups = request.targets, []
    is_ordinary = targets.has_values & ~request.is_discontinued
    # New products of one group and start date share a fit of the effects.
    analogs_by_fit = defaultdict(list)
    for analogs in find_analogs(request):
        row = analogs.rows[0]
        label = None if request.groups is None else str(request.groups[row])
        analogs_by_fit[label, targets.ends[row], targets.has_values[row]].append(analogs)
        is_ordinary[analogs.rows] = False
    for (label, date, _), shared in analogs_by_fit.items():
        pool = _sample_pool(request, label, seed) if targets.covariates else None
        groups += _group_new_products(request, shared, pool.truncate_at(date).panel if pool else None, plans)

    catalog = request.example_catalog
    labels = None if catalog is None or catalog.groups is None else request.groups
    for label, rows in ({None: np.arange(len(targets))} if labels is None else group_rows(labels)).items():
        if (rows := rows[is_ordinary[rows]]).size:
            groups += _group_ordinary_targets(request, rows, _sample_pool(request, label, seed), plans)
    return groups


def compute_adjusted_targets(request: ForecastRequest, seed: int) -> Panel:
    """Return the targets without the effects of covariates and the calendar."""
    targets = request.targets
    if targets.covariates is None:
        return targets
    values = targets.values.copy()
    for group in remove_effects(replace(request, like={}), seed):
        adjusted = group.panels.targets
        values[concatenate_ranges(targets.offsets[group.rows], adjusted.lengths)] = adjusted.values
    return replace(targets, values=values, covariates=None)


def _sample_pool(request: ForecastRequest, label: str | None, seed: int) -> Catalog | None:
    if (catalog := request.example_catalog) is None:
        return None
    pool = catalog.take(catalog.sample_rows(label, seed))
    return replace(pool, panel=replace(pool.panel, seasons=request.targets.seasons))


def _group_ordinary_targets(
    request: ForecastRequest, rows: np.ndarray, pool: Catalog | None, plans: Sequence[Panel]
) -> list[TargetGroup]:
    """A target that no effect touches keeps the unadjusted pool, so covariates leave its forecast unchanged."""
    pool_panel, pool_names = (pool.panel, pool.names) if pool else (None, [])
    # Targets that are their own pool are one object, so that effects are removed from them only once.
    is_own_pool = request.targets_are_examples and pool_names == [request.names[row] for row in rows]
    targets = pool_panel if is_own_pool and pool_panel else request.targets.take(rows)
    groups, is_unaffected = [], np.ones(len(rows), dtype=bool)
    for cohort, cutoff in group_by_fit_cutoff(targets.ends, pool_panel) if targets.covariates else ():
        fit_pool = pool.truncate_at(cutoff) if pool and (pool.panel.ends > cutoff).any() else pool
        effects = Effects.fit(_take_rows(targets, cohort), fit_pool.panel if fit_pool else None, request.horizon)
        removed = _compute_plan_effects(effects, rows[cohort], plans)
        subsets = list(group_by_static_covariates(effects.targets, fit_pool.panel)) if fit_pool else []
        is_affected = np.logical_or.reduce([effects.is_adjusted, *(each.has_effect for each in removed)])
        for members, _ in subsets:
            is_affected[members] = False
        names = fit_pool.names if fit_pool else []
        for members, related in [*subsets, (np.flatnonzero(is_affected), np.arange(len(names)))]:
            if members.size:
                is_unaffected[cohort[members]] = False
                examples = None if effects.adjusted_pool is None else _take_rows(effects.adjusted_pool, related)
                panels = PanelRequest(_take_rows(effects.adjusted, members), examples)
                subset_effects, subset_names = [each[members] for each in removed], [names[row] for row in related]
                groups.append(_build_group(request, rows[cohort[members]], panels, subset_names, subset_effects))
    if (members := np.flatnonzero(is_unaffected)).size:
        examples = None if pool_panel is None else pool_panel.drop_covariates()
        histories = examples if is_own_pool and examples else targets.drop_covariates()
        panels, no_effects = (
            PanelRequest(_take_rows(histories, members), examples),
            [RemovedEffects()] * (1 + len(plans)),
        )
        groups.append(_build_group(request, rows[members], panels, pool_names, no_effects))
    return groups


def _group_new_products(
    request: ForecastRequest, shared: Sequence[Analogs], pool: Panel | None, plans: Sequence[Panel]
) -> list[TargetGroup]:
    """Effects are fitted on the whole `pool`, but each product's examples are its analogs only."""
    rows = np.concatenate([analogs.rows for analogs in shared])
    targets = request.targets.take(rows)
    histories, removed = targets.drop_covariates(), [RemovedEffects()] * (1 + len(plans))
    adjust_analogs: Callable[[Panel], Panel] = Panel.drop_covariates
    if targets.covariates and targets.has_values[0]:
        effects = Effects.fit(targets, pool, request.horizon)
        histories, adjust_analogs = effects.adjusted, effects.adjust_related
        removed = _compute_plan_effects(effects, rows, plans)
    elif targets.covariates:
        launch_effects = LaunchEffects.fit(targets, pool or shared[0].panels[0])
        adjust_analogs = launch_effects.adjust_related
        removed = [
            launch_effects.predict_effects(plan.take(rows), request.horizon) for plan in (request.targets, *plans)
        ]

    groups = []
    for analogs, stop in zip(shared, np.cumsum([len(analogs.rows) for analogs in shared]), strict=True):
        members = np.arange(stop - len(analogs.rows), stop)
        examples = replace(Panel.concatenate(*map(adjust_analogs, analogs.panels)), seasons=targets.seasons)
        panels = PanelRequest(histories.take(members), examples, analogs.launched)
        groups.append(_build_group(request, analogs.rows, panels, analogs.names, [each[members] for each in removed]))
    return groups


def _compute_plan_effects(effects: Effects, rows: np.ndarray, plans: Sequence[Panel]) -> list[RemovedEffects]:
    return [effects.remove_effects(), *(effects.remove_effects(plan.take(rows)) for plan in plans)]


def _build_group(
    request: ForecastRequest,
    rows: np.ndarray,
    panels: PanelRequest,
    pool_names: Sequence[str],
    effects: Sequence[RemovedEffects],
) -> TargetGroup:
    panels = replace(panels, allow_negative=request.allows_negative)
    return TargetGroup(rows, panels, pool_names, effects, request.floors[rows])


def _take_rows(panel: Panel, rows: np.ndarray) -> Panel:
    """Return the panel itself for all of its rows, which preserves the identity of targets and pool."""
    return panel if len(rows) == len(panel) else panel.take(rows)
