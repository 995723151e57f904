"""Backtests: forecast the table's own past, and compare the errors with those of baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from icf.core.options import DEFAULT_LEVELS, BacktestOptions, OutputOptions
from icf.core.renderers import plot_result, render_html
from icf.evaluation import verdict
from icf.evaluation.accuracy import (
    compute_accuracy,
    compute_calibration,
    format_bias,
    format_calibration,
    format_comparison,
    format_count,
    format_list,
    format_table,
)
from icf.evaluation.baselines import LAST_YEAR, MOVING_MEDIAN, select_best_baseline
from icf.evaluation.trials import IN_CONTEXT, ZERO_SHOT, Trial, Trials, append_columns, run_trials, tabulate_deciles
from icf.inference.interface import Predictor, ProgressCallback
from icf.io.table import Table
from icf.pipeline.request import ForecastRequest
from icf.simulation.hierarchy import ColumnNames, build_levels, build_summing_matrix, get_group_indices

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "best baseline"
MAX_PRINTED_STEPS = 12


@dataclass(frozen=True, repr=False, eq=False)
class Backtest:
    """Errors are shares of the outcomes' size. A bias above 0 means that the forecast was too high."""

    trust: verdict.Trust
    verdict: str  # the answer's first sentence
    answer: str
    baseline: str  # as in "repeating last year", or "repeating last year or a moving median" if series differ
    scores: pd.DataFrame  # a row for each method: mase, wql, coverage, wape, bias
    calibration: pd.DataFrame  # a row for each requested level: level, exceeded, count, low, high
    by_series: pd.DataFrame  # a row for each series: its MASE under each method
    accuracy: pd.DataFrame  # a row for each series: wape, bias, coverage, baseline_wape, steps_ahead, baseline
    by_step: pd.DataFrame
    by_level: pd.DataFrame
    by_age: pd.DataFrame  # empty unless launches were replayed
    forecasts: pd.DataFrame  # a row for each series, test and step
    totals: pd.DataFrame | None  # likewise for each span of `over` steps; None if that is 1
    over: int | str
    row_series_names: np.ndarray  # for each row of `forecasts`
    test_count: int  # origins, cutoffs or ages
    left_out: int  # series that have no MASE in any test
    has_examples: bool
    is_launch_test: bool
    table: Table  # of a partitioned table, one partition

    def plot(self, items: Any = None) -> Figure:
        """Draw the error by step, and the past forecasts of the first few series, or of `items`."""
        return plot_result(self, items)

    def _repr_html_(self) -> str:
        return render_html(self)

    def __repr__(self) -> str:
        scores = self.scores.dropna(how="all")
        if not self.has_examples:
            scores = scores.drop(index=ZERO_SHOT, errors="ignore").rename(index={IN_CONTEXT: "forecast"})
        steps = np.unique(np.linspace(0, len(self.by_step) - 1, MAX_PRINTED_STEPS).round().astype(int))
        groups = self.by_age.drop(columns="baseline") if self.is_launch_test else self.by_level
        tables = map(format_table, (scores, groups, self.by_step.iloc[steps]))
        return "\n\n".join([self.answer, *tables, format_calibration(self.calibration, self.over)])


def run_backtest(
    predictor: Predictor,
    table: Table,
    request: ForecastRequest,
    options: BacktestOptions,
    output: OutputOptions,
    *,
    hierarchy: ColumnNames = (),
    rows: np.ndarray | None = None,
    on_progress: ProgressCallback | None = None,
) -> Backtest:
    trials = run_trials(
        predictor, table, request, options, output, hierarchy=hierarchy, rows=rows, on_progress=on_progress
    )
    return summarize_trials([trials], table, options, output, hierarchy)


