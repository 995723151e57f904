"""The read step: a caller's frames or arrays become a forecast request."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from icf.core.notes import emit_note
from icf.core.options import ForecastOptions, Like, ReadOptions, check_horizon
from icf.core.panel import Panel, concatenate_ranges
from icf.covariates.columns import attach_covariates, warn_about_unseen_values
from icf.covariates.events import COUNTRY_CODE
from icf.io.arrays import concatenate_example_pairs, read_arrays, read_season
from icf.io.calendar import Calendar, parse_calendar
from icf.io.cells import TARGET_NAME, format_list, format_series_names, normalize_name
from icf.io.future_covariates import read_future_covariates
from icf.io.options import TableOptions, TableSchema
from icf.io.reshape import to_long_rows, to_pandas
from icf.io.table import Table
from icf.pipeline.catalog import Catalog
from icf.pipeline.demand import read_flagged_table
from icf.pipeline.launches import MAX_NEW_AGE, compute_ages
from icf.pipeline.request import ForecastRequest

_CATALOG_HORIZON = 2  # a catalog is never forecast; two future steps show the length of a step


@dataclass(frozen=True)
class ReadContext:
    """Settings that a method or command chooses, as opposed to its user."""

    needs_plans: bool = True  # if False, `future_df` only names the known covariates
    key_columns: Sequence[Hashable] = ()  # static columns for `Table.keys`, besides the hierarchy
    keep_keys: bool = False  # every other static column is a key too
    empty_end: Literal["history", "future"] = "history"  # the meaning of last dates that are empty in every series
    # Where the frame is a partition, these describe the whole table.
    schema: TableSchema | None = None
    calendar: Calendar | None = None
    like_catalog: Catalog | None = None


DEFAULT_CONTEXT = ReadContext()


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def read_array_request(history: Any, horizon: int, options: ForecastOptions) -> ForecastRequest:
    check_horizon(horizon)
    examples, targets = options.examples, read_arrays(history, options.season, "History")
    if not len(targets):
        raise ValueError("The history is empty.")
    if not targets.has_values.all():
        raise ValueError(f"History {targets.has_values.argmin()} has no values. Remove it.")
    request = ForecastRequest(targets, Catalog.from_panel(targets).names, horizon, align=options.align)
    if examples is None or isinstance(examples, str):
        return replace(request, targets_are_examples=_is_auto(examples))
    if not isinstance(examples, Catalog):
        return replace(request, catalog=read_array_catalog(examples, options))
    seasons = examples.panel.seasons if options.season is None else targets.seasons
    ends = np.full(len(targets), examples.panel.ends.max() if len(examples.panel) else 0.0)
    return replace(request, targets=replace(targets, ends=ends, seasons=seasons), catalog=examples)


def read_array_catalog(examples: Any, options: ForecastOptions) -> Catalog:
    return Catalog.from_panel(read_arrays(concatenate_example_pairs(examples), options.season, "Example"))


def read_request(
    df: Any, horizon: int, read_options: ReadOptions, options: ForecastOptions, context: ReadContext
) -> tuple[Table, ForecastRequest]:
    check_horizon(horizon)
    frame = to_pandas(df)
    table_options = build_table_options(frame, read_options, options, context)
    catalog, calendar = _read_examples(options, table_options, context.calendar)
    if is_frame(options.examples) and _has_column(to_pandas(options.examples), read_options.availability):
        table_options = _drop_absent_availability(frame, table_options)
    flag_column = get_flag_column(frame, options.discontinued, table_options)
    table, is_discontinued = read_flagged_table(frame, table_options, calendar, flag_column)
    _check_catalog(catalog, table, options.group_column)

    if flag_column is None:
        is_discontinued = _find_discontinued(table, options.discontinued, context)
    if is_discontinued.any():
        table = table.extend_series(np.flatnonzero(is_discontinued))
    like = _assign_like(options.like, table, is_discontinued, context)
    table = _mask_steps_before_launch(table, like)
    table = _attach_plans(table, horizon, options, context, is_discontinued, catalog)
    return table, ForecastRequest(
        targets=table.panel,
        names=table.names,
        horizon=horizon,
        catalog=catalog,
        targets_are_examples=catalog is None and _is_auto(options.examples),
        groups=table.groups,
        align=options.align,
        like=like,
        like_catalog=context.like_catalog,
        discontinued=frozenset(table.names[row] for row in np.flatnonzero(is_discontinued)),
    )


def read_catalog(
    df: Any, read_options: ReadOptions, options: ForecastOptions, context: ReadContext = DEFAULT_CONTEXT
) -> tuple[Table, Catalog]:
    """Read series that serve as examples only. `options.future_df` only names the known covariates."""
    frame = to_pandas(df)
    table_options = build_table_options(frame, read_options, options, context)
    flag_column = get_flag_column(frame, options.discontinued, table_options)
    table, _ = read_flagged_table(frame, table_options, context.calendar, flag_column)
    table = _attach_covariates(table, _CATALOG_HORIZON, pd.DataFrame(), options)
    return table, Catalog.from_table(table)


def read_alternative_plan(table: Table, request: ForecastRequest, future_df: Any) -> Panel:
    """Return the request's targets with other future values in the same known covariates."""
    covariates = request.targets.covariates
    plan = _read_plan(table, request.horizon, future_df, request.is_discontinued)
    expected = set(map(normalize_name, table.options.planned)) & set(map(normalize_name, table.covariates))
    if covariates is None or not expected:
        raise ValueError("The plans have no column of values, such as a price, that the table has too.")
    if set(map(normalize_name, plan)) != expected:
        raise ValueError(f"Every plan needs the same columns as the first: {list(table.options.planned)}.")
    panel = attach_covariates(table, request.horizon, plan, [], None)
    assert panel.covariates
    warn_about_unseen_values(panel, request.catalog.panel if request.catalog else None, list(map(str, plan)))
    columns = {**covariates.columns, **panel.covariates.select_columns("known")}
    return replace(request.targets, covariates=replace(covariates, columns=columns))


