import numpy as np
import pytest
import torch

import autoencoder
from helpers import make_tiny_checkpoint
from icf.predictor import load_predictor
from network_helpers import create_network_checkpoint


@pytest.mark.parametrize("create_checkpoint", [make_tiny_checkpoint, create_network_checkpoint])
def test_shifting_a_state_changes_only_that_target(create_checkpoint):
    predictor = load_predictor(create_checkpoint(), precision="float32")
    sample = autoencoder.sample_panel(np.random.default_rng(0))
    before, states = autoencoder.forecast_with_states(predictor, sample)
    shift = torch.zeros_like(states)
    shift[2] = torch.linspace(-3, 3, states.shape[1])
    after, _ = autoencoder.forecast_with_states(predictor, sample, shift)
    assert np.flatnonzero((after.quantiles != before.quantiles).any((1, 2))).tolist() == [2]


def test_the_autoencoder_reconstructs_low_rank_states(monkeypatch):
    monkeypatch.setattr(autoencoder, "TRAINING_STEPS", 150)
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(500, 3, generator=generator) @ torch.randn(3, 16, generator=generator)
    model = autoencoder.train_autoencoder(states[100:])
    assert model.compute_unexplained_variance(states[:100]) < 0.1
    assert (model.encode(states) > 0).sum(1).max() <= autoencoder.ACTIVE_COUNT


def test_auc_counts_ties_as_one_half():
    activations = np.array([[0, 0, 3], [0, 1, 2], [0, 2, 1], [0, 3, 0]])
    assert autoencoder.compute_auc(activations, np.array([False, False, True, True])).tolist() == [0.5, 1, 0]


def test_precision_counts_the_labels_of_the_highest_activations():
    activations = np.array([[0, 3], [1, 0], [2, 2], [3, 1]])
    assert autoencoder.compute_precision(activations, np.array([False, False, True, True]), 0.5).tolist() == [1, 0.5]
