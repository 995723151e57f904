"""Scoring saved forecasts against the actuals that have arrived since."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from icf.core.options import (
    ID,
    MAX_HORIZON,
    TARGET,
    TIME,
    Aggregate,
    Columns,
    DecimalMark,
    ForecastOptions,
    Missing,
    OutputOptions,
    ReadOptions,
    Totals,
)
from icf.core.panel import concatenate_ranges
from icf.evaluation.accuracy import (
    compute_accuracy,
    compute_calibration,
    compute_quantile_losses,
    format_bias,
    format_calibration,
    format_comparison,
    format_count,
    format_percent,
    format_table,
)
from icf.evaluation.saved_forecast import STEP_KEY, SavedForecast, find_quantile_levels, read_saved_forecast
from icf.io.calendar import Calendar, IntegerCalendar, PeriodCalendar, calendar_from_freq, find_calendar
from icf.io.cells import TARGET_NAME
from icf.io.reshape import to_pandas
from icf.io.table import Table
from icf.pipeline.demand import read_demand_table
from icf.pipeline.reading import ReadContext, build_table_options
from icf.simulation.hierarchy import get_series_keys
from icf.simulation.paths import get_group_span_lengths, get_span_lengths


@dataclass(frozen=True, repr=False, eq=False)
class Score:
    """`by_series`, `by_step` and `forecasts` describe the first model, with a column for each other one."""

    answer: str
    scores: pd.DataFrame  # a row for each model: wape, bias, and with the quantiles for them coverage and wql
    calibration: pd.DataFrame  # a row for each level, and for each model if there are several
    by_series: pd.DataFrame
    by_step: pd.DataFrame
    forecasts: pd.DataFrame  # the rows that were scored, with their `actual`
    actuals: Table  # of a partitioned table, the last partition
    over: int | str

    def __repr__(self) -> str:
        calibration = [format_calibration(self.calibration, self.over)] if len(self.calibration) else []
        return "\n\n".join([self.answer, format_table(self.scores), *calibration])


def score(
    forecast: Any,
    actuals: Any,
    against: Any = None,
    *,
    over: int | str | None = None,
    quantile_levels: Sequence[float] | None = None,
    id_column: Columns = ID,
    timestamp_column: Columns = TIME,
    target: Columns = TARGET,
    freq: str | None = None,
    missing: Missing | None = None,
    aggregate: Aggregate | None = None,
    totals: Totals | None = None,
    decimal: DecimalMark | None = None,
    day_first: bool | None = None,
    availability: str | None = None,
) -> Score:
    """Score a forecast of icf, statsforecast, AutoGluon or Chronos-2 wherever its outcome is known.

    Args:
        actuals: a table as `predict_df` reads it. The arguments from `id_column` on say how.
        against: another forecast. All models are then scored on the rows that they share.
        over: score totals of so many steps. A static column of `actuals` gives each series' own number.
            By default each row is one step, and rows that look like totals are refused.
        quantile_levels: which of the forecast's levels to score. By default, all.
    """
    read_options, frame = ReadOptions.from_arguments(locals()), to_pandas(actuals)
    forecasts = read_forecasts(forecast, against, frame.columns)
    read_options = infer_read_options(forecasts[0], frame.columns, read_options)
    table = _read_actuals(frame, read_options, forecasts[0] if over in (None, 1) else None)
    return score_tables(forecasts, [table], over, quantile_levels)


def read_forecasts(forecast: Any, against: Any, table_columns: Collection[Hashable]) -> list[SavedForecast]:
    others = [] if against is None else [read_saved_forecast(against, "other", table_columns)]
    return [read_saved_forecast(forecast, "forecast", table_columns), *others]


def infer_read_options(saved: SavedForecast, table_columns: Collection[Hashable], options: ReadOptions) -> ReadOptions:
    """Set the column options that are at their defaults to the forecast's columns, where the actuals have those."""
    ids = [name for name in saved.id_columns if name != TARGET_NAME]
    defaults = ReadOptions()
    for option, names in {"id_column": ids, "timestamp_column": [saved.time_column], "target": saved.targets}.items():
        if names and set(names) <= set(table_columns) and getattr(options, option) == getattr(defaults, option):
            changes: dict[str, Any] = {option: names}
            options = replace(options, **changes)
    return options


