"""Collecting what the plot, the report and the workbook of `icf forecast` show."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from icf.cli.arguments import ForecastArguments
from icf.cli.outputs import Writer
from icf.core.distribution import Distribution
from icf.core.forecast import Forecast
from icf.core.options import BacktestOptions
from icf.evaluation.backtest import Backtest, run_backtest
from icf.evaluation.explain import explain_forecast
from icf.evaluation.origins import DEFAULT_ORIGIN_COUNT, select_launch_ages
from icf.forecaster import Forecaster
from icf.io.table import Table
from icf.pipeline.forecast import ForecastResult, format_forecast
from icf.pipeline.request import ForecastRequest
from icf.reporting import report, workbook
from icf.reporting.summary import ForecastResults
from icf.simulation.paths import Paths
from icf.simulation.sampling import MAX_CHUNK_VALUES, sample_paths

MIN_PATH_COUNT = 100  # for the quantiles of a total


class Presentation:
    """Created before the model loads, so that an unknown --item or an oversized report is refused at once."""

    def __init__(
        self, arguments: ForecastArguments, table: Table, request: ForecastRequest, has_workbook: bool
    ) -> None:
        self.arguments, self.table, self.request, self.has_workbook = arguments, table, request, has_workbook
        self.plotted_rows = [table.find_series(item) for item in arguments.items]
        if arguments.report:
            report.check_report_size(len(table.ids), request.horizon)

    def create_writers(self, forecaster: Forecaster, result: ForecastResult) -> dict[Path, Writer]:
        arguments, output, plans = (
            self.arguments,
            self.arguments.output_options,
            self.arguments.forecast_options.future_df,
        )
        forecast = format_forecast(result.forecast, self.request, output)
        results = ForecastResults(
            title=arguments.file.name,
            table=self.table,
            request=self.request,
            forecast=forecast,
            zero_shot=format_forecast(result.control, self.request, output) if result.control else None,
            paths=self._sample_paths(result.forecast) if self.has_workbook or arguments.report else None,
            backtest=self._run_backtest(forecaster, forecast) if arguments.report else None,
            plan_source=plans and Path(plans).name,
        )
        writers: dict[Path, Writer] = {}
        if self.has_workbook:
            writers[arguments.output] = partial(workbook.write_workbook, results)
        if arguments.report:
            writers[arguments.report] = partial(report.write_report, results)
        if arguments.plot:
            writers[arguments.plot] = partial(self._write_plot, forecaster, results)
        return writers

    def _sample_paths(self, forecast: Distribution) -> Paths | None:
        """Sample the paths that --by would, or as many as fit in memory."""
        arguments, requested_count = self.arguments, self.arguments.simulation_options.paths
        count = min(requested_count, MAX_CHUNK_VALUES // forecast.mean.size)
        if count < min(requested_count, MIN_PATH_COUNT):
            return None
        seed, hierarchy = arguments.model_options.seed, arguments.forecast_options.hierarchy
        return sample_paths(self.table, self.request, forecast, arguments.output_options, count, seed, hierarchy)

    def _run_backtest(self, forecaster: Forecaster, forecast: Forecast) -> Backtest | str:
        """Return the backtest, or the reason why none can be run."""
        request, output = self.request, self.arguments.output_options
        # A few launches among established series are no reason to replay launches in their place.
        if len(request.like) < len(request.targets) / 2:
            request = replace(request, like={})
        # A replay of launches has no totals.
        replays_launches = bool(select_launch_ages(request, [], DEFAULT_ORIGIN_COUNT))
        hierarchy = () if replays_launches else self.arguments.forecast_options.hierarchy
        rows = report.select_backtest_rows(forecast)
        try:
            return run_backtest(
                forecaster.predictor, self.table, request, BacktestOptions(), output, hierarchy=hierarchy, rows=rows
            )
        except ValueError as error:
            return str(error)

    def _write_plot(self, forecaster: Forecaster, results: ForecastResults, path: Path) -> None:
        from icf.reporting.plots import DEFAULT_PLOT_COUNT, plot_results  # imports matplotlib

        request = self.request.freeze_examples()
        rows = self.plotted_rows or list(range(min(len(request.targets), DEFAULT_PLOT_COUNT)))
        is_explained = request.targets.has_values & ~request.is_discontinued & (request.catalog is not None)
        explanations = {
            row: explain_forecast(forecaster.predictor, self.table, request, row, 0)
            for row in rows
            if is_explained[row]
        }
        plot_results(results, rows, explanations).savefig(path)
