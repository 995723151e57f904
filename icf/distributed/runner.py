"""Running a task on each partition of a large Parquet table, with the results that the whole table would give."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from icf.core.options import ForecastOptions, ReadOptions
from icf.distributed.partition import Partition, PartitionStore, Source, convert_to_frame, read_head
from icf.forecaster import Forecaster
from icf.io.cells import format_list, format_series_names, resolve_columns
from icf.io.options import TableOptions
from icf.io.readers import ParquetTable
from icf.io.reshape import to_long_rows
from icf.io.schema import infer_schema
from icf.io.table import Table
from icf.pipeline.catalog import Catalog, sample_pool_rows
from icf.pipeline.demand import read_demand_table
from icf.pipeline.forecast import prepare_request
from icf.pipeline.launches import MAX_NEW_AGE
from icf.pipeline.reading import (
    DEFAULT_CONTEXT,
    ReadContext,
    build_table_options,
    format_ids,
    get_flag_column,
    read_catalog,
)
from icf.pipeline.request import ForecastRequest

type Task[Result] = Callable[[Forecaster, Table, ForecastRequest], Result]
type Executor = Callable[[Callable[[Forecaster, Partition], Any], Iterator[Partition]], Iterator[Any]]


def create_local_executor(forecaster: Forecaster) -> Executor:
    return lambda task, partitions: map(partial(task, forecaster), partitions)


@dataclass(frozen=True)
class RequestReader:
    """The arguments of `prepare_request`, but for the frame. `options.future_df` may be a `ParquetTable`."""

    horizon: int
    read_options: ReadOptions
    options: ForecastOptions
    lower: float | None = None
    context: ReadContext = DEFAULT_CONTEXT

    def read_examples(self, rows: pa.Table) -> tuple[Table, Catalog]:
        return read_catalog(convert_to_frame(rows), self.read_options, self.options, self.context)

    def read_partition(self, partition: Partition) -> tuple[Table, ForecastRequest]:
        """The pool supplies the examples that the whole table would, and its calendar."""
        pool, catalog = self.read_examples(partition.pool)
        options = self.options
        if isinstance(options.examples, str) and options.examples == "auto":
            options = replace(options, examples=catalog)
        if partition.plans is not None:
            options = replace(options, future_df=convert_to_frame(partition.plans))
        frame, context = convert_to_frame(partition.rows), replace(self.context, calendar=pool.calendar)
        return prepare_request(frame, self.horizon, self.read_options, options, lower=self.lower, context=context)

    def drop_plan_rows(self) -> RequestReader:
        """Keep only the plans' column names, since each partition carries its own rows."""
        plans = self.options.future_df
        plans = read_head(plans) if isinstance(plans, ParquetTable) else plans
        return replace(self, options=replace(self.options, future_df=None if plans is None else plans.head(0)))

    def build_table_options(self, head: pd.DataFrame) -> TableOptions:
        return build_table_options(head, self.read_options, self.drop_plan_rows().options, self.context)


@dataclass(frozen=True)
class PartitionedTable:
    store: PartitionStore
    reader: RequestReader
    series_count: int
    first_pool: Table  # it has the whole table's calendar and schema

    def map[Result](self, task: Task[Result], executor: Executor, progress: bool = False) -> Iterator[Result]:
        """Yield the task's result for each partition that has a series to forecast, in order."""
        has_results = has_like_targets = False
        with tqdm(total=len(self.store.ids), unit=" series", disable=not progress) as bar:
            for count, uses_like, results in executor(partial(_run_task, self.reader, task), iter(self.store)):
                bar.update(count)
                has_results |= bool(results)
                has_like_targets |= uses_like
                yield from results
        if not has_results:
            raise ValueError("No series has any values.")
        if self.reader.options.like and not has_like_targets:
            raise ValueError(
                f"like applies to no series, since none had its first sale in its last {MAX_NEW_AGE} steps. "
                "Name the series with --like NEW=ID,ID."
            )

    def iter_demand_tables(self) -> Iterator[Table]:
        """Yield each partition as it is read for scoring: without validation for a forecast."""
        for partition in self.store:
            frame = convert_to_frame(partition.rows)
            yield read_demand_table(frame, self.reader.build_table_options(frame), self.first_pool.calendar)


