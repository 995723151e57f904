"""Which series may be summed, and the levels, histories and backtest errors of their totals."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from icf.core.panel import Panel
from icf.evaluation.accuracy import compute_accuracy
from icf.evaluation.backtest import Backtest
from icf.io.cells import TARGET_NAME, fold_cells
from icf.io.table import Table
from icf.reporting.formatting import format_header
from icf.simulation.hierarchy import build_levels, build_summing_matrix, get_series_keys
from icf.simulation.reconciliation import sum_right_aligned

MAX_MISSING_SHARE = 0.02  # of a past total's usual size; with more missing, the total is partial
# Regular expressions for the names of measures, in lower case and without accents.
_PRICE_WORDS = (
    r"prices?|tariffs?|\w*preise?|prix|precios?|precos?|prezz[oi]|prijs|pris|cena|\u0446\u0435\u043d[\u0430\u044b]|"
    r"\w*(?:[\u4ef7\u50f9\u4fa1]\u683c|\u5355\u4ef7|\u5358\u4fa1)"
)
_NON_ADDITIVE_WORDS = _PRICE_WORDS + (
    r"|rates?|ratios?|share|percent(?:age)?|pct|%|index|average|avg|mean|median|score|rating|temp(?:erature?)?|"
    r"humidity|pressure|speed|occupancy|utili[sz]ation|(?:cost|revenue|sales) per \w+|unit cost|stock level|"
    r"inventory|balance|change|growth|inflation|\w*kurs|taux|tasa"
)
_ADDITIVE_WORDS = (
    r"units|quantity|qty|volume|demand|orders|visits|visitors|customers|revenue|turnover|costs?|profit|sales|"
    r"menge|absatz|umsatz|quantite|ventes|cantidad|ventas"
)


@dataclass(frozen=True)
class Level:
    """One level of totals, or the series themselves."""

    name: str
    columns: tuple[Any, ...]
    labels: pd.DataFrame  # a row for each group
    members: sparse.csr_array  # [groups, series]


def classify_series(table: Table, file_name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the series' keys, with a column TARGET_NAME if they hold several measures, and which are additive.

    The measure is read from the target's name, else from the ids (a wide table's headers), else from `file_name`.
    """
    keys = get_series_keys(table)
    target_names = keys[TARGET_NAME] if TARGET_NAME in keys else pd.Series(table.target_name, keys.index)
    measures = _extract_measures(target_names)
    for column in table.ids.columns.drop(TARGET_NAME, errors="ignore"):
        extracted = _extract_measures(keys[column])
        # Among ordinary names, "Price tag" is no measure, but a wide table's "Shelf price" is one.
        if extracted.notna().mean() < 0.5:
            names = _normalize_names(keys[column])
            is_wide_measure = names.str.contains(rf"\b(?:{_NON_ADDITIVE_WORDS})$") & (not table.target_name)
            extracted = extracted.where((extracted == names) | is_wide_measure)
        measures = measures.fillna(extracted)
    [title] = _normalize_names(pd.Series([file_name]))
    is_price_file = re.search(rf"\b(?:{_PRICE_WORDS})\b", title) and not re.search(_ADDITIVE_WORDS, title)
    measures = measures.fillna("price" if is_price_file else "other")

    is_additive = ~measures.str.fullmatch(_NON_ADDITIVE_WORDS).to_numpy(bool)
    if table.options.aggregate in ("sum", "mean"):
        is_additive = np.full(len(keys), table.options.aggregate == "sum")
    if TARGET_NAME not in keys and measures[is_additive].nunique() > 1:
        keys = keys.assign(**{TARGET_NAME: measures})
    return keys, is_additive


def _extract_measures(names: pd.Series) -> pd.Series:
    """The word in each name that gives its measure, or NaN. A "unit price" is a price, and a "total price" is not."""
    text = _normalize_names(names)
    non_additive, additive = (
        text.str.extract(rf"(?<!\w)({words})(?!\w)", expand=False) for words in (_NON_ADDITIVE_WORDS, _ADDITIVE_WORDS)
    )
    return non_additive.mask(text.str.contains(r"\b(?:total|sum)\b")).fillna(additive)


