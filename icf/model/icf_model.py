"""The network with its frozen base, TimesFM 2.5: the full size's input, and the teacher in training."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from icf.model import decoder as timesfm
from icf.model.config import PATCH_LENGTH, ModelConfig
from icf.model.network import Network
from icf.model.windows import Tokens, attend_within_windows


class ICFModel(timesfm.ForecastModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.network
        with torch.device("cpu"):  # the base supplies none of these weights
            self.network = Network(config.network)

    @torch.no_grad()
    def run_base(
        self, history: Tensor, tokens: Tokens, scope: Any, selected: Tensor, horizon: int
    ) -> tuple[Tensor, Tensor]:
        """The states and the deciles [selected, horizon, 9] of the `selected` tokens, in the units of `history`.

        TimesFM reads no gaps, so each is filled with the value before it.
        """
        decoder, columns = self.decoder, torch.arange(history.shape[1], device=history.device)
        assert decoder
        filled = history.gather(1, columns.where(history == history, 0).cummax(1).values)
        patches = tokens.gather(filled, torch.arange(-PATCH_LENGTH, 0, device=history.device))
        _, mean, deviation = tokens.compute_statistics(patches)
        normalized = ((patches - mean) / deviation.where(deviation > 0, 1)).nan_to_num()
        inputs = timesfm.Tokens(torch.cat([normalized, patches.isnan()], 1), tokens.positions, tokens.positions < 0, [])
        states = decoder(inputs, [scope] * len(decoder.layers), selected)
        deciles = decoder.predict_median(states, horizon)[..., None] + decoder.predict_decile_offsets(states, horizon)
        return states, mean[selected, None] + deviation[selected, None] * deciles


@dataclass(frozen=True)
class BlockScope:
    """An attention scope for TimesFM whose shapes depend only on the number of tokens, so a layer compiles once."""

    mask: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attend_within_windows(queries, keys, values, self.mask)
