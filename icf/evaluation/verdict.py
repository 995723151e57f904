"""The sentences that summarize a backtest."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import scipy

from icf.evaluation.accuracy import estimate_share, format_bias, format_comparison, format_percent

Trust = Literal["good", "fair", "poor"]
MARGIN = 0.05  # errors with a smaller relative difference are equal
CONFIDENCE = 0.95  # as are errors that a one-sided paired t-test cannot tell apart
EPSILON = 1e-4  # a smaller WAPE is exact
LARGE_ERROR, LARGE_BIAS, LOW_COVERAGE = 0.5, 0.15, 0.6
# By how much the odds of an outcome beyond a quantile must exceed the nominal ones: in its tail, and on its other side.
TAIL_ODDS_RATIO, BODY_ODDS_RATIO = 1.5, 3
MAX_NAMED_SERIES = 3


def build_verdict(
    scores: pd.Series, forecasts: pd.DataFrame, baseline: str, miscalibration: str, tests: str
) -> tuple[Trust, str]:
    """Grade the forecast in one sentence. `forecasts` has `actual`, `predictions` and the best `baseline`."""
    wape = scores["wape"]
    if np.isnan(wape):
        return "fair", f"This forecast is untested: {tests}, every outcome was zero."
    actual = forecasts["actual"]
    baseline_errors, size = (forecasts["baseline"] - actual).abs(), actual.abs().mean()
    differences = ((forecasts["predictions"] - actual).abs() - baseline_errors) / size
    baseline_wape = baseline_errors.mean() / size
    noise = scipy.special.stdtrit(differences.count() - 1, CONFIDENCE) * differences.sem()
    tolerance = max(MARGIN * baseline_wape, np.nan_to_num(noise, nan=np.inf), EPSILON)
    error, baseline_error = f"{tests} it was off by {format_percent(wape)}", format_percent(baseline_wape)
    if wape > baseline_wape + tolerance:
        return "poor", f"Do not rely on this forecast: {error}, and {baseline} did better, at {baseline_error}."

    is_tied = wape > max(baseline_wape - tolerance, EPSILON)
    comparison = f"against {baseline_error} for {baseline}"
    if is_tied:
        comparison = f"no better than {baseline}, at {baseline_error}"
        comparison += " (a difference that may be chance)" * bool(abs(wape - baseline_wape) > MARGIN * baseline_wape)
    caveats = {
        f", and its total was {format_bias(scores['bias'])}": abs(scores["bias"]) > LARGE_BIAS,
        f", and only {scores['coverage']:.0%} of outcomes fell in its 80% band": scores["coverage"] < LOW_COVERAGE,
        f", and {miscalibration}": bool(miscalibration),
        ", so plan with totals rather than single steps": wape > LARGE_ERROR,
    }
    caveat = next((text for text, applies in caveats.items() if applies and wape > EPSILON), "")
    if is_tied or caveat:
        return "fair", f"Use this forecast with care: {error}, {comparison}{caveat}."
    return "good", f"You can trust this forecast: {error}, {comparison}."


def describe_miscalibration(forecasts: pd.DataFrame, levels: Sequence[float], clusters: Sequence[np.ndarray]) -> str:
    """Describe the highest level whose quantile is clearly too low or too high; "" if there is none."""
    actual = forecasts["actual"].to_numpy()
    # A count can only be compared with a whole quantile: every 0 lies below a quantile of 0.01.
    is_count = not (actual % 1 > 0).any()
    for level in sorted(levels, reverse=True):
        quantiles = forecasts[str(level)].to_numpy()
        upper, lower = (np.ceil(quantiles), np.floor(quantiles)) if is_count else (quantiles, quantiles)
        for differences, nominal in ((actual - upper, 1 - level), (lower - actual, level)):
            odds = nominal / (1 - nominal) * (TAIL_ODDS_RATIO if nominal <= 0.5 else BODY_ODDS_RATIO)
            if estimate_share(differences, clusters)[2] > odds / (1 + odds):
                exceeded = format_percent(estimate_share(actual - quantiles, ())[0])
                return f"its {level * 100:g}% quantile was exceeded {exceeded} of the time, not {(1 - level) * 100:g}%"
    return ""


def describe_series(accuracy: pd.DataFrame, baseline: str, horizon: int) -> str:
    """Name the series where the baseline does best, and say for how many steps the forecast leads."""
    losses = accuracy[accuracy["wape"] > accuracy["baseline_wape"] * (1 + MARGIN) + EPSILON]
    worst = (losses["baseline_wape"] - losses["wape"]).nsmallest(MAX_NAMED_SERIES).index
    sentences = []
    if len(losses) and len(accuracy) > 1:
        names = f"{', such as' if len(losses) > MAX_NAMED_SERIES else ':'} {', '.join(map(repr, worst))}"
        subject = baseline[:1].upper() + baseline[1:]
        sentences.append(f"{subject} did better on {len(losses):,} of {len(accuracy):,} series{names}.")
    if step_count := int(accuracy["steps_ahead"].quantile(0.5, "lower")):
        subject = "It" if len(accuracy) == 1 else "For at least half of the series, it"
        extent = "over the whole horizon" if step_count == horizon else f"for the first {step_count} of {horizon} steps"
        sentences.append(f"{subject} beats {baseline} {extent}.")
    return " ".join(sentences)


def describe_ages(by_age: pd.DataFrame) -> str:
    return " ".join(
        f"At age {age} it was off by {format_percent(row['wape'])}, against {format_percent(row['baseline_wape'])} "
        f"for {row['baseline']}."
        for age, row in by_age.dropna(subset="wape").iterrows()
    )


def describe_examples(errors: pd.DataFrame, trust: Trust) -> str:
    """`errors` has scaled errors with examples and then without, and is indexed by series."""
    in_context, zero_shot = errors.mean()
    by_series = errors.groupby(level=0).mean()
    gain = (zero_shot - in_context) / max(zero_shot, 1e-9)
    effect = "help" if gain > 0.01 else "hurt" if gain < -0.01 else "make little difference"
    effect = "help, but not enough" if effect == "help" and trust == "poor" else f"{effect} here"
    win_count = (by_series.iloc[:, 0] < by_series.iloc[:, 1]).sum()
    return (
        f"Examples {effect}: with them the error is {format_comparison(in_context, zero_shot)} without, "
        f"and lower on {win_count:,} of {len(by_series):,} series."
    )
