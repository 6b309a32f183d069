"""Which extensions a model's settings ask of its policy, and which of them cannot combine."""

from typing import Any

from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from pg_plugins.estimators import GAE, QMinusV
from pg_plugins.sb3.envs.structure import choice_counts, has_box, is_composite
from pg_plugins.sb3.policies.asymmetry import chosen_keys
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.sb3.settings import BadSetting, require

_VARIANCES, _FAMILIES = ("learned", "fixed", "state"), ("gaussian", "beta")


def env_action_space(model: Any) -> spaces.Space:
    return model._env_spaces[1] if model._env_spaces else model.action_space


def extensions_of(model: Any) -> dict[str, Any]:
    """What the model adds to its policy class."""
    require(model.variance in _VARIANCES, "variance", f"one of {_VARIANCES}", model.variance)
    family, actions = model.distribution, env_action_space(model)
    require(family in _FAMILIES, "distribution", f"one of {_FAMILIES}", family)
    masks = model.use_masking and not issubclass(model.policy_class, MaskableActorCriticPolicy)
    asymmetric = model.actor_keys is not None or model.critic_keys is not None
    extensions = {
        "normalize_observations": model.normalize_observations,
        "variance": model.variance != "learned" and model.variance,
        "q_network": issubclass(model.advantage_class or GAE, QMinusV),
        "masks": masks,
        "heads": (masks or family == "beta" or is_composite(actions)) and (actions, family),
        "keys": asymmetric and [_keys(model, name) for name in ("actor_keys", "critic_keys")],
    }
    extensions = {name: value for name, value in extensions.items() if value}
    _refuse_conflicts(model, extensions, actions)
    return extensions


def _keys(model: Any, name: str) -> list[str]:
    return chosen_keys(model.observation_space, name, getattr(model, name))


def _refuse_conflicts(model: Any, extensions: dict[str, Any], actions: spaces.Space) -> None:
    kind, arguments = model.policy_class, model.policy_kwargs
    has_heads, has_keys = "heads" in extensions, "keys" in extensions
    recurrent = issubclass(kind, RecurrentActorCriticPolicy)
    heads = "Masks, a Beta distribution and Dict or Tuple actions"
    keys = "`actor_keys` and `critic_keys`"
    conflicts = {
        f"`use_masking` needs an action with a discrete choice, not {actions}.": (
            model.use_masking and not choice_counts(actions)
        ),
        f"{kind.__name__} is a policy for masks: pass use_masking=True.": (
            issubclass(kind, MaskableActorCriticPolicy) and not model.use_masking
        ),
        f"distribution='beta' needs continuous actions, not {actions}.": (
            model.distribution == "beta" and not has_box(actions)
        ),
        f"squash_output needs bounded actions, but the env has {actions}": (
            arguments.get("squash_output")
            and isinstance(actions, spaces.Box)
            and not actions.is_bounded()
        ),
        f"{heads} cannot go with `use_sde`.": has_heads and model.use_sde,
        f"{heads} cannot go with a TorchRL actor, which makes its own distribution.": (
            has_heads and issubclass(kind, TorchRLPolicy)
        ),
        f"{heads} cannot go with {kind.__name__}, which makes its own distribution.": has_heads
        and kind._get_action_dist_from_latent is not ActorCriticPolicy._get_action_dist_from_latent,
        f"{keys} cannot go with a TorchRL actor: give its modules the `in_keys` to read.": (
            has_keys and issubclass(kind, TorchRLPolicy)
        ),
        f"{keys} cannot go with layers that the actor and the critic share.": has_keys
        and (arguments.get("share_features_extractor") or arguments.get("shared_lstm")),
        "QMinusV cannot go with a recurrent policy: its Q network has no memory.": (
            recurrent and "q_network" in extensions
        ),
        "`sub_sampling_factor` cannot go with a recurrent policy, which needs whole sequences.": (
            recurrent and getattr(model, "sub_sampling_factor", 1) > 1
        ),
    }
    for message, holds in conflicts.items():
        if holds:
            raise BadSetting(message)
