"""Models that run on icf's code: a checkpoint, its variants, TimesFM alone, and their fine-tuned versions."""

import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from icf import Catalog, Forecaster
from icf.core.options import FinetuneMethod, Precision
from icf.core.panel import Panel
from icf.inference.interface import Predictor
from icf.model.base import BASE
from icf.model.checkpoint import Checkpoint, Size
from icf.model.config import View
from icf.pipeline.forecast import ForecastResult, run_forecasts
from icf.pipeline.request import ForecastRequest
from icf.pipeline.validation import validate_request
from icf.predictor import load_predictor
from icf.training.finetune import finetune
from tasks import Model, Task

type Examples = bool | Literal["own"]  # "own" is each target's own past, and no other series
RANDOM_WINDOW_LENGTH = 640  # as in the paper


@dataclass(frozen=True)
class IcfModel:
    """Forecasts as `predict_df` does, after it has read the frame."""

    predictor: Predictor
    examples: Examples = True

    def __call__(self, task: Task) -> np.ndarray:
        return self.run_task(task).forecast.deciles

    def run_task(self, task: Task, control: bool = False) -> ForecastResult:
        pool = task.related.take(np.arange(0)) if self.examples == "own" else task.related
        names = [f"target {row}" for row in range(len(task.history))]
        request = ForecastRequest(
            task.history, names, task.horizon, Catalog.from_panel(pool) if self.examples else None
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            # TimesFM alone stands for the official package, which keeps implausible values.
            request = validate_request(request, keep_outliers=not self.predictor.uses_examples)
        return run_forecasts(self.predictor, [request], control=control)[0]


@cache
def load_forecaster(checkpoint: str | None, size: Size, precision: Precision | None) -> Forecaster:
    return Forecaster.from_pretrained(checkpoint, size=size, precision=precision)


def create_in_context(
    checkpoint: str | None,
    size: Size = "full",
    examples: Examples = True,
    max_examples: int | None = None,
    precision: Precision | None = None,
) -> Model:
    return IcfModel(
        replace(load_forecaster(checkpoint, size, precision).predictor, max_examples=max_examples), examples
    )


def create_random_sampler(checkpoint: str | None, size: Size, max_examples: int, seed: int) -> Model:
    """Narrow the pool to `max_examples` random windows, which leaves the sampler almost no choice."""
    model = create_in_context(checkpoint, size, max_examples=max_examples)

    def forecast(task: Task) -> np.ndarray:
        pool = task.related.truncate_at(task.history.ends.max())
        return model(replace(task, related=sample_windows(pool, max_examples, task.horizon, seed)))

    return forecast


def sample_windows(pool: Panel, window_count: int, horizon: int, seed: int) -> Panel:
    """Crop random series at random positions. Each window keeps its dates, and has room for an outcome if it can."""
    rng = np.random.default_rng(seed)
    rows = rng.choice(np.flatnonzero(pool.has_values), window_count)
    first, stop = (positions[rows] for positions in pool.observed_span)
    stops = rng.integers(np.minimum(first + horizon + 8, stop), stop, endpoint=True)
    return pool.crop(rows, np.maximum(stops - RANDOM_WINDOW_LENGTH, first), stops)


def create_base(context: int) -> Model:
    return IcfModel(load_predictor(_load_base_checkpoint(context)), examples=False)


def create_fine_tuned(checkpoint: str | None, method: FinetuneMethod, steps: int, size: Size = "full") -> Model:
    return _create_fine_tuned(Checkpoint.load(checkpoint, size), method, steps)


def create_fine_tuned_base(context: int, method: FinetuneMethod, steps: int) -> Model:
    return _create_fine_tuned(_load_base_checkpoint(context), method, steps)


def _create_fine_tuned(initial: Checkpoint, method: FinetuneMethod, steps: int) -> Model:
    """Train on each task's related series. A model that uses examples still uses them afterwards."""

    def forecast(task: Task) -> np.ndarray:
        result = finetune(initial, task.related, task.horizon, method, None, steps)
        return IcfModel(load_predictor(result.checkpoint), initial.config.uses_examples)(task)

    return forecast


def _load_base_checkpoint(context: int) -> Checkpoint:
    checkpoint = Checkpoint.load(BASE)
    return replace(checkpoint, config=replace(checkpoint.config, views=(View(context), View(context, flip=True))))
