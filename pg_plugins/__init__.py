"""Policy-gradient algorithms built from TorchRL parts, with Stable-Baselines3's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pg_plugins.algorithms import (
        A2C,
        NPG,
        PPO,
        REINFORCE,
        TRPO,
        ActorCritic,
        MaskablePPO,
        RecurrentPPO,
    )
    from pg_plugins.exporting import export as export
    from pg_plugins.presets import preset as preset
    from pg_plugins.sb3.envs.parallel import ParallelVecEnv as ParallelVecEnv

__version__ = "0.1.0"
__all__ = ["A2C", "NPG", "PPO", "REINFORCE", "TRPO", "ActorCritic", "MaskablePPO", "RecurrentPPO"]
_HOMES = dict.fromkeys(__all__, "algorithms") | {"preset": "presets", "ALGORITHMS": "runs.settings"}
_HOMES["ParallelVecEnv"] = "sb3.envs.parallel"
_HOMES["export"] = "exporting"


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `pg-plugins --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pg_plugins.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
