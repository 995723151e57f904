import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_seasonal_series
from icf.core.cleaning import compute_floors, find_implausible_values
from icf.core.panel import Panel


def insert_values(positions, value):
    values = make_seasonal_series(1)[0]
    values[positions] = value
    return values


def find_positions(values):
    return find_implausible_values(Panel.from_series([values])).tolist()


@given(st.integers(0, 59), st.sampled_from([999999, -9999, 99999.99, 5e4, 1e12, -1e300]))
def test_an_implausible_value_is_found_at_any_position(position, value):
    series = [
        np.empty(0),
        make_seasonal_series(1)[0],
        np.full(3, np.nan),
        insert_values([position], value),
        np.zeros(4),
    ]
    assert find_implausible_values(Panel.from_series(series)).tolist() == [63 + position]


@pytest.mark.parametrize(
    ("positions", "value"), [([5, 6, 7, 8, 40], 999999), ([5, 40], 1e9), ([5, 40], [999999, 1e12])]
)
def test_repeated_sentinels_and_extreme_values_are_found(positions, value):
    assert find_positions(insert_values(positions, value)) == positions


def test_a_sentinel_is_found_in_a_short_series():
    assert find_positions(np.array([120, 999999, 130, 110])) == [1]


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(insert_values([3, 20, 41], 5e4), id="recurring orders"),
        pytest.param(insert_values([47], 1500), id="one December"),
        pytest.param(insert_values([59], 5000), id="jump in the last value"),
        pytest.param(insert_values(slice(50, None), 1e7), id="level shift"),
        pytest.param(np.r_[np.tile([0, 1, 2], 9), 900], id="order among small counts"),
        pytest.param(10.0 ** np.arange(30), id="growth"),
        pytest.param(np.r_[np.zeros(50), 9000, 0, 1], id="sparse"),
        pytest.param(np.array([1, 2, 1, 50_000]), id="launch after preorders"),
    ],
)
def test_real_peaks_are_plausible(values):
    assert find_positions(values) == []


def test_returns_keep_the_floor_at_zero_and_a_gradual_decline_removes_it():
    intermittent = np.tile([0, 1, 0, 2.0], 10) - (np.arange(40) == 8)
    panel = Panel.from_series([insert_values([20], -2), intermittent, np.linspace(20, -0.2, 60), np.empty(0)])
    assert compute_floors(panel).tolist() == [0, 0, -np.inf, 0]