def score_tables(
    forecasts: Sequence[SavedForecast],
    tables: Iterable[Table],
    over: int | str | None = None,
    quantile_levels: Sequence[float] | None = None,
) -> Score:
    """Score against the partitions of one table. Only the outcomes since the forecasts' first dates are kept."""
    assumes_single_steps, over = over is None, 1 if over is None else over
    steps: list[list[pd.DataFrame]] = [[] for _ in forecasts]
    for table in tables:
        for saved, parts in zip(forecasts, steps, strict=True):
            rows = saved.list_steps(table)
            forecast_names = saved.select_rows(rows["series"].unique())["series"].unique()
            forecast_rows = rows["row"][rows["series"].isin(forecast_names)]
            is_unused = ~np.isin(np.arange(len(table.panel)), forecast_rows)
            lengths = get_span_lengths(get_series_keys(table), over, MAX_HORIZON, is_unused)
            parts.append(rows[[*STEP_KEY, "actual"]].assign(length=lengths[rows["row"]]))

    models: dict[str, pd.DataFrame] = {}
    for saved, parts in zip(forecasts, steps, strict=True):
        outcomes = _sum_outcomes(pd.concat(parts, ignore_index=True))
        if table.options.missing == "zero" and not isinstance(over, str):
            outcomes = _fill_absent_outcomes(outcomes, saved, over)
        for name, frame in _attach_outcomes(saved, outcomes, table.calendar).items():
            models[f"{name} (other)" if name in models else name] = frame
    first_name = next(iter(models))
    row_count, models = len(models[first_name]), _select_shared_rows(models)

    levels = {name: find_quantile_levels(frame.columns) for name, frame in models.items()}
    if quantile_levels is not None:
        levels = _select_levels(levels, OutputOptions(quantile_levels=quantile_levels).levels)
    level_sets = [set(each) for each in levels.values() if each]
    shared_levels = sorted(set.intersection(*level_sets)) if level_sets else []
    scores = pd.concat({name: _score_model(frame, shared_levels) for name, frame in models.items()}).droplevel(1)

    first = models[first_name]
    if assumes_single_steps and forecasts[0].rows["step"].max() == 1:
        _check_single_steps(first)
    others = {name: frame for name, frame in models.items() if name != first_name}
    by_series, by_step = (
        compute_accuracy(first, first[key]).assign(
            **{f"{name}_wape": compute_accuracy(frame, first[key])["wape"] for name, frame in others.items()}
        )
        for key in ("series", "step")
    )
    scored = first.drop(columns="window").assign(**{name: frame["predictions"] for name, frame in others.items()})
    answer = _build_answer(scores, by_series, len(first), row_count)
    return Score(
        answer, scores, _build_calibration(models, levels), by_series, by_step.sort_index(), scored, table, over
    )


def _check_single_steps(rows: pd.DataFrame) -> None:
    """With one row for each series, the dates cannot show that the rows are totals. Only their size can."""
    is_too_high = (rows["predictions"] > 1.5 * rows["actual"])[rows["actual"] > 0]
    if len(is_too_high) >= 3 and is_too_high.mean() >= 0.75:
        raise ValueError(
            "The forecast has one row for each series, and most are far above the actual of one step. If they are "
            "totals, say of how many steps with --over (over= in Python). If they are single steps, pass --over 1."
        )


def _read_actuals(frame: pd.DataFrame, read_options: ReadOptions, saved: SavedForecast | None) -> Table:
    options = build_table_options(frame, read_options, ForecastOptions(), ReadContext(keep_keys=True))
    try:
        return read_demand_table(frame, options)
    except ValueError as error:
        # One or two new dates show no frequency, so they take the forecast's.
        if saved:
            with suppress(ValueError):
                return read_demand_table(frame, options, _infer_calendar(saved))
        raise ValueError(f"In the actuals: {error}") from None


