"""A recipe's run. Each stage resumes from what the output directory holds, and stores the weights that it made."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from safetensors.torch import load_file, save_file

from icf.core.files import write_atomically
from icf.inference.interface import Predictor
from icf.io.datasets import Dataset, read_catalog, read_dataset
from icf.model.checkpoint import Checkpoint
from icf.model.config import ModelConfig
from icf.model.decoder import ForecastModel
from icf.model.icf_model import ICFModel
from icf.predictor import create_model
from icf.training.data.corpus import REAL_MIXTURE, Corpus, Mixture
from icf.training.decoder_loss import DecoderLoss
from icf.training.episodes import sample_batch
from icf.training.format2_loss import Format2Loss
from icf.training.losses import PretrainingLoss
from icf.training.recipe import STAGES, DecoderStage, NetworkStage, Recipe
from icf.training.trainer import train_model
from icf.training.validation import Holdout, compute_geometric_mean

_SYNTHETIC_DATASETS = 24  # that validate a run without a validation split


@dataclass(frozen=True)
class Splits:
    training: list[Dataset]
    validation: list[Dataset]


def read_splits(recipe: Recipe) -> Splits:
    splits = Splits([], [])
    if recipe.data is None:
        print("There is no data=DIRECTORY, so this run trains and validates on synthetic panels.", file=sys.stderr)
    for index, directory in enumerate(map(Path, [recipe.data, *recipe.more_data] if recipe.data else [])):
        for entry in read_catalog(directory):
            if entry.get("split") == "validation" and index == 0:
                splits.validation.append(read_dataset(directory, entry))
            elif entry.get("split", "train") == "train":
                splits.training.append(read_dataset(directory, entry))
    return replace(splits, validation=splits.validation or _sample_synthetic_datasets(recipe.mixture))


def load_start(recipe: Recipe) -> Checkpoint:
    """The checkpoint that the first stage starts from, with the recipe's `model` settings over its own."""
    start = (
        Checkpoint.load(None if recipe.start == "icf" else recipe.start) if recipe.start else Checkpoint(ModelConfig())
    )
    config = ModelConfig.from_dict((asdict(start.config) if recipe.start else {"decoder": None}) | recipe.model)
    if (recipe.pretrain or recipe.examples) and not (config.network or config.in_context):
        raise ValueError("The stages `pretrain` and `examples` need model.network, or a `start` that reads examples.")
    if recipe.decoder and not config.decoder:
        raise ValueError("The stage `decoder` needs model.decoder.")
    return replace(start, config=config)


def run_recipe(recipe: Recipe) -> Path:
    state, output = PartialState(cpu=not torch.cuda.is_available()), Path(recipe.output)
    checkpoint, splits = load_start(recipe), read_splits(recipe)
    output.mkdir(parents=True, exist_ok=True)
    if state.is_main_process:
        (output / "recipe.json").write_text(json.dumps(asdict(recipe), indent=1))
    pending = []
    for name in (name for name in STAGES if getattr(recipe, name)):
        result = output / f"{name}.safetensors"
        if name in recipe.stages and not result.exists():
            torch.manual_seed(0)
            train_stage = (
                train_decoder if name == "decoder" else train_network if checkpoint.config.network else train_format2
            )
            model = train_stage(recipe, name, checkpoint, splits, output / f"{name}-state.safetensors")
            if state.is_main_process:
                with write_atomically(result) as temporary_path:
                    save_file(Checkpoint(model.config).replace_tensors(model, compact=True).tensors, temporary_path)
            state.wait_for_everyone()
        if result.exists():
            checkpoint = replace(checkpoint, tensors=checkpoint.tensors | load_file(result))
        else:
            pending.append(name)
    if pending:
        print(f"Still to run: {', '.join(pending)}.", file=sys.stderr)
    elif state.is_main_process:
        checkpoint.load_model(create_model)[1].save(output / "checkpoint")
    # Left to the interpreter's exit, the group's threads can abort a process that has finished.
    state.wait_for_everyone()
    state.destroy_process_group()
    return output / "checkpoint"


