"""The difference between TimesFM's weights in icf's decoder and the official package, on 20 M3 series."""

import numpy as np
import pandas as pd

import peers
from icf import Forecaster
from icf.core.options import Precision
from icf.model.base import BASE
from models import compute_code_checksum
from store import ScoreStore
from suites import load_datasets
from tasks import Task, generate_tasks

HORIZONS = (18, 300)
PRECISIONS: tuple[Precision, ...] = ("float32", "bfloat16")


def measure_parity(store: ScoreStore) -> None:
    version = {"code": compute_code_checksum()}
    if store.contains(("parity", str(HORIZONS[-1]), PRECISIONS[-1]), version):
        return
    history = next(generate_tasks(load_datasets(None, names=("m3_monthly",))[0], "whole", 20, 1))[0].history
    official = peers.create_official_timesfm(2048, 50)(Task(history, history, max(HORIZONS), 1))
    deviations = np.array([np.std(values) for values in history])[:, None, None]
    for precision in PRECISIONS:
        forecast = Forecaster.from_pretrained(BASE, precision=precision).predict(list(history), max(HORIZONS), None)
        differences = np.abs(forecast.quantiles - official) / deviations
        for horizon in HORIZONS:
            values = {"mean": differences[:, :horizon].mean(), "max": differences[:, :horizon].max()}
            store.save(("parity", str(horizon), precision), version, values)


def build_parity_table(scores: pd.DataFrame) -> pd.DataFrame:
    if scores.empty:
        return pd.DataFrame()
    cells = scores.assign(text=[f"{row['mean']:.1g}, {row['max']:.1g}" for _, row in scores.iterrows()])
    table = cells.pivot(index="model", columns="dataset", values="text").fillna("")
    return table.rename(columns="Horizon {}: mean, largest".format).rename_axis("Precision")
