"""The first half of a backtest: forecast from past origins, with each method, and record the outcomes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from icf.core.distribution import Distribution
from icf.core.forecast import Forecast
from icf.core.metrics import DECILES, MEDIAN_INDEX, compute_naive_scales
from icf.core.options import DEFAULT_LEVELS, DEFAULT_PATHS, BacktestOptions, OutputOptions
from icf.evaluation import origins
from icf.evaluation.accuracy import HIGH, LOW, compute_quantile_losses
from icf.evaluation.baselines import Baseline, compute_seasonal_lags, forecast_baselines, forecast_previous_launch
from icf.evaluation.origins import Origin
from icf.evaluation.saved_forecast import SavedForecast, read_saved_forecast
from icf.inference.interface import Predictor, ProgressCallback
from icf.io.table import Table, build_forecast_frame
from icf.pipeline.forecast import ForecastResult, format_forecast, run_forecasts
from icf.pipeline.launches import find_analogs
from icf.pipeline.request import ForecastRequest
from icf.simulation.hierarchy import ColumnNames, get_series_keys, resolve_columns
from icf.simulation.paths import aggregate_spans, get_span_lengths, summarize_samples
from icf.simulation.reconciliation import reconcile_forecast
from icf.simulation.sampling import sample_values, split_into_chunks

ZERO_SHOT, IN_CONTEXT = "zero-shot", "in-context"
MAX_BATCH_VALUES = 30_000_000  # of the histories and examples of all origins in one call to the model


@dataclass(frozen=True)
class Trial:
    """One origin's results. All frames but `totals` have the same rows: one for each series and step."""

    steps: pd.DataFrame  # test, row, length, step, date, scale (for MASE), actual
    labels: pd.DataFrame  # the ids, time and cutoff; for a launch, its name and age
    forecast: pd.DataFrame  # predictions, a column for each level, mean
    control: pd.DataFrame  # predictions, mean, the 80% interval, quantile loss
    baselines: dict[str, pd.DataFrame]  # those columns, and a description
    saved_models: dict[str, pd.DataFrame]  # likewise, from `options.baseline`
    totals: pd.DataFrame | None  # actual and the columns of `forecast`, indexed by each span's first row in `steps`


@dataclass(frozen=True)
class Trials:
    """The results for one table or partition. They hold no histories, and can be pickled."""

    results: list[Trial]
    names: list[str]  # by `row`
    keys: pd.DataFrame
    candidate_count: int  # series that could have been tested
    has_examples: bool
    has_new_series: bool
    ages: list[int] = field(default_factory=list)  # empty unless launches were replayed
    cutoff_errors: dict[str, str] = field(default_factory=dict)  # for the cutoffs that lie outside this table


