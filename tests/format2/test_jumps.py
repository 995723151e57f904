import numpy as np
import pytest

from icf import Forecaster
from icf.model.checkpoint import FORMAT_2_DIRECTORY


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster.from_pretrained(FORMAT_2_DIRECTORY, size="small")


@pytest.mark.parametrize(("level", "last"), [(100, 1000), (1000, 100)])
def test_the_interval_after_a_jump_holds_both_levels(forecaster, level, last):
    history = np.append(np.random.default_rng(0).normal(level, 5, 60), last)
    forecast = forecaster.predict(history, 3)
    np.testing.assert_allclose(forecast.median, level, rtol=0.1)
    assert (forecast.quantiles[:, 0] <= 100).all() and (forecast.quantiles[:, -1] >= 1000).all()


def test_a_long_run_of_zeros_takes_no_interval_from_series_that_always_sell(forecaster):
    examples = list(np.random.default_rng(0).normal(1e6, 1e5, (5, 48)))
    assert forecaster.predict(np.zeros(8), 6, examples, season=12).quantiles.max() < 10
