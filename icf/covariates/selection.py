"""Selection of the columns, terms and scale of the regression: done once, on the related series."""

from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from icf.covariates.events import HOLIDAY_COLUMN, MAX_EVENT_OFFSET
from icf.covariates.features import Design, Encoder, Term
from icf.covariates.ridge import Likelihood, Prior, RobustFit, compute_posterior, fit_prior, fit_robust
from icf.covariates.shift import ADDITIVE_OFFSET, Scale
from icf.covariates.smoothing import SeasonalWindows, compute_autocorrelation, nanmean, nanquantile, tile_profile

SCALE_OFFSETS = (0.2, 1.0, ADDITIVE_OFFSET)  # from multiplicative to additive effects
SCALE_PENALTIES = (0, 0.01, 0.08)  # on the log error: effects mostly multiply, and wrongly adding them costs more
MAX_COLUMNS, MAX_EXPANDED_COLUMNS, MAX_INTERACTING_COLUMNS = 16, 6, 4
MAX_LEAD, MIN_LAG_Z = 7, 4.5
MAX_EVENTS, MIN_EVENT_Z = 32, 3.5
MAX_PAST_AUTOCORRELATION = 0.6  # below it a past-only column soon reverts, so its reference is a fair forecast
CONFOUNDED_CORRELATION = 0.9  # of two estimates
# Prior variances of a coefficient, relative to the target's variance.
MAIN_VARIANCE, OTHER_VARIANCE, CONFOUNDED_VARIANCE = 50, 0.05, 4
FOLDS, SEGMENTS, HUBER_THRESHOLD = 5, 10, 1.5
WEIGHT_PRIOR_PRECISION = 60.0
OTHER_PRIOR_WEIGHT = 0.5  # of any term but a main effect, whose prior weight is 1
HALF_WEIGHT_SQUARES = 15.0  # the explained sum of squares at which the prior weight is halved


@dataclass(frozen=True)
class Selection:
    scale_offset: float = SCALE_OFFSETS[0]
    noise_std: float = 1  # of the median series
    terms: list[Term] = field(default_factory=list)
    prior: Prior = field(default_factory=lambda: Prior.create_zero_mean(np.empty(0)))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # of each feature, from cross-validation
    sizes: dict[str, float] = field(default_factory=dict)  # each column's explained sum of squares
    confounded: tuple[tuple[str, str], ...] = ()


def select_terms(design: Design, values: np.ndarray, encoders: list[Encoder], past_only: bool) -> Selection:
    """Fit a few terms for each column, then more for the relevant columns. `values` is the untransformed target."""
    lags, strengths = _screen_lags(design)
    strengths[HOLIDAY_COLUMN] = np.inf  # one holiday may matter though their sum does not
    encoders = sorted(encoders, key=lambda encoder: -strengths[encoder.name])[:MAX_COLUMNS]
    names = [encoder.name for encoder in encoders]
    terms = [Term(name, "lag", lag) for name in names for lag in lags[name] if lag > 0 or not past_only]
    for name in names:
        if not past_only:
            terms += [Term(name, kind) for kind in ("linear", "basis", "missing", "carryover")]
        elif compute_autocorrelation(design.signals[name].values.ravel()) < MAX_PAST_AUTOCORRELATION:
            terms.append(Term(name, "linear"))
    offset = _select_scale_offset(design, values, terms)
    design = replace(design, target=Scale.fit(values, offset).transform(values))
    events = [] if past_only else _screen_events(design)
    first = _fit_terms(design, terms + events, offset, ())
    if past_only or not first.terms:
        return first
    ranked = sorted((each for each in encoders if each.name in first.sizes), key=lambda each: -first.sizes[each.name])
    relevant = {*first.sizes, *(name for pair in first.confounded for name in pair)}
    terms = [term for term in terms if term in first.terms or (term.kind == "linear" and term.column in relevant)]
    terms += [term for encoder in ranked[:MAX_EXPANDED_COLUMNS] for term in _expand_terms(encoder, design.windows)]
    pairs = combinations([encoder.name for encoder in ranked[:MAX_INTERACTING_COLUMNS]], 2)
    terms += [Term(second, "interaction", other_column=name) for name, second in pairs]
    return _fit_terms(design, list(dict.fromkeys(terms + events)), offset, first.confounded)


def _expand_terms(encoder: Encoder, windows: SeasonalWindows) -> list[Term]:
    name = encoder.name
    terms = [Term(name, "carryover_basis"), Term(name, "lag", 1)]
    if encoder.is_flag:
        terms = [Term(name, kind, lag) for kind in ("adjacent", "adjacent_basis") for lag in (-1, 1)]
    return terms + ([Term(name, "profile"), Term(name, "phase")] if windows.period > 1 else [])


