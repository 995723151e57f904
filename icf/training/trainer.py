"""The one training loop, for continued pretraining and for fine-tuning."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from icf.core.files import write_atomically
from icf.model.linear import Projection
from icf.model.quantization import get_fastest_precision
from icf.training.muon import Muon


class Loss(Protocol):
    def sample_batch(self, rng: np.random.Generator) -> Any:
        """It needs no model, so that worker processes can run it ahead of time."""

    def __call__(self, model: Any, batch: Any, /) -> Tensor: ...


@dataclass
class Schedule:
    steps: int = 1000
    learning_rate: float = 1e-3
    warmup: int = 20
    weight_decay: float = 0.01
    validate_every: int = 100
    patience: int | None = None  # validations without improvement before early stopping
    seconds: float | None = None  # a time limit, whatever the number of steps
    seed: int = 0
    muon: bool = False  # for the large matrices, in place of AdamW
    workers: int = 0  # processes that sample batches, which a GPU needs

    def compute_learning_rate(self, step: int, elapsed: float) -> float:
        """It falls to zero at whichever limit comes first."""
        done = min(max(step / self.steps, elapsed / (self.seconds or math.inf)), 1)
        return self.learning_rate * min(1, (step + 1) / (self.warmup + 1)) * min(1, (1 - done) / 0.7)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    best_score: float = math.inf
    checks_without_improvement: int = 0
    log: list[dict[str, float]] = field(default_factory=list)


class _Objective(nn.Module):
    """Distributed training averages the gradients of whatever passes through one `forward`."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> Tensor:
        return self.loss(self.model, batch)


@dataclass
class _Batches(Dataset):
    loss: Loss
    seed: int
    process_index: int

    def __getitem__(self, step: int) -> Any:
        return self.loss.sample_batch(np.random.default_rng([self.seed, step, self.process_index]))


def _keep_batch(batch: Any) -> Any:
    """The loader's collate function. Workers are not forked, so it must be importable."""
    return batch


