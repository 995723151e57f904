"""`icf backtest`, `score`, `explain`, `encode` and `finetune`."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import pandas as pd

from icf.cli import inputs, outputs
from icf.cli.arguments import BacktestArguments, EncodeArguments, ExplainArguments, FinetuneArguments, ScoreArguments
from icf.core.files import check_writable
from icf.core.notes import emit_note
from icf.core.options import BacktestOptions, ForecastOptions, OutputOptions
from icf.distributed import partition, runner
from icf.evaluation import score
from icf.evaluation.backtest import Backtest, summarize_trials
from icf.evaluation.explain import explain_forecast
from icf.evaluation.saved_forecast import read_saved_forecast
from icf.evaluation.trials import Trials, run_trials
from icf.forecaster import Forecaster, finetune_request
from icf.io.readers import STREAM, read_file, translate_read_errors
from icf.io.table import Table
from icf.pipeline.reading import ReadContext, read_catalog
from icf.pipeline.request import ForecastRequest


def run_backtest_command(arguments: BacktestArguments) -> None:
    options, output = arguments.backtest_options, arguments.output_options
    key_columns = [options.over] if isinstance(options.over, str) else []
    context = ReadContext(needs_plans=False, key_columns=key_columns, empty_end="future")
    source = inputs.TableInput(arguments, context, output.lower)
    baseline = None if options.baseline is None else Path(options.baseline)
    source.check_files([arguments.output, arguments.forecasts, arguments.calibration], inputs=[baseline])
    if baseline:
        options = replace(options, baseline=read_saved_forecast(inputs.read_input(arguments, baseline), "baseline"))

    # Totals need all their series, and a replay of launches needs all earlier launches.
    hierarchy, like = arguments.forecast_options.hierarchy, arguments.forecast_options.like
    flags = {"--hierarchy": hierarchy, "--ages": options.ages, "--like": like}
    flags["--align age"] = arguments.forecast_options.align == "age"
    with source.open_partitions([flag for flag, value in flags.items() if value]) as partitioned:
        task = partial(_run_trials, options, output, hierarchy, partitioned is None)
        if partitioned is None:
            table, request = source.read_request(arguments.horizon)
            trials = [task(inputs.load_forecaster(arguments), table, request)]
        else:
            executor, table = inputs.create_executor(arguments), partitioned.first_pool
            trials = list(partitioned.map(task, executor, inputs.shows_progress(arguments)))
    result = summarize_trials(trials, table, options, output, hierarchy)
    tables = [
        (arguments.output, result.by_series.join(result.accuracy).reset_index()),
        (arguments.forecasts, result.forecasts if result.totals is None else result.totals),
        (arguments.calibration, result.calibration),
    ]
    _write_result(result, tables)


def _run_trials(
    options: BacktestOptions,
    output: OutputOptions,
    hierarchy: Sequence[Hashable],
    allow_launches: bool,
    forecaster: Forecaster,
    table: Table,
    request: ForecastRequest,
) -> Trials:
    # Each test forecasts with and without examples.
    with forecaster.track_progress(request, rounds=2 * (options.origins or 3)) as bar:
        return run_trials(
            forecaster.predictor,
            table,
            request,
            options,
            output,
            hierarchy=hierarchy,
            allow_launches=allow_launches,
            on_progress=bar.update,
        )


def run_score_command(arguments: ScoreArguments) -> None:
    saved_files = [arguments.forecast, arguments.against]
    inputs.check_file_options(arguments, arguments.actuals)
    outputs.check_outputs([arguments.actuals, *saved_files], [arguments.output, arguments.calibration])
    forecast, against = (path and _read_saved_forecast(path) for path in saved_files)
    over, levels = arguments.over, arguments.quantile_levels or None
    result, series_count = None, None
    if source := inputs.open_large_source(arguments.actuals, arguments.read_options):
        columns = source.schema.names
        forecasts = score.read_forecasts(forecast, against, columns)
        options = score.infer_read_options(
            forecasts[0], columns, inputs.join_column_names(arguments.read_options, columns)
        )
        reader = runner.RequestReader(1, options, ForecastOptions(), context=ReadContext(keep_keys=True))
        if runner.find_partition_keys(source, reader):
            with runner.partition_table(source, reader, partition.PARTITION_ROWS, seed=0) as actuals:
                result = score.score_tables(forecasts, actuals.iter_demand_tables(), over, levels)
                series_count = actuals.series_count
    if result is None:
        frame = inputs.read_input(arguments, arguments.actuals, arguments.sheet)
        options = inputs.join_column_names(arguments.read_options, frame.columns)
        result = score.score(forecast, frame, against, over=over, quantile_levels=levels, **vars(options))
    inputs.print_description(arguments, result.actuals, series_count)
    _write_result(
        result, [(arguments.output, result.by_series.reset_index()), (arguments.calibration, result.calibration)]
    )


def _read_saved_forecast(path: Path) -> pd.DataFrame:
    """A workbook from `icf forecast` has a layout of its own."""
    from icf.reporting.workbook import read_forecast  # slow to import

    with translate_read_errors(path):
        frame = read_forecast(path) if outputs.is_workbook(path) else None
    return read_file(path) if frame is None else frame


def _write_result(result: Backtest | score.Score, tables: Sequence[tuple[Path | None, pd.DataFrame]]) -> None:
    """Print the result, to standard error if one of the tables takes standard output."""
    writers = {path: outputs.create_table_writer([frame], path) for path, frame in tables if path}
    outputs.write_outputs(writers)
    click.echo(result, err=STREAM in writers)


def run_explain_command(arguments: ExplainArguments) -> None:
    outputs.check_suffix(arguments.plot, "--plot", outputs.FIGURE_SUFFIXES)
    source = inputs.TableInput(arguments, ReadContext(empty_end="future"), arguments.output_options.lower)
    source.check_files(others=[arguments.plot])
    table, request = source.read_request(arguments.horizon)
    row, top = table.find_series(arguments.explain_options.item), arguments.explain_options.top
    explanation = explain_forecast(inputs.load_forecaster(arguments).predictor, table, request, row, top)
    if arguments.plot:
        outputs.write_outputs({arguments.plot: explanation.plot().savefig})
    click.echo(explanation)


def run_encode_command(arguments: EncodeArguments) -> None:
    if arguments.output.suffix != inputs.CATALOG_SUFFIX:
        raise ValueError(f"The name for --output must end in {inputs.CATALOG_SUFFIX}, unlike {arguments.output}.")
    source = inputs.TableInput(arguments, ReadContext(needs_plans=False, empty_end="future"))
    source.check_files(others=[arguments.output])
    table, catalog = read_catalog(*source.read_frame(), source.context)
    inputs.print_description(arguments, table)
    catalog.save(arguments.output)
    if arguments.horizon is not None:
        emit_note("--horizon is not needed, since a catalog serves any horizon.")


def run_finetune_command(arguments: FinetuneArguments) -> None:
    directory, horizon = arguments.output, arguments.horizon
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory} is already in use. Choose a new or empty directory.")
    check_writable(
        next(path for path in (directory / "icf.json", directory, *directory.parents) if path.parent.exists())
    )
    source = inputs.TableInput(arguments, ReadContext(needs_plans=False, empty_end="future"))
    source.check_files()
    _, request = source.read_request(horizon)
    checkpoint, seed = inputs.load_checkpoint(arguments), arguments.model_options.seed
    result = finetune_request(checkpoint, request, arguments.finetune_options, seed, inputs.shows_progress(arguments))
    result.checkpoint.save(directory)
    outcome = "did not fall, so the weights are unchanged"
    if result.mase_after < result.mase_before:
        outcome = f"fell from {result.mase_before:.3f} to {result.mase_after:.3f}"
    click.echo(f"After {result.steps} steps, the MASE on held-out data {outcome}. Use --model {directory}", err=True)
