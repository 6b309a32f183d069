"""The code in the README, the docs and the examples runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.scripts import run_script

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
    # Two updates run all the code that fifty do.
    run_script(re.sub(r"learn\(\d+0_000\b", "learn(4096", SCRIPTS[name]), tmp_path)


def test_a_script_that_fails_is_noticed(tmp_path):
    with pytest.raises(AssertionError, match="exited with 1"):
        run_script("if __name__ == '__main__': raise ValueError", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