def build_table_options(
    frame: pd.DataFrame, read_options: ReadOptions, options: ForecastOptions, context: ReadContext = DEFAULT_CONTEXT
) -> TableOptions:
    covariates: Any = [*_to_list(options.covariates), *_to_list(options.known)]
    if isinstance(options.holidays, str) and options.holidays in frame:
        covariates.append(options.holidays)
    if absent := [name for name in covariates if name != "all" and not _has_column(frame, name)]:
        raise ValueError(f"There is no column {absent[0]!r} for covariates. Choose from {format_list(frame.columns)}.")
    planned = [] if options.future_df is None else _get_plan_columns(options.future_df)
    uses_all = options.future_df is not None or ("all" in covariates and "all" not in frame)
    return TableOptions(
        **{option.name: getattr(read_options, option.name) for option in fields(ReadOptions)},
        group_column=options.group_column,
        covariates="all" if uses_all else list(dict.fromkeys(covariates)),
        planned=planned,
        hierarchy=list(dict.fromkeys([*_to_list(options.hierarchy), *context.key_columns])),
        keep_keys=context.keep_keys,
        empty_end=context.empty_end,
        schema=context.schema,
    )


def _get_plan_columns(future_df: Any) -> list[Hashable]:
    if not is_frame(future_df) or not len(future_df.columns):
        raise ValueError("future_df must be a frame with a column of dates and a column for each known covariate.")
    return list(future_df.columns)


