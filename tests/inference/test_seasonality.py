import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_seasonal_series
from icf.core.panel import Panel, Seasons
from icf.format2.sampler import split_cohorts
from icf.inference.seasonality import detect_periods


@given(st.integers(5, 60), st.integers(3, 8), st.floats(-1, 1), st.integers(0, 99))
def test_an_exact_period_is_detected_on_any_trend(period, cycles, slope, seed):
    values = np.tile(np.random.default_rng(seed).normal(size=period), cycles) + slope * np.arange(period * cycles)
    assert detect_periods(Panel.from_series([values])) == period


def test_a_noisy_sinusoid_is_detected():
    assert np.median(detect_periods(Panel.from_series(make_seasonal_series(20, 200, 24)))) == 24


def test_noise_random_walks_and_lines_rarely_have_a_period():
    noise = np.random.default_rng(0).normal(size=(200, 120))
    for series in (noise, noise.cumsum(1), noise[:, :1] * np.arange(120)):
        assert (detect_periods(Panel.from_series(list(series))) > 1).mean() < 0.03


def test_a_short_history_takes_the_season_of_its_examples():
    target, *examples = make_seasonal_series(season=11)
    (cohort,) = split_cohorts(Panel.from_series([target[:8]]), Panel.from_series(examples))
    assert cohort.seasons == Seasons(11, 11)
