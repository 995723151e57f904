"""The effects of a panel's columns: selected and pooled on related series, then fitted to each series."""

from dataclasses import dataclass, field, replace

import numpy as np

from icf.core.panel import Panel
from icf.covariates.block import Block, iterate_blocks
from icf.covariates.features import Design, Encoder, Signal, find_zeros, fit_encoder
from icf.covariates.ridge import RobustFit, fit_robust
from icf.covariates.selection import Selection, select_terms
from icf.covariates.shift import Effect, Scale, Shift, impute_closed_steps
from icf.covariates.smoothing import (
    MAX_FIT_LENGTH,
    SeasonalWindows,
    compute_autocorrelation,
    compute_moving_mean,
    nanmean,
    nanquantile,
)

BLOCK_STEPS, MIN_OBSERVATIONS = 50_000, 6
DOMINANT_EFFECT_RANGE = 1.5  # effects with a wider range explain a sparse series' zeros, so they may lift it off zero
MAX_EXTRAPOLATION = 3  # widths of the fitted range, beyond which the interval grows no further
NEGLIGIBLE_NEGATIVE_SHARE = 0.02  # of an adjusted history's magnitude
MIN_CLOSED_SHARE = 0.9  # of the steps in a state that must be zero for it to be a closure
MAX_CLOSED_LOG_P = -9.0  # the log probability of that many zeros at the series' usual rate
MAX_RELATIVE_ERROR = 5  # in expected absolute errors of the step; larger ones are clipped
SLOPE_PRIOR_PRECISION = 20.0  # toward constant variance
MIN_BASE_ERROR = 0.3  # the share of the mean absolute error that is never attributed to effects


@dataclass(frozen=True)
class Heteroscedasticity:
    """Errors grow with the effect, since the uplift differs between promotions.

    The excess error is removed from the history with the effect, so that ordinary steps get an ordinary interval,
    and is restored as variance on the planned steps. `target` is [series, length]; `effect` may extend past it.
    """

    slopes: tuple[float, float] = (0, 0)  # of the mean absolute error, per unit of positive and of negative effect

    @classmethod
    def fit(cls, target: np.ndarray, effect: np.ndarray, windows: SeasonalWindows) -> Heteroscedasticity:
        observed, magnitudes, model = ~np.isnan(target), _compute_effect_magnitudes(target, effect, windows), cls()
        centered = magnitudes - nanmean(np.where(observed, magnitudes, np.nan))[..., None]
        for _ in range(3):
            errors, base, added = model._decompose_errors(target, effect, windows)
            unit = nanmean(np.abs(errors))[:, None] + 1e-9
            # A limit relative to `unit` would clip ordinary errors of rare promotions, and understate their variance.
            clipped = np.minimum(np.abs(errors), MAX_RELATIVE_ERROR * (base + added))
            features, outcome = (centered / unit)[:, observed], (clipped / unit)[observed]
            gram = features @ features.T + SLOPE_PRIOR_PRECISION * np.eye(2)
            model = cls(tuple(np.linalg.solve(gram, features @ outcome).clip(0)))
        return model

    def compute_excess(self, target: np.ndarray, effect: np.ndarray, windows: SeasonalWindows) -> list[np.ndarray]:
        """The part of each past error that is due to the effect, and the variance that it adds over the horizon."""
        length = target.shape[1]
        if not any(self.slopes):
            return [np.zeros(target.shape), np.zeros(effect[:, length:].shape)]
        errors, base, added = self._decompose_errors(target, effect, windows)
        errors = np.nan_to_num(errors)
        # A persistent error is a change of level. It stays in the history, and so in the forecaster's own interval.
        transient = 1 - compute_autocorrelation(errors).clip(0)
        excess = transient * errors * (added / (base + added))[:, :length]
        return [excess, np.pi / 2 * ((base + transient * added[:, length:]) ** 2 - base**2)]

    def _decompose_errors(self, target: np.ndarray, effect: np.ndarray, windows: SeasonalWindows) -> list[np.ndarray]:
        """The errors, each series' mean absolute error without an effect, and what the effect adds at each step."""
        observed, length = ~np.isnan(target), target.shape[1]
        added = np.tensordot(self.slopes, _compute_effect_magnitudes(target, effect, windows), 1)
        mean_added, weights = nanmean(np.where(observed, added[:, :length], np.nan)), 1.0 * observed
        # The second pass estimates level and seasonality with inverse-variance weights.
        for _ in range(1 + any(self.slopes)):
            errors = windows.compute_residuals(target - effect[:, :length], weights)
            mean_error = nanmean(np.abs(errors)) + 1e-9
            base = np.maximum(mean_error - mean_added, MIN_BASE_ERROR * mean_error)[:, None]
            weights = observed * (base / (base + added[:, :length])) ** 2
        return [errors, base, added]


