"""Where a model runs: what `device="auto"` means, and when a rollout stays on an accelerator."""

from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecTransposeImage

from pg_plugins.sb3.distributed.output import ProgressBar
from pg_plugins.sb3.envs.codec import sb3_takes_actions, sb3_takes_observations
from pg_plugins.sb3.envs.structure import leaves
from pg_plugins.sb3.inspection import is_passive, is_stock
from pg_plugins.sb3.policies.context import context_keys
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.sb3.policies.native import TorchRLPolicy

# Multiply-adds in one pass over a batch. The CPU finishes this many in about the time that it
# takes to launch an update's kernels one by one.
_SMALL_PASS = 20_000_000
_BUFFERS = (RolloutBuffer, DictRolloutBuffer)
# A subclass that replaces one of these methods may read the buffer's arrays or the env's infos.
_READERS = ("collect_rollouts", "train", "learn_from", "_update_info_buffer", "dump_logs")


def is_quicker_on_cpu(model: Any) -> bool:
    """Whether the model is a small MLP on an env that lives on the CPU."""
    arguments, space = model.policy_kwargs, model.observation_space
    env = getattr(model.env and model.env.unwrapped, "env", None)
    env_device = getattr(env, "device", getattr(getattr(env, "unwrapped", None), "device", None))
    has_images = any(is_image_space(leaf, normalized_image=True) for _, leaf in leaves(space))
    is_other = issubclass(model.policy_class, (TorchRLPolicy, *RECURRENT_POLICIES.values()))
    if has_images or is_other or "features_extractor_class" in arguments:
        return False
    if isinstance(env_device, str | torch.device) and not str(env_device).startswith("cpu"):
        return False
    arch = arguments.get("net_arch")
    arch = [64, 64] if arch is None else arch
    networks = (
        [arch.get(name, []) for name in ("pi", "vf")] if isinstance(arch, dict) else [arch] * 2
    )
    if not all(isinstance(width, int) for widths in networks for width in widths):
        return False
    inputs = spaces.flatdim(space)
    weights = sum(a * b for widths in networks for a, b in pairwise([inputs, *widths]))
    batch = getattr(model, "batch_size", None) or model.n_steps * getattr(model, "n_envs", 1)
    return weights * batch < _SMALL_PASS


def need_for_arrays(model: Any, policy: Any, callback: callbacks.BaseCallback) -> str | None:
    """Why the next rollout from an env on an accelerator must go through NumPy, if it must."""
    if model._learn_call is None:  # The caller expects to find it in the buffer.
        return "it is outside `learn`"
    if not model.trace:
        return "tracing is turned off"
    env: Any = model.env.venv if type(model.env) is VecTransposeImage else model.env
    if env is not env.unwrapped:
        return f"the env is inside a {type(env).__name__}"
    own_actions = isinstance(env.action_space, spaces.Box) or sb3_takes_actions(env.action_space)
    own_observations = sb3_takes_observations(env.observation_space)
    own = [name for name in _READERS if not is_stock(model, name)]
    needs = {
        "the env and the policy are on different devices": env.accelerator != policy.device,
        "the env does not reset its episodes itself": not env.steps_on_device,
        "the env's spaces need translating": not (own_actions and own_observations),
        "the policy has masks or memory": context_keys(policy),
        "whole episodes are needed": hasattr(model, "n_episodes"),
        "advantages are recomputed": getattr(model, "recompute_advantages", False),
        "the baseline is the optimal one": vars(model.advantage_module).get("baseline")
        == "optimal",
        "the buffer is of another class": type(model.rollout_buffer) not in _BUFFERS,
        f"the model has its own {', '.join(own)}": own,
        "a callback may read the steps": not (is_passive(callback) and _only_counts(callback)),
    }
    return next((need for need, applies in needs.items() if applies), None)


def _only_counts(callback: Any) -> bool:
    """Whether these are Stable-Baselines3's callbacks that read neither `locals` nor the buffer."""
    if callback is None or type(callback) is ProgressBar:
        return True
    children = [vars(callback).get(name) for name in ("callback", "callback_on_new_best")]
    stock = type(callback).__module__ == callbacks.__name__
    if not stock or isinstance(callback, callbacks.StopTrainingOnMaxEpisodes):
        return False
    return all(map(_only_counts, [*children, *vars(callback).get("callbacks", ())]))
