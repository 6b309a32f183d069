"""The built-in search space of each algorithm, in the form that users write in YAML."""

from typing import Any


def _log(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True}


def _linear(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high}


_SHARED = {
    "one_minus_gamma": _log(0.001, 0.1),
    "normalize_observations": [False, True],
    "normalize_rewards": [False, True],
    "policy_kwargs.net_arch": [[64], [64, 64], [128, 128]],
    "policy_kwargs.activation_fn": ["Tanh", "ReLU"],
    "policy_kwargs.log_std_init": _linear(-2.0, 0.5),
    "policy_kwargs.lstm_hidden_size": [32, 64, 128, 256],
}
_FIRST_ORDER = _SHARED | {"ent_coef": [0.0, 0.001, 0.01, 0.05]}
_NATURAL = _SHARED | {
    "learning_rate": _log(1e-4, 1e-2),
    "log2_n_steps": _linear(7, 12),
    "log2_batch_size": _linear(6, 9),
    "gae_lambda": _linear(0.8, 1.0),
    "target_kl": _log(0.002, 0.1),
    "cg_damping": _log(0.01, 0.3),
    "n_critic_updates": _linear(3, 20),
}
_PPO = _FIRST_ORDER | {
    "learning_rate": _log(5e-5, 5e-3),
    "log2_n_steps": _linear(5, 12),
    "log2_batch_size": _linear(5, 9),
    "n_epochs": _linear(3, 20),
    "gae_lambda": _linear(0.8, 1.0),
    "clip_range": _linear(0.1, 0.4),
}

RANGES: dict[str | None, dict[str, Any]] = {
    None: _SHARED | {"learning_rate": _log(1e-4, 1e-2)},  # For the user's own `Algorithm`.
    "ppo": _PPO,
    "maskableppo": _PPO,
    "recurrentppo": _PPO,
    "a2c": _FIRST_ORDER
    | {
        "learning_rate": _log(1e-4, 1e-2),
        "n_steps": _log(4, 128),
        "gae_lambda": _linear(0.8, 1.0),
        "max_grad_norm": _log(0.3, 5.0),
        "normalize_advantage": [False, True],
    },
    "actorcritic": _FIRST_ORDER
    | {
        "learning_rate": _log(1e-4, 1e-2),
        "critic_learning_rate": _log(3e-4, 3e-2),
        "log2_n_steps": _linear(3, 8),
        "log2_k": _linear(0, 6),
    },
    "reinforce": _FIRST_ORDER
    | {
        "learning_rate": _log(3e-4, 3e-2),
        "n_episodes": _log(2, 32),
        "normalize_advantage": [False, True],
    },
    "npg": _NATURAL,
    "trpo": _NATURAL,
}

# If the user gives the setting on the left, those on the right have no effect and are not searched.
SUPERSEDES = {
    "advantage_class": ("gae_lambda", "k"),
    "gae_lambda": ("k",),
    "kl_penalty": ("clip_range",),
    "loss_class": ("clip_range",),
}
