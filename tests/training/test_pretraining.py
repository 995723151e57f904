import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf import Forecaster
from icf.core.panel import Panel
from icf.io.datasets import Dataset
from icf.predictor import create_model
from icf.training.decoder_loss import DecoderLoss
from icf.training.pretraining import load_start, read_splits, run_recipe
from icf.training.recipe import read_recipe
from icf.training.trainer import Schedule, train_model
from network_helpers import TINY_NETWORK, create_network_checkpoint

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(autouse=True)
def use_few_validation_panels(monkeypatch):
    monkeypatch.setattr("icf.training.pretraining._SYNTHETIC_DATASETS", 2)


def get_toy_overrides(output_directory, *stages):
    """Shrink a recipe to a few steps, from random weights."""
    overrides = [f"output={output_directory}", "start=null"]
    overrides += [f"model.decoder.{key}={value}" for key, value in vars(make_tiny_checkpoint().config.decoder).items()]
    settings = ["tokens=96", "schedule.steps=3", "schedule.warmup=0", "schedule.validate_every=3", "schedule.workers=0"]
    return overrides + [f"{stage}.{setting}" for stage in stages for setting in settings]


def test_the_network_recipe_makes_a_checkpoint_at_toy_size(tmp_path, capsys):
    overrides = get_toy_overrides(tmp_path, "pretrain", "examples")
    overrides += [f"model.network.{key}={value}" for key, value in vars(TINY_NETWORK).items() if value]
    overrides += ["examples.examples=16", "examples.compile=false", "examples.validation_batches=1"]
    make_tiny_checkpoint(in_context=None, views=make_tiny_checkpoint().config.views).save(tmp_path / "base")
    directory = run_recipe(read_recipe(RECIPES / "network.toml", [*overrides, f"start={tmp_path / 'base'}"]))
    assert "synthetic panels" in capsys.readouterr().err
    for size in ("full", "small"):
        assert np.isfinite(
            Forecaster.from_pretrained(directory, size=size).predict(make_seasonal_series(), 6, "auto").quantiles
        ).all()
    log = [json.loads(line) for line in (tmp_path / "examples-state.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log] == [0, 3]
    assert log[1]["token"] != log[0]["token"] and log[1]["distillation"] > 0


def test_the_paper_recipe_makes_a_checkpoint_at_toy_size(tmp_path):
    overrides = [*get_toy_overrides(tmp_path, "decoder"), "model.cross_layers=2", "model.cross_examples=4"]
    directory = run_recipe(read_recipe(RECIPES / "paper.toml", [*overrides, "decoder.validation_series=1"]))
    assert np.isfinite(Forecaster.from_pretrained(directory).predict(make_seasonal_series(), 6, "auto").quantiles).all()


@pytest.mark.parametrize("start", [make_tiny_checkpoint(), create_network_checkpoint()], ids=["format-2", "format-3"])
def test_pretraining_continues_from_a_checkpoint(tmp_path, start):
    start.save(tmp_path / "start")
    overrides = [f"output={tmp_path}", f"start={tmp_path / 'start'}", "examples.tokens=96", "examples.examples=16"]
    overrides += ["examples.schedule.steps=4", "examples.schedule.warmup=0", "examples.schedule.learning_rate=1e-3"]
    result = Forecaster.from_pretrained(run_recipe(read_recipe(RECIPES / "own_panels.toml", overrides))).checkpoint
    assert result.config == start.config and result.tensors.keys() == start.tensors.keys()
    first, last = (json.loads(line) for line in (tmp_path / "examples-state.jsonl").read_text().splitlines())
    assert last["step"] == 4 and last["validation"] != first["validation"]
    is_changed = any(not value.float().allclose(start.tensors[key], atol=1e-3) for key, value in result.tensors.items())
    assert is_changed == (last["validation"] < first["validation"])


def test_a_recipe_runs_on_two_processes_with_a_worker_each(tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", "--main_process_port=29571"]
    recipe = [RECIPES / "continue_pretraining.py", RECIPES / "tiny.toml", f"output={tmp_path}"]
    subprocess.run([*launch, *recipe, "examples.schedule.workers=1"], check=True)
    assert Forecaster.from_pretrained(tmp_path / "checkpoint").predictor.uses_examples


def test_a_killed_run_ends_as_an_uninterrupted_one(tmp_path):
    def train_weights(state_file, call_count):
        model, calls = make_tiny_checkpoint(in_context=None).load_model(create_model)[0], iter(range(call_count))
        loss = DecoderLoss(lambda _: (Panel.from_series(make_seasonal_series()), 12), model.config, tokens=16)

        class InterruptedLoss:
            sample_batch = loss.sample_batch

            def __call__(self, model, batch):
                if next(calls, None) is None:
                    raise KeyboardInterrupt
                return loss(model, batch)

        def validate(model):
            return {"validation": loss(model, loss.sample_batch(np.random.default_rng(9))).item()}

        schedule = Schedule(steps=6, validate_every=2, warmup=0, muon=True)
        progress = train_model(model, InterruptedLoss(), validate, schedule, state_file)
        assert progress.best_score < progress.log[0]["validation"]
        return model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        train_weights(tmp_path / "state.safetensors", 3)
    torch.testing.assert_close(train_weights(tmp_path / "state.safetensors", 4), train_weights(None, 6), rtol=0, atol=0)


def test_the_splits_stay_apart_and_an_eval_panel_is_never_read(tmp_path, monkeypatch):
    entries = [{"name": split, "split": split} for split in ("train", "validation", "eval")]
    monkeypatch.setattr("icf.training.pretraining.read_catalog", lambda _: entries)
    monkeypatch.setattr("icf.training.pretraining.read_dataset", lambda _, e: Dataset(e["name"], None, "", 1, 1, e))
    splits = read_splits(read_recipe(RECIPES / "tiny.toml", [f"data={tmp_path}", f"more_data=[{tmp_path}]"]))
    assert [dataset.name for dataset in splits.training] == ["train", "train"]
    assert [dataset.name for dataset in splits.validation] == ["validation"]


@pytest.mark.parametrize("key", ["model.cross_layer", "examples.schedule.step", "examples.token", "mixture.reel"])
def test_a_misspelled_setting_is_refused_before_any_work(tmp_path, key):
    with pytest.raises(ValueError, match=key.rpartition(".")[2]):
        run_recipe(read_recipe(RECIPES / "tiny.toml", [f"{key}=2", f"output={tmp_path / 'run'}"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_each_recipe_is_valid(path):
    recipe = read_recipe(path)
    assert recipe.output == f"runs/{path.stem}"
    assert load_start(recipe).config.uses_examples
