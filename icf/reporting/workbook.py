"""Excel workbooks: a forecast's sheets, any other table as one sheet, and reading a forecast back."""

import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache
from io import BytesIO
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xlsxwriter
from python_calamine import CalamineWorkbook
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from icf.reporting import formatting
from icf.reporting.summary import ForecastResults, ForecastSummary

MAX_ROWS = 1_048_575  # below the header
MAX_CELL_LENGTH = 32_767  # in UTF-16 code units
MAX_EXACT_NUMBER = 10**15  # Excel keeps 15 digits
EXCEL_EPOCH = pd.Timestamp("1899-12-30").as_unit("us")
MIN_DATE = pd.Timestamp("1900-03-01")  # Excel has no dates before 1900, and counts a 29 February 1900
FORECAST_SHEET = "Forecast"
# A hidden row: the format version, and then the names that the Forecast sheet's columns have in `predict_df`.
METADATA_SHEET, FORMAT_VERSION = "icf", "icf-forecast 1"


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise ValueError(f"A workbook holds at most {MAX_ROWS:,} rows. Write .csv or .parquet.")


def write_workbook(results: ForecastResults, path: Path) -> None:
    check_row_count(results.forecast.mean.size)
    summary, lengths = ForecastSummary(results), results.table.panel.lengths
    decimals = summary.rows["decimals"].to_numpy()[summary.total_count :]
    max_history = bisect_right(range(1, lengths.max() + 1), MAX_ROWS, key=lambda n: np.minimum(lengths, n).sum())
    notes = [f"History holds each series' last {max_history:,} steps: a sheet has no room for more."]
    forecast = results.table.build_forecast_frame(results.forecast)
    with _create_workbook(path) as writer:
        _add_summary(writer, summary, notes if max_history < lengths.max() else [])
        writer.add_sheet(FORECAST_SHEET, forecast, decimals.repeat(summary.horizon))
        _add_totals(writer, summary)
        _add_history(writer, summary, max_history, decimals)
        writer.add_metadata(forecast)


def write_sheet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    """Write the partitions of any table as a workbook of one sheet."""
    partitions, row_count = [], 0
    for partition in frames:
        partitions.append(partition)
        check_row_count(row_count := row_count + len(partition))
    frame = pd.concat(partitions, ignore_index=True)
    is_forecast = "predictions" in frame and "actual" not in frame
    with _create_workbook(path) as writer:
        writer.add_sheet(FORECAST_SHEET if is_forecast else "Results", frame, formatting.choose_row_decimals(frame))
        if is_forecast:
            writer.add_metadata(frame)


def read_forecast(path: Path) -> pd.DataFrame | None:
    """The Forecast sheet under `predict_df`'s column names; None for a workbook that icf did not write."""
    with CalamineWorkbook.from_path(path) as workbook:
        if not {METADATA_SHEET, FORECAST_SHEET} <= set(workbook.sheet_names):
            return None
        metadata, cells = _read_cells(workbook, METADATA_SHEET), _read_cells(workbook, FORECAST_SHEET)
    version, *names = metadata.iloc[0]
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has the format {version!r}. Upgrade icf to read it.")
    headers = [formatting.format_header(name) for name in names]
    if cells.iloc[:1, : len(names)].to_numpy().tolist() != [headers]:
        raise ValueError(f"The {FORECAST_SHEET} sheet of {path} must begin with the columns {', '.join(headers)}.")
    rows = cells.iloc[1:, : len(names)].set_axis(names, axis=1).reset_index(drop=True)
    return rows.mask(rows == "").infer_objects()


def _read_cells(workbook: CalamineWorkbook, sheet_name: str) -> pd.DataFrame:
    def convert_cell(cell: Any) -> Any:
        # Excel stores integer ids as floats, and calamine returns midnight as a date.
        if isinstance(cell, float) and cell.is_integer():
            return int(cell)
        return pd.Timestamp(cell) if isinstance(cell, date) else cell

    rows = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False).to_python(skip_empty_area=False)
    return pd.DataFrame([list(map(convert_cell, row)) for row in rows], dtype=object)


