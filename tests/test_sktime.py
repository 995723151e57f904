import numpy as np
import pytest

from helpers import make_long_frame

check_estimator = pytest.importorskip("sktime.utils.estimator_checks").check_estimator
ICFForecaster = pytest.importorskip("icf.sktime_forecaster").ICFForecaster
pytestmark = pytest.mark.adapter


@pytest.fixture(autouse=True)
def use_tiny_model(tiny_forecaster, monkeypatch):
    monkeypatch.setattr("icf.sktime_forecaster._load_forecaster", lambda _: tiny_forecaster)


@pytest.mark.filterwarnings("ignore")
def test_estimator_checks_pass():
    results = check_estimator(ICFForecaster, verbose=False)
    assert len(results) > 100
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}


def test_panel_forecast_matches_predict_df(tiny_forecaster):
    frame = make_long_frame()
    panel = frame.assign(timestamp=frame["timestamp"].dt.to_period("M")).set_index(["item_id", "timestamp"])
    actual = ICFForecaster().fit(panel).predict([1, 2, 3])
    np.testing.assert_allclose(actual["target"], tiny_forecaster.predict_df(frame, 3)["predictions"], rtol=1e-5)


def test_exogenous_columns_are_known_covariates(tiny_forecaster):
    frame = make_long_frame().assign(promo=1.0 * (np.random.default_rng(0).random(360) < 0.3))
    frame["target"] *= 1 + frame["promo"]
    is_future = frame["timestamp"] > "2023-09-01"
    panel = frame.assign(timestamp=frame["timestamp"].dt.to_period("M")).set_index(["item_id", "timestamp"])
    past, future = panel[~is_future.to_numpy()], panel[is_future.to_numpy()]
    actual = ICFForecaster().fit(past[["target"]], past[["promo"]]).predict([1, 2, 3], future[["promo"]])
    expected = tiny_forecaster.predict_df(frame[~is_future], 3, future_df=frame[is_future].drop(columns="target"))
    np.testing.assert_allclose(actual["target"], expected["predictions"], rtol=1e-4)
