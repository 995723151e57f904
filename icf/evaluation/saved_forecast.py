"""Reading a saved forecast: icf's own, or a frame of statsforecast, AutoGluon or Chronos-2."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from icf.core.panel import concatenate_ranges
from icf.io.cells import TARGET_NAME, NumberFormat, format_series_names, is_unnamed, parse_numbers
from icf.io.dates import parse_times
from icf.io.reshape import to_pandas
from icf.io.table import Table

STEP_KEY = ["series", "time"]
_INTERVAL_COLUMN = re.compile(r"(?P<model>.+)-(?P<side>lo|hi)-(?P<width>\d+(\.\d+)?)")  # as in AutoETS-lo-80
_BACKTEST_COLUMNS = ("cutoff", "step", "actual", "baseline")  # before "predictions" in Backtest.forecasts


@dataclass(frozen=True)
class SavedForecast:
    """Rows are sorted by `window`, which numbers each series' forecast from one cutoff, and then by time."""

    rows: pd.DataFrame  # series, time, window, step, and cutoff if the frame has one
    models: dict[str, pd.DataFrame]  # for those rows: predictions, and any of mean and the levels, such as "0.9"
    id_columns: list[str]
    time_column: str
    times: pd.Index  # of those rows, in their original type
    targets: list[str]  # the values of its target_name column

    @cached_property
    def _indices_by_series(self) -> dict[Any, np.ndarray]:
        return self.rows.groupby("series").indices

    def select_rows(self, names: Iterable[str]) -> pd.DataFrame:
        """Return the `rows` of these series. The cost does not grow with the others, which other partitions hold."""
        indices = [self._indices_by_series[name] for name in set(names) if name in self._indices_by_series]
        return self.rows.iloc[np.sort(np.concatenate([np.empty(0, dtype=np.int64), *indices]))]

    def list_steps(self, table: Table) -> pd.DataFrame:
        """List the table's steps, from the first that this forecast refers to: series, time, row, position, actual."""
        panel, labels, rows = table.panel, table.ids, np.arange(len(table.panel))
        if TARGET_NAME in labels and len(self.targets) == 1:
            rows, labels = rows[labels[TARGET_NAME] == self.targets[0]], labels.drop(columns=TARGET_NAME)
        # A forecast of the grand total has no id, so all series get one name.
        labels = labels if set(self.id_columns) - {TARGET_NAME} else labels.filter([TARGET_NAME])
        names = np.array(format_series_names(labels) or [""] * len(labels), dtype=object)
        positions = concatenate_ranges(np.zeros_like(rows), panel.lengths[rows])
        rows = np.repeat(rows, panel.lengths[rows])
        times = normalize_times(table.get_times_at(rows, positions))
        if str(times.dtype) != str(self.rows["time"].dtype):
            raise ValueError(
                "The times of the forecast and of the actuals differ in type, or only one has a time zone."
            )
        is_needed = times >= self.rows.get("cutoff", self.rows["time"]).min()
        rows, positions = rows[is_needed], positions[is_needed]
        values = panel.values[panel.offsets[rows] + positions]
        return pd.DataFrame(
            {"series": names[rows], "time": times[is_needed], "row": rows, "position": positions, "actual": values}
        )