def train_model(
    model: nn.Module,
    loss: Loss,
    validate: Callable[[Any], dict[str, float]] | None,
    schedule: Schedule,
    state_file: Path | None = None,
    show_progress: bool = True,
) -> Progress:
    """Train the parameters that require gradients, and leave them at their best validation score.

    Of the scores that `validate` returns, "validation" decides, and the others are logged. The untrained model
    competes too. With no `validate`, the last step's weights stay. With a `state_file`, a killed run resumes from
    its last validation and ends as it would have, because each step has its own random stream.
    """
    unused = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[unused])
    device = accelerator.device
    # cuDNN's attention would compile a kernel for each new shape. Steps took three times as long.
    torch.backends.cuda.enable_cudnn_sdp(False)
    use_bfloat16 = get_fastest_precision(device) == "bfloat16"
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16)
    for module in model.modules():
        if use_bfloat16 and isinstance(module, Projection) and not module.weight.requires_grad:
            module.weight.data = module.weight.data.bfloat16()
    model.to(device)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    optimizer_by_name = _create_optimizers(trained, schedule)
    optimizers = set(optimizer_by_name.values())
    progress, best = Progress(), {name: value.detach().clone() for name, value in trained.items()}
    if state_file and state_file.exists():
        progress = _restore_state(state_file, trained, best, optimizer_by_name)
    objective, losses = accelerator.prepare(_Objective(model, loss)), list[float]()
    time_limit = schedule.seconds or math.inf

    def run_validation(validate: Callable[[Any], dict[str, float]]) -> None:
        with torch.no_grad(), autocast:
            scores = validate(model)
        # Every process must reach the same decision, or one would stop alone.
        score = accelerator.reduce(torch.tensor(scores["validation"], device=device), "mean").item()
        progress.checks_without_improvement += 1
        if score < progress.best_score:
            progress.best_score, progress.checks_without_improvement = score, 0
            best.update({name: value.detach().clone() for name, value in trained.items()})
        entry = scores | {"validation": score} | ({"loss": float(np.mean(losses))} if losses else {})
        entry = {name: round(value, 5) for name, value in entry.items()}
        progress.log.append({"step": progress.step, "seconds": round(progress.seconds), **entry})
        losses.clear()
        if state_file and accelerator.is_main_process:
            _save_state(state_file, progress, trained, best, optimizer_by_name)

    source, steps = _Batches(loss, schedule.seed, accelerator.process_index), range(progress.step, schedule.steps)
    # On a GPU, `pin_memory` makes a background thread receive the batches.
    loader = DataLoader(
        source,
        None,
        sampler=steps,
        num_workers=schedule.workers,
        collate_fn=_keep_batch,
        pin_memory=device.type == "cuda",
    )
    batches = iter(loader)
    if validate and not progress.log:
        run_validation(validate)
    started, is_timed_out = time.perf_counter() - progress.seconds, progress.seconds > time_limit
    is_hidden = None if show_progress and accelerator.is_main_process else True  # None hides the bar in a pipe
    with tqdm(total=schedule.steps, initial=progress.step, unit="step", disable=is_hidden) as bar:
        while not (
            progress.step >= schedule.steps or progress.checks_without_improvement == schedule.patience or is_timed_out
        ):
            with autocast:
                value = objective(next(batches))
            accelerator.backward(value)
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                group["lr"] = schedule.compute_learning_rate(progress.step, progress.seconds)
            is_finite = bool(nn.utils.clip_grad_norm_(trained.values(), 1.0).isfinite())
            losses.append(value.item())
            progress.step, progress.seconds = progress.step + 1, time.perf_counter() - started
            is_timed_out = (
                accelerator.reduce(torch.tensor(float(progress.seconds > time_limit), device=device)).item() > 0
            )
            for optimizer in optimizers:
                if is_finite:
                    with autocast:  # for Muon's products
                        optimizer.step()
                optimizer.zero_grad()
            if validate and (
                progress.step % schedule.validate_every == 0 or progress.step == schedule.steps or is_timed_out
            ):
                run_validation(validate)
                bar.set_postfix(validation=progress.log[-1]["validation"], best=progress.best_score)
            bar.update()
    if validate:
        model.load_state_dict(best, strict=False)
    return progress


def _create_optimizers(trained: dict[str, nn.Parameter], schedule: Schedule) -> dict[str, Optimizer]:
    """The optimizer of each parameter, by its name."""
    large = {name for name, value in trained.items() if schedule.muon and value.ndim == 2 and min(value.shape) >= 64}
    rest = [value for name, value in trained.items() if name not in large]
    groups: list[dict[str, Any]] = [
        {"params": [value for value in rest if value.ndim > 1]},
        {"params": [value for value in rest if value.ndim <= 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=schedule.weight_decay, fused=True)
    muon = Muon([trained[name] for name in sorted(large)], schedule.weight_decay) if large else adam
    return {name: muon if name in large else adam for name in trained}


def _save_state(
    path: Path,
    progress: Progress,
    trained: dict[str, nn.Parameter],
    best: dict[str, Tensor],
    optimizers: dict[str, Optimizer],
) -> None:
    tensors: dict[str, Tensor] = {}
    for name, parameter in trained.items():
        parts = {"value": parameter.detach(), "best": best[name], **optimizers[name].state.get(parameter, {})}
        tensors |= {f"{name}/{part}": tensor.contiguous() for part, tensor in parts.items()}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, {"progress": json.dumps(asdict(progress))})
    path.with_suffix(".jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in progress.log))


def _restore_state(
    path: Path, trained: dict[str, nn.Parameter], best: dict[str, Tensor], optimizers: dict[str, Optimizer]
) -> Progress:
    for key, tensor in load_file(path).items():
        name, part = key.split("/")
        tensor = tensor.to(trained[name].device, copy=True)
        if part == "value":
            trained[name].data.copy_(tensor)
        elif part == "best":
            best[name] = tensor
        else:
            optimizers[name].state[trained[name]][part] = tensor
    with safe_open(path, "pt") as file:
        return Progress(**json.loads(file.metadata()["progress"]))
