"""Time icf beside Chronos-2, in one process. Nothing else may run meanwhile.

Chronos-2's time is proportional to the number of series, so a large case runs on a sample and is scaled up.
"""

import platform
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from icf import Forecaster
from icf.core.options import ID, TARGET, TIME
from icf.core.panel import Panel
from icf.model.quantization import get_fastest_precision
from icf_models import load_forecaster
from models import get_icf_version
from store import ScoreStore
from suites import load_datasets
from tables import build_table, compute_geometric_mean
from tasks import generate_tasks

CHRONOS_POINTS, CHRONOS_MIN_SERIES = 16_000, 10  # the size of its sample
REAL_PANELS = {  # evaluation panels, and their numbers of series
    "monash_m3_monthly": 600,
    "monash_car_parts": 1000,
    "m4_hourly": 100,
    "monash_m3_yearly": 600,
    "monash_tourism_quarterly": 400,
    "electricity_weekly": 300,
    "nn5": 100,
}

type Peer = Callable[..., object]  # takes a frame, a horizon and optionally `future_df`


@dataclass(frozen=True)
class Case:
    name: str
    frame: pd.DataFrame
    horizon: int = 12
    method: str = "predict_df"
    options: dict[str, Any] = field(default_factory=dict)


def build_frame(panel: Panel, freq: str) -> pd.DataFrame:
    dates = pd.date_range(end="2020-01-01", periods=panel.lengths.max(), freq=freq)
    series = np.repeat(np.arange(len(panel)), panel.lengths)
    from_end = np.arange(len(series)) - (panel.offsets + panel.lengths)[series]
    return pd.DataFrame({ID: series, TIME: dates[from_end], TARGET: panel.values})


def sample_frame(series_count: int, length: int) -> pd.DataFrame:
    rng, weekly = np.random.default_rng(0), np.sin(2 * np.pi * np.arange(length) / 7)
    values = 50 + rng.normal(size=(series_count, length)).cumsum(1) + rng.uniform(0, 8, (series_count, 1)) * weekly
    return build_frame(Panel.from_series(list(values.round(2))), "D")


def generate_real_cases(data_directory: Path) -> Iterator[Case]:
    for name, series_count in REAL_PANELS.items():
        (dataset,) = load_datasets(data_directory / "eval", names=(name,))
        history = next(generate_tasks(dataset, "whole", series_count, 1))[0].history
        # Shuffled, so that Chronos-2's sample has typical lengths.
        history = history.take(np.random.default_rng(0).permutation(len(history)))
        yield Case(f"`{name}`, {len(history):,} series", build_frame(history, dataset.freq), dataset.horizon)


