from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf.core.distribution import QUANTILE_LEVELS
from icf.core.panel import Panel, Seasons
from icf.io.datasets import Dataset
from icf.model.network import Prediction
from icf.model.windows import ScaledWindows, Tokens
from icf.predictor import create_model
from icf.training.data.corpus import Corpus, Mixture
from icf.training.data.sample import PanelSample
from icf.training.decoder_loss import DecoderLoss
from icf.training.episodes import sample_batch, sample_panel_batch
from icf.training.losses import PretrainingLoss, compute_forecast_loss
from network_helpers import create_network_checkpoint

REAL_MIXTURE = [Dataset("real", Panel.from_series(make_seasonal_series(12), np.arange(12) * 5.0), "MS", 6, 12, {})]


@pytest.fixture
def model():
    return create_network_checkpoint().load_model(create_model)[0]


def run_network(model, batch):
    tokens = Tokens.from_counts(batch.token_counts, batch.token_count, batch.history_width)
    return model.network(batch, ScaledWindows.from_batch(batch), tokens)


@pytest.mark.parametrize("source", vars(Mixture()))
def test_every_source_gives_finite_gradients_that_reach_the_separator(model, source):
    corpus = Corpus(REAL_MIXTURE, Mixture(**dict.fromkeys(vars(Mixture()), 0) | {source: 1}))
    loss = PretrainingLoss(partial(sample_batch, corpus, token_count=256, max_examples=24), 0.4, token_steps=32)
    loss(model, loss.sample_batch(np.random.default_rng(0))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.network.parameters())
    assert model.network.separator.grad.any()
    assert all(parameter.grad is None for parameter in model.decoder.parameters())


@pytest.mark.parametrize("seed", range(10))
def test_no_training_query_depends_on_its_own_outcome(model, seed):
    training_batch = sample_batch(Corpus(REAL_MIXTURE, Mixture()), np.random.default_rng(seed), 192, 24)
    batch = training_batch.inputs
    expected = run_network(model, batch)
    for row, column in np.random.default_rng(seed).permutation(np.argwhere(training_batch.weights > 0))[:4]:
        window, values = batch.targets[row, column], batch.values.clone()
        values[batch.cutoffs[window] :][: training_batch.future_lengths[window]] += 1000
        changed = run_network(model, replace(batch, values=values))
        torch.testing.assert_close(changed.scale[row, column], expected.scale[row, column])
        torch.testing.assert_close(
            changed.prediction.quantiles[row, column], expected.prediction.quantiles[row, column], rtol=1e-3, atol=1e-3
        )


def test_no_token_depends_on_a_later_patch(model):
    panel = Panel.from_series(make_seasonal_series(3, 400), 0, Seasons(12, 12))
    batch = sample_panel_batch(panel, 6, np.random.default_rng(1)).inputs
    window = batch.token_counts.argmax()
    values, last = batch.values.clone(), batch.token_counts.cumsum(0)[window] - 1
    values[batch.cutoffs[window] - 32 : batch.cutoffs[window]] *= 5
    before, after = (run_network(model, replace(batch, values=each)).token_states for each in (batch.values, values))
    torch.testing.assert_close(before[last - 2 : last], after[last - 2 : last], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(before[last], after[last], atol=0.01)


@pytest.mark.parametrize("zero_share", [0, 0.35])
def test_the_loss_is_flat_at_the_true_quantiles_and_mean(zero_share):
    def invert_cdf(levels):
        return -((1 - levels) / (1 - zero_share)).log().clamp(max=0)

    outcome, levels = invert_cdf((torch.arange(4000) + 0.5) / 4000)[:, None], torch.tensor(QUANTILE_LEVELS)
    quantiles, mean = invert_cdf(levels).requires_grad_(), torch.tensor([1.0 - zero_share], requires_grad=True)
    prediction, ones = Prediction(quantiles.expand(4000, 1, -1), mean.expand(4000, 1)), torch.ones(4000, 1)
    compute_forecast_loss(prediction, outcome, 0 * ones, outcome == 0, ones, ones, ones).mean().backward()
    assert torch.cat([quantiles.grad[levels > zero_share], mean.grad]).abs().max() < 1e-4
    assert (quantiles.grad[levels < zero_share] > 1e-3).all()  # pushed below the floor, to come out as exact zeros


def test_unrelated_series_can_be_sampled_at_a_given_frequency():
    monthly, daily = Seasons(12, 12), Seasons(7, 365.25)
    real = [
        Dataset(str(each), Panel.from_series(make_seasonal_series(length=24), 0, each), "", 6, 1, {})
        for each in (monthly, daily)
    ]
    corpus, rng = Corpus(real, Mixture()), np.random.default_rng(0)
    samples = [PanelSample(np.ones((1, 30)), 6, seasons) for seasons in (daily, Seasons(24, 168))]
    assert {corpus.sample_same_frequency(rng, samples[0], 3).seasons for _ in range(10)} == {daily}
    assert corpus.sample_same_frequency(rng, samples[1], 3) is None


@pytest.mark.parametrize("seed", range(5))
def test_timesfm_is_scored_only_after_every_earlier_example_has_ended(seed):
    config = make_tiny_checkpoint(cross_layers=2, cross_examples=8, cross_length=40).config
    context = DecoderLoss(lambda _: (REAL_MIXTURE[0].panel, 6), config).sample_context(np.random.default_rng(seed))
    sequences = context.sequences
    first_dates = sequences.get_dates(np.arange(len(sequences)), context.min_cutoffs)
    assert (first_dates[1:] >= np.maximum.accumulate(sequences.ends)[:-1]).all()
