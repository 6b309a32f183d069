"""What a run is to do, as plain data: read from YAML, changed by overrides, written back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pg_plugins.runs.yaml_data import read_yaml, unquoted

_CLASS_NAMES = "A2C NPG PPO REINFORCE TRPO ActorCritic MaskablePPO RecurrentPPO"
ALGORITHMS = {name.lower(): name for name in _CLASS_NAMES.split()}  # by their names in settings
EVALUATION_EPISODES = 10
EVALUATION_SEED = 1_000_000

# The names in the RL Baselines3 Zoo, and of sb3-contrib's modules.
_ALIASES = {"ppolstm": "recurrentppo", "pporecurrent": "recurrentppo", "ppomask": "maskableppo"}
_TEXT_ARGUMENTS = ("device", "tensorboard_log")
_RANGES = {
    "steps": (1, 10**15),
    "seed": (0, 2**32 - 1),
    "n_envs": (1, 10**4),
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
        algo = re.sub("[-_]", "", own["algo"].lower())
        own["algo"] = _ALIASES.get(algo, algo)
        if own["algo"] not in ALGORITHMS:
            raise ValueError(f"unknown algo {data['algo']!r}: choose from {', '.join(ALGORITHMS)}")
        for key in ("seed", "env_kwargs"):
            if own.get(key) is None:
                own.pop(key, None)
        for key in own.keys() & _RANGES:
            own[key] = whole_number(key, own[key])
        for key, value in data.items():
            if key.endswith("_kwargs") and value is not None:
                _named_values(key, value)
        return cls(**own, arguments=arguments)

    def to_data(self) -> dict[str, Any]:
        data = asdict(self)
        arguments = data.pop("arguments")
        return data | arguments

    def only(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values of `keys`, after `from_data` has checked and converted them."""
        data = self.to_data()
        return {key: data[key] for key in keys}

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
    data = read_config(config) if config else {}
    # Gymnasium imports the module in "module:Env-v0", and a file must not get code run.
    if ":" in str(data.get("env")) and "env" not in dict(overrides):
        raise ValueError(
            f"{config}: the env {data['env']!r} imports a module. If you trust it, name it "
            "with --env"
        )
    for key, value in overrides:
        data = assigned(data, key.split("."), value)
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