def _add_summary(writer: WorkbookWriter, summary: ForecastSummary, notes: list[str]) -> None:
    rows, levels = summary.rows, summary.results.forecast.levels
    columns = {"Level": _get_level_names(summary), "Name": rows["name"]}
    for kind, note, mask in (("Total", " (sum of means)", rows["is_additive"]), ("Average", "", ~rows["is_additive"])):
        columns[kind + note] = rows["value"].where(mask)
        for bound, level in zip(("low", "high"), levels[:1] + levels[-1:], strict=False):
            columns[f"{kind}, {formatting.format_quantile_name(level)}"] = rows[bound].where(mask)
    is_partly_compared = rows["is_partly_compared"] | ((summary.lag or 0) < summary.horizon)
    columns |= {
        "Part of the total that is compared": rows["compared"].where(is_partly_compared & rows["previous"].notna()),
        str(summary.comparison_name): rows["previous"],
        "Change": rows["change"],
        "Past error (WAPE)": rows["wape"],
        "Needs attention": rows["flags"].map(". ".join).replace("", None),
    }
    paragraphs = [*summary.headlines, summary.verdict, summary.plan_description, *summary.notes, *notes]
    preface = [f"Forecast: {summary.results.title}", summary.subtitle, *filter(None, paragraphs)]
    frame = pd.DataFrame(columns).dropna(axis=1, how="all")
    writer.add_sheet("Summary", frame, rows["decimals"].to_numpy(), list(frame), preface)


def _add_totals(writer: WorkbookWriter, summary: ForecastSummary) -> None:
    # Where nothing is summed, the sheet holds the series.
    indices, horizon = np.arange(summary.total_count or len(summary.rows)), summary.horizon
    rows, quantiles = summary.rows.iloc[indices.repeat(horizon)], summary.quantiles[0][indices]
    quantile_names = ["Median", *map(formatting.format_quantile_name, summary.results.forecast.levels)]
    times = summary.get_times(summary.longest_member[indices], np.zeros_like(indices))
    columns = [
        ("Level", _get_level_names(summary)[indices].repeat(horizon)),
        ("Name", rows["name"].to_numpy()),
        (formatting.format_header(summary.table.time_column), times),
        ("Total (sum of means)" if rows["is_additive"].all() else "Mean", summary.mean[indices].ravel()),
        *((name, quantiles[..., index].ravel()) for index, name in enumerate(quantile_names)),
        (str(summary.comparison_name), summary.get_previous_values(summary.history, summary.lag)[indices].ravel()),
    ]
    frame = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1).dropna(axis=1, how="all")
    writer.add_sheet("Totals", frame, rows["decimals"].to_numpy(), list(frame))


def _add_history(writer: WorkbookWriter, summary: ForecastSummary, max_history: int, decimals: np.ndarray) -> None:
    table, history = summary.table, summary.table.panel.tail(max_history)
    series = np.arange(len(history)).repeat(history.lengths)
    positions = np.arange(len(series)) - (history.offsets + history.lengths - table.panel.lengths)[series]
    times = pd.Series(table.get_times_at(series, positions), name=table.time_column)
    ids, values = table.ids.take(series).reset_index(drop=True), pd.Series(history.values, name="value")
    writer.add_sheet("History", pd.concat([ids, times, values], axis=1), decimals[series])


def _get_level_names(summary: ForecastSummary) -> np.ndarray:
    return np.array([level.name for level in summary.levels], dtype=object)[summary.rows["level"]]


@contextmanager
def _create_workbook(path: Path) -> Iterator[WorkbookWriter]:
    # After a failure, XlsxWriter would leave its temporary files, which hold the user's data, behind.
    with tempfile.TemporaryDirectory(prefix="icf-") as directory:
        workbook = xlsxwriter.Workbook(buffer := BytesIO(), {"constant_memory": True, "tmpdir": directory})
        yield WorkbookWriter(workbook)
        try:
            workbook.close()
        except FileCreateError as error:
            raise OSError(f"Cannot write {path.name}: {error}") from None
    path.write_bytes(buffer.getbuffer())


