"""Conversion of files, frames and arrays to panels, and of forecasts to frames and files."""
