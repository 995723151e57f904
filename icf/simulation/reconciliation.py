"""Hierarchical reconciliation: forecast the totals too, and move the series' forecasts toward agreement with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.core.panel import Covariates, Panel, concatenate_ranges
from icf.inference.interface import Predictor
from icf.io.table import Table
from icf.pipeline.effects import compute_adjusted_targets
from icf.pipeline.forecast import run_forecasts
from icf.pipeline.request import ForecastRequest
from icf.simulation.dependence import Copula
from icf.simulation.hierarchy import (
    ColumnNames,
    Level,
    build_levels,
    build_summing_matrix,
    check_common_end,
    get_series_keys,
)

MAX_HISTORY = 2048  # steps of a total
IMPUTATION_WINDOW = 8  # in a total, a series' gap counts as the mean of so many values before it
MAX_IMPUTED_SHARE = 0.2  # above this, the total of that step is missing
MAX_FLOOR_ITERATIONS = 10


def reconcile_forecast(
    predictor: Predictor, table: Table, request: ForecastRequest, forecast: Distribution, hierarchy: ColumnNames
) -> Distribution:
    """Reconcile the means by MinT, and rescale each series' quantiles to its new mean."""
    if not hierarchy:
        return forecast
    check_common_end(table, request)
    keys = get_series_keys(table)
    # A launch is in no total's history, so it adds to the total's forecast. A discontinued series adds nothing.
    is_included = request.targets.has_values & ~request.is_discontinued
    matrix = build_constraint_matrix(keys, build_levels(keys, hierarchy), is_included)
    if not matrix.shape[0]:
        return forecast
    histories = aggregate_histories(request.targets, matrix)
    if not (rows := np.flatnonzero(histories.has_values)).size:
        return forecast
    matrix, totals = matrix[rows], _forecast_totals(predictor, request, histories.take(rows))

    variances = _estimate_variances(forecast)
    # The projection assumes independent errors, and so would give too much weight to a sum of correlated series.
    scaled_matrix = matrix.multiply(np.sqrt(variances.mean(1))).tocsr()
    correlated = Copula.fit(compute_adjusted_targets(request, predictor.seed)).compute_sum_variances(scaled_matrix)
    deflation = np.divide(matrix @ variances.mean(1), correlated, out=np.ones(len(rows)), where=correlated > 0)
    total_variances = _estimate_variances(totals) * deflation[:, None]
    steps = zip(forecast.mean.T, totals.mean.T, variances.T, total_variances.T, strict=True)
    means = np.stack([reconcile_means(matrix, *step, request.floors) for step in steps], axis=1)
    means[~is_included] = forecast.mean[~is_included]

    floors = request.floors[:, None]
    is_scalable = np.isfinite(floors) & (forecast.mean > floors)
    factors = np.divide(means - floors, forecast.mean - floors, out=np.ones_like(means), where=is_scalable)
    return Distribution(means[..., None] + factors[..., None] * (forecast.quantiles - forecast.mean[..., None]), means)


