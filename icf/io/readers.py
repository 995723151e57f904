"""Reading files of every format into frames. `read_table` interprets the cells."""

import bz2
import csv
import datetime
import gzip
import heapq
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from icf.core.notes import emit_note
from icf.io.cells import MAX_EXACT_ID, format_list
from icf.io.detection import find_table

STREAM = Path("-")  # standard input or output
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITED = (".csv", ".tsv", ".txt", ".tab", ".psv", ".dat", "")
JSON_LINES = (".jsonl", ".ndjson")
JSON = (".json", *JSON_LINES)
BATCH_ROWS = 500_000
_SAMPLE_LINES = 60
_WIDE_COLUMNS = 100  # so many columns are stored as one block, since pandas has an overhead for each
_HIDDEN_NAME = re.compile("[._][^=]*")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FORMAT_ERRORS = (ValueError, LookupError, OSError, EOFError, csv.Error, pa.ArrowException, CalamineError)
_ARCHIVE_ERRORS = (lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError, RuntimeError)


def read_file(path: Path, sheet: str | None = None, encoding: str = "utf-8-sig") -> pd.DataFrame:
    """`-` is CSV on standard input. The index of a CSV file or a workbook holds a spreadsheet's row numbers."""
    path, suffix_sheet = split_sheet(path)
    suffix = get_file_format(path)
    with translate_read_errors(path):
        if is_parquet(path):
            return ParquetTable(path).read()
        if suffix in WORKBOOKS:
            return _read_workbook(path, suffix_sheet or sheet)
        if suffix not in DELIMITED + JSON:
            raise ValueError(
                f"{suffix} is not a known format. Use .csv, .tsv, .json, .parquet or .xlsx. "
                "If it is CSV, rename it, or give - as the file and pipe it in."
            )
        text = _read_text(path, encoding)
        return _read_json(text, has_lines=suffix != ".json") if suffix in JSON else _read_delimited(text)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert each library's errors for a corrupt file to a ValueError that names the file."""
    if path != STREAM and not path.exists():
        raise ValueError(f"There is no file {path}.")
    try:
        yield
    except _FORMAT_ERRORS + _ARCHIVE_ERRORS as error:
        name = "standard input" if path == STREAM else path
        raise ValueError(f"Cannot read {name}: {' '.join(str(error).split())}") from None