def run_trials(
    predictor: Predictor,
    table: Table,
    request: ForecastRequest,
    options: BacktestOptions,
    output: OutputOptions,
    *,
    hierarchy: ColumnNames = (),
    rows: np.ndarray | None = None,
    allow_launches: bool = True,
    on_progress: ProgressCallback | None = None,
) -> Trials:
    """Test on past dates, or replay launches. `rows` limits the series that are tested on dates."""
    cutoffs, ages = _to_list(options.cutoffs), _to_list(options.ages)
    is_dated = bool(cutoffs) or options.baseline is not None
    if options.origins and (cutoffs or ages):
        raise ValueError("cutoffs and ages each replace origins. Pass only one of the three.")
    if ages and is_dated:
        raise ValueError("ages replays launches, while cutoffs and baseline test on dates. Pass only one kind.")
    keys, origin_count = get_series_keys(table), options.origins or origins.DEFAULT_ORIGIN_COUNT
    resolve_columns(keys, hierarchy)
    output = replace(output, quantile_levels=(*DEFAULT_LEVELS, *output.levels))
    has_examples = request.catalog is not None or (request.targets_are_examples and len(request.targets) > 1)
    trials = Trials([], list(request.names), keys, 0, has_examples, bool(origins.find_new_series_ages(request).size))

    if allow_launches and not is_dated and (ages := origins.select_launch_ages(request, ages, origin_count)):
        if hierarchy:
            raise ValueError("A replay of launches has no totals. Remove hierarchy, or pass cutoffs to test on dates.")
        find_analogs(request)  # validates the names in `like`, of which a replay uses only the count
        like_count = max(map(len, request.like.values()), default=0)
        launches = origins.extract_launches(request)
        span_lengths = _get_launch_span_lengths(launches, table, options.over)
        tests = _forecast_origins(
            predictor, request, origins.iterate_launch_origins(launches, ages, like_count), on_progress
        )
        results = [_record_launch_trial(launches, *test, output, span_lengths, predictor.seed) for test in tests]
        candidate_count = len({row for result in results for row in result.steps["row"]})
        return replace(trials, results=results, names=list(launches.names), candidate_count=candidate_count, ages=ages)

    candidates = np.flatnonzero(~request.is_discontinued)
    candidates = candidates if rows is None else np.intersect1d(rows, candidates)
    span_lengths = None
    if options.over != 1:
        span_lengths = get_span_lengths(keys, options.over, request.horizon, request.is_discontinued)
    saved_models = {} if options.baseline is None else _read_saved_models(options.baseline, table)
    if cutoffs:
        history_lengths = origins.compute_cutoff_lengths(table, cutoffs)
        trials.cutoff_errors.update(_find_cutoff_errors(table, cutoffs, history_lengths))
    elif saved_models:
        saved_rows = next(iter(saved_models.values())).index.to_frame(index=False)
        history_lengths = origins.compute_saved_lengths(saved_rows, len(keys))[: options.origins]
    else:
        history_lengths = origins.compute_rolling_lengths(request.targets, request.horizon, origin_count)

    dated_origins = origins.iterate_dated_origins(request, history_lengths, candidates)
    for origin, result in _forecast_origins(predictor, request, dated_origins, on_progress):
        if hierarchy:
            reconciled = reconcile_forecast(
                predictor, table.take(origin.rows), origin.request, result.forecast, hierarchy
            )
            result = replace(result, forecast=reconciled)
        trials.results.append(
            _record_dated_trial(table, origin, result, output, span_lengths, predictor.seed, saved_models)
        )
    return replace(trials, candidate_count=len(candidates))


def tabulate_deciles(deciles: np.ndarray, mean: np.ndarray, actual: np.ndarray) -> pd.DataFrame:
    """Keep what the metrics need of a method's deciles, in a row for each series and step."""
    deciles = deciles.reshape(-1, len(DECILES))
    columns = {"predictions": deciles[:, MEDIAN_INDEX], "mean": mean.ravel(), LOW: deciles[:, 0], HIGH: deciles[:, -1]}
    return pd.DataFrame(columns | {"loss": compute_quantile_losses(deciles, DEFAULT_LEVELS, actual.ravel())})


