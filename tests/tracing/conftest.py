import pytest

from pg_plugins.tracing import known


def forget_what_is_known():
    """Otherwise the cached answers would depend on which tests ran before."""
    for cached in vars(known).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()


@pytest.fixture
def as_library_code(monkeypatch):
    """The tests' own layers are recorded, as a library's would be, and are no islands."""
    monkeypatch.setattr(known, "_LIBRARIES", known._LIBRARIES | {"tests"})
    forget_what_is_known()
    yield
    forget_what_is_known()
