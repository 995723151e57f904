"""Decomposing a forecast into a baseline and each covariate's effect, and ranking the covariates."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from icf.core.distribution import Distribution
from icf.core.metrics import compute_finite_mean, compute_naive_scales
from icf.covariates.block import subsample_evenly
from icf.evaluation.origins import DEFAULT_ORIGIN_COUNT, compute_rolling_lengths, iterate_dated_origins
from icf.inference.interface import Predictor
from icf.pipeline.effects import TargetGroup
from icf.pipeline.forecast import run_forecasts
from icf.pipeline.request import ForecastRequest

MAX_TESTED_SERIES, MAX_TESTED_EXAMPLES, MAX_TESTED_COLUMNS = 8, 24, 8


@dataclass(frozen=True)
class Decomposition:
    """In the series' units. These are associations in the past, not causal effects."""

    baseline: pd.Series  # the median with every column at its typical value; with `effects` it sums to the forecast
    effects: pd.DataFrame  # a row for each step, a column for each covariate
    low: pd.DataFrame  # with `high`, the 80% interval of each effect
    high: pd.DataFrame
    confounded: list[tuple[str, str]]  # pairs of collinear columns
    ranking: pd.Series  # by column, largest first: the relative rise of a backtest's error without it

    def __str__(self) -> str:
        totals = pd.DataFrame({"effect": self.effects.sum(), "low": self.low.sum(), "high": self.high.sum()})
        lines = [
            f"Over the horizon the baseline adds up to {self.baseline.sum():.5g}. To that come, with 80% intervals:",
            totals.to_string(float_format="{:.5g}".format),
        ]
        lines += [
            f"{first!r} and {second!r} have moved together, so only the sum of their effects is known."
            for first, second in self.confounded
        ]
        if len(self.ranking):
            ranking = ", ".join(f"{name} {rise:+.1%}" for name, rise in self.ranking.items())
            lines.append(f"How a backtest's error changes without each column: {ranking}.")
        return "\n".join(lines)


def decompose_forecast(
    predictor: Predictor,
    request: ForecastRequest,
    group: TargetGroup,
    baseline: Distribution,
    times: pd.Index,
) -> Decomposition | None:
    """`group` holds one series, and `baseline` is its forecast without effects. None if it has no covariates."""
    if not request.targets.covariates:
        return None
    columns, removed = list(request.targets.covariates.select_columns("known", "past")), group.effects[0]
    if not columns and not removed.has_effect.any():
        return None
    level, shares = baseline.median, dict.fromkeys(columns, np.zeros((3, request.horizon)))
    for shift in reversed(removed.shifts):
        level, shift_shares = shift.attribute_effects(level)
        shares |= shift_shares
    effects, low, high = (pd.DataFrame({name: shares[name][index] for name in shares}, times) for index in range(3))
    # Clipping at the floor is no column's effect, so the baseline is the remainder.
    remainder = pd.Series(group.restore(baseline).median[0], times) - effects.sum(axis=1)
    confounded = [pair for shift in removed.shifts for pair in shift.confounded]
    sizes = pd.Series(
        {name: sum(shift.sizes.get(name, 0) for shift in removed.shifts) for name in columns}, dtype=float
    )
    ranking = _rank_columns(predictor, _subsample_request(request, group), sizes)
    return Decomposition(remainder.rename("baseline"), effects, low, high, confounded, ranking)


def _subsample_request(request: ForecastRequest, group: TargetGroup) -> ForecastRequest:
    """Keep the explained series, a few others of its group, and a few of its examples."""
    row, is_peer = group.rows[0], request.targets.has_values & ~request.is_discontinued
    rows = np.flatnonzero(is_peer & (request.groups is None or request.groups == request.groups[row]))
    request = replace(request.take(np.union1d(row, subsample_evenly(rows, MAX_TESTED_SERIES - 1))), like={})
    if not request.catalog:
        return request
    pool_rows = np.flatnonzero(np.isin(request.catalog.names, group.pool_names))
    return replace(request, catalog=request.catalog.take(subsample_evenly(pool_rows, MAX_TESTED_EXAMPLES)))


def _rank_columns(predictor: Predictor, request: ForecastRequest, sizes: pd.Series) -> pd.Series:
    """Refit without each of the columns that explain most. A column of size 0 is unused, and changes nothing."""
    rises = sizes[sizes == 0].to_dict()
    if len(columns := sizes[sizes != 0].nlargest(MAX_TESTED_COLUMNS).index):
        error = _compute_backtest_error(predictor, request)
        rises |= {name: _compute_backtest_error(predictor, _drop_column(request, name)) / error - 1 for name in columns}
    return pd.Series(rises, dtype=float).dropna().sort_values(ascending=False)


def _drop_column(request: ForecastRequest, name: str) -> ForecastRequest:
    covariates = request.targets.covariates
    assert covariates
    columns = {other: column for other, column in covariates.columns.items() if other != name}
    return replace(request, targets=replace(request.targets, covariates=replace(covariates, columns=columns)))


def _compute_backtest_error(predictor: Predictor, request: ForecastRequest) -> float:
    panel, errors = request.targets, [np.empty(0)]
    lengths = compute_rolling_lengths(panel, request.horizon, DEFAULT_ORIGIN_COUNT)
    origins = list(iterate_dated_origins(request, lengths, np.arange(len(panel))))
    for origin, result in zip(origins, run_forecasts(predictor, [each.request for each in origins]), strict=True):
        outcomes = panel.gather_windows(origin.rows, origin.lengths, request.horizon)
        scales = compute_naive_scales(origin.request.targets, 1)
        errors.append((np.abs(result.forecast.median - outcomes) / scales[:, None]).ravel())
    return compute_finite_mean(np.concatenate(errors)) + 1e-12
