import numpy as np
import pytest

import calibration
import inventory
from helpers import make_long_frame, make_seasonal_series


def test_exact_order_levels_serve_all_demand_with_only_cycle_stock():
    levels = np.broadcast_to([20.0, 30.0, 40.0], (10, 1, 3))
    fill_rates, stocks = inventory.replay_policy(levels, np.full((1, 21), 10.0))
    assert fill_rates[0] == 0.75
    assert (fill_rates[1:].tolist(), stocks[1:].tolist()) == ([1, 1], [0.5, 1.5])


def test_a_noisier_forecast_needs_more_stock():
    rng = np.random.default_rng(0)
    demand, safety_stocks = rng.poisson(10, (50, 21)).astype(float), np.linspace(-30, 60, 91)
    exact, noisy = (
        inventory.find_required_stock(rng.normal(30, deviation, (10, 50, 1)) + safety_stocks, demand)
        for deviation in (0, 10)
    )
    assert exact < noisy
    assert np.isnan(inventory.find_required_stock(np.full((10, 50, 2), 5.0), demand))


def test_spans_align_outcomes_with_their_totals(tiny_forecaster):
    paths = tiny_forecaster.simulate(make_long_frame(make_seasonal_series(3)), 7)
    outcome = paths.values.mean(-1)
    spans = calibration.tabulate_spans(paths, outcome, np.broadcast_to(np.arange(7) == 4, (3, 7)), 3)
    np.testing.assert_allclose(spans["actual"], spans["mean"])
    assert spans["is_promoted"].tolist() == [False, True] * 3
    summary = calibration.summarize_spans(spans.assign(actual=spans["0.99"] + np.array([1, 1, 0, 0, 0, 0])))
    assert (summary["count"], summary["exceeded_99"]) == (6, pytest.approx(1 / 3))
