"""Forecasters whose model is a simple rule, so that anything else in a forecast is an effect."""

import numpy as np
import pytest

from stub_predictor import NORMAL_QUANTILES, create_stub_forecaster


def forecast_recent_level(history, horizon):
    median = np.nanmedian(history[-28:])
    std = 1.48 * np.nanmedian(np.abs(history[-28:] - median))
    return np.tile(median + std * NORMAL_QUANTILES, (horizon, 1)), np.full(horizon, median)


def forecast_weekday_levels(history, horizon):
    medians = np.nanmedian(history[-56:].reshape(8, 7), 0)[np.arange(horizon) % 7]
    return medians[:, None] * (1 + 0.04 * NORMAL_QUANTILES), medians


@pytest.fixture(scope="session")
def level_forecaster(tiny_forecaster):
    return create_stub_forecaster(tiny_forecaster, forecast_recent_level)


@pytest.fixture(scope="session")
def weekday_forecaster(tiny_forecaster):
    return create_stub_forecaster(tiny_forecaster, forecast_weekday_levels)
