"""Checks hyperparameters by name, for every algorithm, whether given or loaded."""

import math
import warnings
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase


class BadSetting(ValueError, AssertionError):
    """Also an `AssertionError`, which is what Stable-Baselines3 raises for some of these."""


class UnknownSetting(ValueError, TypeError):
    """Also a `TypeError`, which is what Python raises for an unexpected argument."""


class _Rule(NamedTuple):
    expected: str
    accepts: Callable[[float], bool]
    whole: bool = False


_FRACTION = _Rule("between 0 and 1", lambda x: 0 <= x <= 1)
_FINITE = _Rule("a finite number", math.isfinite)
_SIZE = _Rule("finite and at least 0", lambda x: 0 <= x < math.inf)
_POSITIVE = _Rule("greater than 0", lambda x: x > 0)
_NOT_NEGATIVE = _Rule("at least 0", lambda x: x >= 0)
_COUNT = _Rule("a whole number, at least 1", lambda x: x >= 1, whole=True)
_NATURAL = _Rule("a whole number, at least 0", lambda x: x >= 0, whole=True)

_RULES = {
    "_stats_window_size": _NATURAL,
    "batch_size": _COUNT,
    "cg_damping": _SIZE,
    "cg_max_steps": _COUNT,
    "clip_range": _NOT_NEGATIVE,
    "clip_range_vf": _POSITIVE,
    "critic_learning_rate": _SIZE,
    "ent_coef": _FINITE,
    "gae_lambda": _FRACTION,
    "gamma": _FRACTION,
    "k": _COUNT,
    "kl_penalty": _SIZE,
    "kl_penalty_target": _POSITIVE,
    "learning_rate": _SIZE,
    "line_search_max_iter": _COUNT,
    "line_search_shrinking_factor": _Rule("above 0 and at most 1", lambda x: 0 < x <= 1),
    "max_episode_steps": _COUNT,
    "max_grad_norm": _POSITIVE,
    "n_critic_updates": _NATURAL,
    "n_episodes": _COUNT,
    "n_epochs": _COUNT,
    "n_steps": _COUNT,
    "sde_sample_freq": _Rule("a whole number", math.isfinite, whole=True),
    "seed": _Rule("a whole number from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, whole=True),
    "sub_sampling_factor": _COUNT,
    "target_kl": _NOT_NEGATIVE,
    "vf_coef": _SIZE,
}
_SWITCHES = (
    *("normalize_advantage", "normalize_observations", "normalize_rewards", "distributed"),
    *("discount_gradient", "recompute_advantages", "trace", "use_masking", "use_sde"),
)
NAMES = {*_RULES, *_SWITCHES}


def check_settings(model: Any) -> None:
    """Refuse the model's bad settings, and turn NumPy scalars into Python's numbers."""
    settings = vars(model)
    for name, base in (("loss_class", LossModule), ("advantage_class", ValueEstimatorBase)):
        kind = settings[name]
        holds = kind is None or (isinstance(kind, type) and issubclass(kind, base))
        require(holds, name, f"a subclass of TorchRL's {base.__name__}", kind)
    # A file of another algorithm's brings settings that this one never reads.
    taken = {"_stats_window_size", *arguments_of(type(model))}.difference(model._unused_settings)
    for name in (*_RULES, *_SWITCHES):
        value = settings.get(name)
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = settings[name] = value.item()
        if name not in settings or name not in taken:
            continue
        if name in _SWITCHES:
            require(value in (True, False), name, "True or False", value)
        elif not (value is None and name in model._optional_settings):
            scheduled = callable(value) and name in model._schedules
            settings[name] = value if scheduled else _number(name.lstrip("_"), _RULES[name], value)


def refuse_arguments(algorithm: type, names: Iterable[str]) -> None:
    """Raise for the first of `names`, if there are any."""
    for name in names:
        known = _offered(algorithm)
        hint = "".join(f" Did you mean {x!r}?" for x in get_close_matches(name, known - {name}, 1))
        raise UnknownSetting(
            f"{algorithm.__name__} got an unexpected keyword argument {name!r}.{hint}"
        )


def passed_on(variables: dict[str, Any], *kept: str) -> dict[str, Any]:
    """A constructor's `locals()` as arguments for its parent, but for those that it has `kept`."""
    left_out = {"self", "__class__", "options", *kept}
    return {name: x for name, x in variables.items() if name not in left_out} | variables["options"]


def require_batches(model: Any) -> None:
    """SB3's checks of a rollout's size against the minibatches drawn from it."""
    size = model.n_steps * model.n_envs
    if model.normalize_advantage:
        require(size > 1, "n_steps * n_envs", "greater than 1 to normalise advantages", size)
    if model.env is not None and (rest := size % (model.batch_size or size)):
        warnings.warn(
            f"With batch_size={model.batch_size} and n_steps * n_envs = {size}, there will be a "
            f"truncated mini-batch of size {rest} in every epoch.",
            stacklevel=2,
        )


def require(holds: bool, name: str, expected: str, value: Any) -> None:
    if not holds:
        raise BadSetting(f"`{name}` must be {expected}, got {value!r}.")


def arguments_of(algorithm: type) -> set[str]:
    """The names that its constructor or a base's takes."""
    return {name for base in algorithm.__mro__[:-1] for name in signature(base).parameters}


def _offered(algorithm: Any) -> set[str]:
    """The settings that the constructor really takes. SB3's own base classes have others."""
    return {
        name
        for base in algorithm.__mro__[:-1]
        if not base.__module__.startswith("stable_baselines3.")
        for name, parameter in signature(base).parameters.items()
        if parameter.default is not parameter.empty and not name.startswith("_")
    }.difference(algorithm._unused_settings)


def _number(name: str, rule: _Rule, value: Any) -> float:
    holds = isinstance(value, Real) and rule.accepts(value)  # type: ignore[arg-type]
    require(holds and not (rule.whole and value % 1 != 0), name, rule.expected, value)
    return int(value) if rule.whole else value


def takes(kind: type, name: str) -> bool:
    """Whether the constructor has this argument, or may pass it on to a base that has."""
    for base in kind.__mro__:
        arguments = signature(base.__init__).parameters  # type: ignore[misc]
        if name in arguments or all(a.kind is not a.VAR_KEYWORD for a in arguments.values()):
            return name in arguments
    return False
