"""TorchRL envs that reset themselves, and so never show the final observation of an episode."""

from typing import Any

import numpy as np
import torch
from tensordict.utils import expand_as_right
from torch import Tensor
from torchrl.envs import AutoResetTransform, EnvBase, TransformedEnv

from pg_plugins.sb3.envs.batched import map_arrays


def self_resetting(env: EnvBase) -> np.ndarray:
    """Which envs of the batch were made with ``auto_reset=True``.

    They may live in other processes, so this reads their reprs, which name their transforms.
    """
    base = env
    while isinstance(base, TransformedEnv):
        base = base.base_env
    workers = vars(base).get("meta_data")  # a list, if they are made by different functions
    texts = [worker.env_str for worker in workers] if isinstance(workers, list) else [""]
    found = [AutoResetTransform.__name__ in f"{env!r} {text}" for text in texts]
    return np.repeat(found, env.batch_size.numel() // len(texts))


def keep_observations_finite(env: EnvBase) -> None:
    """Stop NaN from taking a final observation's place, as it would ruin a later ``VecNorm``."""
    for module in env.modules():
        if isinstance(module, AutoResetTransform):
            module.fill_float = None


def has_nan(observation: Any) -> bool:
    """NaN is how TorchRL marks a final observation that it does not have."""
    if isinstance(observation, dict):
        return any(map(has_nan, observation.values()))
    return bool(np.isnan(observation).any())


def with_stand_ins(final: Any, before: Any, lost: Tensor) -> Any:
    """A batch of final observations, with the rows of `before` where one is `lost` or has NaN."""
    for part in final.values() if isinstance(final, dict) else [final]:
        lost = lost | part.isnan().reshape(len(lost), -1).any(1)
    return map_arrays(lambda x, y: torch.where(expand_as_right(lost, x), y, x), final, before)