def train_decoder(recipe: Recipe, name: str, checkpoint: Checkpoint, splits: Splits, state_file: Path) -> ForecastModel:
    stage: DecoderStage = getattr(recipe, name)
    tensors = {key: value for key, value in checkpoint.tensors.items() if key.startswith("decoder.")}
    config = replace(checkpoint.config, in_context=None, network=None)
    model, checkpoint = replace(checkpoint, config=config, tensors=tensors).load_model(create_model, allow_new=True)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not config.lora_rank or "lora_" in key or key == "decoder.separator")
    corpus = Corpus(splits.training, stage.mixture or recipe.mixture)
    loss = DecoderLoss(corpus.sample_panel, config, stage.tokens, stage.longest, stage.series_per_panel)
    validate = _create_validation(checkpoint, splits.validation, stage.longest, stage.validation_series)
    train_model(model, loss, validate, stage.schedule, state_file)
    return model


def train_format2(recipe: Recipe, name: str, checkpoint: Checkpoint, splits: Splits, state_file: Path) -> ForecastModel:
    """The in-context decoder of a format 2 checkpoint. Of the stage's settings, only the schedule applies."""
    model, checkpoint = checkpoint.drop_base().load_model(create_model)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key.startswith("in_context."))
    loss = Format2Loss(Corpus(splits.training, recipe.mixture).sample_panel)
    validate = _create_validation(checkpoint, splits.validation, max_length=512, max_series=8)
    train_model(model, loss, validate, getattr(recipe, name).schedule, state_file)
    return model


def train_network(recipe: Recipe, name: str, checkpoint: Checkpoint, splits: Splits, state_file: Path) -> ForecastModel:
    stage: NetworkStage = getattr(recipe, name)
    max_examples = 0 if name == "pretrain" else stage.examples
    model, _ = (checkpoint if max_examples and stage.base_share else checkpoint.drop_base()).load_model(
        ICFModel, allow_new=True
    )
    model.requires_grad_(False).network.requires_grad_(True)
    for layer in [*model.network.layers, *(model.decoder.layers if model.decoder else ())] if stage.compile else ():
        layer.compile(dynamic=False)

    def create_loss(corpus: Corpus) -> PretrainingLoss:
        sample = partial(sample_batch, corpus, token_count=stage.tokens, max_examples=max_examples)
        return PretrainingLoss(sample, stage.distillation, stage.base_share, stage.token_steps, stage.compile)

    held_out = create_loss(Corpus(splits.validation, REAL_MIXTURE))
    batches = [held_out.sample_batch(np.random.default_rng([1, index])) for index in range(stage.validation_batches)]

    def validate(model: ICFModel) -> dict[str, float]:
        with torch.compiler.set_stance("force_eager"):  # a few batches do not repay a second compilation
            terms = [held_out.compute_terms(model, batch) for batch in batches]
        return {key: float(np.mean([each[key].item() for each in terms])) for key in terms[0]}

    train_model(model, create_loss(Corpus(splits.training, recipe.mixture)), validate, stage.schedule, state_file)
    return model


def _create_validation(
    checkpoint: Checkpoint, datasets: list[Dataset], max_length: int, max_series: int
) -> Callable[[ForecastModel], dict[str, float]]:
    """The geometric mean of the MASE at the last two origins of each dataset."""
    holdouts = [
        Holdout.from_panel(
            each.panel.tail(max_length + skip + each.horizon), each.horizon, each.seasonality, max_series, skip
        )
        for each in datasets
        for skip in (0, each.horizon)
    ]

    def validate(model: ForecastModel) -> dict[str, float]:
        predictor = Predictor(model, checkpoint, "float32")
        scores = [holdout.compute_mase(predictor) for holdout in holdouts if len(holdout.outcome)]
        return {"validation": compute_geometric_mean(scores)}

    return validate


def _sample_synthetic_datasets(mixture: Mixture) -> list[Dataset]:
    panels = [
        Corpus([], mixture).sample_panel(np.random.default_rng([3, index])) for index in range(_SYNTHETIC_DATASETS)
    ]
    return [Dataset(f"synthetic-{index}", panel, "", horizon, 1, {}) for index, (panel, horizon) in enumerate(panels)]
