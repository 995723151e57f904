"""The forecast path, from frames and arrays to a distribution. Start at `forecast.py`."""