def _infer_calendar(saved: SavedForecast) -> Calendar:
    if saved.rows["step"].max() > 1:
        return find_calendar(saved.times, saved.rows["window"].to_numpy(), None)
    return IntegerCalendar(1) if saved.times.dtype.kind == "i" else calendar_from_freq("D")


def _sum_outcomes(steps: pd.DataFrame) -> pd.DataFrame:
    """Sum the series that share a name, as all do for a grand total. One unknown value makes the sum unknown."""
    groups = steps.groupby(STEP_KEY)
    lengths = get_group_span_lengths(steps["length"].to_numpy(), groups.ngroup().to_numpy())
    return groups["actual"].sum(skipna=False).reset_index().assign(length=lengths)


def _fill_absent_outcomes(outcomes: pd.DataFrame, saved: SavedForecast, over: int) -> pd.DataFrame:
    """Add zeros before each series' first row, and for absent series: an export has no rows where nothing sold."""
    index = pd.MultiIndex.from_product([saved.rows["series"].unique(), outcomes["time"].unique()], names=STEP_KEY)
    zeros = index.to_frame(index=False).assign(actual=0.0, length=over)
    first_times = outcomes.groupby("series")["time"].min().reindex(zeros["series"]).reset_index(drop=True)
    return pd.concat([outcomes, zeros[~(zeros["time"] >= first_times)]]).sort_values(STEP_KEY, ignore_index=True)


