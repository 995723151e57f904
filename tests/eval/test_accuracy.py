import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import accuracy
import baselines
import icf_models
import main
import models
import peers
import suites
from accuracy import Protocol, evaluate_models, score_models
from helpers import make_seasonal_series
from icf.core.panel import Panel, Seasons
from icf.io.datasets import Dataset, read_catalog, read_dataset
from network_helpers import create_network_checkpoint
from store import ScoreStore, read_scores
from tasks import SETTINGS, Task, generate_tasks

EVAL_DATA = Path(__file__).parents[3] / "shared" / "data" / "eval"


@pytest.fixture
def data_directory(tmp_path):
    """Two panels, with gaps and a constant series."""
    for seed, name in enumerate(("one", "two")):
        series = [*make_seasonal_series(5, seed=seed), np.full(60, 3.0)]
        series[0][[10, 57]] = np.nan
        times = list(pd.date_range("2019-01-01", periods=60, freq="MS"))
        targets = [values.astype("float32") for values in series]
        frame = pd.DataFrame({"id": list("abcdef"), "timestamp": [times] * 6, "target": targets})
        frame.to_parquet(tmp_path / f"{name}.parquet")
    entries = [{"name": name, "freq": "MS", "horizon": 6, "seasonality": 12} for name in ("one", "two")]
    (tmp_path / "catalog.json").write_text(json.dumps(entries))
    return tmp_path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("network")
    create_network_checkpoint().save(directory)
    return str(directory)


def create_launch_dataset():
    """Launches of one shape and different sizes, six steps apart."""
    series = [size * 0.8 ** np.arange(30) for size in range(10, 20)]
    return Dataset("", Panel.from_series(series, 6.0 * np.arange(10)), "W", 4, 1, {})


@pytest.mark.skipif(not EVAL_DATA.exists(), reason="the evaluation panels are not part of the repository")
def test_seasonal_naive_matches_the_published_scores():
    exact_copies = [entry for entry in read_catalog(EVAL_DATA) if entry.get("exact_copy")]
    assert exact_copies
    for entry in exact_copies:
        scores = evaluate_models([models.NAIVE], generate_tasks(read_dataset(EVAL_DATA, entry), "whole", 10**6, 1))
        expected = entry["published_seasonal_naive_mase"]
        assert scores[models.NAIVE]["mase"] == pytest.approx(expected, rel=1e-3), entry["name"]


@pytest.mark.adapter
def test_the_adapter_and_the_metrics_agree_with_fev(data_directory, checkpoint):
    fev = pytest.importorskip("fev")
    from icf.fev_model import ICFModel

    levels = [digit / 10 for digit in range(1, 10)]
    path = str(data_directory / "one.parquet")
    task = fev.Task(path, horizon=6, seasonality=12, extra_metrics=["WQL"], quantile_levels=levels)
    expected = task.evaluation_summary(ICFModel(checkpoint, precision="float32").fit_predict(task), "icf")
    tasks = generate_tasks(suites.load_datasets(data_directory)[0], "whole", 100, 1)
    scores = evaluate_models(["icf-float32"], tasks, checkpoint)["icf-float32"]
    assert (scores["mase"], scores["wql"]) == pytest.approx((expected["MASE"], expected["WQL"]), rel=1e-4)


@pytest.mark.parametrize(
    ("setting", "name"),
    [("whole", "icf-float32"), ("short", "icf-float32"), ("few", "icf-float32"), ("whole", "icf-small-10-random-0")],
)
def test_future_values_change_no_forecast(checkpoint, setting, name):
    """Series end on different dates, so the others' histories contain values from the first one's future."""
    series, ends = np.array(make_seasonal_series(9, 80)), np.arange(9) * 3.0

    def build_task(values):
        dataset = Dataset("", Panel.from_series(list(values), ends, Seasons(12, 12)), "MS", 6, 12, {})
        return next(generate_tasks(dataset, setting, 100, 1))

    clean, truth = build_task(series)
    start, row = clean.history.ends.min(), clean.history.ends.argmin()
    corrupted, corrupted_truth = build_task(np.where(ends[:, None] + np.arange(-80, 0) >= start, 1e12, series))
    assert corrupted.related.values.max() == corrupted_truth.outcome[row].max() == 1e12 > truth.outcome.max()
    model = models.load_model(name, checkpoint)
    np.testing.assert_allclose(model(corrupted)[row], model(clean)[row], rtol=0.01 if "random" in name else 1e-4)


def test_each_setting_builds_the_task_that_it_describes(data_directory):
    one, two = suites.load_datasets(data_directory)
    cases = {name: next(generate_tasks(one, name, 4, 1, [one, two])) for name in SETTINGS if not name.startswith("age")}
    sizes = {
        name: (set(task.history.lengths), len(task.history), len(task.related)) for name, (task, _) in cases.items()
    }
    assert (sizes["whole"], sizes["short"], sizes["launch-4"]) == (({54}, 4, 6), ({8}, 2, 4), ({4}, 3, 6))
    assert (sizes["history-2"], sizes["history-128"]) == (({2}, 2, 4), ({54}, 2, 4))
    assert np.isin(np.nan_to_num(cases["unrelated"][0].related.values), np.nan_to_num(two.panel.values)).all()
    np.testing.assert_array_equal(cases["launch-4"][1].outcome[0], one.panel[3][4:10])


def test_the_mean_curve_is_exact_for_one_shape_and_uses_only_earlier_launches(checkpoint):
    dataset, model = create_launch_dataset(), models.load_model("mean-curve")
    task, truth = next(generate_tasks(dataset, "age-3", 10, 1))
    np.testing.assert_allclose(model(task)[..., 4], truth.outcome)
    task, truth = next(generate_tasks(dataset, "age-0", 10, 1))
    assert not task.history.has_values.any()
    assert (truth.outcome[0, 0], model(task)[0, 0, 4]) == (15, 12)
    assert np.isfinite(models.load_model("icf", checkpoint)(task)).all()


