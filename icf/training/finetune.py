"""Supervised fine-tuning on one panel: a trial that holds out its last horizons, then the same training on all of it.

The last horizons say most about what comes next, so the weights that are kept must have seen them.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from icf.core.options import FinetuneMethod
from icf.core.panel import Panel
from icf.model.checkpoint import Checkpoint
from icf.model.config import PATCH_LENGTH, ModelConfig
from icf.predictor import create_model, load_predictor
from icf.training.decoder_loss import DecoderLoss
from icf.training.episodes import sample_panel_batch, select_trainable
from icf.training.format2_loss import Format2Loss
from icf.training.losses import PretrainingLoss
from icf.training.trainer import Loss, Schedule, train_model
from icf.training.validation import Holdout, compute_geometric_mean

STEPS = 40
LEARNING_RATES = {
    "network": {"head": 1e-4, "lora": 3e-4, "full": 3e-5},
    "in_context": {"head": 4e-5, "lora": 4e-5, "full": 4e-5},  # format 2, which has no adapters there
    "decoder": {"head": 1e-4, "lora": 1e-3, "full": 2e-5},
}
LORA_RANK = 16
LORA_LAYERS = 6  # of TimesFM, from the top; backpropagating no deeper doubles the steps that fit in the time
MAX_ORIGINS = 3
_VALIDATION_TOKENS, _VALIDATION_SERIES = 1500, 200  # over all origins, and at each


@dataclass(frozen=True)
class FinetuneResult:
    checkpoint: Checkpoint
    steps: int  # of the trial
    origin_count: int
    mase_before: float  # the geometric mean over the held-out origins
    mase_after: float  # equal to `mase_before` where the trial was rejected


def finetune(
    checkpoint: Checkpoint,
    panel: Panel,
    horizon: int,
    method: FinetuneMethod = "lora",
    seconds: float | None = None,
    steps: int = STEPS,
    show_progress: bool = False,
    learning_rate: float | None = None,
) -> FinetuneResult:
    """Train the in-context network, or TimesFM if there is none. The result is kept only if it gains at every origin.

    The trial and the final run each take up to `steps`, and the trial has half of the `seconds`.
    """
    config = checkpoint.config
    panel = panel.drop_covariates()
    # At least half of a typical series stays for the trial to train on.
    origin_count = int(np.clip(np.median(panel.lengths) // (2 * horizon), 1, MAX_ORIGINS))
    tokens = origin_count * np.minimum(panel.lengths / PATCH_LENGTH + 1, PATCH_LENGTH).mean()
    series_count = int(np.clip(_VALIDATION_TOKENS / tokens, 12, _VALIDATION_SERIES))
    holdouts = [Holdout.from_panel(panel, horizon, 1, series_count, index * horizon) for index in range(origin_count)]
    holdouts = [holdout for holdout in holdouts if len(holdout.outcome)]
    # Series may end on different dates, and the trial must not learn a held-out date from a series that ends later.
    first_date = min((np.median(holdout.request.targets.ends) for holdout in holdouts), default=np.inf)
    past = select_trainable(panel.split_holdout(origin_count * horizon)[0].truncate_at(first_date))
    if not (holdouts and len(past)):
        raise ValueError(f"Fine-tuning needs a series that varies and has more than {horizon + 3} values.")

    rate = learning_rate or LEARNING_RATES[_get_trained_part(config)][method]
    schedule = Schedule(steps, rate, warmup=5, seconds=seconds and seconds / 2)
    checkpoint, before = _score_holdouts(checkpoint, holdouts)
    trial, trial_steps = _train_checkpoint(checkpoint, past, horizon, method, schedule, show_progress)
    after = _score_holdouts(trial, holdouts)[1]
    if (after < before).all():
        schedule = replace(schedule, steps=trial_steps)
        checkpoint, _ = _train_checkpoint(checkpoint, select_trainable(panel), horizon, method, schedule, show_progress)
    else:
        after = before
    return FinetuneResult(checkpoint, trial_steps, len(holdouts), *map(compute_geometric_mean, (before, after)))


def _score_holdouts(checkpoint: Checkpoint, holdouts: list[Holdout]) -> tuple[Checkpoint, np.ndarray]:
    """The MASE at each origin. Loading also fills in the fingerprint of the checkpoint's base."""
    predictor = load_predictor(checkpoint)
    return predictor.checkpoint, np.array([holdout.compute_mase(predictor) for holdout in holdouts])


def _train_checkpoint(
    checkpoint: Checkpoint, panel: Panel, horizon: int, method: FinetuneMethod, schedule: Schedule, show_progress: bool
) -> tuple[Checkpoint, int]:
    """Also the number of steps taken."""
    config, part = checkpoint.config, _get_trained_part(checkpoint.config)
    if method == "lora" and config.network:
        config = replace(config, network=replace(config.network, lora_rank=config.network.lora_rank or LORA_RANK))
    elif method == "lora" and part == "decoder":
        config = replace(config, lora_rank=config.lora_rank or LORA_RANK)
    checkpoint = replace(checkpoint, config=config)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        # Both sizes share the network's weights, so it trains without TimesFM, which would take most of the time.
        model, start = (checkpoint if part == "decoder" else checkpoint.drop_base()).load_model(create_model, True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(_is_trained(name, method, config))

    loss: Loss = DecoderLoss(lambda _: (panel, horizon), config, tokens=192, series_per_panel=8)
    if config.network:
        loss = PretrainingLoss(partial(sample_panel_batch, panel, horizon), token_steps=PATCH_LENGTH)
    elif config.in_context:
        loss = Format2Loss(lambda _: (panel, horizon))
    progress = train_model(model, loss, None, schedule, show_progress=show_progress)
    return replace(checkpoint, tensors=checkpoint.tensors | start.replace_tensors(model).tensors), progress.step


def _get_trained_part(config: ModelConfig) -> str:
    return "network" if config.network else "in_context" if config.in_context else "decoder"


def _is_trained(name: str, method: FinetuneMethod, config: ModelConfig) -> bool:
    if not name.startswith(f"{(part := _get_trained_part(config))}."):
        return False
    if method == "lora" and config.decoder and part == "decoder":
        top = range(config.decoder.layers)[-LORA_LAYERS:]
        return "lora_" in name and name.startswith(tuple(f"decoder.layers.{index}." for index in top))
    return {"head": "_head.", "lora": "lora_" if config.network else "", "full": ""}[method] in name