def summarize_trials(
    partitions: Sequence[Trials],
    table: Table,
    options: BacktestOptions,
    output: OutputOptions,
    hierarchy: ColumnNames = (),
) -> Backtest:
    """Compute the result from the `run_trials` of each partition of a table."""
    _check_scorable(partitions, options)
    trial, ages = _concatenate_trials(partitions), partitions[0].ages
    steps, actual = trial.steps, trial.steps["actual"]
    names = np.array([name for part in partitions for name in part.names], dtype=object)

    rules = _keep_best_moving_median(trial.baselines, actual)
    best_overall = select_best_baseline(trial.saved_models | rules, actual)
    baseline = select_best_baseline(trial.saved_models, actual) if trial.saved_models else best_overall
    deciles = trial.forecast[list(map(str, DEFAULT_LEVELS))].to_numpy()
    in_context = tabulate_deciles(deciles, trial.forecast["mean"].to_numpy(), actual.to_numpy())
    methods = rules | trial.saved_models | {BASELINE: baseline, ZERO_SHOT: trial.control, IN_CONTEXT: in_context}
    scores = pd.DataFrame({name: _score_method(method, steps) for name, method in methods.items()}).T
    frame = in_context.assign(step=steps["step"], actual=actual, baseline=baseline["predictions"])

    scaled_errors = pd.DataFrame({name: _scale_errors(method, steps) for name, method in methods.items()})
    scaled_errors = scaled_errors.set_axis(steps["row"])
    by_series = scaled_errors.groupby(level=0).mean().dropna(how="all")
    accuracy = _compute_series_accuracy(frame, steps["row"], baseline).loc[by_series.index]
    by_series.index = accuracy.index = pd.Index(names[by_series.index], name="series")
    by_age = compute_accuracy(frame, steps["length"]).rename_axis("age").iloc[: len(ages)]
    by_age["baseline"] = _describe_baselines(baseline, steps["length"]) if ages else ""
    keys = pd.concat([part.keys for part in partitions], ignore_index=True)
    by_level = {} if ages else _compute_level_accuracy(frame, steps, keys, hierarchy)
    by_level["series"] = compute_accuracy(frame).drop(columns="coverage")

    calibrated = trial.forecast.assign(actual=actual) if trial.totals is None else trial.totals
    clusters = [steps.groupby(key).ngroup().to_numpy()[calibrated.index] for key in (["row", "test"], "date")]
    checked_levels = (0.1, 0.9) if output.levels == DEFAULT_LEVELS else output.levels
    test_count, candidate_count = steps["test"].nunique(), sum(part.candidate_count for part in partitions)
    tests = f"in {format_count(test_count, 'test')} on its own past"
    if ages:
        launches = format_count(candidate_count, "past launch", "past launches")
        tests = f"replayed on {launches}, at age {format_list(by_age.index)},"
    trust, first_sentence = verdict.build_verdict(
        scores.loc[IN_CONTEXT],
        frame.assign(baseline=best_overall["predictions"]),
        _describe_baselines(best_overall).item(),
        verdict.describe_miscalibration(calibrated, checked_levels, clusters),
        tests,
    )

    description = _describe_baselines(baseline).item()
    sentences = [first_sentence, verdict.describe_ages(by_age) if len(by_age) > 1 else ""]
    wapes = scores["wape"].dropna()
    sentences += [
        f"Its error is {format_comparison(wapes[IN_CONTEXT], wapes[name])} {name}'s."
        for name in trial.saved_models
        if name in wapes
    ]
    sentences.append(verdict.describe_series(accuracy, description, int(steps["step"].max())))
    if np.isfinite(bias := scores["bias"][IN_CONTEXT]) and "its total" not in first_sentence:
        sentences.append(f"Its total was {format_bias(bias)}.")
    paired_errors = scaled_errors[[IN_CONTEXT, ZERO_SHOT]].dropna()
    if has_examples := partitions[0].has_examples and len(paired_errors) > 0:
        sentences.append(verdict.describe_examples(paired_errors, trust))
    if left_out := candidate_count - len(by_series):
        reason = ", or are not in baseline" if trial.saved_models else ""
        sentences.append(f"{left_out:,} flat or very short series could not be scored{reason}.")
        if not ages and any(part.has_new_series for part in partitions):
            sentences.append("New products need a test on past launches (--align age).")

    columns = {"step": steps["step"], "actual": actual, "baseline": baseline["predictions"]}
    return Backtest(
        trust=trust,
        verdict=first_sentence,
        answer=" ".join(filter(None, sentences)),
        baseline=description,
        scores=scores,
        calibration=compute_calibration(calibrated, output.levels, clusters),
        by_series=by_series,
        accuracy=accuracy,
        by_step=compute_accuracy(frame, frame["step"]),
        by_level=pd.concat(by_level, names=["level"]).droplevel(1),
        by_age=by_age,
        forecasts=pd.concat([append_columns(trial.labels, columns), trial.forecast], axis=1),
        totals=_label_totals(trial),
        over=options.over,
        row_series_names=names[steps["row"]],
        test_count=test_count,
        left_out=left_out,
        has_examples=has_examples,
        is_launch_test=bool(ages),
        table=table,
    )


def _check_scorable(partitions: Sequence[Trials], options: BacktestOptions) -> None:
    for cutoff, message in partitions[0].cutoff_errors.items():
        if all(cutoff in part.cutoff_errors for part in partitions):
            raise ValueError(message)
    if any(trial.steps[["actual", "scale"]].notna().all(axis=1).any() for part in partitions for trial in part.results):
        return
    if partitions[0].ages:
        raise ValueError("No past launch can be replayed. Pass older products with --examples (examples= in Python).")
    if options.baseline is not None:
        raise ValueError("baseline shares no series, cutoff and date with the tests. Check its ids and its dates.")
    raise ValueError("No series can be scored: each is flat, or has under horizon + 2 values. Try a shorter horizon.")


