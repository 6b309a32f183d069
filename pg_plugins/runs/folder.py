"""A run's folder: the names of its files, and who may write them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from pg_plugins.runs.files import lock_file, refuse_overwriting
from pg_plugins.runs.settings import Settings, read_config

DEFAULT_PARENT = Path("runs")
BEST_SETTINGS = "best.yaml"  # In a study's folder, these are the settings of model.zip.

# Names the ways in which a folder's saved settings differ from those of the run at hand.
Comparison = Callable[["RunFolder", Settings], list[str]]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.zip"
        self.settings = path / "settings.yaml"
        self.command = path / "command.yaml"  # The user's settings, if a preset was used.
        self.log = path / "progress.csv"
        self.curve = path / "curve.png"
        self.result = path / "result.yaml"  # Written last: it marks the run as finished.

    def saved_settings(self) -> Settings | None:
        """The settings of the run that was started here, if any. Those always have a seed."""
        data = read_config(self.settings) if self.settings.exists() else {}
        return None if data.get("seed") is None else Settings.from_data(data)

    @contextmanager
    def claimed(self, differences: Comparison) -> Iterator[RunFolder]:
        """Lock the folder. It must hold no run, or an unfinished one with the same settings."""
        with _folder_unless_empty(self.path), ExitStack() as stack:
            try:
                stack.enter_context(lock_file(self.path / ".lock", blocking=False))
            except TimeoutError:
                raise ValueError(f"{self.path} is in use by another process") from None
            self._check_free(differences)
            yield self

    def _check_free(self, differences: Comparison) -> None:
        advice = "Choose another folder with --out"
        if (saved := self.saved_settings()) is None:
            refuse_overwriting(
                [self.model, self.settings, self.command, self.log, self.curve, self.result]
            )
        elif found := differences(self, saved):
            raise ValueError(f"{self.path} holds a run whose {'; '.join(found)}. {advice}")
        elif self.result.exists():
            raise ValueError(f"{self.path} holds a finished run. {advice}")


@contextmanager
def _folder_unless_empty(folder: Path) -> Iterator[None]:
    """Make the folder and its parents, and afterwards remove those of them that stayed empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


@contextmanager
def default_folder(settings: Settings, differences: Comparison) -> Iterator[RunFolder]:
    """Claim the stopped run with these settings in runs/, or else a new numbered folder there."""
    stem = re.sub(r"[^\w.-]", "_", f"{settings.algo}-{settings.env}")
    suffixes = (path.name.removeprefix(f"{stem}-") for path in DEFAULT_PARENT.glob(f"{stem}-*"))
    taken = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    with ExitStack() as stack:
        for number in chain(reversed(taken), count(max(taken, default=0) + 1)):
            folder = RunFolder(DEFAULT_PARENT / f"{stem}-{number}")
            if number in taken and not folder.settings.exists():
                continue
            with suppress(ValueError):
                stack.enter_context(folder.claimed(differences))
                break
        yield folder
