"""The inputs from which release 0.2.0 made tests/stored/catalogs-2 and tests/stored/forecasts.safetensors."""

import numpy as np
import pandas as pd

LEVELS = (0.05, 0.1, 0.5, 0.9, 0.95)
_HOURS = pd.date_range("2024-01-01", periods=24 * 21, freq="h")
_FISCAL_WEEKS = np.cumsum(np.tile([4, 4, 5], 10))

# The timestamps and `freq` for each calendar class, by the class name that catalogs store.
CALENDAR_CASES = {
    "Counter": (pd.Index(np.arange(0, 60, 2)), None),
    "Numbered": (pd.Index([year * 100 + period for year in (2022, 2023, 2024) for period in range(1, 14)]), None),
    "Clock": (pd.date_range("2024-01-01", periods=30, freq="W-MON"), None),
    "Workdays": (pd.bdate_range("2024-01-01", periods=30), None),
    "OpeningHours": (_HOURS[(_HOURS.hour >= 9) & (_HOURS.hour < 13)], None),
    "Fiscal": (pd.Timestamp("2022-01-02") + pd.to_timedelta(7 * _FISCAL_WEEKS, unit="D"), None),
    "Months": (pd.date_range("2020-01-01", periods=30, freq="QS"), None),
    "Offsets": (pd.date_range("2022-01-01", periods=30, freq="SMS"), "SMS"),
    "Periods": (pd.period_range("2022-01", periods=30, freq="M"), None),
}


def make_calendar_frame(timestamps):
    values = 10.0 + np.arange(len(timestamps)) % 5
    parts = [pd.DataFrame({"item_id": f"s{i}", "timestamp": timestamps, "target": values + i}) for i in range(2)]
    return pd.concat(parts, ignore_index=True)


def make_forecast_cases():
    """The positional arguments of `Forecaster.predict`, by case name."""
    rng = np.random.RandomState(0)  # Unlike Generator, its stream is the same in every NumPy version.
    steps = np.arange(300)
    make_seasonal_series = [
        50 + 9 * i + 0.05 * steps + 8 * np.sin(steps * np.pi / 6) + rng.normal(size=300) for i in range(8)
    ]
    counts = [rng.poisson(0.8, 60).astype(float) for _ in range(6)]
    walks = [rng.normal(size=80).cumsum() for _ in range(5)]
    gappy = np.where(rng.uniform(size=90) < 0.15, np.nan, make_seasonal_series[0][:90])
    return {
        "zero_shot": ([make_seasonal_series[0], make_seasonal_series[1][:40]], 12, None, 12),
        "examples": (make_seasonal_series[:2], 12, make_seasonal_series[2:], 12),
        "short": (make_seasonal_series[0][-8:], 12, make_seasonal_series[1:], 12),
        "long_horizon": (make_seasonal_series[0], 150, make_seasonal_series[1:4], 12),
        "intermittent": (counts[0], 8, counts[1:], 1),
        "negative": (walks[0], 8, walks[1:], 1),
        "gaps": (gappy, 6, [values[:90] for values in make_seasonal_series[1:]], 12),
    }