class WorkbookWriter:
    """Writes frames as worksheets: dates as dates, numbers rounded only for display, and text never as a formula."""

    def __init__(self, workbook: xlsxwriter.Workbook) -> None:
        self.workbook = workbook
        self.get_format = cache(lambda **properties: workbook.add_format(properties))

    def add_sheet(
        self,
        name: str,
        frame: pd.DataFrame,
        row_decimals: np.ndarray,
        headers: Sequence[str] | None = None,
        preface: Sequence[str] = (),
    ) -> None:
        """`preface` is a title and paragraphs to put above the table."""
        header_row = len(preface) + bool(preface)
        check_row_count(header_row + len(frame))
        sheet, headers = self.workbook.add_worksheet(name), headers or list(map(formatting.format_header, frame))
        columns = [self._convert_column(column, row_decimals) for _, column in frame.items()]
        widths = [
            min(max(width, min(len(text), 14) + 2) + 2, 60) for (*_, width), text in zip(columns, headers, strict=True)
        ]
        for index, width in enumerate(widths):
            sheet.set_column(index, index, width)
        self._write_preface(sheet, preface, widths)

        sheet.set_row(header_row, 32 if max(map(len, headers)) > 14 else 18)
        for index, (text, dtype) in enumerate(zip(headers, frame.dtypes, strict=True)):
            # The indent clears the filter button.
            alignment = {"align": "right", "indent": 2} if dtype.kind == "f" else {}
            header_format = self.get_format(bold=True, text_wrap=True, bg_color="#E3EFFA", bottom=1, **alignment)
            _write_text(sheet, header_row, index, text, header_format)
        for row in range(len(frame)):
            for index, (values, formats, _) in enumerate(columns):
                if isinstance(value := values[row], str):
                    _write_text(sheet, header_row + 1 + row, index, value)
                elif value is not None:
                    sheet.write_number(header_row + 1 + row, index, value, formats[row])
        sheet.autofilter(header_row, 0, header_row + len(frame), len(headers) - 1)
        sheet.repeat_rows(header_row)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)
        if not preface:
            sheet.freeze_panes(1, 0)

    def add_metadata(self, forecast: pd.DataFrame) -> None:
        sheet = self.workbook.add_worksheet(METADATA_SHEET)
        sheet.hide()
        for index, text in enumerate([FORMAT_VERSION, *map(str, forecast)]):
            _write_text(sheet, 0, index, text)

    def _write_preface(self, sheet: Worksheet, preface: Sequence[str], widths: list[int]) -> None:
        last_column = min(int(np.searchsorted(np.cumsum(widths), 90)), len(widths) - 1)
        title_format = self.get_format(bold=True, font_size=14)
        for row, text in enumerate(preface):
            cell_format = self.get_format(text_wrap=True, valign="top") if row else title_format
            sheet.set_row(row, 16 * (len(text) // sum(widths[: last_column + 1]) + 1) if row else 22)
            sheet.merge_range(row, 0, row, last_column, "", cell_format)
            _write_text(sheet, row, 0, text, cell_format)

    def _convert_column(self, column: pd.Series, row_decimals: np.ndarray) -> tuple[list[Any], list[Any], int]:
        """Return the values as text, numbers or None, their formats, and the width in characters."""
        if column.dtype.kind == "M" and column.dt.tz is None and column.min() >= MIN_DATE:
            has_time = bool((column != column.dt.normalize()).any())
            time_format = " hh:mm:ss" if column.dt.second.any() else " hh:mm" * has_time
            days = (column.dt.as_unit("us") - EXCEL_EPOCH) / pd.Timedelta(days=1)
            date_format = self.get_format(num_format=f"yyyy-mm-dd{time_format}", align="left")
            return formatting.to_nullable_list(days.to_numpy()), [date_format] * len(column), 10 + len(time_format)
        if column.dtype.kind == "f":
            numbers = column.to_numpy(float, na_value=np.nan)
            if formatting.is_percentage_column(column.name):
                return formatting.to_nullable_list(numbers), [self.get_format(num_format="0.0%")] * len(column), 8
            decimals = formatting.choose_column_decimals(column, row_decimals)
            distinct, codes = np.unique(decimals, return_inverse=True)
            formats = np.array([self.get_format(num_format=_get_number_format(each)) for each in distinct], object)
            digits = np.log10(np.nan_to_num(np.abs(numbers), posinf=0) + 1)
            width = (4 / 3 * digits + np.minimum(decimals, formatting.MAX_DECIMALS) + 3).max(initial=0)
            return formatting.to_nullable_list(numbers), formats[codes].tolist(), int(width)
        # Times with a zone, periods and long integers are text too: Excel would lose part of them.
        column = column.astype(str) if column.dtype.kind == "M" else column
        values = [None if pd.isna(value) else value if _is_exact(value) else str(value) for value in column.tolist()]
        return values, [None] * len(column), max((len(str(value)) for value in set(values)), default=0)


def _write_text(sheet: Worksheet, row: int, column: int, text: str, cell_format: Any = None) -> None:
    # XlsxWriter would truncate longer text without raising.
    if (length := len(text.encode("utf-16-le", "replace")) // 2) > MAX_CELL_LENGTH:
        raise ValueError(
            f"A workbook cell holds at most {MAX_CELL_LENGTH:,} characters, but the text that begins {text[:20]!r} has "
            f"{length:,}. Shorten it, or write .csv or .parquet."
        )
    sheet.write_string(row, column, text, cell_format)


def _is_exact(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < MAX_EXACT_NUMBER


def _get_number_format(decimals: int) -> str:
    return "0.0000E+00" if decimals > formatting.MAX_DECIMALS else "#,##0" + f".{'0' * decimals}" * bool(decimals)
