"""An atomic `save`, and SB3's `load` and `set_parameters` fed only what has been checked."""

import inspect
import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv

from pg_plugins.sb3.checkpoints import (
    archive,
    decoding,
    encoding,
    files,
    old_releases,
    old_weights,
    schedules,
    weights,
)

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
        values = {key: value for key, value in vars(self).items() if key not in left_out}
        content = archive.write(
            encoding.encode(type(self), values),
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
            size = file.seek(0, io.SEEK_END)
            decode = partial(decoding.decode, cls, trust=trust, file_size=size)
            data = _attributes(entries, custom_objects or {}, kwargs, decode)
            old_releases.update_settings(data, members)
        if kwargs.get("policy_kwargs") and old_releases.is_old(members):
            kwargs["policy_kwargs"] = old_releases.policy_kwargs(kwargs["policy_kwargs"])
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
        # A saved schedule may count its calls, and building the model would add one.
        unchanged = data.keys() & set(cls._schedules) - {*kwargs, *(custom_objects or ())}
        data |= {key: schedules.resting(data[key]) for key in unchanged}
        # torch reports weights that do not fit, and a failed allocation, as RuntimeError.
        with _loading(file, (MemoryError, RuntimeError)), limit, schedules.building():
            model = super().load(
                checked, env, device, data, print_system_info, force_reset, **kwargs
            )
        model._finish_loading()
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
        source = old_releases.parameters(source, self.policy)
        super().set_parameters(_with_counts_on_cpu(source), exact_match, device)

    def _finish_loading(self) -> None:
        for key in vars(self).keys() & set(self._schedules):
            vars(self)[key] = schedules.woken(vars(self)[key])
        # SB3 read these onto the device that it takes "auto" for, which may not be the model's.
        for name in self._get_torch_save_params()[1]:
            if isinstance(variable := recursive_getattr(self, name), torch.Tensor):
                variable.data = variable.data.to(self.device)
        # sb3-contrib saves its LSTM's memory under a name that is a property here.
        memory = vars(self).pop("_last_lstm_states", None)
        if memory is not None and self._last_obs is not None:
            self._last_lstm_states = memory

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
        for name in found:
            try:
                members[name] = old_weights.rewritten(members[name])
                if not trust:
                    weights.check_member(members[name])
            except Exception as error:
                raise ValueError(f"its member {name!r} is not plain weights: {error}") from error
        if _VARIABLES in found:
            saved = torch.load(io.BytesIO(members[_VARIABLES]), "cpu", weights_only=True)
            _refuse_unknown(saved or (), variables)


def _attributes(
    entries: dict[str, Any],
    custom: dict[str, Any],
    kwargs: dict[str, Any],
    decode: Callable[[dict[str, Any]], dict[str, Any]],
) -> dict[str, Any]:
    """The file's attributes. Those that the caller replaces are never unpickled."""
    for key in ("policy_class", "observation_space", "action_space"):
        if key not in entries:
            raise ValueError(f"its entry {key!r} is missing")
    # SB3 compares a policy_kwargs argument with the file's.
    given = custom | {key: value for key, value in kwargs.items() if key != "policy_kwargs"}
    replaced = {key: value for key, value in given.items() if key in entries}
    rest = {key: entry for key, entry in entries.items() if key not in replaced}
    if kwargs.get("policy_kwargs") is not None and "policy_kwargs" in rest:
        try:
            replaced |= decode({"policy_kwargs": rest.pop("policy_kwargs")})
        except ValueError:  # There is nothing to compare, so the argument is the replacement.
            replaced["policy_kwargs"] = kwargs["policy_kwargs"]
    return decode(rest) | replaced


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
