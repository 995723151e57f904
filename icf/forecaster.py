"""The public API. Each method names its arguments, collects them into typed options, and runs the forecast path."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from tqdm import tqdm

from icf.core.forecast import Forecast
from icf.core.notes import emit_note
from icf.core.options import (
    DEFAULT_LEVELS,
    DEFAULT_PATHS,
    ID,
    TARGET,
    TIME,
    Aggregate,
    Align,
    BacktestOptions,
    Columns,
    DecimalMark,
    ExplainOptions,
    FinetuneMethod,
    FinetuneOptions,
    ForecastOptions,
    Like,
    Missing,
    ModelOptions,
    OutputOptions,
    Precision,
    ReadOptions,
    Season,
    SimulationOptions,
    Totals,
    check_bool,
    check_horizon,
)
from icf.evaluation.backtest import Backtest, run_backtest
from icf.evaluation.explain import Explanation, explain_forecast
from icf.io.arrays import is_one_series
from icf.io.table import Table
from icf.model.checkpoint import Checkpoint, Size
from icf.pipeline.catalog import Catalog
from icf.pipeline.effects import compute_adjusted_targets
from icf.pipeline.forecast import format_forecast, prepare_request, run_forecast
from icf.pipeline.reading import (
    DEFAULT_CONTEXT,
    ReadContext,
    convert_to_input_type,
    is_frame,
    read_alternative_plan,
    read_array_catalog,
    read_array_request,
    read_catalog,
)
from icf.pipeline.request import ForecastRequest
from icf.pipeline.validation import validate_request
from icf.predictor import load_predictor
from icf.simulation.paths import Paths
from icf.simulation.reconciliation import reconcile_forecast
from icf.simulation.sampling import simulate_paths
from icf.training.finetune import STEPS, FinetuneResult, finetune

DEFAULT_FINETUNE_SECONDS = 120


class Forecaster:
    """A few-shot forecaster. Create one with `from_pretrained`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: str | torch.device | None = None,
        precision: Precision | None = None,
        max_examples: int | None = None,
        seed: int = 0,
        progress: bool = False,
        device_map: str | torch.device | None = None,
    ) -> None:
        """
        Args:
            device: by default CUDA when present, else the CPU.
            precision: of the matrix products; by default the fastest on this hardware.
            max_examples: how many windows of related series, and how many of those series, a forecast may use.
            seed: for the sampling of those windows.
            progress: show a bar on standard error when a call takes more than a second.
            device_map: Chronos-2's name for `device`.
        """
        check_bool("progress", progress)
        if device is not None and device_map is not None:
            raise ValueError("device_map is another name for device. Pass only one of the two.")
        if device_map not in (None, "auto"):
            device = device_map
        self.options = ModelOptions(device=device, precision=precision, max_examples=max_examples, seed=seed)
        self.predictor = load_predictor(checkpoint, device, precision, max_examples, seed)
        self.checkpoint, self.precision = self.predictor.checkpoint, self.predictor.precision
        self.progress = progress

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed weights cannot be pickled, so each worker builds its own.
        return self._bind_options(self.checkpoint), ()

    def _bind_options(self, checkpoint: Checkpoint) -> partial[Self]:
        return partial(type(self), checkpoint, progress=self.progress, **vars(self.options))

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path | None = None,
        *,
        size: Size = "full",
        device: str | torch.device | None = None,
        precision: Precision | None = None,
        max_examples: int | None = None,
        seed: int = 0,
        progress: bool = False,
        device_map: str | torch.device | None = None,
    ) -> Self:
        """Load the default checkpoint, a saved directory, or the base model by its hub name or directory.

        With size="small", the base model is left out and nothing is downloaded.
        """
        return cls(
            Checkpoint.load(source, size),
            device=device,
            precision=precision,
            max_examples=max_examples,
            seed=seed,
            progress=progress,
            device_map=device_map,
        )

    def save_pretrained(self, folder: str | Path) -> None:
        """Save what differs from the base model, as safetensors and JSON."""
        self.checkpoint.save(folder)

    def predict(
        self,
        history: Any,
        prediction_length: int,
        examples: Any = (),
        season: Season = None,
        *,
        align: Align = "calendar",
        keep_outliers: bool = False,
        quantile_levels: Sequence[float] = DEFAULT_LEVELS,
        lower: float | None = None,
        upper: float | None = None,
        whole_numbers: bool = False,
    ) -> Forecast:
        """Forecast one history, or each of a list. NaN marks a missing value.

        Args:
            examples: related series, assumed to end where the history does, (history, outcome)
                pairs, or a `Catalog`. By default a history learns only from its own past. "auto"
                lets a list of histories learn from each other, and None is zero-shot.
            season: steps in a cycle, or a short and a long one such as (7, 365.25).
        """
        output = OutputOptions.from_arguments(locals())
        request = read_array_request(history, prediction_length, ForecastOptions.from_arguments(locals()))
        request = validate_request(replace(request, lower=lower), keep_outliers)
        with self.track_progress(request) as bar:
            result = run_forecast(self.predictor, request, on_progress=bar.update)
        forecast = format_forecast(result.forecast, request, output)
        return forecast[0] if is_one_series(history) else forecast

    def predict_df(
        self,
        df: Any,
        prediction_length: int,
        *,
        examples: Any = "auto",
        future_df: Any = None,
        covariates: Columns = (),
        holidays: Any = None,
        hierarchy: Columns = (),
        group_column: str | None = None,
        season: Season = None,
        align: Align = "calendar",
        like: Like = (),
        discontinued: str | Sequence[Any] = (),
        keep_outliers: bool = False,
        quantile_levels: Sequence[float] = DEFAULT_LEVELS,
        lower: float | None = None,
        upper: float | None = None,
        whole_numbers: bool = False,
        cross_learning: bool | None = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
        batch_size: int | None = None,
        validate_inputs: bool = True,
    ) -> Any:
        """Forecast every series of a long or wide pandas or polars frame.

        Returns the id and time columns, `predictions` (the median), a column for each level, and `mean`.

        Args:
            examples: "auto" for the other series in `df`, another frame or a `Catalog` for those
                series only, or None for zero-shot.
            future_df: plans for the steps ahead. Its columns are known ahead, and all other extra
                columns of `df` are then used as past-only or static ones.
            covariates: past-only and static columns.
            holidays: a country such as "DE" or "DE-BY", a column of such codes, or a frame of events.
            hierarchy: columns from the top down, whose totals the forecasts are made to agree with.
            group_column: series learn only from their own group.
            season: steps in a cycle, or a short and a long one. By default it follows from the dates.
            align: match examples by "calendar", or by "age" since each one's first sale.
            like: the series that new products should resemble; a dict names them for each product.
            discontinued: ids, or a flag column, of the series to forecast as zero.
            keep_outliers: keep implausible values, which are otherwise left out with a note.
            lower: a bound on every output, which replaces the floor at zero of a nonnegative history.
            availability: a column that is 0 or False where sales were not demand.
            cross_learning: Chronos-2's argument; False is `examples=None`. Its `batch_size` and
                `validate_inputs` are accepted and have no effect.
        """
        output = OutputOptions.from_arguments(locals())
        table, request = _prepare_request(df, prediction_length, locals())
        with self.track_progress(request) as bar:
            forecast = run_forecast(self.predictor, request, on_progress=bar.update).forecast
        forecast = reconcile_forecast(self.predictor, table, request, forecast, hierarchy)
        return convert_to_input_type(table.build_forecast_frame(format_forecast(forecast, request, output)), df)

    def simulate(
        self,
        df: Any,
        prediction_length: int,
        *,
        paths: int = DEFAULT_PATHS,
        examples: Any = "auto",
        future_df: Any = None,
        covariates: Columns = (),
        holidays: Any = None,
        hierarchy: Columns = (),
        group_column: str | None = None,
        season: Season = None,
        align: Align = "calendar",
        like: Like = (),
        discontinued: str | Sequence[Any] = (),
        keep_outliers: bool = False,
        quantile_levels: Sequence[float] = DEFAULT_LEVELS,
        lower: float | None = None,
        upper: float | None = None,
        whole_numbers: bool = False,
        cross_learning: bool | None = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Paths:
        """Sample paths, for totals over series and over time. The other arguments are those of `predict_df`."""
        output, path_count = OutputOptions.from_arguments(locals()), SimulationOptions(paths=paths).paths
        table, request = _prepare_request(df, prediction_length, locals(), ReadContext(keep_keys=True))
        with self.track_progress(request) as bar:
            result = simulate_paths(
                self.predictor, table, request, output, hierarchy=hierarchy, paths=path_count, on_progress=bar.update
            )
        return replace(result, convert=partial(convert_to_input_type, df=df))

    def compare_plans(
        self,
        df: Any,
        prediction_length: int,
        plans: Mapping[Hashable, Any],
        *,
        examples: Any = "auto",
        covariates: Columns = (),
        holidays: Any = None,
        group_column: str | None = None,
        season: Season = None,
        align: Align = "calendar",
        like: Like = (),
        discontinued: str | Sequence[Any] = (),
        keep_outliers: bool = False,
        quantile_levels: Sequence[float] = DEFAULT_LEVELS,
        lower: float | None = None,
        upper: float | None = None,
        whole_numbers: bool = False,
        cross_learning: bool | None = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Any:
        """`predict_df` under each of several named `future_df`s, from one fit. A first column `plan` has the name."""
        if not isinstance(plans, Mapping) or not plans or not all(map(is_frame, plans.values())):
            raise ValueError("plans must be a dict of frames by name, such as {'as now': ..., 'price cut': ...}.")
        output, (first_plan, *other_plans) = OutputOptions.from_arguments(locals()), plans.values()
        table, request = _prepare_request(df, prediction_length, locals() | {"future_df": first_plan})
        if "plan" in (*table.ids, table.time_column):
            raise ValueError("The comparison needs the column name 'plan'. Rename that column.")
        alternatives = [read_alternative_plan(table, request, plan) for plan in other_plans]
        with self.track_progress(request) as bar:
            result = run_forecast(self.predictor, request, plans=alternatives, on_progress=bar.update)
        forecasts = [format_forecast(each, request, output) for each in (result.forecast, *result.alternatives)]
        frame = pd.concat(map(table.build_forecast_frame, forecasts), ignore_index=True)
        frame.insert(0, "plan", pd.Index(list(plans), tupleize_cols=False).repeat(len(frame) // len(plans)))
        return convert_to_input_type(frame, df)

    def backtest(
        self,
        df: Any,
        prediction_length: int,
        origins: int | None = None,
        *,
        cutoffs: Any = (),
        ages: int | Sequence[int] = (),
        over: int | str = 1,
        baseline: Any = None,
        examples: Any = "auto",
        future_df: Any = None,
        covariates: Columns = (),
        known: Columns = (),
        holidays: Any = None,
        hierarchy: Columns = (),
        group_column: str | None = None,
        season: Season = None,
        align: Align = "calendar",
        like: Like = (),
        discontinued: str | Sequence[Any] = (),
        keep_outliers: bool = False,
        quantile_levels: Sequence[float] = DEFAULT_LEVELS,
        lower: float | None = None,
        upper: float | None = None,
        whole_numbers: bool = False,
        cross_learning: bool | None = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Backtest:
        """Test the forecast on the frame's own past. The other arguments are those of `predict_df`.

        Args:
            origins: the number of tests, one horizon apart; 3 by default.
            cutoffs: the last times that the tests may know, in place of `origins`.
            ages: replay past launches so many steps after their first sale. Age 0 tests `like`.
            over: check the quantiles of totals over so many steps, or over each series' value in this column.
            baseline: another model's cross-validation frame, to compare with.
            known: columns that are known ahead. `future_df` also names them, and its rows are not read.
        """
        options, output = BacktestOptions.from_arguments(locals()), OutputOptions.from_arguments(locals())
        context = ReadContext(needs_plans=False, key_columns=[over] if isinstance(over, str) else [])
        table, request = _prepare_request(df, prediction_length, locals(), context)
        # Each test forecasts with and without examples.
        with self.track_progress(request, rounds=2 * (origins or 3)) as bar:
            return run_backtest(
                self.predictor, table, request, options, output, hierarchy=hierarchy, on_progress=bar.update
            )

    def explain(
        self,
        df: Any,
        prediction_length: int,
        item: Any = None,
        top: int = 5,
        *,
        examples: Any = "auto",
        future_df: Any = None,
        covariates: Columns = (),
        holidays: Any = None,
        group_column: str | None = None,
        season: Season = None,
        align: Align = "calendar",
        like: Like = (),
        discontinued: str | Sequence[Any] = (),
        keep_outliers: bool = False,
        lower: float | None = None,
        cross_learning: bool | None = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Explanation:
        """Explain the forecast of the series `item`, naming the `top` related series that moved it most."""
        options = ExplainOptions(item=item, top=top)
        table, request = _prepare_request(df, prediction_length, locals())
        return explain_forecast(self.predictor, table, request, table.find_series(item), options.top)

    def encode(
        self,
        examples: Any,
        prediction_length: int,
        *,
        future_df: Any = None,
        covariates: Columns = (),
        known: Columns = (),
        holidays: Any = None,
        group_column: str | None = None,
        season: Season = None,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Catalog:
        """Read a frame or a list of related series once, for use as `examples` at any horizon."""
        check_horizon(prediction_length)
        read_options, options = ReadOptions.from_arguments(locals()), ForecastOptions.from_arguments(locals())
        if is_frame(examples):
            return read_catalog(examples, read_options, options)[1]
        frame_arguments = (future_df, covariates or None, known or None, holidays, group_column)
        if read_options != ReadOptions() or any(argument is not None for argument in frame_arguments):
            raise ValueError("For a list of arrays, encode takes only season. The other arguments need a frame.")
        return read_array_catalog(examples, options)

    def finetune(
        self,
        df: Any,
        prediction_length: int,
        *,
        method: FinetuneMethod = "lora",
        steps: int | None = None,
        seconds: float | None = None,
        future_df: Any = None,
        covariates: Columns = (),
        known: Columns = (),
        holidays: Any = None,
        season: Season = None,
        keep_outliers: bool = False,
        id_column: Columns = ID,
        timestamp_column: Columns = TIME,
        target: Columns = TARGET,
        freq: str | None = None,
        missing: Missing | None = None,
        aggregate: Aggregate | None = None,
        totals: Totals | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        availability: str | None = None,
    ) -> Self:
        """Return a new forecaster, trained on `df` without the effects of its covariates. This one is unchanged.

        Args:
            method: which weights to train.
            steps: the maximum number of optimizer steps.
            seconds: the time limit; 120 by default, or none if `steps` is given.
            known: columns that are known ahead. `future_df` also names them, and its rows are not read.
        """
        options = FinetuneOptions.from_arguments(locals())
        _, request = _prepare_request(df, prediction_length, locals(), ReadContext(needs_plans=False))
        tuned = finetune_request(self.checkpoint, request, options, self.options.seed, self.progress)
        return self._bind_options(tuned.checkpoint)()

    def track_progress(self, request: ForecastRequest, rounds: int = 1) -> tqdm:
        """Return a progress bar for `rounds` forecasts of each target, after a note if the model ignores examples."""
        if request.catalog and len(request.catalog.panel) and not self.predictor.uses_examples:
            emit_note("The base model cannot use examples. Load icf's own checkpoint for that.")
        return tqdm(total=len(request.targets) * rounds, unit=" series", delay=1, disable=not self.progress)


def finetune_request(
    checkpoint: Checkpoint, request: ForecastRequest, options: FinetuneOptions, seed: int, progress: bool
) -> FinetuneResult:
    """Train on the request's targets as the model sees them in a forecast: without covariate and calendar effects."""
    panel = compute_adjusted_targets(replace(request, catalog=None, targets_are_examples=True), seed)
    seconds = options.seconds or (None if options.steps else DEFAULT_FINETUNE_SECONDS)
    return finetune(checkpoint, panel, request.horizon, options.method, seconds, options.steps or STEPS, progress)


def _prepare_request(
    df: Any, horizon: int, arguments: Mapping[str, Any], context: ReadContext = DEFAULT_CONTEXT
) -> tuple[Table, ForecastRequest]:
    """Collect a method's `arguments` into typed options, then read and validate `df`."""
    read_options, options = ReadOptions.from_arguments(arguments), ForecastOptions.from_arguments(arguments)
    if (cross_learning := arguments.get("cross_learning")) is not None:
        check_bool("cross_learning", cross_learning)
        # False conflicts with explicit examples, and True with none.
        if options.examples is None if cross_learning else not isinstance(options.examples, str | None):
            raise ValueError(f"cross_learning={cross_learning} contradicts examples. Pass only one of the two.")
        options = options if cross_learning else replace(options, examples=None)
    lower = OutputOptions.from_arguments(arguments).lower
    return prepare_request(df, horizon, read_options, options, lower=lower, context=context)
