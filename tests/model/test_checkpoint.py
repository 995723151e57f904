import json
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import make_seasonal_series
from icf import Forecaster
from icf.model import base
from icf.model.checkpoint import CONFIG_FILE, SHIPPED, TENSORS_FILE, Checkpoint


def test_a_saved_model_forecasts_the_same(tiny_forecaster, tiny_model_directory):
    loaded = Forecaster.from_pretrained(tiny_model_directory, precision="float32")
    assert loaded.checkpoint.id == tiny_forecaster.checkpoint.id
    np.testing.assert_array_equal(
        loaded.predict(make_seasonal_series(), 6, "auto").quantiles,
        tiny_forecaster.predict(make_seasonal_series(), 6, "auto").quantiles,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("in_context.separator"), "lacks the tensor in_context.separator"),
        (lambda tensors: tensors.update({"in_context.separator": torch.zeros(3)}), "separator has the shape"),
        (lambda tensors: tensors.update(extra=torch.zeros(3)), "unknown tensor, extra"),
        (lambda tensors: tensors.update({"in_context.separator": torch.full((16,), torch.nan)}), "not finite"),
    ],
)
def test_bad_tensors_are_refused(tiny_forecaster, tmp_path, change, message):
    tensors = dict(tiny_forecaster.checkpoint.tensors)
    change(tensors)
    replace(tiny_forecaster.checkpoint, tensors=tensors).save(tmp_path)
    with pytest.raises(ValueError, match=message):
        Forecaster.from_pretrained(tmp_path)


def test_damaged_and_newer_files_are_refused(tiny_forecaster, tmp_path):
    tiny_forecaster.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / CONFIG_FILE).read_text())
    (tmp_path / CONFIG_FILE).write_text(json.dumps(saved | {"format_version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        Checkpoint.load(tmp_path)
    (tmp_path / CONFIG_FILE).write_text(json.dumps(saved))
    original = (tmp_path / TENSORS_FILE).read_bytes()
    for damaged, message in ((b"not tensors", "Cannot read the checkpoint"), (original[:-64] + bytes(64), "checksum")):
        (tmp_path / TENSORS_FILE).write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            Checkpoint.load(tmp_path)


def test_a_checkpoint_refuses_another_base(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(4, 4)}, tmp_path / base.WEIGHTS_FILE)
    monkeypatch.setenv("ICF_BASE", str(tmp_path))
    with pytest.raises(ValueError, match="was not trained on"):
        Forecaster.from_pretrained()
    with pytest.raises(ValueError, match=r"neither a checkpoint directory nor TimesFM 2\.5.*lacks the tensor"):
        Forecaster.from_pretrained(tmp_path)


def test_the_fingerprint_detects_one_changed_value():
    weights = torch.randn(64, 64)
    before = base.compute_fingerprint({"w": weights})
    weights[17, 3] = torch.nextafter(weights[17, 3], torch.tensor(9.0))
    assert base.compute_fingerprint({"w": weights}) != before


def test_without_a_network_the_error_says_what_to_do(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.delenv("ICF_BASE", raising=False)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(ValueError, match="ICF_BASE"):
        Forecaster.from_pretrained()
    with pytest.raises(ValueError, match=r"no/such is neither a checkpoint directory nor TimesFM 2\.5"):
        Forecaster.from_pretrained("no/such")


def test_the_shipped_checkpoint_is_small():
    assert 0 < sum(file.stat().st_size for file in SHIPPED.iterdir()) < 20e6
