"""Synthetic cases whose correct forecast is known: conditioning on examples, and irregular histories.

Each probe samples its shapes and sizes, and returns the model's error.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

import suites
from biases import BIASES
from chaos import CHAOS
from icf.core.metrics import MEDIAN_INDEX, compute_coverage
from icf.core.panel import Panel, Seasons
from icf.io.datasets import Dataset
from probing import Probe, forecast_series
from tasks import Model, Task, generate_tasks

DAILY, WEEKLY, MONTHLY = Seasons(7, 365.25), Seasons(52.18, 52.18), Seasons(12, 12)


def compute_relative_error(forecast: np.ndarray | float, expected: np.ndarray | float) -> float:
    return float(np.max(np.abs(np.divide(forecast, expected) - 1)))


def add_noise(rng: Generator, values: np.ndarray, noise: float) -> np.ndarray:
    return values * (1 + noise * rng.standard_normal(np.shape(values)))


def probe_turning_point(model: Model, rng: Generator, count: int, falls: bool, repeats: int = 1) -> float:
    """The paper's motivating figure. With `repeats`, the examples are long and start anywhere."""
    points, low = int(rng.integers(28, 37)), 10 ** rng.uniform(1, 3)
    rise = np.linspace(1, rng.uniform(1.8, 2.3), points)
    shape = np.r_[rise, rise[-1] + (rise[1] - 1) * np.arange(1, points + 1) * (-1 if falls else 1)] * low
    starts = rng.integers(points * (repeats > 1) + 1, size=count)
    examples = [add_noise(rng, np.tile(shape, repeats)[start:] * rng.uniform(0.7, 1.4), 0.01) for start in starts]
    return compute_relative_error(
        forecast_series(model, add_noise(rng, shape[:points], 0.005), points, Seasons(), examples)[-1, MEDIAN_INDEX],
        shape[-1],
    )


def probe_life_cycle(model: Model, rng: Generator, age: int, selling: bool, curve_count: int = 1) -> float:
    weeks = np.arange(1, 201)
    curves = [
        weeks ** rng.uniform(1.7, 2.3) * np.exp(-weeks / rng.uniform(4, 6)),
        60 * np.exp(-weeks / rng.uniform(4, 9)),
    ]
    lengths = rng.integers(20, 80, 30) if selling else np.full(30, 52)
    older = [
        add_noise(rng, curves[row % curve_count][:length], 0.03) * rng.uniform(500, 2000)
        for row, length in enumerate(lengths)
    ]
    new = curves[rng.integers(curve_count)] * rng.uniform(500, 2000)
    forecast = forecast_series(
        model, add_noise(rng, new[:age], 0.03), 16, WEEKLY, older, 0 if selling else -rng.integers(1, 100, 30)
    )
    return compute_relative_error(forecast[:, MEDIAN_INDEX].sum(), new[age : age + 16].sum())


def probe_halving(model: Model, rng: Generator) -> float:
    decay = rng.uniform(0.45, 0.55) ** np.arange(rng.integers(8, 16))
    examples = [add_noise(rng, decay, 0.03) * 10 ** rng.uniform(3, 4) for _ in range(12)]
    target = decay * 10 ** rng.uniform(3, 4)
    return compute_relative_error(
        forecast_series(model, add_noise(rng, target[:3], 0.02), 5, Seasons(), examples)[:, MEDIAN_INDEX], target[3:8]
    )


def probe_growth(model: Model, rng: Generator, example_count: int) -> float:
    curve, noise = rng.uniform(1.07, 1.09) ** np.arange(rng.integers(36, 73)), rng.choice([0, 0.01, 0.02])
    examples = [add_noise(rng, curve[:-12], noise) * rng.uniform(50, 500) for _ in range(example_count)]
    return compute_relative_error(
        forecast_series(model, add_noise(rng, 100 * curve[:-12], noise), 12, MONTHLY, examples)[-1, MEDIAN_INDEX],
        100 * curve[-1],
    )


