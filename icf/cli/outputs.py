"""What a command writes. Every path is checked before the work starts, and the files are written atomically."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TextIO

import pandas as pd

from icf.core.files import check_writable, write_atomically
from icf.io.readers import STREAM, get_file_format, split_sheet
from icf.io.writers import WRITERS, write_frames

WORKBOOK_SUFFIX = ".xlsx"
FIGURE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".eps", ".ps", ".svgz")
REPORT_SUFFIXES = (".html", ".htm")
type OptionalPaths = Sequence[Path | None]
type Writer = Callable[[Path], object]


def check_outputs(inputs: OptionalPaths, tables: OptionalPaths = (), others: OptionalPaths = ()) -> None:
    """The names of `tables` must give a format. `others` need only be writable."""
    for path in tables:
        if path and path != STREAM and get_file_format(path) not in (*WRITERS, WORKBOOK_SUFFIX):
            raise ValueError(
                f"Cannot infer the format of {path}. End it in .csv, .tsv, .json, .jsonl, .parquet or .xlsx; "
                "for text, add .gz, .bz2, .xz, .zst or .zip to compress it."
            )
    sources = [split_sheet(path)[0] for path in inputs if path]
    outputs = [path for path in (*tables, *others) if path]
    if sources.count(STREAM) > 1 or outputs.count(STREAM) > 1:
        raise ValueError("Only one input, and one output, can be -. Name a file for the others.")
    directories = [path.resolve() for path in sources if path != STREAM and path.is_dir()]
    used_files = {_identify_file(path, sys.stdin) for path in sources}
    for path in outputs:
        if (file := _identify_file(path, sys.stdout)) and file in used_files:
            name = "standard output" if path == STREAM else path
            raise ValueError(f"Writing {name} would overwrite an input or another output. Choose another name.")
        used_files.add(file)
        if path != STREAM:
            if directory := next((each for each in directories if each in path.resolve().parents), None):
                raise ValueError(f"Writing {path} would add it to the input directory {directory}. Choose another.")
            check_writable(path)


def _identify_file(path: Path, stream: TextIO) -> tuple[int, int] | Path | None:
    """A value that is equal for all names of one file, including the `stream` behind -. None for a pipe or terminal."""
    try:
        status = os.fstat(stream.fileno()) if path == STREAM else path.stat()
    except OSError:
        return None if path == STREAM else path.resolve()
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_suffix(path: Path | None, flag: str, suffixes: Sequence[str]) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise ValueError(f"The name for {flag} must end in {' or '.join(suffixes[:3])}, unlike {path}.")


def is_workbook(path: Path) -> bool:
    return get_file_format(path) == WORKBOOK_SUFFIX


def create_table_writer(frames: Iterable[pd.DataFrame], path: Path) -> Writer:
    """For the format that the name of `path` gives. - is CSV on standard output."""
    if not is_workbook(path):
        return partial(write_frames, frames)
    from icf.reporting.workbook import write_sheet  # slow to import

    return partial(write_sheet, frames)


def write_outputs(writers: Mapping[Path, Writer]) -> None:
    """If one writer fails, no file appears."""
    with ExitStack() as stack:
        # Standard output comes last, since it cannot be rolled back.
        for path in sorted(writers, key=STREAM.__eq__):
            writers[path](path if path == STREAM else stack.enter_context(write_atomically(path)))
