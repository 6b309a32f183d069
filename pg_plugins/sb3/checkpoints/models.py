"""An atomic `save`, and the checks of all that SB3's `load` and `set_parameters` are fed."""

import inspect
import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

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


def save(
    model: BaseAlgorithm, path: files.Location, attributes: dict[str, Any], features: list[str]
) -> None:
    """Write the attributes and the weights. With any `features`, stock SB3 refuses the file."""
    state_dicts, variables = model._get_torch_save_params()
    with_weights = {name.partition(".")[0] for name in (*state_dicts, *variables)}
    values = {name: value for name, value in attributes.items() if name not in with_weights}
    content = archive.write(
        encoding.encode(type(model), values),
        model.get_parameters(),
        {name: recursive_getattr(model, name) for name in variables},
        features,
    )
    with files.writing(path) as file:
        file.write(content)


def load(
    cls: Any,
    sb3_load: Callable[..., Any],
    path: files.Location,
    custom_objects: dict[str, Any] | None,
    trust: bool,
    env: Any,
    settings: dict[str, Any],
) -> Any:
    """A model of class `cls`, which `sb3_load` builds from a checked copy of the file."""
    if not isinstance(custom_objects, dict | None):
        raise ValueError("custom_objects must be a dict or None")
    with files.reading(path) as file, _loading(file):
        members = archive.read(file)
        entries = archive.entries(members)
        if env is not None:
            entries.pop("env", None)
        decode = partial(decoding.decode, cls, trust=trust, file_size=file.seek(0, io.SEEK_END))
        data = _attributes(entries, custom_objects or {}, settings, decode)
        old_releases.update_settings(data, members)
    if settings.get("policy_kwargs") and old_releases.is_old(members):
        settings["policy_kwargs"] = old_releases.policy_kwargs(settings["policy_kwargs"])
    if _only_lacks_optimizer(settings.get("policy_kwargs"), data.get("policy_kwargs", {})):
        del settings["policy_kwargs"]
    blank = _blank(cls, data, settings)
    with _loading(file):
        _check_weights(blank, members, trust, complete=True)
    # SB3 reads a private copy with no pickles in its data, and takes every value from ours.
    members["data"] = json.dumps(dict.fromkeys(data)).encode()
    checked, n_bytes = archive.pack(members), sum(map(len, members.values()))
    del members
    limit = nullcontext() if trust else weights.parameter_limit(n_bytes)
    # A saved schedule may count its calls, and building the model would add one.
    unchanged = data.keys() & set(cls._schedules) - {*settings, *(custom_objects or ())}
    data |= {key: schedules.resting(data[key]) for key in unchanged}
    # torch reports weights that do not fit, and a failed allocation, as RuntimeError.
    with _loading(file, (MemoryError, RuntimeError)), limit, schedules.building():
        model = sb3_load(checked, env, custom_objects=data, **settings)
    _finish_loading(model)
    return model


def parameters(model: BaseAlgorithm, source: Any, complete: bool) -> dict[str, Any]:
    """Weights for the model, from a dictionary or from a file that passes `load`'s checks."""
    if not isinstance(source, dict):
        with files.reading(source) as file, _loading(file):
            members = archive.read(file)
            _check_weights(model, members, trust=False, complete=complete)
        source = load_from_zip_file(archive.pack(members), load_data=False, device="cpu")[1]
    return _with_counts_on_cpu(old_releases.parameters(source, model.policy))


def _finish_loading(model: Any) -> None:
    for key in vars(model).keys() & set(model._schedules):
        vars(model)[key] = schedules.woken(vars(model)[key])
    # SB3 read these onto the device that it takes "auto" for, which may not be the model's.
    for name in model._get_torch_save_params()[1]:
        if isinstance(variable := recursive_getattr(model, name), torch.Tensor):
            variable.data = variable.data.to(model.device)
    # sb3-contrib saves its LSTM's memory under a name that is a property here.
    memory = vars(model).pop("_last_lstm_states", None)
    if memory is not None and model._last_obs is not None:
        model._last_lstm_states = memory


def _blank(cls: Any, data: dict[str, Any], settings: dict[str, Any]) -> Any:
    """The model before its networks are built, once `settings` are known to be its settings."""
    blank = cls(policy=data["policy_class"], env=None, _init_setup_model=False)
    vars(blank).update(data)
    if "stats_window_size" in settings:  # the one argument that SB3 keeps under another name
        settings["_stats_window_size"] = settings.pop("stats_window_size")
    known = {*dir(blank), *inspect.signature(cls).parameters}
    if unknown := sorted(settings.keys() - known):
        raise TypeError(f"{cls.__name__}.load() got unknown settings: {', '.join(unknown)}")
    vars(blank).update(settings)
    return blank


def _check_weights(model: Any, members: dict[str, bytes], trust: bool, complete: bool) -> None:
    """SB3 follows the names of members and variables as paths of attributes."""
    state_dicts, variables = model._get_torch_save_params()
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