def _run_task[Result](
    reader: RequestReader, task: Task[Result], forecaster: Forecaster, partition: Partition
) -> tuple[int, bool, list[Result]]:
    table, request = reader.read_partition(partition)
    results = [task(forecaster, table, request)] if len(request.targets) else []
    return partition.series_count, bool(request.like), results


def find_partition_keys(source: Source, reader: RequestReader) -> tuple[list[Any], Any] | None:
    """Return the id columns and the group column, or None if rows cannot be split by series, as in a wide table."""
    head = read_head(source)
    rows = to_long_rows(head, reader.build_table_options(head))
    id_columns = [name for name in rows.roles.ids if name in source.schema.names]
    return (id_columns, rows.roles.group) if rows.is_splittable and id_columns else None


@contextmanager
def partition_table(
    source: Source, reader: RequestReader, partition_rows: int, seed: int
) -> Iterator[PartitionedTable]:
    if (keys := find_partition_keys(source, reader)) is None:
        raise ValueError("Only a long table with an id column can be processed in partitions.")
    with closing(PartitionStore(source, *keys, reader.horizon, partition_rows)) as store:
        head = read_head(source)
        flag_column = get_flag_column(head, reader.options.discontinued)
        analog_rows = _find_named_series(store.ids, reader.options, flag_column is not None)
        store.spill_rows(partial(sample_pool_rows, seed=seed))
        if reader.options.future_df is not None and reader.context.needs_plans:
            store.spill_plans(reader.options.future_df)

        # Flag columns are read as numeric covariates, whatever type the file gives them.
        flags: list[Any] = resolve_columns(head, reader.read_options.availability, "availability")
        flags += resolve_columns(head, flag_column, "discontinued")
        options = reader.build_table_options(head)
        if options.covariates != "all":
            options = replace(options, covariates=[*options.covariates, *flags])
        schema = infer_schema(store.iter_frames, options)
        schema = replace(schema, numeric_columns=list(dict.fromkeys([*schema.numeric_columns, *flags])))

        reader = replace(reader.drop_plan_rows(), context=replace(reader.context, schema=schema))
        first_pool = reader.read_examples(next(iter(store)).pool)[0]
        if analog_rows.size:
            analog_reader = replace(reader, context=replace(reader.context, calendar=first_pool.calendar))
            like_catalog = analog_reader.read_examples(store.read_series(analog_rows))[1]
            reader = replace(reader, context=replace(reader.context, like_catalog=like_catalog))
        yield PartitionedTable(store, reader, len(store.ids) * len(schema.roles.targets), first_pool)


def _find_named_series(ids: pd.DataFrame, options: ForecastOptions, has_flag_column: bool) -> np.ndarray:
    """Check the ids that `like` and `discontinued` apply to, which no partition can, and return the analogs' rows."""
    like = options.like if isinstance(options.like, Mapping) else {}
    required = {
        "like": format_ids(list(like)),
        "discontinued": [] if has_flag_column else format_ids(options.discontinued),
    }
    analogs = [name for names in (like.values() if like else [options.like]) for name in format_ids(names)]
    if not (analogs or any(required.values())):
        return np.empty(0, dtype=np.int64)
    names = pd.Index(format_series_names(ids))
    for option, requested in required.items():
        # With several targets, a series' name ends in that of its target.
        if unknown := [name for name in requested if name not in names and name.rpartition("/")[0] not in names]:
            raise ValueError(f"{option} names {format_list(unknown)}, but the table has no such series or column.")
    return np.flatnonzero(names.isin([*analogs, *(name.rpartition("/")[0] for name in analogs)]))
