"""What a `train` command asks for, and what that comes to in a folder that may hold a run."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gymnasium import Space

from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder, default_folder
from pg_plugins.runs.models import completed
from pg_plugins.runs.origin import Origin
from pg_plugins.runs.settings import Settings, read_config
from pg_plugins.sb3.envs.seeds import SEED_LIMIT


@dataclass(frozen=True)
class Preset:
    """The settings that the user gave, when a preset supplies the others."""

    given: dict[str, Any]
    note: str  # Shown when a run starts.

    @property
    def command(self) -> dict[str, Any]:
        """The settings that identify a run to resume. The seed is compared separately."""
        return _without(self.given, "seed", "device")


@dataclass(frozen=True)
class Request:
    settings: Settings
    preset: Preset | None = None
    origin: Origin | None = None
    track: tuple[str, ...] = ()
    evaluates: bool = True
    env_workers: int | None = None

    @property
    def goal(self) -> float | None:
        """The return at which the env counts as solved, if it has one."""
        return self._env[1]

    @contextmanager
    def claimed(self, out: Path | None) -> Iterator[Claim]:
        """Lock `out`, or a folder in runs/. Any run there must be one that this goes on with."""
        self.check_env()  # A bad env is an error, and not a reason to try the next folder.
        if out is None:
            claim = default_folder(self.settings, self._check_default)
        else:
            claim = RunFolder(out).claimed(self.check)
        with claim as folder:
            saved = folder.saved_settings()
            origin = self.origin
            if origin is None and (model := folder.saved_origin()):
                origin = Origin(model)  # It may have been killed before its first checkpoint.
            yield Claim(self, folder, self._wanted(folder, saved), saved, origin)

    def check_env(self) -> None:
        completed(self.settings, self._env[0])

    def check(self, folder: RunFolder, saved: Settings) -> None:
        """Raise ValueError unless this is the folder's run, with steps left to take."""
        if self.is_finished_in(folder, saved):
            raise ValueError(
                f"{folder.path} holds a finished run. Extend it with --steps above "
                f"{saved.steps:,}, or choose another folder with --out"
            )

    def is_finished_in(self, folder: RunFolder, saved: Settings) -> bool:
        """Raises ValueError if the folder's run is another one. It may have had fewer steps."""
        wanted = self._wanted(folder, saved)
        longer = replace(saved, steps=max(saved.steps, wanted.steps))
        found = completed(longer, self._env[0]).differences(wanted)
        # Another algorithm or env changes many settings, which would bury the cause.
        found = [phrase for phrase in found if phrase.startswith(("algo ", "env "))] or found
        model, has_begun = folder.saved_origin(), folder.model.exists()
        if self.origin and has_begun and model != self.origin.model.resolve():
            found.append(f"start was {model or 'from scratch'}, not {self.origin.model}")
        if found:
            raise ValueError(
                f"{folder.path} holds a run whose {'; '.join(found)}. "
                "Choose another folder with --out"
            )
        return folder.result.exists() and wanted.steps == saved.steps

    def _check_default(self, folder: RunFolder, saved: Settings) -> None:
        self.check(folder, saved)
        if folder.saved_origin() and not self.origin:
            raise ValueError(f"{folder.path} holds a run that started from a model")

    @cached_property
    def _env(self) -> tuple[Space, float | None]:
        with closing(make_envs(self.settings, 1)) as env:
            spec = env.get_attr("spec")[0]
            return env.observation_space, getattr(spec, "reward_threshold", None)

    def _wanted(self, folder: RunFolder, saved: Settings | None) -> Settings:
        settings = self._as_started(folder, saved) if saved else self.settings
        if settings.seed is None:
            seed = saved.seed if saved else secrets.randbelow(SEED_LIMIT)
            settings = replace(settings, seed=seed)
        return completed(settings, self._env[0])

    def _as_started(self, folder: RunFolder, saved: Settings) -> Settings:
        """The saved settings if this same command started the run, even if its preset changed."""
        asked = self.settings
        if self.preset is None or not folder.command.exists():
            return asked
        earlier, command = read_config(folder.command), self.preset.command
        if _without(earlier, "steps") != _without(command, "steps"):
            return asked
        steps = saved.steps if earlier == command and "steps" not in command else asked.steps
        device = {"device": asked.arguments.get("device", "auto")}
        return replace(saved, steps=steps, seed=asked.seed, arguments=saved.arguments | device)


@dataclass(frozen=True)
class Claim:
    """A request that holds the lock of its folder."""

    request: Request
    folder: RunFolder
    settings: Settings  # Complete, with a seed.
    saved: Settings | None  # Those of the run that was there.
    origin: Origin | None

    def passes_an_end(self, step: int) -> bool:
        """Whether a model at `step` had taken all of its steps, and is now to take more."""
        if self.saved is None or not 0 < step < self.settings.steps:
            return False
        return step >= self.saved.steps or self.folder.result.exists()  # A callback may end it.

    def check_steps(self, step: int) -> None:
        if self.folder.result.exists() and not self.passes_an_end(step):
            raise ValueError(
                f"{self.folder.path} holds a finished run of {step:,} steps. To extend it, pass "
                "a larger --steps"
                if step
                else f"{self.folder.model} is missing, so the run there cannot be extended"
            )
        if self.passes_an_end(step):
            self.folder.check_room_to_keep(step)

    def note(self, step: int) -> str:
        """What to tell the user as a model at `step` starts to train."""
        if self.passes_an_end(step):
            kept = self.folder.kept(self.folder.model, step)
            return f"Extending the run in {self.folder.path}. Its model is kept as {kept.name}"
        if step:
            return f"Resuming from step {step:,} in {self.folder.path}"
        if self.origin:
            return f"Starting from the weights of {self.origin.model}"
        return self.request.preset.note if self.request.preset else ""

    def record(self, step: int) -> None:
        """Make the folder that of this run, which went on from `step`.

        After a kill at any point, the folder holds the earlier run or this one, finished or not.
        """
        folder, preset = self.folder, self.request.preset
        if self.passes_an_end(step):
            folder.keep_finished(step)
        if self.saved is None or self.saved.steps != self.settings.steps:
            write_file(folder.settings, self.settings.to_data())
            if preset:
                write_file(folder.command, preset.command)
        if self.origin and not step:
            write_file(folder.origin, {"model": str(self.origin.model.resolve())})


def _without(data: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}
