"""The scale on which effects are additive, and their application to a forecast."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.covariates.smoothing import nanmean, nanquantile

ADDITIVE_OFFSET = 1e4  # relative to a series' size; makes the logarithm linear
SPARSE_SHARE = 0.25  # of zeros, above which effects are plain factors, so that a zero stays zero
MAX_FACTOR = 100.0
NORMAL_SCORES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])
INTERVAL_SCORE = NormalDist().inv_cdf(0.9)


@dataclass(frozen=True)
class _SeriesArrays:
    """Arrays whose first axis is the series."""

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))


@dataclass(frozen=True)
class Scale(_SeriesArrays):
    """Effects add to `gain * log(1 + y / offset)`, on which 0.1 is about 10%. All fields are [series, 1]."""

    offset: np.ndarray
    gain: np.ndarray
    is_signed: np.ndarray  # the series has negative values
    is_multiplicative: np.ndarray  # an effect is a plain factor, with no offset

    @classmethod
    def fit(cls, values: np.ndarray, offset: float | np.ndarray) -> Scale:
        """`offset` is relative to each series' size. A signed series gets additive effects."""
        magnitudes = np.abs(values)
        capped = np.minimum(magnitudes, 20 * nanquantile(np.where(magnitudes > 0, magnitudes, np.nan), 0.5)[:, None])
        size = nanmean(capped)[:, None]
        size = np.where(size > 0, size, 1)
        is_signed = np.fmin.reduce(values, 1)[:, None] < 0
        offsets = size * np.where(is_signed, ADDITIVE_OFFSET, offset)
        is_sparse = nanmean(np.where(np.isnan(values), np.nan, values == 0))[:, None] > SPARSE_SHARE
        # The logarithm's response to growth of the mean. A sparse series grows by having fewer zeros.
        centered = capped - size
        slope = nanmean(centered * np.log1p(capped / offsets)) / np.maximum(nanmean(centered**2), 1e-300)
        response = np.where(is_sparse, slope[:, None] * size, nanmean(capped / (capped + offsets))[:, None])
        gain = np.where(response > 0, 1 / np.maximum(response, 1e-12), 1)
        return cls(offsets, gain, is_signed, ~is_signed & is_sparse & (offset < ADDITIVE_OFFSET))

    def transform(self, values: np.ndarray) -> np.ndarray:
        return self.gain * np.log1p(np.maximum(values / self.offset, -0.5))

    def add_effect(self, values: np.ndarray, effect: np.ndarray) -> np.ndarray:
        """`values` are in the series' units and `effect` is on this scale. Both are [..., series, steps]."""
        power = np.clip(effect / self.gain, -np.log(MAX_FACTOR), np.log(MAX_FACTOR))
        # Among many zeros the scale is nearly linear, so an effect of 2 is a factor of 3, not of e squared.
        linearized = np.sign(power) * np.log1p(self.gain * np.expm1(np.abs(power)))
        power = np.where(self.is_multiplicative, linearized, power)
        return values + (values + self.offset * ~self.is_multiplicative) * np.expm1(power)


@dataclass(frozen=True)
class Effect(_SeriesArrays):
    """One cause's effect over the horizon, on a `Scale`. All fields are [series, horizon]."""

    size: np.ndarray
    estimation_variance: np.ndarray  # of `size`
    noise_variance: np.ndarray  # of the outcome; it was removed from the history, so the baseline lacks it
    is_closed: np.ndarray  # the series is zero, whatever the other effects

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.estimation_variance + self.noise_variance)


