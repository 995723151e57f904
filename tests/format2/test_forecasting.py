from dataclasses import replace

import numpy as np
import pytest

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf.core.distribution import Distribution, QuantileFunction, integrate_quantiles
from icf.core.panel import Panel, Seasons
from icf.format2 import base_forecast, forecasting
from icf.inference.tokenization import preprocess_histories
from icf.model.checkpoint import FORMAT_2_DIRECTORY, Checkpoint
from icf.model.config import View
from icf.predictor import PanelRequest, forecast_panels, load_predictor

MONTHLY = Seasons(12, 12)
LAUNCH_CURVE = np.array([10.0, 40, 90, 70, 50, 30])


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(make_tiny_checkpoint(views=(View(1024),)), precision="float32")


@pytest.fixture(scope="module")
def trained():
    return load_predictor(Checkpoint.load(FORMAT_2_DIRECTORY, "small"), precision="float32")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of contexts in each forward pass."""
    sizes, run_model = [], forecasting.run_model
    monkeypatch.setattr(forecasting, "run_model", lambda *args: sizes.append(len(args[1])) or run_model(*args))
    return sizes


@pytest.fixture
def base_inputs(monkeypatch):
    """The histories that TimesFM receives."""
    histories, decode = [], base_forecast.decode_deciles
    monkeypatch.setattr(base_forecast, "decode_deciles", lambda *args: histories.extend(args[2]) or decode(*args))
    return histories


def forecast_series(predictor, history, horizon=6, examples=None, seasons=MONTHLY, **fields):
    pool = None if examples is None else Panel.from_series(examples, seasons=seasons)
    request = PanelRequest(Panel.from_series([history], seasons=seasons), pool, **fields)
    return forecast_panels(predictor, [request], horizon)[0][0]


def test_small_requests_share_one_forward_pass(predictor, batch_sizes):
    panels = [Panel.from_series(make_seasonal_series(2, seed=seed), seasons=MONTHLY) for seed in range(4)]
    forecast_panels(predictor, [PanelRequest(panel, panel) for panel in panels], 6)
    assert batch_sizes == [4]


def test_single_targets_are_not_padded_to_the_size_of_a_large_context(predictor, batch_sizes):
    panel = Panel.from_series(make_seasonal_series(52), np.r_[np.arange(-12, 0), np.zeros(40)], MONTHLY)
    forecast_panels(replace(predictor, max_examples=16), [PanelRequest(panel, panel)], 2)
    assert batch_sizes == [12, 1]


def test_a_gap_is_not_interpolated_toward_a_spike():
    history = np.r_[np.full(20, 24.0), np.full(10, np.nan), 90, np.full(5, np.nan)]
    np.testing.assert_array_equal(preprocess_histories(Panel.from_series([history]), View())[0], [24] * 30 + [90])


@pytest.mark.parametrize("gap", [1, 97, 3000])
def test_a_trailing_gap_keeps_the_level(trained, gap):
    history = np.r_[1000 + make_seasonal_series(1)[0], np.full(gap, np.nan)]
    np.testing.assert_allclose(forecast_series(trained, history).median, np.nanmean(history), rtol=0.05)


def test_a_series_of_zeros_does_not_take_the_scale_of_the_largest_examples(predictor):
    examples = [np.tile([0, 0, 2.0], 20), *(1e6 * values for values in make_seasonal_series())]
    forecast = forecast_series(predictor, np.zeros(60), examples=examples)
    assert 0 < forecast.deciles.max() <= 2
    assert forecast.mean.max() <= 2


def test_the_upper_tail_holds_a_mean_that_the_deciles_do_not_show():
    floors, rare = np.zeros(1), Distribution.from_deciles(np.zeros((1, 1, 9)), np.array([[0.4]]))
    function = QuantileFunction.from_distribution(forecasting.extrapolate_tails(rare, floors), floors)
    quantiles = function.evaluate((np.arange(10_000) + 0.5) / 10_000).ravel()
    assert quantiles[:9000].max() == 0 < quantiles[9500]
    assert quantiles.mean() == pytest.approx(0.4, rel=0.01)


def test_a_decline_crosses_zero_only_with_allow_negative(trained):
    history = 3 + 5 * np.arange(36)[::-1] + np.random.default_rng(0).normal(size=36)
    assert forecast_series(trained, history, 12).quantiles.min() == 0
    forecast = forecast_series(trained, history, 12, allow_negative=True)
    assert [forecast.median[-1], forecast.mean[-1]] == pytest.approx([-57, -57], abs=20)


@pytest.mark.parametrize(("length", "expected"), [(47, 0), (48, 48), (64, 64), (85, 64), (86, 86), (127, 96)])
def test_timesfm_skips_short_histories_and_nearly_empty_tokens(predictor, base_inputs, length, expected):
    history = make_seasonal_series(1, length)[0]
    forecast_series(predictor, history)
    np.testing.assert_array_equal(np.concatenate([[], *base_inputs]), history[length - expected :])


def test_a_partial_first_token_is_kept_if_it_holds_most_observed_values(predictor, base_inputs):
    forecast_series(predictor, np.r_[make_seasonal_series(1, 8)[0], np.full(63, np.nan), 50])
    assert len(base_inputs[0]) == 72


def test_timesfm_skips_quarterly_series_and_reads_ten_years_of_weekly_ones(predictor, base_inputs):
    for seasons in (Seasons(4, 4), Seasons(52.18, 52.18), Seasons(7, 365.25)):
        forecast_series(predictor, make_seasonal_series(1, 640)[0], seasons=seasons)
    assert list(map(len, base_inputs)) == [512, 640]


def test_a_cold_start_is_the_median_of_the_launches_from_their_first_sale(predictor):
    with_gap = np.r_[30, np.nan, 3 * LAUNCH_CURVE[2:]]
    forecast = forecast_series(predictor, np.empty(0), 4, [np.r_[0, 0, LAUNCH_CURVE], 2 * LAUNCH_CURVE, with_gap])
    assert forecast.median.tolist() == pytest.approx([20, 80, 180, 140])
    assert forecast.quantiles.min() >= 0
    np.testing.assert_allclose(forecast.mean, integrate_quantiles(forecast.quantiles), rtol=0.01)


def test_a_recent_launch_continues_as_its_forecast(trained):
    launch = np.array([50.0, 52, 49])
    expected = np.r_[launch, forecast_series(trained, launch, examples=[launch]).median[:3]]
    np.testing.assert_allclose(forecast_series(trained, np.empty(0), examples=[launch]).median, expected, rtol=1e-3)


def test_a_cold_start_follows_established_series_on_the_same_dates(trained):
    rng, cycle = np.random.default_rng(0), 100 - 80 * np.cos(np.arange(44) * np.pi / 6)
    examples = [cycle[:42] * scale + rng.normal(size=42) for scale in (0.9, 1, 1.1)]
    forecast = forecast_series(trained, np.empty(0), 2, examples, pool_launched=np.zeros(3, dtype=bool))
    np.testing.assert_allclose(forecast.median, cycle[42:], rtol=0.1)
