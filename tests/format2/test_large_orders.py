import numpy as np
import pytest

from icf.core.distribution import Distribution
from icf.core.panel import Panel, Seasons
from icf.format2.large_orders import include_large_orders

WEEKLY = Seasons(52.18, 52.18)


def forecast_with_orders(positions, length=104, size=400):
    """Return a history of 1, 2 and 3 with orders at `positions`, and the forecast of a network that ignores them."""
    history = np.resize([1.0, 2.0, 3.0], length)
    history[positions] = size
    forecast = Distribution.from_deciles(np.tile(np.linspace(1, 3, 9), (1, 4, 1)))
    include_large_orders(forecast, Panel.from_series([history], 0, WEEKLY))
    return history, forecast


def test_irregular_orders_count_in_the_mean_and_the_top_quantile_only():
    history, forecast = forecast_with_orders([10, 33, 70, 96])
    np.testing.assert_allclose(forecast.mean, history.mean())
    np.testing.assert_allclose(forecast.quantiles[..., -1], 400)
    np.testing.assert_allclose(forecast.deciles[0, 0], np.linspace(1, 3, 9))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"positions": [40]}, id="one order"),
        pytest.param({"positions": [30, 82]}, id="a yearly peak"),
        pytest.param({"positions": [50, 51, 52, 53]}, id="a burst"),
        pytest.param({"positions": [2, 7, 15, 19]}, id="orders that have stopped"),
        pytest.param({"positions": [130, 400], "length": 500, "size": 30}, id="a small share of demand"),
    ],
)
def test_other_large_values_leave_the_forecast_unchanged(arguments):
    _, forecast = forecast_with_orders(**arguments)
    np.testing.assert_allclose(forecast.mean, 2)
    assert forecast.quantiles.max() < 6
