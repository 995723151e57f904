"""Held-out forecasts that tell a training run whether it has gained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from icf.core import metrics
from icf.core.panel import Panel
from icf.inference.interface import PanelRequest, Predictor
from icf.predictor import forecast_panels


@dataclass(frozen=True)
class Holdout:
    request: PanelRequest
    outcome: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_panel(cls, panel: Panel, horizon: int, lag: int, max_series: int, skip: int = 0) -> Self:
        """A sample of the series is scored on the `horizon` that ends `skip` steps early, and all serve as examples."""
        history, outcome = panel.split_holdout(horizon, skip)
        scales = metrics.compute_naive_scales(history, lag)
        scorable = np.flatnonzero(metrics.is_scorable(outcome, scales))
        rows = np.sort(np.random.default_rng(skip).permutation(scorable)[:max_series])
        pool = history.take(np.flatnonzero(history.has_values))
        return cls(PanelRequest(history.take(rows), pool), outcome[rows], scales[rows])

    def compute_mase(self, predictor: Predictor) -> float:
        (forecast,) = forecast_panels(predictor, [self.request], self.outcome.shape[1])
        return metrics.compute_mase(forecast.median, self.outcome, self.scales)


def compute_geometric_mean(scores: Sequence[float] | np.ndarray) -> float:
    return float(np.exp(metrics.compute_finite_mean(np.log(np.maximum(scores, 1e-9)))))
