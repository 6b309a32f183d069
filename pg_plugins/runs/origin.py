"""The model from whose weights and statistics a new run starts."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pg_plugins.runs.folder import settings_beside
from pg_plugins.runs.models import load_model
from pg_plugins.runs.settings import Settings, read_settings


@dataclass(frozen=True)
class Origin:
    model: Path
    trust: bool = False

    def copy_into(self, model: Any, settings: Settings) -> None:
        """Give `model` the networks' weights and the statistics of observations and rewards."""
        if config := settings_beside(self.model):
            settings = replace(settings, algo=read_settings(config, [("env", settings.env)]).algo)
        source: Any = load_model(self.model, settings, None, self.trust)
        for theirs, ours in zip_longest(_parts(source), _parts(model), fillvalue="nothing"):
            if theirs != ours:
                raise ValueError(
                    f"cannot start from {self.model}: it has {theirs} where this run has {ours}. "
                    "The spaces' shapes must match, and so must settings such as policy_kwargs"
                )
        model.policy.load_state_dict(source.policy.state_dict())
        # The returns of the episodes that were under way belong to the old run.
        if moments := source._advantage_stage._reward_statistics.get("moments"):
            model._advantage_stage._reward_statistics["moments"] = moments


def _parts(model: Any) -> list[str]:
    """What gives the weights their meaning. They would load in silence under another activation."""
    policy = model.policy
    names = ("normalize_observations", "distribution", "use_sde", "actor_keys", "critic_keys")
    return [
        *(f"{name}={getattr(model, name)!r}" for name in names),
        *(f"{name}={getattr(policy, name)!r}" for name in ("squash_output", "normalize_images")),
        *(
            f"{type(layer).__name__} at {name}"
            for name, layer in policy.named_modules()
            if not list(layer.children())
        ),
        *(f"{name} of shape {list(value.shape)}" for name, value in policy.state_dict().items()),
    ]