def test_peers_get_related_series_only_up_to_the_launch_date():
    panel = Panel.from_series([np.arange(end - 30, end) for end in (30, 35, 40, 45)], np.array([30, 35, 40, 45]))
    task, _ = next(generate_tasks(Dataset("", panel, "W", 4, 1, {}), "launch-2", 10, 1))
    for rows, related in peers.generate_batches(task, 100, True):
        assert max(map(max, related)) == task.history.ends[rows[0]] - 1


def test_a_run_resumes_and_recomputes_only_what_changed(data_directory, checkpoint, monkeypatch):
    path, evaluated = data_directory / "results.csv", []

    def record_call(names, *arguments):
        evaluated.append(names)
        if len(evaluated) == 2:
            raise KeyboardInterrupt
        return evaluate_models(names, *arguments)

    def run(max_series):
        datasets, protocol = suites.load_datasets(data_directory), Protocol(max_series, 1, checkpoint)
        score_models(ScoreStore(path), datasets, ["whole"], ["parroting", "icf"], protocol)

    monkeypatch.setattr(accuracy, "evaluate_models", record_call)
    with pytest.raises(KeyboardInterrupt):
        run(100)
    for max_series, call_count in ((100, 3), (100, 3), (3, 5)):
        run(max_series)
        assert len(evaluated) == call_count
    monkeypatch.setattr(models, "compute_code_checksum", lambda: 0)
    run(3)
    assert evaluated[5:] == [["icf"], ["icf"]]
    assert len(read_scores(path)) == 4


def test_the_score_command_writes_a_report(data_directory, checkpoint):
    output = data_directory / "output"
    arguments = ["score", f"--data={data_directory}", f"--checkpoint={checkpoint}", f"--output={output}", "--origins=1"]
    CliRunner().invoke(main.cli, arguments, catch_exceptions=False)
    mase = read_scores(output / "results.csv").pivot(index="dataset", columns="model", values="mase")
    assert f"| icf | {(mase['icf'] / mase[models.NAIVE]).prod() ** 0.5:.3f} (" in (output / "report.md").read_text()


def test_the_chronos_layout_and_the_default_suite_load(data_directory):
    (data_directory / "monash_hospital").mkdir()
    for shard, name in enumerate(("one", "two")):
        (data_directory / f"{name}.parquet").rename(data_directory / "monash_hospital" / f"train-{shard}.parquet")
    assert len(suites.load_datasets(data_directory, "paper", ("monash_hospital",))[0].panel) == 12
    assert len(suites.PAPER_DATASETS) == 23
    assert sum(len(dataset.panel) for dataset in suites.load_datasets(None)) == 1001 + 2829 + 1311


def test_variants_differ_and_a_shared_control_equals_a_separate_one(data_directory, checkpoint):
    task, _ = next(generate_tasks(suites.load_datasets(data_directory)[0], "whole", 5, 1))
    names = ["icf", "icf-zero-shot", "icf-own-past", "icf-10-examples", "icf-small", "icf-small-10-random-0"]
    forecasts = models.forecast_with_models(names, task, checkpoint)
    assert len({deciles.tobytes() for deciles in forecasts.values()}) == len(names)
    separate = models.load_model("icf-zero-shot", checkpoint)(task)
    np.testing.assert_allclose(forecasts["icf-zero-shot"], separate, rtol=0.01)


def test_the_oracle_selects_for_each_series():
    candidates = np.broadcast_to(np.array([1.0, 5.0])[:, None, None, None], (2, 2, 3, 9))
    selected = accuracy.select_in_hindsight(candidates, np.array([[4, 4, np.nan], [2, 2, 2]]))
    assert selected[:, 0, 0].tolist() == [5, 1]


def test_the_fine_tuned_model_is_deterministic(data_directory, checkpoint):
    task, _ = next(generate_tasks(suites.load_datasets(data_directory)[0], "whole", 3, 1))
    model = icf_models.create_fine_tuned(checkpoint, "lora", 2, "small")
    np.testing.assert_array_equal(model(task), model(task))


def test_parroting_copies_an_example_only_as_far_as_it_was_known():
    series = np.random.default_rng(0).random(60)
    for end, is_copied in ((0, True), (20, False)):
        task = Task(Panel.from_series([series[10:40]]), Panel.from_series([series], end), 5, 1)
        median = baselines.create_parroting(8, examples=True)(task)[0, :, 4]
        assert np.array_equal(median, series[40:45]) == is_copied


def test_the_ets_interval_stays_bounded_on_promoted_sales():
    pytest.importorskip("statsforecast")
    rng = np.random.default_rng(0)
    sales = Panel.from_series(list(rng.lognormal(3, 0.4, (20, 100)) * np.where(rng.random((20, 100)) < 0.1, 30, 1)))
    deciles = peers.create_statistical("AutoETS", 512, 24)(Task(sales, sales, 12, 1))
    assert deciles.max() < 3 * sales.values.max()


def test_boosted_tree_features_contain_no_value_after_the_cutoff():
    from boosted_trees import build_features

    values, series, cutoffs, steps = np.arange(100.0), np.zeros(20, int), np.full(20, 70), np.arange(20)
    clean, corrupted = (
        build_features(Panel.from_series([each], 0, Seasons(7, 30.5)), series, cutoffs, steps, 100)[0]
        for each in (values, np.where(values < 70, values, 1e9))
    )
    np.testing.assert_array_equal(clean, corrupted)
