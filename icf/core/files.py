"""Atomic file writes."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: str | Path) -> None:
    """Raise if `path` cannot be written, so that a command fails before it does its work."""
    with _create_temporary_sibling(Path(path).resolve()):
        pass


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    A new file gets the permissions of the user's umask, whatever its writer chose. An existing one keeps its own.
    """
    path = Path(path).resolve()
    with _create_temporary_sibling(path) as temporary_path:
        mode = (path if path.exists() else temporary_path).stat().st_mode
        with add_path_to_os_error(path):
            yield temporary_path
        temporary_path.chmod(mode)
        os.replace(temporary_path, path)


@contextmanager
def add_path_to_os_error(path: str | Path) -> Iterator[None]:
    """Add `path` to a disk-full error, which does not name the file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def _create_temporary_sibling(path: Path) -> Iterator[Path]:
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it is not a regular file.")
    try:
        directory = tempfile.TemporaryDirectory(dir=path.parent, prefix=".icf-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with directory:
        temporary_path = Path(directory.name) / path.name
        temporary_path.touch()
        yield temporary_path
