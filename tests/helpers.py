import numpy as np
import pandas as pd
import torch

from icf.format2.network import Model
from icf.model.checkpoint import Checkpoint
from icf.model.config import DecoderConfig, InContextConfig, ModelConfig, View

TINY_DECODER = DecoderConfig(layers=3, width=32, heads=2, hidden=32, spread_steps=256)


def make_tiny_checkpoint(**settings):
    """Return a format 2 checkpoint with no zero weights, so that every part of the model affects the forecast."""
    defaults = {"views": (View(256),), "in_context": InContextConfig(width=16, heads=2, layers=1, step_width=8)}
    config = ModelConfig(TINY_DECODER, **defaults | settings)
    torch.manual_seed(0)
    model = Model(config)
    for name, parameter in model.named_parameters():
        if not name.startswith("decoder.") and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return Checkpoint(config).replace_tensors(model)


def make_seasonal_series(count=6, length=60, season=12, seed=0):
    rng = np.random.default_rng(seed)
    cycle = np.sin(2 * np.pi * np.arange(length) / season)
    return [rng.uniform(40, 80) + rng.uniform(4, 12) * cycle + rng.normal(size=length) for _ in range(count)]


def make_long_frame(series=None, freq="MS", start="2019-01-01", names=None):
    series = make_seasonal_series() if series is None else series
    parts = [
        pd.DataFrame({"item_id": name, "timestamp": pd.date_range(start, periods=len(y), freq=freq), "target": y})
        for name, y in zip(names or [f"s{index}" for index in range(len(series))], series, strict=True)
    ]
    return pd.concat(parts, ignore_index=True)


def assert_same_forecast(left, right, tolerance=1e-4):
    pd.testing.assert_frame_equal(left, right, rtol=tolerance, atol=tolerance)
