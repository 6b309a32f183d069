"""What can be told about a policy or a callback from its classes, and so be done more quickly."""

from typing import Any

from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks, distributions, policies, torch_layers
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from pg_plugins._torch import CHILDREN
from pg_plugins.tracing.islands import foreign_parts
from pg_plugins.tracing.known import foreign_methods, is_known, is_library

_QUIET_CALLBACKS = (
    *(callbacks.CheckpointCallback, callbacks.ProgressBarCallback, callbacks.LogEveryNTimesteps),
    *(callbacks.StopTrainingOnMaxEpisodes, callbacks.StopTrainingOnNoModelImprovement),
    callbacks.StopTrainingOnRewardThreshold,
)
_PARENT_CALLBACKS = (callbacks.EvalCallback, callbacks.EveryNTimesteps, MaskableEvalCallback)
_TRAIN = nn.Module.train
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
    if not is_stock(callback, "on_step", "_on_step"):
        return False
    if kind is callbacks.CallbackList:
        return all(map(is_passive, callback.callbacks))
    if kind in _PARENT_CALLBACKS or (_is_ours(kind) and isinstance(callback, _PARENT_CALLBACKS)):
        return all(is_passive(vars(callback).get(c)) for c in ("callback", "callback_on_new_best"))
    return kind in _QUIET_CALLBACKS


def is_row_wise(policy: policies.ActorCriticPolicy) -> bool:
    """Whether `evaluate_actions` on a whole rollout is sure to give what `forward` gave."""
    parts = [policy.action_dist, *policy.modules()]
    return all(map(_is_plain_layer, policy.modules())) and not any(map(foreign_parts, parts))


def is_our_own(module: nn.Module) -> bool:
    """Whether the module is of a class of ours, with no hook or patch."""
    return _is_ours(type(module)) and not foreign_parts(module)


def runs_foreign_code(env: VecEnv) -> bool:
    """Whether a step may run code from outside the libraries in this process.

    A TorchRL env counts too, since it may hold any module, and draws from torch's generator.
    """
    layers: list[Any] = [env]
    for layer in layers:
        if isinstance(layer, nn.Module) or foreign_methods(layer):
            return True
        inner = vars(layer)
        layers += [inner[name] for name in ("venv", "env") if name in inner]
        layers += inner.get("envs", ())
        if hasattr(inner.get("func"), "__dict__"):  # A Gymnasium wrapper may call an object.
            layers.append(inner["func"])
        layers += inner.get("local_envs", ())  # those of a ParallelVecEnv that no worker holds
    return False


def squashes_exactly(policy: Any) -> bool:
    """Whether the policy squashes its samples, in a way that lets them be kept unsquashed too."""
    distribution = policy.action_dist
    known = is_stock(policy, "forward", "evaluate_actions")
    if type(distribution) is distributions.StateDependentNoiseDistribution:
        return known and distribution.bijector is not None
    return known and getattr(distribution, "unsquashed", None) is not None


def is_stock(instance: Any, *methods: str) -> bool:
    """Whether the methods are all still Stable-Baselines3's, sb3-contrib's or ours."""
    for method in methods:  # noqa: SIM110 (A generator would take most of the time.)
        if not is_known(getattr(instance, method)):
            return False
    return True


def set_mode(policy: policies.BasePolicy, training: bool) -> None:
    """`policy.set_training_mode`, without its cost where it only sets flags."""
    modules: list[Any] = [policy]
    for module in modules:
        if module is None:
            continue
        state = module.__dict__
        if type(module).train is not _TRAIN or "train" in state or "training" not in state:
            return policy.set_training_mode(training)
        if state["training"] is not training:
            state["training"] = training
        modules += state[CHILDREN].values()
    if not is_stock(policy, "set_training_mode"):
        policy.set_training_mode(training)
    return None


def _is_plain_layer(module: nn.Module) -> bool:
    # A subclass counts as the class that it extends, unless it is ours and says otherwise.
    for kind in type(module).__mro__:
        if _is_ours(kind) and "row_wise" in vars(kind):
            return kind.row_wise  # type: ignore[attr-defined]
        if is_library(kind.__module__) and not _is_ours(kind):
            return kind in _ROW_WISE_LAYERS
    return False


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("pg_plugins.")