def _fit_terms(design: Design, terms: list[Term], offset: float, confounded: tuple[tuple[str, str], ...]) -> Selection:
    """Both columns of a `confounded` pair are kept, so that a plan which separates them gets a wide interval."""
    features, term_indices = design.build_features(terms)
    kinds = np.array([term.kind for term in terms], str)[term_indices]
    columns = np.array([term.column for term in terms], str)[term_indices]
    is_linear, is_main = kinds == "linear", np.isin(kinds, ("linear", "event"))
    relative_variances = np.where(is_main, MAIN_VARIANCE, OTHER_VARIANCE)
    fit, variance = _fit_unpooled(design.target, features, relative_variances, design.windows)
    selection = Selection(offset, float(np.median(fit.noise_std)))
    if not len(term_indices):
        return selection
    min_variance = CONFOUNDED_VARIANCE * variance * (is_linear & np.isin(columns, confounded))
    prior, kept = fit_prior(fit, term_indices, MAIN_VARIANCE * variance * is_main, min_variance)
    likelihood = fit.likelihood.take(kept)
    coefficients, sizes = prior.estimate_coefficients(likelihood), {}
    for name in dict.fromkeys(columns[kept].tolist()):
        selected = coefficients * (columns[kept] == name)
        sizes[name] = float(np.einsum("sk,skj,sj->", selected, likelihood.information, selected))
    information = fit.likelihood.take(np.flatnonzero(is_linear)).information.sum(0)
    pairs = _find_confounded(information, columns[is_linear].tolist())
    weights = _cross_validate_terms(fit, prior, kept, term_indices[kept], is_main[kept])
    return replace(
        selection,
        terms=[terms[index] for index in np.unique(term_indices[kept])],
        prior=prior,
        # Events have passed their own test, and recur too seldom to be cross-validated.
        weights=np.where(np.strings.startswith(kinds[kept], "event"), 1, weights),
        sizes=sizes,
        confounded=tuple(pair for pair in pairs if sizes.keys() & pair),
    )


def _cross_validate_terms(
    fit: RobustFit, prior: Prior, kept: np.ndarray, term_indices: np.ndarray, is_main: np.ndarray
) -> np.ndarray:
    """A weight in [0, 1] for each `kept` feature, from how well its term predicts held-out segments of the history."""
    features, target, likelihood = fit.features[:, kept], fit.target, fit.likelihood.take(kept)
    membership = 1.0 * (np.unique(term_indices)[:, None] == term_indices)
    folds = np.arange(target.shape[1]) * SEGMENTS // target.shape[1] % FOLDS
    predictions = np.empty((len(target), len(membership), target.shape[1]))
    for fold in range(FOLDS):
        held, outcome = features[..., folds == fold].astype(np.float64), target[:, folds == fold, None]
        training = Likelihood(likelihood.information - held @ held.mT, likelihood.score - (held @ outcome)[..., 0])
        coefficients = prior.refit_mean(training).estimate_coefficients(training)
        predictions[..., folds == fold] = membership * coefficients[:, None] @ held
    # Terms were selected on the whole history, so the held-out fit of a weak term is optimistic.
    squares = (predictions**2).sum((0, 2))
    prior_weights = (
        np.where(membership @ is_main > 0, 1, OTHER_PRIOR_WEIGHT) * squares / (squares + HALF_WEIGHT_SQUARES)
    )
    weights = prior_weights.copy()
    for _ in range(2):
        errors = np.abs(target - weights @ predictions)
        weighted = predictions * (HUBER_THRESHOLD / np.maximum(errors, HUBER_THRESHOLD))[:, None]
        gram = (weighted @ predictions.mT).sum(0) + WEIGHT_PRIOR_PRECISION * np.eye(len(weights))
        moments = (weighted @ target[..., None]).sum((0, 2)) + WEIGHT_PRIOR_PRECISION * prior_weights
        # Bounded least squares by coordinate descent: too small a problem to import scipy.optimize for.
        for term in list(range(len(weights))) * 20:
            weights[term] = min(max(weights[term] + (moments[term] - gram[term] @ weights) / gram[term, term], 0), 1)
    return weights @ membership


def _find_confounded(information: np.ndarray, names: list[str]) -> list[tuple[str, str]]:
    """Pairs of columns whose linear effects the Fisher information cannot separate."""
    covariance = compute_posterior(information, 1e3 / np.maximum(np.diag(information), 1e-30))
    correlation = np.abs(covariance) / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    return [(names[one], names[other]) for one, other in np.argwhere(np.triu(correlation, 1) > CONFOUNDED_CORRELATION)]


def _fit_unpooled(
    target: np.ndarray, features: np.ndarray, relative_variances: np.ndarray, windows: SeasonalWindows
) -> tuple[RobustFit, float]:
    """Fit each series alone. Also returns the median series' variance, which is the unit of `relative_variances`."""
    mask = 1.0 * ~np.isnan(target)
    variances = (windows.remove_level(np.nan_to_num(target), mask) ** 2).sum(1) / np.maximum(mask.sum(1), 1)
    variance = max(float(np.median(variances)), float(variances.mean()) / 100, 1e-24)
    # Without a tighter prior, short series would be fitted exactly and their noise estimated as zero.
    multiplier = min(np.median(mask.sum(1)) / max(len(relative_variances), 1) / 10, 4)
    prior = Prior.create_zero_mean(multiplier * variance * relative_variances)
    return fit_robust(target, features, windows, prior, np.sqrt(variance) / 3), variance