def _attach_outcomes(saved: SavedForecast, outcomes: pd.DataFrame, calendar: Calendar) -> dict[str, pd.DataFrame]:
    """Return each model's rows with their `actual`, which for a total is the sum over its steps."""
    rows, models = saved.rows, saved.models
    starts = pd.MultiIndex.from_frame(outcomes[STEP_KEY]).get_indexer(pd.MultiIndex.from_frame(rows[STEP_KEY]))
    if (starts < 0).all():
        series, time = rows[STEP_KEY].iloc[0]
        raise ValueError(
            f"The actuals have no value for any forecast row, such as series {series!r} at {time}. "
            "Check the ids and the dates."
        )
    lengths = rows["series"].map(outcomes.groupby("series")["length"].first())
    lengths = lengths.fillna(lengths.max()).astype(np.int64)
    offsets = _compute_step_offsets(saved, calendar)
    gaps = offsets.groupby(rows["window"]).diff().groupby(rows["window"]).transform("min")[starts >= 0].dropna()
    if len(gaps) and (gaps - lengths[gaps.index]).min() != 0:
        if gaps.min() != 1:
            raise ValueError(
                "The actuals are not dated at the forecast's frequency. Sum them with --freq and --aggregate sum, or "
                f"say how many steps each forecast row totals with --over (over= in Python): its rows are "
                f"{gaps.min():g} steps apart."
            )
        # A forecast of single steps gives the mean of a total, but not its quantiles.
        spans = rows.groupby(["window", offsets // lengths]).ngroup()
        is_first = ((offsets % lengths == 0) & (spans.map(spans.value_counts()) == lengths)).to_numpy()
        means = {name: values.get("mean", values["predictions"]) for name, values in models.items()}
        models = {
            name: mean.groupby(spans).transform("sum")[is_first].to_frame("predictions") for name, mean in means.items()
        }
        rows, starts, lengths = rows[is_first], starts[is_first], lengths[is_first]

    actual = _sum_spans(outcomes, starts, lengths.to_numpy())
    return {name: pd.concat([rows, values], axis=1).assign(actual=actual) for name, values in models.items()}


def _compute_step_offsets(saved: SavedForecast, calendar: Calendar) -> pd.Series:
    """Count the calendar's steps from the first row of each window."""
    calendar = calendar.starts if isinstance(calendar, PeriodCalendar) else calendar
    times = saved.times.to_timestamp() if isinstance(saved.times, pd.PeriodIndex) else saved.times
    steps = pd.Series(calendar.to_steps(times, saved.rows["window"].to_numpy()))
    return (steps - steps.groupby(saved.rows["window"]).transform("first")).round()


def _sum_spans(outcomes: pd.DataFrame, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sum `lengths` outcomes from each of `starts`. A span that is absent (-1) or incomplete gives NaN."""
    series, lasts = pd.factorize(outcomes["series"])[0], starts + lengths - 1
    is_complete = (starts >= 0) & (lasts < len(series)) & (series[starts] == series.take(lasts, mode="clip"))
    starts, lengths, sums = starts[is_complete], lengths[is_complete], np.full(len(starts), np.nan)
    values = outcomes["actual"].to_numpy()[concatenate_ranges(starts, lengths)]
    sums[is_complete] = np.add.reduceat(values, np.cumsum(lengths) - lengths)
    return sums


def _select_shared_rows(models: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Keep the rows that have an outcome and a forecast of every model, in the same order."""
    frames = [frame.dropna(subset="actual") for frame in models.values()]
    if frames[0].empty:
        raise ValueError("No forecast row has an outcome yet: the actuals are empty, or do not cover a whole total.")
    # Cross-validation may forecast one date from several cutoffs.
    key = [*STEP_KEY, "step"] if any(frame.duplicated(STEP_KEY).any() for frame in frames) else STEP_KEY
    shared = frames[0][key]
    for frame in frames[1:]:
        shared = shared.merge(frame[key])
    if shared.empty:
        raise ValueError("The two forecasts share no series and date that has an outcome. Score each on its own.")
    return {name: shared.merge(frame, on=key) for name, frame in zip(models, frames, strict=True)}


def _select_levels(levels: dict[str, list[float]], requested: Sequence[float]) -> dict[str, list[float]]:
    available = sorted(set().union(*levels.values()))
    if absent := [level for level in requested if level not in available]:
        raise ValueError(
            f"quantile_levels has {absent[0]}, but the forecast has the levels {available}. Save it with that level. "
            "Quantiles of steps do not add up, so with over, save the totals: simulate(...).summary(over=...)."
        )
    return {name: [level for level in each if level in requested] for name, each in levels.items()}


def _score_model(frame: pd.DataFrame, levels: Sequence[float]) -> pd.DataFrame:
    scores, columns = compute_accuracy(frame), list(map(str, levels))
    if columns and set(columns) <= set(frame) and (size := frame["actual"].abs().mean()):
        scores["wql"] = compute_quantile_losses(frame[columns].to_numpy(), levels, frame["actual"].to_numpy()).mean()
        scores["wql"] /= size
    return scores


def _build_calibration(models: dict[str, pd.DataFrame], levels: dict[str, list[float]]) -> pd.DataFrame:
    tables = {
        name: compute_calibration(frame, levels[name], [frame["window"].to_numpy(), pd.factorize(frame["time"])[0]])
        for name, frame in models.items()
    }
    tables = {name: table for name, table in tables.items() if len(table)} or tables
    calibration = pd.concat(tables, names=["model"]).reset_index("model", drop=len(models) == 1)
    return calibration.reset_index(drop=True)


def _build_answer(scores: pd.DataFrame, by_series: pd.DataFrame, scored_count: int, row_count: int) -> str:
    name, *others = scores.index
    first = scores.loc[name]
    extent = f"{format_count(len(by_series), 'series', 'series')} and {format_count(scored_count, 'value')}"
    if np.isnan(first["wape"]):
        return f"Over {extent}, every outcome was zero, so WAPE is undefined."
    sentences = [
        f"Over {extent}, {'the forecast' if name == 'forecast' else name} was off by {format_percent(first['wape'])}, "
        f"and its total was {format_bias(first['bias'])}."
    ]
    if np.isfinite(first.get("coverage", np.nan)):
        sentences.append(f"Its 80% band held {first['coverage']:.0%} of the outcomes.")
    for other in others:
        win_count = (by_series["wape"] < by_series[f"{other}_wape"]).sum()
        sentences.append(
            f"Its error is {format_comparison(first['wape'], scores['wape'][other])} "
            f"{'the other' if other == 'other' else other}'s, and lower on {win_count:,} of {len(by_series):,} series."
        )
    if scored_count < row_count:
        reason = "an outcome, or the other forecast" if others else "an outcome"
        sentences.append(f"Left out for lack of {reason}: {format_count(row_count - scored_count, 'row')}.")
    return " ".join(sentences)
