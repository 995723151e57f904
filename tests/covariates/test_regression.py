import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_forecast, make_long_frame
from icf import Catalog
from icf.core.options import ForecastOptions, ReadOptions
from icf.pipeline.effects import remove_effects
from icf.pipeline.forecast import prepare_request
from stub_predictor import create_stub_forecaster

HORIZON = 8


def make_panel(factor, count=8, length=120, seed=0, freq="W-MON", **columns):
    """History, plans and the expected forecast. Each column is sampled by a function of (rng, shape)."""
    rng, shape = np.random.default_rng(seed), (count, length + HORIZON)
    sampled = {name: sampler(rng, shape) for name, sampler in columns.items()}
    expected = np.linspace(50, 400, count)[:, None] * factor(**sampled) * np.ones(shape)
    frame = make_long_frame(list(expected * rng.normal(1, 0.04, shape)), freq).assign(
        **{k: v.ravel() for k, v in sampled.items()}
    )
    is_future = frame.groupby("item_id").cumcount() >= length
    return frame[~is_future].copy(), frame[is_future].drop(columns="target"), expected[:, length:].ravel()


def sample_flags(rng, shape):
    return 1.0 * (rng.random(shape) < 0.2)


def sample_normal(rng, shape):
    return rng.normal(size=shape)


def sample_prices(rng, shape):
    return rng.uniform(1, 9, (shape[0], 1)) * rng.choice([1, 1, 1, 0.9, 0.8, 0.7], shape)


def make_promoted_panel(**options):
    return make_panel(lambda promo, **_: 1 + 0.8 * promo, promo=sample_flags, **options)


def compute_wape(forecast, expected):
    return np.abs(forecast["predictions"].to_numpy() - expected).sum() / expected.sum()


def compute_width(forecast):
    return ((forecast["0.9"] - forecast["0.1"]) / forecast["predictions"]).to_numpy()


RESPONSES = {
    "flag": (lambda x: 1 + 0.8 * x, sample_flags),
    "price": (lambda x: (x / x.max(1, keepdims=True)) ** -2, sample_prices),
    "heat and cold": (lambda x: 1 + 0.4 * np.abs(x), sample_normal),
    "lag": (lambda x: 1 + 0.6 * np.roll(x, 3, 1), sample_flags),
    "category": (
        lambda x: 1 + (x == "tv") - 0.5 * (x == "strike"),
        lambda rng, shape: rng.choice(["plain", "plain", "tv", "strike"], shape),
    ),
    "empty unless promoted": (
        lambda x: 1 + np.isfinite(x),
        lambda rng, shape: np.where(sample_flags(rng, shape), 1, np.nan),
    ),
    "closed": (lambda x: 1 - x, sample_flags),
}


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize("examples", ["auto", None])
def test_the_forecast_follows_the_plan(level_forecaster, response, examples):
    factor, sampler = RESPONSES[response]
    history, plans, expected = make_panel(factor, x=sampler, length=80)
    assert (
        compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans, examples=examples), expected) < 0.04
    )
    assert compute_wape(level_forecaster.predict_df(history.drop(columns="x"), HORIZON), expected) > 0.08


def test_effects_interact_and_lead(level_forecaster):
    history, plans, expected = make_panel(lambda a, b: 1 + a * b + 0.2 * a + 0.2 * b, a=sample_flags, b=sample_flags)
    assert compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans), expected) < 0.04
    history, plans, expected = make_panel(lambda x: 1 + 0.5 * np.pad(x[:, 1:], ((0, 0), (0, 1))), x=sample_flags)
    assert compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans), expected) < 0.03


def test_a_lead_does_not_jump_at_the_end_of_the_history_or_the_plan(level_forecaster):
    def sample_random_walk(rng, shape):
        return np.cumsum(rng.normal(0, 0.1, shape), 1) + 2.0 * (np.arange(shape[1]) > 80)

    history, plans, expected = make_panel(
        lambda x: np.exp(0.6 * np.pad(x, ((0, 0), (0, 1)), "edge")[:, 1:]), x=sample_random_walk
    )
    last = np.s_[HORIZON - 1 :: HORIZON]
    assert compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans)[last], expected[last]) < 0.08


