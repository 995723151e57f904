"""A model's predictive distribution, and the quantile function that interpolates it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from icf.core.metrics import DECILES

QUANTILE_LEVELS = (0.01, 0.05, *DECILES.tolist(), 0.95, 0.99)
MEDIAN_POSITION = QUANTILE_LEVELS.index(0.5)
DECILE_POSITIONS = slice(2, -2)
# An average over these levels approximates an expectation.
UNIFORM_LEVELS = (np.arange(40) + 0.5) / 40

_LEVELS = np.array(QUANTILE_LEVELS)
# As a share of the 80% interval. A smaller mismatch of the mean is the model's noise and says nothing about the tail.
_MEAN_TOLERANCE = 0.02


@dataclass(frozen=True)
class Distribution:
    """The marginal distribution of each series and step. Indexing selects or assigns series."""

    quantiles: np.ndarray  # [series, horizon, 13], at QUANTILE_LEVELS
    mean: np.ndarray  # [series, horizon]

    @classmethod
    def from_deciles(cls, deciles: np.ndarray, mean: np.ndarray | None = None) -> Distribution:
        """Extrapolate the tails of `deciles` [..., 9]. `mean` defaults to their average."""
        quantiles = _interpolate_quantiles(deciles, DECILES, _LEVELS)
        quantiles[..., DECILE_POSITIONS] = deciles
        return cls(quantiles, deciles.mean(-1) if mean is None else mean)

    @classmethod
    def create_empty(cls, series_count: int, horizon: int) -> Distribution:
        """Create a distribution that is NaN everywhere."""
        return cls(np.full((series_count, horizon, len(_LEVELS)), np.nan), np.full((series_count, horizon), np.nan))

    @property
    def deciles(self) -> np.ndarray:
        return self.quantiles[..., DECILE_POSITIONS]

    @property
    def median(self) -> np.ndarray:
        return self.quantiles[..., MEDIAN_POSITION]

    def apply_floors(self, floors: np.ndarray) -> Distribution:
        """Raise the quantiles and the mean to each series' lower bound, `floors` [series]."""
        return Distribution(np.maximum(self.quantiles, floors[:, None, None]), np.maximum(self.mean, floors[:, None]))

    def __getitem__(self, rows: Any) -> Distribution:
        return Distribution(self.quantiles[rows], self.mean[rows])

    def __setitem__(self, rows: Any, other: Distribution) -> None:
        self.quantiles[rows], self.mean[rows] = other.quantiles, other.mean


@dataclass(frozen=True)
class QuantileFunction:
    """The quantile at any level, for each series and step. Indexing selects among those.

    It is linear in the logit of the level between QUANTILE_LEVELS, and has exponential tails beyond them. The slope of
    the upper tail makes its integral agree with the mean, as when a part sells in one month of two hundred.
    """

    quantiles: np.ndarray  # [..., 13]
    mean: np.ndarray
    floors: np.ndarray
    extra_tail_slope: np.ndarray  # added to the extrapolated slope above the highest level

    @classmethod
    def from_distribution(cls, distribution: Distribution, floors: np.ndarray) -> QuantileFunction:
        """`floors` [series] are lower bounds; -inf is none."""
        distribution = distribution.apply_floors(floors)
        quantiles, mean = distribution.quantiles, distribution.mean
        floors = np.broadcast_to(floors[:, None], mean.shape)
        mismatch = mean - integrate_quantiles(quantiles)
        tolerance = _MEAN_TOLERANCE * (distribution.deciles[..., -1] - distribution.deciles[..., 0])
        mismatch = (mismatch - mismatch.clip(-tolerance, tolerance)) * compute_skewness(quantiles, floors)
        slope = (quantiles[..., -1] - quantiles[..., -2]) / np.diff(_logit(_LEVELS[-2:]))[0]
        # A unit of slope above the highest level adds -log(level) to the integral.
        return cls(quantiles, mean, floors, np.maximum(mismatch / -np.log(_LEVELS[-1]), -slope))

    def __getitem__(self, index: Any) -> QuantileFunction:
        return QuantileFunction(*(array[index] for array in vars(self).values()))

    def evaluate(self, levels: np.ndarray) -> np.ndarray:
        """Return the quantiles [..., len(levels)]."""
        quantiles = _interpolate_quantiles(self.quantiles, _LEVELS, levels)
        in_tail = levels > _LEVELS[-1]
        quantiles[..., in_tail] += self.extra_tail_slope[..., None] * (_logit(levels[in_tail]) - _logit(_LEVELS[-1]))
        return np.maximum(quantiles, self.floors[..., None], out=quantiles)

    def compute_clipped_mean(self, lower: float, upper: float) -> np.ndarray:
        """Return the mean after clipping to [lower, upper]. It changes even if the mean itself is within them."""
        mean = self.mean
        if np.isfinite([lower, upper]).any():
            for levels in np.split(UNIFORM_LEVELS, 4):  # in chunks, to bound memory
                quantiles = self.evaluate(levels)
                mean = mean + (quantiles.clip(lower, upper) - quantiles).sum(-1) / len(UNIFORM_LEVELS)
        return mean.clip(lower, upper)


def integrate_quantiles(quantiles: np.ndarray) -> np.ndarray:
    """Return the mean that `quantiles` [..., 13] imply when they are linear in the logit of the level."""
    inner = _LEVELS[1:-1]
    # The antiderivative of the logit, which is 0 at both ends. The outermost segments extend to 0 and 1.
    antiderivative = np.pad(inner * np.log(inner) + (1 - inner) * np.log(1 - inner), 1)
    widths, logits = np.diff(np.r_[0, inner, 1]), _logit(_LEVELS)
    upper_weights = (np.diff(antiderivative) - widths * logits[:-1]) / np.diff(logits)
    return quantiles @ (np.r_[widths - upper_weights, 0] + np.r_[0, upper_weights])


def compute_skewness(quantiles: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Return the Bowley skewness of the outermost `quantiles`, clipped to [0, 1]. A point mass at `floors` has 1."""
    low, median, high = (quantiles[..., index] for index in (0, quantiles.shape[-1] // 2, -1))
    return np.divide(high + low - 2 * median, high - low, out=1.0 * (low == floors), where=high > low).clip(0, 1)


def _interpolate_quantiles(quantiles: np.ndarray, known_levels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    known, requested = _logit(known_levels), _logit(levels)
    left = np.clip(np.searchsorted(known, requested, side="right") - 1, 0, len(known) - 2)
    fraction = (requested - known[left]) / (known[left + 1] - known[left])
    return quantiles[..., left] + fraction * np.diff(quantiles)[..., left]


def _logit(levels: np.ndarray) -> np.ndarray:
    return np.log(levels / (1 - levels))