def _read_examples(
    options: ForecastOptions, table_options: TableOptions, calendar: Calendar | None
) -> tuple[Catalog | None, Calendar | None]:
    """Return the explicit examples, if any, and the calendar that the targets are expected to follow."""
    examples = options.examples
    if isinstance(examples, Catalog):
        return examples, calendar or (parse_calendar(examples.grid) if examples.grid else None)
    if isinstance(examples, str | None):
        return None, calendar
    if not is_frame(examples):
        raise ValueError("examples must be 'auto', None, a frame or a Catalog. For arrays, use predict.")

    # The examples may lack any of the targets' extra columns.
    frame, covariates, holidays = to_pandas(examples), table_options.covariates, options.holidays
    table_options = replace(
        _drop_absent_availability(frame, table_options),
        covariates="all" if covariates == "all" else [name for name in covariates if _has_column(frame, name)],
        planned=[name for name in table_options.planned if _has_column(frame, name)],
        hierarchy=(),
        schema=None,
        empty_end="history",
    )
    if isinstance(holidays, str) and holidays not in frame and not COUNTRY_CODE.fullmatch(holidays):
        options = replace(options, holidays=None)
    try:
        table, _ = read_flagged_table(
            frame, table_options, None, get_flag_column(frame, options.discontinued, table_options)
        )
        table = _attach_covariates(table, _CATALOG_HORIZON, pd.DataFrame(), options)
    except ValueError as error:
        raise ValueError(f"In the examples: {error}") from None
    return Catalog.from_table(table), table.calendar


def _drop_absent_availability(frame: pd.DataFrame, options: TableOptions) -> TableOptions:
    return options if _has_column(frame, options.availability) else replace(options, availability=None)


def _check_catalog(catalog: Catalog | None, table: Table, group_column: str | None) -> None:
    if catalog and catalog.grid != table.calendar.grid:
        raise ValueError(
            "The examples are not dated at the frequency of the series to forecast. Resample them, or pass --freq."
        )
    if catalog and group_column and catalog.groups is None:
        raise ValueError(f"The catalog has no groups. Encode it again with group_column={group_column!r}.")


def get_flag_column(frame: pd.DataFrame, discontinued: Any, options: TableOptions | None = None) -> str | None:
    """Return the column that `discontinued` names. With `options`, a column that is a series is taken for its id."""
    names = _to_list(discontinued)
    if len(names) != 1 or not isinstance(names[0], str) or not _has_column(frame, names[0]):
        return None
    # A table that cannot be read with the column in it reports its error later, when it is read without.
    with suppress(ValueError):
        roles = to_long_rows(frame, options).roles if options else None
        if roles and not roles.ids and normalize_name(names[0]) in map(normalize_name, roles.targets):
            return None
    return names[0]


def _find_discontinued(table: Table, discontinued: Any, context: ReadContext) -> np.ndarray:
    """An id without the target's name covers all of that series' targets."""
    ids = set(format_ids(discontinued))
    if not ids:
        return np.zeros(len(table.panel), dtype=bool)
    item_names = format_series_names(table.ids.drop(columns=TARGET_NAME, errors="ignore")) or table.names
    if (unknown := ids - {*table.names, *item_names}) and context.schema is None:
        raise ValueError(
            f"discontinued names {format_list(sorted(unknown))}, but the table has no such series or column."
        )
    return np.array([not ids.isdisjoint(names) for names in zip(table.names, item_names, strict=True)], dtype=bool)


def _assign_like(like: Like, table: Table, is_discontinued: np.ndarray, context: ReadContext) -> dict[str, list[str]]:
    """Map target names to the names of their analogs. A list applies to the new products, or else to the youngest."""
    if isinstance(like, Mapping):
        assigned = {_format_id(name): format_ids(analogs) for name, analogs in like.items()}
        if (unknown := assigned.keys() - set(table.names)) and context.schema is None:
            raise ValueError(
                f"like is given for {format_list(sorted(unknown))}, but the table has no such series. "
                "For a planned launch, add a row with the last date before it and no value."
            )
        return {name: analogs for name, analogs in assigned.items() if analogs}
    if not (analogs := format_ids(like)):
        return {}
    ages = compute_ages(table.panel)
    is_candidate = ~(np.isin(table.names, analogs) | is_discontinued)
    max_age = MAX_NEW_AGE
    # A partition cannot tell which series is the youngest of the whole table.
    if context.schema is None:
        if not is_candidate.any():
            raise ValueError(
                "like names every series of the table, so it applies to none. "
                "For a planned launch, add a row with the last date before it and no value."
            )
        max_age = max(max_age, ages[is_candidate].min())
    return {table.names[row]: analogs for row in np.flatnonzero(is_candidate & (ages <= max_age))}


