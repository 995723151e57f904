import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from icf.core.distribution import QUANTILE_LEVELS, Distribution, QuantileFunction, integrate_quantiles
from icf.core.forecast import build_forecast
from icf.core.options import OutputOptions
from icf.core.panel import Panel

HISTORY = Panel.from_series([np.ones(5)])
ZERO_FLOOR, NO_FLOOR = np.zeros(1), np.full(1, -np.inf)
FINE_LEVELS = (np.arange(200_000) + 0.5) / 200_000


def make_distribution(quantiles, mean):
    return Distribution(np.array([[quantiles]], dtype=float), np.array([[mean]], dtype=float))


LOGISTIC = make_distribution(stats.logistic(100, 10).ppf(QUANTILE_LEVELS), 100)


@given(st.lists(st.floats(0, 100), min_size=13, max_size=13))
def test_the_quantile_function_is_monotone_passes_through_the_quantiles_and_has_their_integral(increments):
    quantiles = np.cumsum(increments)
    mean = integrate_quantiles(quantiles)
    function = QuantileFunction.from_distribution(make_distribution(quantiles, mean), NO_FLOOR)[0, 0]
    np.testing.assert_allclose(function.evaluate(np.array(QUANTILE_LEVELS)), quantiles, atol=1e-9)
    values = function.evaluate(FINE_LEVELS)
    assert np.diff(values).min() >= -1e-9
    assert values.mean() == pytest.approx(mean, abs=0.01)


@pytest.mark.parametrize("source", [stats.norm(100, 10), stats.gamma(0.5), stats.lognorm(1.5), stats.poisson(0.005)])
def test_the_integral_of_the_quantile_function_is_the_mean(source):
    distribution = make_distribution(source.ppf(QUANTILE_LEVELS), source.mean())
    function = QuantileFunction.from_distribution(distribution, ZERO_FLOOR)
    assert function.evaluate(FINE_LEVELS).mean() == pytest.approx(source.mean(), rel=0.05)


def test_an_inconsistent_mean_does_not_distort_a_symmetric_tail():
    function = QuantileFunction.from_distribution(Distribution(LOGISTIC.quantiles, LOGISTIC.mean + 5), NO_FLOOR)
    assert function.evaluate(np.array([0.999])).item() == pytest.approx(stats.logistic(100, 10).ppf(0.999))


def test_tails_are_extrapolated_from_deciles():
    np.testing.assert_allclose(Distribution.from_deciles(LOGISTIC.deciles).quantiles, LOGISTIC.quantiles)


def test_the_floor_bounds_every_level_and_the_mean():
    negative = Distribution(LOGISTIC.quantiles - 105, LOGISTIC.mean - 105)
    forecast = build_forecast(negative, HISTORY, ZERO_FLOOR, OutputOptions(quantile_levels=[0.001, 0.9]))
    assert (forecast.quantiles.min(), forecast.median.item(), forecast.mean.item()) == (0, 0, 0)
    assert forecast.quantiles.max() > 0


def test_the_mean_is_not_rounded():
    sparse = make_distribution([0] * 9 + [0.6, 1.2, 1.7, 3], 0.3)
    forecast = build_forecast(sparse, HISTORY, ZERO_FLOOR, OutputOptions(lower=0, whole_numbers=True))
    assert (forecast.median.item(), forecast.mean.item()) == (0, 0.3)


@pytest.mark.parametrize(("lower", "upper"), [(None, 100), (95, None), (90, 130), (300, None), (None, 10)])
def test_limits_give_the_mean_of_the_clipped_distribution(lower, upper):
    samples = np.random.default_rng(0).logistic(100, 10, 200_000)
    mean = build_forecast(LOGISTIC, HISTORY, NO_FLOOR, OutputOptions(lower=lower, upper=upper)).mean.item()
    assert mean == pytest.approx(np.clip(samples, lower, upper).mean(), abs=0.3)
