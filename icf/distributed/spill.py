"""Intermediate results of this process, stored by key in a temporary file."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from compression import zstd
from typing import Any

from icf.core.files import add_path_to_os_error

MAX_BYTES_IN_MEMORY = 1 << 22


class SpillFile:
    """The file has no name, so no other process can write to it, and it disappears however this one ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, prefix="icf-")  # noqa: SIM115
        self._extents: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)

    def append(self, key: Hashable, value: Any) -> None:
        content = zstd.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), level=-1)
        with add_path_to_os_error(tempfile.gettempdir()):
            offset = self._file.seek(0, os.SEEK_END)
            self._extents[key].append((offset, self._file.write(content)))
            self._file.flush()

    def iter_values(self, key: Hashable) -> Iterator[Any]:
        for offset, size in self._extents[key]:
            self._file.seek(offset)
            yield pickle.loads(zstd.decompress(self._file.read(size)))

    def close(self) -> None:
        self._file.close()
