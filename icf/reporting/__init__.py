"""Plots, workbooks and the HTML report."""