def read_saved_forecast(forecast: Any, role: str, table_columns: Collection[Hashable] = ()) -> SavedForecast:
    """Read a frame, or a list with one for each cutoff.

    Args:
        role: the frame's name in errors, and the name of a model whose columns give none.
        table_columns: those of the actuals, which therefore are not models.
    """
    parts = [pd.DataFrame(to_pandas(part)) for part in (forecast if isinstance(forecast, list) else [forecast])]
    frame = pd.concat(parts or [pd.DataFrame()]).rename(columns=str)
    columns = [name for name in frame if not _is_row_number(frame[name])]
    labels, model_columns = _detect_layout(columns, role, set(map(str, table_columns)))
    time_column = next((name for name in reversed(labels) if name != TARGET_NAME), None)
    if time_column is None or frame.empty or not model_columns:
        raise ValueError(
            f"The {role} needs rows with a date and then 'predictions', as icf and Chronos-2 write them, "
            "or the columns of statsforecast or AutoGluon."
        )

    def describe_row(row: int) -> str:
        return f"Row {frame.index[row]} of the {role}"

    targets = frame[TARGET_NAME].unique().tolist() if TARGET_NAME in labels else []
    id_columns = [name for name in labels if name != time_column and (name != TARGET_NAME or len(targets) > 1)]
    times = parse_times(frame[time_column], None, describe_row)
    rows = pd.DataFrame({"series": format_series_names(frame[id_columns]) or "", "time": normalize_times(times)})
    origins = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    if (cutoff_column := "cutoff_" if "cutoff" in labels else "cutoff") in frame:
        origins = rows["cutoff"] = normalize_times(parse_times(frame[cutoff_column], None, describe_row))
    rows["window"] = rows.groupby(["series", origins]).ngroup()

    style = NumberFormat(delimiter=parts[0].attrs.get("delimiter"))
    models = {
        model: pd.DataFrame({name: parse_numbers(frame[source], style, describe_row) for name, source in names.items()})
        for model, names in model_columns.items()
    }
    _check_rows(rows, models, describe_row)
    order = rows.sort_values(["window", "time"]).index
    rows = rows.loc[order].reset_index(drop=True).assign(step=lambda rows: rows.groupby("window").cumcount() + 1)
    models = {model: values.loc[order].reset_index(drop=True) for model, values in models.items()}
    return SavedForecast(rows, models, id_columns, time_column, times[order], targets)


def find_quantile_levels(columns: Collection[str]) -> list[float]:
    return sorted(float(name) for name in columns if _is_level(name))


def normalize_times(times: pd.Index) -> pd.Index:
    """Convert to integers or to timestamps in microseconds, in UTC if they have a time zone."""
    times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    if not isinstance(times, pd.DatetimeIndex):
        return times.astype(np.int64)
    return (times.tz_convert("UTC") if times.tz else times).as_unit("us")


def _detect_layout(
    columns: list[str], default_model: str, table_columns: set[str]
) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Return the id and time columns, and for each model the source column of each of its values."""
    values = {str(float(name)): name for name in columns if _is_level(name)}
    values |= {name: name for name in ("predictions", "mean") if name in columns}
    if "predictions" in values or ("mean" in values and "ds" not in columns):
        labels = columns[: min(map(columns.index, values.values()))]
        if tuple(name.removesuffix("_") for name in labels[-4:]) == _BACKTEST_COLUMNS:
            labels = labels[:-4]
        # AutoGluon has no "predictions".
        return labels, {default_model: {"predictions": values.get("0.5", "mean")} | values}

    # statsforecast: id, time, in cross-validation the cutoff and the outcome, and then the models.
    label_count = columns.index("ds") + 1 if "ds" in columns else 2
    first_model = label_count + 2 * (columns[label_count : label_count + 1] == ["cutoff"])
    models: dict[str, dict[str, str]] = {}
    for name in columns[first_model:]:
        if match := _INTERVAL_COLUMN.fullmatch(name):
            level = 0.5 + float(match["width"]) / (200 if match["side"] == "hi" else -200)
            models.setdefault(match["model"], {})[str(round(level, 10))] = name
        elif name not in table_columns | {"y"}:
            models.setdefault(name, {})["predictions"] = name
    labels = [name for name in columns[:label_count] if name != "index"]  # from reset_index
    return labels, {model: names for model, names in models.items() if "predictions" in names}


def _check_rows(rows: pd.DataFrame, models: dict[str, pd.DataFrame], describe_row: Callable[[int], str]) -> None:
    is_invalid = rows.duplicated(["window", "time"]) | pd.concat([rows, *models.values()], axis=1).isna().any(axis=1)
    if is_invalid.any():
        raise ValueError(
            f"{describe_row(int(is_invalid.argmax()))} has an empty cell, or repeats a series and date. "
            "Correct or remove it."
        )


def _is_row_number(column: pd.Series) -> bool:
    """Whether `column` is the default index, as to_csv writes it."""
    return is_unnamed(column.name) and pd.to_numeric(column, errors="coerce").tolist() == list(range(len(column)))


def _is_level(name: str) -> bool:
    return bool(0 < pd.to_numeric(name, errors="coerce") < 1)
