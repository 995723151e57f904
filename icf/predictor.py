"""The single entry to every model: load a checkpoint, and forecast panels with it."""

import ctypes
import platform
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from icf.core.cleaning import compute_floors
from icf.core.distribution import Distribution
from icf.core.options import Align, Precision
from icf.format2 import forecasting as format2
from icf.format2.network import Model as Format2Model
from icf.inference import forecasting
from icf.inference.interface import ExampleAttention, PanelRequest, Predictor, ProgressCallback
from icf.inference.tokenization import make_calibration_tokens
from icf.model.checkpoint import Checkpoint
from icf.model.config import ModelConfig
from icf.model.decoder import ForecastModel
from icf.model.icf_model import ICFModel
from icf.model.quantization import freeze_model, get_default_precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def create_model(config: ModelConfig) -> ForecastModel:
    """Create the untrained module that `config` describes. Format 2 includes TimesFM alone."""
    return ICFModel(config) if config.network else Format2Model(config)


def load_predictor(
    checkpoint: Checkpoint,
    device: str | torch.device | None = None,
    precision: Precision | None = None,
    max_examples: int | None = None,
    seed: int = 0,
) -> Predictor:
    """Build the model and freeze it for inference. `device` and `precision` default to the fastest available."""
    device = _resolve_device(device)
    model, checkpoint = checkpoint.load_model(create_model)
    model.to(device)
    precision = precision or get_default_precision(model)
    freeze_model(model, precision, make_calibration_tokens)
    _disable_heap_trimming()
    return Predictor(model, checkpoint, precision, max_examples, seed)


def forecast_panels(
    predictor: Predictor,
    requests: Sequence[PanelRequest],
    horizon: int,
    align: Align = "calendar",
    on_progress: ProgressCallback | None = None,
) -> list[Distribution]:
    """Forecast the targets of each request. No request affects the forecast of another.

    Small requests share forward passes. Requests with the same `targets` object, such as a forecast and its zero-shot
    control, also share TimesFM's output.
    """
    on_progress = on_progress or (lambda _: None)
    forecasts = _get_implementation(predictor).forecast_panels(predictor, requests, horizon, align, on_progress)
    return [forecast.apply_floors(_get_floors(request)) for forecast, request in zip(forecasts, requests, strict=True)]


def get_example_attention(
    predictor: Predictor, request: PanelRequest, horizon: int, align: Align = "calendar"
) -> ExampleAttention:
    """Return the example windows to which the request's only target attended."""
    if request.pool is None:
        return ExampleAttention.create_empty()
    return _get_implementation(predictor).get_example_attention(predictor, request, horizon, align)


def _get_implementation(predictor: Predictor) -> ModuleType:
    return forecasting if predictor.model.config.network else format2


def _resolve_device(device: str | torch.device | None) -> torch.device:
    try:
        resolved = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=resolved).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # the type depends on the backend
        raise ValueError(f"device {device!r} is not available. Use one such as cpu, cuda or cuda:1.") from error
    return resolved


def _get_floors(request: PanelRequest) -> np.ndarray:
    if request.allow_negative:
        return np.full(len(request.targets), -np.inf)
    floors, is_empty = compute_floors(request.targets), ~request.targets.has_values
    if request.pool is not None and is_empty.any():
        for date in np.unique(request.targets.ends[is_empty]):
            floors[is_empty & (request.targets.ends == date)] = compute_floors(request.pool.truncate_at(date)).min(
                initial=0
            )
    return floors


def _disable_heap_trimming() -> None:
    """glibc returns freed memory beyond 64 MB to the system, and page faults then take a quarter of a forecast's time.

    This lets the process keep 256 MB. Blocks of over 32 MB are still returned at once.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
