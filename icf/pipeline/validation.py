"""The validate step: drop what cannot be forecast, mask implausible values, and tell the user about both."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from icf.core.distribution import Distribution
from icf.core.notes import emit_note
from icf.io.calendar import format_time
from icf.io.cells import format_list
from icf.io.table import Table
from icf.pipeline.catalog import Catalog
from icf.pipeline.launches import compute_ages, find_analogs
from icf.pipeline.reading import ReadContext
from icf.pipeline.request import ForecastRequest

MAX_LISTED = 5  # series or values that a note names
_LIKE_ADVICE = "For a new product, name the series it should resemble with --like ID,ID (like= in Python)."

# A stock-out is suspected after at least `_MIN_SALES` sales, where the last zeros are less likely than this.
_MAX_ZERO_RUN_PROBABILITY = 1e-3
_MIN_SALES = 8
_MAX_ZERO_SHARE = 0.5
_FADED_SHARE = 0.3  # of the usual sales; a product that fell below it before its zeros has faded out

_TREND_STEPS, _MIN_TREND_STEPS = 12, 5
_MIN_TREND_CORRELATION = 0.9
_NEAR_ZERO_SHARE = 0.1  # of the recent mean


def validate_table_request(
    table: Table, request: ForecastRequest, keep_outliers: bool, context: ReadContext
) -> tuple[Table, ForecastRequest]:
    table, request = _drop_empty_series(table, request, context)
    if len(request.targets):
        _warn_about_early_ends(table)
        _warn_about_like_scope(request)
        if table.options.availability is None:
            _warn_about_stock_outs(request)

    def describe_step(row: int, position: int) -> str:
        return f"on {format_time(table.get_times_at(np.array([row]), np.array([position]))[0])}"

    request = validate_request(request, keep_outliers, describe_step)
    return replace(table, panel=request.targets), request


def validate_request(
    request: ForecastRequest, keep_outliers: bool = False, describe_step: Callable[[int, int], str] | None = None
) -> ForecastRequest:
    """The part of the validation that needs no table. `describe_step` labels a row and position of the targets."""
    if request.align == "age" and not (request.example_catalog or request.like):
        emit_note("align='age' has no effect without examples.")
    if keep_outliers:
        return request
    targets = _mask_implausible_values(Catalog(request.targets, request.names), "series", describe_step).panel
    catalog, like_catalog = (
        each and _mask_implausible_values(each, "example") for each in (request.catalog, request.like_catalog)
    )
    return replace(request, targets=targets, catalog=catalog, like_catalog=like_catalog)


def _mask_implausible_values(
    catalog: Catalog, noun: str, describe_step: Callable[[int, int], str] | None = None
) -> Catalog:
    panel, indices = catalog.panel, catalog.implausible_indices
    if not indices.size:
        return catalog
    descriptions = []
    for index in indices[:MAX_LISTED].tolist():
        row = int(panel.get_series_indices(np.array([index]))[0])
        position = int(index - panel.offsets[row])
        step = describe_step(row, position) if describe_step else f"at position {position}"
        descriptions.append(f"{panel.values[index]:.15g} in {noun} {catalog.names[row]!r} {step}")
    remainder = f" and {len(indices) - MAX_LISTED:,} more" if len(indices) > MAX_LISTED else ""
    emit_note(
        f"Left out as implausible: {', '.join(descriptions)}{remainder}. "
        "To keep such values, pass --keep-outliers (keep_outliers=True in Python)."
    )
    values = panel.values.copy()
    values[indices] = np.nan
    return replace(catalog, panel=replace(panel, values=values))


def _drop_empty_series(table: Table, request: ForecastRequest, context: ReadContext) -> tuple[Table, ForecastRequest]:
    """A series without values stays if it has analogs or is discontinued."""
    is_dropped = ~(request.targets.has_values | request.is_discontinued)
    is_dropped &= np.array([name not in request.like for name in request.names], dtype=bool)
    if not is_dropped.any():
        return table, request
    was_empty = is_dropped.copy()
    for analogs in find_analogs(replace(request, like={})):
        is_dropped[analogs.rows] = False
    if (was_empty & ~is_dropped).any() and context.needs_plans:
        names = _list_series(request.names, was_empty & ~is_dropped)
        emit_note(f"Forecast from recent launches, since they have no values: {names}. {_LIKE_ADVICE}")
    if not is_dropped.any():
        return table, request
    names = _list_series(request.names, is_dropped, len(is_dropped))
    if is_dropped.all() and context.schema is None:
        raise ValueError(f"No series has any values: {names}. {_LIKE_ADVICE}")
    emit_note(f"Left out, since they have no values: {names}. {_LIKE_ADVICE}")
    rows = np.flatnonzero(~is_dropped)
    return table.take(rows), request.take(rows)


def _warn_about_early_ends(table: Table) -> None:
    panel = table.panel
    is_early = panel.has_values & (panel.ends <= panel.ends[panel.has_values].max(initial=-np.inf) - 1)
    if is_early.any() and table.source.roles.times:
        emit_note(
            "These series end before the others, and each is forecast from its own end: "
            f"{_list_series(table.names, is_early)}. If they sold nothing since, pass --missing zero; "
            "if they are no longer sold, pass --discontinued (missing= and discontinued= in Python)."
        )


def _warn_about_like_scope(request: ForecastRequest) -> None:
    """Where one list covers products of several ages in a table that holds others too, say which it covers."""
    has_like = np.array([name in request.like for name in request.names], dtype=bool)
    analogs = {tuple(names) for names in request.like.values()}
    if len(analogs) == 1 and len(np.unique(compute_ages(request.targets)[has_like])) > 1 and not has_like.all():
        emit_note(
            f"like applies to {_list_series(request.names, has_like)}. "
            "To choose the series, pass --like NEW=ID,ID (a dict in Python)."
        )


def _warn_about_stock_outs(request: ForecastRequest) -> None:
    panel = request.targets
    last_values = panel.values[panel.offsets + np.maximum(panel.observed_span[1] - 1, 0)]
    is_suspect = (last_values == 0) & ~request.is_discontinued
    is_suspect[is_suspect] = [_ends_in_improbable_zeros(panel[row]) for row in np.flatnonzero(is_suspect).tolist()]
    if is_suspect.any():
        emit_note(
            "These series sold steadily and end in an improbable run of zeros: "
            f"{_list_series(request.names, is_suspect)}. If they were out of stock, pass --availability; "
            "if they are no longer sold, pass --discontinued (availability= and discontinued= in Python)."
        )


def _ends_in_improbable_zeros(values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    sales = np.flatnonzero(values)
    if len(sales) < _MIN_SALES or values.min() < 0:
        return False
    run_length, pauses = len(values) - 1 - sales[-1], np.diff(sales) - 1
    zero_share = (pauses.sum() + 0.5) / (sales[-1] - sales[0] + 2)
    # Zeros that cluster, as on weekends or out of season, are improbable only beyond their longest earlier run.
    return bool(
        run_length > max(pauses.max(), 1)
        and zero_share <= _MAX_ZERO_SHARE
        and zero_share**run_length < _MAX_ZERO_RUN_PROBABILITY
        and np.median(values[sales[-_MIN_SALES:]]) >= _FADED_SHARE * np.median(values[sales])
    )


def warn_about_zero_floor(request: ForecastRequest, forecast: Distribution) -> None:
    """Name the series whose linear decline would pass zero within the horizon, but for the implicit floor."""
    panel = request.targets
    if request.lower is not None or not len(panel):
        return
    recent = panel.gather_windows(np.arange(len(panel)), panel.lengths - _TREND_STEPS, _TREND_STEPS)
    is_held = (request.floors == 0) & ~request.is_discontinued & (recent[:, -1] < np.fmax.reduce(recent, 1))
    is_held &= forecast.quantiles[..., 0].min(1) <= _NEAR_ZERO_SHARE * np.fmax.reduce(recent, 1)
    is_held[is_held] = _extrapolates_below_zero(recent[is_held], request.horizon)
    if is_held.any():
        emit_note(
            f"These series are falling, and their forecasts are held at zero: {_list_series(request.names, is_held)}. "
            "If they can be negative, pass a negative --lower; if not, pass --lower 0 (lower= in Python)."
        )


def _extrapolates_below_zero(windows: np.ndarray, horizon: int) -> np.ndarray:
    """A decline that is closer to exponential than to linear approaches zero without passing it."""
    steps = np.where(np.isnan(windows), np.nan, np.arange(1 - windows.shape[1], 1))
    slopes, correlations = _fit_lines(steps, windows)
    log_correlations = _fit_lines(steps, np.log(np.maximum(windows, 1e-2 * np.nanmean(windows, 1, keepdims=True))))[1]
    last_values = np.nanmean(windows, 1) + slopes * (horizon - np.nanmean(steps, 1))
    is_linear = (correlations <= -_MIN_TREND_CORRELATION) & (correlations <= log_correlations)
    return is_linear & (last_values < 0) & (np.isfinite(windows).sum(1) >= _MIN_TREND_STEPS)


def _fit_lines(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's least-squares slope and Pearson correlation, ignoring NaN."""
    x, y = (values - np.nanmean(values, 1, keepdims=True) for values in (x, y))
    xx, xy, yy = (np.nansum(product, 1) for product in (x * x, x * y, y * y))
    return xy / xx, xy / np.sqrt(xx * yy + 1e-300)


def _list_series(names: Sequence[str], mask: np.ndarray, max_count: int = MAX_LISTED) -> str:
    return format_list([names[row] for row in np.flatnonzero(mask)], max_count)
