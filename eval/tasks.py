"""Tasks: what a model may see of a dataset at one origin, kept apart from the outcomes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from icf.core import metrics
from icf.core.panel import Panel
from icf.io.datasets import Dataset

SHORT_LENGTH = 8
FEW_SERIES = 5
MIN_EARLIER_LAUNCHES = 3
LAUNCH_SETTINGS = {age: f"launch-{age}" for age in (2, 4, 8)}
AGE_SETTINGS = {age: f"age-{age}" for age in range(9)}
HISTORY_SETTINGS = {2: "history-2", SHORT_LENGTH: "short", 32: "history-32", 128: "history-128"}
SETTINGS = {
    "whole": "Whole series, with their panel as examples",
    **{name: f"{length} points, among longer series" for length, name in HISTORY_SETTINGS.items()},
    "few": f"{SHORT_LENGTH} points, with {FEW_SERIES} related series",
    "unrelated": f"{SHORT_LENGTH} points, with {FEW_SERIES} unrelated series",
    "unrelated-whole": f"Whole series, with {FEW_SERIES} unrelated series",
    **{name: f"Real launches, {age} steps old" for age, name in LAUNCH_SETTINGS.items()},
    **{name: f"Launches with predecessors, {age} steps old" for age, name in AGE_SETTINGS.items()},
}


@dataclass(frozen=True)
class Task:
    history: Panel
    related: Panel  # the pool of examples; it may contain the histories too
    horizon: int
    seasonality: int
    is_launch: bool = False


@dataclass(frozen=True)
class GroundTruth:
    outcome: np.ndarray
    scales: np.ndarray  # of MASE, from each series' whole history

    def score_deciles(self, deciles: np.ndarray) -> dict[str, float]:
        # The metrics skip NaN, so they would skip a failed forecast unnoticed.
        if not np.isfinite(deciles).all():
            raise ValueError("The model returned a forecast that is not finite.")
        median = deciles[..., metrics.MEDIAN_INDEX]
        return {
            "mase": metrics.compute_mase(median, self.outcome, self.scales),
            "wape": metrics.compute_wql(np.broadcast_to(median[..., None], deciles.shape), self.outcome),
            "wql": metrics.compute_wql(deciles, self.outcome),
            "coverage": metrics.compute_coverage(deciles, self.outcome),
        }


type Model = Callable[[Task], np.ndarray]  # returns deciles, [series, horizon, 9]


def is_launch_setting(setting: str) -> bool:
    return setting.startswith(("launch-", "age-"))


def generate_tasks(
    dataset: Dataset, setting: str, max_series: int, origin_count: int, other_datasets: Sequence[Dataset] = ()
) -> Iterator[tuple[Task, GroundTruth]]:
    """Yield tasks at origins one horizon apart, the latest first. Unrelated series come from `other_datasets`."""
    if is_launch_setting(setting):
        kind, age = setting.split("-")
        yield from _generate_launch_task(dataset, int(age), max_series, MIN_EARLIER_LAUNCHES * (kind == "age"))
        return
    length = int(setting.removeprefix("history-")) if setting.startswith("history-") else SHORT_LENGTH
    for origin in range(origin_count):
        panel, outcome = dataset.panel.split_holdout(dataset.horizon, skip=origin * dataset.horizon)
        rng = np.random.default_rng(origin)
        order = rng.permutation(np.flatnonzero(panel.has_values))
        if setting.endswith("whole"):
            rows, related_rows = np.sort(order[:max_series]), np.sort(order)
            history = panel.take(rows)
        else:
            count = min(-(-len(order) // 3), max_series)
            rows = np.sort(order[:count])
            related_rows = np.sort(order[count:][: FEW_SERIES if setting == "few" else None])
            rows = rows[panel.take(rows).tail(length).has_values]
            history = panel.take(rows).tail(length)
        if rows.size and related_rows.size:
            is_unrelated = setting.startswith("unrelated")
            pool = (
                _sample_unrelated(dataset, other_datasets, history, rng) if is_unrelated else panel.take(related_rows)
            )
            scales = metrics.compute_naive_scales(panel.take(rows), dataset.seasonality)
            yield Task(history, pool, dataset.horizon, dataset.seasonality), GroundTruth(outcome[rows], scales)


def _sample_unrelated(dataset: Dataset, others: Sequence[Dataset], history: Panel, rng: np.random.Generator) -> Panel:
    """Sample series from a panel of another domain, and move them to the calendar of `history`."""
    domain = dataset.metadata.get("domain", dataset.name)
    panels = [other.panel for other in others if other.metadata.get("domain", other.name) != domain]
    panel = panels[np.random.default_rng([*dataset.name.encode(), rng.integers(1000)]).integers(len(panels))]
    return panel.take(rng.permutation(np.flatnonzero(panel.has_values))[:FEW_SERIES]).tail(512).align_to(history)


def _generate_launch_task(
    dataset: Dataset, age: int, max_series: int, min_earlier_launches: int
) -> Iterator[tuple[Task, GroundTruth]]:
    """Sample products from the later half of the launches. A model may use the others only up to each one's date."""
    panel = dataset.panel
    first = panel.observed_span[0]
    dates = panel.get_dates(np.arange(len(panel)), first)
    candidates = np.argsort(dates, kind="stable")[len(panel) // 2 :]
    earlier_counts = np.searchsorted(np.sort(dates), dates[candidates] - dataset.horizon, side="right")
    candidates = candidates[
        (panel.lengths[candidates] > first[candidates] + age) & (earlier_counts >= min_earlier_launches)
    ]
    rows = np.sort(np.random.default_rng(0).permutation(candidates)[:max_series])
    if not rows.size:
        return
    history = panel.crop(rows, first[rows], first[rows] + age)
    if not age:  # a planned launch is one empty step
        history = replace(history, values=np.full(len(rows), np.nan), lengths=np.ones_like(rows))
    outcome = panel.gather_windows(rows, first[rows] + age, dataset.horizon)
    task = Task(history, panel, dataset.horizon, 1, is_launch=True)
    yield task, GroundTruth(outcome, metrics.compute_naive_scales(history, 1))
