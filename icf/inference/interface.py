"""The inputs and outputs of `icf.predictor`, which every checkpoint format shares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from icf.core.options import Precision
from icf.core.panel import Panel
from icf.model.checkpoint import Checkpoint
from icf.model.decoder import ForecastModel
from icf.model.windows import MAX_HISTORY

type ProgressCallback = Callable[[int], object]  # receives the number of targets completed since its last call
OWN_HISTORY = -1


@dataclass(frozen=True)
class Predictor:
    """A model that is ready for inference, and the settings of its example sampler."""

    model: ForecastModel
    checkpoint: Checkpoint  # with the fingerprint of its base
    precision: Precision
    max_examples: int | None = None  # None is the model's default
    seed: int = 0

    @property
    def uses_examples(self) -> bool:
        return self.model.config.uses_examples

    @property
    def context_length(self) -> int:
        """The most recent steps of a history that the model reads."""
        return MAX_HISTORY if self.model.config.network else self.model.config.views[0].context


@dataclass(frozen=True)
class PanelRequest:
    """Targets, and the pool of series that their examples come from.

    A target sees the pool only as it was known on the date on which its forecast starts. A target with no values is
    forecast from the pool alone, and its forecast is NaN if the pool has no values by then.
    """

    targets: Panel
    pool: Panel | None  # None is zero-shot; an empty pool leaves each target its own history as examples
    # [pool], for targets with no values. True: the series' first values are a launch, and the target's should resemble
    # them. False: the series is established, and the target should resemble it on the same dates. None is all True.
    pool_launched: np.ndarray | None = None
    allow_negative: bool = False  # lifts the floor at zero of targets that were never negative


@dataclass(frozen=True)
class ExampleAttention:
    """The example windows to which one target attended."""

    pool_rows: np.ndarray  # [windows]: the series in the pool, or OWN_HISTORY for the target
    cutoffs: np.ndarray  # [windows]: the position in that series at which the outcome starts
    kinds: np.ndarray  # [windows] of str: why the window was sampled
    weights: np.ndarray  # [windows]: positive shares of the attention
    outcomes: np.ndarray  # [windows, steps], in the series' units; a forecast where the outcome is not known yet

    @classmethod
    def create_empty(cls) -> ExampleAttention:
        indices = np.empty(0, dtype=np.int64)
        return cls(indices, indices, np.empty(0, dtype=str), np.empty(0), np.empty((0, 0)))
