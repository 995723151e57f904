from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.core.panel import Panel, Seasons
from icf.format2.sampler import (
    ACTIVE,
    LAUNCH,
    SEASON,
    SIMILAR,
    ExamplePool,
    get_seasonal_lags,
    sample_context,
    split_cohorts,
)

MONTHLY = Seasons(12, 12)


def make_context(history, pool, horizon=6, budget=100, align="calendar"):
    target = Panel.from_series([history], 0, pool.seasons)
    (cohort,) = split_cohorts(target, pool)
    examples = ExamplePool.from_panel(pool, 0, budget, np.random.default_rng(1))
    return sample_context(
        replace(target, seasons=cohort.seasons), examples, cohort.crop, horizon, np.random.default_rng(1), align
    )


def get_visible_windows(context, kind):
    windows = np.union1d(context.shared, context.private[context.private >= 0])
    return windows[(context.kinds[windows] == kind) & (context.series[windows] != context.series[context.targets[0]])]


@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(-40, 40)), min_size=1, max_size=8),
    st.integers(1, 50),
    st.integers(0, 60),
)
def test_windows_are_distinct_in_budget_and_hold_no_later_value(series, age, budget):
    # Each value is its own date, so a value of 0 or more is from the future.
    pool = Panel.from_series(
        [np.arange(end - size, end) for size, end in series], np.array([end for _, end in series]), MONTHLY
    )
    context = make_context(np.arange(-age, 0) - 0.5, pool, budget=budget)
    windows = list(zip(context.series, context.cutoffs, context.lengths, strict=True))
    assert len(set(windows)) == len(windows)
    assert len(context.shared) <= budget
    assert context.panel.values.max() < 0
    assert ((context.lengths >= 1) & (context.lengths <= context.cutoffs)).all()


def test_a_short_target_sees_the_launches_at_its_age():
    pool = Panel.from_series(
        [np.r_[np.zeros(zeros), np.arange(1, 41)] for zeros in range(5)], -np.arange(5) * 20, MONTHLY
    )
    context = make_context(np.array([1, 2, 3.5]), pool)
    launches = get_visible_windows(context, LAUNCH)
    assert len(launches) == 5
    assert (context.panel.gather_windows(context.series[launches], context.cutoffs[launches], 1) == 4).all()


def test_seasonal_windows_keep_the_phase_and_aligning_by_age_drops_them():
    pool = Panel.from_series(make_seasonal_series(), 0, MONTHLY)
    context = make_context(make_seasonal_series(1, seed=1)[0], pool)
    assert len(get_visible_windows(context, SEASON)) >= 12
    assert (context.cutoffs[get_visible_windows(context, SEASON)] % 12 == 0).all()
    by_age = make_context(make_seasonal_series(1, seed=1)[0], pool, align="age")
    assert (len(get_visible_windows(by_age, SEASON)), len(get_visible_windows(by_age, ACTIVE))) == (0, 6)


@given(st.integers(40, 900), st.integers(0, 99))
def test_a_similar_window_is_found_inside_a_long_example(cutoff, seed):
    example = 100 + np.random.default_rng(seed).normal(size=1000).cumsum()
    context = make_context(3 * example[cutoff - 20 : cutoff], Panel.from_series([example], 0, MONTHLY))
    assert cutoff in context.cutoffs[context.private[0]]
    assert len(get_visible_windows(context, SIMILAR))


def test_a_target_in_the_pool_is_not_duplicated():
    pool = Panel.from_series(make_seasonal_series(), 0, MONTHLY)
    assert len(make_context(pool[2] * (1 + 1e-7), pool).panel) == 6
    assert len(make_context(pool[2] + 0.1, pool).panel) == 7


@pytest.mark.filterwarnings("ignore:These series end")
@pytest.mark.parametrize("horizon", [9, 140])
@pytest.mark.parametrize("source", ["auto", "frame"])
def test_values_after_a_forecasts_start_do_not_change_it(any_forecaster, source, horizon):
    series = make_seasonal_series(5, 80)
    series[2][47:52] = np.nan  # a gap across the start must not be interpolated from later values
    frame = make_long_frame([series[0][:50], *series[1:]])
    later = frame["timestamp"] > frame.loc[frame["item_id"] == "s0", "timestamp"].max()
    perturbed = frame.assign(target=frame["target"].mask(later, frame["target"] * -1e6))

    def forecast_first_series(table):
        target_rows, other_rows = table[table["item_id"] == "s0"], table[table["item_id"] != "s0"]
        arguments = {"df": table} if source == "auto" else {"df": target_rows, "examples": other_rows}
        return any_forecaster.predict_df(prediction_length=horizon, **arguments).head(horizon)

    assert_same_forecast(forecast_first_series(perturbed), forecast_first_series(frame), 1e-5)
    earlier = frame.assign(target=frame["target"].mask(~later & (frame["item_id"] != "s0"), frame["target"] ** 3))
    assert not np.allclose(
        forecast_first_series(earlier)["predictions"], forecast_first_series(frame)["predictions"], rtol=1e-4
    )


def test_a_year_of_days_is_whole_weeks():
    assert get_seasonal_lags(Seasons(7, 365.25), 2).tolist() == [364, 728]