def probe_unrelated_examples(model: Model, rng: Generator, monthly: Sequence[Dataset]) -> float:
    """Return the relative increase in MASE over forecasts with no related series."""
    ratios = []
    for dataset in monthly:
        cases = list(generate_tasks(dataset, "unrelated", 12, 3, monthly))
        task, truth = cases[rng.integers(len(cases))]
        own_past_task = Task(task.history, task.related.take(np.arange(0)), task.horizon, task.seasonality)
        ratios.append(truth.score_deciles(model(task))["mase"] / truth.score_deciles(model(own_past_task))["mase"])
    return float(np.exp(np.nanmean(np.log(ratios)))) - 1


def _sample_daily_sales(rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return daily sales of whole weeks, and their expected weekly profile."""
    week = np.roll([1, 1, 1, 1, 1.2, 1.5, 0.6], rng.integers(7)) * rng.uniform(80, 400)
    return rng.poisson(np.tile(week, rng.integers(12, 30))).astype(float), week


def probe_spike(model: Model, rng: Generator, last: bool) -> float:
    sales, week = _sample_daily_sales(rng)
    sales[-1 if last else -rng.integers(2, 50)] *= 10 ** rng.uniform(1.5, 3)
    median = forecast_series(model, sales, 7, DAILY)[:, MEDIAN_INDEX]
    return compute_relative_error(median.sum(), float(week.sum())) if last else compute_relative_error(median, week)


def probe_panel_outlier(model: Model, rng: Generator) -> float:
    months = np.arange(60)
    clean = add_noise(rng, rng.uniform(200, 900, (6, 1)) * (1 + 0.25 * np.sin(months * np.pi / 6) + months / 300), 0.04)
    corrupted = clean.copy()
    corrupted[0, -rng.integers(2, 40)] = 999_999
    before, after = (
        model(Task(panel, panel, 12, 1))
        for panel in (Panel.from_series(list(each), 0, MONTHLY) for each in (clean, corrupted))
    )
    return compute_relative_error(after[..., MEDIAN_INDEX], before[..., MEDIAN_INDEX])


def probe_spike_between_gaps(model: Model, rng: Generator) -> float:
    level, (before, after) = rng.uniform(15, 60), (np.full(size, np.nan) for size in rng.integers(10, 35, 2))
    history = np.r_[rng.poisson(level, rng.integers(80, 200)), before, level * rng.uniform(10, 20), after]
    return compute_relative_error(forecast_series(model, history, 3, DAILY)[:, MEDIAN_INDEX], level)


def probe_discontinued(model: Model, rng: Generator) -> float:
    level = rng.uniform(20, 200)
    history = np.r_[rng.poisson(level, rng.integers(50, 150)), np.zeros(rng.integers(12, 30))]
    return float(forecast_series(model, history, 26, WEEKLY)[:, MEDIAN_INDEX].max() / level)


def probe_intermittent(model: Model, rng: Generator) -> float:
    demand = (rng.random(20_000) < rng.uniform(0.22, 0.35)) * rng.integers(2, 9, 20_000) * 1.0
    return compute_relative_error(
        forecast_series(model, demand[:365], 28, DAILY)[:, -1].mean(), float(np.quantile(demand, 0.9))
    )


def probe_closed_weekday(model: Model, rng: Generator) -> float:
    level, day = rng.uniform(50, 500), rng.integers(7)
    history = add_noise(rng, np.full(7 * rng.integers(16, 40), level), 0.07)
    history[day - 7 * rng.integers(5, 9) :: 7] = 0
    return float(forecast_series(model, history, 14, DAILY)[day::7, MEDIAN_INDEX].max() / level)


def probe_negative_value(model: Model, rng: Generator) -> float:
    history = np.linspace(100, 1, rng.integers(40, 80))
    history = np.round(history + rng.normal(0, 3, len(history))).clip(0)
    history[rng.integers(3, 25)] = -rng.integers(1, 6)
    forecast = forecast_series(model, history, 20, WEEKLY)
    return float(max(forecast[:, MEDIAN_INDEX].max(), -10 * forecast.min()) / 50)


def probe_degenerate_interval(model: Model, rng: Generator, zeros: bool) -> float:
    """Return the absolute log2 ratio of the 80% interval to the examples', or for `zeros` to their 0.9 quantile."""
    level = rng.uniform(5, 100)
    others = list(add_noise(rng, np.full((12, 48), level), 0.25))
    forecast = forecast_series(model, np.zeros(rng.integers(1, 7)) if zeros else np.array([level]), 6, MONTHLY, others)
    expected_width = level * (1 + 1.28 * 0.25 if zeros else 2.56 * 0.25)
    return abs(float(np.log2((forecast[:, -1] - forecast[:, 0]).mean() / expected_width + 1e-3)))


def probe_unknown_period(model: Model, rng: Generator) -> float:
    period = rng.choice([9, 11, 13, 17])
    cycle = (
        rng.uniform(50, 150, period)
        if rng.random() < 0.5
        else 100 + 40 * np.sin(2 * np.pi * np.arange(period) / period)
    )
    return compute_relative_error(
        forecast_series(model, np.tile(cycle, 3), 2 * period, Seasons())[:, MEDIAN_INDEX], np.tile(cycle, 2)
    )


def probe_random_walks(model: Model, rng: Generator) -> float:
    walks = rng.standard_normal((40, 1000 + rng.integers(200, 600))).cumsum(1) + rng.choice([0, 1000])
    panel = Panel.from_series(list(walks[:, :-1000]), 0, DAILY if rng.random() < 0.5 else Seasons())
    return abs(compute_coverage(model(Task(panel, panel, 1000, 1))[:, 500:], walks[:, -500:]) - 0.8)


PROBES = {
    **{
        f"A rise that {'falls back' if falls else 'goes on'}, {count} examples": Probe(
            partial(probe_turning_point, count=count, falls=falls)
        )
        for falls in (True, False)
        for count in (4, 50)
    },
    "A rise that falls back, inside 4 long examples": Probe(
        partial(probe_turning_point, count=4, falls=True, repeats=4)
    ),
    **{
        f"A launch at week {age}, older products {'selling' if selling else 'ended'}": Probe(
            partial(probe_life_cycle, age=age, selling=selling)
        )
        for age in (1, 2, 4)
        for selling in (True, False)
    },
    **{
        f"A launch at week {age}, two kinds of life cycle": Probe(
            partial(probe_life_cycle, age=age, selling=age == 2, curve_count=2)
        )
        for age in (2, 4)
    },
    "Halving at each step": Probe(probe_halving),
    "8% growth, in a panel": Probe(partial(probe_growth, example_count=11), 0.1),
    "8% growth, alone": Probe(partial(probe_growth, example_count=0), 0.1),
    "A spike at the last point": Probe(partial(probe_spike, last=True)),
    "A spike some weeks back": Probe(partial(probe_spike, last=False)),
    "One 999999 in a panel": Probe(probe_panel_outlier),
    "A spike between two gaps": Probe(probe_spike_between_gaps),
    "A discontinued product": Probe(probe_discontinued),
    "The 0.9 quantile of intermittent demand": Probe(probe_intermittent),
    "Newly closed on one weekday": Probe(probe_closed_weekday),
    "One return in fading sales": Probe(probe_negative_value),
    "The band of one point (doublings)": Probe(partial(probe_degenerate_interval, zeros=False), 1),
    "The band of only zeros (doublings)": Probe(partial(probe_degenerate_interval, zeros=True), 1),
    "Three cycles, and no season given": Probe(probe_unknown_period),
    "Coverage of random walks, 500 to 1,000 ahead": Probe(probe_random_walks, 0.1),
}
PROBE_KINDS = {"probes": PROBES, "biases": BIASES, "chaos": CHAOS}
UNRELATED_PROBE = "Five unrelated series, for 8 real months"


def get_probes(kind: str, training_directory: Path | None) -> dict[str, Probe]:
    if kind != "probes" or training_directory is None:
        return PROBE_KINDS[kind]
    monthly = [dataset for dataset in suites.load_datasets(training_directory, "validation") if dataset.freq == "MS"]
    return PROBES | {UNRELATED_PROBE: Probe(partial(probe_unrelated_examples, monthly=monthly), 0.02)}
