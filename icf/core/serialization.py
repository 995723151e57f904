"""Safetensors files that name their format and its version, and carry a checksum."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from icf.core.files import write_atomically

_ZERO_CHECKSUM = "0" * 64
_HEADER_SIZE_BYTES = 8


@dataclass(frozen=True)
class FileFormat:
    """One kind of stored file. Version 1 of each kind had no checksum."""

    name: str
    version: int  # what `save` writes; `load` reads this and all before it
    library: Literal["numpy", "torch"] = "numpy"

    def save(self, path: str | Path, tensors: Mapping[str, Any]) -> None:
        """The tensors must be contiguous."""
        metadata = {"format": self.name, "format_version": str(self.version), "sha256": _ZERO_CHECKSUM}
        with write_atomically(path) as temporary_path:
            try:
                import_module(f"safetensors.{self.library}").save_file(dict(tensors), temporary_path, metadata)
            except SafetensorError as error:
                raise OSError(f"Cannot write {path}: {error}") from None
            position, checksum = _compute_checksum(temporary_path, _ZERO_CHECKSUM)
            with temporary_path.open("r+b") as file:
                file.seek(position)
                file.write(checksum.encode())

    def load(self, path: str | Path) -> tuple[dict[str, Any], int]:
        """Return the tensors and the file's version. An error gives only the cause; the caller names the file."""
        try:
            with safe_open(path, self.library) as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != self.name:
                    raise ValueError("it is some other safetensors file")
                version, checksum = int(metadata.get("format_version", 0)), metadata.get("sha256", "")
                if version > self.version:
                    raise ValueError(f"it has format {version}; upgrade icf")
                if (checksum or version != 1) and _compute_checksum(Path(path), checksum)[1] != checksum:
                    raise ValueError("it is damaged: its checksum does not match. Copy it or make it again")
                # Copies, so that the verified data cannot change with the file.
                names, copy = file.keys(), "clone" if self.library == "torch" else "copy"
                return {name: getattr(file.get_tensor(name), copy)() for name in names}, version
        except (OSError, SafetensorError) as error:
            raise ValueError(str(error)) from None


def _compute_checksum(path: Path, stored_checksum: str) -> tuple[int, str]:
    """Return the offset of the checksum in the file, and the hash of the file with zeros at that offset."""
    with path.open("rb") as file:
        size = file.read(_HEADER_SIZE_BYTES)
        header = size + file.read(int.from_bytes(size, "little"))
        start = hashlib.sha256(header.replace(stored_checksum.encode(), _ZERO_CHECKSUM.encode(), 1))
        return header.find(stored_checksum.encode()), hashlib.file_digest(file, lambda: start).hexdigest()
