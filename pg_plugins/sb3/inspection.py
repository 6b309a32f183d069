"""What can be told about a policy or a callback from its classes, and so be done more quickly."""

from itertools import takewhile
from typing import Any

from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks, distributions, policies, torch_layers
from torch import nn
from torchrl.objectives import LossModule

_QUIET_CALLBACKS = (
    *(callbacks.CheckpointCallback, callbacks.ProgressBarCallback, callbacks.LogEveryNTimesteps),
    *(callbacks.StopTrainingOnMaxEpisodes, callbacks.StopTrainingOnNoModelImprovement),
    callbacks.StopTrainingOnRewardThreshold,
)
_PARENT_CALLBACKS = (callbacks.EvalCallback, callbacks.EveryNTimesteps, MaskableEvalCallback)
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "pg_plugins.")
_ROW_WISE_LAYERS = {
    *(nn.Linear, nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Identity, nn.LayerNorm),
    *(nn.Conv2d, torch_layers.NatureCNN, policies.ActorCriticCnnPolicy),
    *(nn.ELU, nn.GELU, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.SELU, nn.Sigmoid, nn.SiLU),
    *(nn.Softplus, nn.Softsign, nn.Tanh),
    *(torch_layers.CombinedExtractor, torch_layers.FlattenExtractor, torch_layers.MlpExtractor),
    *(policies.ActorCriticPolicy, policies.MultiInputActorCriticPolicy),
    *(maskable.MaskableActorCriticPolicy, maskable.MaskableMultiInputActorCriticPolicy),
    maskable.MaskableActorCriticCnnPolicy,
}


def is_silent(callback: callbacks.BaseCallback) -> bool:
    """Whether this is what stands in for no callback."""
    return type(callback) is callbacks.ConvertCallback and callback.callback is None


def is_passive(callback: Any) -> bool:
    """Whether `on_step` neither changes the policy nor reads the tensors in `locals`."""
    kind = type(callback)
    if callback is None or is_silent(callback) or getattr(callback, "passive", False):
        return True
    if {"on_step", "_on_step"} & vars(callback).keys():
        return False
    if kind is callbacks.CallbackList:
        return all(map(is_passive, callback.callbacks))
    if kind in _PARENT_CALLBACKS or (_is_ours(kind) and isinstance(callback, _PARENT_CALLBACKS)):
        return all(is_passive(vars(callback).get(c)) for c in ("callback", "callback_on_new_best"))
    return kind in _QUIET_CALLBACKS


def is_row_wise(policy: policies.ActorCriticPolicy) -> bool:
    """Whether `evaluate_actions` on a whole rollout is sure to give what `forward` gave."""
    hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    stock = type(policy.action_dist).__module__ == distributions.__name__
    return (
        not hooks
        and (stock or _is_ours(type(policy.action_dist)))
        and all(_is_plain_layer(module) for module in policy.modules())
    )


def is_our_own(module: nn.Module) -> bool:
    """Whether the module is of a class of ours, with no hook or patch."""
    return _is_ours(type(module)) and _is_unchanged(module)


def critic_layers(policy: policies.ActorCriticPolicy) -> list[nn.Module]:
    """Modules that `predict` is sure not to use."""
    if type(policy) not in _ROW_WISE_LAYERS or type(policy.mlp_extractor) not in _ROW_WISE_LAYERS:
        return []
    return [policy.value_net, policy.mlp_extractor.value_net]


def squashes_exactly(policy: Any) -> bool:
    """Whether the policy squashes its samples, in a way that lets them be kept unsquashed too."""
    distribution = policy.action_dist
    known = all(is_stock(policy, name) for name in ("forward", "evaluate_actions"))
    if type(distribution) is distributions.StateDependentNoiseDistribution:
        return known and distribution.bijector is not None
    return known and getattr(distribution, "unsquashed", None) is not None


def is_stock(instance: Any, method: str) -> bool:
    """Whether the method is still Stable-Baselines3's, sb3-contrib's or ours."""
    owner = getattr(type(instance), method).__module__
    return method not in vars(instance) and owner.startswith(_LIBRARIES)


def set_mode(policy: policies.BasePolicy, training: bool) -> None:
    """`policy.set_training_mode`, without its cost where it only sets flags."""
    modules: list[Any] = [policy]
    for module in modules:
        if module is None:
            continue
        if type(module).train is not nn.Module.train or "train" in (state := module.__dict__):
            return policy.set_training_mode(training)
        state["training"] = training
        modules += state["_modules"].values()
    if type(policy).set_training_mode is not policies.BaseModel.set_training_mode:
        policy.set_training_mode(training)
    return None


def _is_plain_layer(module: nn.Module) -> bool:
    # A class of ours counts as the one that it extends, unless it says otherwise.
    ours = list(takewhile(_is_ours, type(module).__mro__))
    extended = type(module).__mro__[len(ours)]
    layer = getattr(ours[0], "row_wise", extended in _ROW_WISE_LAYERS) if ours else False
    layer = layer or type(module) in _ROW_WISE_LAYERS
    return layer and _is_unchanged(module)


def _is_unchanged(module: nn.Module) -> bool:
    patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    # TorchRL gives every loss one hook, which only warns.
    before = (getattr(hook, "__module__", None) for hook in module._forward_pre_hooks.values())
    return not (patched or module._forward_hooks or set(before) - {LossModule.__module__})


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("pg_plugins.")
