"""Summaries of more series than the memory can hold sample paths for: each is accumulated chunk by chunk."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import pandas as pd

from icf.core.distribution import Distribution
from icf.core.options import OutputOptions, SummaryOptions
from icf.io.table import Table
from icf.pipeline.forecast import format_forecast
from icf.pipeline.request import ForecastRequest
from icf.simulation.hierarchy import check_common_end, get_series_keys
from icf.simulation.paths import Paths, get_span_lengths
from icf.simulation.sampling import sample_path_chunks

# The index of a summary, and either some of its finished rows or the paths of some of its totals' summands.
type PartialSummary = tuple[int, pd.DataFrame | Paths]


def needs_paths(summary: SummaryOptions) -> bool:
    """False if the summary has a row for each series and step."""
    return summary.by is not None or summary.over != 1


def get_key_columns(summary: SummaryOptions) -> list[Hashable]:
    by = [summary.by] if isinstance(summary.by, str) else list(summary.by or ())
    return [*by, summary.over] if isinstance(summary.over, str) else [*by]


def check_summaries(table: Table, request: ForecastRequest, summaries: Sequence[SummaryOptions]) -> None:
    for summary in summaries:
        get_span_lengths(get_series_keys(table), summary.over, request.horizon)
        if summary.by is not None:
            check_common_end(table, request, summary.by)


def summarize_forecast(
    table: Table,
    request: ForecastRequest,
    forecast: Distribution,
    output: OutputOptions,
    summaries: Sequence[SummaryOptions],
    path_count: int,
    seed: int,
) -> list[PartialSummary]:
    """Return one partition's share of each summary. All summaries use the same paths."""
    sampled = {index: summary for index, summary in enumerate(summaries) if needs_paths(summary)}
    chunks = sample_path_chunks(table, request, forecast, output, path_count, seed) if sampled else ()
    partials = (
        (index, paths.summary(None, summary.over, summary.statistic) if summary.by is None else paths)
        for paths in chunks
        for index, summary in sampled.items()
    )
    return [
        (index, table.build_forecast_frame(format_forecast(forecast, request, output)))
        for index in range(len(summaries))
        if index not in sampled
    ] + list(_accumulate_totals(partials, summaries))


def finish_summaries(
    partials: Iterable[PartialSummary], summaries: Sequence[SummaryOptions]
) -> Iterator[tuple[int, pd.DataFrame]]:
    """Yield each summary's rows from the shares of all partitions. Totals come last, in the order of `summaries`."""
    for index, part in _accumulate_totals(partials, summaries):
        summary = summaries[index]
        yield index, part.summary(summary.by, summary.over, summary.statistic) if isinstance(part, Paths) else part


def _accumulate_totals(
    partials: Iterable[PartialSummary], summaries: Sequence[SummaryOptions]
) -> Iterator[PartialSummary]:
    totals: dict[int, Paths] = {}
    for index, part in partials:
        if not isinstance(part, Paths):
            yield index, part
            continue
        columns = get_key_columns(summaries[index])
        part = part.total(columns)
        totals[index] = Paths.concatenate([totals[index], part]).total(columns) if index in totals else part
    yield from totals.items()
