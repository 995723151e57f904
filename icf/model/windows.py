"""The network's inputs: windows of series, their tokens, and which examples each target may see.

A window is a series and a cutoff. Its history lies before the cutoff and its outcome after it.
The legend of shapes is in `icf.model.network`.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from icf.model.config import PATCH_LENGTH

MAX_TOKENS = 32  # in a window
MAX_HISTORY = 1536  # points that the seasonal lags reach; the tokens cover the last 1,024
_MAX_LEVEL = 1e3  # in ranges of the history; above it, float32 would lose the variation


@dataclass(frozen=True)
class Batch:
    values: Tensor  # float64: every series, end to end
    cutoffs: Tensor  # [w]: indices into `values`
    history_lengths: Tensor  # [w]; may be 0
    outcome_lengths: Tensor  # [w]; 0 for a target, and for a series that is running on the forecast's date
    token_counts: Tensor  # [w]
    horizons: Tensor  # [w]
    seasons: Tensor  # [w, 2]: the short and the long period, in steps
    series: Tensor  # [w]
    dates: Tensor  # [w]: of the cutoff, in steps
    ages: Tensor  # [w]: steps since the first sale
    is_launched: Tensor  # [w]: the series began after the earliest of its pool
    targets: Tensor  # [b, q]: window indices
    examples: Tensor  # [b, m]: window indices
    visible: Tensor  # [b, q, m]: never true for an outcome dated after the target's cutoff
    running_columns: Tensor  # [b, m]: the column of the running window of each example's series, or -1
    token_count: int
    history_width: int  # at least the longest history, in whole patches
    horizon: int  # the longest of `horizons`

    def to(self, device: torch.device) -> Self:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def read_values(self, start: int, stop: int, future_lengths: Tensor) -> Tensor:
        """[w, stop - start]: the values at these offsets from each cutoff, and NaN outside the window."""
        offsets = torch.arange(start, stop, device=self.values.device)
        inside = (offsets >= -self.history_lengths[:, None]) & (offsets < future_lengths[:, None])
        return self.values[(self.cutoffs[:, None] + offsets) * inside].where(inside, torch.nan)


@dataclass(frozen=True)
class ScaledWindows:
    """Windows in float32. A value in the series' units is offset + unit * value."""

    history: Tensor  # [w, history_width]
    outcome: Tensor  # [w, h]
    offset: Tensor  # [w, 1], float64
    unit: Tensor  # [w, 1], float64

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        history = batch.read_values(-batch.history_width, 0, batch.outcome_lengths)
        return cls.from_values(history, batch.read_values(0, batch.horizon, batch.outcome_lengths))

    @classmethod
    def from_values(cls, history: Tensor, outcome: Tensor) -> Self:
        low = history.nan_to_num(torch.inf).amin(1, keepdim=True)
        high = history.nan_to_num(-torch.inf).amax(1, keepdim=True)
        margin = _MAX_LEVEL * (high - low)
        offset = ((low - margin).clamp(min=0) + (high + margin).clamp(max=0)).where(high > low, 0)
        size = (high - offset).maximum(offset - low)
        # An empty or all-zero history is the same in any unit, so its outcome can set one without leaking.
        outcome_size = outcome.abs().nan_to_num().amax(1, keepdim=True)
        unit = size.where(size > 0, outcome_size.where(outcome_size > 0, 1))
        return cls(
            ((history - offset) / unit).float(), ((outcome - offset) / unit).clamp(-1e9, 1e9).float(), offset, unit
        )


@dataclass(frozen=True)
class Tokens:
    """The tokens of all windows, end to end, so that matrix products never touch padding."""

    windows: Tensor  # [t]
    positions: Tensor  # [t], from 0 in each window
    stops: Tensor  # [t]: the column of the history after each patch
    last: Tensor  # [w]: the index of each window's last token
    mask: Tensor  # [ceil(t / 32), 1, 32, 64]

    @classmethod
    def from_counts(cls, counts: Tensor, token_count: int, history_width: int) -> Self:
        windows, last = torch.repeat_interleave(counts, output_size=token_count), counts.cumsum(0) - 1
        remaining = last[windows] - torch.arange(token_count, device=counts.device)
        positions = counts[windows] - 1 - remaining
        columns = torch.arange(2 * MAX_TOKENS, device=counts.device)
        distances = columns[MAX_TOKENS:, None] - columns
        max_distances = F.pad(positions, (0, -token_count % MAX_TOKENS)).view(-1, 1, MAX_TOKENS, 1)
        mask = (distances >= 0) & (distances <= max_distances)
        return cls(windows, positions, history_width - remaining * PATCH_LENGTH, last, mask)

    def gather(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """[t, k]: each token's row at `offsets` from the end of its patch, and NaN before the row's start."""
        columns = self.stops[:, None] + offsets
        return rows[self.windows[:, None], columns.clamp(min=0)].where(columns >= 0, torch.nan)

    def accumulate(self, values: Tensor) -> Tensor:
        """Cumulative sums of [t, k] within each window."""
        table = values.new_zeros(len(self.last), MAX_TOKENS, values.shape[1])
        table[self.windows, self.positions] = values
        return table.cumsum(1)[self.windows, self.positions]

    def compute_statistics(self, patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[t, 1] each: the count, mean and standard deviation of each window's observed values so far."""
        values = patches.double().nan_to_num()
        sums = torch.stack([(patches == patches).sum(1), values.sum(1), values.square().sum(1)], 1)
        count, total, squares = self.accumulate(sums).split(1, 1)
        mean = total / count.clamp(min=1)
        variance = squares / count.clamp(min=1) - mean.square()
        return count.float(), mean.float(), variance.where(variance > 1e-13 * mean.square(), 0).sqrt().float()


def attend_within_windows(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Causal attention on [t, heads, head width], with `Tokens.mask` and the queries already scaled.

    No window is longer than a block of 32 tokens, so a block attends to itself and to the one before it.
    """
    padding = (0, 0, 0, 0, 0, -len(queries) % MAX_TOKENS)
    q, k, v = (F.pad(x, padding).unflatten(0, (-1, MAX_TOKENS)).transpose(1, 2) for x in (queries, keys, values))
    k, v = (torch.cat([x.roll(1, 0), x], 2) for x in (k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=1.0)
    return mixed.transpose(1, 2).flatten(0, 1).flatten(1)[: len(queries)]
