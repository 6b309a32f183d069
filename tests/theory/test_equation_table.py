import re
from importlib import import_module
from pathlib import Path


def test_each_function_in_the_table_of_equations_exists():
    page = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text(encoding="utf-8")
    names = re.findall(r"`(\w+)\.(\w+)`", page[page.index("| Equation |") :])
    assert len(names) > 20
    for module, name in names:
        assert callable(getattr(import_module(f"pg_plugins.functional.{module}"), name))