def test_promotions_whose_uplift_varies_widen_only_their_own_intervals(level_forecaster):
    uplift = np.random.default_rng(1).lognormal(1, 0.5, (8, 120 + HORIZON))
    history, plans, _ = make_panel(lambda promo: uplift**promo, promo=sample_flags)
    unpromoted, on = (
        level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(promo=promo)) for promo in (0, 1)
    )
    base = np.repeat(np.linspace(50, 400, 8), HORIZON)[:, None]
    np.testing.assert_allclose((on[["0.1", "0.5", "0.9"]] / base).mean(), np.exp([0.36, 1, 1.64]), rtol=0.2)
    assert compute_width(unpromoted).mean() < compute_width(on).mean() / 6


@pytest.mark.parametrize("uplift", [2, 4, 20])
def test_a_large_uplift_of_sparse_counts_stays_in_proportion(tiny_forecaster, uplift):
    rng = np.random.default_rng(0)
    history, plans, _ = make_promoted_panel(length=400)
    history["target"] = rng.poisson(0.7 * uplift ** history["promo"])
    forecast = create_stub_forecaster(tiny_forecaster).predict_df(history, HORIZON, future_df=plans.assign(promo=1))
    assert forecast["mean"].mean() == pytest.approx(0.7 * uplift, rel=0.25)


def test_rain_matters_only_by_day(level_forecaster):
    by_day = np.maximum(-np.cos(2 * np.pi * np.arange(600 + HORIZON + 6)[6:] / 24), 0)
    history, plans, _ = make_panel(lambda rain: 1 - 0.6 * rain * by_day, 3, 600, freq="h", rain=sample_flags)
    plans["rain"], expected = 1.0, np.outer([50, 225, 400], 1 - 0.6 * by_day[600:]).ravel()
    assert compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans), expected) < 0.08


def test_a_price_that_is_cut_in_the_same_months_every_year_is_identified(level_forecaster):
    def sample_quarterly_cuts(_, shape):
        return np.broadcast_to(np.where(np.arange(shape[1]) % 3 == 2, 1.9, 2.5), shape)

    history, plans, _ = make_panel(lambda price: (price / 2.5) ** -1.5, 2, 48, freq="MS", price=sample_quarterly_cuts)
    low, high = (
        level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(price=p))["predictions"]
        for p in (1.9, 2.5)
    )
    np.testing.assert_allclose(low / high, (1.9 / 2.5) ** -1.5, rtol=0.06)


def test_a_product_that_was_never_promoted_gets_the_pooled_uplift(level_forecaster):
    history, plans, _ = make_promoted_panel()
    new = history["item_id"] == "s0"
    history.loc[new, "target"] /= 1 + 0.8 * history.loc[new, "promo"]
    history.loc[new, "promo"] = 0
    forecast = level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(promo=1))
    assert forecast["predictions"][0] == pytest.approx(90, rel=0.06)
    assert compute_width(forecast)[0] > 1.3 * compute_width(forecast)[HORIZON:].mean()


def test_a_past_only_column_predicts_as_far_as_its_lag(level_forecaster):
    history, _, expected = make_panel(lambda visits: 1 + 0.2 * np.roll(visits, 4, 1), visits=sample_normal)
    forecast, within_lag = (
        level_forecaster.predict_df(history, HORIZON, covariates=["visits"]),
        np.arange(len(expected)) % HORIZON < 4,
    )
    assert compute_wape(forecast[within_lag], expected[within_lag]) < 0.04
    assert compute_width(forecast)[~within_lag].mean() > 2 * compute_width(forecast)[within_lag].mean()


@pytest.mark.parametrize("seed", range(3))
def test_noise_columns_change_almost_nothing(level_forecaster, seed):
    noise_columns = {f"noise{index}": sample_normal for index in range(10)} | {
        "constant": lambda _, shape: np.ones(shape)
    }
    history, plans, _ = make_promoted_panel(seed=seed, **noise_columns)
    keys = ["item_id", "timestamp", "promo"]
    plain = level_forecaster.predict_df(history[[*keys, "target"]], HORIZON, future_df=plans[keys])
    assert (
        compute_wape(level_forecaster.predict_df(history, HORIZON, future_df=plans), plain["predictions"].to_numpy())
        < 0.01
    )


