"""A stub for the model whose forecasts are known, so that a test can assert exact totals and scores."""

from dataclasses import dataclass, field

import numpy as np
from scipy.stats import norm

from icf import predictor as inference
from icf.core.distribution import QUANTILE_LEVELS, Distribution
from icf.evaluation import explain
from icf.inference.interface import ExampleAttention
from icf.pipeline import forecast

NORMAL_QUANTILES = norm.ppf(QUANTILE_LEVELS)


@dataclass
class StubPredictor:
    """A rule maps (history, horizon) to quantiles [horizon, 13] and means [horizon]."""

    rule: object
    zero_shot_rule: object
    calls: list = field(default_factory=list)  # for each call, its requests that have a pool
    seed, uses_examples, context_length = 0, True, 256

    def forecast_panels(self, requests, horizon, *_):
        self.calls.append([request for request in requests if request.pool is not None])
        return [self.forecast_request(request, horizon) for request in requests]

    def forecast_request(self, request, horizon):
        if request.pool is None and not request.targets.has_values.all():
            return Distribution.create_empty(len(request.targets), horizon)
        rule = self.zero_shot_rule if request.pool is None else self.rule
        histories = [request.pool[0] if np.isnan(history).all() else history for history in request.targets]
        return Distribution(*map(np.stack, zip(*(rule(history, horizon) for history in histories), strict=True)))

    def get_example_attention(self, *_):
        return ExampleAttention.create_empty()


def forecast_empirically(history, horizon):
    """Every step is a sample from the history."""
    quantiles = np.nanquantile(history, QUANTILE_LEVELS, method="inverted_cdf")
    return np.tile(quantiles, (horizon, 1)), np.full(horizon, np.nanmean(history))


def create_stub_forecaster(forecaster, rule=forecast_empirically, zero_shot_rule=None):
    # copy.copy would go through __reduce__, and load the model again.
    stub = object.__new__(type(forecaster))
    vars(stub).update(vars(forecaster), predictor=StubPredictor(rule, zero_shot_rule or rule))
    return stub


def route_stub_calls(module, name):
    """Make `module` call the stub's method when its predictor is a stub."""

    def dispatch(predictor, *arguments):
        if isinstance(predictor, StubPredictor):
            return getattr(predictor, name)(*arguments)
        return getattr(inference, name)(predictor, *arguments)

    setattr(module, name, dispatch)


route_stub_calls(forecast, "forecast_panels")
route_stub_calls(explain, "forecast_panels")
route_stub_calls(explain, "get_example_attention")
