import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.core.options import DEFAULT_LEVELS, BacktestOptions, ForecastOptions, OutputOptions, ReadOptions
from icf.evaluation.backtest import run_backtest
from icf.pipeline.forecast import format_forecast, prepare_request
from icf.reporting.summary import ForecastResults
from icf.simulation.sampling import sample_paths


@pytest.fixture(scope="session")
def build_results(tiny_forecaster):
    """Build results with a known forecast: each series' last value times `growth`, and a median below that mean."""

    def build(
        df, horizon=12, growth=1.1, levels=DEFAULT_LEVELS, paths=False, tested=None, title="sales.csv", **options
    ):
        read_options, forecast_options = ReadOptions.from_arguments(options), ForecastOptions.from_arguments(options)
        table, request = prepare_request(df, horizon, read_options, forecast_options)
        last_values = np.array([pd.Series([1.0, *values]).dropna().iloc[-1] for values in table.panel])
        mean = np.repeat((last_values * growth)[:, None], horizon, axis=1)
        spread = np.abs(mean * (np.asarray(growth) - 1).reshape(-1, 1))[..., None] / 10
        quantiles = mean[..., None] + spread * (norm.ppf(QUANTILE_LEVELS) - 1)
        distribution, output = Distribution(quantiles, mean), OutputOptions(quantile_levels=levels)
        backtest = None
        if tested is not None:
            one_origin = BacktestOptions(origins=1)
            backtest = run_backtest(
                tiny_forecaster.predictor, table, request, one_origin, output, rows=np.array(tested)
            )
        return ForecastResults(
            title,
            table,
            request,
            format_forecast(distribution, request, output),
            format_forecast(Distribution(quantiles / 2, mean / 2), request, output),
            sample_paths(table, request, distribution, output, 100, 0) if paths else None,
            backtest,
        )

    return build


@pytest.fixture(scope="session")
def shops():
    """Two regions of two stores, which each sell the same two products: 100, 200, ... 800 a month for two years."""
    stores = {"N1": "North", "N2": "North", "S1": "South", "S2": "South"}
    ids = pd.MultiIndex.from_product([stores, ["kettle", "toaster"]], names=["store", "product"]).to_frame(index=False)
    ids = ids.assign(region=ids["store"].map(stores), target=100.0 * np.arange(1, 9))
    df = ids.merge(pd.DataFrame({"timestamp": pd.date_range("2023-01-01", periods=24, freq="MS")}), how="cross")
    return {"df": df, "id_column": ["store", "product"], "hierarchy": ["region", "store", "product"]}
