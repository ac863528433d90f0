"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import zswarm
from tests.optim.test_script_checks import MISTAKES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def is_program(code):
    """The guide's script needs a second machine, and has a test of its own."""
    return re.search(r"^import zswarm$", code, re.MULTILINE) and "sys.argv" not in code


@each_page
def test_programs_run_and_fragments_parse(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        compile(code, page.name, "exec")
        if is_program(code):
            Path("example.py").write_text(code)
            runpy.run_path("example.py", run_name="__main__")
    assert not re.search("|".join(MISTAKES), caplog.text)


@each_page
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in zswarm.__all__ if name not in manual and name[0] != "_"] == []
