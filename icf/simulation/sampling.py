"""Sampling paths: each step's values are the forecast's quantiles, and their ranks come from the copula."""

import zlib
from collections.abc import Iterator

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution, QuantileFunction
from icf.core.options import DEFAULT_PATHS, OutputOptions, SimulationOptions
from icf.core.panel import Panel
from icf.inference.interface import Predictor, ProgressCallback
from icf.io.table import Table
from icf.pipeline.effects import compute_adjusted_targets
from icf.pipeline.forecast import format_forecast, run_forecast
from icf.pipeline.request import ForecastRequest
from icf.simulation.dependence import Copula
from icf.simulation.hierarchy import ColumnNames, build_levels, check_common_end, get_series_keys
from icf.simulation.paths import Paths
from icf.simulation.reconciliation import reconcile_forecast

MAX_VALUES = 1_000_000_000  # 8 GB
MAX_CHUNK_VALUES = 25_000_000
WARP_EXPONENT = 4

type Bounds = tuple[np.ndarray, np.ndarray]  # lower and upper, each [series, 1]


def simulate_paths(
    predictor: Predictor,
    table: Table,
    request: ForecastRequest,
    output: OutputOptions,
    *,
    hierarchy: ColumnNames = (),
    paths: int = DEFAULT_PATHS,
    forecast: Distribution | None = None,
    on_progress: ProgressCallback | None = None,
) -> Paths:
    """Forecast, reconcile and sample. `forecast` is the request's unreconciled forecast, if it is known already."""
    check_path_count(paths, len(request.targets) * request.horizon)
    if hierarchy:
        check_common_end(table, request)
    forecast = forecast or run_forecast(predictor, request, on_progress=on_progress).forecast
    forecast = reconcile_forecast(predictor, table, request, forecast, hierarchy)
    return sample_paths(table, request, forecast, output, paths, predictor.seed, hierarchy)


def check_path_count(path_count: int, value_count: int = 1) -> None:
    """Raise unless `path_count` paths of `value_count` values each fit in memory."""
    SimulationOptions(paths=path_count)
    if path_count * value_count > MAX_VALUES:
        raise ValueError(
            f"Series times steps times paths may be at most {MAX_VALUES:,}, not {path_count * value_count:,}. Sample "
            "fewer paths, or run icf forecast --by on a long Parquet file, which is read in partitions."
        )


def sample_paths(
    table: Table,
    request: ForecastRequest,
    forecast: Distribution,
    output: OutputOptions,
    path_count: int,
    seed: int,
    hierarchy: ColumnNames = (),
) -> Paths:
    values, is_integer = sample_values(request, forecast, output, path_count, seed)
    keys = get_series_keys(table)
    return Paths(
        values=values,
        keys=keys,
        id_columns=list(table.ids),
        time_column=table.time_column,
        times=table.get_future_times(request.horizon),
        starts=request.targets.ends,
        is_launch=~request.targets.has_values,
        is_discontinued=request.is_discontinued,
        is_integer=is_integer,
        output=output,
        levels=build_levels(keys, hierarchy),
        history=table,
        marginals=(forecast, request),
    )


def sample_path_chunks(
    table: Table, request: ForecastRequest, forecast: Distribution, output: OutputOptions, path_count: int, seed: int
) -> Iterator[Paths]:
    """Yield the paths of a few series at a time. The chunks share `seed`, and so their common shocks."""
    for rows in split_into_chunks(request, path_count):
        yield sample_paths(table.take(rows), request.take(rows), forecast[rows], output, path_count, seed)


def split_into_chunks(request: ForecastRequest, path_count: int) -> list[np.ndarray]:
    series_count = len(request.targets)
    chunk_count = series_count * request.horizon * path_count // MAX_CHUNK_VALUES + 1
    return np.array_split(np.arange(series_count), min(chunk_count, series_count))


