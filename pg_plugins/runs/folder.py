"""A run's folder: the names of its files, and who may write them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from pg_plugins.runs.files import lock_file, refuse_overwriting, write_file
from pg_plugins.runs.settings import Settings, read_config

DEFAULT_PARENT = Path("runs")
BEST_SETTINGS = "best.yaml"  # In a study's folder, these are the settings of model.zip.

# Raises ValueError unless the run at hand goes on with the one whose settings a folder has saved.
Check = Callable[["RunFolder", Settings], None]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.zip"
        self.best_model = path / "best_model.zip"
        self.settings = path / "settings.yaml"
        self.command = path / "command.yaml"  # The user's settings, if a preset was used.
        self.origin = path / "origin.yaml"  # Names the model that the run started from, if any.
        self.log = path / "progress.csv"
        self.evaluations = path / "evaluations.csv"
        self.curve = path / "curve.png"
        self.tracking_key = path / "tracking.txt"
        self.result = path / "result.yaml"  # Written last: it marks the run as finished.

    def of_seed(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def seeds(self) -> list[Path]:
        """The folders in this one that hold the run of a seed."""
        return sorted(file.parent for file in self.path.glob(f"seed-*/{self.settings.name}"))

    def saved_settings(self) -> Settings | None:
        """The settings of the run that was started here, if any. Those always have a seed."""
        data = read_config(self.settings) if self.settings.exists() else {}
        return None if data.get("seed") is None else Settings.from_data(data)

    def saved_origin(self) -> Path | None:
        return Path(str(read_config(self.origin).get("model"))) if self.origin.exists() else None

    def kept(self, file: Path, step: int) -> Path:
        """Where a file of the run that finished at `step` is kept once the run goes further."""
        return file.with_stem(f"{file.stem}-{step}")

    def check_room_to_keep(self, step: int) -> None:
        kept = self.kept(self.model, step)
        if kept.exists() and kept.read_bytes() != self.model.read_bytes():
            raise ValueError(f"{kept} would be overwritten. Move it away to extend the run")

    def keep_finished(self, step: int) -> None:
        """Set aside the model and the result, which leaves the run unfinished."""
        write_file(self.kept(self.model, step), self.model.read_bytes())
        if self.result.exists():
            self.result.replace(self.kept(self.result, step))

    @contextmanager
    def claimed(self, check: Check) -> Iterator[RunFolder]:
        """Lock the folder. It must hold no run, or one that passes `check`."""
        with _folder_unless_empty(self.path), ExitStack() as stack:
            try:
                stack.enter_context(lock_file(self.path / ".lock", blocking=False))
            except TimeoutError:
                raise ValueError(f"{self.path} is in use by another process") from None
            if saved := self.saved_settings():
                check(self, saved)
            elif self.seeds():
                raise ValueError(
                    f"{self.path} holds several seeds. Pass --seeds, or choose another folder "
                    "with --out"
                )
            else:
                models, tables = (self.model, self.best_model), (self.log, self.evaluations)
                settings = self.settings, self.command, self.origin
                refuse_overwriting([*models, *settings, *tables, self.curve, self.result])
            yield self


def model_at(path: Path) -> Path:
    """The file itself, or a folder's model.zip."""
    model = RunFolder(path).model if path.is_dir() else path
    if not model.is_file():
        seeds = RunFolder(path).seeds()
        advice = f". Name one seed's folder, such as {seeds[0]}" if seeds else ""
        raise ValueError(f"there is no model at {model}{advice}")
    return model


def settings_beside(model: Path) -> Path | None:
    """The settings of the run or the study in whose folder the model lies."""
    files = RunFolder(model.parent).settings, model.parent / BEST_SETTINGS
    return next(filter(Path.exists, files), None)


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
def default_folder(settings: Settings, check: Check) -> Iterator[RunFolder]:
    """Claim the latest run in runs/ that passes `check`, or else a new numbered folder there."""
    stem = re.sub(r"[^\w.-]", "_", f"{settings.algo}-{settings.env}")
    suffixes = (path.name.removeprefix(f"{stem}-") for path in DEFAULT_PARENT.glob(f"{stem}-*"))
    taken = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    with ExitStack() as stack:
        for number in chain(reversed(taken), count(max(taken, default=0) + 1)):
            folder = RunFolder(DEFAULT_PARENT / f"{stem}-{number}")
            if number in taken and not folder.settings.exists():
                continue
            with suppress(ValueError):
                stack.enter_context(folder.claimed(check))
                break
        yield folder
