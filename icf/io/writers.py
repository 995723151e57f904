"""Writing frames as CSV, TSV, JSON or Parquet, one after another."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from icf.core.files import add_path_to_os_error
from icf.io.readers import JSON_LINES, PARQUET, STREAM, get_file_format, open_compressed

_SPOOL_BYTES = 1 << 24
Writer = Callable[[Iterable[pd.DataFrame], IO[bytes]], None]


def write_frames(frames: Iterable[pd.DataFrame], path: Path) -> None:
    """Write to a file or, for `-`, as CSV to standard output, which is buffered until the last frame."""
    if path != STREAM:
        with open_compressed(path, "wb") as file:
            WRITERS[get_file_format(path)](frames, file)
        return
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        with add_path_to_os_error(tempfile.gettempdir()):
            _write_delimited(frames, spool, ",")
            spool.seek(0)
        sys.stdout.flush()
        shutil.copyfileobj(spool, sys.stdout.buffer)


def _write_delimited(frames: Iterable[pd.DataFrame], file: IO[bytes], delimiter: str) -> None:
    for index, frame in enumerate(frames):
        file.write(frame.to_csv(sep=delimiter, header=index == 0, index=False, lineterminator="\n").encode())


def _write_json(frames: Iterable[pd.DataFrame], file: IO[bytes], lines: bool) -> None:
    """`to_json` is avoided because it rounds small numbers and moves local times to UTC."""
    opening, separator, closing = (b"", b"\n", b"\n") if lines else (b"[\n", b",\n", b"\n]\n")
    encode, prefix = json.JSONEncoder(ensure_ascii=False, default=str).encode, b""
    file.write(opening)
    for frame in frames:
        columns = [_to_json_values(values) for _, values in frame.items()]
        for row in zip(*columns, strict=True):
            file.write(prefix + encode(dict(zip(map(str, frame.columns), row, strict=True))).encode())
            prefix = separator
    file.write(closing)


def _to_json_values(values: pd.Series) -> list[object]:
    is_finite = values.notna() & ~values.isin([float("inf"), -float("inf")])
    if values.dtype.kind == "M":
        values = values.astype(str).str.replace(" ", "T")
    return values.astype(object).where(is_finite, None).tolist()


def _write_parquet(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


WRITERS: dict[str, Writer] = {
    **dict.fromkeys((".csv", ".txt"), partial(_write_delimited, delimiter=",")),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".json": partial(_write_json, lines=False),
    **dict.fromkeys(JSON_LINES, partial(_write_json, lines=True)),
    **dict.fromkeys(PARQUET, _write_parquet),
}