def sample_values(
    request: ForecastRequest, forecast: Distribution, output: OutputOptions, path_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return values [series, horizon, paths], and which series are integer-valued."""
    quantile_function = QuantileFunction.from_distribution(forecast, request.floors)
    is_integer = _find_integer_series(request.targets, output)
    lower, upper = (
        np.where(is_integer, rounded(limit), limit)
        for rounded, limit in zip((np.ceil, np.floor), output.limits, strict=True)
    )
    bounds = np.clip(request.floors, lower, upper)[:, None], upper[:, None]
    means = np.clip(format_forecast(forecast, request, output).mean, *bounds)

    rng = np.random.default_rng([seed, zlib.crc32("\n".join(request.names).encode(errors="replace"))])
    copula = Copula.fit(compute_adjusted_targets(request, seed))
    errors = copula.sample_steps(path_count, np.random.default_rng(seed), rng)
    values = np.empty((len(request.targets), request.horizon, path_count))
    for step in range(request.horizon):
        samples = sample_stratified(quantile_function[:, step], means[:, step, None], bounds, path_count)
        samples[is_integer] = _round_systematically(samples[is_integer], rng)
        np.put_along_axis(values[:, step], np.argsort(next(errors)), np.sort(samples), axis=1)
    values[request.is_discontinued] = 0
    return values, is_integer


def sample_stratified(
    quantile_function: QuantileFunction, means: np.ndarray, bounds: Bounds, path_count: int
) -> np.ndarray:
    """Return [series, paths] at evenly spaced levels, with the given means and the model's own quantiles.

    The model fixes only the quantiles at QUANTILE_LEVELS, so the mean is matched by moving samples between those.
    """
    levels, knots = (np.arange(path_count) + 0.5) / path_count, np.r_[0, QUANTILE_LEVELS, 1]
    intervals = np.searchsorted(knots, levels, side="right") - 1
    widths = np.diff(knots)[intervals]
    fractions = (levels - knots[intervals]) / widths
    samples, lowered, raised = (
        np.clip(quantile_function.evaluate(np.clip(knots[intervals] + widths * warped, 1e-12, 1 - 1e-12)), *bounds)
        for warped in (fractions, fractions**WARP_EXPONENT, 1 - (1 - fractions) ** WARP_EXPONENT)
    )
    gaps = means - samples.mean(1, keepdims=True)
    shifts = np.where(gaps > 0, raised, lowered) - samples
    max_shifts = shifts.mean(1, keepdims=True)
    samples += shifts * np.divide(gaps, max_shifts, out=np.zeros_like(gaps), where=max_shifts != 0).clip(0, 1)
    return rescale_to_mean(samples, means, bounds)


def rescale_to_mean(samples: np.ndarray, means: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Give each row its mean, within its bounds. Samples at the lower bound stay there."""
    lower, upper = bounds
    for is_last in (False, False, True):
        averages = samples.mean(1, keepdims=True)
        if (np.abs(averages - means) <= 1e-12 * np.abs(means)).all():
            break
        # Scaling away from one bound can cross the other, so the last iteration only scales toward a bound.
        anchors = np.where(is_last & (means > averages) & np.isfinite(upper), upper, lower)
        is_scalable = np.isfinite(anchors) & (anchors != averages)
        factors = np.divide(means - anchors, averages - anchors, out=np.ones_like(means), where=is_scalable)
        samples = np.clip(means + factors * (samples - averages), lower, upper)
    return samples


def _find_integer_series(panel: Panel, output: OutputOptions) -> np.ndarray:
    is_integer = ~np.logical_or.reduceat(panel.values % 1 > 0, panel.offsets)
    # A launch has no values, so it follows the rest of the table.
    is_integer &= panel.has_values | (is_integer.all() and panel.has_values.any())
    lower, upper = output.limits
    return (is_integer | output.whole_numbers) & (np.ceil(lower) <= upper)


def _round_systematically(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round up or down, carrying the fractions from path to path so that each row keeps its mean."""
    floors = np.floor(samples)
    carries = np.floor(np.cumsum(samples - floors, axis=1) + rng.random((len(samples), 1)))
    return floors + np.diff(carries, prepend=0)
