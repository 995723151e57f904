import errno

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

from icf.model import base


def test_only_the_pinned_revision_is_taken_from_the_cache_or_the_hub(tmp_path, monkeypatch):
    def create_cached_file(revision):
        path = tmp_path / f"models--{base.BASE.replace('/', '--')}" / "snapshots" / revision / base.WEIGHTS_FILE
        path.parent.mkdir(parents=True)
        path.touch()
        return path

    (refs := create_cached_file("f" * 40).parents[2] / "refs").mkdir()
    (refs / "main").write_text("f" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, revision: f"downloaded-{revision}")
    assert base.locate_weights(base.BASE).name == f"downloaded-{base.REVISION}"
    assert create_cached_file(base.REVISION) == base.locate_weights(base.BASE)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(type("ReadError", (Exception,), {})("cut\noff"), "ReadError"), (OSError(errno.ENOSPC, "No space"), "No space")],
)
def test_a_failed_download_gives_a_one_line_error_that_names_the_small_model(tmp_path, monkeypatch, error, cause):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=rf'^.*{cause}.*--size small \(size="small".*$'):
        base.locate_weights(base.BASE)


def test_mapped_weights_equal_the_file_and_are_copy_on_write(tmp_path):
    saved = {"large": torch.rand(600, 600), "small": torch.rand(3).bfloat16()}
    save_file(saved, tmp_path / base.WEIGHTS_FILE, {"format": "pt"})
    weights = base.MappedWeights(tmp_path / base.WEIGHTS_FILE)
    weights["large"].zero_()
    torch.testing.assert_close(dict(weights), saved, rtol=0, atol=0)
    assert base.compute_fingerprint(weights) == base.compute_fingerprint(saved)


def test_truncated_weights_give_the_download_command(tmp_path):
    (tmp_path / base.WEIGHTS_FILE).write_bytes(b"\x40\0\0\0\0\0\0\0{")
    with pytest.raises(ValueError, match=r"--force-download.*--size small"):
        base.MappedWeights(tmp_path / base.WEIGHTS_FILE)
