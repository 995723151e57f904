"""Invariants of the format 3 network, which hold for any weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_seasonal_series
from icf.core.panel import Panel, Seasons
from icf.inference import batching
from icf.inference.interface import OWN_HISTORY, PanelRequest
from icf.inference.sampler import SamplerConfig
from icf.predictor import forecast_panels, get_example_attention, load_predictor
from network_helpers import create_network_checkpoint

MONTHLY = Seasons(12, 12)
PANEL = Panel.from_series(make_seasonal_series(8, 70), 0, MONTHLY)
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(create_network_checkpoint(), "cpu", "float32")


def run_forecast(predictor, targets, pool, horizon=6, **options):
    result = forecast_panels(predictor, [PanelRequest(targets, pool, **options)], horizon)[0]
    return np.concatenate([result.quantiles, result.mean[..., None]], -1)


def sample_ragged_panel(seed):
    """Series with gaps that start and end on different dates, some of them between two steps."""
    rng = np.random.default_rng(seed)
    series = [rng.gamma(5, 10, length) for length in rng.choice([1, 2, 5, 20, 50, 90], 7)]
    for values in series:
        values[1:][rng.random(len(values) - 1) < 0.1] = np.nan
    ends = rng.integers(-20, 1, 7) + rng.choice([0, 0, 1 / 7], 7)
    return Panel.from_series(series, ends, [MONTHLY, Seasons(), Seasons(7, 365.25)][rng.integers(3)])


@given(seeds, st.sampled_from([1, 6, 40]))
def test_no_window_reaches_past_the_start_of_a_target_that_sees_it(seed, horizon):
    panel = sample_ragged_panel(seed)
    for block, rows in batching.sample_blocks(PanelRequest(panel, panel), horizon, SamplerConfig()):
        windows = block.context.source.unpack_keys(block.examples)
        ends = panel.get_dates(windows.series, windows.cutoffs + windows.outcome_lengths)
        assert not (block.visible & (ends > panel.ends[rows, None] + 1e-9)).any()


@given(seeds)
def test_values_after_the_start_do_not_change_a_forecast(predictor, seed):
    pool = sample_ragged_panel(seed)
    target = pool.take(pool.ends.argmin(keepdims=True))
    positions = np.arange(len(pool.values)) - np.repeat(pool.offsets, pool.lengths)
    is_later = positions >= np.repeat(pool.count_steps_before(target.ends[0]), pool.lengths)
    changed = replace(pool, values=np.where(is_later, -1e6, pool.values))
    np.testing.assert_array_equal(run_forecast(predictor, target, pool), run_forecast(predictor, target, changed))


@given(seeds)
def test_a_forecast_does_not_depend_on_the_other_targets(predictor, seed):
    panel = sample_ragged_panel(seed)
    together = run_forecast(predictor, panel, panel)
    assert (np.diff(together[..., :-1]) >= 0).all()
    np.testing.assert_allclose(run_forecast(predictor, panel.take(np.array([3])), panel)[0], together[3], 2e-3, 0.02)


@pytest.mark.parametrize("factor", [1e-8, 1e100])
def test_scaling_a_table_scales_its_forecast(predictor, factor):
    scaled = replace(PANEL, values=PANEL.values * factor)
    np.testing.assert_allclose(
        run_forecast(predictor, scaled, scaled) / factor, run_forecast(predictor, PANEL, PANEL), 1e-3
    )


def test_a_high_level_loses_no_precision(predictor):
    low, high = (replace(PANEL, values=PANEL.values + level) for level in (1e6, 1e12))
    np.testing.assert_allclose(
        run_forecast(predictor, high, high) - 1e12, run_forecast(predictor, low, low) - 1e6, atol=0.5
    )


def test_examples_and_timesfm_each_change_the_forecast(predictor):
    small = load_predictor(predictor.checkpoint.drop_base(), "cpu", "float32")
    full = run_forecast(predictor, PANEL, PANEL)
    assert np.abs(full - run_forecast(predictor, PANEL, None)).max() > 0.01
    assert np.abs(full - run_forecast(small, PANEL, PANEL)).max() > 0.01
    short = PANEL.tail(batching.MIN_BASE_HISTORY - 1)
    np.testing.assert_allclose(run_forecast(predictor, short, PANEL), run_forecast(small, short, PANEL), 1e-5)


def test_batch_limits_do_not_change_forecasts(predictor, monkeypatch):
    expected = run_forecast(predictor, PANEL, PANEL)
    monkeypatch.setattr(batching, "_BLOCK_TARGETS", 2)
    monkeypatch.setattr(batching, "_CONTEXT_TARGETS", 5)
    monkeypatch.setattr(batching, "_BATCH_PAIRS", 1)
    np.testing.assert_allclose(run_forecast(predictor, PANEL, PANEL), expected, 1e-3)


@pytest.mark.parametrize("is_launched", [True, False])
def test_an_empty_history_takes_its_size_from_its_examples(predictor, is_launched):
    empty, options = Panel.from_series([np.array([np.nan])], 0, MONTHLY), {"pool_launched": np.full(8, is_launched)}
    expected = run_forecast(predictor, empty, PANEL, **options)
    assert expected[..., -2].min() > 0
    scaled = run_forecast(predictor, empty, replace(PANEL, values=PANEL.values * 1000), **options)
    np.testing.assert_allclose(scaled / 1000, expected, 1e-3, 1e-3)
    assert np.isnan(run_forecast(predictor, empty, None)).all()


def test_a_rollout_sees_no_later_value_of_the_pool(predictor):
    target = Panel.from_series(make_seasonal_series(1, 60, seed=1), -30, MONTHLY)
    changed = Panel.from_series([np.r_[values[:-30], values[-30:] * 9] for values in PANEL], 0, MONTHLY)
    expected = run_forecast(predictor, target, PANEL, 300)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(run_forecast(predictor, target, changed, 300), expected)


def test_a_long_gap_at_the_end_keeps_the_level(predictor):
    target = Panel.from_series([np.r_[make_seasonal_series(1)[0], np.full(3000, np.nan)]], 0, MONTHLY)
    assert 20 < np.median(run_forecast(predictor, target, None)) < 120


def test_attention_names_real_windows_and_their_outcomes(predictor):
    attention = get_example_attention(predictor, PanelRequest(PANEL.take(np.array([2])), PANEL), 6)
    assert attention.weights.sum() == pytest.approx(1)
    assert {"running", "season"} <= set(attention.kinds)
    assert OWN_HISTORY in attention.pool_rows and 2 not in attention.pool_rows
    rows, is_past = np.where(attention.pool_rows == OWN_HISTORY, 2, attention.pool_rows), attention.kinds != "running"
    np.testing.assert_array_equal(
        attention.outcomes[is_past], PANEL.gather_windows(rows, attention.cutoffs, 6)[is_past]
    )
    assert np.isfinite(attention.outcomes[~is_past]).all()
