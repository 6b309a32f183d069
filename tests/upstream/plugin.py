"""A pytest plugin that puts our classes in another package's place while its tests run."""

import functools
import re
import sys
from importlib import import_module

import pytest
import torch

import pg_plugins
from tests.upstream.selection import uses
from tests.upstream.suites import SUITES


def pytest_addoption(parser):
    parser.addoption("--replace-in", choices=SUITES, required=True, help="the package under test")


def pytest_configure(config):
    torch.set_num_threads(1)
    config.pluginmanager.register(Swap(config.getoption("replace_in")))


class Swap:
    def __init__(self, package):
        self.suite = SUITES[package]
        self.classes = [getattr(pg_plugins, name) for name in self.suite.algorithms]
        self.reached, self.traced, self.excepted = set(), set(), set()
        self.faults = []
        for cls in self.classes:
            stock = getattr(import_module(package), cls.__name__)
            # It can also be imported from the module that defines it, and from that one's package.
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] == package and vars(module).get(cls.__name__) is stock:
                    setattr(module, cls.__name__, cls)

    @pytest.fixture(autouse=True)
    def _watch_our_classes(self, request, monkeypatch):
        case, models = request.node.nodeid, []

        def watched(construct):
            @functools.wraps(construct)
            def __init__(model, *args, **kwargs):
                self.reached.add(case)
                construct(model, *args, **kwargs)
                models.append(model)

            return __init__

        for cls in self.classes:
            monkeypatch.setattr(cls, "__init__", watched(cls.__init__))
        yield
        if any("traced" in model.fast_path.values() for model in models):
            self.traced.add(case)

    def pytest_collection_modifyitems(self, config, items):
        ours = [item for item in items if uses(item, self.classes)]
        config.hook.pytest_deselected(items=[item for item in items if item not in ours])
        items[:] = ours

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if (pattern := self.suite.exceptions.get(item.originalname)) is None:
            return (yield)
        self.excepted.add(item.originalname)
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            if not re.search(pattern, str(error)):
                raise
            pytest.xfail(f"differs on purpose: {error}")
        pytest.fail("This passes now: take it off the list of exceptions.", pytrace=False)

    def pytest_sessionfinish(self, session):
        if session.config.getoption("keyword"):  # Counts say nothing of a hand-picked few.
            return
        least = self.suite.least_cases
        if len(self.reached) < least:
            self.faults.append(f"At least {least} cases should have reached our classes.")
        if 2 * len(self.traced) < least:
            self.faults.append("Most cases should have taken the fast path.")
        for name in sorted(self.suite.exceptions.keys() - self.excepted):
            self.faults.append(f"{name} is listed as an exception, but did not run.")
        if self.faults:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.line(
            f"{len(self.reached)} cases reached our classes, {len(self.traced)} on the fast path."
        )
        for fault in self.faults:
            terminalreporter.line(fault, red=True)
