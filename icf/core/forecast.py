"""A forecast at the quantile levels and within the limits that the user requested."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from icf.core.distribution import Distribution, QuantileFunction
from icf.core.options import OutputOptions
from icf.core.panel import Panel
from icf.core.renderers import plot_result, render_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Forecast:
    """For a list of histories, the arrays gain a first axis, and indexing selects series."""

    median: np.ndarray  # [horizon]
    quantiles: np.ndarray  # [horizon, levels]
    levels: tuple[float, ...]
    mean: np.ndarray  # [horizon]
    history: Panel | None = field(default=None, repr=False, compare=False)  # for plots

    def plot(self, items: Any = None) -> Figure:
        """Draw the first few series, or those numbered `items`."""
        return plot_result(self, items)

    def _repr_html_(self) -> str:
        return render_html(self)

    def __getitem__(self, rows: Any) -> Forecast:
        history = self.history and self.history.take(np.atleast_1d(np.arange(len(self.history))[rows]))
        return Forecast(self.median[rows], self.quantiles[rows], self.levels, self.mean[rows], history)


def build_forecast(distribution: Distribution, histories: Panel, floors: np.ndarray, output: OutputOptions) -> Forecast:
    """Evaluate `distribution` at the levels of `output`, within `floors` [series] and the limits of `output`."""
    function = QuantileFunction.from_distribution(distribution, floors)
    lower, upper = output.limits

    def evaluate(levels: Sequence[float]) -> np.ndarray:
        quantiles = np.maximum.accumulate(function.evaluate(np.array(levels)), -1)
        # Adding 0.0 turns -0.0 into 0.0.
        return np.clip(quantiles.round() if output.whole_numbers else quantiles, lower, upper) + 0.0

    # The mean is never rounded: 0.3 a week is 16 a year, not 0.
    mean = function.compute_clipped_mean(lower, upper) + 0.0
    return Forecast(evaluate([0.5])[..., 0], evaluate(output.levels), output.levels, mean, histories)