def _normalize_names(names: pd.Series) -> pd.Series:
    words = names.astype(str).str.replace(r"(?<=[a-z])(?=[A-Z%])|_", " ", regex=True)
    return fold_cells(words).astype(object)  # Python's regular expressions, whose \w covers all scripts


def find_current_series(panel: Panel, horizon: int) -> np.ndarray:
    """Which series end on the most common of the recent end dates. Only their forecasts cover the same steps."""
    ends = panel.ends[panel.has_values] if panel.has_values.any() else panel.ends
    ends, counts = np.unique(ends[ends > ends.max() - max(horizon, 2)], return_counts=True)
    return panel.ends == ends[np.flatnonzero(counts == counts.max())[-1]]


def build_summary_levels(table: Table, keys: pd.DataFrame, is_summed: np.ndarray) -> list[Level]:
    """The levels of totals from the top down, and then the series. Different targets are never summed."""
    rows, identity = np.flatnonzero(is_summed), sparse.eye_array(len(keys), format="csr")
    target_columns = (TARGET_NAME,) * (TARGET_NAME in keys)
    if not rows.size:
        candidates = []
    elif len(table.keys.columns):
        candidates = build_levels(keys, list(table.keys))
    else:
        candidates = [(), *((column,) for column in table.ids)]
    levels = []
    for columns in dict.fromkeys(tuple(column for column in each if column != TARGET_NAME) for each in candidates):
        labels, members = build_summing_matrix(keys.iloc[rows].reset_index(drop=True), [*target_columns, *columns])
        if len(labels) < len(rows):
            name = " and ".join(map(format_header, columns)) or "Total"
            levels.append(Level(name, (*target_columns, *columns), labels, members @ identity[rows]))
    return [*levels, Level("Series", tuple(keys), keys, identity)]


def sum_histories(panel: Panel, members: sparse.csr_array, lengths: np.ndarray) -> tuple[list[np.ndarray], ...]:
    """Return each total's recorded sums twice: where they are complete, and where some series have no value."""
    is_observed, recorded = ~np.isnan(panel.values), np.nan_to_num(panel.values)
    sizes, counts = (np.add.reduceat(each, panel.offsets, dtype=float) for each in (np.abs(recorded), is_observed))
    usual_sizes = np.repeat(sizes / np.maximum(counts, 1), panel.lengths)
    sums, expected_sizes, missing_sizes, observed_counts = (
        sum_right_aligned(members, panel, each)
        for each in (recorded, usual_sizes, usual_sizes * ~is_observed, 1.0 * is_observed)
    )
    sums[observed_counts == 0] = np.nan
    is_partial = missing_sizes > MAX_MISSING_SHARE * expected_sizes
    return tuple(
        [total[-length:] for total, length in zip(np.where(mask, sums, np.nan), lengths, strict=True)]
        for mask in (~is_partial, is_partial)
    )


def compute_total_errors(backtest: Backtest, names: list[str], members: sparse.csr_array) -> pd.DataFrame:
    """The WAPE of each total's sum of means, over those of its series whose outcome is known."""
    forecasts = backtest.forecasts.reset_index(drop=True)
    # By position, since these columns are renamed where an id column has their name.
    cutoff, step, actual, baseline = forecasts.columns[forecasts.columns.get_loc("predictions") - 4 :][:4]
    forecasts = forecasts[forecasts[actual].notna()]
    row_by_name = {name: row for row, name in enumerate(names)}
    rows = [row_by_name[name] for name in backtest.row_series_names[forecasts.index]]
    periods = forecasts.groupby([cutoff, step]).ngroup()
    shape = (len(names), periods.max() + 1)
    sums = {
        name: (members @ sparse.csr_array((forecasts[column], (rows, periods)), shape)).toarray().ravel()
        for name, column in {"actual": actual, "predictions": "mean", "baseline": baseline}.items()
    }
    total_indices = np.arange(members.shape[0]).repeat(shape[1])
    return compute_accuracy(pd.DataFrame(sums), total_indices)[["wape", "baseline_wape"]]
