"""The example sampler of format 2.

Targets share a context if they have the same forecast origin and season, and similar lengths. Its windows come from the
pool as it was known at that origin. What a target sees depends on itself and the pool, never on the other targets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from icf.core.options import Align
from icf.core.panel import Panel, Seasons
from icf.inference.seasonality import detect_periods, detect_shared_period
from icf.model.config import OUTPUT_LENGTH, PATCH_LENGTH

MAX_WINDOW_LENGTH = 1 << 24  # longer than any history, so cropping to it changes nothing
# Examples are cropped to about the target's length, so that their forecast errors resemble its own.
_CROPS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_WINDOW_LENGTH])
_MANY_DATES, _RARE_DATE_BUDGET = 16, 128
WINDOW_KINDS = ("running", "launch", "season", "recent", "alike")
ACTIVE, LAUNCH, SEASON, RECENT, SIMILAR = range(len(WINDOW_KINDS))
_MAX_GAP = 96  # a longer trailing gap is shortened by whole seasons


KeysByKind = list[tuple[int, np.ndarray]]  # kinds of window, each with its windows' keys; -1 is none


@dataclass(frozen=True)
class Cohort:
    """Targets that can share a context."""

    rows: np.ndarray
    date: float
    seasons: Seasons
    crop: int


@dataclass(frozen=True)
class ExamplePool:
    """The series that a context samples from, truncated at its date."""

    panel: Panel
    date: float
    rows: np.ndarray  # in the pool
    budget: int

    @classmethod
    def from_panel(cls, pool: Panel, date: float, budget: int, rng: np.random.Generator) -> ExamplePool:
        # Each end date needs its own context, so among many dates a rare one gets a small budget.
        if len(np.unique(pool.ends)) > _MANY_DATES and (pool.ends == date).mean() < 1 / _MANY_DATES:
            budget = min(budget, _RARE_DATE_BUDGET)
        stops = pool.count_steps_before(date)
        order = rng.permutation(len(pool))
        order = order[(pool.has_values & (stops > pool.observed_span[0]))[order]]
        active, max_count = pool.ends[order] > date - 1, -(-budget // 2)
        ended = order[~active][: max(max_count - active.sum(), max_count // 4)]
        rows = np.r_[order[active][: max_count - len(ended)], ended]
        return cls(pool.crop(rows, np.zeros_like(rows), stops[rows]), date, rows, budget)


def split_cohorts(targets: Panel, pool: Panel | None) -> Iterator[Cohort]:
    spans = targets.lengths - targets.observed_span[0]
    crops = _CROPS[np.where(spans < PATCH_LENGTH, np.searchsorted(_CROPS, spans, side="right") - 1, -1)]
    periods = np.zeros(len(targets), dtype=np.int64)
    if targets.seasons == Seasons():
        periods = detect_periods(targets)
    order = np.argsort(targets.ends, kind="stable")
    for date_rows in np.split(order, np.flatnonzero(np.diff(targets.ends[order])) + 1) if order.size else ():
        date = float(targets.ends[date_rows[0]])
        if pool is not None and len(pool) and (periods[date_rows] == 1).any():
            # A history too short to show the pool's period is assumed to have it.
            pool_period = detect_shared_period(pool.truncate_at(date))
            periods[date_rows[(periods[date_rows] == 1) & (spans[date_rows] < 3 * pool_period)]] = pool_period
        keys = crops[date_rows] * MAX_WINDOW_LENGTH + periods[date_rows]
        for key in np.unique(keys).tolist():
            crop, period = divmod(key, MAX_WINDOW_LENGTH)
            seasons = Seasons(period, period) if period else targets.seasons
            yield Cohort(date_rows[keys == key], date, seasons, crop)


def merge_targets(pool: Panel, targets: Panel) -> tuple[Panel, np.ndarray]:
    """Return the union of both panels, and each target's row in it. A target that is in `pool` is not repeated."""
    target_rows = np.full(len(targets), -1)
    if len(pool):
        # The two copies may differ by rounding, where covariate effects were removed from both.
        target_checksums, pool_checksums = (_compute_checksums(panel) for panel in (targets, pool))
        mismatched = (targets.lengths[:, None] != pool.lengths) | (targets.ends[:, None] != pool.ends)
        nearest = np.where(mismatched, np.inf, np.abs(target_checksums[:, None] - pool_checksums)).argmin(1)
        rows = np.flatnonzero(~mismatched[np.arange(len(targets)), nearest])
        if rows.size:
            left, right = targets.take(rows), pool.take(nearest[rows])
            differences = np.where(
                np.isnan(left.values) & np.isnan(right.values), 0, np.abs(left.values - right.values)
            )
            span = np.fmax.reduceat(left.values, left.offsets) - np.fmin.reduceat(left.values, left.offsets)
            same = rows[np.maximum.reduceat(differences, left.offsets) <= 1e-5 * span]
            target_rows[same] = nearest[same]
    new = np.flatnonzero(target_rows < 0)
    target_rows[new] = len(pool) + np.arange(len(new))
    return pool.drop_covariates().concatenate(targets.drop_covariates().take(new)), target_rows


