"""A robust hierarchical ridge regression: each series' coefficients shrink to the panel's, and those to zero.

Level and seasonality are removed from the target and the features first, since the forecaster models them itself.
Each group of features has two prior variances, for the shared coefficients and for a series' deviation from them,
learned by MacKay's fixed-point rule. Errors are correlated over time and between series, so sampling variance is
measured on circularly shifted residuals, which keep both correlations and have no relation to the features.

Shapes: s series, k features, t steps, n circular shifts.
"""

from dataclasses import dataclass, replace

import numpy as np

from icf.covariates.smoothing import SeasonalWindows, compute_autocorrelation, tile_profile

REWEIGHTING_PASSES, HUBER_THRESHOLD = 3, 2.0
NULL_SHIFTS = 24
# Prewhitening uses the autocorrelation that remains after this many steps; all of it would leave only fast changes.
WHITENING_LAG, MAX_WHITENING = 4, 0.85
NOISE_PRIOR_STEPS = 3  # the weight of the related series' noise level
ITERATIONS, WARMUP_ITERATIONS = 8, 3  # during warm-up, main effects keep their wide prior
INITIAL_VARIANCE = 0.3  # of the other features, relative to their sampling variance
SELECTION_MARGIN = 1.5  # standard deviations by which a group must exceed the noise
MIN_RETAINED = 0.08  # a group whose coefficients shrink to a smaller fraction is dropped
MIN_DEVIATION = 0.15  # prior standard deviation of a series' deviation, relative to the shared coefficient


