"""Panels, distributions, metrics and options: the lowest layer."""