def test_outliers_do_not_bias_the_fit(level_forecaster):
    history, plans, expected = make_panel(RESPONSES["price"][0], x=sample_prices)
    history.iloc[[30, 500], history.columns.get_loc("target")] = [999999, -5000]
    history.iloc[[60, 700], history.columns.get_loc("x")] = [9999, np.nan]
    forecast = level_forecaster.predict_df(history, HORIZON, future_df=plans, keep_outliers=True)
    assert compute_wape(forecast, expected) < 0.04


def test_the_mean_and_upper_quantiles_of_a_lognormal_uplift_are_calibrated(level_forecaster):
    uplift = np.random.default_rng(1).lognormal(1, 0.6, (8, 400 + HORIZON))
    history, plans, _ = make_panel(lambda promo: uplift**promo, length=400, promo=sample_flags)
    forecast = level_forecaster.predict_df(
        history, HORIZON, future_df=plans.assign(promo=1), quantile_levels=[0.95, 0.99]
    )
    ratios = forecast[["mean", "0.95", "0.99"]].div(forecast["predictions"], axis=0).mean()
    assert ratios["mean"] == pytest.approx(np.exp(0.6**2 / 2), rel=0.05)
    np.testing.assert_allclose(ratios[1:], np.exp(0.6 * np.array([1.645, 2.326])), rtol=0.15)


@pytest.mark.parametrize("low_prices", [[19.85], [19.85, 19.8]])
@pytest.mark.parametrize("other_price", [None, 50])
def test_a_price_far_outside_a_narrow_range_does_not_raise_sales(level_forecaster, low_prices, other_price):
    history, plans, _ = make_panel(lambda: 1, count=1 if other_price is None else 2, freq="D")
    history["price"], plans["price"] = (
        np.where(frame["item_id"] == "s0", 19.9, other_price or 0) for frame in (history, plans)
    )
    history.loc[[20, 55, 90], "price"] = np.resize(low_prices, 3)
    history.loc[[20, 55, 90], "target"] *= 0.45
    plans.loc[plans["item_id"] == "s0", "price"] = 26.9
    with pytest.warns(UserWarning, match="26.9 of 'price' is far outside its range"):
        forecast = level_forecaster.predict_df(history, HORIZON, future_df=plans)
    np.testing.assert_allclose(forecast[["predictions", "mean"]][:HORIZON], 50, rtol=0.1)


def test_the_interval_widens_outside_the_fitted_range(level_forecaster):
    history, plans, _ = make_panel(lambda x: 1 + 0.1 * x, x=sample_normal)
    inside, outside = (level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(x=x)) for x in (1, 8))
    assert (outside["predictions"] > inside["predictions"]).all()
    assert (compute_width(outside) > 1.5 * compute_width(inside)).all()


@pytest.mark.parametrize("exponent", [-8, 3, 12])
def test_scaling_a_table_scales_its_forecast(level_forecaster, exponent):
    history, plans, _ = make_promoted_panel(count=3, length=40)
    scaled = level_forecaster.predict_df(
        history.assign(target=history["target"] * 10.0**exponent), HORIZON, future_df=plans
    )
    np.testing.assert_allclose(
        scaled["0.9"] / 10.0**exponent, level_forecaster.predict_df(history, HORIZON, future_df=plans)["0.9"], rtol=1e-3
    )


