"""Time the planning features with the small model, on frames and on the command line. Nothing else may run."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from footprint import build_monthly_frame, measure_process
from icf import Forecaster
from icf_models import load_forecaster
from models import get_icf_version
from speed import describe_machine, measure_seconds
from store import ScoreStore
from tables import build_table

SERIES_COUNTS, HORIZON = (300, 3000), 6
# A call on a frame, and the command with the same result.
FEATURES: dict[str, tuple[Callable[[Forecaster, pd.DataFrame], object], str]] = {
    "A plain forecast": (lambda forecaster, frame: forecaster.predict_df(frame, HORIZON), "forecast"),
    "`availability`": (
        lambda forecaster, frame: forecaster.predict_df(frame, HORIZON, availability="in_stock"),
        "forecast --availability=in_stock",
    ),
    "Lead times": (
        lambda forecaster, frame: forecaster.simulate(frame, HORIZON).summary(over="lead_time"),
        "forecast --over=lead_time",
    ),
    "Calibration at 3 origins": (
        lambda forecaster, frame: forecaster.backtest(frame, HORIZON, origins=3, over=3, quantile_levels=[0.95]),
        "backtest --origins=3 --over=3 --quantile-levels=0.95",
    ),
    "`finetune`, 5 steps": (
        lambda forecaster, frame: forecaster.finetune(frame, HORIZON, steps=5),
        "finetune --steps=5",
    ),
}


def time_feature(name: str, series_count: int) -> dict[str, float]:
    (call, command), frame = FEATURES[name], build_monthly_frame(series_count)
    frame["lead_time"] = 1 + np.arange(len(frame)) % series_count % HORIZON
    frame["in_stock"] = 1 * (np.random.default_rng(0).random(len(frame)) > 0.05)
    with warnings.catch_warnings(action="ignore"):
        frame_seconds = measure_seconds(partial(call, load_forecaster(None, "small", None), frame))
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(input_path := Path(directory, "input.csv"), index=False)
        output_path = Path(directory, "tuned" if command.startswith("finetune") else "output.csv")
        arguments = [*command.split(), str(input_path), f"--output={output_path}", f"--horizon={HORIZON}"]
        return {"frame_seconds": frame_seconds} | measure_process([*arguments, "--size=small"])


def measure_feature_speed(store: ScoreStore) -> None:
    for name in FEATURES:
        for series_count in SERIES_COUNTS:
            key, version = ("features", name, f"{series_count:,} series"), get_icf_version() | describe_machine()
            store.compute_if_missing(key, version, partial(time_feature, name, series_count))


def build_feature_speed_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for row in scores.itertuples():
        rows.setdefault(row.dataset, {}).update(
            {
                f"Frame, {row.model}": f"{row.frame_seconds:.1f}",
                f"Command, {row.model}": f"{row.seconds:.1f} ({row.peak_gb:.2f} GB)",
            }
        )
    return build_table(rows, "Seconds")
