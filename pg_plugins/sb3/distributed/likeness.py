"""What the ranks' models must have in common. Their seeds and numbers of envs may differ."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch.nn.parameter import is_lazy

from pg_plugins.sb3.settings import NAMES, BadSetting, arguments_of

_MAY_DIFFER = {"seed", "verbose", "device", "tensorboard_log", "trace", "env", "policy"}


def of_settings(model: Any) -> dict[str, Any]:
    """The settings that a callback may have changed."""
    names = NAMES.intersection(vars(model)) - _MAY_DIFFER
    return {name: _described(vars(model)[name]) for name in names}


def of_model(model: Any) -> dict[str, Any]:
    """Its settings, those of a subclass included, and how it is built."""
    own = {name: vars(model).get(name) for name in arguments_of(type(model)) - _MAY_DIFFER}
    policy, optimizer = model.policy, model.policy.optimizer
    parts = {"algorithm": model, "loss": model.loss_module, "estimator": model.advantage_module}
    normalizer = model.get_vec_normalize_env()
    kinds = {name: type(x).__name__ for name, x in (parts | {"optimiser": optimizer}).items()}
    facts: dict[str, Any] = kinds | _plain(own) | of_settings(model)
    for name in ("policy_kwargs", "loss_kwargs", "advantage_kwargs"):
        facts[name] = _plain(own[name])
    facts["optimiser's settings"] = _plain(optimizer.defaults | {"lr": None})
    facts["device"] = model.device.type  # Each kind sends its gradients by another backend.
    facts["VecNormalize"] = normalizer and (normalizer.norm_obs, normalizer.norm_reward)
    facts["observation_space"] = repr(model.observation_space)
    facts["action_space"] = repr(model.action_space)
    facts["layers"] = [type(module).__name__ for module in policy.modules()]
    for name, x in (*policy.named_parameters(), *policy.named_buffers()):
        trained = "" if x.requires_grad else ", not trained"
        facts[f"policy.{name}"] = "lazy" if is_lazy(x) else f"{list(x.shape)} {x.dtype}{trained}"
    return facts


def require_same(everyones: Sequence[dict[str, Any]]) -> None:
    """Raise for the first fact in which a rank differs from rank 0."""
    first = everyones[0]
    for rank, facts in enumerate(everyones):
        for name in first | facts:
            if (theirs := facts.get(name)) != first.get(name):
                raise BadSetting(
                    f"The ranks must train the same model with the same settings, but `{name}` is "
                    f"{first.get(name)} on rank 0 and {theirs} on rank {rank}."
                )


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if isinstance(x, Real | str)}


def _described(value: Any) -> Any:
    """A number as it is. A schedule is known by its text, without its address."""
    return value if isinstance(value, Real | None) else re.sub(r" at 0x\w+", "", repr(value))