def generate_shape_cases() -> Iterator[Case]:
    frame = sample_frame(100, 128)
    yield Case("1 series", sample_frame(1, 128))
    catalog = load_forecaster(None, "small", None).encode(frame.assign(**{ID: frame[ID] + 1}), 12)
    yield Case("1 series, with a catalog of 100", sample_frame(1, 128), options={"examples": catalog})
    yield Case("100 series", frame)
    yield Case("Groups of 4", frame.assign(group=frame[ID] // 4), options={"group_column": "group"})
    yield Case("100 end dates", frame.assign(**{TIME: frame[TIME] + pd.to_timedelta(frame[ID], "D")}))
    yield from (Case(f"{horizon} steps", frame, horizon) for horizon in (96, 720))
    promoted = sample_frame(100, 140)
    promoted["promotion"] = (np.random.default_rng(0).random(len(promoted)) < 0.1).astype(float)
    promoted[TARGET] += 10 * promoted["promotion"]
    is_future = promoted[TIME] > promoted[TIME].unique()[-13]
    yield Case(
        "A known covariate", promoted[~is_future], options={"future_df": promoted[is_future].drop(columns=TARGET)}
    )
    yield Case("500 sample paths", frame, method="simulate")
    yield Case("A backtest at 4 origins", sample_frame(100, 152), method="backtest", options={"origins": 4})
    yield from (Case(f"{length} points", sample_frame(100, length)) for length in (24, 512))
    yield Case("1,000 series", sample_frame(1000, 128))


def measure_seconds(call: Callable[[], Any]) -> float:
    """Return the best of up to five runs. A call that takes over a second runs once."""
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < 1:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return min(durations)


def create_chronos_peer(dtype: torch.dtype = torch.float32, autocast: bool = False, **options: Any) -> Peer:
    def forecast(frame: pd.DataFrame, horizon: int, **plans: Any) -> object:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return _load_chronos(dtype).predict_df(frame, prediction_length=horizon, **plans, **options)

    return forecast


@cache
def _load_chronos(dtype: torch.dtype) -> Any:
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained("amazon/chronos-2", device_map="cpu", dtype=dtype)


@cache
def select_chronos_settings() -> tuple[Peer, str, Peer]:
    """Return Chronos-2 at its defaults, and the name and the peer of its fastest setting on this CPU."""
    settings = {
        "its defaults": create_chronos_peer(),
        "batches of 32": create_chronos_peer(batch_size=32),
        "cross-learning in batches of 100": create_chronos_peer(batch_size=100, cross_learning=True),
    }
    if get_fastest_precision(torch.device("cpu")) == "bfloat16":  # emulated, it is slower than float32
        settings["bfloat16 weights"] = create_chronos_peer(torch.bfloat16)
        settings["bfloat16 autocast"] = create_chronos_peer(autocast=True)
    for peer in settings.values():
        peer(sample_frame(2, 40), 12)  # pages the weights in
    fastest = min(settings, key=lambda name: measure_seconds(partial(settings[name], sample_frame(100, 128), 12)))
    return settings["its defaults"], fastest, settings[fastest]


def time_peer(peer: Peer, case: Case) -> tuple[float, bool]:
    """Return the seconds, and whether they were scaled up. The peer only forecasts quantiles, also in a backtest."""
    series_count, plans = case.frame[ID].nunique(), case.options.get("future_df")
    points = len(case.frame) // series_count + case.horizon
    sample_size = min(max(CHRONOS_POINTS // points, CHRONOS_MIN_SERIES), series_count)
    frame = case.frame[case.frame[ID] < sample_size].drop(columns="group", errors="ignore")
    arguments = {} if plans is None else {"future_df": plans[plans[ID] < sample_size]}
    steps_to_end = frame.groupby(ID).cumcount(ascending=False)
    offsets = case.horizon * np.arange(1, case.options["origins"] + 1) if case.method == "backtest" else [0]
    frames = [frame[steps_to_end >= offset] for offset in offsets]
    seconds = measure_seconds(lambda: [peer(each, case.horizon, **arguments) for each in frames])
    return seconds * series_count / sample_size, sample_size < series_count


def time_forecaster(forecaster: Forecaster, case: Case) -> float:
    forecaster.predict_df(sample_frame(2, 64), 12)  # pages the weights in
    return measure_seconds(partial(getattr(forecaster, case.method), case.frame, case.horizon, **case.options))


def time_case(case: Case) -> dict[str, Any]:
    default, fastest_name, fastest = select_chronos_settings()
    default_seconds, is_scaled = time_peer(default, case)
    return {
        "chronos_default": default_seconds,
        "chronos_fastest": default_seconds if fastest is default else min(default_seconds, time_peer(fastest, case)[0]),
        "full": time_forecaster(load_forecaster(None, "full", None), case),
        "small": time_forecaster(load_forecaster(None, "small", None), case),
        "is_scaled": is_scaled,
        "fastest_setting": fastest_name,
    }


def describe_machine() -> dict[str, Any]:
    return {
        "machine": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def measure_speed(store: ScoreStore, data_directory: Path, kind: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        for case in generate_real_cases(data_directory) if kind == "real" else generate_shape_cases():
            store.compute_if_missing(
                (kind, case.name, "all"), get_icf_version() | describe_machine(), partial(time_case, case)
            )


def build_speed_table(scores: pd.DataFrame, with_mean: bool = False) -> pd.DataFrame:
    rows = {}
    for row in scores.itertuples():
        prefix = "~" * bool(row.is_scaled)
        rows[row.dataset] = {
            "Chronos-2, fastest": f"{prefix}{row.chronos_fastest:.3f}",
            "Full": f"{row.full:.3f} ({row.chronos_fastest / row.full:.1f}x)",
            "Chronos-2, default": f"{prefix}{row.chronos_default:.3f}",
            "Small": f"{row.small:.3f} ({row.chronos_default / row.small:.1f}x)",
        }
    if with_mean and rows:
        rows["Geometric mean"] = {
            "Full": f"{compute_geometric_mean(scores['chronos_fastest'] / scores['full']):.1f}x",
            "Small": f"{compute_geometric_mean(scores['chronos_default'] / scores['small']):.1f}x",
        }
    return build_table(rows, "Seconds")
