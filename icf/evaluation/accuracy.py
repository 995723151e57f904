"""Accuracy and calibration, from a long frame of forecasts with their `actual`, and their text formats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

LOW, HIGH = "0.1", "0.9"  # the columns of the 80% interval
CALIBRATION_COLUMNS = ["level", "exceeded", "count", "low", "high"]
Z_95 = 1.96


def compute_accuracy(frame: pd.DataFrame, by: Any = None) -> pd.DataFrame:
    """Return a row for each group, or one for all. Rows with no `actual` do not count.

    `wape` is the error of the medians over the size of the outcomes, and `bias` that of the summed means: above 0 is
    too high. `coverage` and `baseline_wape` need the 80% interval and a `baseline` column.
    """
    actual = frame["actual"]
    columns = {"wape": (frame["predictions"] - actual).abs(), "bias": frame.get("mean", frame["predictions"]) - actual}
    if "baseline" in frame:
        columns["baseline_wape"] = (frame["baseline"] - actual).abs()
    groups = np.zeros(len(frame)) if by is None else by
    errors = pd.DataFrame(columns)
    sizes = errors.notna().mul(actual.abs(), axis=0).groupby(groups, sort=False).sum()
    scores = errors.groupby(groups, sort=False).sum() / sizes.where(sizes > 0)
    if LOW in frame and HIGH in frame:
        is_covered = actual.between(frame[LOW], frame[HIGH]).astype(float).where(actual.notna() & frame[LOW].notna())
        scores.insert(2, "coverage", is_covered.groupby(groups, sort=False).mean())
    return scores


def compute_quantile_losses(quantiles: np.ndarray, levels: Sequence[float], actual: np.ndarray) -> np.ndarray:
    """Return twice each row's mean pinball loss. WQL is their sum over that of the absolute outcomes."""
    errors, weights = actual[:, None] - quantiles, np.array(levels)
    return 2 * np.maximum(weights * errors, (weights - 1) * errors).mean(1)


def compute_calibration(frame: pd.DataFrame, levels: Sequence[float], clusters: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return a row for each level: the share of outcomes above its quantile, their count, and a 95% interval."""
    actual = frame["actual"].to_numpy()
    rows = [(level, *estimate_share(actual - frame[str(level)].to_numpy(), clusters)) for level in levels]
    return pd.DataFrame(rows, columns=CALIBRATION_COLUMNS)


def estimate_share(differences: np.ndarray, clusters: Sequence[np.ndarray]) -> tuple[float, int, float, float]:
    """Return the share of positive `differences`, the count of those that are not NaN, and Wilson's interval.

    Each of `clusters` labels rows whose errors may be correlated. The count is divided by their largest design effect.
    """
    is_known = ~np.isnan(differences)
    if not (count := int(is_known.sum())):
        return np.nan, 0, np.nan, np.nan
    is_positive = differences[is_known] > 0
    share, design_effect = float(is_positive.mean()), 1.0
    for labels in clusters:
        sums = np.bincount(pd.factorize(labels[is_known])[0], is_positive - share)
        if len(sums) > 1 and 0 < share < 1:
            variance = (sums**2).sum() * len(sums) / (len(sums) - 1)
            design_effect = max(design_effect, variance / (count * share * (1 - share)))
    ratio = Z_95**2 * design_effect / count
    center = (share + ratio / 2) / (1 + ratio)
    radius = np.sqrt(ratio * share * (1 - share) + ratio**2 / 4) / (1 + ratio)
    return share, count, float(np.clip(center - radius, 0, share)), float(np.clip(center + radius, share, 1))


def format_percent(share: float) -> str:
    size = abs(share)
    return "over 1,000%" if size > 10 else f"{size:.1%}" if size < 0.1 else f"{size:.0%}"


def format_comparison(error: float, other_error: float) -> str:
    """As in: the error is "12% lower than" the other."""
    if error == other_error:
        return "the same as"
    change = error / other_error - 1 if other_error else np.inf
    return f"{format_percent(change)} {'lower' if error < other_error else 'higher'} than"


def format_bias(bias: float) -> str:
    return f"{format_percent(bias)} too {'high' if bias > 0 else 'low'}"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Sequence[Any]) -> str:
    return " and ".join(filter(None, [", ".join(map(str, items[:-1])), str(items[-1])]))


def format_table(scores: pd.DataFrame) -> str:
    formats = {name: "{:.1%}".format for name in scores if "wape" in name or name == "coverage"}
    scores = scores.rename_axis(index=None, columns=scores.index.name)
    return scores.to_string(formatters=formats | {"bias": "{:+.1%}".format}, float_format="{:.3f}".format, na_rep="-")


def format_calibration(calibration: pd.DataFrame, over: int | str) -> str:
    span = "" if over == 1 else f" of the totals over {repr(over) if isinstance(over, str) else f'{over} steps'}"
    formats = dict.fromkeys(["exceeded", "low", "high"], "{:.1%}".format) | {"level": "{:g}".format}
    table = calibration.to_string(formatters=formats, index=False, na_rep="-")
    return f"How often each quantile{span} was exceeded, with a 95% interval:\n{table}"
