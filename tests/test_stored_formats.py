"""Files that users saved must keep opening. Add a fixture for each new format version, and never regenerate one."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from icf import Catalog, Forecaster
from icf.model.checkpoint import FORMAT_2_DIRECTORY, Checkpoint, migrate_format_1
from icf.model.config import ModelConfig
from icf.predictor import create_model
from stored_cases import CALENDAR_CASES, LEVELS, make_calendar_frame, make_forecast_cases

SAWTOOTH = np.arange(40) % 12
STORED = Path(__file__).parent / "stored"


def test_checkpoint_format_1_keeps_its_decoder_and_gets_the_in_context_parts(tmp_path):
    loaded, format_2 = Checkpoint.load(STORED / "checkpoint-1"), Checkpoint.load(FORMAT_2_DIRECTORY, "small")
    stored = load_file(STORED / "checkpoint-1" / "icf.safetensors")
    decoder = {name: value for name, value in stored.items() if name.startswith("decoder.")}
    torch.testing.assert_close(loaded.tensors, decoder | format_2.tensors, rtol=0, atol=0)
    decoder_only = replace(loaded, config=replace(loaded.config, in_context=None), tensors=decoder)
    np.testing.assert_allclose(
        Forecaster(decoder_only, precision="float32").predict(SAWTOOTH, 3, None).median,
        [7.5558, 3.9146, 5.5694],
        atol=1e-3,
    )

    # Examples condition it, also after a round trip through the current format.
    loaded.save(tmp_path)
    life_cycle = np.arange(1.0, 30) ** 2 * np.exp(-np.arange(1, 30) / 5)
    forecast = Forecaster.from_pretrained(tmp_path).predict(
        life_cycle[:3], 12, [life_cycle * scale for scale in np.linspace(0.5, 2, 9)]
    )
    np.testing.assert_allclose(forecast.median, life_cycle[3:15], rtol=0.15)


def test_checkpoint_format_1_keeps_the_separator_of_its_cross_example_layers():
    settings = json.loads((STORED / "checkpoint-1" / "icf.json").read_text())["model"] | {"cross_layers": 1}
    stored = load_file(STORED / "checkpoint-1" / "icf.safetensors")
    settings, tensors = migrate_format_1(settings, stored)
    model, _ = Checkpoint(ModelConfig.from_dict(settings), tensors).load_model(create_model)
    assert model.decoder.separator.equal(stored["separator"])


def test_checkpoint_format_2():
    forecaster = Forecaster.from_pretrained(STORED / "checkpoint-2", precision="float32")
    sawtooth = np.arange(52) % 12  # long enough for TimesFM to read
    np.testing.assert_allclose(
        forecaster.predict(sawtooth, 3, [sawtooth * 2 + 5, sawtooth[::-1]], 12).median,
        [2.3236, 4.8758, 6.0191],
        atol=1e-3,
    )


def test_catalog_format_1(tiny_forecaster):
    catalog = Catalog.load(STORED / "catalog-1.safetensors")
    assert catalog.names == ["s0", "s1"]
    np.testing.assert_array_equal(catalog.panel[1], np.arange(40) % 12 + 5)
    assert np.isfinite(tiny_forecaster.predict(np.arange(9), 3, catalog).quantiles).all()


@pytest.mark.parametrize("calendar_class", CALENDAR_CASES)
def test_catalog_format_2_keeps_its_calendar(tiny_forecaster, calendar_class):
    timestamps, freq = CALENDAR_CASES[calendar_class]
    frame = make_calendar_frame(timestamps)
    stored = Catalog.load(STORED / "catalogs-2" / f"{calendar_class}.safetensors")
    expected = tiny_forecaster.predict_df(frame, 3, examples=tiny_forecaster.encode(frame, 3, freq=freq), freq=freq)
    pd.testing.assert_frame_equal(tiny_forecaster.predict_df(frame, 3, examples=stored, freq=freq), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_checkpoints_keep_their_forecasts(version):
    forecaster = Forecaster.from_pretrained(STORED / f"checkpoint-{version}", precision="float32")
    stored = load_file(STORED / "forecasts.safetensors")
    for name, arguments in make_forecast_cases().items():
        forecast = forecaster.predict(*arguments, quantile_levels=LEVELS)
        actual = np.concatenate([forecast.quantiles, forecast.mean[..., None]], axis=-1)
        expected = stored[f"{version}.{name}"].numpy()
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).mean(), err_msg=name)


def test_checkpoint_format_2_keeps_every_weight_through_a_round_trip(tmp_path):
    def list_weights(tensors):
        return sorted(tensor.numpy().tobytes() for tensor in tensors.values())

    Checkpoint.load(STORED / "checkpoint-2").save(tmp_path)
    expected = load_file(STORED / "checkpoint-2" / "icf.safetensors")
    assert list_weights(Checkpoint.load(tmp_path).tensors) == list_weights(expected)