def _mask_steps_before_launch(table: Table, like: Mapping[str, Sequence[str]]) -> Table:
    """A new product's zeros before its first sale are not demand."""
    if not like:
        return table
    panel, rows = table.panel, np.flatnonzero([name in like for name in table.names])
    values = panel.values.copy()
    values[concatenate_ranges(panel.offsets[rows], (panel.lengths - compute_ages(panel))[rows])] = np.nan
    return replace(table, panel=replace(panel, values=values))


def _attach_plans(
    table: Table,
    horizon: int,
    options: ForecastOptions,
    context: ReadContext,
    is_discontinued: np.ndarray,
    catalog: Catalog | None,
) -> Table:
    future_df = options.future_df if context.needs_plans else None
    plan = pd.DataFrame()
    if future_df is not None or table.covariates.shape[1]:
        plan = _read_plan(table, horizon, future_df, is_discontinued)
    names = list(map(str, plan))
    if names and future_df is None:
        emit_note(f"The last dates hold plans and no values, so these are known ahead: {format_list(names)}.")
    table = _attach_covariates(table, horizon, plan, options)
    warn_about_unseen_values(table.panel, catalog.panel if catalog else None, names)
    return table


def _read_plan(table: Table, horizon: int, future_df: Any, is_discontinued: np.ndarray) -> pd.DataFrame:
    if future_df is not None:
        _get_plan_columns(future_df)
        # The forecast is of demand, so a plan's copy of a flag column has no part in it.
        flag_columns = [name for name in table.source.roles.covariates if name not in table.covariates]
        future_df = to_pandas(future_df).drop(columns=flag_columns, errors="ignore")
    return read_future_covariates(table, future_df, horizon, is_discontinued)


def _attach_covariates(table: Table, horizon: int, plan: pd.DataFrame, options: ForecastOptions) -> Table:
    known = [*_to_list(options.known), *table.options.planned]
    panel = attach_covariates(table, horizon, plan, known, options.holidays)
    if options.season is not None:
        panel = replace(panel, seasons=read_season(options.season))
    return replace(table, panel=panel)


def _has_column(frame: pd.DataFrame, name: Any) -> bool:
    return name is not None and normalize_name(name) in map(normalize_name, frame.columns)


def _to_list(values: Any) -> list[Any]:
    return [] if values is None else list(values) if pd.api.types.is_list_like(values) else [values]


def _format_id(series_id: Any) -> str:
    """An id in several columns is a tuple, or its parts joined by slashes."""
    return "/".join(map(str, _to_list(series_id)))


def format_ids(series_ids: Any) -> list[str]:
    return [_format_id(series_id) for series_id in _to_list(series_ids)]


def _is_auto(examples: str | None) -> bool:
    if examples not in ("auto", None):
        raise ValueError(f"examples must be 'auto', None or related series, not {examples!r}.")
    return examples == "auto"


def convert_to_input_type(forecast: pd.DataFrame, df: Any) -> Any:
    """Return a polars frame, with the input's types for ids and dates, if `df` is one."""
    if not type(df).__module__.startswith("polars"):
        return forecast
    import polars

    periods = [name for name, dtype in forecast.dtypes.items() if isinstance(dtype, pd.PeriodDtype)]
    frame = polars.from_pandas(forecast.astype(dict.fromkeys(periods, str)))
    labels = frame.columns[: frame.columns.index("predictions")]
    return frame.cast({name: df.schema[name] for name in labels if df.schema.get(name) in (polars.Date, polars.Enum)})
