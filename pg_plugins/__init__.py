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
    from pg_plugins.presets import preset as preset

__version__ = "0.1.0"
__all__ = ["A2C", "NPG", "PPO", "REINFORCE", "TRPO", "ActorCritic", "MaskablePPO", "RecurrentPPO"]

# Command-line name -> class name.
ALGORITHMS = {name.lower(): name for name in __all__}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `pg-plugins --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module("pg_plugins.algorithms"), name)
    if name == "preset":
        return import_module("pg_plugins.presets").preset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__, "preset"])
