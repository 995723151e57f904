from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf import Forecaster
from icf.core.panel import Panel, Seasons
from icf.format2.collate import build_layout, pack_layout
from icf.format2.forecasting import sample_chunks
from icf.format2.heads import Prediction, restore_exact_zeros
from icf.predictor import PanelRequest, load_predictor


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(make_tiny_checkpoint(), precision="float32")


@pytest.fixture
def contexts(predictor):
    target, *examples = make_seasonal_series()
    targets, pool = (Panel.from_series(series, seasons=Seasons(12, 12)) for series in ([target[-8:]], examples))
    (chunk,) = sample_chunks([PanelRequest(targets, pool)], 6, "calendar", budget=384, seed=0)
    return pack_layout(build_layout([chunk.context], [6]), torch.device("cpu")).contexts


def predict_deciles(predictor, contexts):
    return predictor.model.in_context(contexts).conditioned.deciles


def test_an_example_reaches_the_target_only_if_its_separator_is_visible(predictor, contexts):
    windows = contexts.windows
    column = int((~windows.outcome[contexts.examples[0]].isnan()).all(1).nonzero()[0])
    row = contexts.examples[0, column]
    changed = {name: getattr(windows, name).clone() for name in ("outcome", "summary")}
    for tensor in changed.values():
        tensor[row] += 3
    other = replace(contexts, windows=replace(windows, **changed))
    assert not predict_deciles(predictor, contexts).equal(predict_deciles(predictor, other))

    visible = contexts.visible.clone()
    visible[..., column] = False
    torch.testing.assert_close(
        *(predict_deciles(predictor, replace(variant, visible=visible)) for variant in (contexts, other)),
        rtol=0,
        atol=0,
    )


def test_without_visible_examples_the_forecast_is_unconditioned(predictor, contexts):
    output = predictor.model.in_context(replace(contexts, visible=torch.zeros_like(contexts.visible)))
    assert output.conditioned.deciles.equal(output.unconditioned.deciles[contexts.targets])
    assert not output.attention.any()


def test_attention_is_a_share_of_the_visible_examples(predictor, contexts):
    attention = predictor.model.in_context(contexts).attention
    assert attention.sum().item() == pytest.approx(1, abs=1e-5)


def test_reads_outcome_affects_only_forecasts_with_examples(tiny_forecaster):
    config = tiny_forecaster.checkpoint.config
    config = replace(config, in_context=replace(config.in_context, reads_outcome=False))
    ablated = Forecaster(replace(tiny_forecaster.checkpoint, config=config), precision="float32")
    target, *examples = make_seasonal_series()
    assert not np.array_equal(
        ablated.predict(target, 6, examples).median, tiny_forecaster.predict(target, 6, examples).median
    )
    np.testing.assert_array_equal(
        ablated.predict(target, 6, None).median, tiny_forecaster.predict(target, 6, None).median
    )


def test_the_small_model_is_the_full_one_on_a_short_history(tiny_forecaster):
    small = Forecaster(tiny_forecaster.checkpoint.drop_base(), precision="float32")
    target, *examples = make_seasonal_series()
    assert small.checkpoint.config.decoder is None
    np.testing.assert_array_equal(
        *(variant.predict(target[:8], 6, examples).quantiles for variant in (small, tiny_forecaster))
    )
    assert not np.allclose(*(variant.predict(target, 6, examples).quantiles for variant in (small, tiny_forecaster)))


def test_a_zero_decile_is_restored_only_after_a_small_shift():
    source = Prediction(torch.tensor([[0, 0, 0, 0, 0.01, 1, 2, 3, 4]]), torch.ones(1))
    fused = Prediction(torch.tensor([[0, 0.001, 0.02, 0.5, 0.05, 1, 2, 3, 4]]), torch.ones(1))
    restored = restore_exact_zeros(fused, source, torch.zeros(1))
    torch.testing.assert_close(restored.deciles, torch.tensor([[0, 0, 0, 0.5, 0.05, 1, 2, 3, 4]]))
