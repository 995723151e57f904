import numpy as np
import pandas as pd

from helpers import make_long_frame, make_seasonal_series
from icf.core.options import ForecastOptions, ReadOptions
from icf.pipeline import forecast
from icf.pipeline.forecast import prepare_request, run_forecasts


def test_groups_origins_and_controls_share_one_call_of_the_model(tiny_forecaster, monkeypatch):
    frame = make_long_frame().assign(region=lambda rows: rows["item_id"] < "s3")
    _, request = prepare_request(frame, 3, ReadOptions(), ForecastOptions(group_column="region"))
    origins = [request, request.truncate(np.arange(6), np.full(6, 50))]
    expected = [run_forecasts(tiny_forecaster.predictor, [origin])[0].forecast for origin in origins]
    request_counts, forecast_panels = [], forecast.forecast_panels

    def count_requests(predictor, requests, *arguments):
        request_counts.append(len(requests))
        return forecast_panels(predictor, requests, *arguments)

    monkeypatch.setattr(forecast, "forecast_panels", count_requests)
    results = run_forecasts(tiny_forecaster.predictor, origins, control=True)
    assert request_counts == [8]
    for result, separate in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.forecast.quantiles, separate.quantiles, rtol=1e-4)
    np.testing.assert_allclose(
        results[0].control.median, tiny_forecaster.predict(make_seasonal_series(), 3, None, 12).median, rtol=1e-4
    )


def test_a_lower_bound_raises_the_mean_by_what_it_clips(tiny_forecaster):
    unbounded = tiny_forecaster.predict(make_seasonal_series(1)[0], 1)
    bounded = tiny_forecaster.predict(make_seasonal_series(1)[0], 1, lower=unbounded.mean[0])
    assert bounded.mean[0] > unbounded.mean[0] == bounded.quantiles.min()


def test_a_planned_launch_gets_the_effect_of_each_plan(tiny_forecaster):
    rng = np.random.default_rng(0)
    older = make_long_frame(make_seasonal_series(4)).assign(promotion=lambda rows: (rng.random(len(rows)) < 0.25) * 1.0)
    older["target"] *= 1 + older["promotion"]
    new = make_long_frame([[np.nan]], start="2023-12-01", names=["new"]).assign(promotion=0.0)
    plans = {level: pd.DataFrame({"timestamp": [pd.Timestamp("2024-01-01")], "promotion": level}) for level in (0, 1)}
    regular, promoted = tiny_forecaster.compare_plans(new, 1, plans, examples=older, like=["s0", "s1"])["predictions"]
    assert 1.7 < promoted / regular < 2.3
