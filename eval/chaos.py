"""Chaotic systems from `dysts`, with other segments of the attractor as examples."""

import warnings
from functools import cache, partial

import numpy as np

from icf.core.metrics import MEDIAN_INDEX
from icf.core.panel import Panel
from probing import Probe
from tasks import Model, Task

SYSTEMS = ("Lorenz", "Rossler", "Chua", "Halvorsen", "Thomas", "Rucklidge", "Dadras", "SprottB")
PERIOD = 30  # points in a system's dominant period, and in the horizon
TARGET_COUNT, HISTORY_LENGTH = 12, 128
EXAMPLE_COUNT, EXAMPLE_LENGTH = 20, 256


@cache
def integrate_trajectory(system: str) -> np.ndarray:
    """Return the first coordinate of `system`."""
    with warnings.catch_warnings(action="ignore"):  # that it would be faster with numba
        from dysts import flows

    point_count = EXAMPLE_COUNT * EXAMPLE_LENGTH + TARGET_COUNT * (HISTORY_LENGTH + PERIOD)
    flow = getattr(flows, system)()
    return flow.make_trajectory(point_count, pts_per_period=PERIOD, method="LSODA", rtol=1e-6, atol=1e-6)[:, 0]


def compute_relative_error(model: Model, _: np.random.Generator, system: str) -> float:
    """The median's absolute error, over that of the attractor's own median. The examples precede every target."""
    values = integrate_trajectory(system)
    earlier, later = np.split(values, [EXAMPLE_COUNT * EXAMPLE_LENGTH])
    histories, outcome = np.hsplit(later.reshape(TARGET_COUNT, -1), [HISTORY_LENGTH])
    task = Task(Panel.from_series(list(histories)), Panel.from_series(np.split(earlier, EXAMPLE_COUNT)), PERIOD, 1)
    return float(np.abs(model(task)[..., MEDIAN_INDEX] - outcome).mean() / np.abs(np.median(values) - outcome).mean())


CHAOS = {
    system: Probe(partial(compute_relative_error, system=system), limit=None, is_random=False) for system in SYSTEMS
}
