"""What a command reads. Inputs are read and checked before the model loads, so that errors come quickly."""

import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
import pandas as pd

from icf.cli.arguments import DistributedArguments, FileArguments, ModelArguments, TableArguments
from icf.cli.outputs import OptionalPaths, check_outputs
from icf.cli.parser import split_list
from icf.core.options import ForecastOptions, ReadOptions
from icf.distributed import partition, runner
from icf.distributed.ray_executor import LOCAL, RayExecutor, import_ray
from icf.forecaster import Forecaster
from icf.io import readers
from icf.io.table import Table
from icf.model.checkpoint import Checkpoint
from icf.pipeline.catalog import Catalog
from icf.pipeline.forecast import prepare_request
from icf.pipeline.reading import ReadContext
from icf.pipeline.request import ForecastRequest

CATALOG_SUFFIX = ".safetensors"
TEXT_FORMATS = readers.DELIMITED + readers.JSON
RAY_PARTITION_DIVISOR = 4  # smaller partitions balance the workers' load


def check_file_options(arguments: FileArguments, main: Path, others: Iterable[Path | None] = ()) -> None:
    """Refuse --sheet unless it applies to `main`, and --encoding unless it applies to any of the files."""
    file, named_sheet = readers.split_sheet(main)
    if arguments.sheet is not None and (named_sheet or readers.get_file_format(file) not in readers.WORKBOOKS):
        raise ValueError(f"--sheet has no effect, since {main} {'names a sheet' if named_sheet else 'is no workbook'}.")
    files = [readers.split_sheet(path)[0] for path in (main, *others) if path]
    has_text = any(readers.get_file_format(path) in TEXT_FORMATS and not readers.is_parquet(path) for path in files)
    if arguments.encoding is not None and not has_text:
        raise ValueError("--encoding has no effect, since no input is a text file.")


def read_input(arguments: FileArguments, path: Path, sheet: str | None = None) -> pd.DataFrame:
    return readers.read_file(path, sheet, "utf-8-sig" if arguments.encoding is None else arguments.encoding)


def open_parquet(path: Path) -> readers.ParquetTable:
    with readers.translate_read_errors(path):
        return readers.ParquetTable(path)


def open_large_source(path: Path, options: ReadOptions, is_any_size: bool = False) -> partition.Source | None:
    """Return None unless `path` is Parquet with more values than one partition holds."""
    stored = open_parquet(path) if readers.is_parquet(path) else None
    if stored and (is_any_size or stored.values > partition.PARTITION_ROWS):
        return partition.open_long_source(stored, options.freq, options.day_first)
    return None


def join_column_names(options: ReadOptions, columns: Iterable[Hashable]) -> ReadOptions:
    """Undo the splitting of a value that is one column's name, such as `Sales, EUR`."""
    names = {tuple(split_list(str(name).lower())): name for name in columns if "," in str(name)}
    changes: dict[str, Any] = {
        option: names[key]
        for option, parts in vars(options).items()
        if isinstance(parts, tuple) and (key := tuple(part.lower() for part in parts)) in names
    }
    return replace(options, **changes)


def print_description(arguments: FileArguments, table: Table, series_count: int | None = None) -> None:
    if not arguments.quiet:
        click.echo(f"Read {table.describe(series_count)}", err=True)


def shows_progress(arguments: FileArguments) -> bool:
    return not arguments.quiet and sys.stderr.isatty()


def load_checkpoint(arguments: ModelArguments) -> Checkpoint:
    return Checkpoint.load(arguments.model, arguments.size)


def load_forecaster(arguments: ModelArguments) -> Forecaster:
    return Forecaster(load_checkpoint(arguments), progress=shows_progress(arguments), **vars(arguments.model_options))


def create_executor(arguments: DistributedArguments) -> runner.Executor:
    load = partial(Forecaster, load_checkpoint(arguments), **vars(arguments.model_options))
    if arguments.worker_count:
        return RayExecutor(load, arguments.worker_count, arguments.ray_address or LOCAL)
    return runner.create_local_executor(load())