def _forecast_origins(
    predictor: Predictor,
    request: ForecastRequest,
    tests: Iterable[Origin],
    on_progress: ProgressCallback | None,
) -> Iterator[tuple[Origin, ForecastResult]]:
    catalog = request.example_catalog
    value_count = request.targets.values.size + (catalog.panel.values.size if catalog else 0)
    value_count += len(request.targets) * request.horizon * len(DECILES)
    for batch in batched(tests, max(MAX_BATCH_VALUES // value_count, 1), strict=False):
        requests = [origin.request for origin in batch]
        yield from zip(batch, run_forecasts(predictor, requests, control=True, on_progress=on_progress), strict=True)


def _record_dated_trial(
    table: Table,
    origin: Origin,
    result: ForecastResult,
    output: OutputOptions,
    span_lengths: np.ndarray | None,
    seed: int,
    saved_models: dict[str, pd.DataFrame],
) -> Trial:
    history, horizon = origin.request.targets.drop_covariates(), origin.request.horizon
    # A series younger than its season is scaled by its changes over one step.
    lag = compute_seasonal_lags(history)[0]
    scales = np.where(history.lengths > lag, compute_naive_scales(history, lag), compute_naive_scales(history, 1))
    steps = _list_steps(origin, table.panel.gather_windows(origin.rows, origin.lengths, horizon), scales)

    index = pd.MultiIndex.from_frame(steps[["row", "length", "step"]])
    models = {name: frame.reindex(index).reset_index(drop=True) for name, frame in saved_models.items()}
    for name, frame in models.items():
        # All methods are scored on the same rows.
        steps["actual"] = steps["actual"].where(frame["predictions"].notna())
        deciles = frame.reindex(columns=list(map(str, DEFAULT_LEVELS))).to_numpy()
        mean = frame.get("mean", frame["predictions"]).to_numpy()
        columns = tabulate_deciles(deciles, mean, steps["actual"].to_numpy())
        models[name] = columns.assign(predictions=frame["predictions"], description=name)

    rows, last_positions = steps["row"].to_numpy(), steps["length"].to_numpy() - 1
    times = table.get_times_at(rows, last_positions + steps["step"].to_numpy())
    forecast = format_forecast(result.forecast, origin.request, output)
    frame = build_forecast_frame(table.ids.iloc[origin.rows], table.time_column, times, forecast)
    labels = frame.iloc[:, : frame.columns.get_loc("predictions")]
    labels = append_columns(labels, {"cutoff": table.get_times_at(rows, last_positions)})
    baselines = forecast_baselines(history, horizon, table)
    return replace(
        _record_trial(origin, result, steps, labels, baselines, output, span_lengths, seed), saved_models=models
    )


def _record_launch_trial(
    launches: ForecastRequest,
    origin: Origin,
    result: ForecastResult,
    output: OutputOptions,
    span_lengths: np.ndarray | None,
    seed: int,
) -> Trial:
    panel, rows, horizon = launches.targets.drop_covariates(), origin.rows, launches.horizon
    # A few first values give no scale, so the changes during the test count too.
    tested = panel.crop(rows, np.zeros_like(rows), np.minimum(origin.lengths + horizon, panel.lengths[rows]))
    # At age 0, a launch that no earlier launch resembles has no forecast.
    outcomes = np.where(np.isnan(result.forecast.mean), np.nan, panel.gather_windows(rows, origin.lengths, horizon))
    steps = _list_steps(origin, outcomes, compute_naive_scales(tested, 1))
    labels = pd.DataFrame({"series": np.array(launches.names, dtype=object)[steps["row"]], "age": steps["length"]})
    if origin.lengths.any():
        baselines = forecast_baselines(origin.request.targets.drop_covariates(), horizon, None)
    else:
        baselines = forecast_previous_launch(panel, rows, horizon)
    return _record_trial(origin, result, steps, labels, baselines, output, span_lengths, seed)


def _record_trial(
    origin: Origin,
    result: ForecastResult,
    steps: pd.DataFrame,
    labels: pd.DataFrame,
    baselines: Iterable[Baseline],
    output: OutputOptions,
    span_lengths: np.ndarray | None,
    seed: int,
) -> Trial:
    request, actual = origin.request, steps["actual"].to_numpy()
    assert result.control is not None
    control = format_forecast(result.control, request, replace(output, quantile_levels=DEFAULT_LEVELS))
    baseline_frames = {}
    for baseline in baselines:
        deciles = np.clip(np.maximum(baseline.deciles, request.floors[:, None, None]), *output.limits)
        descriptions = np.where(baseline.is_applicable, np.array(baseline.description, dtype=object), None)
        frame = tabulate_deciles(deciles, deciles[..., MEDIAN_INDEX], actual)
        baseline_frames[baseline.method] = frame.assign(description=np.repeat(descriptions, request.horizon))
    totals = None
    if span_lengths is not None:
        totals = _forecast_totals(request, result.forecast, output, span_lengths[origin.rows], actual, seed)
    forecast = _tabulate_forecast(format_forecast(result.forecast, request, output))
    control_frame = tabulate_deciles(control.quantiles, control.mean, actual)
    return Trial(steps, labels, forecast, control_frame, baseline_frames, {}, totals)


def _list_steps(origin: Origin, outcomes: np.ndarray, scales: np.ndarray) -> pd.DataFrame:
    series, offsets = np.divmod(np.arange(outcomes.size), outcomes.shape[1])
    columns = {"test": origin.test_index, "row": origin.rows[series], "length": origin.lengths[series]}
    dates = np.floor(origin.request.targets.ends[series]) + offsets
    return pd.DataFrame(
        columns | {"step": offsets + 1, "date": dates, "scale": scales[series], "actual": outcomes.ravel()}
    )


def _forecast_totals(
    request: ForecastRequest,
    forecast: Distribution,
    output: OutputOptions,
    span_lengths: np.ndarray,
    actual: np.ndarray,
    seed: int,
) -> pd.DataFrame:
    """Summarize the paths as `Paths.summary(over=...)` does, a few series at a time."""
    frames = []
    for rows in split_into_chunks(request, DEFAULT_PATHS):
        values, is_integer = sample_values(request.take(rows), forecast[rows], output, DEFAULT_PATHS, seed)
        values, first_steps = aggregate_spans(values, span_lengths[rows])
        totals = summarize_samples(values[:, None], output.levels, is_integer[first_steps // request.horizon])
        frames.append(_tabulate_forecast(totals))
    outcomes, first_steps = aggregate_spans(actual.reshape(-1, request.horizon), span_lengths)
    return pd.concat(frames).set_axis(first_steps).assign(actual=outcomes)


def _tabulate_forecast(forecast: Forecast) -> pd.DataFrame:
    quantiles = {str(level): forecast.quantiles[..., index].ravel() for index, level in enumerate(forecast.levels)}
    return pd.DataFrame({"predictions": forecast.median.ravel(), **quantiles, "mean": forecast.mean.ravel()})


def append_columns(frame: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    """A name that one of the table's own columns has gains an underscore."""
    return frame.assign(**{name + "_" * (name in frame): values for name, values in columns.items()})


def _read_saved_models(baseline: Any, table: Table) -> dict[str, pd.DataFrame]:
    """Index each model's forecasts by the table's row, the history length and the step."""
    saved = baseline if isinstance(baseline, SavedForecast) else read_saved_forecast(baseline, "baseline")
    rows = origins.locate_saved_rows(saved, table)
    index = pd.MultiIndex.from_frame(rows)
    return {
        "the given baseline" if name == "baseline" else name: frame.loc[rows.index].set_axis(index)
        for name, frame in saved.models.items()
    }


def _get_launch_span_lengths(launches: ForecastRequest, table: Table, over: int | str) -> np.ndarray | None:
    if over == 1:
        return None
    if isinstance(over, str) and not set(launches.names) <= set(table.names):
        raise ValueError(f"The launches in examples have no {over!r}. Give over a number of steps.")
    keys = get_series_keys(table).groupby(np.array(table.names, dtype=object)).first().reindex(launches.names)
    return get_span_lengths(keys, over, launches.horizon)


def _find_cutoff_errors(table: Table, cutoffs: list[Any], history_lengths: list[np.ndarray]) -> dict[str, str]:
    span = f"the table runs from {table.times.min()} to {table.times.max()}"
    return {
        str(cutoff): f"The cutoff {cutoff} needs values up to it and after it, but {span}."
        for cutoff, lengths in zip(cutoffs, history_lengths, strict=True)
        if not ((lengths > 0) & (lengths < table.panel.lengths)).any()
    }


def _to_list(values: Any) -> list[Any]:
    return list(values) if pd.api.types.is_list_like(values) else [] if values is None else [values]
