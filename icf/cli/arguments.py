"""The arguments of each command. A nested dataclass contributes all its options but those in `excluded`."""

import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import ClassVar, Literal

from icf.core.options import (
    MAX_HORIZON,
    BacktestOptions,
    ExplainOptions,
    FinetuneOptions,
    ForecastOptions,
    ModelOptions,
    Options,
    OutputOptions,
    ReadOptions,
    SimulationOptions,
    SummaryOptions,
    declare_option,
)

HORIZON_FLAG = "--horizon --prediction-length -H"
OUTPUT_FLAG = "--output -o"
DEFAULT_RAY_WORKERS = 2
PLOT_HELP = "Also draw a figure: .png, .svg or .pdf."
ERRORS_HELP = "Also write each series' errors to this file."
CALIBRATION_HELP = "Also write how often each quantile was exceeded to this file."


@dataclass(frozen=True, kw_only=True)
class FileArguments(Options):
    """What every command takes."""

    excluded: ClassVar[Sequence[str]] = ()
    # An option that has no effect alone, with the options of which it needs one.
    prerequisites: ClassVar[dict[str, Sequence[str]]] = {}

    read_options: ReadOptions
    sheet: str | None = declare_option(None, "The sheet of a workbook that has several.")
    encoding: str | None = declare_option(None, "Of the text files. Default: UTF-8.")
    quiet: bool = declare_option(False, "Show only notes and errors.", bool)


@dataclass(frozen=True, kw_only=True)
class TableArguments(FileArguments):
    file: Path
    forecast_options: ForecastOptions


@dataclass(frozen=True, kw_only=True)
class ModelArguments(TableArguments):
    horizon: int = declare_option(MISSING, "Steps to forecast.", int, bounds=(1, MAX_HORIZON), flag=HORIZON_FLAG)
    model: str | None = declare_option(None, "A checkpoint directory, or the base model's hub name. Default: ours.")
    size: Literal["full", "small"] = declare_option(
        "full", "small is faster, and needs no download.", choices=Literal["full", "small"]
    )
    model_options: ModelOptions


@dataclass(frozen=True, kw_only=True)
class DistributedArguments(ModelArguments):
    ray_workers: int | None = declare_option(
        None, "Share a long Parquet table among so many Ray workers.", int, bounds=(1, math.inf)
    )
    ray_address: str | None = declare_option(None, "A Ray cluster. Default: start one on this machine.")

    @property
    def worker_count(self) -> int:
        """0 without Ray."""
        return self.ray_workers or (0 if self.ray_address is None else DEFAULT_RAY_WORKERS)


@dataclass(frozen=True, kw_only=True)
class ForecastArguments(DistributedArguments):
    """Forecast every series in FILE."""

    excluded = ("known",)
    prerequisites: ClassVar = {
        "items": ("plot",),
        "statistic": ("over",),
        "paths": ("by", "over", "totals_output", "report"),
        "totals_output": ("by", "hierarchy"),
        "lead_time_output": ("over",),
    }

    output: Path = declare_option(
        Path("-"), "A .csv, .tsv, .json, .parquet or .xlsx file. Default: -, standard output.", Path, flag=OUTPUT_FLAG
    )
    output_options: OutputOptions
    summary_options: SummaryOptions
    simulation_options: SimulationOptions
    totals_output: Path | None = declare_option(
        None, "Write the totals of --by, or of all levels of --hierarchy, to this separate file.", Path
    )
    lead_time_output: Path | None = declare_option(None, "Write the totals of --over to this separate file.", Path)
    report: Path | None = declare_option(None, "Also write a self-contained HTML page.", Path)
    plot: Path | None = declare_option(None, PLOT_HELP, Path)
    items: Sequence[str] = declare_option(
        (), "A series to plot. Repeat it for several. Default: the first four.", multiple=True, flag="--item"
    )


@dataclass(frozen=True, kw_only=True)
class BacktestArguments(DistributedArguments):
    """Say whether to trust the forecast, by testing it on FILE's own past."""

    backtest_options: BacktestOptions
    output_options: OutputOptions
    output: Path | None = declare_option(None, ERRORS_HELP, Path, flag=OUTPUT_FLAG)
    forecasts: Path | None = declare_option(None, "Also write the forecasts and the actuals to this file.", Path)
    calibration: Path | None = declare_option(None, CALIBRATION_HELP, Path)


@dataclass(frozen=True, kw_only=True)
class ScoreArguments(FileArguments):
    """Score a saved FORECAST against the ACTUALS that have come in since.

    The options that say how to read a table apply to ACTUALS.
    """

    forecast: Path
    actuals: Path
    against: Path | None = declare_option(None, "Another run's forecast, to compare with.", Path)
    over: int | str | None = declare_option(
        None, "Each row is a total of so many steps, or of a column's.", metavar="STEPS|COLUMN"
    )
    quantile_levels: Sequence[float] = declare_option(
        (), "Which of the forecast's levels to score. Default: all.", float, multiple=True
    )
    output: Path | None = declare_option(None, ERRORS_HELP, Path, flag=OUTPUT_FLAG)
    calibration: Path | None = declare_option(None, CALIBRATION_HELP, Path)


@dataclass(frozen=True, kw_only=True)
class ExplainArguments(ModelArguments):
    """Show why one series got its forecast."""

    excluded = ("known", "hierarchy", "quantile_levels", "upper", "whole_numbers")

    explain_options: ExplainOptions
    output_options: OutputOptions
    plot: Path | None = declare_option(None, PLOT_HELP, Path)


@dataclass(frozen=True, kw_only=True)
class EncodeArguments(TableArguments):
    """Save FILE's series as a catalog of examples."""

    excluded = ("examples", "hierarchy", "align", "like", "discontinued", "keep_outliers")

    output: Path = declare_option(MISSING, "A .safetensors file, for --examples.", Path, flag=OUTPUT_FLAG)
    horizon: int | None = declare_option(
        None, "Not needed: a catalog serves any horizon.", int, bounds=(1, MAX_HORIZON), flag=HORIZON_FLAG
    )


@dataclass(frozen=True, kw_only=True)
class FinetuneArguments(ModelArguments):
    """Train the model on FILE, and save it."""

    excluded = (
        *("examples", "hierarchy", "align", "like", "discontinued", "group_column"),
        *("device", "precision", "max_examples"),
    )

    finetune_options: FinetuneOptions
    output: Path = declare_option(MISSING, "The directory for the checkpoint, for --model.", Path, flag=OUTPUT_FLAG)
