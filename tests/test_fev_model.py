import re
from pathlib import Path

import numpy as np
import pytest

from helpers import make_long_frame, make_seasonal_series

fev = pytest.importorskip("fev")
ICFModel = pytest.importorskip("icf.fev_model").ICFModel
pytestmark = pytest.mark.adapter


def test_covariates_match_predict_df(tiny_forecaster, tiny_model_directory, tmp_path):
    rng = np.random.default_rng(0)
    frame = make_long_frame(make_seasonal_series(4, 120, 7), "D").assign(
        promo=rng.choice(["no", "no", "tv"], 480), visits=rng.random(480)
    )
    frame["target"] *= (1 + (frame["promo"] == "tv")) * (1 + (frame["timestamp"].dt.day == 29))
    frame["other"] = frame["target"] / 2 + 3
    frame.groupby("item_id", as_index=False).agg(list).assign(kind=list("aabb")).to_parquet(tmp_path / "shops.parquet")
    task = fev.Task(
        dataset_path=str(tmp_path / "shops.parquet"),
        horizon=5,
        id_column="item_id",
        target=["other", "target"],
        known_dynamic_columns=["promo"],
        past_dynamic_columns=["visits"],
        static_columns=["kind"],
    )
    (actual,) = ICFModel(str(tiny_model_directory), precision="float32").fit_predict(task)
    is_future = frame.groupby("item_id").cumcount() >= 115
    plans = frame.loc[is_future, ["item_id", "timestamp", "promo"]]
    expected = tiny_forecaster.predict_df(frame[~is_future], 5, future_df=plans, target=["other", "target"])
    medians = expected.query("target_name == 'target'")["predictions"]
    np.testing.assert_allclose(np.ravel(actual["target"]["predictions"][:]), medians, rtol=0.02)


@pytest.mark.parametrize(
    ("metric", "column"),
    [("MASE", "predictions"), ("MSE", "mean"), ("rmse", "mean"), ({"name": "RMSSE"}, "mean")],
)
def test_point_forecast_is_the_mean_for_squared_errors(tiny_forecaster, tiny_model_directory, tmp_path, metric, column):
    frame = make_long_frame(np.random.default_rng(0).lognormal(2, 1, (4, 40)))
    frame.groupby("item_id", as_index=False).agg(list).to_parquet(tmp_path / "skewed.parquet")
    task = fev.Task(dataset_path=str(tmp_path / "skewed.parquet"), horizon=3, id_column="item_id", eval_metric=metric)
    (actual,) = ICFModel(str(tiny_model_directory), precision="float32").fit_predict(task)
    expected = tiny_forecaster.predict_df(frame[frame.groupby("item_id").cumcount() < 37], 3)
    assert not np.allclose(expected["mean"], expected["predictions"], rtol=0.01)
    np.testing.assert_allclose(np.ravel(actual["target"]["predictions"][:]), expected[column], rtol=1e-3)


@pytest.mark.parametrize(
    ("panel_prefix", "config"),
    [
        ("europe_respiratory", "ecdc_ili"),
        ("favorita", "favorita_transactions_1D"),
        ("gefcom", "proenfo_gfc14"),
        ("gvar", "gvar"),
        ("italy_air", "uci_air_quality_1H"),
        ("m5", "m5_1D"),
        ("melbourne", "monash_pedestrian_counts"),
        ("rohlik", "rohlik_orders_1D"),
        ("rossmann", "rossmann_1D"),
        ("walmart", "walmart"),
    ],
)
def test_benchmark_datasets_among_the_training_panels_are_declared(panel_prefix, config):
    credits = (Path(__file__).parents[1] / "docs" / "training-data.md").read_text()
    training_panels = re.findall(rf"`{panel_prefix}\w*`", credits)  # a validation panel's name ends in an asterisk
    assert config in ICFModel.trained_on_datasets or not training_panels
