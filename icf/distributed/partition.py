"""Splitting a Parquet table, in any row order, into partitions of whole series that fit in memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from icf.distributed.spill import SpillFile
from icf.io.cells import factorize_series, to_text
from icf.io.readers import BATCH_ROWS, ParquetTable
from icf.io.reshape import explode_lists, to_pandas

PARTITION_ROWS = 1_000_000  # of history and forecast together
HEAD_ROWS = 10_000  # enough to infer the columns' roles
ROW, COUNT, GROUP = "__row", "__count", "__group"


class ExplodedTable:
    """A Parquet table with a row of lists for each series, read as a long table."""

    def __init__(self, source: ParquetTable, freq: str | None, day_first: bool | None) -> None:
        self._source, self._freq, self._day_first = source, freq, day_first
        first = self._explode(next(source.iter_batches(rows=self._count_series(BATCH_ROWS))))
        # A missing value in a later batch turns a list of integers into floats.
        integer_lists = [
            field.name
            for field in source.schema
            if isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
            and pa.types.is_integer(field.type.value_type)
        ]
        self.schema = pa.schema(
            [field.with_type(pa.float64()) if field.name in integer_lists else field for field in first.schema],
            first.schema.metadata,
        )

    def iter_batches(self, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS) -> Iterator[pa.Table]:
        for batch in self._source.iter_batches(rows=self._count_series(rows)):
            yield self._explode(batch).cast(self.schema).select(list(columns or self.schema.names))

    def _count_series(self, row_count: int) -> int:
        return max(row_count * self._source.rows // self._source.values, 1)

    def _explode(self, batch: pa.Table) -> pa.Table:
        frame = explode_lists(to_pandas(batch.to_pandas()), self._freq, self._day_first)
        return pa.Table.from_pandas(frame, preserve_index=False)


type Source = ParquetTable | ExplodedTable


def open_long_source(source: ParquetTable, freq: str | None, day_first: bool | None) -> Source:
    if source.values <= source.rows:
        return source
    exploded = ExplodedTable(source, freq, day_first)
    # Series without an id are numbered by row, and each batch would restart the numbering.
    return source if "item_id" in exploded.schema.names and "item_id" not in source.schema.names else exploded


def read_head(source: Source) -> pd.DataFrame:
    return to_pandas(next(source.iter_batches(rows=HEAD_ROWS), source.schema.empty_table()).to_pandas())


def convert_to_frame(rows: pa.Table) -> pd.DataFrame:
    """Indexed by the row numbers of the whole file, which error messages cite."""
    return to_pandas(rows.drop_columns(ROW).to_pandas()).set_axis(rows[ROW].to_numpy())


@dataclass(frozen=True)
class Partition:
    rows: pa.Table
    pool: pa.Table  # the rows of the series that serve as its examples
    plans: pa.Table | None
    series_count: int


class PartitionStore:
    """The partitions, in order of group and id. The source is read twice, and its rows are spilled to disk."""

    def __init__(
        self, source: Source, id_columns: list[str], group_column: str | None, horizon: int, partition_rows: int
    ) -> None:
        self._source, self._id_columns, self._spill = source, id_columns, SpillFile()
        series = _count_rows(source, list(dict.fromkeys([*id_columns, group_column] if group_column else id_columns)))
        series = series.iloc[np.argsort(factorize_series(series[id_columns]), kind="stable")]
        if group_column and (is_repeated := series.duplicated(id_columns)).any():
            series_id = series[is_repeated][id_columns].iloc[0].tolist()
            raise ValueError(f"Series {series_id} needs the same {group_column!r} in every row.")
        groups = pd.factorize(to_text(series[group_column]) if group_column else np.zeros(len(series)), sort=True)[0]
        order = np.argsort(groups, kind="stable")
        series, self._groups = series.iloc[order], groups[order]
        self.ids = series[id_columns].reset_index(drop=True)
        self._partition_indices = pd.factorize(np.cumsum(series[COUNT].to_numpy() + horizon) // partition_rows)[0]
        # A group's examples are stored under the first partition that has some of its series.
        self._pool_indices = self._partition_indices[np.searchsorted(self._groups, self._groups)]
        self._schemas: dict[str, pa.Schema] = {}
        self._shared_plans: pa.Table | None = None

    def spill_rows(self, sample_pool: Callable[[np.ndarray], np.ndarray]) -> None:
        """Call it once, before anything is read. `sample_pool` maps each series' group to the examples' indices."""
        is_example = np.zeros(len(self.ids), dtype=bool)
        is_example[sample_pool(self._groups)] = True
        lookup = _build_index(self.ids)
        for rows in _number_rows(self._source.iter_batches()):
            series = lookup.get_indexer(_build_index(self._select_ids(rows)))
            self._write("rows", rows, self._partition_indices[series])
            examples = rows.append_column(GROUP, pa.array(self._groups[series]))
            self._write("pool", examples, np.where(is_example[series], self._pool_indices[series], -1))
        pa.default_memory_pool().release_unused()

    def spill_plans(self, plans: ParquetTable | pd.DataFrame) -> None:
        """Plans without all the id columns go to every partition."""
        batches = _iter_plan_batches(plans)
        first = next(batches, None)
        if first is None:
            raise ValueError("The plans have no rows.")
        if not set(self._id_columns) <= set(first.column_names):
            self._shared_plans = pa.concat_tables([first, *batches])
            return
        # Ids are compared as text, since the plans may come from a CSV file.
        lookup = _build_index(self.ids.astype(str))
        for rows in chain([first], batches):
            series = lookup.get_indexer(_build_index(self._select_ids(rows).astype(str)))
            self._write("plans", rows, np.where(series < 0, -1, self._partition_indices[series]))

    def read_series(self, series: np.ndarray) -> pa.Table:
        """The rows of the series at these indices of `ids`."""
        lookup = _build_index(self.ids.iloc[series])
        partitions = (self._read("rows", [index]) for index in np.unique(self._partition_indices[series]))
        return pa.concat_tables(
            rows.filter(lookup.get_indexer(_build_index(self._select_ids(rows))) >= 0) for rows in partitions
        )

    def iter_frames(self, columns: list[Hashable] | None) -> Iterator[pd.DataFrame]:
        """Each partition's rows, with at least these columns. For None, the head of the table as it is stored."""
        if columns is None:
            yield read_head(self._source)
            return
        # An index that pandas stored without a name gets one only when all columns are read.
        names = self._source.schema.names
        selected = list(map(str, columns)) if set(columns) <= set(names) else names
        for index in range(self._partition_indices[-1] + 1):
            yield convert_to_frame(self._read("rows", [index]).select([*selected, ROW]))

    def __iter__(self) -> Iterator[Partition]:
        bounds = np.searchsorted(self._partition_indices, np.arange(self._partition_indices[-1] + 2))
        for index, (start, stop) in enumerate(pairwise(bounds)):
            pool = self._read("pool", np.unique(self._pool_indices[start:stop]))
            groups = pool[GROUP].to_numpy()
            pool = pool.filter((groups >= self._groups[start]) & (groups <= self._groups[stop - 1]))
            plans = self._read("plans", [index]) if "plans" in self._schemas else self._shared_plans
            yield Partition(self._read("rows", [index]), pool.drop_columns(GROUP), plans, int(stop - start))

    def close(self) -> None:
        self._spill.close()

    def _write(self, kind: str, rows: pa.Table, partition_indices: np.ndarray) -> None:
        """A row whose partition index is negative is dropped."""
        self._schemas[kind], rows = rows.schema, rows.combine_chunks()
        for index, members in pd.Series(partition_indices).groupby(partition_indices).indices.items():
            if index >= 0:
                self._spill.append((kind, index), rows.take(members))

    def _read(self, kind: str, partition_indices: Iterable[int]) -> pa.Table:
        chunks = [chunk for index in partition_indices for chunk in self._spill.iter_values((kind, index))]
        return pa.concat_tables([self._schemas[kind].empty_table(), *chunks]).combine_chunks()

    def _select_ids(self, rows: pa.Table) -> pd.DataFrame:
        return rows.select(self._id_columns).to_pandas(ignore_metadata=True)


