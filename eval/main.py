"""The entry point of the evaluation: python eval/main.py COMMAND."""

from pathlib import Path

import click

from accuracy import Protocol, score_models
from demo import run_demo
from models import MODELS, NAIVE
from probes import PROBE_KINDS, get_probes
from probing import build_probe_table, run_probes
from report import render_report
from results import LONG_PARTS, PARTS, make_parts
from store import ScoreStore, get_latest_checkpoint_id, read_scores, select_checkpoint
from suites import load_datasets
from tables import format_markdown, select_setting
from tasks import SETTINGS

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_CHECKPOINT = click.option("--checkpoint", help="A directory, for the icf models. Default: the shipped checkpoint.")
_OUTPUT = click.option("--output", "output_directory", type=_DIRECTORY, required=True, help="Where scores are stored.")
_MODELS = click.option("--model", "names", type=click.Choice(MODELS), multiple=True, default=["icf", "icf-zero-shot"])


@click.group(context_settings={"show_default": True})
def cli() -> None:
    """Measure icf. An interrupted run resumes."""


@cli.command("results", epilog=f"Parts: {', '.join(PARTS)}. Long parts: {', '.join(LONG_PARTS)}.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS | LONG_PARTS), metavar="[PART]...")
@click.option("--data", "data_directory", type=_DIRECTORY, default="data", help="Holds train, eval and covariates.")
def make_results(parts: tuple[str, ...], data_directory: Path) -> None:
    """Remake the docs' tables and figures; by default all but the long parts."""
    make_parts(parts or list(PARTS), data_directory)


@cli.command("score")
@click.option("--data", "data_directory", type=_DIRECTORY, help="A directory of panels. Default: M1, M3 and Tourism.")
@click.option("--suite", help="'paper' for the Chronos datasets, or a split of the catalog.")
@click.option("--dataset", "dataset_names", multiple=True, help="Score only these.")
@click.option("--setting", "settings", type=click.Choice(SETTINGS), multiple=True, default=["whole"])
@click.option("--max-series", type=click.IntRange(1), default=Protocol.max_series, help="Of each panel.")
@click.option("--origins", "origin_count", type=click.IntRange(1), default=Protocol.origin_count)
@_MODELS
@_CHECKPOINT
@_OUTPUT
def score_datasets(
    data_directory: Path | None,
    suite: str | None,
    dataset_names: tuple[str, ...],
    settings: tuple[str, ...],
    max_series: int,
    origin_count: int,
    names: tuple[str, ...],
    checkpoint: str | None,
    output_directory: Path,
) -> None:
    """Score models on panels, and write results.csv and report.md."""
    store, datasets = ScoreStore(output_directory / "results.csv"), load_datasets(data_directory, suite, dataset_names)
    protocol = Protocol(max_series, origin_count, checkpoint)
    score_models(store, datasets, settings, list(dict.fromkeys([NAIVE, *names])), protocol)
    scores = read_scores(store.path)
    (output_directory / "report.md").write_text(
        render_report(select_checkpoint(scores, get_latest_checkpoint_id(scores)))
    )


@cli.command("probe")
@click.option("--kind", type=click.Choice(PROBE_KINDS), default="probes")
@click.option("--only", "title_filter", default="", help="Run the probes whose titles contain this text.")
@_MODELS
@_CHECKPOINT
@_OUTPUT
def probe_models(
    kind: str, title_filter: str, names: tuple[str, ...], checkpoint: str | None, output_directory: Path
) -> None:
    """Run the synthetic probes, and print their table."""
    store = ScoreStore(output_directory / "probes.csv")
    probes = {title: probe for title, probe in get_probes(kind, None).items() if title_filter in title}
    run_probes(store, kind, probes, names, checkpoint)
    scores = select_setting(read_scores(store.path), kind)
    click.echo(format_markdown(build_probe_table(scores[scores["model"].isin(names)], list(probes))))


@cli.command("demo")
@click.argument("figure_path", type=click.Path(dir_okay=False, path_type=Path), default="demo.png")
def show_demo(figure_path: Path) -> None:
    """Forecast real series with and without examples."""
    run_demo(figure_path)


if __name__ == "__main__":
    try:
        cli()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