@given(
    st.integers(1, 4),
    st.integers(1, 30),
    st.sampled_from(["h", "D", "MS"]),
    st.sampled_from([0, 1, -1]),
    st.integers(0, 99),
)
def test_any_small_or_incomplete_table_gets_an_ordered_forecast(level_forecaster, count, length, freq, sign, seed):
    history, plans, _ = make_panel(
        lambda a, **_: sign * (1 + a),
        count,
        length,
        seed,
        freq,
        a=sample_flags,
        b=sample_normal,
        c=RESPONSES["category"][1],
    )
    gaps = np.random.default_rng(seed).random(history[["target", "a", "b", "c"]].shape) < 0.2
    gaps[::length] = False
    history[["target", "a", "b", "c"]] = history[["target", "a", "b", "c"]].mask(gaps)
    with np.errstate(all="raise", under="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("icf.pipeline.reading.warn_about_unseen_values", lambda *_: None)
        forecast = level_forecaster.predict_df(
            history, HORIZON, future_df=plans.drop(columns="b"), freq=freq, missing="unknown", totals="keep"
        )
    assert (np.diff(forecast.loc[:, "0.1":"0.9"]) >= 0).all()


def test_no_value_from_after_a_forecasts_start_reaches_it(tiny_forecaster):
    history, plans, _ = make_panel(
        lambda promo, visits: 1 + 0.8 * promo + 0.1 * np.roll(visits, 2, 1), promo=sample_flags, visits=sample_normal
    )
    plans = plans.drop(columns="visits")
    later = history.groupby("item_id").cumcount() >= 120 - HORIZON
    plans = pd.concat([history.loc[later, plans.columns], plans])

    def run_backtest(frame):
        return tiny_forecaster.backtest(frame, HORIZON, origins=1, known=["promo"], covariates=["visits"]).forecasts[
            "predictions"
        ]

    def forecast_truncated_series(frame):
        truncated = frame[~later | (frame["item_id"] != "s0")]
        with pytest.warns(UserWarning, match="end before the others"):
            return tiny_forecaster.predict_df(truncated, HORIZON, future_df=plans)["predictions"][:HORIZON]

    perturbed = history.assign(
        visits=history["visits"].mask(later, 1e9), target=history["target"].mask(later, lambda y: 3 * y)
    )
    earlier = history.assign(visits=history["visits"].mask(later.shift(-1, fill_value=False) & ~later, 3))
    for forecast in (run_backtest, forecast_truncated_series):
        np.testing.assert_allclose(forecast(perturbed), forecast(history), rtol=1e-4)
        assert not np.allclose(forecast(earlier), forecast(history), rtol=1e-4)


def test_a_saved_catalog_provides_pooled_effects(level_forecaster, tmp_path):
    history, plans, _ = make_promoted_panel(length=60)
    level_forecaster.encode(history, HORIZON, known=["promo"]).save(tmp_path / "shops.safetensors")
    catalog, one = Catalog.load(tmp_path / "shops.safetensors"), history[history["item_id"] == "s0"]
    expected = level_forecaster.predict_df(history, HORIZON, future_df=plans).head(HORIZON)
    for examples in (catalog, history):
        assert_same_forecast(level_forecaster.predict_df(one, HORIZON, future_df=plans, examples=examples), expected)


def test_plans_are_compared_from_one_forecast(level_forecaster):
    history, plans, _ = make_promoted_panel()
    named = {"unpromoted": plans.assign(promo=0), "promoted": plans.assign(promo=1)}
    expected = {name: level_forecaster.predict_df(history, HORIZON, future_df=plan) for name, plan in named.items()}
    calls = level_forecaster.predictor.calls
    calls.clear()
    compared = level_forecaster.compare_plans(history, HORIZON, named)
    assert len(calls) == 1
    for name, rows in compared.groupby("plan"):
        assert_same_forecast(rows.drop(columns="plan").reset_index(drop=True), expected[name])
    with pytest.raises(ValueError, match="same columns"):
        level_forecaster.compare_plans(history, HORIZON, named | {"bare": plans.drop(columns="promo")})


def decompose_forecast(forecaster, history, plans):
    return forecaster.explain(history, HORIZON, item="s0", future_df=plans).split


def test_a_forecast_splits_into_a_baseline_and_effects(level_forecaster):
    history, plans, _ = make_panel(
        lambda promo, heat, noise: (1 + 0.8 * promo) * (1 + 0.05 * heat),
        promo=sample_flags,
        heat=sample_normal,
        noise=sample_normal,
    )
    plans = plans.assign(promo=1, heat=0)
    result = decompose_forecast(level_forecaster, history, plans)
    median = level_forecaster.predict_df(history, HORIZON, future_df=plans)["predictions"][:HORIZON]
    np.testing.assert_allclose(result.baseline + result.effects.sum(axis=1), median, rtol=1e-5)
    np.testing.assert_allclose(result.baseline, 50, rtol=0.05)
    assert (result.low["promo"] < result.effects["promo"]).all() and result.high["promo"].between(38, 44).all()
    assert result.ranking.index.tolist() == ["promo", "heat", "noise"]
    assert result.confounded == []


def test_confounded_effects_are_named_and_widen_the_interval(level_forecaster):
    history, plans, _ = make_promoted_panel()
    history["price"] = 2.5 - 0.5 * history["promo"]
    together, apart = (plans.assign(promo=promo, price=2.0) for promo in (1, 0))
    assert "'promo' and 'price' have moved together" in str(decompose_forecast(level_forecaster, history, together))
    widths = [
        compute_width(level_forecaster.predict_df(history, HORIZON, future_df=plan)).mean()
        for plan in (together, apart)
    ]
    assert widths[1] > 2 * widths[0]


def test_static_columns_choose_a_new_products_examples():
    rng, age = np.random.default_rng(0), np.arange(40)
    curves = [100 * np.exp(rate * age) * rng.normal(1, 0.05, 40) for rate in [-0.1] * 6 + [0.03] * 6]
    older = make_long_frame(curves).assign(
        kind=np.repeat(["fad", "staple"], 240), colour=np.tile(np.repeat(["red", "blue"], 40), 6)
    )
    new = make_long_frame([np.array([90.0, 85])], start="2022-03-01", names=["new"]).assign(kind="fad", colour="red")

    def get_example_names(covariates):
        frame = pd.concat([older, new])[["item_id", "timestamp", "target", *covariates]]
        _, request = prepare_request(frame, 3, ReadOptions(), ForecastOptions(covariates=covariates))
        return next(set(group.pool_names) for group in remove_effects(request, 0) if 0 in group.rows)

    assert get_example_names(["kind", "colour"]) == {"new", *(f"s{index}" for index in range(6))}
    assert len(get_example_names(["colour"])) == 13


def test_unseen_plan_values_give_a_warning(level_forecaster):
    history, plans, _ = make_panel(RESPONSES["category"][0], x=RESPONSES["category"][1])
    with pytest.warns(UserWarning, match="new categories of 'x': 'radio'"):
        new = level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(x="radio"))
    assert (
        compute_width(new).mean()
        > 2 * compute_width(level_forecaster.predict_df(history, HORIZON, future_df=plans.assign(x="tv"))).mean()
    )
    with pytest.warns(UserWarning, match="'x' never changed"):
        level_forecaster.predict_df(history.assign(x=0), HORIZON, future_df=plans.assign(x=1))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda plans: plans.iloc[1:], "s0"),
        (lambda plans: plans[plans["item_id"] != "s3"], "s3"),
        (lambda plans: plans.assign(discount=1), "discount"),
        (lambda plans: plans.assign(promo="yes please"), "yes please"),
    ],
)
def test_invalid_plans_raise_a_clear_error(level_forecaster, corrupt, message):
    history, plans, _ = make_promoted_panel(length=20)
    with pytest.raises(ValueError, match=message):
        level_forecaster.predict_df(history, HORIZON, future_df=corrupt(plans))


