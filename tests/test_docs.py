"""The code in the README, the docs and the examples runs, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HOME = ROOT / "docs/index.md"  # The site's, which only includes the README.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {HOME})]
SCRIPTS = {
    page.name: code
    for page in PAGES
    if (code := "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)))
} | {example.name: example.read_text() for example in sorted(ROOT.glob("examples/*.py"))}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_code_runs(name, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPTS[name])
    run = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
