from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import TINY_DECODER, make_seasonal_series, make_tiny_checkpoint
from icf import Forecaster
from icf.core.panel import Panel
from icf.inference.decoding import decode_deciles
from icf.inference.tokenization import make_calibration_tokens, tokenize_sequences
from icf.model.config import View
from icf.model.quantization import freeze_model
from icf.predictor import create_model


def load_tiny_model(**settings):
    return make_tiny_checkpoint(**settings).load_model(create_model)[0].requires_grad_(False)


def compute_packed_states(model, series):
    has_separator = np.arange(len(series)) < len(series) - 1
    tokens = tokenize_sequences(Panel.from_series(series), has_separator).tokens
    return model.decoder(tokens, model.decoder.build_packed_scopes(tokens, [sum(tokens.lengths)]))


@pytest.mark.parametrize("cross_layers", range(TINY_DECODER.layers + 1))
def test_a_later_value_never_changes_an_earlier_state(cross_layers):
    model = load_tiny_model(cross_layers=cross_layers)
    series = make_seasonal_series(3, 96)
    before = compute_packed_states(model, series)
    series[1][64:] += 1e6
    after = compute_packed_states(model, series)
    # Three patches and a separator, then the two untouched patches of the second example.
    torch.testing.assert_close(after[:6], before[:6], rtol=0, atol=0)
    assert not torch.allclose(after[6], before[6])
    assert torch.allclose(after[-1], before[-1]) == (cross_layers == 0)


@pytest.mark.parametrize("cross_layers", range(1, TINY_DECODER.layers + 1))
@pytest.mark.parametrize("visible_examples", [0, 1, 3])
def test_the_cached_pass_equals_the_packed_pass(cross_layers, visible_examples):
    model = load_tiny_model(cross_layers=cross_layers)
    examples, target = (
        [y[: 20 + 30 * index] for index, y in enumerate(make_seasonal_series(3, 90))],
        make_seasonal_series(1, 70, seed=1),
    )
    example_tokens = tokenize_sequences(Panel.from_series(examples), np.ones(3, dtype=bool)).tokens
    tokens, visible = (
        tokenize_sequences(Panel.from_series(target)).tokens,
        torch.tensor([sum(example_tokens.lengths[:visible_examples])]),
    )
    decoder = model.decoder
    cached = decoder(tokens, decoder.build_target_scopes(tokens, decoder.encode_examples(example_tokens), visible))
    packed = compute_packed_states(model, examples[:visible_examples] + target)[-3:]
    torch.testing.assert_close(cached, packed, rtol=1e-4, atol=1e-4)


def test_the_key_value_cache_equals_decoding_again():
    def decode_medians(series, steps):
        model = load_tiny_model()
        return decode_deciles(model.decoder, model.config.views, Panel.from_series(series), steps)[..., 4]

    series = [y[: 40 + 35 * index] for index, y in enumerate(make_seasonal_series(3, 120))]
    cached = decode_medians(series, 150)
    expected = decode_medians([np.append(y, forecast[:128]) for y, forecast in zip(series, cached, strict=True)], 22)
    np.testing.assert_allclose(cached[:, 128:], expected, rtol=1e-4)


def test_a_direct_view_takes_one_pass_up_to_spread_steps():
    decoder, series, passes = load_tiny_model().decoder, Panel.from_series(make_seasonal_series(3, 70)), []

    def decode_both_views(steps):
        return [decode_deciles(decoder, [View(256, feeds_back=choice)], series, steps) for choice in (True, False)]

    with decoder.register_forward_hook(lambda *_: passes.append(1)):
        autoregressive, direct = decode_both_views(TINY_DECODER.spread_steps)
    assert len(passes) == 2 + 1
    np.testing.assert_allclose(direct[:, :128], autoregressive[:, :128], rtol=1e-5)
    tokens = tokenize_sequences(series)
    last_tokens = np.cumsum(tokens.tokens.lengths) - 1
    head_output = decoder.spread_head(decoder(tokens.tokens, decoder.build_target_scopes(tokens.tokens)))[
        last_tokens
    ].numpy()
    medians = tokens.mean[last_tokens, None] + tokens.deviation[last_tokens, None] * head_output[:, 5::10]
    np.testing.assert_allclose(direct[:, 128:, 4], medians[:, 128:], rtol=1e-4)
    np.testing.assert_array_equal(*decode_both_views(TINY_DECODER.spread_steps + 1))


def test_the_separator_gets_a_gradient_through_the_cross_example_layers():
    model = load_tiny_model(cross_layers=1, in_context=None).requires_grad_()
    compute_packed_states(model, make_seasonal_series(2))[-1].sum().backward()
    assert model.decoder.separator.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("settings", "name"), [({}, "in_context.separator"), ({"cross_layers": 2, "in_context": None}, "decoder.separator")]
)
def test_the_separator_changes_the_forecast_only_with_examples(settings, name):
    checkpoint = make_tiny_checkpoint(**settings)
    other = replace(checkpoint, tensors=checkpoint.tensors | {name: -50 * checkpoint.tensors[name]})
    target, *examples = make_seasonal_series()
    one, two = (Forecaster(variant, precision="float32") for variant in (checkpoint, other))
    assert np.abs(one.predict(target, 6, examples).median - two.predict(target, 6, examples).median).max() > 1e-4
    np.testing.assert_array_equal(one.predict(target, 6, None).median, two.predict(target, 6, None).median)


def test_freezing_merges_lora():
    model = load_tiny_model(lora_rank=2)
    for name, parameter in model.named_parameters():
        if "lora_up" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    before = compute_packed_states(model, make_seasonal_series(1))
    torch.testing.assert_close(
        compute_packed_states(freeze_model(model, "float32", make_calibration_tokens), make_seasonal_series(1)),
        before,
        rtol=1e-4,
        atol=1e-4,
    )


def test_the_last_layer_may_keep_only_some_tokens():
    decoder, tokens, selected = load_tiny_model().decoder, make_calibration_tokens(), torch.tensor([0, 40, 41, 90])
    all_states, selected_states = (
        decoder(tokens, decoder.build_target_scopes(tokens), variant) for variant in (None, selected)
    )
    torch.testing.assert_close(selected_states, all_states[selected])
