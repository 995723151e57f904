"""`icf forecast`: the series, their totals and the lead-time totals, from one run on a whole or partitioned table."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd

from icf.cli import outputs
from icf.cli.arguments import ForecastArguments
from icf.cli.inputs import TableInput, create_executor, load_forecaster, shows_progress
from icf.core.options import SummaryOptions
from icf.distributed import totals
from icf.distributed.spill import SpillFile
from icf.forecaster import Forecaster
from icf.io.table import Table
from icf.pipeline.forecast import run_forecast
from icf.pipeline.reading import ReadContext
from icf.pipeline.request import ForecastRequest
from icf.simulation.hierarchy import Level, build_levels, check_common_end, get_series_keys
from icf.simulation.reconciliation import reconcile_forecast

LEVEL_COLUMN = "level"


def run_forecast_command(arguments: ForecastArguments) -> None:
    outputs.check_suffix(arguments.plot, "--plot", outputs.FIGURE_SUFFIXES)
    outputs.check_suffix(arguments.report, "--report", outputs.REPORT_SUFFIXES)
    context = ReadContext(key_columns=totals.get_key_columns(arguments.summary_options), empty_end="future")
    source = TableInput(arguments, context, arguments.output_options.lower)
    tables = [arguments.output, arguments.totals_output, arguments.lead_time_output]
    source.check_files(tables, [arguments.plot, arguments.report])
    flags = {
        "--plot": arguments.plot,
        "--report": arguments.report,
        "--hierarchy": arguments.forecast_options.hierarchy,
    }
    with source.open_partitions([flag for flag, value in flags.items() if value]) as partitioned:
        if partitioned is None:
            return _forecast_whole_table(arguments, *source.read_request(arguments.horizon))
        paths, summaries = _assign_summaries(arguments, [])
        _check_row_counts(paths, summaries, partitioned.series_count, arguments.horizon)
        task = partial(_forecast_partition, arguments, summaries)
        results = partitioned.map(task, create_executor(arguments), shows_progress(arguments))
        _write_summaries(paths, summaries, chain.from_iterable(results), [], {})


def _assign_summaries(arguments: ForecastArguments, levels: Sequence[Level]) -> tuple[list[Path], list[SummaryOptions]]:
    """Pair each output with its summary. A separate output for --by or --over takes that option from the others."""
    requested = shared = arguments.summary_options
    if arguments.totals_output:
        shared = replace(shared, by=None)
    if arguments.lead_time_output:
        shared = replace(shared, over=1, statistic="sum")
    pairs = [(arguments.output, shared)]
    if arguments.lead_time_output:
        pairs.append((arguments.lead_time_output, replace(requested, by=shared.by)))
    if arguments.totals_output:
        totals_by_level = [replace(shared, by=level) for level in levels] or [replace(shared, by=requested.by)]
        pairs += [(arguments.totals_output, summary) for summary in totals_by_level]
    return [path for path, _ in pairs], [summary for _, summary in pairs]


def _check_row_counts(paths: list[Path], summaries: list[SummaryOptions], series_count: int, horizon: int) -> None:
    for path, summary in zip(paths, summaries, strict=True):
        if outputs.is_workbook(path) and summary.by is None:
            from icf.reporting.workbook import check_row_count  # slow to import

            check_row_count(series_count * (1 if isinstance(summary.over, str) else horizon // max(summary.over, 1)))


def _forecast_partition(
    arguments: ForecastArguments,
    summaries: Sequence[SummaryOptions],
    forecaster: Forecaster,
    table: Table,
    request: ForecastRequest,
) -> list[totals.PartialSummary]:
    totals.check_summaries(table, request, summaries)
    with forecaster.track_progress(request) as bar:
        forecast = run_forecast(forecaster.predictor, request, on_progress=bar.update).forecast
    path_count, seed = arguments.simulation_options.paths, arguments.model_options.seed
    return totals.summarize_forecast(table, request, forecast, arguments.output_options, summaries, path_count, seed)


def _forecast_whole_table(arguments: ForecastArguments, table: Table, request: ForecastRequest) -> None:
    hierarchy, keys, levels = arguments.forecast_options.hierarchy, get_series_keys(table), []
    if hierarchy:
        check_common_end(table, request)
    if arguments.totals_output and arguments.summary_options.by is None:
        levels = build_levels(keys, hierarchy)
        if LEVEL_COLUMN in (table.time_column, *chain(*levels)):
            raise ValueError(f"--totals-output needs the column name {LEVEL_COLUMN!r}. Rename that column.")
    paths, summaries = _assign_summaries(arguments, levels)
    totals.check_summaries(table, request, summaries)
    _check_row_counts(paths, summaries, len(keys), request.horizon)
    writes_workbook = outputs.is_workbook(arguments.output) and not totals.needs_paths(summaries[0])
    if presents := bool(arguments.plot or arguments.report or writes_workbook):
        from icf.cli.presentation import Presentation  # slow to import

        presentation = Presentation(arguments, table, request, writes_workbook)

    forecaster = load_forecaster(arguments)
    with forecaster.track_progress(request, rounds=1 + presents) as bar:
        result = run_forecast(forecaster.predictor, request, control=presents, on_progress=bar.update)
    forecast = reconcile_forecast(forecaster.predictor, table, request, result.forecast, hierarchy)
    path_count, seed = arguments.simulation_options.paths, arguments.model_options.seed
    partials = totals.summarize_forecast(
        table, request, forecast, arguments.output_options, summaries, path_count, seed
    )
    writers = presentation.create_writers(forecaster, replace(result, forecast=forecast)) if presents else {}
    _write_summaries(paths, summaries, partials, levels, writers)


def _write_summaries(
    paths: list[Path],
    summaries: list[SummaryOptions],
    partials: Iterable[totals.PartialSummary],
    levels: Sequence[Level],
    other_writers: dict[Path, outputs.Writer],
) -> None:
    """With `levels`, the last of `paths` gets a summary for each of them."""
    with closing(SpillFile()) as spill:
        for index, frame in totals.finish_summaries(partials, summaries):
            spill.append(paths[index], frame)
        frames: dict[Path, Iterable[pd.DataFrame]] = {path: spill.iter_values(path) for path in paths}
        if levels:
            frames[paths[-1]] = [_stack_levels(frames[paths[-1]], levels)]
        writers = {path: outputs.create_table_writer(each, path) for path, each in frames.items()}
        outputs.write_outputs(writers | other_writers)


def _stack_levels(frames: Iterable[pd.DataFrame], levels: Sequence[Level]) -> pd.DataFrame:
    """A column is empty in the rows of a level that sums over it."""
    labeled = [
        # Nullable types keep integer keys from becoming floats.
        frame.assign(**{LEVEL_COLUMN: "/".join(map(str, level)) or "total"}).astype(
            frame[list(level)].convert_dtypes().dtypes.to_dict()
        )
        for frame, level in zip(frames, levels, strict=True)
    ]
    stacked = pd.concat(labeled, ignore_index=True)
    return stacked[list(dict.fromkeys([LEVEL_COLUMN, *chain(*levels), *stacked.columns]))]