@dataclass(frozen=True)
class Likelihood:
    """Each series' Gaussian likelihood of its coefficients."""

    information: np.ndarray  # [s, k, k], Fisher's
    score: np.ndarray  # [s, k]

    def take(self, features: np.ndarray) -> Likelihood:
        return Likelihood(self.information[:, features][:, :, features], self.score[:, features])

    def marginalize_deviations(self, variance: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The information and `scores` [s, k, n] for the shared coefficients, given the deviations' `variance`."""
        free = np.flatnonzero(variance)
        absorbed = self.information[:, :, free] @ compute_posterior(self.take(free).information, variance[free])
        return self.information - absorbed @ self.information[:, free], scores - absorbed @ scores[:, free]


@dataclass(frozen=True)
class Prior:
    """The prior of one series' coefficients, learned from the related series."""

    mean: np.ndarray  # [k]
    covariance: np.ndarray  # [k, k], of `mean`
    shared_variance: np.ndarray  # [k], of the prior that shrank `mean` toward zero
    series_variance: np.ndarray  # [k], of a series' deviation from `mean`
    inflation: np.ndarray  # [k], of a series' sampling variance by correlated errors

    @classmethod
    def create_zero_mean(cls, variances: np.ndarray) -> Prior:
        zeros = np.zeros(len(variances))
        return cls(zeros, np.diag(zeros), zeros, variances, zeros + 1)

    def refit_mean(self, likelihood: Likelihood) -> Prior:
        information, scores = likelihood.marginalize_deviations(self.series_variance, likelihood.score[..., None])
        return replace(self, mean=compute_posterior(information.sum(0), self.shared_variance) @ scores.sum((0, 2)))

    def estimate_coefficients(self, likelihood: Likelihood) -> np.ndarray:
        score = (likelihood.score - likelihood.information @ self.mean)[..., None]
        return self.mean + (compute_posterior(likelihood.information, self.series_variance) @ score)[..., 0]

    def count_effective_parameters(self, likelihood: Likelihood) -> np.ndarray:
        posterior = compute_posterior(likelihood.information, self.series_variance)
        return np.einsum("skj,sjk->s", posterior, likelihood.information)

    def estimate_covariance(self, likelihood: Likelihood) -> np.ndarray:
        """[s, k, k]: of each series' coefficients."""
        posterior = compute_posterior(likelihood.information, self.series_variance)
        pooling = np.eye(len(self.mean)) - posterior @ likelihood.information
        # A coefficient that the series does not inform keeps its prior variance, which needs no inflation.
        factor = np.sqrt(1 + (self.inflation - 1) * np.clip(1 - np.einsum("skk->sk", pooling), 0, 1))
        return posterior * factor[:, None] * factor[..., None] + pooling @ self.covariance @ pooling.mT


def compute_posterior(information: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The posterior covariance, in a form that allows prior `variances` of zero."""
    scaling = np.outer(np.sqrt(variances), np.sqrt(variances))
    return np.linalg.inv(information * scaling + np.eye(len(variances))) * scaling


@dataclass(frozen=True)
class RobustFit:
    """`target` and `features` are detrended, deseasonalized and weighted, so that errors have about unit variance."""

    likelihood: Likelihood
    coefficients: np.ndarray  # [s, k]
    noise_std: np.ndarray  # [s]
    target: np.ndarray  # [s, t]
    features: np.ndarray  # [s, k, t]
    errors: np.ndarray  # [s, t], unweighted
    weights: np.ndarray  # [s, t]

    def compute_null_scores(self) -> np.ndarray:
        """[s, k, n]: each feature's score against errors that are shifted circularly within each series' span."""
        length = self.errors.shape[1]
        first = (self.weights > 0).argmax(1)[:, None, None]
        shifts = (np.linspace(0.07, 0.93, NULL_SHIFTS) * length).astype(np.int64) + np.arange(NULL_SHIFTS) % 3
        steps = first + (np.arange(length)[:, None] - first + shifts) % (length - first)
        errors = (self.errors * self.weights).astype(np.float32)
        return (self.features @ errors[np.arange(len(errors))[:, None, None], steps]).astype(np.float64)


def fit_robust(
    target: np.ndarray, features: np.ndarray, windows: SeasonalWindows, prior: Prior, prior_noise_std: float
) -> RobustFit:
    """Each series' Huber regression of `target` [s, t] on `features` [s, k, t]."""
    observed = ~np.isnan(target)
    count, mask = observed.sum(1, keepdims=True), observed[:, None].astype(np.float32)
    detrended = windows.remove_level(np.nan_to_num(target), 1.0 * observed)
    data = np.concatenate([detrended[:, None], windows.remove_level(features, mask)], 1, dtype=np.float32)
    data = windows.remove_profile_drift(data, mask)
    harmonics = np.fft.rfft(windows.estimate_profile(data, mask))
    degrees_of_freedom = count - np.where(count >= windows.min_length, windows.period, 1)

    def estimate_std(errors: np.ndarray, degrees: np.ndarray) -> np.ndarray:
        squares = (errors**2).sum(1, keepdims=True) + NOISE_PRIOR_STEPS * prior_noise_std**2
        return np.sqrt(squares / (degrees.clip(0) + NOISE_PRIOR_STEPS))

    # A price cut in the same months of every year would vanish with the seasonality. So a fraction of
    # each harmonic is retained, and a larger one once the features explain that harmonic.
    retained = np.full((len(target), 1, harmonics.shape[-1]), 0.05, np.float32)
    next_weights = observed / np.maximum(np.abs(detrended) / 4, estimate_std(detrended, count) / 2)
    whitening = np.zeros((len(target), 1, 1), np.float32)
    for iteration in range(REWEIGHTING_PASSES):
        seasonal = tile_profile(np.fft.irfft(harmonics * (1 - retained), windows.period), target.shape[1])
        adjusted, weights = (data - seasonal) * mask, next_weights
        adjusted[..., 1:] -= whitening * adjusted[..., :-1] * mask[..., 1:]
        weighted = adjusted * weights[:, None].astype(np.float32)
        gram = (weighted @ weighted.mT).astype(np.float64)
        likelihood = Likelihood(gram[:, 1:, 1:], gram[:, 1:, 0])
        coefficients = prior.estimate_coefficients(likelihood)
        contrast = np.concatenate([np.ones((len(target), 1)), -coefficients], 1)[:, None].astype(np.float32)
        errors = (contrast @ adjusted)[:, 0]
        if iteration == 0:
            whitening = np.minimum(compute_autocorrelation(errors).clip(0) ** WHITENING_LAG, MAX_WHITENING)[..., None]
        rough_std = 1.25 * np.abs(errors).sum(1, keepdims=True) / np.maximum(count, 1)
        winsorized = np.minimum(np.abs(errors), 2 * HUBER_THRESHOLD * rough_std)
        std = estimate_std(winsorized, degrees_of_freedom - prior.count_effective_parameters(likelihood)[:, None])
        next_weights = observed * np.sqrt(HUBER_THRESHOLD / np.maximum(np.abs(errors) / std, HUBER_THRESHOLD)) / std
        unexplained = np.abs(contrast @ harmonics) * (np.sqrt(count) / std / windows.period)[..., None]
        retained = 1 / np.maximum(unexplained, 2).astype(np.float32)
    return RobustFit(likelihood, coefficients, std[:, 0], weighted[:, 0], weighted[:, 1:], errors, weights)


def fit_prior(
    fit: RobustFit, groups: np.ndarray, wide_variance: np.ndarray, min_variance: np.ndarray
) -> tuple[Prior, np.ndarray]:
    """The prior of the relevant features, and their indices. All arguments but `fit` are [k].

    Args:
        wide_variance: the initial variance of main effects. Features with 0 start near zero, and so get only
            what the main effects cannot explain.
        min_variance: a lower bound on the shared variance, for features that must be kept.
    """
    null_scores, series_count = fit.compute_null_scores(), len(fit.target)
    problem = _VarianceProblem(fit.likelihood, null_scores, groups, min_variance)
    precision = problem.sum_groups(np.einsum("skk->k", fit.likelihood.information)) / np.bincount(groups)[groups]
    varies, narrow_variance = precision > 1e-100, INITIAL_VARIANCE / np.maximum(precision, 1e-100)
    shared = np.where(wide_variance > 0, wide_variance, narrow_variance) * varies
    series = np.where(wide_variance > 0, wide_variance, narrow_variance * series_count) * varies * (series_count > 1)
    for iteration in range(ITERATIONS):
        min_retained = MIN_RETAINED if iteration == ITERATIONS - 1 else MIN_RETAINED / 4 if iteration > 1 else 0
        _, updated, series = problem.update_variances(shared, series, SELECTION_MARGIN, min_retained)
        shared = np.where((wide_variance > 0) & (iteration < WARMUP_ITERATIONS), shared, updated)
    kept = np.flatnonzero((shared > 0) | (series > 0))
    # The margin selects the groups, but would also shrink the selected ones too far.
    problem = _VarianceProblem(fit.likelihood.take(kept), null_scores[:, kept], groups[kept], min_variance[kept])
    shared, series = np.maximum(shared, series)[kept], series[kept]
    for iteration in range(ITERATIONS // 2):
        prior, shared, series = problem.update_variances(shared, series, 0, MIN_RETAINED / 4 if iteration > 1 else 0)
    return replace(prior, series_variance=np.maximum(prior.series_variance, (MIN_DEVIATION * prior.mean) ** 2)), kept


@dataclass(frozen=True)
class _VarianceProblem:
    likelihood: Likelihood
    null_scores: np.ndarray
    groups: np.ndarray
    min_variance: np.ndarray

    def sum_groups(self, values: np.ndarray) -> np.ndarray:
        """For each feature, the sum over its group."""
        return np.bincount(self.groups, values)[self.groups] + 1e-300

    def update_variances(
        self, shared: np.ndarray, series: np.ndarray, margin: float, min_retained: float
    ) -> tuple[Prior, np.ndarray, np.ndarray]:
        """The prior under the `shared` and `series` variances, and the next values of both."""
        sum_groups, precision = self.sum_groups, np.einsum("skk->sk", self.likelihood.information)
        group_size = sum_groups(np.ones(len(series)))
        informed_count = np.maximum(sum_groups((precision > 1e-6 * precision.max(0)).sum(0)), 1)
        scores = np.concatenate([self.likelihood.score[..., None], self.null_scores], 2)
        information, scores = self.likelihood.marginalize_deviations(series, scores)
        pooled = information.sum(0)
        null_variance = (scores[..., 1:].sum(0) ** 2).mean(1) + (information**2).sum(0) @ series
        inflation = np.maximum(sum_groups(null_variance) / sum_groups(np.diag(pooled).clip(1e-100)), 1)
        series_inflation = sum_groups((self.null_scores**2).mean(2).sum(0)) / sum_groups(precision.sum(0))
        series_inflation = np.maximum(series_inflation, 1)
        covariance = compute_posterior(pooled, shared)
        mean = covariance @ scores[..., 0].sum(0)
        deviations = series * (scores[..., 0] - information @ mean)

        def estimate(squares: np.ndarray, degrees: np.ndarray, noise: np.ndarray, count: np.ndarray) -> np.ndarray:
            variance = sum_groups(squares) / np.maximum(sum_groups(degrees), 1e-9) / noise
            is_kept = sum_groups(degrees) > min_retained * count / group_size
            return variance / (1 + margin * np.sqrt(2 / count)) * is_kept

        series_degrees = series * (np.diag(pooled) - ((information @ covariance) * information).sum((0, 2)))
        next_shared = estimate(mean**2, np.diag(covariance @ pooled), inflation, group_size) * (shared > 0)
        next_series = estimate((deviations**2).sum(0), series_degrees, series_inflation, informed_count) * (series > 0)
        prior = Prior(mean, covariance * np.sqrt(np.outer(inflation, inflation)), shared, series, series_inflation)
        return prior, np.maximum(next_shared, self.min_variance), next_series
