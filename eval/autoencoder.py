"""A top-k sparse autoencoder on the state that the network's output head reads, for synthetic panels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import rankdata
from torch import Tensor, nn

from icf.core.distribution import Distribution
from icf.core.panel import Panel, Seasons
from icf.inference.interface import PanelRequest, Predictor
from icf.predictor import forecast_panels
from icf.reporting.charts import BLUE, GREY
from icf_models import load_forecaster
from models import get_icf_version
from store import ScoreStore
from tables import build_table, select_setting

PROPERTIES = {  # and the change in the forecast that each label predicts
    "season": "a larger yearly amplitude",
    "trend": "a steeper slope",
    "launch": "a faster decay",
    "related examples": "a narrower interval",
}
PANEL_COUNT, TARGET_COUNT, EXAMPLE_COUNT = 500, 8, 6
TEST_PANEL_COUNT, CLAMPED_PANEL_COUNT = 125, 20
LENGTH, LAUNCH_AGE, HORIZON = 48, 6, 12
FEATURE_COUNT, ACTIVE_COUNT, TRAINING_STEPS = 512, 16, 1000


@dataclass(frozen=True)
class Sample:
    request: PanelRequest
    labels: np.ndarray  # bool, for each of PROPERTIES


class SparseAutoencoder(nn.Module):
    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.mean, self.scale = states.mean(0), states.var(0).mean().sqrt()
        self.directions = nn.Parameter(nn.functional.normalize(torch.randn(FEATURE_COUNT, states.shape[1])))
        self.encoder = nn.Linear(states.shape[1], FEATURE_COUNT)
        self.encoder.weight.data = self.directions.data / ACTIVE_COUNT**0.5

    def encode(self, states: Tensor) -> Tensor:
        activations = self.encoder((states - self.mean) / self.scale).relu()
        top = activations.topk(ACTIVE_COUNT)
        return torch.zeros_like(activations).scatter(-1, top.indices, top.values)

    def decode(self, features: Tensor) -> Tensor:
        return self.mean + self.scale * features @ nn.functional.normalize(self.directions)

    def compute_unexplained_variance(self, states: Tensor) -> Tensor:
        return (self.decode(self.encode(states)) - states).square().sum() / (states - states.mean(0)).square().sum()


def train_autoencoder(states: Tensor) -> SparseAutoencoder:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        autoencoder = SparseAutoencoder(states)
        optimizer = torch.optim.Adam(autoencoder.parameters(), 2e-3)
        for _ in range(TRAINING_STEPS):
            optimizer.zero_grad()
            autoencoder.compute_unexplained_variance(states[torch.randint(len(states), (256,))]).backward()
            optimizer.step()
    return autoencoder.requires_grad_(False)


def sample_panel(rng: np.random.Generator) -> Sample:
    """Each property is present with probability one half, independently. Unrelated examples have other properties."""
    labels = rng.random(len(PROPERTIES)) < 0.5
    shape = _sample_shape(rng, labels)
    shapes = [shape if labels[-1] else _sample_shape(rng, rng.random(len(labels)) < 0.5) for _ in range(EXAMPLE_COUNT)]
    noise, length = rng.uniform(0.03, 0.1), LAUNCH_AGE if labels[2] else LENGTH

    def build_panel(curves: list[np.ndarray]) -> Panel:
        series = [curve * rng.lognormal(5, 0.5) * rng.lognormal(0, noise, len(curve)) for curve in curves]
        return Panel.from_series(series, 0, Seasons(12, 12))

    return Sample(PanelRequest(build_panel([shape[:length]] * TARGET_COUNT), build_panel(shapes)), labels)


def _sample_shape(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    steps = np.arange(LENGTH)
    season = rng.uniform(0.15, 0.4) * np.sin(2 * np.pi * (steps / 12 + rng.random()))
    trend, decay = rng.uniform(0.01, 0.03) * steps, np.log(0.1 + np.exp(-steps / rng.uniform(4, 10)))
    return np.exp(labels[:3] @ np.array([season, trend, decay]))


def forecast_with_states(
    predictor: Predictor, sample: Sample, shift: Tensor | None = None
) -> tuple[Distribution, Tensor]:
    """Return the forecast, and the targets' states. `shift` [targets, width] is added to the states first."""
    model: Any = predictor.model
    head = model.network.in_context_head if model.config.network else model.in_context.conditioned_head
    recorded = []

    def intercept_states(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Targets of one length and date form one row of the batch, in their order.
        recorded.append(inputs[0].reshape(TARGET_COUNT, -1).float().cpu())
        return inputs if shift is None else (inputs[0] + shift.to(inputs[0]), *inputs[1:])

    with head.register_forward_pre_hook(intercept_states):
        (forecast,) = forecast_panels(predictor, [sample.request], HORIZON)
    (states,) = recorded
    return forecast, states


def compute_auc(activations: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each column's area under the ROC curve."""
    positive_count = labels.sum()
    return (rankdata(activations, axis=0)[labels].mean(0) - (positive_count + 1) / 2) / (len(labels) - positive_count)


def compute_precision(activations: np.ndarray, labels: np.ndarray, share: float) -> np.ndarray:
    """Return the share of positive `labels` among the highest `share` of each column's activations."""
    return labels[np.argsort(-activations, axis=0)[: max(round(share * len(labels)), 1)]].mean(0)


def compute_effect_statistics(forecast: Distribution) -> np.ndarray:
    """Return [targets, PROPERTIES]: each statistic rises if the forecast changes as that label predicts."""
    steps, median = np.arange(HORIZON), forecast.median
    slope = np.polyfit(steps, median.T, 1)[0]
    amplitude = np.abs(median @ np.exp(2j * np.pi * steps / 12))
    width = (forecast.deciles[..., -1] - forecast.deciles[..., 0]).mean(1)
    return np.column_stack([amplitude, slope, -slope, -width])


def measure_clamping(
    predictor: Predictor,
    autoencoder: SparseAutoencoder,
    samples: Sequence[Sample],
    feature: int,
    value: float,
    index: int,
) -> float:
    """Return the share of targets whose forecast moves as property `index` predicts, with `feature` set to `value`."""
    changes = []
    direction = autoencoder.scale * nn.functional.normalize(autoencoder.directions)[feature]
    for sample in samples:
        before, states = forecast_with_states(predictor, sample)
        shift = (value - autoencoder.encode(states)[:, feature, None]) * direction
        after = forecast_with_states(predictor, sample, shift)[0]
        changes.append((compute_effect_statistics(after) - compute_effect_statistics(before))[:, index])
    return float((np.concatenate(changes) > 0).mean())


def run_autoencoder(store: ScoreStore, figure_path: Path, checkpoint: str | None = None) -> None:
    version = get_icf_version(checkpoint) | {"panels": PANEL_COUNT, "features": FEATURE_COUNT, "active": ACTIVE_COUNT}
    if store.contains(("reconstruction", "test", "icf-small"), version):
        return
    predictor, rng = load_forecaster(checkpoint, "small", "float32").predictor, np.random.default_rng(0)
    samples = [sample_panel(rng) for _ in range(PANEL_COUNT)]
    states = torch.cat([forecast_with_states(predictor, sample)[1] for sample in samples])
    labels = np.repeat([sample.labels for sample in samples], TARGET_COUNT, 0)
    is_test = np.arange(len(states)) < TEST_PANEL_COUNT * TARGET_COUNT
    autoencoder = train_autoencoder(states[~is_test])
    features, neurons = autoencoder.encode(states).numpy(), states.numpy()
    neurons = np.hstack([neurons, -neurons])  # a neuron may code a property by either sign

    figure = Figure(figsize=(10, 2.4), layout="constrained")
    for (index, name), axes in zip(enumerate(PROPERTIES), figure.subplots(1, len(PROPERTIES)), strict=True):
        has_label, values = labels[:, index], dict[str, float]()
        for kind, units in (("neuron", neurons), ("feature", features)):
            best = int(compute_auc(units[~is_test], has_label[~is_test]).argmax())
            values |= {kind: best, f"{kind}_auc": compute_auc(units[is_test][:, [best]], has_label[is_test])[0]}
        activations = features[:, best]
        # A sparse feature may mark only some cases of a property, so it also meets the neurons at its own firing rate.
        share = values["active_share"] = (activations[is_test] > 0).mean()
        neuron = compute_precision(neurons[~is_test], has_label[~is_test], share).argmax()
        pair = np.column_stack([activations, neurons[:, neuron]])[is_test]
        values["feature_precision"], values["neuron_precision"] = compute_precision(pair, has_label[is_test], share)
        value = float(np.median(activations[~is_test & (activations > 0)]))
        negatives = [sample for sample in samples[:TEST_PANEL_COUNT] if not sample.labels[index]][:CLAMPED_PANEL_COUNT]
        values["moved"] = measure_clamping(predictor, autoencoder, negatives, best, value, index)
        controls = rng.choice(np.flatnonzero(features.any(0)), len(negatives))
        values["control_moved"] = np.mean(
            [
                measure_clamping(predictor, autoencoder, [sample], control, value, index)
                for sample, control in zip(negatives, controls, strict=True)
            ]
        )
        store.save(("property", name, "icf-small"), version, values)
        groups = [activations[is_test & ~has_label], activations[is_test & has_label]]
        axes.hist(groups, 15, color=[GREY, BLUE], label=["absent", "present"], log=True)
        axes.set(title=name, xlabel=f"activation of feature {best}")
    figure.axes[0].set_ylabel("held-out targets")
    figure.axes[0].legend(frameon=False)
    figure.savefig(figure_path, dpi=100)
    summary = {
        "unexplained": float(autoencoder.compute_unexplained_variance(states[is_test])),
        "active": (features[is_test] > 0).sum(1).mean(),
        "dead": (~features.any(0)).mean(),
    }
    store.save(("reconstruction", "test", "icf-small"), version, summary)


def build_reconstruction_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {
        f"{FEATURE_COUNT}": {
            "Active for each state": f"{row.active:.1f}",
            "Never active": f"{row.dead:.0%}",
            "Unexplained variance, held out": f"{row.unexplained:.1%}",
        }
        for row in select_setting(scores, "reconstruction").itertuples()
    }
    return build_table(rows, "Features")


def build_feature_table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = {
        row.dataset.capitalize(): {
            "AUC: feature / neuron": f"{row.feature_auc:.2f} / {row.neuron_auc:.2f}",
            "Feature active for": f"{row.active_share:.0%}",
            "Precision: feature / neuron": f"{row.feature_precision:.0%} / {row.neuron_precision:.0%}",
            "Clamping should give": PROPERTIES[row.dataset],
            "Does so for": f"{row.moved:.0%}",
            "A random feature does for": f"{row.control_moved:.0%}",
        }
        for row in select_setting(scores, "property").itertuples()
    }
    return build_table(rows, "Property")
