"""An actor and a critic that see different keys of a Dict observation."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from torch import Tensor

from pg_plugins.sb3.settings import BadSetting, require

_CRITIC_MODULES = ("value_net", "lstm_critic", "critic")


def chosen_keys(space: Any, name: str, wanted: Sequence[str] | None) -> list[str]:
    """The keys of a flat Dict that the setting `name` asks for. `"arm"` takes in `"arm/angle"`."""
    if not isinstance(space, spaces.Dict):
        raise BadSetting(f"`{name}` needs a Dict or Tuple observation, not {space}.")
    if wanted is None:
        return list(space.spaces)
    listed = isinstance(wanted, list | tuple) and len(wanted) > 0
    within = [[k for k in space if f"{k}/".startswith(f"{x}/")] for x in (wanted if listed else ())]
    expected = f"a list of the observation's keys, {list(space.spaces)}"
    require(listed and all(within), name, expected, wanted)
    return [key for key in space if any(key in keys for keys in within)]


def subspace(space: spaces.Dict, keys: Sequence[str]) -> spaces.Dict:
    return spaces.Dict([(key, space[key]) for key in keys])


class Selected(BaseFeaturesExtractor):
    """An extractor that is shown only the keys that it was built for."""

    row_wise = True

    def __init__(self, extractor: BaseFeaturesExtractor) -> None:
        super().__init__(extractor._observation_space, extractor.features_dim)
        self.extractor, self._keys = extractor, tuple(extractor._observation_space)  # type: ignore[var-annotated,arg-type]

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return self.extractor({key: observation[key] for key in self._keys})


def graft_critic(policy: Any, donor: Any, space: spaces.Dict) -> None:
    """Give `policy` the critic of `donor`. Each was built for its own part of `space`."""
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise BadSetting(
            "`actor_keys` and `critic_keys` need a policy with the stock MlpExtractor."
        )
    policy.actor_keys, policy.observation_space = tuple(policy.observation_space), space
    policy.features_extractor = policy.pi_features_extractor = Selected(policy.features_extractor)
    policy.vf_features_extractor = Selected(donor.vf_features_extractor)
    policy.mlp_extractor.value_net = donor.mlp_extractor.value_net
    policy.mlp_extractor.latent_dim_vf = donor.mlp_extractor.latent_dim_vf
    for name, module in donor.named_children():
        if name in _CRITIC_MODULES:
            setattr(policy, name, module)
