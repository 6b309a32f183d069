import pytest

from pg_plugins.tracing import known


@pytest.fixture
def as_library_code(monkeypatch):
    """The tests' own layers are recorded, as a library's would be, and are no islands."""
    monkeypatch.setattr(known, "_LIBRARIES", known._LIBRARIES | {"tests"})
