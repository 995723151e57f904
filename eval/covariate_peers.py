"""Other forecasters with covariates. Each takes long frames of the history and the future, sorted by their keys."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from icf.core.metrics import DECILES
from peers import compile_timesfm, fill_gaps, load_chronos_pipeline

KEY_COLUMNS = ["item_id", "timestamp"]
type Peer = Callable[[pd.DataFrame, pd.DataFrame, str], pd.DataFrame]


def build_decile_frame(future: pd.DataFrame, deciles: np.ndarray) -> pd.DataFrame:
    return future[KEY_COLUMNS].assign(**dict(zip(map(str, DECILES.tolist()), np.concatenate(deciles).T, strict=True)))


def create_chronos(cross_learning: bool) -> Peer:
    pipeline = load_chronos_pipeline("amazon/chronos-2")

    def forecast(history: pd.DataFrame, future: pd.DataFrame, freq: str) -> pd.DataFrame:
        plans, horizon = (
            future if future.shape[1] > len(KEY_COLUMNS) else None,
            len(future) // future["item_id"].nunique(),
        )
        return pipeline.predict_df(history, plans, prediction_length=horizon, freq=freq, cross_learning=cross_learning)

    return forecast


def create_timesfm(regression: str | None) -> Peer:
    """The official package. Its `regression` on the known columns is "pooled", for "each" series, or left out."""

    def forecast(history: pd.DataFrame, future: pd.DataFrame, freq: str) -> pd.DataFrame:
        pairs = [(past, future[future["item_id"] == name]) for name, past in history.groupby("item_id")]
        batches = [[pair] for pair in pairs] if regression == "each" else [pairs]
        columns = future.columns.drop(KEY_COLUMNS).tolist() if regression else []
        deciles = np.concatenate([_forecast_timesfm(batch, columns) for batch in batches])
        return build_decile_frame(future, np.maximum(deciles, 0) if history["target"].min() >= 0 else deciles)

    return forecast


def _forecast_timesfm(pairs: list[tuple[pd.DataFrame, pd.DataFrame]], columns: list[str]) -> np.ndarray:
    histories, horizon = [fill_gaps(past["target"].to_numpy(float)) for past, _ in pairs], len(pairs[0][1])
    model = compile_timesfm(max(map(len, histories)), horizon, len(pairs), return_backcast=bool(columns))
    if not columns:
        return model.forecast(horizon, histories)[1][..., 1:]
    known = [
        pd.concat(pair)[columns].astype(float).ffill().bfill().fillna(0).tail(len(values) + horizon)
        for pair, values in zip(pairs, histories, strict=True)
    ]
    _, quantiles = model.forecast_with_covariates(
        histories,
        dynamic_numerical_covariates={column: [each[column].to_numpy() for each in known] for column in columns},
        # An intercept for each series, whose prices have their own level.
        static_categorical_covariates={"series": range(len(pairs))} if len(pairs) > 1 else None,
    )
    return np.array(quantiles)[..., 1:]


CHRONOS_PEERS = {"chronos-2": partial(create_chronos, False), "chronos-2-cross": partial(create_chronos, True)}
COVARIATE_PEERS: dict[str, Callable[[], Peer]] = {
    **CHRONOS_PEERS,
    "timesfm-no-covariates": partial(create_timesfm, None),
    "timesfm-xreg-pooled": partial(create_timesfm, "pooled"),
    "timesfm-xreg-each": partial(create_timesfm, "each"),
}
