import numpy as np
import pytest

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf.core.panel import Panel, Seasons
from icf.training import finetune as module
from icf.training.finetune import finetune
from icf.training.validation import Holdout
from network_helpers import create_network_checkpoint

PANEL = Panel.from_series(make_seasonal_series(6, 60), 0, Seasons(12, 12))
START = create_network_checkpoint()


def stub_scores(monkeypatch, before, after):
    """Set the MASE at each origin, of the untuned model and of the trial."""
    scores = iter([*before, *after])
    monkeypatch.setattr(Holdout, "compute_mase", lambda *_: next(scores))


def get_changed_names(start, tuned):
    return [name for name, value in tuned.tensors.items() if not value.equal(start.tensors.get(name, value + 1))]


@pytest.mark.parametrize(("method", "part"), [("head", "_head."), ("lora", "lora_"), ("full", "")])
@pytest.mark.parametrize(
    ("start", "prefix"),
    [(START, "network."), (make_tiny_checkpoint(in_context=None), "decoder.")],
    ids=["network", "base"],
)
def test_the_method_chooses_the_weights(method, part, start, prefix, monkeypatch):
    stub_scores(monkeypatch, [4, 4, 4], [3, 3, 3])
    result = finetune(start, PANEL, 6, method, steps=2)
    names = get_changed_names(start, result.checkpoint)
    assert (result.steps, result.origin_count, result.mase_before, result.mase_after) == pytest.approx((2, 3, 4, 3))
    assert names and all(name.startswith(prefix) and part in name for name in names)


@pytest.mark.parametrize(
    "start",
    [START.drop_base(), make_tiny_checkpoint().drop_base(), make_tiny_checkpoint(in_context=None)],
    ids=["small", "format-2", "base"],
)
def test_training_gains_and_a_run_by_steps_repeats(start):
    one, two = (finetune(start, PANEL, 6, "full", steps=6, learning_rate=3e-3) for _ in range(2))
    assert one.checkpoint.id == two.checkpoint.id != start.id
    assert one.mase_after < one.mase_before


def test_a_trial_that_loses_at_one_origin_is_rejected(monkeypatch):
    stub_scores(monkeypatch, [4, 4, 4], [1, 1, 4.1])
    result = finetune(START, PANEL, 6, steps=1)
    assert (result.checkpoint.id, result.mase_after) == (START.id, result.mase_before)


def test_the_trial_never_sees_the_held_out_horizons_and_the_kept_weights_do(monkeypatch):
    ids = []
    monkeypatch.setattr(
        module, "_score_holdouts", lambda each, _: ids.append(each.id) or (each, np.array([1 / len(ids)]))
    )
    other = Panel.from_series([np.r_[values[:-18], 3 * values[-18:]] for values in PANEL], 0, PANEL.seasons)
    one, two = (finetune(START, panel, 6, steps=3).checkpoint.id for panel in (PANEL, other))
    assert ids[1] == ids[3] != START.id
    assert one != two


@pytest.mark.parametrize("series", [np.arange(7.0), np.full(40, 3.0)])
def test_a_panel_with_nothing_to_learn_is_refused(series):
    with pytest.raises(ValueError, match="needs a series that varies"):
        finetune(START, Panel.from_series([series]), 6)


def test_a_panel_with_gaps_and_young_series_trains_past_the_longest_output():
    series = [*make_seasonal_series(2, 300, 7), np.arange(3.0), np.arange(132.0), np.array([np.nan])]
    series[0][[5, 160, 161, 299]] = np.nan
    result = finetune(START, Panel.from_series(series, 0, Seasons(7, 365.25)), 130, steps=1)
    assert 0 < result.mase_after <= result.mase_before < np.inf
