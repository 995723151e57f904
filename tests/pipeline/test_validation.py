import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import assert_same_forecast, make_long_frame, make_seasonal_series
from icf.core.options import ForecastOptions, ReadOptions
from icf.pipeline.forecast import prepare_request

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEADY = np.random.default_rng(0).poisson(60, 70).astype(float)
DECLINE = np.linspace(120, 8, 24) + np.random.default_rng(0).normal(0, 1, 24)


def read_values(values, **options):
    return prepare_request(make_long_frame([values], freq="W"), 4, ReadOptions(), ForecastOptions(**options))[
        1
    ].targets[0]


def test_an_implausible_value_is_left_out_with_a_note_that_names_it():
    values = np.where(np.arange(70) == 30, 999999, STEADY)
    with pytest.warns(UserWarning, match=r"999999 in series 's0' on 2019-08-04.*keep_outliers=True") as notes:
        np.testing.assert_array_equal(read_values(values), np.where(values == 999999, np.nan, values))
    assert notes[0].filename == __file__
    np.testing.assert_array_equal(read_values(values, keep_outliers=True), values)


def test_an_implausible_example_is_left_out_too(tiny_forecaster):
    example = np.where(np.arange(70) == 60, 999999, STEADY)
    with pytest.warns(UserWarning, match="999999 in example '0' at position 60"):
        forecast = tiny_forecaster.predict(STEADY[::-1], 4, [example])
    expected = tiny_forecaster.predict(STEADY[::-1], 4, [np.where(example == 999999, np.nan, example)])
    np.testing.assert_array_equal(forecast.quantiles, expected.quantiles)
    assert example[60] == 999999


def test_large_orders_and_jumps_are_kept():
    lumpy = np.where(np.arange(104) % 27 == 13, 420.0, np.arange(104) % 3 + 1)
    for values in (lumpy, np.r_[STEADY, 900], np.r_[STEADY[:11], 1500, STEADY[:11]]):
        np.testing.assert_array_equal(read_values(values), values)


@pytest.mark.parametrize(
    "values", [np.r_[STEADY, np.zeros(16)], np.r_[STEADY, 0, 0], np.r_[np.tile([9, 8, 9, 7, 9, 0, 0], 10), np.zeros(9)]]
)
def test_improbable_last_zeros_get_a_note(values):
    with pytest.warns(UserWarning, match=r"improbable run of zeros: 's0'.*availability="):
        read_values(values)
    read_values(values, discontinued=["s0"])


@pytest.mark.parametrize(
    "values",
    [
        np.r_[np.tile([0, 0, 0, 1, 0, 0, 2], 10), np.zeros(9)],
        np.tile([9.0, 8, 9, 7, 9, 0, 0], 10),
        np.r_[STEADY[:30], np.zeros(20), STEADY[:30], np.zeros(15)],
        np.floor(200 * 0.85 ** np.arange(45)),
    ],
    ids=["intermittent", "weekend", "seasonal", "fading"],
)
def test_probable_last_zeros_get_no_note(values):
    np.testing.assert_array_equal(read_values(values), values)


def test_a_negative_lower_bound_replaces_the_floor_at_zero(shipped_forecaster):
    assert shipped_forecaster.predict(DECLINE, 12, lower=-1000).median[-1] == pytest.approx(-50, abs=25)
    bounded = shipped_forecaster.predict(DECLINE, 12, lower=-5)
    assert bounded.quantiles.min() == bounded.median[-1] == -5


def test_a_forecast_held_at_zero_gets_a_note(shipped_forecaster):
    with pytest.warns(UserWarning, match=r"held at zero: '0'.*lower="):
        assert shipped_forecaster.predict(DECLINE, 12).quantiles.min() >= 0
    shipped_forecaster.predict(DECLINE, 12, lower=0)
    shipped_forecaster.predict([200 * 0.8 ** np.arange(20), STEADY, np.zeros(20)], 12)


def test_series_that_end_early_get_a_note_unless_they_are_examples(tiny_forecaster):
    first, second = make_seasonal_series(2)
    with pytest.warns(UserWarning, match="end before the others.*'s1'"):
        tiny_forecaster.predict_df(make_long_frame([first, second[:30]]), 3)
    assert (
        len(
            tiny_forecaster.predict_df(
                make_long_frame(make_seasonal_series(1)), 3, examples=make_long_frame([first, second[:30]])
            )
        )
        == 3
    )


def test_threads_leave_the_warning_filters_unchanged(tiny_forecaster):
    filters, target, examples = (
        list(warnings.filters),
        make_long_frame(make_seasonal_series(1)),
        make_long_frame(make_seasonal_series(3, seed=1)),
    )
    with ThreadPoolExecutor(4) as executor:
        forecasts = list(executor.map(lambda _: tiny_forecaster.predict_df(target, 3, examples=examples), range(8)))
    assert warnings.filters == filters
    assert_same_forecast(forecasts[0], forecasts[-1])
