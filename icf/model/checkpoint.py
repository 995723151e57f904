"""Checkpoints: a JSON config, and the tensors in which a model differs from its base."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from icf.core.files import write_atomically
from icf.core.serialization import FileFormat
from icf.model import base
from icf.model.config import ModelConfig
from icf.model.decoder import ForecastModel

FORMAT = FileFormat("icf-checkpoint", 3, "torch")
Size = Literal["full", "small"]
CONFIG_FILE = "icf.json"
TENSORS_FILE = "icf.safetensors"
SHIPPED = Path(__file__).parent.parent / "checkpoint"
# The format 2 release, whose in-context decoder completes a format 1 checkpoint.
FORMAT_2_DIRECTORY = Path(__file__).parent.parent / "format2" / "checkpoint"

# Attributes of the in-context decoder, by the names under which format 2 stored them.
_FORMAT_2_NAMES = {
    "places": "position_embedding",
    "summary": "summary_embedding",
    "first_head": "unconditioned_head",
    "steered_head": "conditioned_head",
    "read_outcome": "outcome_embedding",
    "read_merits": "score_embedding",
    "read_relations": "pair_projection",
    "relate": "pair_embedding",
    "close": "separator_feed_forward",
    "by_step": "step_projection",
    "for_all_steps": "bias_projection",
}


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, Tensor] = field(default_factory=dict)
    base: str | None = None  # a hub name or a directory; None if `tensors` is the whole model
    base_fingerprint: str | None = None

    @classmethod
    def load(cls, source: str | Path | None = None, size: Size = "full") -> Checkpoint:
        """Load the shipped checkpoint, a saved directory, or TimesFM 2.5 by hub name or directory."""
        if size not in ("full", "small"):
            raise ValueError(f"size must be 'full' or 'small', not {size!r}.")
        if size == "small":
            return cls.load(source).drop_base()
        directory = Path(SHIPPED if source is None else source)
        if (directory / TENSORS_FILE).exists() or (directory / CONFIG_FILE).exists():
            return cls._read(directory)
        if directory.is_dir() and not (directory / base.WEIGHTS_FILE).exists():
            raise ValueError(f"{directory} {base.NOT_A_MODEL}: it has no {CONFIG_FILE} and no {base.WEIGHTS_FILE}.")
        if source is None:
            raise ValueError(f"The checkpoint is missing from {SHIPPED}. Install icf again.")
        return cls(ModelConfig(), base=str(directory.resolve() if directory.is_dir() else source))

    @classmethod
    def _read(cls, directory: Path) -> Checkpoint:
        try:
            saved = json.loads((directory / CONFIG_FILE).read_bytes())
            version, settings = saved["format_version"], saved["model"]
            if version > FORMAT.version:
                raise ValueError(f"it has format {version}; upgrade icf")
            path = directory / TENSORS_FILE
            tensors = load_file(path) if version == 1 else FORMAT.load(path)[0]
            if mismatched := set(saved["tensors"]) ^ set(tensors):
                raise ValueError(f"the tensor {min(mismatched)} is in only one of its two files")
            if version == 1:
                settings, tensors = migrate_format_1(settings, tensors)
            tensors = {_migrate_tensor_name(name): value for name, value in tensors.items()}
            checkpoint = cls(ModelConfig.from_dict(settings), tensors, saved["base"], saved["base_fingerprint"])
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise ValueError(f"Cannot read the checkpoint in {directory}: {error}") from None
        if version > 1 or not tensors:  # a copy of the base stays the base
            return checkpoint
        format_2 = cls._read(FORMAT_2_DIRECTORY).drop_base()
        return replace(
            checkpoint,
            config=replace(checkpoint.config, in_context=format_2.config.in_context),
            tensors=tensors | format_2.tensors,
        )

    def save(self, directory: str | Path) -> None:
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        saved = {
            "format_version": FORMAT.version,
            "base": self.base,
            "base_fingerprint": self.base_fingerprint,
            "model": asdict(self.config),
            "tensors": sorted(self.tensors),
        }
        with write_atomically(directory / CONFIG_FILE) as config:
            config.write_text(json.dumps(saved, indent=1) + "\n")
            FORMAT.save(directory / TENSORS_FILE, {name: value.contiguous() for name, value in self.tensors.items()})

    def load_model[M: ForecastModel](
        self, create_model: Callable[[ModelConfig], M], allow_new: bool = False
    ) -> tuple[M, Checkpoint]:
        """Return the model, and this checkpoint with the fingerprint of its base.

        Only training sets `allow_new`, which keeps the initial values of parameters that are not stored.
        """
        state, checkpoint = {}, self
        if self.base is not None and self.config.decoder:
            source = os.environ.get("ICF_BASE", self.base) if self.base == base.BASE else self.base
            weights = base.MappedWeights(base.locate_weights(source))
            fingerprint = base.compute_fingerprint(weights)
            if self.base_fingerprint not in (None, fingerprint):
                raise ValueError(
                    f"This checkpoint was not trained on the weights in {source}. Download its "
                    f"base, {self.base}, again, or set ICF_BASE to a directory that holds it."
                )
            state = base.convert_weights(weights, self.config.decoder, source)
            checkpoint = replace(self, base_fingerprint=fingerprint)
        state |= {name: value.to(torch.float32, copy=True) for name, value in self.tensors.items()}
        # Weights that the base supplies are never allocated or initialized.
        with torch.device("meta" if self.base else "cpu"):
            model = create_model(self.config)
        expected = model.state_dict()
        for name in sorted(expected.keys() | state.keys()):
            if name not in expected:
                raise ValueError(f"The checkpoint holds an unknown tensor, {name}.")
            if name not in state and not allow_new:
                raise ValueError(f"The checkpoint lacks the tensor {name}.")
            if name in state and state[name].shape != expected[name].shape:
                shapes = f"{tuple(state[name].shape)}, not {tuple(expected[name].shape)}"
                raise ValueError(f"The tensor {name} has the shape {shapes}.")
            if name in self.tensors and not state[name].isfinite().all():
                raise ValueError(f"The tensor {name} holds values that are not finite.")
        model.load_state_dict(state, strict=False, assign=True)
        return model, checkpoint

    def drop_base(self) -> Checkpoint:
        """Return the small size: the network without TimesFM."""
        if not (self.config.in_context or self.config.network):
            raise ValueError(
                f'size="small" needs an icf checkpoint with a network, and {self.base or "this"} is not one.'
            )
        tensors = {name: value for name, value in self.tensors.items() if not name.startswith("decoder.")}
        return Checkpoint(
            ModelConfig(decoder=None, in_context=self.config.in_context, network=self.config.network), tensors
        )

    @property
    def id(self) -> str:
        """A hash of the config and the weights."""
        digest = hashlib.sha256(f"{asdict(self.config)} {self.base_fingerprint}".encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def replace_tensors(self, model: ForecastModel, compact: bool = False) -> Checkpoint:
        """Return a copy with the current trainable parameters of `model`. `compact` stores matrices in float16."""
        state = {
            name: parameter.detach().to("cpu", copy=True)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad or ("lora_" in name and not compact)
        }
        # float16 halves the file, with far less rounding error than bfloat16.
        state |= {
            name: value.half() for name, value in state.items() if "lora_" in name or (compact and value.ndim > 1)
        }
        return replace(self, config=model.config, tensors=self.tensors | state)


def migrate_format_1(settings: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Keep the settings and tensors of the TimesFM decoder, and drop format 1's ridge block and mixer."""
    settings = {name: value for name, value in settings.items() if name not in ("block", "mixer")}
    # Views that repeated each point, or that applied only to short histories, had no weights of their own.
    views = [view for view in settings["views"] if view["stretch"] == 1 and view["longest"] is None]
    settings["views"] = [{"context": view["context"], "flip": view["flip"]} for view in views]
    decoder_tensors = {name: value for name, value in tensors.items() if name.startswith("decoder.")}
    if settings["cross_layers"]:
        decoder_tensors["decoder.separator"] = tensors["separator"]
    return settings, decoder_tensors


def _migrate_tensor_name(name: str) -> str:
    if not name.startswith("in_context."):
        return name
    return ".".join(_FORMAT_2_NAMES.get(part, part) for part in name.split("."))
