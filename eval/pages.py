"""Write the stored scores into the docs. A table stands directly below a line `<!-- table: NAME -->`."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

import autoencoder
import calibration
import headline
import paper
from covariates import build_covariate_table
from feature_speed import build_feature_speed_table
from footprint import build_footprint_table
from hierarchies import build_hierarchy_table
from icf.core.files import write_atomically
from inventory import build_inventory_table
from parity import build_parity_table
from probes import PROBE_KINDS, UNRELATED_PROBE
from probing import build_probe_table
from report import render_report
from speed import build_speed_table
from store import get_latest_checkpoint_id, lock_directory, read_scores, select_checkpoint, write_scores
from tables import build_table, compute_relative_errors, format_interval, format_markdown, select_setting

EXCLUDED_DATASETS = ["box_office_weekly"]  # methods differ on it by a factor of 3 or more, enough to shift a mean
RESULTS_DIRECTORY = Path("docs", "results")
STORE_NAMES = (
    *("results", "validation", "sampler", "precision", "covariates", "probes", "calibration"),
    *("inventory", "hierarchies", "autoencoder", "parity", "speed", "feature-speed", "footprint"),
)
TABLE_PATTERN = re.compile(r"^<!-- table: (\S+) -->\n(?:\|.*\n)*", re.MULTILINE)


def list_pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def read_current_scores(root: Path) -> dict[str, pd.DataFrame]:
    """Read every store, without the rows of other weights than those last scored on the evaluation panels."""
    scores = {name: read_scores(root / RESULTS_DIRECTORY / f"{name}.csv") for name in STORE_NAMES}
    checkpoint_id = get_latest_checkpoint_id(scores["results"])
    return {name: select_checkpoint(rows, checkpoint_id) for name, rows in scores.items()}


def build_tables(scores: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    included = _exclude_datasets(scores["results"])
    return {
        "headline": headline.build_headline_table(_compute_headline_errors(scores)),
        "examples": paper.build_example_gain_table(included),
        "models": paper.build_model_table(included),
        "claims": paper.build_claim_table(included),
        "sampler": paper.build_sampler_table(scores["sampler"]),
        "launch-ages": paper.build_launch_age_table(scores["validation"]),
        "launch-panels": paper.build_launch_panel_table(scores["validation"]),
        **{
            f"covariates-{split}": build_covariate_table(select_setting(scores["covariates"], split))
            for split in ("eval", "validation")
        },
        "calibration": calibration.build_calibration_table(scores["calibration"]),
        "bias": calibration.build_bias_table(scores["calibration"]),
        "inventory": build_inventory_table(scores["inventory"]),
        "hierarchy": build_hierarchy_table(scores["hierarchies"]),
        "official-package": build_parity_table(scores["parity"]),
        **{
            kind: build_probe_table(select_setting(scores["probes"], kind), [*titles, UNRELATED_PROBE])
            for kind, titles in PROBE_KINDS.items()
        },
        "reconstruction": autoencoder.build_reconstruction_table(scores["autoencoder"]),
        "features": autoencoder.build_feature_table(scores["autoencoder"]),
        "speed-real": build_speed_table(select_setting(scores["speed"], "real"), with_mean=True),
        "speed-shapes": build_speed_table(select_setting(scores["speed"], "shapes")),
        "feature-speed": build_feature_speed_table(scores["feature-speed"]),
        "footprint": build_footprint_table(scores["footprint"]),
        "precision": _build_precision_table(scores["precision"]),
    }


def insert_tables(text: str, tables: Mapping[str, pd.DataFrame]) -> str:
    def render_table(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{format_markdown(tables[match[1]])}" if match[1] in tables else match[0]

    return TABLE_PATTERN.sub(render_table, text)


def render_pages(root: Path) -> dict[Path, str]:
    """Return the text of every page with the stored scores. Unmarked tables get their own page."""
    scores = read_current_scores(root)
    tables = build_tables(scores)
    texts = {page: insert_tables(page.read_text(), tables) for page in list_pages(root)}
    marked = {name for text in texts.values() for name in TABLE_PATTERN.findall(text)}
    if unmarked := {name: table for name, table in tables.items() if name not in marked and not table.empty}:
        sections = "".join(f"\n## {name}\n\n{format_markdown(table)}" for name, table in unmarked.items())
        texts[root / RESULTS_DIRECTORY / "additional.md"] = f"# Additional results\n{sections}"
    return texts | {root / RESULTS_DIRECTORY / "report.md": render_report(scores["results"], EXCLUDED_DATASETS)}


def publish_results(root: Path) -> None:
    directory = root / RESULTS_DIRECTORY
    with lock_directory(directory):
        for path in directory.glob("*.csv"):
            write_scores(path, read_scores(path))  # drops superseded rows
        for page, text in render_pages(root).items():
            if not page.exists() or page.read_text() != text:
                with write_atomically(page) as temporary_path:
                    temporary_path.write_text(text)
        scores = read_current_scores(root)
        headline.draw_headline(_compute_headline_errors(scores), directory / "headline.png")
        paper.draw_curves(_exclude_datasets(scores["results"]), directory / "curves.png")


def _exclude_datasets(scores: pd.DataFrame) -> pd.DataFrame:
    return scores[~scores["dataset"].isin(EXCLUDED_DATASETS)]


def _compute_headline_errors(scores: Mapping[str, pd.DataFrame]) -> headline.Errors:
    return headline.compute_errors(scores["results"], scores["covariates"], EXCLUDED_DATASETS)


def _build_precision_table(scores: pd.DataFrame) -> pd.DataFrame:
    mase, wql = (compute_relative_errors(scores, metric, "icf-float32") for metric in ("mase", "wql"))
    titles = {"icf": "The default precision", "icf-small": "The small size"}
    rows = {
        title: {"MASE": format_interval(mase[name]), "WQL": format_interval(wql[name])}
        for name, title in titles.items()
        if name in mase
    }
    return build_table(rows, "Error over the full size's in float32")
