"""What a run is to do, as plain data: read from YAML, changed by overrides, written back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.yaml_data import read_yaml, unquoted
from pg_plugins.runs.zoo_files import is_zoo_file, translated, with_monitor_listed, zoo_entry

_CLASS_NAMES = "A2C NPG PPO REINFORCE TRPO ActorCritic MaskablePPO RecurrentPPO"
ALGORITHMS = {name.lower(): name for name in _CLASS_NAMES.split()}  # by their names in settings
LIST_KEYS = ("env_wrapper", "vec_env_wrapper", "callback")
EVALUATION_EPISODES = 10
EVALUATION_SEED = 1_000_000

# The names in the RL Baselines3 Zoo, and of sb3-contrib's modules.
_ALIASES = {"ppolstm": "recurrentppo", "pporecurrent": "recurrentppo", "ppomask": "maskableppo"}
# Written only when set, so that stored studies keep their identity and their finished runs.
_OPTIONAL = (*LIST_KEYS, "frame_stack")
_TEXT_ARGUMENTS = ("device", "tensorboard_log")
_RANGES = {
    "steps": (1, 10**15),
    "seed": (0, 2**32 - 1),
    "n_envs": (1, 10**4),
    "frame_stack": (1, 1000),
    "episodes": (1, 10**6),
}


@dataclass(frozen=True)
class Settings:
    """A run's settings. In YAML, the algorithm's `arguments` stand beside the other fields."""

    algo: str
    env: str
    steps: int = 100_000
    seed: int | None = None
    n_envs: int = 1
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    policy: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    # Each entry of these lists is "module.Name", or {"module.Name": {argument: value}}.
    env_wrapper: list[Any] = field(default_factory=list)
    vec_env_wrapper: list[Any] = field(default_factory=list)
    frame_stack: int | None = None
    callback: list[Any] = field(default_factory=list)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Check all that can be checked without the algorithm and the env."""
        own = {key: value for key, value in data.items() if key in RUN_KEYS}
        arguments = {
            key: value if key in _TEXT_ARGUMENTS else unquoted(value)
            for key, value in data.items()
            if key not in RUN_KEYS
        }
        for key in ("algo", "env"):
            if own.get(key) is None:
                near = get_close_matches(key, arguments, n=1)
                hint = f" (the settings have {near[0]!r})" if near else ""
                raise ValueError(f"no {key} is given{hint}: pass --{key}, or set it in the config")
        for key in ("algo", "env", "policy"):
            if not isinstance(own.get(key), str | None):
                raise ValueError(f"{key} must be a name, not {own[key]!r}")
        own["algo"] = _algorithm(own["algo"])
        if own["algo"] not in ALGORITHMS and "." not in own["algo"]:
            raise ValueError(
                f"unknown algo {data['algo']!r}: choose from {', '.join(ALGORITHMS)}, or name a "
                "class of yours as module.Name"
            )
        for key in ("seed", "env_kwargs", *_OPTIONAL):
            if own.get(key) is None:
                own.pop(key, None)
        for key in own.keys() & LIST_KEYS:
            entries = own[key] if isinstance(own[key], list) else [own[key]]
            own[key] = [_entry(key, entry) for entry in entries]
        for key in own.keys() & _RANGES:
            own[key] = whole_number(key, own[key])
        for key, value in data.items():
            if key.endswith("_kwargs") and value is not None:
                _named_values(key, value)
        return cls(**own, arguments=arguments)

    def to_data(self) -> dict[str, Any]:
        data = {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}
        arguments = data.pop("arguments")
        return data | arguments

    def only(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values of `keys`, after `from_data` has checked and converted them."""
        data = self.to_data()
        return {key: data.get(key) for key in keys}

    def differences(self, other: Self) -> list[str]:
        """Phrases such as "gamma is 0.9, not 0.99". The device may change in mid-run."""
        ours, theirs = self.to_data(), other.to_data()
        pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if key != "device"}
        # NaN differs from itself, but its repr does not.
        return [
            f"{key} is {a!r}, not {b!r}"
            for key, (a, b) in pairs.items()
            if a != b and repr(a) != repr(b)
        ]


RUN_KEYS = tuple(f.name for f in fields(Settings) if f.name != "arguments")


def read_settings(config: Path | None, overrides: Iterable[tuple[str, Any]] = ()) -> Settings:
    """The settings in the file `config`, changed by (dotted key, value) pairs in turn."""
    return Settings.from_data(read_data(config, overrides))


def read_data(config: Path | None, overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Just what the file and the overrides say, unchecked and with no defaults."""
    overrides = list(overrides)
    data, given = read_config(config) if config else {}, dict(overrides)
    if config and is_zoo_file(data):
        data = _from_zoo_file(config, data, given)
    # Gymnasium imports the module in "module:Env-v0", and a file must not get code run.
    for key in {"env", "eval_env"} - given.keys():
        module, colon, _ = str(data.get(key)).partition(":")
        if colon and not OwnCode.current().covers(module):
            raise ValueError(
                f"{config}: the env {data[key]!r} imports a module. If you trust it, add "
                f"--import {module}, or name it with --env"
            )
    data = translated(data)
    for override in overrides:
        for key, value in translated(dict([override])).items():
            data = assigned(data, key.split("."), value)
    return with_monitor_listed(data)


def _from_zoo_file(path: Path, entries: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    env, entry = zoo_entry(path, entries, given.get("env"))
    data = _named_values(f"the entry for {env} in {path}", entry) | {"env": env}
    if _algorithm(path.stem) in ALGORITHMS:  # The Zoo names its files so.
        data.setdefault("algo", path.stem)
    algo = _algorithm(str(given.get("algo", data.get("algo"))))
    if (algo, data.get("policy")) == ("recurrentppo", "MlpPolicy"):
        del data["policy"]  # The Zoo's default entry has this policy, which the algorithm refuses.
    return data


def read_config(path: Path) -> dict[str, Any]:
    data = read_yaml(path)
    if data is None:
        raise ValueError(f"{path} holds no settings")
    return _named_values(str(path), data)


def whole_number(name: str, value: Any, ranges: Mapping[str, tuple[int, int]] = _RANGES) -> int:
    """`value` as an int within the range for `name`. It may be written as 1e6, or as text."""
    low, high = ranges[name]
    number = unquoted(value)
    if type(number) not in (int, float) or not low <= number <= high or number % 1:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(number)


def spelling_hints(names: Iterable[str], error: str, owner: str, keys: Iterable[str]) -> str:
    """Suggest one of the owner's `keys` for each of `names` that the error mentions."""
    refused = (name.lower() for name in names if repr(name) in error)
    matches = (match for name in refused for match in get_close_matches(name, keys, n=1))
    return "".join(f" The {owner} also has the setting {match!r}." for match in matches)


def _algorithm(name: str) -> str:
    """One of ours in its usual spelling. The user's `module.Name` stays as it is."""
    algo = re.sub("[-_]", "", name.lower())
    return name if "." in name else _ALIASES.get(algo, algo)


def _entry(key: str, entry: Any) -> Any:
    """A wrapper or callback in the Zoo's syntax, as just its name if it has no arguments."""
    if isinstance(entry, str):
        return entry
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError(
            f"{key} takes module.Name, or `module.Name:` with its arguments indented under it, "
            f"or a list of those, not {entry!r:.80}"
        )
    [(name, arguments)] = _named_values(key, entry).items()
    return name if arguments in (None, {}) else {name: _named_values(name, arguments)}


def _named_values(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold `name: value` pairs, not {value!r:.80}")
    for key in value:
        if not isinstance(key, str):
            raise ValueError(f"{name} has the key {key!r}, which is not a name")
    return value


def assigned(data: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    """A copy with `value` at the path `keys`. YAML aliases may share the parts of `data`."""
    key, *rest = keys
    if rest:
        inner = {} if data.get(key) is None else data[key]
        if not isinstance(inner, dict):
            raise ValueError(f"cannot set {'.'.join(keys)}: {key} is {inner!r}, not a mapping")
        value = assigned(inner, rest, value)
    return data | {key: value}