def _concatenate_trials(partitions: Sequence[Trials]) -> Trial:
    """Combine all trials into one, with each `row` and each index of `totals` counted over all of them."""

    def concatenate(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(frames, ignore_index=True)

    trials = [trial for part in partitions for trial in part.results]
    row_offsets = np.cumsum([0, *(len(part.names) for part in partitions)])
    step_offsets = np.cumsum([0, *(len(trial.steps) for trial in trials)])
    totals = [
        trial.totals.set_axis(trial.totals.index + offset)
        for trial, offset in zip(trials, step_offsets, strict=False)
        if trial.totals is not None
    ]
    return Trial(
        steps=concatenate(
            trial.steps.assign(row=trial.steps["row"] + offset)
            for part, offset in zip(partitions, row_offsets, strict=False)
            for trial in part.results
        ),
        labels=concatenate(trial.labels for trial in trials),
        forecast=concatenate(trial.forecast for trial in trials),
        control=concatenate(trial.control for trial in trials),
        baselines={name: concatenate(trial.baselines[name] for trial in trials) for name in trials[0].baselines},
        saved_models={
            name: concatenate(trial.saved_models[name] for trial in trials) for name in trials[0].saved_models
        },
        totals=pd.concat(totals) if totals else None,
    )


def _keep_best_moving_median(baselines: dict[str, pd.DataFrame], actual: pd.Series) -> dict[str, pd.DataFrame]:
    medians = {name: frame for name, frame in baselines.items() if name.startswith(MOVING_MEDIAN)}
    others = {name: frame for name, frame in baselines.items() if name not in medians}
    if LAST_YEAR in others and others[LAST_YEAR]["description"].isna().all():
        del others[LAST_YEAR]
    return others | {MOVING_MEDIAN: select_best_baseline(medians, actual)}


def _describe_baselines(baseline: pd.DataFrame, groups: pd.Series | None = None) -> pd.Series:
    """Name the baselines that were used in each group, or in all rows, the most frequent first."""
    rows = pd.DataFrame({"group": 0 if groups is None else groups, "description": baseline["description"]})
    descriptions = rows.value_counts().reset_index().groupby("group")["description"].agg(" or ".join)
    return descriptions.str.replace(r"(repeating .+?) or repeating", r"\1 or", regex=True)


def _scale_errors(method: pd.DataFrame, steps: pd.DataFrame) -> pd.Series:
    return (method["predictions"] - steps["actual"]).abs() / steps["scale"]


def _score_method(method: pd.DataFrame, steps: pd.DataFrame) -> pd.Series:
    size = steps["actual"].abs().where(method["loss"].notna()).mean()
    scores = {"mase": _scale_errors(method, steps).mean(), "wql": method["loss"].mean() / size if size else np.nan}
    return pd.Series(
        scores | dict(compute_accuracy(method.assign(actual=steps["actual"])).iloc[0][["coverage", "wape", "bias"]])
    )


def _compute_series_accuracy(frame: pd.DataFrame, rows: pd.Series, baseline: pd.DataFrame) -> pd.DataFrame:
    """`steps_ahead` is the step up to which the lead over the baseline grows, or 0 if there is never one."""
    gains = (frame["baseline"] - frame["actual"]).abs() - (frame["predictions"] - frame["actual"]).abs()
    leads = gains.groupby([rows, frame["step"]]).sum(min_count=1).dropna().groupby(level=0).cumsum()
    peaks = leads[(leads > 0) & (leads == leads.groupby(level=0).transform("max"))].index.to_frame(name=["row", "step"])
    steps_ahead = peaks["step"].groupby(level=0).max().reindex(rows.unique(), fill_value=0)
    return compute_accuracy(frame, rows).assign(steps_ahead=steps_ahead, baseline=_describe_baselines(baseline, rows))


def _compute_level_accuracy(
    frame: pd.DataFrame, steps: pd.DataFrame, keys: pd.DataFrame, hierarchy: ColumnNames
) -> dict[str, pd.DataFrame]:
    """A total is a sum of means, over the series whose outcome is known on its date."""
    known = frame[["actual", "mean", "baseline"]].where(frame["actual"].notna(), axis=0)
    scores = {}
    for level in build_levels(keys, hierarchy) if len(keys) > 1 else ():
        groups = get_group_indices(build_summing_matrix(keys, level)[1])[steps["row"]]
        sums = known.groupby([groups, steps["test"], steps["date"]]).sum(min_count=1).reset_index(drop=True)
        scores["/".join(map(str, level)) or "total"] = compute_accuracy(sums.rename(columns={"mean": "predictions"}))
    return scores


def _label_totals(trial: Trial) -> pd.DataFrame | None:
    if trial.totals is None:
        return None
    labels = append_columns(trial.labels, {"step": trial.steps["step"], "actual": trial.totals["actual"]})
    return trial.totals.drop(columns="actual").pipe(labels.join, how="right").reset_index(drop=True)
