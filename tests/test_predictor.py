from dataclasses import replace

import numpy as np
import pytest

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf.core.distribution import QUANTILE_LEVELS
from icf.core.panel import Panel, Seasons
from icf.inference.interface import OWN_HISTORY
from icf.predictor import PanelRequest, forecast_panels, get_example_attention, load_predictor

MONTHLY = Seasons(12, 12)
MODEL_SETTINGS = {
    "in_context": {},
    "cross_layers": {"cross_layers": 2, "cross_examples": 8, "cross_length": 80},
    "timesfm": {"in_context": None},
}


@pytest.fixture(scope="module", params=MODEL_SETTINGS)
def predictor(request):
    return load_predictor(make_tiny_checkpoint(**MODEL_SETTINGS[request.param]), precision="float32")


@pytest.mark.parametrize("horizon", [6, 130])
def test_no_request_affects_the_forecast_of_another(predictor, horizon):
    series = make_seasonal_series(9)
    monthly = Panel.from_series(series[:4], [0, 0, 1, 5], MONTHLY)
    undated = Panel.from_series([np.zeros(9), *series[4:6]])
    requests = [
        PanelRequest(monthly, monthly),
        PanelRequest(monthly, None),
        PanelRequest(Panel.from_series([series[6][:5]], seasons=Seasons(7, 365.25)), None),
        PanelRequest(undated, Panel.from_series(series[6:])),
        PanelRequest(undated, None),
    ]
    progress = []
    forecasts = forecast_panels(predictor, requests, horizon, on_progress=progress.append)
    assert sum(progress) == 15
    for request, forecast in zip(requests, forecasts, strict=True):
        (expected,) = forecast_panels(predictor, [request], horizon)
        assert forecast.quantiles.shape == (len(request.targets), horizon, len(QUANTILE_LEVELS))
        assert (np.diff(forecast.quantiles) >= -1e-9).all()
        np.testing.assert_allclose(forecast.quantiles, expected.quantiles, rtol=1e-3, atol=1e-2)
    assert np.allclose(forecasts[0].median, forecasts[1].median) != predictor.uses_examples


def test_a_zero_shot_control_reuses_the_output_of_timesfm():
    predictor, token_counts = load_predictor(make_tiny_checkpoint(), precision="float32"), []
    predictor.model.decoder.register_forward_hook(lambda _, inputs, __: token_counts.append(len(inputs[0].patches)))
    panel = Panel.from_series(make_seasonal_series(3, 64), seasons=MONTHLY)
    forecast_panels(predictor, [PanelRequest(panel, panel), PanelRequest(panel, None)], 6)
    assert sum(token_counts) == 6


def test_allow_negative_lifts_the_floor_at_zero(predictor):
    history = np.random.default_rng(0).exponential(size=64) ** 2
    request = PanelRequest(Panel.from_series([history], seasons=MONTHLY), None)
    floored, unbounded = forecast_panels(predictor, [request, replace(request, allow_negative=True)], 6)
    assert floored.quantiles.min() == 0 > unbounded.deciles.min()


def test_a_target_with_no_values_is_nan_without_a_pool_that_has_started(predictor):
    targets = Panel.from_series([np.full(1, np.nan), make_seasonal_series(1)[0], np.empty(0)], seasons=MONTHLY)
    later_pool = Panel.from_series(make_seasonal_series(2), 60, MONTHLY)
    for forecast in forecast_panels(predictor, [PanelRequest(targets, None), PanelRequest(targets, later_pool)], 3):
        assert np.isnan(forecast.quantiles).any((1, 2)).tolist() == [True, False, True]


def test_attention_names_windows_of_the_pool_and_their_outcomes():
    predictor = load_predictor(make_tiny_checkpoint(), precision="float32")
    pool = Panel.from_series(make_seasonal_series(), seasons=MONTHLY)
    attention = get_example_attention(predictor, PanelRequest(pool.take(np.array([2])), pool), 6)
    assert attention.weights.sum() == pytest.approx(1, abs=1e-4)
    assert set(attention.pool_rows) == {OWN_HISTORY, 0, 1, 3, 4, 5}
    rows = np.where(attention.pool_rows == OWN_HISTORY, 2, attention.pool_rows)
    expected = pool.gather_windows(rows, attention.cutoffs, 6)
    is_known = ~np.isnan(expected)
    np.testing.assert_allclose(attention.outcomes[is_known], expected[is_known], rtol=1e-4)


@pytest.mark.parametrize("device", ["nope", "cuda:99", "meta"])
def test_an_unavailable_device_is_a_value_error(device):
    with pytest.raises(ValueError, match=f"device '{device}' is not available"):
        load_predictor(make_tiny_checkpoint(), device)
