"""The forecast path: read, validate, remove effects, sample examples and run the model, restore effects, format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from icf.core.distribution import Distribution
from icf.core.forecast import Forecast, build_forecast
from icf.core.options import ForecastOptions, OutputOptions, ReadOptions
from icf.core.panel import Panel
from icf.inference.interface import Predictor, ProgressCallback
from icf.io.table import Table
from icf.pipeline.effects import remove_effects
from icf.pipeline.reading import DEFAULT_CONTEXT, ReadContext, read_request
from icf.pipeline.request import ForecastRequest
from icf.pipeline.validation import validate_table_request, warn_about_zero_floor
from icf.predictor import forecast_panels


@dataclass(frozen=True)
class ForecastResult:
    forecast: Distribution
    control: Distribution | None  # zero-shot, with the same effects; NaN for a target without values
    alternatives: list[Distribution]  # one per alternative plan


def prepare_request(
    df: Any,
    horizon: int,
    read_options: ReadOptions,
    options: ForecastOptions,
    *,
    lower: float | None = None,
    context: ReadContext = DEFAULT_CONTEXT,
) -> tuple[Table, ForecastRequest]:
    """Read and validate a frame. The table labels the request's series and steps."""
    table, request = read_request(df, horizon, read_options, options, context)
    return validate_table_request(table, replace(request, lower=lower), options.keep_outliers, context)


def run_forecasts(
    predictor: Predictor,
    requests: Sequence[ForecastRequest],
    *,
    control: bool = False,
    plans: Sequence[Panel] = (),
    on_progress: ProgressCallback | None = None,
) -> list[ForecastResult]:
    """Forecast requests that share a horizon and an alignment, with one call of the model.

    Args:
        control: also forecast without examples.
        plans: the targets with alternative future values in their known covariates.
    """
    results, groups = [], []
    for request in requests:
        results.append(result := _allocate_result(request, control, len(plans)))
        groups += [(result, group) for group in remove_effects(request, predictor.seed, plans)]
    if not groups:
        return results

    panels = [group.panels for _, group in groups]
    controls = [replace(each, pool=None, pool_launched=None) for each in panels] if control else []
    baselines = forecast_panels(predictor, panels + controls, requests[0].horizon, requests[0].align, on_progress)

    for index, (result, group) in enumerate(groups):
        for plan_index, forecast in enumerate([result.forecast, *result.alternatives]):
            forecast[group.rows] = group.restore(baselines[index], plan_index)
        if result.control and group.panels.targets.has_values.all():
            result.control[group.rows] = group.restore(baselines[len(panels) + index])
    return results


def run_forecast(
    predictor: Predictor,
    request: ForecastRequest,
    *,
    control: bool = False,
    plans: Sequence[Panel] = (),
    on_progress: ProgressCallback | None = None,
) -> ForecastResult:
    """`run_forecasts` for the forecast that the user sees, which may need a note."""
    (result,) = run_forecasts(predictor, [request], control=control, plans=plans, on_progress=on_progress)
    warn_about_zero_floor(request, result.forecast)
    return result


def format_forecast(distribution: Distribution, request: ForecastRequest, output: OutputOptions) -> Forecast:
    return build_forecast(distribution, request.targets, request.floors, output)


def _allocate_result(request: ForecastRequest, control: bool, plan_count: int) -> ForecastResult:
    """Fill a result with NaN, except for the discontinued series, which are zero."""

    def allocate() -> Distribution:
        forecast = Distribution.create_empty(len(request.targets), request.horizon)
        forecast.quantiles[request.is_discontinued] = forecast.mean[request.is_discontinued] = 0
        return forecast

    return ForecastResult(allocate(), allocate() if control else None, [allocate() for _ in range(plan_count)])
