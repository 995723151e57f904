import re
from pathlib import Path

import pandas as pd

import pages
from models import get_checkpoint_id
from store import get_latest_checkpoint_id

ROOT = Path(__file__).parents[2]


def test_tables_match_the_stored_scores():
    for page, text in pages.render_pages(ROOT).items():
        assert page.read_text() == text, f"Run `make results PARTS=docs` for {page.name}."


def test_each_marker_is_unique_and_has_a_table_with_scores():
    markers = [name for page in pages.list_pages(ROOT) for name in pages.TABLE_PATTERN.findall(page.read_text())]
    tables = pages.build_tables(pages.read_current_scores(ROOT))
    assert sorted(markers) == sorted({name for name in markers if not tables[name].empty})


def test_the_published_scores_are_those_of_the_shipped_weights():
    scored_id = get_latest_checkpoint_id(pages.read_current_scores(ROOT)["results"])
    assert scored_id in (None, get_checkpoint_id(None)), "Run `make results`."


def test_the_readme_has_no_score_outside_its_table():
    prose = pages.TABLE_PATTERN.sub("", (ROOT / "README.md").read_text())
    assert re.findall(r"\d%|\b0\.\d|\d times", prose) == []


def test_only_the_table_below_a_marker_is_replaced():
    table = pd.DataFrame({"b": ["\\1"]}, pd.Index(["row"], name="a"))
    text = pages.insert_tables("<!-- table: x -->\n| old |\n\n| unmarked |\n", {"x": table})
    assert text == "<!-- table: x -->\n| a | b |\n| --- | --- |\n| row | \\1 |\n\n| unmarked |\n"
