"""icf as a model for the `fev` benchmarks. It needs the `fev` extra."""

from dataclasses import replace

import datasets
import fev
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from icf.core.options import OutputOptions, Precision, check_bool
from icf.core.panel import Covariates, Panel
from icf.covariates.columns import build_column, build_day_index, convert_to_static, has_daily_or_finer_steps
from icf.covariates.events import to_local_days
from icf.forecaster import Forecaster
from icf.io.calendar import parse_offset
from icf.io.datasets import panel_from_lists
from icf.model.checkpoint import Size
from icf.pipeline.forecast import format_forecast, run_forecast
from icf.pipeline.request import ForecastRequest
from icf.pipeline.validation import validate_request

# Configs of autogluon/fev_datasets, as fev's own wrapper of TimesFM 2.5 declares them.
_BASE_FEV_DATASETS = [
    *("favorita_transactions_1D", "favorita_transactions_1W", "fred_md_2025", "kdd_cup_2022_10T", "m5_1D", "m5_1W"),
    *("proenfo_gfc12", "proenfo_gfc14", "proenfo_gfc17"),
]
# Configs of autogluon/chronos_datasets, matched by name against a listing of the base's pretraining data.
_BASE_CHRONOS_DATASETS = [
    *(f"monash_{name}_{freq}" for name in ("m1", "m3", "tourism") for freq in ("monthly", "quarterly", "yearly")),
    *("monash_cif_2016", "monash_fred_md", "monash_nn5_weekly", "nn5"),
]
# Configs of either collection whose source also supplied one of icf's training panels, at any frequency.
_ICF_DATASETS = [
    *(f"{name}_{freq}" for name in ("favorita_stores", "favorita_transactions", "m5") for freq in ("1D", "1W", "1M")),
    *("ecdc_ili", "fred_qd_2025", "gvar", "proenfo_gfc14", "proenfo_gfc17", "rossmann_1D", "rossmann_1W"),
    *("uci_air_quality_1D", "uci_air_quality_1H", "us_consumption_1M", "us_consumption_1Q", "us_consumption_1Y"),
    *("m5", "monash_kdd_cup_2018", "monash_pedestrian_counts", "uber_tlc_daily", "uber_tlc_hourly", "wiki_daily_100k"),
]
# The mean minimizes these, and the median the absolute errors. RMSLE, on a log scale, is nearer to the median.
_SQUARED_ERROR_METRICS = (fev.metrics.MSE, fev.metrics.RMSE, fev.metrics.RMSSE)


class ICFModel(fev.ForecastingModel):
    """Every target column of every item is a series, and learns from the others."""

    model_name = "icf"
    trained_on_datasets = sorted({*_BASE_FEV_DATASETS, *_BASE_CHRONOS_DATASETS, *_ICF_DATASETS})

    def __init__(
        self,
        source: str | None = None,
        examples: bool = True,
        *,
        size: Size = "full",
        device: str | None = None,
        precision: Precision | None = None,
        max_examples: int | None = None,
        seed: int = 0,
    ) -> None:
        """`examples=False` is zero-shot. The other arguments are those of `Forecaster.from_pretrained`."""
        super().__init__()
        check_bool("examples", examples)
        self.forecaster = Forecaster.from_pretrained(
            source, size=size, device=device, precision=precision, max_examples=max_examples, seed=seed
        )
        self.examples = examples

    def _fit_predict(self, task: fev.Task) -> list[datasets.DatasetDict]:
        return [self._predict_window(task, window) for window in task.iter_windows()]

    def _predict_window(self, task: fev.Task, window: fev.EvaluationWindow) -> datasets.DatasetDict:
        past, future = (part.with_format("arrow")[:] for part in window.get_input_data())
        with self._record_inference_time():
            panel = panel_from_lists(past, task.timestamp_column, task.target_columns, task.freq)
            # fev requires a forecast even for a series with no observed value.
            panel = replace(panel, values=np.where(np.repeat(panel.has_values, panel.lengths), panel.values, 0))
            panel = replace(panel, covariates=_build_covariates(task, panel, past, future))
            names = [str(row) for row in range(len(panel))]
            request = validate_request(ForecastRequest(panel, names, task.horizon, targets_are_examples=self.examples))
            distribution = run_forecast(self.forecaster.predictor, request).forecast
            forecast = format_forecast(distribution, request, OutputOptions(quantile_levels=task.quantile_levels))
        uses_mean = isinstance(fev.metrics.get_metric(task.eval_metric), _SQUARED_ERROR_METRICS)
        columns = {"predictions": forecast.mean if uses_mean else forecast.median}
        columns |= {str(level): forecast.quantiles[..., index] for index, level in enumerate(forecast.levels)}
        return datasets.DatasetDict(
            {
                target: datasets.Dataset.from_dict(
                    {name: values[index * len(past) : (index + 1) * len(past)] for name, values in columns.items()}
                )
                for index, target in enumerate(task.target_columns)
            }
        )


def _build_covariates(task: fev.Task, panel: Panel, past: pa.Table, future: pa.Table) -> Covariates:
    def flatten_column(table: pa.Table, name: str) -> pd.Series:
        """Repeated for each target column, in the panel's order."""
        return pd.concat([pc.list_flatten(table[name]).to_pandas()] * len(task.target_columns)).rename(name)

    columns = {}
    for name in (*task.known_dynamic_columns, *task.past_dynamic_columns):
        plan = flatten_column(future, name) if name in task.known_dynamic_columns else None
        columns[name] = build_column(panel, task.horizon, flatten_column(past, name), plan)
    for name in task.static_columns:
        keys = pd.concat([past[name].to_pandas()] * len(task.target_columns)).repeat(panel.lengths)
        columns[name] = convert_to_static(build_column(panel, task.horizon, keys, None), panel, task.horizon)
    past_times, future_times = (pd.Index(flatten_column(table, task.timestamp_column)) for table in (past, future))
    two_steps = to_local_days(pd.date_range(future_times[0], periods=2, freq=parse_offset(task.freq)))
    has_days = two_steps is not None and has_daily_or_finer_steps(two_steps)
    return Covariates(task.horizon, columns, build_day_index(panel, past_times, future_times) if has_days else None)
