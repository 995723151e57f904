"""Encoding of covariates, and the regression features that are built from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from icf.covariates.block import Block
from icf.covariates.events import HOLIDAY_COLUMN, MAX_EVENT_OFFSET, OBSERVED_SUFFIX, parse_event_label
from icf.covariates.smoothing import (
    SeasonalWindows,
    compute_autocorrelation,
    compute_ewma,
    compute_phase_means,
    nanmean,
    nanquantile,
    shift_steps,
    tile_profile,
)

MAX_CATEGORIES = 32
KNOT_LEVELS = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)
EXTRAPOLATION_FADE = (3, 6)  # widths of the fitted range, between which extrapolation falls to none
NEAR_ZERO = 0.001  # relative to a series' upper quartile
MIN_PROFILE_CYCLES = 8  # a profile from fewer cycles contains each spike, and so would appear to predict it


@dataclass(frozen=True)
class Signal:
    """An encoded column over history and horizon: 0 at its reference value, and about 1 in size."""

    values: np.ndarray  # [series, steps]
    clipped: np.ndarray  # `values` within the fitted range
    basis: np.ndarray  # [series, k, steps]: the hinges of a number, or the categories
    is_missing: np.ndarray
    extrapolation: np.ndarray  # distance from the fitted range, in its widths; 1 for a new category
    states: np.ndarray  # [series, j, steps]: masks of the conditions that could close a series
    # [series, offset, k, steps]: the categories without observed days, at offsets from 0 to the known lookahead
    occurrences: np.ndarray


@dataclass(frozen=True)
class NumericEncoder:
    name: str
    is_flag: bool = False  # the column has two values
    zero_states: tuple[float, ...] = ()  # its most frequent values on steps where the target is zero
    asinh_scale: float = 0  # for skewed amounts, the size above which they are compressed logarithmically
    is_relative: bool = False  # to each series' own median, as prices are
    is_logarithmic: bool = False
    center: float = 0
    scale: float = 1
    low: float = 0
    high: float = 1
    knots: tuple[float, ...] = ()
    slopes: tuple[float, ...] = ()  # of each knot's hinge, subtracted so that the linear term carries the trend

    @classmethod
    def fit(cls, name: str, block: Block) -> NumericEncoder | None:
        """None for a constant column."""
        raw = np.where(np.isnan(block.values), np.nan, block.gather_column(name)[:, : block.length])
        observed = raw[~np.isnan(raw)]
        distinct, counts = np.unique(observed, return_counts=True)
        if len(distinct) < 2:
            has_gaps = 0 < len(observed) < np.isfinite(block.values).sum()
            return cls(name, True, tuple(distinct), center=distinct[0], high=0) if has_gaps else None
        if len(distinct) == 2:
            center = 0 if 0 in distinct else distinct[counts.argmax()]
            return cls(name, True, tuple(distinct), center=center, scale=distinct.sum() - 2 * center)
        at_zero, counts = np.unique(raw[find_zeros(block)], return_counts=True)
        zero_states = tuple(at_zero[np.argsort(-counts, kind="stable")[:1]])
        medians = nanquantile(raw, 0.5)[:, None]
        within, across = np.nanmean(np.abs(raw - medians)), np.nanmean(np.abs(medians - np.nanmedian(medians)))
        is_relative = bool(across > 0.7 * within)
        is_logarithmic = is_relative and bool(distinct[0] > 0)
        is_skewed = distinct[0] >= 0 and not is_logarithmic and observed.mean() > 1.5 * np.median(observed)
        asinh_scale = float(np.median(observed[observed > 0])) if is_skewed else 0
        encoder = cls(name, False, zero_states, asinh_scale, is_relative, is_logarithmic)
        return encoder._fit_range(encoder._transform(raw, block.length))

    def _fit_range(self, transformed: np.ndarray) -> NumericEncoder | None:
        values = np.sort(transformed[~np.isnan(transformed)])
        center = 0 if self.is_relative else float(np.median(values))
        # A typo such as 9999 must not set the range.
        distinct = np.unique(values)
        trim = -(-len(distinct) // 50) if len(distinct) > 4 else 0
        margin = 2 * (distinct[-1 - trim] - distinct[trim])
        values = values[(values >= distinct[trim] - margin) & (values <= distinct[-1 - trim] + margin)] - center
        if not (scale := float(values.std())):
            return None
        values /= scale
        low, high, varying = values[0], values[-1], values[values != 0] if (values == 0).mean() > 0.5 else values
        knots = tuple(
            knot for knot in np.unique(np.quantile(varying, KNOT_LEVELS).round(2)) if low + 0.1 < knot < high - 0.1
        )
        slopes = tuple(float((values - values.mean()) @ np.maximum(values - knot, 0)) / len(values) for knot in knots)
        return replace(self, center=center, scale=scale, low=low, high=high, knots=knots, slopes=slopes)

    def _transform(self, raw: np.ndarray, length: int) -> np.ndarray:
        if self.asinh_scale:
            raw = np.arcsinh(raw / self.asinh_scale)
        if self.is_logarithmic:
            raw = np.log(np.maximum(raw, 1e-100))
        if not self.is_relative:
            return raw
        # A product with no history takes its reference price from its plan.
        median = nanquantile(raw[:, :length], 0.5)
        return raw - np.where(np.isnan(median), nanquantile(raw, 0.5), median)[:, None]

    def encode(self, block: Block) -> Signal:
        raw = block.gather_column(self.name)
        values = (self._transform(raw, block.length) - self.center) / self.scale
        is_missing = np.isnan(values)
        values = np.nan_to_num(values if self.is_flag else _impute_gaps(values, block.length))
        clipped, width = np.clip(values, self.low, self.high), self.high - self.low or 1
        excess = (values - clipped) / width
        # Near the fitted range the trend continues and saturates. Far from it, even its sign is unsupported.
        values = clipped + width * np.tanh(excess) * np.interp(np.abs(excess), EXTRAPOLATION_FADE, (1, 0))
        knots, slopes = np.array(self.knots)[:, None], np.array(self.slopes)[:, None]
        hinges = np.maximum(clipped[:, None] - knots, 0) - np.maximum(-knots, 0) - slopes * clipped[:, None]
        states = raw[:, None] == np.array(self.zero_states)[:, None]
        return Signal(values, clipped, hinges, is_missing, np.abs(excess), states, hinges[:, None, :0])


def _impute_gaps(values: np.ndarray, length: int) -> np.ndarray:
    """A gap decays from the last value to the reference, at the column's own autocorrelation."""
    if not (is_missing := np.isnan(values)).any():
        return values
    past, steps = values[:, :length], np.arange(values.shape[1])
    decay = 1 - nanmean(np.diff(past, prepend=np.nan) ** 2) / np.maximum(2 * nanmean(past**2), 1e-12)
    last = np.maximum.accumulate(np.where(is_missing, 0, steps), 1)
    return np.take_along_axis(values, last, 1) * decay.clip(0, 1)[:, None] ** (steps - last)


