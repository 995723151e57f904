"""Effects of days that recur every month or year, learned from a series' own history and from related series.

A day's residual is the logarithm of its ratio to the local level and weekday, or the difference in a signed series.
A calendar slot, such as the last day of a month, has an effect only if its residuals agree.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from icf.core.panel import Panel
from icf.covariates.block import Block, iterate_blocks
from icf.covariates.shift import ADDITIVE_OFFSET, Effect, Scale, Shift, impute_closed_steps
from icf.covariates.smoothing import (
    SeasonalWindows,
    compute_moving_mean,
    compute_phase_means,
    nanmean,
    nanquantile,
    tile_profile,
)

MAX_DAYS, MAX_STEPS, BLOCK_STEPS = 2200, 200_000, 100_000
LEVEL_RADIUS = 21  # days
MIN_Z = 4.5
RATIO_OFFSET = 0.1  # added to a ratio, so that a zero has a logarithm
CLOSED_RATIO, MIN_INVERTIBLE_RATIO = 0.03, 0.2  # below the first a day is zero; below the second it is imputed
YEAR_END = (11 * 31 + 23, 11 * 31 + 24, 11 * 31 + 25, 11 * 31 + 30, 0)  # 24 to 26 and 31 December, 1 January

# Maps days to the month or year of each, and its slot there (or -1).
type Scheme = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _split_months(days: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Months since 1970, days since the month's first day, and days until its last."""
    dates = days.astype("M8[D]")
    months = dates.astype("M8[M]")
    next_months = months + np.timedelta64(1, "M")
    return months.astype(np.int64), (dates - months).astype(np.int64), (next_months - dates).astype(np.int64) - 1