def test_a_known_column_is_matched_case_insensitively():
    _, request = prepare_request(
        make_promoted_panel(length=20)[0], HORIZON, ReadOptions(), ForecastOptions(known=["Promo"])
    )
    assert request.targets.covariates.columns["promo"].kind == "known"


@pytest.mark.parametrize(
    ("response", "reference", "planned", "uplift"), [("flag", 0, 1, 1.8), ("price", 5, 4, 0.8**-2)]
)
def test_a_launch_follows_its_plan_and_not_its_analogs_promotions(
    level_forecaster, response, reference, planned, uplift
):
    history, plans, _ = make_panel(RESPONSES[response][0], x=RESPONSES[response][1])
    assert history[history["item_id"] == "s0"]["target"].head(HORIZON).max() > 60
    new = history.tail(1).assign(item_id="new", target=np.nan, x=np.nan)
    on = np.arange(HORIZON) == 2
    plan = plans.tail(HORIZON).assign(item_id="new", x=np.where(on, planned, reference))
    named = {"unpromoted": plan.assign(x=reference), "promoted": plan}
    result = level_forecaster.compare_plans(new, HORIZON, named, examples=history, like=["s0"])["predictions"]
    np.testing.assert_allclose(result / result[:HORIZON].mean(), np.r_[on * 0 + 1, np.where(on, uplift, 1)], rtol=0.1)
    assert 47 < result[:HORIZON].mean() < 65