def find_zeros(block: Block) -> np.ndarray:
    magnitudes = np.abs(block.values)
    return magnitudes <= NEAR_ZERO * nanquantile(magnitudes, 0.75)[:, None]


@dataclass(frozen=True)
class CategoricalEncoder:
    """The signal is 1 for any category but the reference, so a new category gets the others' mean effect.

    In the holiday column a step may have several categories, each counted by its days in that step.
    """

    name: str
    reference: str | None  # None for an empty cell
    categories: tuple[str, ...]  # most frequent first
    median_counts: np.ndarray  # of each category, in the steps that have it
    max_counts: np.ndarray
    is_flag = True

    @classmethod
    def fit(cls, name: str, block: Block) -> CategoricalEncoder | None:
        labels = _parse_labels(name, block)
        codes = _gather_codes(name, block)[:, : block.length][~np.isnan(block.values)]
        frequencies = np.bincount(codes, minlength=len(labels))
        counts: dict[str | None, list[int]] = {}
        for code in np.flatnonzero(frequencies):
            names: list[str | None] = [each.removesuffix(OBSERVED_SUFFIX) for each in labels[code][0]] or [None]
            for category in dict.fromkeys(names):
                counts.setdefault(category, []).extend([names.count(category)] * frequencies[code])
        ranked = sorted(counts, key=lambda category: -len(counts[category]))
        is_blank_reference = name == HOLIDAY_COLUMN or len(counts.get(None, ())) > 0.2 * len(codes)
        reference = None if is_blank_reference else next(iter(ranked), None)
        if not (categories := tuple(each for each in ranked if each is not None and each != reference)):
            return None
        statistics = np.array([np.quantile(counts[each], [0.5, 1]) for each in categories[:MAX_CATEGORIES]])
        return cls(name, reference, categories, *statistics.T)

    def encode(self, block: Block) -> Signal:
        labels, count = _parse_labels(self.name, block), len(self.median_counts)
        indices = {category: min(index, count) for index, category in enumerate(self.categories)}
        # [label, offset, is observed, category]; the last two categories are the rare ones and the new ones
        table = np.zeros((len(labels), min(max(map(len, labels)), MAX_EVENT_OFFSET + 1), 2, count + 2), np.float32)
        for code, lines in enumerate(labels):
            for offset, names in enumerate(lines):
                for name in names:
                    if (category := name.removesuffix(OBSERVED_SUFFIX)) != self.reference:
                        table[code, offset, int(category != name), indices.get(category, count + 1)] += 1
        codes, totals = _gather_codes(self.name, block), table[:, 0].sum(1)
        basis, occurrences = (
            np.moveaxis(
                (np.minimum(part[..., :count], self.max_counts) / self.median_counts).astype("f4")[codes], 1, -1
            )
            for part in (totals, table[:, :, 0])
        )
        values, is_new = 1.0 * totals.any(1)[codes], (totals[:, -1] > 0)[codes] & ~basis.any(1)
        if self.name == HOLIDAY_COLUMN and block.days is not None:
            # A holiday that the history lacks, such as a newly added eve, extends the holiday next to it.
            day = SeasonalWindows.from_seasons(block.panel.seasons).steps_per_day
            for lag in (day, -day) * MAX_EVENT_OFFSET if is_new.any() else ():
                basis += shift_steps(basis, lag) * is_new[:, None]
                is_new &= ~basis.any(1)
        states = np.concatenate([basis >= 1, occurrences[:, 0] >= 1, values[:, None] == [[0], [1]]], 1)
        return Signal(values, values, basis, np.zeros(codes.shape, bool), 1.0 * is_new, states, occurrences)


