"""Conversion of a table's extra columns, plans and dates to the covariates of its panel."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from icf.core.notes import emit_note
from icf.core.panel import Column, Covariates, Panel
from icf.covariates.block import Block, iterate_blocks, sample_pool
from icf.covariates.events import HOLIDAY_COLUMN, MAX_DAILY_STEP, append_future, build_holiday_column, to_local_days
from icf.covariates.features import NumericEncoder, fit_encoder
from icf.covariates.regression import BLOCK_STEPS
from icf.covariates.smoothing import MAX_FIT_LENGTH
from icf.io.cells import normalize_name
from icf.io.table import Table

MAX_SILENT_EXTRAPOLATION = 1  # widths of the fitted range


def attach_covariates(table: Table, horizon: int, plans: pd.DataFrame, known: list[Any], holidays: Any) -> Panel:
    """`plans` has a row for each series and future step. `known` names further columns that are known ahead."""
    panel, columns = table.panel, {}
    indices = panel.offsets[table.row_series] + table.row_positions
    for name in table.covariates:
        column = build_column(panel, horizon, table.covariates[name], plans.get(name), indices)
        is_known = normalize_name(name) in map(normalize_name, known)
        columns[str(name)] = replace(column, kind="known") if is_known else convert_to_static(column, panel, horizon)
    first_days, days = to_local_days(table.get_future_times(2)), None
    if first_days is not None and has_daily_or_finer_steps(first_days):
        days = build_day_index(panel, table.get_step_times(), table.get_future_times(horizon))
    if holidays is not None:
        if first_days is None:
            raise ValueError("holidays needs dates, and this table counts its steps by number.")
        if HOLIDAY_COLUMN in columns and not (isinstance(holidays, str) and holidays == HOLIDAY_COLUMN):
            raise ValueError(f"The column name {HOLIDAY_COLUMN!r} is needed for the holidays. Rename that column.")
        columns[HOLIDAY_COLUMN] = build_holiday_column(holidays, table, horizon)
    return replace(panel, covariates=Covariates(horizon, columns, days)) if columns or days is not None else panel


def has_daily_or_finer_steps(day_pairs: np.ndarray) -> bool:
    """`day_pairs` holds the days of two consecutive steps of each series."""
    return bool(np.median(day_pairs[1::2] - day_pairs[::2]) <= MAX_DAILY_STEP)


def build_day_index(panel: Panel, past: pd.Index, future: pd.Index) -> np.ndarray:
    return append_future(panel, *(np.asarray(to_local_days(times), np.float32) for times in (past, future)))


def build_column(
    panel: Panel, horizon: int, cells: pd.Series, plan: pd.Series | None, indices: np.ndarray | slice = slice(None)
) -> Column:
    """`cells` lie at these `indices` of the panel's values. Without a `plan` the column is past-only."""
    codes, labels = _encode_cells([cells] if plan is None else [cells, plan], str(cells.name))
    past = np.full(len(panel.values), np.nan)
    past[indices] = codes[: len(cells)]
    future = np.full(len(panel) * horizon, np.nan) if plan is None else codes[len(cells) :]
    return Column("past" if plan is None else "known", append_future(panel, past, future), labels)


def convert_to_static(column: Column, panel: Panel, horizon: int) -> Column:
    """A past-only column that is constant within each series is static."""
    offsets = panel.offsets + horizon * np.arange(len(panel))
    low, high = (bound.reduceat(column.values, offsets) for bound in (np.fmin, np.fmax))
    return Column("static", low, column.labels) if column.kind == "past" and not (low < high).any() else column


def _encode_cells(parts: list[pd.Series], name: str) -> tuple[np.ndarray, tuple[str, ...] | None]:
    filled = [part for part in parts if part.notna().any()]
    text = [part for part in filled if not pd.api.types.is_numeric_dtype(part)]
    if not text:
        return np.concatenate([part.to_numpy(np.float64, na_value=np.nan) for part in parts]), None
    if filled[0] is not text[0]:
        raise ValueError(
            f"The plans have text in {name!r}, such as {text[0].dropna().iloc[0]!r}, where the history has numbers."
        )
    cells = [part.map("{:g}".format, na_action="ignore") if part.dtype.kind == "f" else part for part in parts]
    codes, labels = pd.factorize(np.concatenate([part.to_numpy(object) for part in cells]), sort=True)
    return np.where(codes < 0, np.nan, codes), tuple(map(str, labels))


def warn_about_unseen_values(panel: Panel, related: Panel | None, names: list[str]) -> None:
    """Warn where the plan of a column in `names` has values that the histories lack."""
    for name in names:
        seen, planned = _get_distinct_values(panel, name)
        related_seen = set() if related is None else _get_distinct_values(related, name)[0]
        if (unseen := planned - seen - related_seen) and len(seen | related_seen) <= 1:
            message = f"{name!r} never changed in the history, so the effect of changing it is unknown, and left out."
        elif labels := sorted(label for label in unseen if isinstance(label, str)):
            message = (
                f"The plans have new categories of {name!r}: {', '.join(map(repr, labels[:5]))}. "
                "They get the average effect of its unusual categories, and a wider band."
            )
        elif (value := _find_far_value(panel, related if related and related_seen else panel, name)) is not None:
            message = (
                f"The planned value {value:g} of {name!r} is far outside its range in the history, so its effect is "
                "unknown. It gets about the effect of the nearest value in that range, and a wider band."
            )
        else:
            continue
        emit_note(message)


def _get_distinct_values(panel: Panel, name: str) -> tuple[set[Any], set[Any]]:
    """A column's categories, or its minimum and maximum: in the histories, and in the plans."""
    if panel.covariates is None or (column := panel.covariates.select_columns("known", "past").get(name)) is None:
        return set(), set()

    def summarize(values: np.ndarray) -> set[Any]:
        values = values[~np.isnan(values)]
        if column.labels is not None:
            return {column.labels[code] for code in pd.unique(values).astype(np.int64)}
        return {values.min(), values.max()} if values.size else set()

    steps, rows = panel.wrap_covariate(column.values), np.arange(len(panel))
    past, future = steps.crop(rows, 0 * rows, panel.lengths), steps.tail(panel.covariates.ahead)
    return summarize(past.values), summarize(future.values)


def _find_far_value(panel: Panel, pool: Panel, name: str) -> float | None:
    """A planned value far outside the range that the regression fits on `pool`; for a price, that range is relative."""
    sample = sample_pool(pool)
    encoder = fit_encoder(name, Block.from_panel(sample, MAX_FIT_LENGTH)) if sample else None
    if not isinstance(encoder, NumericEncoder) or panel.covariates is None:
        return None
    for block in iterate_blocks(panel, MAX_FIT_LENGTH, panel.covariates.ahead, BLOCK_STEPS):
        distances = encoder.encode(block).extrapolation[:, block.length :]
        if distances.max() > MAX_SILENT_EXTRAPOLATION:
            return float(block.gather_column(name)[:, block.length :].flat[distances.argmax()])
    return None