def _index_from_month_start(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    months, since, until = _split_months(days)
    return months, np.where(until == 0, 30, since)


def _index_from_month_end(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    months, since, until = _split_months(days)
    return months, np.where(since < 20, since, 30 - until)


def _index_business_days(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    months, since, until = _split_months(days)
    starts, dates, stops = (each.astype("M8[D]") for each in (days - since, days, days + until + 1))
    before, after = np.busday_count(starts, dates), np.busday_count(dates, stops)
    return months, np.where(np.is_busday(dates), np.where(before < 11, before, 30 - after), -1)


def _index_fixed_dates(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    months, since, _ = _split_months(days)
    return months // 12, months % 12 * 31 + since


def _index_nth_weekdays(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Such as the fourth Thursday of November."""
    months, since, _ = _split_months(days)
    return months // 12, months % 12 * 35 + since // 7 * 7 + days % 7


# Each series takes the best scheme of a group, and the next group is fitted to the remaining residuals.
SCHEME_GROUPS: tuple[tuple[Scheme, ...], ...] = (
    (_index_from_month_start, _index_from_month_end, _index_business_days),
    (_index_fixed_dates,),
    (_index_nth_weekdays,),
)


@dataclass(frozen=True)
class DailyResiduals:
    """A block aggregated to [series, days], with each series' last day in the last column."""

    first_day: np.ndarray  # [series, 1], the date of column 0
    scale: Scale
    ratios: np.ndarray  # NaN in a signed series
    residuals: np.ndarray

    @classmethod
    def from_block(cls, block: Block) -> DailyResiduals:
        assert block.days is not None
        values, days = block.mask_outliers(), block.days[:, : block.length]
        last_day = days[:, -1:].astype(np.int64)
        width = int(min(np.nanmax(last_day - days) + 1, MAX_DAYS))
        first_day = last_day + 1 - width
        observed = ~np.isnan(values) & (days >= first_day)
        cells = (days - first_day + width * np.arange(len(values))[:, None])[observed].astype(np.int64)
        totals, counts = (
            np.bincount(cells, weights, len(values) * width).reshape(-1, width) for weights in (values[observed], None)
        )
        # A partial day, at the start or the end, is not comparable.
        means = np.where(counts > 0.85 * counts.max(1, keepdims=True), totals / np.maximum(counts, 1), np.nan)
        is_signed = np.fmin.reduce(values, 1)[:, None] < 0
        scale = Scale.fit(means, np.where(is_signed, ADDITIVE_OFFSET, RATIO_OFFSET))
        transformed = scale.transform(means)
        baseline = _estimate_baseline(transformed)
        level = scale.offset * np.expm1(baseline / scale.gain)
        ratios = np.where(~is_signed & (level > scale.offset / 2), means / np.maximum(level, 1e-300), np.nan)
        scale = replace(scale, gain=np.where(is_signed, scale.gain, 1), is_multiplicative=~is_signed)
        return cls(first_day, scale, ratios, np.where(is_signed, transformed - baseline, _to_log_ratio(ratios)))


@dataclass(frozen=True)
class CalendarEffects:
    first_day: int = 0
    shared_residuals: np.ndarray | None = None  # the related series' mean on each day

    @classmethod
    def fit(cls, pool: Panel | None) -> CalendarEffects:
        if pool is None or pool.covariates is None or pool.covariates.days is None or not len(pool):
            return cls()
        daily = DailyResiduals.from_block(Block.from_panel(pool, _get_max_length(pool)))
        ratios = np.minimum(daily.ratios, 30)
        # Small counts lie mostly below their mean, so their robust level is biased low.
        ratios /= np.maximum(nanmean(np.minimum(ratios, 4 * nanquantile(ratios, 0.9)[:, None])), 0.5)[:, None]
        weights = np.isfinite(ratios) / (nanmean(np.abs(ratios - 1)) ** 2 + 0.05)[:, None]
        cells = (daily.first_day - daily.first_day.min() + np.arange(ratios.shape[1])).ravel()
        totals, counts = (np.bincount(cells, part.ravel()) for part in (np.nan_to_num(ratios * weights), weights))
        shared = _to_log_ratio(totals / np.where(counts > 0, counts, np.nan))[-MAX_DAYS:]
        return cls(int(daily.first_day.min() + len(totals) - len(shared)), shared)

    def remove_effects(self, panel: Panel, horizon: int) -> tuple[Panel, Shift]:
        assert panel.covariates and panel.covariates.days is not None
        adjusted, shifts, period = panel.values.copy(), [], SeasonalWindows.from_seasons(panel.seasons).period
        low, high = int(np.nanmin(panel.covariates.days)) - MAX_DAYS, int(np.nanmax(panel.covariates.days))
        shared, all_days = np.zeros((2, 1, high + 1 - low)), np.arange(low, high + 1)[None]
        if self.shared_residuals is not None:
            shared = _predict_recurring(self.shared_residuals[None], np.array([[self.first_day]]), all_days)
        for block in iterate_blocks(panel, _get_max_length(panel), horizon, BLOCK_STEPS):
            daily = DailyResiduals.from_block(block)
            scale, width = daily.scale, daily.residuals.shape[1]
            columns = np.nan_to_num(block.days - daily.first_day, nan=-1).astype(np.int64)
            days = daily.first_day + np.arange(max(columns.max() + 1, width))
            pooled = shared[:, 0, np.minimum(days, high) - low]
            loading = _estimate_loading(daily.residuals, pooled[0, :, :width]) * scale.is_multiplicative
            own = _predict_recurring(daily.residuals - loading * pooled[0, :, :width], daily.first_day, days)
            size, variance = (
                np.take_along_axis(part, columns.clip(0), 1) * (columns >= 0)
                for part in (own[0] + loading * pooled[0], own[1] + loading**2 * pooled[1])
            )
            ratio = 1 + np.expm1(size * scale.is_multiplicative) * (1 + RATIO_OFFSET)
            size = np.where(scale.is_multiplicative, np.log(np.maximum(ratio, CLOSED_RATIO)), size)
            past, future = np.s_[:, : block.length], np.s_[:, block.length :]
            is_imputed = ratio[past] < MIN_INVERTIBLE_RATIO
            history = scale.add_effect(block.values, -size[past] * ~is_imputed)
            block.scatter(impute_closed_steps(history, is_imputed, period), adjusted)
            effect = Effect(size[future], variance[future], 0 * size[future], ratio[future] < CLOSED_RATIO)
            shifts.append(Shift(scale, effect, {"calendar": effect}))
        return replace(panel, values=adjusted), Shift.concatenate(shifts)


def _get_max_length(panel: Panel) -> int:
    return min(MAX_DAYS * SeasonalWindows.from_seasons(panel.seasons).steps_per_day, MAX_STEPS)


def _to_log_ratio(ratios: np.ndarray) -> np.ndarray:
    return np.log((ratios + RATIO_OFFSET) / (1 + RATIO_OFFSET))


def _estimate_noise_std(residuals: np.ndarray) -> np.ndarray:
    """[series, 1]: winsorized, so that heavy tails count and a few outliers do not."""
    magnitudes = np.abs(residuals)
    limit = 5 * nanmean(np.minimum(magnitudes, 5 * nanmean(magnitudes)[:, None]))[:, None]
    return np.sqrt(nanmean(np.minimum(magnitudes, limit) ** 2))[:, None] + 1e-12


def _estimate_baseline(values: np.ndarray) -> np.ndarray:
    """The level plus the weekday's effect, with outliers downweighted."""
    observed, filled = ~np.isnan(values), np.nan_to_num(values)
    weights, weekly = 1.0 * observed, np.zeros(values.shape)
    for _ in range(4):
        level = compute_moving_mean(filled - weekly, weights, LEVEL_RADIUS)
        weekly = tile_profile(compute_phase_means(filled - level, weights, 7), values.shape[1])
        errors = np.abs(filled - level - weekly) * observed
        limit = 2.5 * errors.sum(1, keepdims=True) / np.maximum(observed.sum(1, keepdims=True), 1) + 1e-12
        weights = observed * (1 + 1000 * (limit / np.maximum(errors, limit)) ** 4)
    return level + weekly


def _estimate_loading(residuals: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """[series, 1]: each series' coefficient on the shared effects, shrunk toward 1."""
    shared, penalty = shared * ~np.isnan(residuals), 4 * _estimate_noise_std(residuals) ** 2
    covariance = (np.nan_to_num(residuals) * shared).sum(1, keepdims=True)
    loading = (covariance + penalty) / ((shared**2).sum(1, keepdims=True) + penalty)
    return np.where(loading > 0.2, np.minimum(loading, 3), 0)


def _predict_recurring(residuals: np.ndarray, first_day: np.ndarray, query_days: np.ndarray) -> np.ndarray:
    """[2, series, query day]: each day's effect and its variance. `first_day` dates column 0 of `residuals`."""
    result, counts = np.zeros((2, *query_days.shape)), np.isfinite(residuals).sum(1)
    # The median of a series with many zeros is unstable.
    zero_counts = (residuals < _to_log_ratio(np.array(CLOSED_RATIO))).sum(1)
    if not (rows := np.flatnonzero((counts > 3 * 28) & (zero_counts < 0.1 * counts))).size:
        return result
    past_days = first_day[rows] + np.arange(residuals.shape[1])
    residuals = residuals[rows] - nanquantile(residuals[rows], 0.5)[:, None]
    low = min(past_days.min(), query_days.min())
    all_days = np.arange(low, max(past_days.max(), query_days.max()) + 1)
    noise_std, past, query = _estimate_noise_std(residuals), past_days - low, query_days[rows] - low
    for schemes in SCHEME_GROUPS:
        best, fitted = np.zeros((2, *query.shape)), np.zeros(residuals.shape)
        best_errors = np.nansum(np.abs(residuals), 1)
        for scheme in schemes:
            if scheme is _index_nth_weekdays and residuals.shape[1] <= 364:  # no slot has recurred
                continue
            periods, slots = scheme(all_days)
            likely_slots = YEAR_END if scheme is _index_fixed_dates else ()
            table = _estimate_significant_effects(residuals, periods[past], slots[past], noise_std, likely_slots)
            if (active := np.flatnonzero(table[0].any(1))).size:
                effects = table[0][active[:, None], slots[past[active]]]
                errors = np.nansum(np.abs(residuals[active] - effects), 1)
                is_better = errors < best_errors[active]
                active = active[is_better]
                best_errors[active], fitted[active] = errors[is_better], effects[is_better]
                best[:, active] = table[:, active[:, None], slots[query[active]]]
        result[:, rows] += best
        # A special date's remaining noise is larger than other days', and must not pass for another effect.
        residuals = np.where(fitted != 0, np.nan, residuals) if _index_fixed_dates in schemes else residuals - fitted
    return result


def _estimate_significant_effects(
    residuals: np.ndarray, periods: np.ndarray, slots: np.ndarray, noise_std: np.ndarray, likely_slots: tuple[int, ...]
) -> np.ndarray:
    """[2, series, slot]: the median residual where it is significant, and its variance. The last slot stands for -1.

    One observation suffices for the `likely_slots`.
    """
    periods, is_annual = periods - periods[:, :1], slots.max() > 30
    table = np.full((len(residuals), 12 * 35 + 1 if is_annual else 32, periods.max() + 1), np.nan, np.float32)
    table[np.arange(len(residuals))[:, None], slots, periods] = residuals
    table[:, -1] = np.nan
    counts = np.isfinite(table) @ np.ones(table.shape[2], np.float32)
    is_testable = counts >= (2 if is_annual else 3)
    is_testable[:, likely_slots] = is_annual and counts[:, likely_slots] >= 1
    # Means are cheap, and rule out nearly every slot.
    means = np.nan_to_num(table) @ np.ones(table.shape[2], np.float32) / np.maximum(counts, 1)
    rows, candidates = np.nonzero(is_testable & (np.abs(means) * np.sqrt(counts) > 0.6 * MIN_Z * noise_std))
    result = np.zeros((2, *counts.shape))
    if not rows.size:
        return result
    samples, count, noise = table[rows, candidates], counts[rows, candidates], noise_std[rows, 0]
    median = nanquantile(samples, 0.5)
    std = np.maximum(1.5 * nanquantile(np.abs(samples - median[:, None]), 0.5), noise)
    quartile = np.sort(samples * np.sign(median)[:, None])[np.arange(len(rows)), (count // 4).astype(np.int64)]
    is_consistent = (quartile > np.abs(median) * np.minimum(1.5 / count, 0.5)) | (count >= 12)
    is_consistent |= (count >= 3) & (np.abs(median) > 8 * std)
    # A median's standard error exceeds a mean's, by a quarter in large samples.
    kept = is_consistent & (np.abs(median) * np.sqrt(count) > MIN_Z * np.where(count < 12, 1.1 * noise, 1.25 * std))
    result[:, rows[kept], candidates[kept]] = median[kept], (std**2 / count + std**2 - noise**2).clip(0)[kept]
    return result