def _parse_labels(name: str, block: Block) -> list[list[list[str]]]:
    """[code][offset]: the categories of each label, and last those of an empty cell."""
    labels = block.get_labels(name)
    return [*(parse_event_label(label) if name == HOLIDAY_COLUMN else [[label]] for label in labels), [[]]]


def _gather_codes(name: str, block: Block) -> np.ndarray:
    return np.nan_to_num(block.gather_column(name), nan=len(block.get_labels(name))).astype(np.int64)


type Encoder = NumericEncoder | CategoricalEncoder


def fit_encoder(name: str, block: Block) -> Encoder | None:
    return (CategoricalEncoder if block.get_labels(name) else NumericEncoder).fit(name, block)


@dataclass(frozen=True)
class Term:
    """A group of features that is selected and weighted as a unit."""

    column: str
    kind: Literal[
        "linear",
        "basis",
        "missing",
        "lag",
        "adjacent",  # the day before or after a flag
        "adjacent_basis",
        "carryover",
        "carryover_basis",
        "profile",  # the interaction with the series' own seasonal profile
        "phase",  # the interaction with harmonics of the day or the period
        "interaction",
        "event",  # single holidays with a large effect, on or around their steps
        "event_rest_day",  # the degree to which those steps resemble a Sunday
    ]
    lag: int = 0  # negative for a lead
    other_column: str = ""
    events: tuple[tuple[int, int], ...] = ()  # (offset in days, category index)


