"""The manual's examples run, and its site builds."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcp

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "docs/examples").glob("*.py"))
PYTHON_BLOCK = re.compile(r"^```python\n(?!--8<--)(.*?)^```", re.S | re.M)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if PYTHON_BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(example, capsys):
    runpy.run_path(str(example))  # each checks its own result
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_page(page, tmp_path, monkeypatch, capsys):
    """A page's blocks run in order, and each `print(...)  # text` prints that text."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in PYTHON_BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out.splitlines()
        assert set(re.findall(r"^print\(.*\)  # (.*)$", block, re.M)) <= set(printed)


def test_the_site_builds_and_the_reference_is_whole(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "-d", tmp_path], cwd=ROOT, check=True
    )
    assert set(re.findall(r"::: jaxcp\.(\w+)", (ROOT / "docs/reference.md").read_text())) == set(
        jaxcp.__all__
    )
