"""Backtests, scores of saved forecasts, calibration and explanations."""
