"""Every code block of the manual, and every example, runs."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from implicit_ad._core.results import Code
from tests.compilation import quick_environment

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(script, folder):
    """What `script` prints, in a process of its own, since it may set JAX's options."""
    options = quick_environment("tensorflow" in script.read_text()) | {"MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | options,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n\n".join(BLOCK.findall(page.read_text())))
    run(tmp_path / "page.py", tmp_path)


def test_every_failure_is_in_the_manual():
    page = (ROOT / "docs" / "failures.md").read_text()
    assert [code.name for code in Code if code and f"`{code.name}`" not in page] == []
