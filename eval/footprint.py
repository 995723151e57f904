"""Time and peak memory of `icf forecast` in a new process, on series of 36 monthly points and a horizon of 12."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from models import get_icf_version
from speed import describe_machine
from store import ScoreStore
from tables import build_table

HISTORY_LENGTH = 36
# A child's peak memory starts from its parent's, so a small intermediate process launches the command.
_LAUNCHER = """
import json, os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
seconds = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
print(json.dumps(seconds | {"peak_gb": peak_bytes / 1e9}))
sys.exit(bool(status))
"""

type Case = tuple[int, str, str]  # the number of series, the file's suffix, and the model's size


def build_monthly_frame(series_count: int) -> pd.DataFrame:
    """Build a long table in date order, in which no series' rows are contiguous."""
    rng, months = np.random.default_rng(0), pd.date_range("2022", periods=HISTORY_LENGTH, freq="MS")
    ids = pd.array([f"sku-{number:07}" for number in range(series_count)])
    cycle = 1 + 0.2 * np.sin(np.arange(HISTORY_LENGTH) * np.pi / 6)[:, None]
    return pd.DataFrame(
        {
            "item_id": ids.take(np.tile(np.arange(series_count), HISTORY_LENGTH)),
            "timestamp": months.repeat(series_count),
            "target": rng.poisson(cycle * rng.uniform(20, 500, series_count)).astype(float).ravel(),
        }
    )


def measure_process(arguments: Sequence[str]) -> dict[str, float]:
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "icf", *arguments, "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure_command(series_count: int, suffix: str, size: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = (Path(directory, f"{stem}.{suffix.lower()}") for stem in ("input", "output"))
        getattr(build_monthly_frame(series_count), f"to_{suffix.lower()}")(input_path, index=False)
        arguments = ["forecast", str(input_path), f"--output={output_path}", "--horizon=12", f"--size={size}"]
        return measure_process(arguments)


def measure_footprint(store: ScoreStore, cases: Sequence[Case]) -> None:
    for series_count, suffix, size in cases:
        key = ("footprint", f"{series_count:,} series, {suffix}", size)
        version = get_icf_version() | describe_machine()
        store.compute_if_missing(key, version, partial(measure_command, series_count, suffix, size))


def build_footprint_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {
        f"{row.dataset}, {row.model} size": {
            "Seconds": f"{row.seconds:.1f}",
            "CPU seconds": f"{row.cpu_seconds:.1f}",
            "Peak GB": f"{row.peak_gb:.2f}",
        }
        for row in scores.itertuples()
    }
    return build_table(rows, "Whole process")