def _compute_effect_magnitudes(target: np.ndarray, effect: np.ndarray, windows: SeasonalWindows) -> np.ndarray:
    """[2, series, steps]: how far the effect is above, and below, both its median and its moving mean."""
    observed, length = ~np.isnan(target), target.shape[1]
    median = np.nan_to_num(nanquantile(np.where(observed, effect[:, :length], np.nan), 0.5))[:, None]
    # The last moving mean is held over the horizon, so that no plan changes the history.
    local = compute_moving_mean(effect[:, :length], 1.0 * observed, windows.radius)
    local = local[:, np.minimum(np.arange(effect.shape[1]), length - 1)]
    return np.maximum([effect - np.maximum(median, local), np.minimum(median, local) - effect], 0)


@dataclass(frozen=True)
class Regression:
    encoders: list[Encoder]
    closures: dict[str, np.ndarray]  # for each column that closes a series, the states that close all related ones
    windows: SeasonalWindows
    past_only: bool
    selection: Selection = field(default_factory=Selection)
    heteroscedasticity: Heteroscedasticity = Heteroscedasticity()

    @classmethod
    def fit(cls, pool: Panel, names: list[str], past_only: bool) -> Regression:
        block, windows = Block.from_panel(pool, MAX_FIT_LENGTH), SeasonalWindows.from_seasons(pool.seasons)
        is_usable = np.isfinite(block.values).sum() >= MIN_OBSERVATIONS and block.length > 1
        encoders = [encoder for name in names if is_usable and (encoder := fit_encoder(name, block))]
        signals = {encoder.name: encoder.encode(block) for encoder in encoders}
        regression = cls(encoders, {} if past_only else _fit_closures(signals, block), windows, past_only)
        if not encoders:
            return regression
        design, values, _ = regression._build_design(block, signals)
        selection = select_terms(design, values, encoders, past_only)
        regression = replace(regression, selection=selection)
        if past_only or not selection.terms:
            return regression
        design = replace(design, target=Scale.fit(values, selection.scale_offset).transform(values))
        features, _, fit = regression._fit_series(design)
        effect = ((fit.coefficients * selection.weights)[:, None] @ features)[:, 0]
        return replace(regression, heteroscedasticity=Heteroscedasticity.fit(design.target, effect, windows))

    def remove_effects(self, panel: Panel, horizon: int) -> tuple[Panel, Shift]:
        """The histories as they would have been with every column at its reference value."""
        if not self.encoders:
            return panel, Shift.create_zero(len(panel), horizon)
        adjusted, shifts = panel.values.copy(), []
        for block in iterate_blocks(panel, MAX_FIT_LENGTH, horizon, BLOCK_STEPS):
            history, shift = self._adjust_block(block)
            block.scatter(history, adjusted)
            shifts.append(shift)
        return replace(panel, values=adjusted), Shift.concatenate(shifts)

    def _build_design(
        self, block: Block, signals: dict[str, Signal]
    ) -> tuple[Design, np.ndarray, dict[str, np.ndarray]]:
        """Also returns the untransformed values to fit on, and the steps that each column closes."""
        closed = {name: _find_closed_steps(signals[name], block, shared) for name, shared in self.closures.items()}
        values = block.mask_outliers()
        for is_closed in closed.values():
            values[is_closed[:, : block.length]] = np.nan
        target = Scale.fit(values, self.selection.scale_offset).transform(values)
        return Design(block, signals, target, self.windows), values, closed

    def _fit_series(self, design: Design) -> tuple[np.ndarray, np.ndarray, RobustFit]:
        """The features, the column of each, and each series' fit."""
        selection, length = self.selection, design.block.length
        features, term_indices = design.build_features(selection.terms)
        fit = fit_robust(design.target, features[..., :length], self.windows, selection.prior, selection.noise_std)
        return features, np.array([term.column for term in selection.terms], str)[term_indices], fit

    def _adjust_block(self, block: Block) -> tuple[np.ndarray, Shift]:
        selection, past, future = self.selection, np.s_[..., : block.length], np.s_[..., block.length :]
        design, values, closed = self._build_design(block, {each.name: each.encode(block) for each in self.encoders})
        features, columns, fit = self._fit_series(design)
        coefficients = fit.coefficients * selection.weights
        covariance = selection.prior.estimate_covariance(fit.likelihood)
        # The forecaster estimates the recent level, so only a change from the recent past adds variance.
        changes = features[future] - features[past][..., -self.windows.radius :].mean(2, keepdims=True)

        def compute_sampling_variance(mask: np.ndarray) -> np.ndarray:
            return ((covariance[:, mask][:, :, mask] @ changes[:, mask]) * changes[:, mask]).sum(1).clip(0)

        total = np.zeros((len(values), block.length + block.horizon))
        never_closed, zeros, causes = total > 0, np.zeros_like(total[future]), {}
        variance, noise = compute_sampling_variance(np.ones(len(columns), bool)), zeros
        for name, signal in design.signals.items():
            mask, extrapolation_variance, noise_variance = columns == name, zeros, zeros
            size = (coefficients[:, None, mask] @ features[:, mask])[:, 0]
            if self.past_only:
                # The column's future is unknown, except for the steps that its lag already covers.
                lags = np.array([term.lag for term in selection.terms], int)[mask, None]
                squares = nanmean(np.where(np.isnan(values)[:, None], np.nan, features[:, mask][past] ** 2))
                noise_variance = coefficients[:, mask] ** 2 * squares @ (np.arange(block.horizon) >= lags)
            else:
                fitted = np.where(np.isnan(values), np.nan, size[past])
                effect_range = np.nan_to_num(np.fmax.reduce(fitted, 1) - np.fmin.reduce(fitted, 1)) + fit.noise_std
                distance = np.minimum(signal.extrapolation[future] / MAX_EXTRAPOLATION, 1)
                extrapolation_variance = (distance * effect_range[:, None]) ** 2
            cause_variance = compute_sampling_variance(mask) + extrapolation_variance
            causes[name] = Effect(size[future], cause_variance, noise_variance, closed.get(name, never_closed)[future])
            total, variance, noise = total + size, variance + extrapolation_variance, noise + noise_variance
        scale, is_closed = Scale.fit(values, selection.scale_offset), np.any([never_closed, *closed.values()], 0)
        is_dominant = np.ptp(total[past], axis=1, keepdims=True) >= DOMINANT_EFFECT_RANGE
        scale = replace(scale, is_multiplicative=scale.is_multiplicative & ~is_dominant)
        excess, excess_variance = self.heteroscedasticity.compute_excess(design.target, total, self.windows)
        history = scale.add_effect(block.values, -total[past] - excess)
        history = impute_closed_steps(history, is_closed[past], self.windows.period)
        # The model treats nonnegative series differently, so the adjustment must not make one barely negative.
        is_negligible = nanmean(np.maximum(-history, 0)) < NEGLIGIBLE_NEGATIVE_SHARE * nanmean(np.abs(history))
        history = np.where(is_negligible[:, None] & ~scale.is_signed & (block.values >= 0), history.clip(0), history)
        effect = Effect(total[future], variance, noise + excess_variance, is_closed[future])
        sizes = selection.sizes | dict.fromkeys(closed, np.inf)
        return history, Shift(scale, effect, causes, selection.confounded, sizes)


