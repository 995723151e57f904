"""Few-shot forecasting: pass related series, get a better forecast, train nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from icf.core import renderers

if TYPE_CHECKING:
    from icf.core.forecast import Forecast
    from icf.evaluation.backtest import Backtest
    from icf.evaluation.explain import Explanation
    from icf.evaluation.score import Score, score
    from icf.forecaster import Forecaster
    from icf.pipeline.catalog import Catalog
    from icf.reporting.plots import plot
    from icf.simulation.paths import Paths

__all__ = ["Backtest", "Catalog", "Explanation", "Forecast", "Forecaster", "Paths", "Score", "plot", "score"]
_MODULES = {
    "Backtest": "evaluation.backtest",
    "Catalog": "pipeline.catalog",
    "Explanation": "evaluation.explain",
    "Forecast": "core.forecast",
    "Forecaster": "forecaster",
    "Paths": "simulation.paths",
    "Score": "evaluation.score",
    "plot": "reporting.plots",
    "score": "evaluation.score",
}

renderers.set_loader(lambda: import_module("icf.reporting.notebook"))


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which would delay `icf --help`.
    if name not in _MODULES:
        raise AttributeError(f"module 'icf' has no attribute {name!r}")
    return getattr(import_module(f"icf.{_MODULES[name]}"), name)