@dataclass(frozen=True)
class Design:
    """Builds the features of terms for one block."""

    block: Block
    signals: dict[str, Signal]
    target: np.ndarray  # [series, length], on the scale where effects add; NaN where it is not fitted
    windows: SeasonalWindows

    def build_features(self, terms: list[Term]) -> tuple[np.ndarray, np.ndarray]:
        """[series, feature, step], and each feature's index in `terms`."""
        parts = [self._build_term(term) for term in terms]
        empty = np.empty((len(self.target), 0, self.block.length + self.block.horizon))
        term_indices = np.repeat(np.arange(len(terms)), [part.shape[1] for part in parts]).astype(np.int64)
        return np.concatenate([empty, *parts], 1, dtype=np.float32), term_indices

    def _build_term(self, term: Term) -> np.ndarray:
        signal, half_lives = self.signals[term.column], self.windows.half_lives
        values = signal.clipped[:, None]
        match term.kind:
            case "linear":
                return signal.values[:, None]
            case "basis":
                return signal.basis
            case "missing":
                return signal.is_missing[:, None] * 1.0
            case "lag":
                return self._shift(values, term.lag, compute_autocorrelation(values[..., : self.block.length]))
            case "adjacent":
                shifted = self._shift(values, term.lag * self.windows.steps_per_day)
                nearby = self.build_event_indicators(term.column, term.lag).max(1, keepdims=True, initial=0)
                return (np.maximum(shifted, nearby) if term.column == HOLIDAY_COLUMN else shifted) * (values == 0)
            case "adjacent_basis":
                return self.build_event_indicators(term.column, term.lag) * (values == 0)
            case "carryover":
                return np.concatenate([self._compute_carryover(values, half_life) for half_life in half_lives], 1)
            case "carryover_basis":
                return self._compute_carryover(signal.basis, half_lives[-2])
            case "profile":
                return values * self._profiles[0]
            case "phase":
                return values * self._harmonics
            case "interaction":
                return values * self.signals[term.other_column].clipped[:, None]
            case "event" | "event_rest_day":
                return self._build_events(term)

    def _shift(self, values: np.ndarray, lag: int, persistence: np.ndarray | float = 0) -> np.ndarray:
        """A lead is extrapolated past the end of the plan and of the history, so one baseline serves all plans."""
        shifted = shift_steps(values, lag)
        for start, end in ((0, self.block.length), (self.block.length, values.shape[-1])) if lag < 0 else ():
            shifted[..., max(end + lag, start) : end] = persistence * values[..., end - 1, None]
        return shifted

    def build_event_indicators(self, column: str, offset: int, categories: list[int] | None = None) -> np.ndarray:
        """[series, category, step]: the steps that lie `offset` days after a category ends, or before it starts."""
        signal, selected = self.signals[column], slice(None) if categories is None else categories
        if offset == 0:
            return signal.basis[:, selected]
        occurs, is_closer = signal.occurrences[:, :, selected] > 0, False
        for distance in range(abs(offset) + 1):
            shifted = self._shift(occurs[:, 0], int(np.sign(offset)) * distance * self.windows.steps_per_day)
            if offset < 0 and distance < occurs.shape[1]:
                shifted |= occurs[:, distance]
            indicators, is_closer = shifted & np.logical_not(is_closer), is_closer | shifted
        return indicators.astype(np.float32)

    def _build_events(self, term: Term) -> np.ndarray:
        signal, features = self.signals[term.column], []
        for category in dict.fromkeys(category for _, category in term.events):
            offsets = [offset for offset, other in term.events if other == category]
            indicators = [self.build_event_indicators(term.column, offset, [category]) for offset in offsets]
            if term.kind == "event_rest_day":
                # One coefficient for all offsets, so an eve seen only on weekends borrows it from its holiday.
                features.append(np.max(indicators, 0) * self._profiles[1])
                continue
            features += indicators
            if 0 in offsets:
                days, actual = signal.basis[:, [category]], signal.occurrences[:, 0, [category]]
                # Contrasts with an equal effect on all days: for observed days, or for the step of the first day.
                is_first = (actual > 0) & (shift_steps(actual, 1) == 0)
                features.append(days - (actual if self.block.days is not None else is_first))
        return np.concatenate(features, 1)

    def _compute_carryover(self, values: np.ndarray, half_life: float) -> np.ndarray:
        has_started = 1.0 * (self.block.starts[:, None, None] + np.arange(values.shape[-1]) >= 0)
        return compute_ewma(values, half_life) / np.maximum(compute_ewma(has_started, half_life), 1e-9)

    @cached_property
    def _profiles(self) -> tuple[np.ndarray, np.ndarray]:
        """[series, k, step]: the components of each series' profile; and Sunday's difference from that profile."""
        block, windows, mask = self.block, self.windows, 1.0 * ~np.isnan(self.target)
        day, period = windows.steps_per_day, windows.period
        profile = windows.estimate_profile(windows.remove_level(np.nan_to_num(self.target), mask), mask)
        parts, rest_day = [profile], np.zeros_like(profile)
        if block.days is not None:
            is_sunday = 1.0 * ((block.days[:, : block.length] + 3) % 7 == 6)
            sunday = compute_phase_means(tile_profile(profile, block.length), is_sunday, day)
            rest_day = tile_profile(sunday, period) - profile
        if period > day > 1:
            daily = tile_profile(compute_phase_means(profile, np.ones_like(profile), day), period)
            parts = [daily, profile - daily, rest_day]
        stacked = np.stack([*parts, rest_day], 1) / (np.sqrt((profile**2).mean(1))[:, None, None] + 1e-12)
        stacked[mask.sum(1) < MIN_PROFILE_CYCLES * (day if day > 1 else period)] = 0
        tiled = tile_profile(stacked, block.length, block.horizon)
        return tiled[:, :-1], tiled[:, -1:]

    @cached_property
    def _harmonics(self) -> np.ndarray:
        """Of the day, or else of the period, with a phase from the panel's dates so that all series agree."""
        period = self.windows.steps_per_day if self.windows.steps_per_day > 1 else self.windows.period
        dates = self.block.panel.ends[self.block.rows, None] + np.arange(-self.block.length, self.block.horizon)
        angles = 2 * np.pi * (dates % period)[:, None] / period * np.arange(1, min(period // 2, 3) + 1)[:, None]
        return np.concatenate([np.cos(angles), np.sin(angles)], 1)