def _number_rows(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    start = 0
    for batch in batches:
        yield batch.append_column(ROW, pa.array(start + np.arange(len(batch))))
        start += len(batch)


def _iter_plan_batches(plans: ParquetTable | pd.DataFrame) -> Iterator[pa.Table]:
    if isinstance(plans, ParquetTable):
        return _number_rows(plans.iter_batches())
    plans = to_pandas(plans)
    # A workbook's column may mix numbers and text.
    mixed = [name for name in plans if pd.api.types.infer_dtype(plans[name]).startswith("mixed")]
    plans = plans.astype(dict.fromkeys(mixed, "string")).assign(**{ROW: plans.index})
    return iter([pa.Table.from_pandas(plans, preserve_index=False)])


def _build_index(ids: pd.DataFrame) -> pd.Index:
    """Avoids `MultiIndex.from_frame`, which spends its time sorting."""
    if ids.shape[1] == 1:
        return pd.Index(ids.iloc[:, 0])
    codes, levels = zip(*(pd.factorize(column) for _, column in ids.items()), strict=True)
    return pd.MultiIndex(levels, codes, verify_integrity=False)


def _count_rows(source: Source, key_columns: list[str]) -> pd.DataFrame:
    """A row for each distinct key, indexed by its first row in the table."""

    def aggregate_counts(counts: pa.Table) -> pa.Table:
        sums = counts.group_by(key_columns, use_threads=False).aggregate([(ROW, "min"), (COUNT, "sum")])
        return sums.rename_columns({f"{ROW}_min": ROW, f"{COUNT}_sum": COUNT})

    counts: list[pa.Table] = []
    for rows in _number_rows(source.iter_batches(key_columns)):
        counts.append(aggregate_counts(rows.append_column(COUNT, pa.repeat(1, len(rows)))))
        if sum(map(len, counts[1:])) > len(counts[0]) + PARTITION_ROWS:
            counts = [aggregate_counts(pa.concat_tables(counts))]
    return aggregate_counts(pa.concat_tables(counts)).to_pandas(ignore_metadata=True).set_index(ROW)
