"""The registry of models, with the options that are stored beside their scores."""

import zlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import baselines
import icf
import icf_models
import peers
from boosted_trees import create_boosted_trees
from icf.model.checkpoint import Checkpoint
from icf.training.finetune import STEPS
from tasks import Model, Task

NAIVE = "seasonal-naive"
EXAMPLE_BUDGETS = (10, 50)
RANDOM_SEEDS = range(4)

_CHRONOS_2 = {"name": "amazon/chronos-2", "batch_size": 100}
_FINETUNING = {"method": "lora", "steps": STEPS}
_SMALL = {"checkpoint": None, "size": "small"}
_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "-zero-shot": {"examples": False},
    "-own-past": {"examples": "own"},
    "-float32": {"precision": "float32"},
    **{f"-{budget}-examples": {"max_examples": budget} for budget in EXAMPLE_BUDGETS},
}
MODELS: dict[str, tuple[Callable[..., Model], dict[str, Any]]] = {
    NAIVE: (baselines.create_seasonal_naive, {}),
    "base": (icf_models.create_base, {"context": 2048}),
    "base-long-history": (icf_models.create_base, {"context": 16_384}),
    **{
        prefix + suffix: (icf_models.create_in_context, size_options | options)
        for prefix, size_options in (("icf", {"checkpoint": None}), ("icf-small", _SMALL))
        for suffix, options in _VARIANTS.items()
    },
    **{
        f"icf-small-{budget}-random-{seed}": (
            icf_models.create_random_sampler,
            _SMALL | {"max_examples": budget, "seed": seed},
        )
        for budget in EXAMPLE_BUDGETS
        for seed in RANDOM_SEEDS
    },
    "fine-tuned": (icf_models.create_fine_tuned, {"checkpoint": None} | _FINETUNING),
    "fine-tuned-small": (icf_models.create_fine_tuned, _SMALL | _FINETUNING),
    "fine-tuned-base": (icf_models.create_fine_tuned_base, {"context": 2048} | _FINETUNING),
    "timesfm": (peers.create_official_timesfm, {"max_context": 2048, "batch_size": 50}),
    "chronos-2": (peers.create_chronos, _CHRONOS_2 | {"cross_learning": False}),
    "chronos-2-cross": (peers.create_chronos, _CHRONOS_2 | {"cross_learning": True}),
    "chronos-2-cross-bfloat16": (peers.create_chronos, _CHRONOS_2 | {"cross_learning": True, "bfloat16": True}),
    "chronos-2-cross-8": (peers.create_chronos, _CHRONOS_2 | {"batch_size": 8, "cross_learning": True}),
    "chronos-3": (peers.create_chronos, {"name": "amazon/chronos-3-base", "batch_size": 100}),
    "chronos-bolt": (peers.create_chronos, {"name": "amazon/chronos-bolt-base", "batch_size": 100}),
    "auto-ets": (peers.create_statistical, {"name": "AutoETS", "max_context": 2048, "max_season": 24}),
    "auto-theta": (peers.create_statistical, {"name": "AutoTheta", "max_context": 2048, "max_season": 96}),
    "auto-arima": (peers.create_statistical, {"name": "AutoARIMA", "max_context": 512, "max_season": 24}),
    "boosted-trees": (create_boosted_trees, {"row_count": 10_000, "iterations": 100}),
    "parroting": (baselines.create_parroting, {"motif": 8}),
    "parroting-examples": (baselines.create_parroting, {"motif": 8, "examples": True}),
    "mean-curve": (baselines.create_mean_curve, {"scale_steps": 2, "average": "mean"}),
    "median-curve": (baselines.create_mean_curve, {"scale_steps": 2, "average": "median"}),
}


@cache
def load_model(name: str, checkpoint: str | None = None) -> Model:
    create, options = MODELS[name]
    return create(**options | ({"checkpoint": checkpoint} if "checkpoint" in options else {}))


def forecast_with_models(names: Sequence[str], task: Task, checkpoint: str | None = None) -> dict[str, np.ndarray]:
    """Return each model's deciles. A model and its zero-shot control share one call, and so TimesFM's output."""
    forecasts: dict[str, np.ndarray] = {}
    for name in sorted(names):
        model, control_name = load_model(name, checkpoint), f"{name}-zero-shot"
        if isinstance(model, icf_models.IcfModel) and control_name in names:
            result = model.run_task(task, control=True)
            assert result.control
            forecasts |= {name: result.forecast.deciles, control_name: result.control.deciles}
        elif name not in forecasts:
            forecasts[name] = model(task)
    return forecasts


def get_model_version(name: str, checkpoint: str | None = None) -> dict[str, Any]:
    """Return the model's options, and for icf's weights and training also their version."""
    options = MODELS[name][1]
    if "checkpoint" in options:
        return options | get_icf_version(checkpoint)
    return options | ({"code": compute_code_checksum()} if "steps" in options else {})


def get_icf_version(checkpoint: str | None = None) -> dict[str, Any]:
    return {"checkpoint": get_checkpoint_id(checkpoint), "code": compute_code_checksum()}


@cache
def get_checkpoint_id(checkpoint: str | None) -> str:
    return Checkpoint.load(checkpoint).id


@cache
def compute_code_checksum() -> int:
    paths = [*sorted(Path(icf.__file__).parent.glob("**/*.py")), Path(icf_models.__file__)]
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
