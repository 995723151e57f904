"""icf as an sktime forecaster. It needs the `sktime` extra."""

from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from einops import rearrange
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon

from icf.core.options import ForecastOptions, OutputOptions, ReadOptions, check_bool
from icf.forecaster import Forecaster
from icf.pipeline.forecast import format_forecast, prepare_request, run_forecast


@lru_cache(maxsize=1)
def _load_forecaster(source: str | None) -> Forecaster:
    """sktime clones and pickles estimators freely, so they share the weights and do not hold them."""
    return Forecaster.from_pretrained(source)


def _get_instance_labels(index: pd.Index) -> pd.Index:
    return index.droplevel(-1) if index.nlevels > 1 else pd.Index([0] * len(index))


class ICFForecaster(BaseForecaster):
    """Few-shot forecasts: the instances and columns of `y` learn from each other. Fitting trains nothing.

    Columns of `X` that `predict` also gets are known ahead. The others are past-only or static.

    Parameters
    ----------
    source : str or None, default=None
        A checkpoint directory or the base model's hub name. None is icf's own checkpoint.
    examples : bool, default=True
        False forecasts zero-shot.
    sp : float or None, default=None
        Steps in a season. None takes it from the index.

    Examples
    --------
    >>> from sktime.datasets import load_airline
    >>> from icf.sktime_forecaster import ICFForecaster
    >>> forecast = ICFForecaster().fit(load_airline()).predict(fh=[1, 2, 3])  # doctest: +SKIP
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "icf",
        "maintainers": "icf",
        "y_inner_mtype": ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"],
        "X_inner_mtype": ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"],
        "capability:multivariate": True,
        "capability:exogenous": True,
        "capability:categorical_in_X": True,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "capability:missing_values": True,
        "capability:update": True,
        "requires-fh-in-fit": False,
    }

    def __init__(self, source: str | None = None, examples: bool = True, sp: float | None = None) -> None:
        self.source = source
        self.examples = examples
        self.sp = sp
        super().__init__()

    def _fit(self, y: pd.DataFrame, X: Any = None, fh: Any = None) -> ICFForecaster:
        self.history_ = y.copy()
        self.covariates_ = None if X is None else X.copy()
        return self

    def _update(self, y: pd.DataFrame, X: Any = None, update_params: bool = True) -> ICFForecaster:
        self.history_ = y.combine_first(self.history_)[self.history_.columns]
        if X is not None and self.covariates_ is not None:
            self.covariates_ = X.combine_first(self.covariates_)[self.covariates_.columns]
        return self

    def _predict(self, fh: ForecastingHorizon, X: Any = None) -> pd.DataFrame:
        values, index = self._forecast_quantiles(fh, X, [0.5])
        return pd.DataFrame(values[..., 0], index, self.history_.columns)

    def _predict_quantiles(self, fh: ForecastingHorizon, X: Any, alpha: list[float]) -> pd.DataFrame:
        values, index = self._forecast_quantiles(fh, X, alpha)
        columns = pd.MultiIndex.from_product([self._get_varnames(), alpha])
        return pd.DataFrame(values.reshape(len(index), -1), index, columns)

    def _forecast_quantiles(self, fh: ForecastingHorizon, X: Any, levels: list[float]) -> tuple[np.ndarray, pd.Index]:
        """[rows, columns, levels]. sktime has one cutoff for all instances, so each is padded up to it."""
        history, cutoff, steps = self.history_, self.cutoff, fh.to_relative(self.cutoff).to_numpy()
        history = history[history.index.get_level_values(-1) <= cutoff[0]]
        history = history.reindex(history.index.union(self._build_index(cutoff), sort=False))
        rows, column_count, plans = self._build_long_frame(history.index, self.covariates_), history.shape[1], None
        rows["target"] = history.to_numpy(float).ravel()
        if X is not None and self.covariates_ is not None:
            future_times = ForecastingHorizon(np.arange(1, steps.max() + 1), freq=cutoff).to_absolute_index(cutoff)
            plans = self._build_long_frame(
                self._build_index(future_times), X[X.columns.intersection(self.covariates_.columns)]
            )
        check_bool("examples", self.examples)
        freq = getattr(cutoff, "freq", None) if isinstance(cutoff, pd.DatetimeIndex) else None
        read_options = ReadOptions(freq=freq, missing="unknown", totals="keep")
        examples = "auto" if self.examples else None
        options = ForecastOptions(examples=examples, future_df=plans, covariates="all", season=self.sp)
        _, request = prepare_request(rows, int(steps.max()), read_options, options)
        if len(request.targets) < len(self._get_instances()) * column_count:
            raise ValueError("Every instance and column of y needs at least one value.")
        distribution = run_forecast(_load_forecaster(self.source).predictor, request).forecast
        forecast = format_forecast(distribution, request, OutputOptions(quantile_levels=levels))
        values = forecast.quantiles[:, steps - 1][..., np.searchsorted(forecast.levels, levels)]
        values = rearrange(values, "(instance column) step level -> (instance step) column level", column=column_count)
        return values, self._build_index(fh.to_absolute_index(cutoff))

    def _get_instances(self) -> pd.Index:
        return _get_instance_labels(self.history_.index).unique()

    def _build_index(self, times: pd.Index) -> pd.Index:
        """The product of the instances and `times`."""
        if self.history_.index.nlevels > 1:
            instances = self._get_instances()
            outer = instances.to_frame(index=False).take(np.arange(len(instances)).repeat(len(times)))
            inner = times.take(np.tile(np.arange(len(times)), len(instances)))
            times = pd.MultiIndex.from_arrays([*(outer.iloc[:, level] for level in range(outer.shape[1])), inner])
        return times.set_names(self.history_.index.names)

    def _build_long_frame(self, index: pd.Index, X: pd.DataFrame | None) -> pd.DataFrame:
        """A long table with a row for each column of `y` at each entry of `index`."""
        column_count = self.history_.shape[1]
        series = self._get_instances().get_indexer(_get_instance_labels(index))[:, None] * column_count + np.arange(
            column_count
        )
        rows = pd.DataFrame({"item_id": series.ravel(), "timestamp": index.get_level_values(-1).repeat(column_count)})
        if X is None:
            return rows
        covariates = X.reindex(index).add_prefix("X: ").take(np.arange(len(index)).repeat(column_count))
        return pd.concat([rows, covariates.reset_index(drop=True)], axis=1)

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        return [{}, {"examples": False, "sp": 12}]
