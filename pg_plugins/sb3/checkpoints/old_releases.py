"""Brings the spaces, settings and weights of Stable-Baselines3 before version 2 up to date."""

import copy
import re
import warnings
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

_SHARED = "mlp_extractor.shared_net."
_NOISE = "sde_features_extractor."

# Each takes a function that gives the attributes of the old `gym` space by name.
GYM_SPACES: dict[str, Callable[[Callable[[str], Any]], spaces.Space]] = {
    "gym.spaces.box.Box": lambda get: spaces.Box(get("low"), get("high"), dtype=get("dtype")),
    "gym.spaces.dict.Dict": lambda get: spaces.Dict(list(get("spaces").items())),
    "gym.spaces.discrete.Discrete": lambda get: spaces.Discrete(get("n"), start=get("start") or 0),
    "gym.spaces.multi_binary.MultiBinary": lambda get: spaces.MultiBinary(get("n")),
    "gym.spaces.multi_discrete.MultiDiscrete": lambda get: spaces.MultiDiscrete(
        get("nvec"), get("dtype")
    ),
    "gym.spaces.tuple.Tuple": lambda get: spaces.Tuple(get("spaces")),
}


def is_old(members: dict[str, bytes]) -> bool:
    return members.get("_stable_baselines3_version", b"0.").startswith((b"0.", b"1."))


def update_settings(data: dict[str, Any], members: dict[str, bytes]) -> None:
    """Rename and rewrite the attributes that a file of an old release holds."""
    if not is_old(members):
        return
    if "_last_dones" in data:
        data["_last_episode_starts"] = data.pop("_last_dones")
    data.pop("_custom_logger", None)  # The logger itself is not in the file.
    settings = data["policy_kwargs"] = policy_kwargs(data.get("policy_kwargs") or {})
    # By default, version 1.0 put no hidden layers after any extractor but the flat one.
    stock = data["policy_class"].__module__.startswith("stable_baselines3.")
    hidden = re.search(rb"mlp_extractor\.\w+\.0\.weight", members.get("policy.pth", b""))
    if stock and not hidden and "features_extractor_class" in settings:
        settings["net_arch"] = settings.get("net_arch") or []


def policy_kwargs(old: dict[str, Any]) -> dict[str, Any]:
    """Layers that the actor and the critic shared, in `[64, dict(pi=..., vf=...)]`, go to both."""
    new = {key: value for key, value in old.items() if key != "sde_net_arch"}
    if isinstance(layers := new.get("net_arch"), list):
        shared = list(takewhile(lambda layer: not isinstance(layer, dict), layers))
        if own := layers[len(shared) :]:
            new["net_arch"] = {part: [*shared, *own[0].get(part, ())] for part in ("pi", "vf")}
    return new


def parameters(saved: dict[str, Any], policy: BasePolicy) -> dict[str, Any]:
    """The state dicts as `policy` and its optimiser lay them out."""
    old, present = saved.get("policy", {}), policy.state_dict()
    gone = [name for name in old if name not in present]
    depth = 2 * sum(name.startswith(_SHARED) and name.endswith(".weight") for name in gone)
    noise = [name for name in gone if name.startswith(_NOISE)]
    one_extractor = not any(name.startswith("pi_features_extractor.") for name in old)
    sources = {name: _old_name(name, depth, one_extractor) for name in present}
    # If only the extractor's other names are missing, SB3's `load` makes up for it, and warns.
    if not (depth or noise):
        return saved
    # Names that fit nothing are passed on, for torch to report.
    state = {name: old[name] for name in gone if not name.startswith((_SHARED, _NOISE))}
    state |= {name: old[source] for name, source in sources.items() if source in old}
    if depth:
        warnings.warn(
            "The actor and the critic of this file shared layers, which Stable-Baselines3 no "
            "longer does. Each has a copy now: they predict the same, and train separately.",
            stacklevel=2,
        )
    if noise:
        state["log_std"] = _resized(state["log_std"], present["log_std"])
        warnings.warn(
            "This file has a network of its own for gSDE (sde_net_arch), which Stable-Baselines3 "
            "no longer has. Deterministic actions are the same; the noise now uses the actor's.",
            stacklevel=2,
        )
    result = saved | {"policy": state}
    if "policy.optimizer" in saved:
        trained = {name: sources[name] for name, _ in policy.named_parameters()}
        order = [name for name in old if name in noise or name in trained.values()]
        result["policy.optimizer"] = _optimizer(saved["policy.optimizer"], order, trained, policy)
    return result


def _old_name(name: str, depth: int, one_extractor: bool) -> str:
    """Where an old policy kept this weight, if `depth` modules of its networks were shared."""
    if match := re.fullmatch(r"(mlp_extractor\.(?:policy|value)_net\.)(\d+)(\..+)", name):
        network, index, rest = match[1], int(match[2]), match[3]
        return f"{_SHARED}{index}{rest}" if index < depth else f"{network}{index - depth}{rest}"
    return re.sub(r"^(pi|vf)_(?=features_extractor\.)", "", name) if one_extractor else name


def _resized(log_std: Tensor, like: Tensor) -> Tensor:
    """gSDE has a row for each feature. Every new row gets the mean of the old ones."""
    return log_std if log_std.shape == like.shape else log_std.mean(0).expand_as(like)


def _optimizer(
    saved: dict[str, Any], order: list[str], sources: dict[str, str], policy: nn.Module
) -> dict[str, Any]:
    """The saved optimiser knows its parameters by position, and `order` has their old names."""
    group = saved["param_groups"][0]
    old = dict(zip(order, map(saved["state"].get, group["params"]), strict=True))
    state = {}
    for index, (name, parameter) in enumerate(policy.named_parameters()):
        moments = old.get(sources[name]) or {}
        shapes = {x.shape for x in moments.values() if isinstance(x, Tensor) and x.ndim}
        if moments and shapes <= {parameter.shape}:
            state[index] = copy.deepcopy(moments)
    return {"state": state, "param_groups": [group | {"params": list(range(len(sources)))}]}
