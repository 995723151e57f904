"""A recipe: the settings of a training run, read from TOML and checked before any work."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from icf.model.config import OUTPUT_LENGTH
from icf.training.data.corpus import Mixture
from icf.training.trainer import Schedule

STAGES = ("decoder", "pretrain", "examples")


@dataclass
class DecoderStage:
    """TimesFM itself: its LoRA where the model has a rank, and otherwise every weight."""

    schedule: Schedule = field(default_factory=Schedule)
    tokens: int = 512
    longest: int = 512  # points in a sequence, where no layer attends across examples
    series_per_panel: int = 3
    validation_series: int = 8
    mixture: Mixture | None = None  # in place of the recipe's


@dataclass
class NetworkStage:
    schedule: Schedule = field(default_factory=Schedule)
    tokens: int = 1024  # in a batch
    examples: int = 256  # in a context, at most; the stage `pretrain` has none
    base_share: float = 0.5  # of the tokens, which TimesFM reads; the stage `pretrain` does not load it
    distillation: float = 0.4  # the weight of TimesFM's forecasts as labels for those tokens
    token_steps: int = OUTPUT_LENGTH  # that every token is scored on
    validation_batches: int = 8
    compile: bool = False  # with torch.compile, which pays on a GPU


@dataclass
class Recipe:
    output: str = MISSING
    model: dict[str, Any] = field(default_factory=dict)  # by default, the config of `start`
    start: str | None = None  # a base, a checkpoint directory or "icf" for the shipped one; none trains from scratch
    data: str | None = None
    more_data: list[str] = field(default_factory=list)  # further directories, whose training panels are added
    mixture: Mixture = field(default_factory=Mixture)
    stages: list[str] = field(default_factory=lambda: list(STAGES))  # to run now, if they are not done
    decoder: DecoderStage | None = None
    pretrain: NetworkStage | None = None
    examples: NetworkStage | None = None


def read_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    try:
        settings = tomllib.loads(Path(path).read_text())
        merged = OmegaConf.merge(OmegaConf.structured(Recipe), settings, OmegaConf.from_dotlist(list(overrides)))
        recipe = cast(Recipe, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ValueError(f"Bad setting {error.full_key}: {str(error).splitlines()[0]}") from None
    if unknown := set(recipe.stages) - set(STAGES):
        raise ValueError(f"There is no stage {min(unknown)!r}. Choose from {', '.join(STAGES)}.")
    return recipe
