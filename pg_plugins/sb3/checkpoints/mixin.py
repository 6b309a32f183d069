"""`save`, `load` and `set_parameters`: SB3's own, fed only what has been checked."""

import inspect
import io
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json, json_to_data
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule

from pg_plugins.sb3.checkpoints import archive, attributes, files, schedules, weights

_VARIABLES = "pytorch_variables.pth"


class Checkpointing(BaseAlgorithm):
    """Atomic saves and safe loads. List it before the algorithm's other SB3 base class."""

    # Attributes that may be functions of the progress remaining.
    _schedules: ClassVar[tuple[str, ...]] = (
        "learning_rate",
        "lr_schedule",
        "clip_range",
        "clip_range_vf",
    )

    def _own_features(self) -> list[str]:
        """The features in use that stock SB3 lacks. If there are any, it cannot load the file."""
        return []

    def save(
        self,
        path: files.Location,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does. If anything fails, the file that was at `path` stays whole."""
        exclude, include = set(exclude or ()), set(include or ())
        left_out = (exclude | set(self._excluded_save_params())) - include
        state = {key: value for key, value in vars(self).items() if key not in left_out}
        for key, value in state.items():
            if key in self._schedules or isinstance(value, FloatSchedule):
                with _saving(key):
                    state[key] = schedules.as_data(value)
        # SB3 saves `__dict__`; a twin carries the sampled schedules and leaves this model alone.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | state)
        buffer = io.BytesIO()
        try:
            super(Checkpointing, twin).save(buffer, exclude, include)
        except Exception:
            for key, value in state.items():
                with _saving(key):
                    data_to_json({key: value})
            raise
        features = self._own_features()
        with files.writing(path) as file:
            archive.write(file, buffer, features)

    @classmethod
    def load(
        cls,
        path: files.Location,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does, but run no code from the file unless `trust` is true."""
        if not isinstance(custom_objects, dict | None):
            raise ValueError("custom_objects must be a dict or None")
        with files.reading(path) as file, _loading(file):
            members = archive.read(file)
            entries = archive.entries(members)
            if env is not None:
                entries.pop("env", None)
            data = cls._decode(entries, custom_objects or {}, kwargs, trust)
        blank = cls._blank(data, kwargs)
        with _loading(file):
            blank._check_weights(members, trust)
        # SB3 reads a private copy with no pickles in its data, and takes every value from ours.
        members["data"] = json.dumps(dict.fromkeys(data)).encode()
        checked = archive.pack(io.BytesIO(), members)
        n_bytes = sum(map(len, members.values()))
        del members
        limit = nullcontext() if trust else weights.parameter_limit(n_bytes)
        with _loading(file, MemoryError), limit:
            model = super().load(
                checked, env, device, data, print_system_info, force_reset, **kwargs
            )
        for value in data.values():
            if isinstance(value, schedules.Unavailable):
                value.loading = False
        return model

    def set_parameters(
        self,
        load_path_or_dict: files.Location | dict[str, Any],
        exact_match: bool = True,
        device: torch.device | str = "auto",
    ) -> None:
        """Load weights in place, from a dictionary or from a file that passes `load`'s checks."""
        source: Any = load_path_or_dict
        if not isinstance(source, dict):
            with files.reading(source) as file, _loading(file):
                members = archive.read(file)
                self._check_weights(members, trust=False, complete=exact_match)
            source = archive.pack(io.BytesIO(), members)
        super().set_parameters(source, exact_match, device)

    @classmethod
    def _decode(
        cls, entries: dict[str, Any], custom: dict[str, Any], kwargs: dict[str, Any], trust: bool
    ) -> dict[str, Any]:
        """The file's attributes. Those that the caller replaces are never unpickled."""
        for key in ("policy_class", "observation_space", "action_space"):
            if key not in entries:
                raise ValueError(f"its entry {key!r} is missing")
        # SB3 compares a policy_kwargs argument with the file's.
        given = custom | {key: value for key, value in kwargs.items() if key != "policy_kwargs"}
        replaced = {key: value for key, value in given.items() if key in entries}
        rest = {key: entry for key, entry in entries.items() if key not in replaced}
        if trust:
            return json_to_data(json.dumps(rest)) | replaced
        return attributes.decode(cls, rest, cls._schedules) | replaced

    @classmethod
    def _blank(cls, data: dict[str, Any], kwargs: dict[str, Any]) -> Self:
        """The model before its networks are built, once `kwargs` are known to be its settings."""
        blank = cls(policy=data["policy_class"], env=None, _init_setup_model=False)  # type: ignore[call-arg]
        vars(blank).update(data)
        known = {*dir(blank), *inspect.signature(cls).parameters}
        if unknown := sorted(kwargs.keys() - known):
            raise TypeError(f"{cls.__name__}.load() got unknown settings: {', '.join(unknown)}")
        vars(blank).update(kwargs)
        return blank

    def _check_weights(self, members: dict[str, bytes], trust: bool, complete: bool = True) -> None:
        """SB3 follows the names of members and variables as paths of attributes."""
        state_dicts, variables = self._get_torch_save_params()
        expected = {f"{name}.pth" for name in state_dicts}
        found = {name for name in members if name.endswith(".pth")}
        if complete and (missing := expected - found):
            raise ValueError(f"its members {sorted(missing)} are missing")
        _refuse_unknown(found - {_VARIABLES}, expected)
        for name in () if trust else found:
            with attributes.blaming(name):
                weights.check_member(members[name])
        if _VARIABLES in found:
            saved = torch.load(io.BytesIO(members[_VARIABLES]), "cpu", weights_only=True)
            _refuse_unknown(saved or (), variables)


def _refuse_unknown(names: Iterable[str], expected: Collection[str]) -> None:
    if unknown := sorted(set(names).difference(expected)):
        raise ValueError(f"it has weights for {unknown}, which this model lacks")


@contextmanager
def _saving(attribute: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"Cannot save the attribute {attribute!r}: {error}. "
            f"Leave it out with exclude=[{attribute!r}]."
        ) from error


@contextmanager
def _loading(file: Any, errors: type[Exception] = Exception) -> Iterator[None]:
    """Damage shows up as almost any exception: give the caller one, with the file's name."""
    try:
        yield
    except errors as error:
        reason = error if type(error) is ValueError else repr(error)
        raise ValueError(f"Cannot load {getattr(file, 'name', file)}: {reason}") from error
