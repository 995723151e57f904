import re
import shlex
import shutil
from pathlib import Path

import pytest

from icf.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]
CODE_BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)


def uses_sktime(code):
    return "icf.sktime_forecaster" in code


@pytest.fixture
def sample_directory(tiny_model_directory, tmp_path, monkeypatch):
    """A working directory with the sample files, in which the tiny model is the default one."""
    shutil.copytree(ROOT / "docs" / "samples", tmp_path / "docs" / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("icf.model.checkpoint.SHIPPED", tiny_model_directory)


def run_code_blocks(blocks):
    namespace = {}
    for language, code in blocks:
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            with pytest.raises(SystemExit) as exit_info:
                main(shlex.split(line, comments=True)[1:])
            assert exit_info.value.code == 0, line


@pytest.mark.usefixtures("sample_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda x: x.name)
def test_code_blocks_run(page):
    run_code_blocks(block for block in CODE_BLOCK.findall(page.read_text()) if not uses_sktime(block[1]))


@pytest.mark.adapter
@pytest.mark.usefixtures("sample_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if uses_sktime(page.read_text())], ids=lambda x: x.name)
def test_sktime_code_blocks_run(page, request):
    pytest.importorskip("sktime")
    from icf.sktime_forecaster import _load_forecaster

    request.addfinalizer(_load_forecaster.cache_clear)
    setup_block, *blocks = CODE_BLOCK.findall(page.read_text())
    run_code_blocks([setup_block, *(block for block in blocks if uses_sktime(block[1]))])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
