"""Where a study is kept. No message or repr shows the password in its URL."""

import secrets
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

# Optuna imports these at first use. Done here, it is done once and not in every forked worker.
import alembic.migration  # noqa: F401
import optuna.storages._rdb.models  # noqa: F401
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from sqlalchemy import URL, NullPool, make_url
from sqlalchemy.exc import SQLAlchemyError

HEARTBEAT_SECONDS = 2
GRACE_SECONDS = 30  # A trial with no heartbeat for this long counts as dead.
_MAX_RETRIES = 3
_LOCK_SECONDS = 300
_ATTEMPTS = 3


@dataclass(frozen=True)
class Address:
    url: URL = field(repr=False)
    name: str
    # Workers cache a study by its address. This keeps a recreated study from matching the old one.
    token: str = field(default_factory=secrets.token_hex)

    @classmethod
    def parse(cls, storage: str | None, default_file: Path, name: str) -> Self:
        try:
            url = make_url(storage) if storage else URL.create("sqlite", database=str(default_file))
        except SQLAlchemyError, ValueError:
            url = None
        # Without its "@host", a password of digits passes for a port.
        misread = url and ("@" in f"{url.host}{url.database if url.host else ''}" or _no_port(url))
        if url is None or misread:
            raise ValueError(
                "the storage must be a URL such as sqlite:///study.db or "
                "postgresql://user:password@host/database, with any @ in the password as %40"
            )
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ValueError("workers cannot share a storage in memory: name a file")
            url = url.set(database=str(Path(str(url.database)).expanduser().resolve()))
        return cls(url, name)

    def __str__(self) -> str:
        return self.url.set(query={}).render_as_string(hide_password=True)

    def open(self, prepared: bool = False) -> RDBStorage:
        """Connect, with retries, since commands that start together race to create the tables.

        If the storage is `prepared`, its tables are known to be there and of the right version.
        """
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt / 2)
            try:
                return self._storage(prepared)
            except (SQLAlchemyError, StorageInternalError, ImportError) as error:
                problem = str(getattr(error, "orig", None) or error.__cause__ or error)
        for secret in (self.url.password, self.url.query.get("password")):
            problem = problem.replace(str(secret), "***") if secret else problem
        raise ValueError(f"cannot open the storage {self}: {problem}")

    def _storage(self, prepared: bool) -> RDBStorage:
        waiting = {"timeout": _LOCK_SECONDS} if self.url.get_backend_name() == "sqlite" else {}
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            return RDBStorage(
                self.url.render_as_string(hide_password=False),
                # With no pool, no connection goes stale or is inherited by a forked worker.
                {"poolclass": NullPool, "connect_args": waiting},
                skip_compatibility_check=prepared,
                skip_table_creation=prepared,
                heartbeat_interval=HEARTBEAT_SECONDS,
                grace_period=GRACE_SECONDS,
                heartbeat_stale_trial_callback=RetryHeartbeatStaleTrialCallback(_MAX_RETRIES),
            )


def _no_port(url: URL) -> bool:
    return not 0 <= (url.port or 0) < 2**16


@contextmanager
def one_commit(storage: RDBStorage) -> Iterator[None]:
    """Keep all of the block's writes or none. Optuna would connect and sync the disk for each."""
    sessions = storage.scoped_session
    with storage.engine.begin() as connection:
        sessions.registry.set(sessions.session_factory(bind=connection))
        try:
            yield
        finally:
            sessions.remove()
