"""The parts of `make results`, in the order of their importance. Each skips what is stored and up to date."""

from collections.abc import Callable, Sequence
from pathlib import Path

import figures
from accuracy import ORACLES, Protocol, score_models
from autoencoder import run_autoencoder
from calibration import measure_calibration
from covariate_peers import CHRONOS_PEERS, COVARIATE_PEERS
from covariates import score_covariates
from demo import run_demo
from feature_speed import measure_feature_speed
from footprint import measure_footprint
from hierarchies import score_hierarchies
from inventory import measure_inventory
from models import EXAMPLE_BUDGETS, NAIVE
from pages import RESULTS_DIRECTORY, publish_results
from parity import measure_parity
from probes import get_probes
from probing import run_probes
from speed import measure_speed
from store import ScoreStore
from suites import load_datasets
from tasks import AGE_SETTINGS, HISTORY_SETTINGS, LAUNCH_SETTINGS

ROOT = Path(__file__).resolve().parents[1]
FULL, SMALL = ["icf", "icf-zero-shot"], ["icf-small", "icf-small-zero-shot"]
LAUNCHES, AGES = list(LAUNCH_SETTINGS.values()), list(AGE_SETTINGS.values())
LAUNCH_PROTOCOL, AGE_PROTOCOL, VALIDATION_PROTOCOL = Protocol(30), Protocol(12, 1), Protocol(16, 1)

type Step = Callable[[Path], None]  # takes the data directory


def open_store(name: str) -> ScoreStore:
    return ScoreStore(ROOT / RESULTS_DIRECTORY / f"{name}.csv")


def create_eval_step(settings: Sequence[str], names: Sequence[str], protocol: Protocol = Protocol()) -> Step:  # noqa: B008
    return lambda data: score_models(
        open_store("results"), load_datasets(data / "eval"), settings, [NAIVE, *names], protocol
    )


def create_validation_step(store_name: str, settings: Sequence[str], names: Sequence[str], protocol: Protocol) -> Step:
    return lambda data: score_models(
        open_store(store_name), load_datasets(data / "train", "validation"), settings, names, protocol
    )


def create_probe_step(kind: str, names: Sequence[str]) -> Step:
    return lambda data: run_probes(open_store("probes"), kind, get_probes(kind, data / "train"), names)


def create_covariate_step(split: str, names: Sequence[str], only_promotions: bool = False) -> Step:
    return lambda data: score_covariates(open_store("covariates"), data / "covariates", split, names, only_promotions)


def draw_figures(_: Path) -> None:
    run_demo(ROOT / "docs" / "demo.png")
    figures.draw_launch(ROOT / "docs" / "kettle.png")
    figures.draw_promotion(ROOT / "docs" / "promotion.png")