def _compute_checksums(panel: Panel) -> np.ndarray:
    positions = np.arange(len(panel.values)) - np.repeat(panel.offsets, panel.lengths)
    return np.add.reduceat(np.nan_to_num(panel.values) * np.sqrt(positions + 2), panel.offsets)


@dataclass(frozen=True)
class Context:
    """Distinct windows, and which of them each target may see. `panel` starts with the pool's series."""

    panel: Panel
    date: float
    series: np.ndarray  # [n]
    cutoffs: np.ndarray  # [n]
    lengths: np.ndarray  # [n]: of the history before each cutoff
    kinds: np.ndarray  # [n]
    ages: np.ndarray  # [n]: steps since the series' launch
    source_windows: np.ndarray  # [n]: for an active series, the window of its whole history; else -1
    targets: np.ndarray  # [q] windows
    shared: np.ndarray  # windows that every target may see
    private: np.ndarray  # [q, k]: those of each target alone, padded with -1
    allow_negative: bool = False  # no window has a floor at zero

    @cached_property
    def histories(self) -> Panel:
        """The targets' series."""
        return self.panel.take(self.series[self.targets])


def sample_context(
    targets: Panel,
    pool: ExamplePool | None,
    crop: int,
    horizon: int,
    rng: np.random.Generator,
    align: Align = "calendar",
) -> Context:
    """Sample the context of a cohort's `targets`. If `pool` is None, it has no examples."""
    seasons = targets.seasons
    pool_series = replace(pool.panel, seasons=seasons) if pool else Panel.from_series([], seasons=seasons)
    panel, target_rows = merge_targets(pool_series, targets)
    budget = pool.budget if pool else 0
    sampler = _Sampler(panel, target_rows, np.arange(len(pool_series)), float(targets.ends[0]), crop, horizon, budget)
    private, shared = sampler.sample_own_history() if budget else [], []
    if len(pool_series):
        private += sampler.sample_by_age(align)
        if align == "calendar":
            private, shared = private + sampler.sample_by_similarity(), sampler.sample_by_date(rng)
    return sampler.build_context(shared, private)


