import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from helpers import make_long_frame
from icf.core.panel import Column, Covariates, Panel
from icf.simulation.hierarchy import build_levels
from icf.simulation.reconciliation import aggregate_histories, build_constraint_matrix, reconcile_means
from stub_predictor import create_stub_forecaster, forecast_empirically

PAIR = sparse.csr_array(np.ones((1, 2)))


def build_crossed_hierarchy(store_count, item_count):
    store, item = np.divmod(np.arange(store_count * item_count), item_count)
    keys = pd.DataFrame({"id": np.arange(len(store)), "region": store // 2, "store": store, "item": item})
    levels = build_levels(keys, ["region", "store", "item"])
    return levels, build_constraint_matrix(keys, levels, np.ones(len(keys), dtype=bool))


def test_levels_are_nested_or_crossed_and_no_total_counts_twice():
    levels, matrix = build_crossed_hierarchy(store_count=3, item_count=4)
    assert levels == [(), ("region",), ("region", "store"), ("item",)]
    # The second region has one store, and so equals that store.
    assert sorted(matrix.sum(1)) == [3, 3, 3, 3, 4, 4, 4, 8, 12]


@pytest.mark.parametrize("empty", ["", None])
def test_a_hierarchy_may_have_empty_cells(tiny_forecaster, empty):
    frame = make_long_frame(np.random.default_rng(0).normal([[100], [50], [200], [80], [30], [10]], 1, (6, 24)))
    frame["region"] = np.repeat(["north", "north", "south", "south", "west", "east"], 24)
    frame["district"] = np.repeat(["n1", "n2", "s1", "s1", empty, empty], 24)
    paths = create_stub_forecaster(tiny_forecaster).simulate(frame, 1, hierarchy=["region", "district"])
    assert paths.levels == [(), ("region",), ("region", "district")]
    assert paths.summary(by="region")["mean"].tolist() == pytest.approx([10, 150, 280, 30], abs=1)
    assert sorted(paths.summary(by="district")["mean"]) == pytest.approx([40, 50, 100, 280], abs=1)


@given(st.integers(0, 999))
def test_the_projection_equals_dense_mint(seed):
    rng, (_, matrix) = np.random.default_rng(seed), build_crossed_hierarchy(store_count=4, item_count=3)
    summing = np.vstack([matrix.toarray(), np.eye(12)])
    base, variances = rng.normal(size=len(summing)), rng.uniform(0.5, 5, len(summing))
    weighted = summing.T / variances
    means = reconcile_means(matrix, base[-12:], base[:-12], variances[-12:], variances[:-12], np.full(12, -np.inf))
    np.testing.assert_allclose(means, np.linalg.solve(weighted @ summing, weighted @ base), atol=1e-9)


def test_thirty_thousand_crossed_series_need_no_dense_matrix():
    _, matrix = build_crossed_hierarchy(store_count=10, item_count=3000)
    zeros = np.zeros(30_000)
    tracemalloc.start()
    means = reconcile_means(matrix, zeros, matrix.sum(1), zeros + 1, np.ones(matrix.shape[0]), zeros)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 3000**2 / 4
    assert means.mean() == pytest.approx(1, abs=0.01)


def test_a_mean_is_fixed_at_its_floor_and_the_others_compensate():
    means = reconcile_means(PAIR, np.array([1.0, 20]), np.array([5.0]), np.ones(2), np.ones(1), np.zeros(2))
    assert means.tolist() == pytest.approx([0, 12.5])


def test_the_forecast_of_a_total_moves_its_series_in_proportion_to_their_variance(tiny_forecaster):
    def forecast_high_totals(history, horizon):
        return tuple(part + 30 * (history.mean() > 150) for part in forecast_empirically(history, horizon))

    frame = make_long_frame(100 + np.random.default_rng(4).normal(size=(2, 300)) * [[1], [3]])
    forecaster = create_stub_forecaster(tiny_forecaster, forecast_high_totals)
    reconciled, base = forecaster.predict_df(frame, 1, hierarchy=["item_id"]), forecaster.predict_df(frame, 1)
    assert (reconciled["mean"] - base["mean"]).tolist() == pytest.approx([1.5, 13.5], rel=0.25)
    np.testing.assert_allclose(reconciled["0.9"] / base["0.9"], reconciled["mean"] / base["mean"])


def test_a_total_imputes_small_gaps_and_counts_nothing_before_a_launch():
    panel = Panel.from_series([np.array([100, 100, 100, np.nan, 100]), np.array([2, np.nan, 2, 2])])
    np.testing.assert_array_equal(aggregate_histories(panel, PAIR)[0], [100, 102, 102, np.nan, 102])


def test_a_total_averages_covariates_by_series_size():
    promotions = Covariates(1, {"promotion": Column("known", np.array([0.0, 1, 0, 1, 1]))})
    panel = Panel(np.array([3.0, 3, 1]), np.array([2, 1]), np.zeros(2), covariates=promotions)
    assert aggregate_histories(panel, PAIR).covariates.columns["promotion"].values.tolist() == [0, 1, 0.25]