def get_file_format(path: Path) -> str:
    """Return the lowercase suffix: for compressed text, that of the text."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if suffix in _OPENERS and inner in DELIMITED + JSON else suffix


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """Split `book.xlsx#Plans` into the workbook and the sheet."""
    name, _, sheet = path.name.rpartition("#")
    return (path.with_name(name), sheet) if name.lower().endswith(WORKBOOKS) else (path, None)


def is_parquet(path: Path) -> bool:
    return path != STREAM and (path.is_dir() or get_file_format(path) in PARQUET)


def open_compressed(path: Path, mode: str) -> Any:
    """Open with "rb" or "wb", through any compression that the suffix names."""
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


@contextmanager
def _open_zip(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path, "r" if mode == "rb" else "w", zipfile.ZIP_DEFLATED) as archive:
        if mode == "wb":
            with archive.open(path.stem, "w", force_zip64=True) as file:
                yield file
            return
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if len(members) != 1:
            raise ValueError(f"it holds {len(members)} files. Unpack it, and name one.")
        yield io.BytesIO(archive.read(members[0]))


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open, ".zip": _open_zip}


def _read_text(path: Path, encoding: str) -> str:
    if path == STREAM:
        content = sys.stdin.buffer.read()
    else:
        with open_compressed(path, "rb") as file:
            content = file.read()
    try:
        return content.decode(encoding)
    except UnicodeError:
        raise ValueError(
            f"it is not {encoding.removesuffix('-sig')} text. "
            "Save it as CSV UTF-8, or pass --encoding cp1252, utf-16 or another."
        ) from None


def _read_json(text: str, has_lines: bool) -> pd.DataFrame:
    records = [json.loads(line) for line in text.split("\n") if line.strip()] if has_lines else json.loads(text)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("it must be a list of objects, one for each row.")
    return pd.DataFrame(records, index=range(1, len(records) + 1))


def _read_delimited(text: str) -> pd.DataFrame:
    """Cells stay text, so that `001` is not `1`."""
    content = text.encode()
    lines = content.splitlines()
    sample = [line.decode() for line in lines[:_SAMPLE_LINES] + lines[_SAMPLE_LINES :: len(lines) // _SAMPLE_LINES + 1]]
    delimiter = _infer_delimiter(sample)
    # If a space follows most delimiters, it belongs to the format and not to the cells.
    is_padded = 2 * "".join(sample).count(f"{delimiter} ") > "".join(sample).count(delimiter)
    others = heapq.nlargest(_SAMPLE_LINES, lines[:100_000], key=len) + lines[-_SAMPLE_LINES:]
    width = max(_count_cells(sample + [line.decode() for line in others], delimiter), default=0) + 1
    if width * len(lines) > 20 * len(content) + 1_000_000:
        raise ValueError(f"one line has {width - 1:,} cells, and most have far fewer. Remove or correct it.")
    cells = pd.read_csv(
        io.BytesIO(content),
        sep=delimiter,
        header=None,
        names=range(width),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=is_padded,
        low_memory=width < _WIDE_COLUMNS,  # in chunks, a wide file costs time for each column of each chunk
    ).to_numpy()
    cells = cells[:, :-1] if width > 1 and not cells[:, -1].any() else cells
    return _build_frame(np.frompyfunc(str.strip, 1, 1)(cells) if is_padded else cells, delimiter)


def _count_cells(lines: list[str], delimiter: str) -> list[int]:
    return [len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for line in lines]


def _infer_delimiter(lines: list[str]) -> str:
    def score_delimiter(delimiter: str) -> int:
        """Favor rows of equal width. A decimal comma splits rows unevenly, and does not split the header."""
        widths = Counter(width for width in _count_cells(lines, delimiter) if width > 1)
        return max(widths.values(), default=0) + sum(widths.values())

    has_one_name = not re.search("[,;\t|]", "".join(lines[:1]))
    if has_one_name and all(re.fullmatch(r"\s*(-?[\d.]+(,\d+)?)?\s*", line) for line in lines[1:]):
        return ";" if any("," in line for line in lines) else ","
    return max(";\t|,", key=score_delimiter)


def _read_workbook(path: Path, sheet_name: str | None) -> pd.DataFrame:
    has_merges = path.suffix.lower() != ".ods"
    with CalamineWorkbook.from_path(path) as workbook:
        sheet = _select_sheet(workbook, sheet_name, has_merges)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    cells = np.array([[_convert_cell(cell) for cell in row] for row in rows], dtype=object, ndmin=2)
    _fill_merged_cells(cells, sheet.merged_cell_ranges if has_merges else [])
    return _build_frame(cells, delimiter=None)


def _select_sheet(workbook: CalamineWorkbook, name: str | None, has_merges: bool) -> CalamineSheet:
    names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet
        and (metadata.visible == SheetVisibleEnum.Visible if name is None else metadata.name == name)
    ]
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names]
    # Beside a table, a sheet with one row or column holds notes.
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]
    candidates = tables or [sheet for sheet in sheets if sheet.height] or sheets[:1]
    if len(candidates) != 1:
        raise ValueError(
            f"choose one of its sheets: {format_list(workbook.sheet_names, 100)}. "
            "Add #NAME to the file's name, or for the table to forecast pass --sheet NAME."
        )
    return candidates[0]


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < MAX_EXACT_ID else cell
    if isinstance(cell, CellError):
        return cell.value  # such as #DIV/0!, which is invalid text and not a missing value
    return pd.Timestamp(cell) if isinstance(cell, datetime.date) else cell


def _fill_merged_cells(cells: np.ndarray, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Copy a vertically merged label to all its rows. A horizontally merged cell is a title."""
    height, width = cells.shape
    spans = [(top, last + 1, left) for (top, left), (last, right) in ranges if left == right < width and top < height]
    merged_counts = np.zeros(width)
    for top, stop, column in spans:
        merged_counts[column] += stop - top
    row_count = (cells != "").any(axis=1).sum()
    for top, stop, column in spans:
        # An occasional merged number is one amount, and must not count once for each row.
        if not isinstance(cells[top, column], int | float) or merged_counts[column] > row_count / 2:
            cells[top:stop, column] = cells[top, column]


