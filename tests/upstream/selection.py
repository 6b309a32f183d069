"""Tells, without running it, whether a test case uses one of some classes."""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator

import pytest


def uses(item: pytest.Function, classes: Collection[type]) -> bool:
    """Whether a parameter is one of the classes or its name, or the test or a fixture names one."""
    names = {cls.__name__ for cls in classes}
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    for value in parameters:
        if any(value is cls for cls in classes):
            return True
        if isinstance(value, str) and value.upper() in names:
            return True
    fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
    functions = [f for f in (item.function, *fixtures) if f.__module__ == item.module.__name__]
    return any(names.intersection(_called_names(function)) for function in functions)


def _called_names(function) -> Iterator[str]:
    """`X` for each `X(...)` and `X.method(...)`. Comparing a parameter with `X` does not use it."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        if isinstance(node, ast.Call):
            yield ast.unparse(node.func).partition(".")[0]
