"""AutoETS and Chronos-2 on every level of a hierarchy, reconciled by hierarchicalforecast's MinT."""

import numpy as np
import pandas as pd

from icf.core.metrics import DECILES, MEDIAN_INDEX, NORMAL_DECILES
from icf.core.panel import Panel
from icf.io.calendar import calendar_from_freq
from peers import create_chronos, fill_gaps, fit_statistical_model
from tasks import Task

MAX_SEASON = 24  # AutoETS fits no longer one
PEER_NAMES = ("AutoETS, MinT", "Chronos-2, MinT")


def forecast_reconciled_peers(
    wide: pd.DataFrame, summing_matrix: np.ndarray, freq: str, horizon: int
) -> dict[str, np.ndarray]:
    """Return deciles [nodes, horizon, 9]. `wide` has a row per series; `summing_matrix` ends with the identity.

    Chronos-2 has no fitted values, so both are reconciled with the shrunk covariance of AutoETS' residuals.
    """
    from hierarchicalforecast.methods import MinTrace

    series = [np.pad(values, (wide.shape[1] - len(values), 0)) for values in map(fill_gaps, wide.to_numpy())]
    histories, season = summing_matrix @ np.array(series), round(calendar_from_freq(freq).seasons.short)
    models = [fit_statistical_model("AutoETS", history, season if season <= MAX_SEASON else 1) for history in histories]
    fits = [model.predict(horizon, level=[80]) | model.predict_in_sample() for model in models]
    in_sample, ets, high = (np.array([np.asarray(fit[name]) for fit in fits]) for name in ("fitted", "mean", "hi-80"))
    panel = Panel.from_series(list(histories))
    deciles = create_chronos("amazon/chronos-2", batch_size=256, cross_learning=True)(Task(panel, panel, horizon, 1))
    bases = {
        PEER_NAMES[0]: (ets, high - ets),
        PEER_NAMES[1]: (deciles[..., MEDIAN_INDEX], (deciles[..., -1] - deciles[..., 0]) / 2),
    }
    peers = {}
    for name, (center, half_width) in bases.items():
        reconciled = MinTrace("mint_shrink").fit_predict(
            S=summing_matrix,
            y_hat=center,
            y_insample=histories,
            y_hat_insample=in_sample,
            sigmah=np.maximum(half_width / NORMAL_DECILES[-1], 1e-6),
            level=[20, 40, 60, 80],
            intervals_method="normality",
            num_samples=200,
            seed=0,
        )
        quantiles = np.insert(np.sort(reconciled["quantiles"]), MEDIAN_INDEX, reconciled["mean"], axis=-1)
        assert quantiles.shape[-1] == len(DECILES)
        peers[name] = np.maximum(quantiles, 0) if histories.min() >= 0 else quantiles
    return peers
