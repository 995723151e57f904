"""Everything that defines a model, apart from its weights."""

from dataclasses import dataclass, field
from typing import Any

PATCH_LENGTH = 32  # points in a token
OUTPUT_LENGTH = 128  # points that a token predicts


@dataclass(frozen=True)
class DecoderConfig:
    """The defaults are TimesFM 2.5."""

    layers: int = 20
    width: int = 1280
    heads: int = 16
    hidden: int = 1280
    spread_steps: int = 1024
    rotary: bool = True


@dataclass(frozen=True)
class View:
    """One preprocessing of a history for TimesFM. A model's forecast is the average over its views."""

    context: int = 2048  # the number of most recent points
    flip: bool = False  # negate the series
    feeds_back: bool = True  # autoregressive beyond 128 steps; otherwise the spread head gives the median too


@dataclass(frozen=True)
class InContextConfig:
    width: int = 256
    heads: int = 4
    layers: int = 2  # within a window
    separator_layers: int = 2  # from a target to the examples' separators
    step_width: int = 64  # of the heads that work on each step
    reads_outcome: bool = True  # False is the ablation: the separator's state ignores what followed
    classical: bool = True  # False is the ablation: no classical forecasts and no trends among the inputs


@dataclass(frozen=True)
class NetworkConfig:
    width: int = 384
    heads: int = 6
    hidden: int = 1152
    layers: int = 6
    cross_layers: int = 3
    step_width: int = 64
    base_width: int = 1280
    lora_rank: int = 0
    disabled: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "disabled", tuple(self.disabled))  # JSON has only lists


@dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig | None = field(default_factory=DecoderConfig)  # None for the small model
    in_context: InContextConfig | None = None
    network: NetworkConfig | None = None  # format 3; format 2 has `in_context` instead
    views: tuple[View, ...] = (View(), View(flip=True))  # as in the official package
    lora_rank: int = 0
    cross_layers: int = 0  # top layers in which a token also sees the earlier examples
    cross_examples: int = 50
    cross_length: int = 640  # points in each of those, outcome included
    cross_separator: bool = True  # False is the ablation: examples are concatenated without a separator

    def __post_init__(self) -> None:
        layers = self.decoder.layers if self.decoder else 0
        if not 0 <= self.cross_layers <= layers:
            raise ValueError(f"cross_layers must be from 0 to {layers}.")
        if not (self.views and (self.decoder or self.in_context or self.network)):
            raise ValueError("A model needs a view, and a decoder or an in-context decoder.")

    @property
    def uses_examples(self) -> bool:
        return bool(self.network or self.in_context or self.cross_layers)

    @property
    def fuses_zero_shot_base(self) -> bool:
        """Whether TimesFM reads no examples and is fused with the in-context decoder."""
        return bool(self.decoder and self.in_context and not self.cross_layers)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> ModelConfig:
        settings = dict(settings)
        try:
            if "views" in settings:
                settings["views"] = tuple(View(**view) for view in settings["views"])
            for name, part in (("decoder", DecoderConfig), ("in_context", InContextConfig), ("network", NetworkConfig)):
                if settings.get(name) is not None:
                    settings[name] = part(**settings[name])
            return cls(**settings)
        except TypeError as error:
            raise ValueError(f"Bad model setting: {error}") from None