_BUDGET_MODELS = [f"icf-small-{budget}-examples" for budget in EXAMPLE_BUDGETS]
_SAMPLER_MODELS = ["icf-small-zero-shot", *ORACLES, *(name for members in ORACLES.values() for name in members)]
PARTS: dict[str, Sequence[Step]] = {
    "docs": [],
    "whole": [create_eval_step(["whole"], FULL + SMALL)],
    "short": [create_eval_step(["short"], FULL + SMALL), create_eval_step(LAUNCHES, FULL + SMALL[:1], LAUNCH_PROTOCOL)],
    "promotions": [create_covariate_step("eval", [NAIVE, *FULL, "icf-small"], only_promotions=True)],
    "probes": [create_probe_step("probes", ["icf", "icf-small"])],
    "covariates": [create_covariate_step("eval", ["icf", "icf-no-covariates"])],
    "calibration": [lambda data: measure_calibration(open_store("calibration"), data)],
    "inventory": [lambda data: measure_inventory(open_store("inventory"), data, ["icf"])],
    "launch-ages": [
        create_validation_step("validation", AGES[:1], ["icf"], AGE_PROTOCOL),
        create_validation_step("validation", AGES[1:], FULL, AGE_PROTOCOL),
    ],
    "curves": [
        create_eval_step(list(HISTORY_SETTINGS.values()), FULL),
        create_eval_step(["whole", "short"], _BUDGET_MODELS),
    ],
    "paper": [create_eval_step(["whole"], ["icf-small-own-past"]), create_eval_step(["few", "unrelated"], FULL)],
    "figures": [draw_figures],
    "autoencoder": [lambda _: run_autoencoder(open_store("autoencoder"), ROOT / RESULTS_DIRECTORY / "features.png")],
    "sampler": [create_validation_step("sampler", ["short", "whole"], _SAMPLER_MODELS, VALIDATION_PROTOCOL)],
    "biases": [create_probe_step("biases", ["icf", "icf-small"])],
    "chaos": [create_probe_step("chaos", [*FULL, "icf-small"])],
    "hierarchies": [lambda data: score_hierarchies(open_store("hierarchies"), data)],
    "covariates-validation": [create_covariate_step("validation", ["icf", "icf-no-covariates"])],
    "precision": [create_validation_step("precision", ["whole"], ["icf-float32", "icf", "icf-small"], Protocol(8, 1))],
    "noise-columns": [create_covariate_step("eval", ["icf-noise"])],
    "ablations": [create_eval_step(["whole"], ["icf-own-past"]), create_eval_step(["unrelated-whole"], FULL)],
    "parity": [lambda _: measure_parity(open_store("parity"))],
    "peers": [
        create_eval_step(["whole"], ["base", "chronos-2-cross", "parroting"]),
        create_eval_step(["short"], ["base", "chronos-2", "chronos-2-cross-bfloat16", "parroting"]),
        create_eval_step(LAUNCHES, ["base", "chronos-2-cross"], LAUNCH_PROTOCOL),
        create_covariate_step("eval", list(CHRONOS_PEERS)),
        create_covariate_step("eval", list(COVARIATE_PEERS), only_promotions=True),
        create_probe_step("probes", ["base", "chronos-2-cross"]),
        create_probe_step("biases", ["base", "chronos-2", "chronos-bolt"]),
        create_probe_step("chaos", ["base", "chronos-2-cross", "parroting", "parroting-examples"]),
    ],
    "inventory-peers": [
        lambda data: measure_inventory(open_store("inventory"), data, ["auto-ets", "chronos-2-cross", "chronos-2"])
    ],
    "launch-peers": [
        create_validation_step("validation", AGES, ["mean-curve", "median-curve"], AGE_PROTOCOL),
        create_validation_step("validation", AGES[1:], ["chronos-2", "chronos-2-cross-8"], AGE_PROTOCOL),
    ],
    "boosted-trees": [create_eval_step(["whole", "short"], ["boosted-trees"])],
    "speed": [
        lambda data: measure_speed(open_store("speed"), data, "shapes"),
        lambda data: measure_speed(open_store("speed"), data, "real"),
    ],
    "feature-speed": [lambda _: measure_feature_speed(open_store("feature-speed"))],
    "footprint": [
        lambda _: measure_footprint(
            open_store("footprint"), [(10, "CSV", "full"), (10, "CSV", "small"), (10_000, "CSV", "small")]
        )
    ],
}
LONG_PARTS: dict[str, Sequence[Step]] = {
    "million": [
        lambda _: measure_footprint(open_store("footprint"), [(count, "Parquet", "small") for count in (10**5, 10**6)])
    ],
    "other-peers": [
        create_eval_step(["whole"], ["base-long-history", "timesfm", "chronos-2", "chronos-bolt"]),
        create_eval_step(["whole"], ["auto-ets", "auto-theta", "auto-arima"]),
        create_covariate_step("validation", list(CHRONOS_PEERS)),
    ],
    "chronos-3": [create_eval_step(["whole", "short"], ["chronos-3"])],
    **{name: [create_eval_step(["whole"], [name])] for name in ("fine-tuned-small", "fine-tuned", "fine-tuned-base")},
}


def make_parts(names: Sequence[str], data_directory: Path) -> None:
    for name in names:
        for step in (PARTS | LONG_PARTS)[name]:
            step(data_directory)
    publish_results(ROOT)
