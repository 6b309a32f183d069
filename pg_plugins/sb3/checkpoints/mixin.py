"""An atomic `save`, and SB3's `load` and `set_parameters` fed only what has been checked."""

import inspect
import io
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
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
        return getattr(super(), "_own_features", list)()  # Later base classes may have some.

    def save(
        self,
        path: files.Location,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does. If anything fails, the file that was at `path` stays whole."""
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()}.difference(include or ())
        left_out |= {name.partition(".")[0] for name in (*state_dicts, *variables)}
        content = archive.write(
            {key: self._entry(key) for key in vars(self) if key not in left_out},
            self.get_parameters(),
            {name: recursive_getattr(self, name) for name in variables},
            self._own_features(),
        )
        with files.writing(path) as file:
            file.write(content)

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
        if _only_lacks_optimizer(kwargs.get("policy_kwargs"), data.get("policy_kwargs", {})):
            del kwargs["policy_kwargs"]
        blank = cls._blank(data, kwargs)
        with _loading(file):
            blank._check_weights(members, trust)
        # SB3 reads a private copy with no pickles in its data, and takes every value from ours.
        members["data"] = json.dumps(dict.fromkeys(data)).encode()
        checked = archive.pack(members)
        n_bytes = sum(map(len, members.values()))
        del members
        limit = nullcontext() if trust else weights.parameter_limit(n_bytes)
        # torch reports weights that do not fit, and a failed allocation, as RuntimeError.
        with _loading(file, (MemoryError, RuntimeError)), limit, schedules.building():
            model = super().load(
                checked, env, device, data, print_system_info, force_reset, **kwargs
            )
        # SB3 read these onto the device that it takes "auto" for, which may not be the model's.
        for name in model._get_torch_save_params()[1]:
            if isinstance(variable := recursive_getattr(model, name), torch.Tensor):
                variable.data = variable.data.to(model.device)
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
            source = load_from_zip_file(archive.pack(members), load_data=False, device="cpu")[1]
        super().set_parameters(_with_counts_on_cpu(source), exact_match, device)

    def _entry(self, key: str) -> Any:
        value = vars(self)[key]
        schedule = key in self._schedules or isinstance(value, FloatSchedule)
        try:
            return attributes.encode(key, schedules.as_data(value) if schedule else value, schedule)
        except Exception as error:
            raise TypeError(
                f"Cannot save the attribute {key!r}: {error}. Leave it out with exclude=[{key!r}]."
            ) from error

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
        return attributes.decode(cls, rest, cls._schedules, trust) | replaced

    @classmethod
    def _blank(cls, data: dict[str, Any], kwargs: dict[str, Any]) -> Self:
        """The model before its networks are built, once `kwargs` are known to be its settings."""
        blank = cls(policy=data["policy_class"], env=None, _init_setup_model=False)  # type: ignore[call-arg]
        vars(blank).update(data)
        if "stats_window_size" in kwargs:  # the one argument that SB3 keeps under another name
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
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
            try:
                weights.check_member(members[name])
            except Exception as error:
                raise ValueError(f"its member {name!r} is not plain weights: {error}") from error
        if _VARIABLES in found:
            saved = torch.load(io.BytesIO(members[_VARIABLES]), "cpu", weights_only=True)
            _refuse_unknown(saved or (), variables)


def _with_counts_on_cpu(parameters: dict[str, Any]) -> dict[str, Any]:
    """An optimiser moves its state to its parameters' device, but leaves its counts of steps."""
    moved = dict(parameters)
    for name, saved in parameters.items():
        if isinstance(saved, dict) and saved.keys() == {"state", "param_groups"}:
            moved[name] = saved | {"state": dict(saved["state"])}
            for index, state in saved["state"].items():
                if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                    moved[name]["state"][index] = state | {"step": state["step"].cpu()}
    return moved


def _only_lacks_optimizer(given: dict[str, Any] | None, stored: dict[str, Any]) -> bool:
    """Whether these are the `policy_kwargs` to which a constructor, as A2C's, added its own."""
    added = {key: stored[key] for key in ("optimizer_class", "optimizer_kwargs") if key in stored}
    return given is not None and added | given == stored


def _refuse_unknown(names: Iterable[str], expected: Collection[str]) -> None:
    if unknown := sorted(set(names).difference(expected)):
        raise ValueError(f"it has weights for {unknown}, which this model lacks")


@contextmanager
def _loading(file: Any, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Damage shows up as almost any exception: give the caller one, with the file's name."""
    try:
        yield
    except errors as error:
        reason = error if type(error) is ValueError else repr(error)
        raise ValueError(f"Cannot load {getattr(file, 'name', file)}: {reason}") from error
