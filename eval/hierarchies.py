"""Scaled CRPS over all levels of a hierarchy, beside AutoETS and Chronos-2 with MinT."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from frames import Case, generate_cases, read_entries
from hierarchy_peers import PEER_NAMES, forecast_reconciled_peers
from icf.core.metrics import compute_wql
from icf.core.options import ID, TARGET, TIME
from icf.simulation.hierarchy import build_levels, build_summing_matrix
from models import get_icf_version
from store import ScoreStore
from tables import compute_geometric_mean, pivot_scores

MAX_SERIES, ORIGIN_COUNT = 40, 3
ICF_NAMES = ("icf", "icf, summed")


def score_hierarchies(store: ScoreStore, data_directory: Path) -> None:
    protocol = {"max_series": MAX_SERIES, "origins": ORIGIN_COUNT}
    for entry in read_entries(data_directory / "covariates", "eval"):
        for names, version in ((ICF_NAMES, protocol | get_icf_version()), (PEER_NAMES, protocol)):
            if entry["hierarchy"] and not store.contains(("hierarchy", entry["name"], names[-1]), version):
                cases = generate_cases(entry, MAX_SERIES, ORIGIN_COUNT)
                scores = pd.DataFrame([score_case(case, entry["hierarchy"], names == PEER_NAMES) for case in cases])
                for name in names:
                    store.save(("hierarchy", entry["name"], name), version, {"crps": scores[name].mean()})


def score_case(case: Case, hierarchy: Sequence[str], score_peers: bool) -> dict[str, float]:
    keys = case.history.drop_duplicates(ID).drop(columns=[TIME, TARGET]).reset_index(drop=True)
    levels = [*build_levels(keys, hierarchy), (ID,)]
    matrix = np.vstack([build_summing_matrix(keys, level)[1].toarray() for level in levels])
    if score_peers:
        forecasts = forecast_reconciled_peers(case.wide_history, matrix, case.freq, case.outcome.shape[1])
    else:
        forecasts = {}
        for name, columns in zip(ICF_NAMES, (hierarchy, ()), strict=True):
            paths = case.simulate_paths(hierarchy=columns)
            forecasts[name] = np.concatenate([paths.total(level).forecast().quantiles for level in levels])
    return {name: compute_wql(deciles, matrix @ case.outcome) for name, deciles in forecasts.items()}


def build_hierarchy_table(scores: pd.DataFrame) -> pd.DataFrame:
    errors = pivot_scores(scores, "crps").filter([*ICF_NAMES, *PEER_NAMES]).rename(index="`{}`".format)
    if "icf" not in errors:
        return pd.DataFrame()
    errors.loc["Geometric mean"] = errors.apply(compute_geometric_mean)
    return errors.map("{:.4f}".format).rename_axis("Panel")
