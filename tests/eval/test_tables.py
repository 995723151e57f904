import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

import headline
import paper
import report
from covariates import PROMOTION_DATASETS
from store import ScoreStore, get_latest_checkpoint_id, read_scores, select_checkpoint


def build_scores(setting, errors, datasets=("a", "b")):
    constants = {"setting": setting, "coverage": 0.8, "seen": "no", "made_with": json.dumps({})}
    return pd.DataFrame(
        {"dataset": dataset, "model": model, "mase": error, "wape": error, "wql": error**2} | constants
        for model, error in {"seasonal-naive": 2.0, **errors}.items()
        for dataset in datasets
    )


def test_concurrent_writers_lose_no_score(tmp_path):
    path, keys = tmp_path / "results.csv", [("whole", f"{index:03}", "icf") for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: ScoreStore(path).save(key, {}, {f"metric {int(key[1]) % 3}": 1.0}), keys))
    store = ScoreStore(path)
    assert all(store.contains(key, {}) for key in keys)


def test_scores_of_earlier_weights_are_dropped(tmp_path):
    store = ScoreStore(tmp_path / "results.csv")
    for model, version in (("icf-small", {"checkpoint": "old"}), ("icf", {"checkpoint": "new"}), ("base", {})):
        store.save(("whole", "a", model), version, {"mase": 1.0})
    scores = read_scores(store.path)
    assert select_checkpoint(scores, get_latest_checkpoint_id(scores))["model"].tolist() == ["icf", "base"]


def test_the_model_table_omits_incomplete_models_and_labels_those_of_a_release():
    complete = build_scores("whole", {"base": 1.6, "icf": 1.2, "0.2.0:fine-tuned-base": 1.4})
    table = paper.build_model_table(pd.concat([complete, build_scores("whole", {"fine-tuned": 1.0}).tail(1)]))
    assert table["MASE"].str[:5].to_dict() == {
        "TimesFM 2.5, zero-shot": "0.800",
        "TimesFM 2.5, fine-tuned (release 0.2.0)": "0.700",
        "**icf, in-context**": "0.600",
    }
    assert table.iloc[-1].tolist()[2:] == ["0.750 (0.750 to 0.750)", "2 of 2"]


def test_a_verdict_follows_the_interval():
    verdicts = [paper.judge_claim(pd.Series(ratios * 4), 1) for ratios in ([0.9, 0.95], [0.8, 1.2], [1.05, 1.1])]
    assert verdicts == ["Holds", "Not shown", "Does not hold"]


def test_losses_name_every_peer_in_every_setting():
    whole = build_scores("whole", {"icf": 1.0, "auto-ets": 0.5, "icf-small": 0.1})
    table = report.build_loss_table(pd.concat([whole, build_scores("short", {"icf": 1.0, "base": 0.99})]))
    assert table["Panels"].to_dict() == {
        "`whole`, against `auto-ets`": "`a` +100%, `b` +100%",
        "`whole`, against `seasonal-naive`": "None",
        "`short`, against `base`": "None",
        "`short`, against `seasonal-naive`": "None",
    }


def test_the_headline_takes_each_peer_at_its_best_and_only_panels_with_promotions(tmp_path):
    scores = pd.concat([build_scores("whole", {"icf": 1.0, "base": 1.6}), build_scores("whole", {"icf": 9}, ["films"])])
    peers = {"chronos-2": 1.4, "chronos-2-cross": 1.2, "timesfm-xreg-each": 1.4, "timesfm-xreg-pooled": 1.8}
    promotions = build_scores("eval", {"icf": 1.0, **peers}, PROMOTION_DATASETS)
    errors = headline.compute_errors(scores, pd.concat([promotions, build_scores("eval", {"icf": 9.0})]), ["films"])
    assert headline.build_headline_table(errors)[["**icf**", "Chronos-2", "TimesFM 2.5"]].T.to_dict("list") == {
        "Whole series (2 panels)": ["0.500 / 0.250", "not run", "0.800 / 0.640"],
        "Of those, unseen by TimesFM (2 panels)": ["0.500 / 0.250", "not run", "0.800 / 0.640"],
        "Promotions (4 panels)": ["0.500 / 0.250", "0.600 / 0.360", "0.700 / 0.490"],
    }
    headline.draw_headline(errors, tmp_path / "headline.png")
