"""The user's own classes and functions, which are all that settings may name beyond the stock ones.

Settings are data, and import nothing. They reach what `--import` has imported, and what a Python
caller has handed over.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from os import PathLike
from pathlib import Path
from typing import Any, Self

_ACTIVE: ContextVar[OwnCode] = ContextVar("own_code")


@dataclass(frozen=True)
class OwnCode:
    """Cloudpickle can send this to a worker, where `active` imports the same modules."""

    sources: tuple[
        tuple[str, Path, bool], ...
    ] = ()  # A module, its folder, and if it must be there
    objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, imports: Iterable[str | PathLike[str]]) -> Self:
        """Each of `imports` is a module's name, or the path of a Python file or a package."""
        return cls(tuple(_source(str(text)) for text in imports))

    @classmethod
    def current(cls) -> OwnCode:
        return _ACTIVE.get(None) or cls()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Import the modules, and let settings name their contents within the block."""
        for source in self.sources:
            _import(*source)
        with _ACTIVE.set(self):
            yield

    def covers(self, module: str) -> bool:
        """Whether `module` was imported by name, or along with a package that was."""
        return module in sys.modules and is_within(module, (name for name, *_ in self.sources))

    def add(self, thing: Any) -> str:
        """Give a class or function a name, which is `module.Name` unless another has that."""
        # A partial or an instance gets a name that nothing can import, since it holds more.
        module, last = thing.__module__, getattr(thing, "__name__", f"<{type(thing).__name__}>")
        if module in ("__main__", "__mp_main__"):  # `--import` will know a script by its file.
            module = Path(getattr(sys.modules[module], "__file__", module)).stem
        name = f"{module}.{last}"
        while self.objects.setdefault(name, thing) is not thing:
            name += "_"
        return name

    def find(self, name: str) -> Any:
        """What `module.Name` stands for. A `LookupError` says why there is nothing."""
        if name in self.objects:
            return self.objects[name]
        module, _, attribute = name.rpartition(".")
        if not module:
            raise LookupError("write it as module.Name")
        if not self.covers(module):
            raise LookupError(f"if you trust that module, add --import {module}")
        # Not getattr: a module's __getattr__ may import.
        if (found := vars(sys.modules[module]).get(attribute)) is None:
            raise LookupError(f"{module} defines no {attribute}")
        home = getattr(found, "__module__", None) or type(found).__module__
        if callable(found) and not self.covers(home):
            raise LookupError(f"it is defined in {home}, and only imported by {module}")
        return found


def is_within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _source(text: str) -> tuple[str, Path, bool]:
    path = Path(text).expanduser()
    if path.suffix != ".py" and path.name == text:
        return text, Path.cwd(), False
    if not path.exists():
        raise ValueError(f"cannot import {text}: there is no such file")
    path = path.absolute().parent if path.name == "__init__.py" else path.absolute()
    if "." in (name := path.name.removesuffix(".py")):
        raise ValueError(
            f"cannot import {text}: it must be a .py file with no other dot in its name"
        )
    return name, path.parent, True


def _import(name: str, folder: Path, is_file: bool) -> None:
    """Import by name, even from a file: that is how checkpoints and workers find a class."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        invalidate_caches()
    try:
        module = import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder / name)]
        own += [frame for frame in frames if Path(frame.filename) == folder / f"{name}.py"]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}{where}") from error
    places = [*getattr(module, "__path__", ()), getattr(module, "__file__", None) or ""]
    wanted = {(folder / name).resolve(), (folder / f"{name}.py").resolve()}
    if is_file and wanted.isdisjoint(Path(place).resolve() for place in places):
        raise ValueError(f"cannot import {folder / name}: {module} has that name. Rename yours")
