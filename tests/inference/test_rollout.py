import numpy as np
import pytest

from icf.core.distribution import Distribution
from icf.core.metrics import NORMAL_DECILES
from icf.core.panel import Panel
from icf.inference.rollout import extend_horizon


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_the_interval_keeps_its_growth_rate_beyond_the_direct_horizon(exponent):
    expected = Distribution.from_deciles((np.arange(1, 1001)[:, None] ** exponent * NORMAL_DECILES)[None])
    targets = Panel.from_series([np.zeros(10)])
    forecast = extend_horizon(expected[:, :128], targets, np.zeros((1, 1000)), lambda _, steps: np.zeros((1, steps)))
    np.testing.assert_allclose(forecast.quantiles[:, 500:], expected.quantiles[:, 500:], rtol=0.2, atol=1e-9)
