"""Which windows become a target's examples. Training and inference both choose through here.

The choice depends on the target and the pool, never on the other targets, and no example holds a value dated
after the target's forecast starts. A window is a key: one integer, so that equal windows are encoded once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from icf.core.panel import Panel, Seasons
from icf.inference.seasonality import detect_periods, detect_shared_period
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH
from icf.model.windows import MAX_HISTORY, MAX_TOKENS

NO_WINDOW = -1
# A short target's examples are cropped to about its length, so that their errors are like its own.
_CROPS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_HISTORY])
_MAX_GAP = 96  # at the end of a history; a longer one is shortened by whole seasons
_MAX_CANDIDATES = 1024  # series of the pool that one context considers
_KEY_SHAPE = (1 << 36, MAX_HISTORY + 1, MAX_TOKENS + 1, OUTPUT_LENGTH + 1)

type Selection = dict[str, np.ndarray]  # keys by kind of window: "running", "launch", "season", "recent" or "alike"


@dataclass(frozen=True)
class SamplerConfig:
    max_examples: int = 256  # windows that the targets of one date share
    windows_per_series: int = 6  # at most, for long targets; short ones get four times as many
    own_windows: int = 4  # of each target's own past, in a small pool
    neighbor_windows: int = 8  # likewise, of the closest matches in the pool
    rare_date_examples: int = 16  # in place of `max_examples`, on a date that few of the pool's series end on
    example_tokens: int = 4
    running_tokens: int = 12
    align: Literal["calendar", "age"] = "calendar"
    seed: int = 0


class Windows(NamedTuple):
    """Keys, unpacked."""

    series: np.ndarray
    cutoffs: np.ndarray
    history_lengths: np.ndarray
    token_counts: np.ndarray
    outcome_lengths: np.ndarray


@dataclass(frozen=True, eq=False)
class Source:
    """The series that windows are cut from: the pool, then the targets that are not in it."""

    panel: Panel
    pool_size: int | None  # None for zero-shot; with 0, a target has only its own past
    pool_launched: np.ndarray | None = None  # whether each pool series' first rows are a launch; None if unknown

    @cached_property
    def observed(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.panel.values))

    @cached_property
    def first_values(self) -> np.ndarray:
        return self._find_first(self.observed)

    @cached_property
    def first_sales(self) -> np.ndarray:
        return self._find_first(np.flatnonzero(np.abs(self.panel.values) > 0))

    def _find_first(self, indices: np.ndarray) -> np.ndarray:
        """Each series' first position among these flat `indices`, or else its length."""
        offsets = self.panel.offsets
        first = np.append(indices, len(self.panel.values))[np.searchsorted(indices, offsets)]
        return np.minimum(first - offsets, self.panel.lengths)

    def find_stops(self, series: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """One past each series' last observed value before `positions`, or else 0."""
        offsets = self.panel.offsets[series]
        counts = np.searchsorted(self.observed, offsets + positions)
        return np.maximum((self.observed[counts - 1] + 1) * (counts > 0) - offsets, 0) if self.observed.size else counts

    def pack_keys(
        self, series: np.ndarray, cutoffs: np.ndarray, max_history: int, max_tokens: int, outcomes: np.ndarray | int = 0
    ) -> np.ndarray:
        lengths = np.clip(cutoffs - self.first_values[series], 0, max_history)
        tokens = np.clip(-(-lengths // PATCH_LENGTH), 1, max_tokens)
        parts = (self.panel.offsets[series] + series + cutoffs, lengths, tokens, outcomes)
        return np.ravel_multi_index(np.broadcast_arrays(*parts), _KEY_SHAPE, mode="clip")

    def unpack_keys(self, keys: np.ndarray) -> Windows:
        indices, *lengths = np.unravel_index(keys, _KEY_SHAPE)
        starts = self.panel.offsets + np.arange(len(self.panel))
        series = np.searchsorted(starts, indices, side="right") - 1
        return Windows(series, indices - starts[series], *lengths)


@dataclass(frozen=True)
class Cohort:
    """Targets that share their examples: they have one date, one season and histories of like length."""

    indices: np.ndarray  # into the `series` that were grouped
    series: np.ndarray
    cutoffs: np.ndarray
    date: float
    seasons: Seasons
    crop: int


@dataclass(frozen=True)
class Context:
    source: Source
    seasons: Seasons
    horizon: int
    targets: np.ndarray  # [q] keys
    shared: Selection  # [count] each: windows that every target sees
    private: Selection  # [q, count] each: those of one target, padded with NO_WINDOW


def group_targets(source: Source, series: np.ndarray, cutoffs: np.ndarray) -> list[Cohort]:
    """The cohorts of these series, each forecast from its position in `cutoffs`."""
    panel, spans = source.panel, np.maximum(cutoffs - source.first_values[series], 0)
    crops = _CROPS[np.where(spans < PATCH_LENGTH, np.searchsorted(_CROPS, spans, side="right") - 1, -1)]
    dates, periods = panel.get_dates(series, cutoffs), np.zeros(len(series), dtype=np.int64)
    if panel.seasons == Seasons():
        periods = detect_periods(panel.crop(series, cutoffs - spans, cutoffs))
        for date in np.unique(dates[periods == 1]) if source.pool_size else ():
            # A history too short to show the season of its pool is taken to have it.
            pool = panel.take(np.arange(min(source.pool_size or 0, _MAX_CANDIDATES))).truncate_at(date)
            period = detect_shared_period(pool)
            periods[(dates == date) & (periods == 1) & (spans < 3 * period)] = period
    # Targets of one age have the same launch examples, so they are kept adjacent.
    order = np.lexsort((cutoffs - source.first_sales[series], periods, crops, dates))
    is_boundary = np.any([np.diff(column[order]) != 0 for column in (dates, crops, periods)], 0)
    cohorts = []
    for indices in np.split(order, np.flatnonzero(is_boundary) + 1):
        date, period, crop = (column[indices[0]].item() for column in (dates, periods, crops))
        seasons = Seasons(period, period) if period else panel.seasons
        cohorts.append(Cohort(indices, series[indices], cutoffs[indices], date, seasons, crop))
    return cohorts


def sample_context(source: Source, cohort: Cohort, horizon: int, config: SamplerConfig) -> Context:
    period = round(cohort.seasons.short) if cohort.seasons.short < _MAX_GAP else 1
    stops = source.find_stops(cohort.series, cohort.cutoffs)
    excess = np.maximum(cohort.cutoffs - stops - _MAX_GAP, 0) * (stops > 0)
    cutoffs = cohort.cutoffs - -(-excess // period) * period
    targets = source.pack_keys(cohort.series, cutoffs, MAX_HISTORY, MAX_TOKENS)
    if source.pool_size is None or not config.max_examples:
        return Context(source, cohort.seasons, horizon, targets, {}, {})

    sampler = _Sampler(source, cohort, cutoffs, horizon, config)
    shared, private = {}, sampler.select_own_past()
    if len(sampler.pool):
        private |= sampler.select_by_age()
        if config.align == "calendar" or not (private["launch"] != NO_WINDOW).any(1).all():
            shared = sampler.select_by_date()
        if config.align == "calendar":
            private |= sampler.select_neighbors()
    return Context(source, cohort.seasons, horizon, targets, shared, private)


@dataclass
class _Sampler:
    source: Source
    cohort: Cohort
    cutoffs: np.ndarray
    horizon: int
    config: SamplerConfig

    def __post_init__(self) -> None:
        source, cohort, config, size = self.source, self.cohort, self.config, self.source.pool_size or 0
        self.rng, ends = np.random.default_rng(config.seed), source.panel.ends[:size]
        self.positions = source.panel.count_steps_before(cohort.date)
        order = self.rng.permutation(size)
        self.pool = order[self.positions[order] > source.first_values[order]][:_MAX_CANDIDATES]
        self.stops = np.zeros_like(self.positions)
        for series in (self.pool, cohort.series):
            self.stops[series] = source.find_stops(series, self.positions[series])
        self.is_short = cohort.crop < MAX_HISTORY
        self.budget = min(config.max_examples, len(self.pool) * config.windows_per_series * (1 + 3 * self.is_short))
        # Each date needs windows of its own, so a table that ends on many dates would cost many times more.
        if not self.is_short and size and (ends == cohort.date).mean() < 0.05 and len(np.unique(ends)) > 4:
            self.budget = min(self.budget, config.rare_date_examples)

    def make_keys(self, series: np.ndarray, cutoffs: np.ndarray, min_history: int) -> np.ndarray:
        """NO_WINDOW unless a window has an outcome, and `min_history` points or as many as the targets."""
        source, crop, stops = self.source, self.cohort.crop, self.stops[series]
        is_valid = (cutoffs >= source.first_values[series] + min(min_history, crop)) & (cutoffs < stops)
        if min(min_history, crop):
            is_valid &= ~np.isnan(source.panel.values[(source.panel.offsets[series] + cutoffs - 1) * is_valid])
        outcomes = np.minimum(stops - cutoffs, self.horizon)
        return np.where(
            is_valid, source.pack_keys(series, cutoffs, crop, self.config.example_tokens, outcomes), NO_WINDOW
        )

    def compute_lags(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Whole long seasons in phase with the short one, and recent dates at least half a horizon apart."""
        (short, long), orders, half = self.cohort.seasons, np.arange(1, count + 1), -(-self.horizon // 2)
        period = round(short)
        step = period * -(-half // period)
        if period > half:
            step = next(step for step in range(half, period + 1) if period % step == 0)
        seasonal = orders * long * (2 * step + 1 if long == 1 else 1)
        seasonal = np.round(seasonal / period) * period if long > short else np.round(seasonal)
        return seasonal.astype(np.int64), orders * step

    def select_own_past(self) -> Selection:
        count = min(self.config.own_windows, 8 * self.config.own_windows // max(len(self.pool), 1)) // 2
        series, cutoffs = self.cohort.series[:, None], self.cutoffs[:, None]
        seasonal, recent = (self.make_keys(series, cutoffs - lags, 3) for lags in self.compute_lags(count))
        return {"season": seasonal, "recent": recent}

    def select_by_age(self) -> Selection:
        """The pool's series when they were as old as each target. Recent ones with a whole outcome come first."""
        source, pool, by_age = self.source, self.pool, self.config.align == "age"
        if source.pool_launched is not None:
            pool = pool[source.pool_launched[pool]]
        ages, inverse = np.unique(
            np.maximum(self.cutoffs - source.first_sales[self.cohort.series], 0), return_inverse=True
        )
        limits = np.where(ages <= (OUTPUT_LENGTH if by_age else 12), 4, ages <= 40) * -(-self.config.max_examples // 16)
        if not limits.any():
            return {"launch": np.full((len(inverse), 0), NO_WINDOW)}
        cutoffs = source.first_sales[pool] + ages[:, None]
        keys = np.where(ages[:, None] > 0, self.make_keys(pool, cutoffs, 1), self.make_keys(pool, cutoffs, 0))
        recency = np.argsort(np.argsort(-source.panel.get_dates(pool, source.first_sales[pool]), kind="stable"))
        ranks = (
            4 * (keys == NO_WINDOW) + 0.5 * (cutoffs + self.horizon > self.stops[pool]) + recency / max(len(pool), 1)
        )
        keys = np.take_along_axis(keys, np.argsort(ranks, kind="stable")[:, : limits.max()], 1)
        return {"launch": np.where(np.arange(keys.shape[1]) < limits[:, None], keys, NO_WINDOW)[inverse]}

    def select_by_date(self) -> Selection:
        """Series that are running, and their windows of earlier seasons, recent dates and a few dates at random."""
        source, panel, pool = self.source, self.source.panel, self.pool
        now = np.floor(self.cohort.date - panel.ends[pool]).astype(np.int64) + panel.lengths[pool]
        is_running = (now <= panel.lengths[pool]) & (self.stops[pool] > now - 4)
        limit = -(-self.budget // (3 if self.is_short else 4))
        ended = np.flatnonzero(~is_running)[: max(limit - is_running.sum(), limit // 4)]
        running = np.flatnonzero(is_running)[: limit - len(ended)]
        keys = source.pack_keys(pool[running], now[running], MAX_HISTORY, self.config.running_tokens)
        if not self.cohort.crop and (source.pool_launched is None or source.pool_launched[pool].all()):
            return {"running": keys}

        chosen, room = np.r_[running, ended], self.budget - len(running)
        series, now, depth = pool[chosen, None], now[chosen, None], np.clip(2 * room // len(chosen), 3, 64)
        first = source.first_values[series]
        anywhere = first + (self.rng.random((len(series), depth)) * (self.stops[series] - first)).astype(np.int64)
        grid = self.make_keys(series, np.stack([*(now - lags for lags in self.compute_lags(depth)), anywhere]), 8)
        # Many windows of one date say little more than one, so the dates share the budget.
        ranks = np.arange(depth) + np.array([0, 0.3, 2])[:, None, None] + 3 * self.rng.random(grid.shape)
        is_valid = grid != NO_WINDOW
        is_chosen = is_valid & (ranks <= np.sort(ranks[is_valid])[:room].max(initial=-1))
        return {"running": keys, "season": grid[0][is_chosen[0]], "recent": grid[1:][is_chosen[1:]]}

    def select_neighbors(self) -> Selection:
        """The cutoffs, anywhere in a small pool, whose last patch is closest to each target's."""
        panel, pool, length = self.source.panel, self.pool, min(self.cohort.crop, PATCH_LENGTH)
        span = min(4096 // len(pool) + length, self.stops[pool].max())
        if len(pool) > 24 or length < 3 or span <= length or not self.config.neighbor_windows:
            return {}
        # The last value is left out, so that every cutoff has an outcome.
        starts = self.stops[pool] - span
        patches = sliding_window_view(panel.gather_windows(pool, starts, span - 1), length, axis=1)
        rows, columns = np.nonzero(~np.isnan(patches[..., 0] + patches[..., -1]))
        candidates = _embed_patches(patches[rows, columns])
        queries = _embed_patches(panel.gather_windows(self.cohort.series, self.cutoffs - length, length))
        distances = np.einsum("cd,cd->c", candidates, candidates) - 2 * queries @ candidates.T
        # A cutoff next to a closer one is the same example, one step off.
        is_adjacent, is_closer = np.diff(rows * 2 * span + columns) == 1, np.diff(distances) < 0
        distances[:, :-1][is_adjacent & is_closer] = np.inf
        distances[:, 1:][is_adjacent & ~is_closer] = np.inf
        count = min(self.config.neighbor_windows, len(rows))
        best = np.argpartition(distances, count - 1)[:, :count] if count else np.zeros((len(queries), 0), np.int64)
        keys = self.make_keys(pool[rows[best]], starts[rows[best]] + columns[best] + length, 8)
        return {"alike": np.where(np.isfinite(np.take_along_axis(distances, best, 1)), keys, NO_WINDOW)}


def _embed_patches(patches: np.ndarray) -> np.ndarray:
    """Close together for patches of one shape that vary by the same share of their level."""
    patches = patches / (np.fmax.reduce(np.abs(patches), 1, keepdims=True, initial=0) + 1e-300)
    known = ~np.isnan(patches)
    mean = np.where(known, patches, 0).sum(1, keepdims=True) / known.sum(1, keepdims=True).clip(1)
    centered = np.where(known, patches - mean, 0)
    norm = np.linalg.norm(centered, axis=1, keepdims=True)
    return np.hstack([centered / (norm + 1e-12), 0.4 * np.log(norm + 0.01)])
