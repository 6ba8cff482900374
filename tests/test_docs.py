"""Every code block of the manual runs."""

import re

import pytest

from benchmarks import publish
from implicit_ad._core.results import Code
from tests.scripts import ROOT, run

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n\n".join(BLOCK.findall(page.read_text())))
    run(tmp_path / "page.py", tmp_path)


def test_every_failure_is_in_the_manual():
    page = (ROOT / "docs" / "failures.md").read_text()
    assert [code.name for code in Code if code and f"`{code.name}`" not in page] == []


def test_the_readme_quotes_the_benchmarks():
    readme, manual = (x.read_text("utf-8") for x in (publish.README, publish.MANUAL))
    assert publish.with_headlines(readme, manual) == readme
