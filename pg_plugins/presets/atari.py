"""The usual settings for Atari games. They come from the papers, and no study here tuned them."""

from typing import Any

_SCREEN = {
    "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"],
    "frame_stack": 4,
}
_SHARED = _SCREEN | {"steps": 10_000_000, "n_envs": 8}
# Schulman et al. (2017), "Proximal Policy Optimization Algorithms", with the Zoo's 4 epochs.
_PPO = {
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": {"start": 2.5e-4, "end": 0},
    "clip_range": {"start": 0.1, "end": 0},
    "ent_coef": 0.01,
}
_OWN: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "maskableppo": _PPO,
    "recurrentppo": _PPO,
    "a2c": {
        "n_envs": 16,
        "ent_coef": 0.01,
        "vf_coef": 0.25,
        "policy_kwargs": {"optimizer_class": "RMSpropTFLike", "optimizer_kwargs": {"eps": 1e-5}},
    },
}


def atari_settings(algo: str) -> dict[str, Any]:
    """An algorithm with no settings of its own here gets the wrappers, and keeps its defaults."""
    return {"algo": algo} | (_SHARED | _OWN[algo] if algo in _OWN else _SCREEN)