def _fit_closures(signals: dict[str, Signal], block: Block) -> dict[str, np.ndarray]:
    """States of a column in which the target is structurally zero: the shop is closed, or the sun is down."""
    closures = {}
    for name, signal in signals.items() if find_zeros(block).any() else ():
        counts, zeros, log_p = _count_zeros(signal, block)
        counts, zeros = ((part * (log_p < 0)).sum(0) for part in (counts, zeros))
        is_shared = (zeros >= np.maximum(MIN_CLOSED_SHARE * counts, 2)) & (log_p.sum(0) < MAX_CLOSED_LOG_P)
        if _find_closed_steps(signal, block, is_shared).any():
            closures[name] = is_shared
    return closures


def _find_closed_steps(signal: Signal, block: Block, is_shared: np.ndarray) -> np.ndarray:
    """[series, steps]. A shared closure does not apply to a series that has been open in that state."""
    counts, zeros, log_p = _count_zeros(signal, block)
    is_own = (zeros >= 3) & (zeros >= MIN_CLOSED_SHARE * counts) & (log_p < MAX_CLOSED_LOG_P)
    closes = is_own | (is_shared & (zeros + 1 >= MIN_CLOSED_SHARE * (counts + 1)))
    is_closed = (signal.states & closes[..., None]).any(1)
    is_closed[:, : block.length] &= find_zeros(block) | np.isnan(block.values)
    return is_closed


def _count_zeros(signal: Signal, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[series, state]: the steps in the state, the zeros among them, and their log probability (0 if often zero)."""
    states, observed, is_zero = signal.states[..., : block.length], ~np.isnan(block.values), find_zeros(block)
    counts, zeros = (states & observed[:, None]).sum(2), (states & is_zero[:, None]).sum(2)
    rate = (is_zero.sum(1)[:, None] - zeros + 1) / (observed.sum(1)[:, None] - counts + 2)
    return counts, zeros, np.where(rate < 0.5, zeros * np.log(rate), 0)