@dataclass(frozen=True)
class TableInput:
    """FILE, and the files that its forecast options name."""

    arguments: TableArguments
    context: ReadContext
    lower: float | None = None

    def check_files(self, tables: OptionalPaths = (), others: OptionalPaths = (), inputs: OptionalPaths = ()) -> None:
        """`tables` and `others` are the outputs, and `inputs` any further files that the command reads."""
        inputs = [*self._paths.values(), *inputs]
        check_file_options(self.arguments, self.arguments.file, inputs)
        check_outputs([self.arguments.file, *inputs], tables, others)

    def read_frame(self) -> tuple[pd.DataFrame, ReadOptions, ForecastOptions]:
        frame = read_input(self.arguments, self.arguments.file, self.arguments.sheet)
        return frame, join_column_names(self.arguments.read_options, frame.columns), self._load_options()

    def read_request(self, horizon: int) -> tuple[Table, ForecastRequest]:
        frame, read_options, options = self.read_frame()
        table, request = prepare_request(frame, horizon, read_options, options, lower=self.lower, context=self.context)
        print_description(self.arguments, table)
        return table, request

    @contextmanager
    def open_partitions(self, whole_table_flags: list[str]) -> Iterator[runner.PartitionedTable | None]:
        """Yield None if the table is to be read whole, as it must be with any of the given `whole_table_flags`."""
        arguments = self.arguments
        assert isinstance(arguments, DistributedArguments)
        if uses_ray := bool(arguments.worker_count):
            import_ray(arguments.ray_address or LOCAL)
            if whole_table_flags or not readers.is_parquet(arguments.file):
                problem = f"takes no {whole_table_flags[0]}" if whole_table_flags else "needs a Parquet table"
                raise ValueError(f"Ray {problem}. Leave out --ray-workers and --ray-address.")
        if not whole_table_flags and (source := open_large_source(arguments.file, arguments.read_options, uses_ray)):
            read_options = join_column_names(arguments.read_options, source.schema.names)
            options = self._load_options(streams_plans=True)
            reader = runner.RequestReader(arguments.horizon, read_options, options, self.lower, self.context)
            if uses_ray or runner.find_partition_keys(source, reader):
                rows = partition.PARTITION_ROWS // (RAY_PARTITION_DIVISOR if uses_ray else 1)
                with runner.partition_table(source, reader, rows, arguments.model_options.seed) as table:
                    print_description(arguments, table.first_pool, table.series_count)
                    yield table
                return
        yield None

    @cached_property
    def _paths(self) -> dict[str, Path]:
        """By the name of the option. --holidays is otherwise a country code or a column name."""
        options, paths = self.arguments.forecast_options, {}
        if options.examples.lower() not in ("auto", "none"):
            paths["examples"] = Path(options.examples)
        if options.future_df is not None:
            paths["future_df"] = Path(options.future_df)
        events = Path(options.holidays or "")
        suffix = readers.get_file_format(readers.split_sheet(events)[0])
        if events == readers.STREAM or (suffix and suffix in TEXT_FORMATS + readers.PARQUET + readers.WORKBOOKS):
            paths["holidays"] = events
        return paths

    @cached_property
    def _contents(self) -> dict[str, Any]:
        """Cached, since standard input can be read only once. Parquet plans are only opened."""
        contents: dict[str, Any] = {
            "examples": "auto" if self.arguments.forecast_options.examples.lower() == "auto" else None
        }
        for option, path in self._paths.items():
            if option == "examples" and path.suffix == CATALOG_SUFFIX:
                contents[option] = Catalog.load(path)
            elif option == "future_df" and readers.is_parquet(path):
                contents[option] = open_parquet(path)
            else:
                contents[option] = read_input(self.arguments, path)
        return contents

    def _load_options(self, streams_plans: bool = False) -> ForecastOptions:
        options = replace(self.arguments.forecast_options, **self._contents)
        if isinstance(options.future_df, readers.ParquetTable) and not streams_plans:
            return replace(options, future_df=read_input(self.arguments, self._paths["future_df"]))
        return options