@dataclass
class _Sampler:
    """Represents a window by a key: one integer that encodes its series, cutoff and length."""

    panel: Panel
    target_rows: np.ndarray  # each target's series
    pool_series: np.ndarray
    date: float
    crop: int
    horizon: int
    budget: int

    def __post_init__(self) -> None:
        panel, pool_series, seasons = self.panel, self.pool_series, self.panel.seasons
        self.first, self.stop = panel.observed_span
        self.launch_positions = panel.first_nonzero_positions
        period = round(seasons.short) if seasons.short < _MAX_GAP else 1
        excess = np.maximum(panel.lengths - self.stop - _MAX_GAP, 0)[self.target_rows]
        self.starts = panel.lengths[self.target_rows] - -(-excess // period) * period
        has_recent_values = self.stop[pool_series] > panel.lengths[pool_series] - min(self.crop, 8)
        self.active = pool_series[(panel.ends[pool_series] > self.date - 1) & has_recent_values]
        self.recent_stride = _get_recent_stride(seasons, self.horizon)
        self.seasonal_lags = get_seasonal_lags(seasons, 256) * (2 * self.recent_stride + 1 if seasons.long == 1 else 1)
        # The smaller the pool, the more windows are sampled for each target.
        self.windows_per_target = int(np.clip(self.budget // max(len(pool_series), 1), 2, 28))
        self.own_lag_count = int(np.clip(self.windows_per_target // 6, 1, 6)) if len(pool_series) else 6

    def sample_own_history(self) -> KeysByKind:
        lag_indices = np.arange(self.own_lag_count)
        lags = {
            SEASON: self.seasonal_lags[lag_indices],
            RECENT: (lag_indices + 1 + (self.own_lag_count == 1)) * self.recent_stride,
        }
        return [
            (kind, self.get_valid_keys(self.target_rows[:, None], self.starts[:, None] - lags[kind], 3))
            for kind in lags
        ]

    def sample_by_age(self, align: Align) -> KeysByKind:
        """Sample the pool's series at each target's age. Those with a complete outcome come first."""
        ages, age_indices = np.unique(self.starts - self.launch_positions[self.target_rows], return_inverse=True)
        cutoffs = self.launch_positions[self.pool_series] + ages[:, None]
        keys = self.get_valid_keys(self.pool_series, cutoffs, 1)
        is_complete = self.stop[self.pool_series] - cutoffs >= self.horizon
        keys = np.take_along_axis(keys, np.argsort((keys < 0) * 2 - is_complete, kind="stable"), 1)
        keys = keys[:, : self.budget // 6]
        max_counts = np.where(ages > OUTPUT_LENGTH, 0, np.where((ages <= PATCH_LENGTH) | (align == "age"), 64, 12))
        return [(LAUNCH, np.where(np.arange(keys.shape[1]) < max_counts[:, None], keys, -1)[age_indices])]

    def sample_by_similarity(self) -> KeysByKind:
        count = self.windows_per_target - 2 * self.own_lag_count
        if self.crop <= 2 or count <= 0:
            return []
        nearest = find_nearest_windows(
            self.panel, self.target_rows, self.pool_series, min(self.crop, PATCH_LENGTH), count, 48 * self.budget
        )
        return [(SIMILAR, self.get_valid_keys(*nearest, 8))]

    def sample_by_date(self, rng: np.random.Generator) -> KeysByKind:
        """Sample the same phase of earlier seasons, recent dates, and a few random dates."""
        panel, rows, remaining = self.panel, self.pool_series[:, None], self.budget - len(self.active)
        now = np.round(self.date - panel.ends[rows]).astype(np.int64) + panel.lengths[rows]
        depth = np.arange(np.clip(remaining // len(rows), 3, 256))
        random_cutoffs = self.first[rows] + rng.random((len(rows), len(depth))) * (self.stop - self.first)[rows]
        cutoffs = [
            now - self.seasonal_lags[depth],
            now - (depth + 1) * self.recent_stride,
            random_cutoffs.astype(np.int64),
        ]
        keys = self.get_valid_keys(rows, np.stack(cutoffs), 8)
        # Windows of one date are highly correlated, so the budget is spread over dates.
        rank = depth + np.array([0, 0.5, 2])[:, None, None] + 4 * rng.random(keys.shape)
        selected = (keys >= 0) & (rank <= np.sort(rank[keys >= 0])[:remaining].max(initial=-1))
        return [(kind, keys[index][selected[index]]) for index, kind in enumerate((SEASON, RECENT, RECENT))]

    def get_valid_keys(self, series: np.ndarray, cutoffs: np.ndarray, min_history: int) -> np.ndarray:
        """Return the keys of the windows with an outcome and `min_history` steps (or the targets' length); else -1."""
        inside = (cutoffs >= self.first[series] + min(min_history, self.crop)) & (cutoffs < self.stop[series])
        inside &= ~np.isnan(self.panel.values[(self.panel.offsets[series] + cutoffs - 1) * inside])
        return np.where(inside, self.encode_keys(series, cutoffs, self.crop), -1)

    def encode_keys(self, series: np.ndarray, cutoffs: np.ndarray, max_length: int) -> np.ndarray:
        lengths = np.minimum(cutoffs - self.first[series], max_length)
        return (self.panel.offsets[series] + series + cutoffs) * MAX_WINDOW_LENGTH + lengths

    def build_context(self, shared: KeysByKind, private: KeysByKind) -> Context:
        panel, ends = self.panel, self.panel.lengths[self.active]
        targets = self.encode_keys(self.target_rows, self.starts, MAX_WINDOW_LENGTH - 1)
        active, source_keys = (
            self.encode_keys(self.active, ends, max_length) for max_length in (self.crop, MAX_WINDOW_LENGTH - 1)
        )
        keys = np.unique(
            np.concatenate([targets, active, source_keys, *(part.ravel() for _, part in shared + private)])
        )
        keys = keys[keys >= 0]
        positions, lengths = np.divmod(keys, MAX_WINDOW_LENGTH)
        series = np.searchsorted(panel.offsets + np.arange(len(panel)), positions, side="right") - 1
        cutoffs = positions - panel.offsets[series] - series

        def find_indices(part: np.ndarray) -> np.ndarray:
            return np.where(part >= 0, np.searchsorted(keys, part), -1)

        kinds, source_windows = np.full(len(keys), ACTIVE), np.full(len(keys), -1)
        # A window that was sampled twice takes the earlier kind.
        for kind, part in sorted(shared + private, key=lambda pair: -pair[0]):
            kinds[find_indices(part[part >= 0])] = kind
        source_windows[find_indices(active)] = find_indices(source_keys)
        return Context(
            panel=panel,
            date=self.date,
            series=series,
            cutoffs=cutoffs,
            lengths=lengths,
            kinds=kinds,
            ages=cutoffs - self.launch_positions[series],
            source_windows=source_windows,
            targets=find_indices(targets),
            shared=np.unique(find_indices(np.concatenate([active, *(part for _, part in shared)]))),
            private=find_indices(np.hstack([np.full((len(targets), 1), -1), *(part for _, part in private)])),
        )


def get_seasonal_lags(seasons: Seasons, count: int) -> np.ndarray:
    """Return multiples of the long season, rounded to multiples of the short one: 364 days, 728 days and so on."""
    lags = np.arange(1, count + 1) * seasons.long
    if seasons.long > seasons.short:
        lags = np.round(lags / seasons.short) * seasons.short
    return np.maximum(np.round(lags), 1).astype(np.int64)


def _get_recent_stride(seasons: Seasons, horizon: int) -> int:
    """Return the stride between recent cutoffs: at least half the horizon, and in phase if possible."""
    season, half = round(seasons.short), -(-horizon // 2)
    if season <= half:
        return season * -(-half // season)
    return next(step for step in range(half, season + 1) if season % step == 0)


def find_nearest_windows(
    panel: Panel, targets: np.ndarray, pool_rows: np.ndarray, points: int, count: int, candidates: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return series and cutoffs [targets, count], nearest by the preceding `points` values. A cutoff of 0 is none."""
    search_length = min(candidates // len(pool_rows) + points, panel.lengths[pool_rows].max())
    if search_length <= points:
        return (np.zeros((len(targets), 0), dtype=np.int64),) * 2
    starts = panel.lengths[pool_rows] - search_length
    # The last value is excluded, so that every cutoff has an outcome.
    windows = sliding_window_view(panel.gather_windows(pool_rows, starts, search_length - 1), points, axis=1)
    rows, positions = np.nonzero(~np.isnan(windows[..., -1] + windows[..., 0]))
    candidate_embeddings = _embed_windows(windows[rows, positions])
    target_embeddings = _embed_windows(panel.gather_windows(targets, panel.lengths[targets] - points, points))
    distances = (
        np.einsum("cd,cd->c", candidate_embeddings, candidate_embeddings)
        - 2 * target_embeddings @ candidate_embeddings.T
    )
    # A cutoff next to a nearer one is almost the same example.
    is_adjacent, next_is_closer = np.diff(rows * 2 * search_length + positions) == 1, np.diff(distances) < 0
    distances[:, :-1][is_adjacent & next_is_closer] = np.inf
    distances[:, 1:][is_adjacent & ~next_is_closer] = np.inf
    count = min(count, len(rows))
    best = np.argpartition(distances, count - 1)[:, :count] if count else np.zeros((len(targets), 0), dtype=np.int64)
    is_valid = np.isfinite(np.take_along_axis(distances, best, 1))
    return pool_rows[rows[best]], (starts[rows[best]] + positions[best] + points) * is_valid


def _embed_windows(windows: np.ndarray) -> np.ndarray:
    """Embed windows by shape, by deviation relative to their level, and slightly by scale."""
    known = ~np.isnan(windows)
    mean = np.where(known, windows, 0).sum(1, keepdims=True) / known.sum(1, keepdims=True).clip(1)
    centered = np.where(known, windows - mean, 0)
    deviation = np.sqrt(np.einsum("cd,cd->c", centered, centered))[:, None]
    size = np.abs(mean) + deviation / windows.shape[1] + 1e-300
    return np.hstack(
        [centered / (deviation + 1e-12 * size), 0.4 * np.log(deviation / size + 0.01), 0.01 * np.log(size)]
    )