def reconcile_means(
    matrix: scipy.sparse.csr_array,
    means: np.ndarray,
    total_means: np.ndarray,
    variances: np.ndarray,
    total_variances: np.ndarray,
    floors: np.ndarray,
) -> np.ndarray:
    """Apply MinT with diagonal covariances W and V. A series that falls below its floor is fixed there.

    For the constraints A y = t, the projection is y + W A' (A W A' + V)^-1 (t - A y): a sparse system of the totals.
    """
    for _ in range(MAX_FLOOR_ITERATIONS):
        gain = matrix.multiply(variances).T.tocsr()
        # A total with no variance would make the system singular.
        diagonal = np.maximum(total_variances, 1e-3 * (matrix @ variances))
        system = matrix @ gain + scipy.sparse.diags_array(np.where(diagonal > 0, diagonal, 1))
        factorization = scipy.sparse.linalg.splu(system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        projected = means + gain @ factorization.solve(total_means - matrix @ means)
        if not (is_clipped := projected < floors).any():
            break
        means, variances = np.where(is_clipped, floors, means), np.where(is_clipped, 0, variances)
    return np.maximum(projected, floors)


def build_constraint_matrix(
    keys: pd.DataFrame, levels: Sequence[Level], is_included: np.ndarray
) -> scipy.sparse.csr_array:
    """Build [totals, series] with a row for each distinct set of two or more series; a duplicate would count twice."""
    matrix = (
        scipy.sparse.vstack([build_summing_matrix(keys, level)[1] for level in levels]).multiply(is_included).tocsr()
    )
    matrix.eliminate_zeros()
    row_hashes = matrix @ np.random.default_rng(0).random(len(keys))
    distinct_rows = np.sort(np.unique(row_hashes, return_index=True)[1])
    return matrix[distinct_rows[np.diff(matrix.indptr)[distinct_rows] > 1]]


def aggregate_histories(panel: Panel, matrix: scipy.sparse.csr_array) -> Panel:
    """Sum series that end on the same date. Gaps are imputed, and a series is 0 before its first value."""
    recent = panel.tail(MAX_HISTORY)
    is_observed = ~np.isnan(recent.values)
    stops = np.cumsum(is_observed)
    starts = np.maximum(stops - IMPUTATION_WINDOW, np.repeat((stops - is_observed)[recent.offsets], recent.lengths))
    sums = np.append(0, np.cumsum(recent.values[is_observed]))
    values = np.where(is_observed, recent.values, (sums[stops] - sums[starts]) / np.maximum(stops - starts, 1))

    totals, magnitudes, imputed, observed_counts = (
        sum_right_aligned(matrix, recent, array)
        for array in (values, abs(values), abs(values) * ~is_observed, 1.0 * is_observed)
    )
    totals[(imputed > MAX_IMPUTED_SHARE * magnitudes) | (observed_counts == 0)] = np.nan
    longest = np.ravel(matrix.multiply(recent.lengths).tocsr().argmax(axis=1))
    lengths = recent.lengths[longest]
    covariates = _aggregate_covariates(recent, matrix, longest)
    return Panel(_flatten_tails(totals, lengths), lengths, recent.ends[longest], panel.seasons, covariates)


def sum_right_aligned(matrix: scipy.sparse.csr_array, panel: Panel, values: np.ndarray) -> np.ndarray:
    """Sum `values`, which are laid out like the panel's, into [totals, steps], with the series' ends aligned."""
    steps = concatenate_ranges(panel.lengths.max() - panel.lengths, panel.lengths)
    return (matrix @ scipy.sparse.csr_array((values, steps, np.append(panel.offsets, len(values))))).toarray()


def _estimate_variances(forecast: Distribution) -> np.ndarray:
    """Weight each quantile by the probability that is nearest to its level."""
    levels = np.array(QUANTILE_LEVELS)
    return (forecast.quantiles - forecast.mean[..., None]) ** 2 @ np.diff(np.r_[0, (levels[1:] + levels[:-1]) / 2, 1])


def _forecast_totals(predictor: Predictor, request: ForecastRequest, histories: Panel) -> Distribution:
    totals_request = ForecastRequest(
        histories,
        [str(row) for row in range(len(histories))],
        request.horizon,
        targets_are_examples=request.example_catalog is not None,
        lower=-np.inf if request.lower is not None and request.lower < 0 else None,
    )
    return run_forecasts(predictor, [totals_request])[0].forecast


def _aggregate_covariates(panel: Panel, matrix: scipy.sparse.csr_array, longest: np.ndarray) -> Covariates | None:
    """Average numeric columns, weighted by series size. Dates and categories are those of the longest series."""
    if not panel.covariates or not (template := panel.take(longest).covariates):
        return None
    sizes = np.add.reduceat(np.abs(np.nan_to_num(panel.values)), panel.offsets) / panel.lengths
    weights, columns = matrix.multiply(sizes).tocsr(), {}
    for name, column in template.select_columns("known", "past").items():
        if column.labels is None:
            steps = panel.wrap_covariate(panel.covariates.columns[name].values)
            total = sum_right_aligned(weights, steps, np.nan_to_num(steps.values))
            weight = sum_right_aligned(weights, steps, ~np.isnan(steps.values))
            average = np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)
            column = replace(column, values=_flatten_tails(average, steps.lengths[longest]))
        columns[name] = column
    return replace(template, columns=columns)


def _flatten_tails(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return rows[np.arange(rows.shape[1], 0, -1) <= lengths[:, None]]
