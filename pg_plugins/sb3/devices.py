"""What `device="auto"` means."""

from itertools import pairwise
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from pg_plugins.sb3.envs.structure import leaves
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.sb3.policies.native import TorchRLPolicy

# Multiply-adds in one pass over a batch. The CPU finishes this many in about the time that it
# takes to launch an update's kernels one by one.
_SMALL_PASS = 20_000_000


def is_quicker_on_cpu(model: Any) -> bool:
    """Whether the model is a small MLP on an env that lives on the CPU."""
    arguments, space = model.policy_kwargs, model.observation_space
    env_device = getattr(getattr(model.env and model.env.unwrapped, "env", None), "device", None)
    has_images = any(is_image_space(leaf, normalized_image=True) for _, leaf in leaves(space))
    is_other = issubclass(model.policy_class, (TorchRLPolicy, *RECURRENT_POLICIES.values()))
    if has_images or is_other or "features_extractor_class" in arguments:
        return False
    if getattr(env_device, "type", "cpu") != "cpu":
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