def _build_frame(cells: np.ndarray, delimiter: str | None) -> pd.DataFrame:
    rows, columns, names, notes = find_table(cells, is_delimited=delimiter is not None)
    for note in notes:
        emit_note(note)
    is_narrow_text = delimiter is not None and len(columns) < _WIDE_COLUMNS
    frame = pd.DataFrame(cells[np.ix_(rows, columns)], rows + 1, dtype="string[pyarrow]" if is_narrow_text else object)
    frame.columns = pd.Index(names, dtype=object)
    frame.attrs["delimiter"] = delimiter  # its presence also says that the frame needs no trimming
    return frame


class ParquetTable:
    """One table, to read whole or in batches. A directory named `store=7` gives its rows a column `store`."""

    def __init__(self, path: Path) -> None:
        self.files = _list_data_files(path) if path.is_dir() else [path]
        self.keys = _parse_partition_keys([file.relative_to(path).parts[:-1] for file in self.files])
        schemas, self.rows = [], 0
        self.values = 0  # in its longest column, which may hold lists
        for file in self.files:
            with pq.ParquetFile(file) as reader:
                stored = reader.schema_arrow
                fields = [field.with_type(_simplify_type(field.type)) for field in stored]
                schemas.append(pa.schema(fields, stored.metadata))
                self.rows += reader.metadata.num_rows
                for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
                    self.values += max(group.column(index).num_values for index in range(group.num_columns))
        self.schema = pa.unify_schemas(schemas, promote_options="permissive")
        for name, values in self.keys.items():
            if name not in self.schema.names:
                self.schema = self.schema.append(pa.field(name, values.type))

    def read(self) -> pd.DataFrame:
        return pa.concat_tables([self.schema.empty_table(), *self.iter_batches()]).to_pandas()

    def iter_batches(self, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS) -> Iterator[pa.Table]:
        """Yield about `rows` rows at a time, however small the files are."""
        schema = self.schema if columns is None else pa.schema([self.schema.field(name) for name in columns])
        pending, count = [], 0
        for index, file in enumerate(self.files):
            with pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20) as reader:
                stored = [name for name in schema.names if name in reader.schema_arrow.names]
                for batch in reader.iter_batches(rows, columns=stored):
                    pending.append(pa.table([self._get_column(batch, index, field) for field in schema], schema=schema))
                    count += len(batch)
                    if count >= rows:
                        yield pa.concat_tables(pending)
                        pending, count = [], 0
        if pending:
            yield pa.concat_tables(pending)

    def _get_column(self, batch: pa.RecordBatch, file: int, field: pa.Field) -> pa.Array:
        if field.name not in batch.schema.names:
            value = self.keys[field.name][file] if field.name in self.keys else pa.scalar(None)
            return pa.repeat(value, len(batch)).cast(field.type)
        return batch[field.name].cast(field.type)


def _simplify_type(dtype: pa.DataType) -> pa.DataType:
    """Arrow cannot take rows from views, and each file or batch has its own dictionary."""
    if pa.types.is_dictionary(dtype):
        return _simplify_type(dtype.value_type)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(dtype, dtype)


def _list_data_files(directory: Path) -> list[Path]:
    if (directory / "_delta_log").exists() or any(directory.glob("metadata/*.metadata.json")):
        raise ValueError("it is a Delta or Iceberg table, whose files also hold deleted rows. Export it as Parquet.")
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    files = [file for file in files if not any(map(_HIDDEN_NAME.fullmatch, file.relative_to(directory).parts))]
    # Hive and Athena give their files no suffix.
    files = [file for file in files if file.suffix.lower() in PARQUET] or [file for file in files if not file.suffix]
    if not files:
        raise ValueError("the directory holds no Parquet files.")
    return files


def _parse_partition_keys(directories: list[tuple[str, ...]]) -> dict[str, pa.Array]:
    """Parse each key's value for each file. They become integers only if that is lossless: `001` is not `1`."""
    partitions = [dict(unquote(part).split("=", 1) for part in parts if "=" in part) for parts in directories]
    keys = {}
    for name in dict.fromkeys(name for keys in partitions for name in keys):
        values = [None if values.get(name) == _HIVE_NULL else values.get(name) for values in partitions]
        is_integer = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values if value is not None)
        keys[name] = pa.array(values, pa.string()).cast(pa.int64() if is_integer else pa.string())
    return keys