def _select_scale_offset(design: Design, values: np.ndarray, terms: list[Term]) -> float:
    """The scale on which the simplest terms remove the largest share of the error, in the series' own units."""
    features = design.build_features([term for term in terms if term.kind in ("linear", "basis", "lag")])[0]
    if not features.size:
        return SCALE_OFFSETS[0]
    log_ratios = []
    for offset in SCALE_OFFSETS:
        scale, totals = Scale.fit(values, offset), []
        for subset in (features, features[:, :0]):
            errors = _fit_unpooled(scale.transform(values), subset, np.ones(subset.shape[1]), design.windows)[0].errors
            totals.append(np.nansum(np.abs((values + scale.offset) * np.expm1(-errors / scale.gain)), 1) + 1e-100)
        log_ratios.append(np.average(np.log(totals[0] / totals[1]), weights=np.isfinite(values).sum(1) + 1e-9))
    return SCALE_OFFSETS[np.argmin(np.add(log_ratios, SCALE_PENALTIES))]


def _screen_lags(design: Design) -> tuple[dict[str, list[int]], dict[str, float]]:
    """For each column, the lags of significant cross-correlation with the target, and its overall z-score."""
    length, windows, mask = design.block.length, design.windows, 1.0 * ~np.isnan(design.target)

    def compute_spectrum(values: np.ndarray) -> np.ndarray:
        residuals = windows.remove_level(values, mask)
        residuals = (residuals - tile_profile(windows.estimate_profile(residuals, mask), length)) * mask
        residuals[:, 1:] -= compute_autocorrelation(residuals) * residuals[:, :-1]
        return np.fft.rfft(residuals / (residuals.std(1, keepdims=True) + 1e-30))

    target, max_lag = compute_spectrum(np.nan_to_num(design.target)), min(max(2 * windows.radius, 14), length // 3)
    lags, strengths, candidates = {}, {}, np.arange(-min(max_lag, MAX_LEAD), max_lag + 1)
    for name, signal in design.signals.items():
        correlation = np.abs(np.fft.irfft((target * compute_spectrum(signal.values).conj()).sum(0), length))
        null_std = np.sqrt((np.sort(correlation)[: max(length - 3, 1)] ** 2).mean()) + 1e-30
        z_scores = correlation[candidates] / null_std
        best, threshold = np.argsort(-z_scores)[:3], max(MIN_LAG_Z, z_scores.max() / 3)
        lags[name] = [int(candidates[index]) for index in best if candidates[index] and z_scores[index] > threshold]
        # The maximum over many lags is about 2 under the null hypothesis.
        strengths[name] = max(z_scores.max() - 2, correlation[0] / null_std)
    return lags, strengths


def _screen_events(design: Design) -> list[Term]:
    """Terms for the holidays whose residuals, on or around their steps, are repeatedly large.

    One Gaussian prior for all holidays would shrink the few large effects toward the many that are zero.
    """
    if HOLIDAY_COLUMN not in design.signals:
        return []
    residuals = design.windows.compute_residuals(design.target, 1.0 * ~np.isnan(design.target))
    std = np.maximum(1.48 * nanquantile(np.abs(residuals), 0.5), 0.8 * nanmean(np.abs(residuals)))[:, None] + 1e-12
    residuals = np.nan_to_num(residuals / std)[..., None]
    squared_z: dict[tuple[int, int], float] = {}
    for offset in range(-MAX_EVENT_OFFSET, MAX_EVENT_OFFSET + 1):
        indicators = design.build_event_indicators(HOLIDAY_COLUMN, offset) * ~np.isnan(design.target)[:, None]
        # The steps of one day are correlated, so together they count as one observation.
        steps_per_occurrence = np.minimum(design.windows.steps_per_day, _compute_run_lengths(indicators))
        variances = (indicators**2).sum(2) * steps_per_occurrence
        # One observation can reach the threshold on the holiday itself, but not on a day near it.
        limit = MIN_EVENT_Z + (offset == 0)
        squares = (indicators @ residuals.clip(-limit, limit))[..., 0] ** 2 / np.where(variances > 0, variances, np.nan)
        squared_z |= {(offset, category): square for category, square in enumerate(nanmean(squares.T))}
    ranked = sorted(squared_z, key=lambda event: -squared_z[event])[:MAX_EVENTS]
    events = tuple(event for event in ranked if squared_z[event] > 1.01 * MIN_EVENT_Z**2)
    return [Term(HOLIDAY_COLUMN, kind, events=events) for kind in ("event", "event_rest_day") if events]


def _compute_run_lengths(indicators: np.ndarray) -> np.ndarray:
    """The mean length of the runs of nonzero values, along the last axis."""
    is_set = indicators > 0
    return is_set.sum(-1) / np.maximum((is_set[..., 1:] & ~is_set[..., :-1]).sum(-1) + is_set[..., 0], 1)
