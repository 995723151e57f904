import numpy as np
import pytest

import biases
import chaos
import probing
from baselines import create_seasonal_naive
from biases import BIASES, HISTORY_LENGTH, STEPS
from probes import PROBES
from store import ScoreStore, read_scores


def create_model(forecast_medians):
    return lambda task: np.repeat(forecast_medians(task)[..., None], 9, -1)


CONSTANT_MODEL = create_model(
    lambda task: np.array([np.full(task.horizon, values[-24:].mean()) for values in task.history])
)


def test_the_pattern_loss_ignores_the_level():
    pattern, background = np.sin(STEPS), 40 * np.sin(STEPS / 15)
    for share in (0, 0.5, 1):
        model = create_model(lambda _, share=share: (share * pattern + background + 3)[None, HISTORY_LENGTH:])
        assert biases.compute_pattern_loss(model, np.random.default_rng(0), pattern, background) == pytest.approx(
            1 - share
        )


@pytest.mark.parametrize("name", BIASES)
def test_a_constant_forecast_shows_every_bias(name):
    assert probing.compute_median_error(BIASES[name], CONSTANT_MODEL) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("is_low", "level"), [(True, 1), (False, 41)])
def test_two_levels_are_forecast_at_the_named_one(is_low, level):
    def model(task):
        assert task.history[0][-24:].mean() == pytest.approx(level, abs=0.3)
        return CONSTANT_MODEL(task)

    biases.probe_two_levels(model, np.random.default_rng(0), is_low)


def test_chaotic_examples_contain_none_of_the_outcomes(monkeypatch):
    point_count = chaos.EXAMPLE_COUNT * chaos.EXAMPLE_LENGTH + chaos.TARGET_COUNT * (
        chaos.HISTORY_LENGTH + chaos.PERIOD
    )
    monkeypatch.setattr(chaos, "integrate_trajectory", lambda _: np.arange(point_count, dtype=float))

    def forecast_exactly(task):
        assert task.related.values.max() < task.history.values.min()
        return np.array([values[-1] + 1 + np.arange(task.horizon) for values in task.history])

    assert chaos.compute_relative_error(create_model(forecast_exactly), None, "Lorenz") == 0


def test_a_model_that_ignores_examples_fails_the_conditioning_probes():
    probes = [probe for title, probe in PROBES.items() if title.startswith(("A rise", "A launch", "Halving"))]
    assert len(probes) == 14
    assert all(probing.compute_median_error(probe, create_seasonal_naive()) > probe.limit for probe in probes)


def test_a_stored_error_is_recomputed_only_if_its_probe_changes(tmp_path, monkeypatch):
    path, loaded = tmp_path / "probes.csv", []
    monkeypatch.setattr(probing, "load_model", lambda name, _: loaded.append(name) or create_seasonal_naive())
    first, second = list(BIASES.values())[:2]
    for probe, run_count in ((first, 1), (first, 1), (second, 2), (probing.Probe(second.compute_error, 0.001), 3)):
        probing.run_probes(ScoreStore(path), "biases", {"A wave": probe}, ["parroting"])
        assert len(loaded) == run_count
    table = probing.build_probe_table(read_scores(path), ["Another", "A wave"])
    error = probing.compute_median_error(second, create_seasonal_naive())
    assert table.to_dict() == {"Limit": {"A wave": "0.00"}, "parroting": {"A wave": f"**{error:.2f}**"}}
