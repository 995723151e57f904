import os
import stat

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from icf.core.files import write_atomically
from icf.core.serialization import FileFormat

FORMAT = FileFormat("icf-test", 2)
ARRAYS = {"values": np.arange(5.0), "ends": np.arange(3)}


def test_tensors_round_trip_with_their_version(tmp_path):
    weights, saved = FileFormat("icf-test", 3, "torch"), torch.arange(4, dtype=torch.bfloat16)
    weights.save(tmp_path / "file", {"weight": saved})
    tensors, version = weights.load(tmp_path / "file")
    assert version == 3
    assert torch.equal(tensors["weight"], saved)
    with pytest.raises(ValueError, match="format 3; upgrade"):
        FORMAT.load(tmp_path / "file")
    with pytest.raises(ValueError, match="some other"):
        FileFormat("icf-other", 3).load(tmp_path / "file")


def test_every_changed_byte_is_detected(tmp_path):
    path = tmp_path / "file"
    FORMAT.save(path, ARRAYS)
    np.testing.assert_equal(FORMAT.load(path), (ARRAYS, 2))
    original = path.read_bytes()
    for position in range(len(original)):
        path.write_bytes(original[:position] + bytes([original[position] ^ 3]) + original[position + 1 :])
        with pytest.raises(ValueError):
            FORMAT.load(path)


def test_version_1_needs_no_checksum(tmp_path):
    save_file(ARRAYS, tmp_path / "file", {"format": "icf-test", "format_version": "1"})
    np.testing.assert_equal(FORMAT.load(tmp_path / "file"), (ARRAYS, 1))


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_permissions(tmp_path, umask, mode):
    path, previous_umask = tmp_path / "file", os.umask(umask)
    try:
        FORMAT.save(path, ARRAYS)
        assert stat.S_IMODE(path.stat().st_mode) == mode
        path.chmod(0o640)
        FORMAT.save(path, ARRAYS)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
    finally:
        os.umask(previous_umask)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