@dataclass(frozen=True)
class Shift:
    """The effects that one stage removed from some histories, as they apply to the forecasts."""

    scale: Scale
    total: Effect
    causes: dict[str, Effect] = field(default_factory=dict)
    confounded: tuple[tuple[str, str], ...] = ()  # pairs of causes that are not separately identifiable
    sizes: dict[str, float] = field(default_factory=dict)  # each cause's explained sum of squares

    @classmethod
    def concatenate(cls, parts: Sequence[Shift]) -> Shift:
        names = dict.fromkeys(name for part in parts for name in part.causes)
        return cls(
            Scale.concatenate([part.scale for part in parts]),
            Effect.concatenate([part.total for part in parts]),
            {name: Effect.concatenate([part._get_cause(name) for part in parts]) for name in names},
            tuple(dict.fromkeys(pair for part in parts for pair in part.confounded)),
            {name: size for part in parts for name, size in part.sizes.items()},
        )

    @classmethod
    def create_zero(cls, series_count: int, horizon: int) -> Shift:
        ones, zeros = np.ones((series_count, 1)), np.zeros((series_count, horizon))
        return cls(Scale(ones, ones, ones < 0, ones > 0), Effect(zeros, zeros, zeros, zeros > 0))

    def __getitem__(self, rows: np.ndarray) -> Shift:
        causes = {name: cause[rows] for name, cause in self.causes.items()}
        return replace(self, scale=self.scale[rows], total=self.total[rows], causes=causes)

    def _get_cause(self, name: str) -> Effect:
        return self.causes.get(name) or Shift.create_zero(*self.total.size.shape).total

    @property
    def has_effect(self) -> np.ndarray:
        return ((self.total.size != 0) | (self.total.std > 0) | self.total.is_closed).any(1)

    def restore_effects(self, baseline: Distribution) -> Distribution:
        """The effect is independent of the baseline, so their spreads add in quadrature on the effect's scale."""
        scale, effect, scores = self.scale, self.total, NORMAL_SCORES[:, None, None]
        quantiles = np.moveaxis(baseline.quantiles, -1, 0)
        spread = np.abs(scale.transform(quantiles) - scale.transform(baseline.median))
        widening = np.sign(scores) * (np.hypot(spread, effect.std * scores) - spread)
        quantiles = np.sort(scale.add_effect(quantiles, effect.size + widening), 0)
        # Symmetric noise on a logarithmic scale raises the mean.
        mean = scale.add_effect(baseline.mean, effect.size + effect.noise_variance / (2 * scale.gain))
        quantiles, mean = (np.where(effect.is_closed, 0, part) for part in (quantiles, mean))
        return Distribution(np.moveaxis(quantiles, 0, -1), mean)

    def attribute_effects(self, level: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """One series' `level` [1, horizon] after this shift, and each cause's share [3, horizon] of the change.

        The three rows are the estimate and the limits of its 80% interval, in the series' units.
        """
        size = np.where(self.total.size == 0, 1e-9, self.total.size)
        slope = (self.scale.add_effect(level, size) - level) / size
        closure_count = np.maximum(sum(cause.is_closed.astype(int) for cause in self.causes.values()), 1)
        shares = {}
        for name, cause in self.causes.items():
            margin = np.abs(slope) * cause.std * INTERVAL_SCORE
            share = slope * cause.size + np.concatenate([0 * margin, -margin, margin])
            shares[name] = np.where(self.total.is_closed, -level * cause.is_closed / closure_count, share) + 0.0
        return np.where(self.total.is_closed, 0, self.scale.add_effect(level, self.total.size)), shares


def impute_closed_steps(values: np.ndarray, is_closed: np.ndarray, period: int) -> np.ndarray:
    """Fill closed steps from one period earlier, or else from the last open step."""
    if not is_closed.any():
        return values
    steps, open_values = np.arange(values.shape[1]), np.where(is_closed, np.nan, values)
    last_open = np.maximum.accumulate(np.where(np.isnan(open_values), 0, steps), 1)
    earlier = np.where(steps >= period, np.roll(open_values, period, 1), np.nan)
    filled = np.where(np.isnan(earlier), np.take_along_axis(open_values, last_open, 1), earlier)
    filled = np.where(is_closed & ~np.isnan(values), filled, values)
    return np.where(np.isnan(filled).all(1, keepdims=True), values, filled)
