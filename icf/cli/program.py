"""The entry point: dispatching commands, and reporting notes, errors and signals."""

import atexit
import gc
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from icf.cli import arguments
from icf.cli.parser import build_command

COMMANDS = {
    "forecast": (arguments.ForecastArguments, "icf.cli.forecast:run_forecast_command"),
    "backtest": (arguments.BacktestArguments, "icf.cli.commands:run_backtest_command"),
    "score": (arguments.ScoreArguments, "icf.cli.commands:run_score_command"),
    "explain": (arguments.ExplainArguments, "icf.cli.commands:run_explain_command"),
    "encode": (arguments.EncodeArguments, "icf.cli.commands:run_encode_command"),
    "finetune": (arguments.FinetuneArguments, "icf.cli.commands:run_finetune_command"),
}


def _import_and_run(function_name: str, command_arguments: arguments.FileArguments) -> None:
    pkgutil.resolve_name(function_name)(command_arguments)


@click.group(
    commands=[build_command(name, cls, partial(_import_and_run, run)) for name, (cls, run) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="icf")
def cli() -> None:
    """Forecast the series in a CSV, Parquet, JSON or Excel file, each learning from the others.

    FILE may also be compressed text, a directory of Parquet files, or - for CSV on standard input.
    """


def main(argv: list[str] | None = None) -> None:
    atexit.register(_skip_final_collection)
    # The hub client logs each retry, and a failure gets its own error message.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with _print_warnings_as_notes(), _exit_on_signals():
        try:
            try:
                cli(argv, prog_name="icf")
            finally:
                _flush_stdout()
        except (ValueError, OSError, MemoryError) as error:
            click.echo(f"error: {_format_error(error)}", err=True)
            sys.exit(2)


def _skip_final_collection() -> None:
    """Collecting torch's objects at exit is slow. Triton, which training imports, reports frozen ones as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "There is not enough memory. Save the table as long Parquet, which is read in partitions, or split it."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(line.strip() for line in str(error).splitlines())


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Otherwise Python flushes again at exit, and prints a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextmanager
def _print_warnings_as_notes() -> Iterator[None]:
    """Print each distinct warning once, on one line."""
    printed, original_handler = set(), warnings.showwarning

    def print_note(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in printed:
            printed.add(str(message))
            click.echo(f"note: {message}", err=True)

    # Python would suppress a note that an earlier command of this process gave. The user's filters come first.
    warnings.simplefilter("default", UserWarning, append=True)
    warnings.showwarning = print_note
    try:
        yield
    finally:
        warnings.showwarning = original_handler


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """By default these signals skip `finally` blocks, which would leave temporary copies of the user's data."""
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP
    for number in signals:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
