"""A cheap simulator on a GPU, and the adapter with which Stable-Baselines3 can step it."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv

OBSERVATIONS, ACTIONS = 48, 12  # the sizes of a four-legged robot's


class Drift(VectorEnv):
    """Noise moves a point, and the actions pull it back. An episode lasts about 200 steps.

    Episodes only terminate, since Stable-Baselines3 calls the critic for each one that is cut off.
    """

    def __init__(self, num_envs: int, device: str) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device = num_envs, torch.device(device)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (OBSERVATIONS,))
        self.single_action_space = spaces.Box(-1, 1, (ACTIONS,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._place = torch.randn(self.num_envs, OBSERVATIONS, device=self.device)
        return self._place, {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        noise = torch.randn_like(self._place)
        final = 0.95 * self._place + 0.2 * (noise + actions.repeat(1, OBSERVATIONS // ACTIONS))
        ended = torch.rand(self.num_envs, device=self.device) < 1 / 200
        self._place = torch.where(ended[:, None], noise, final)
        reward = -final.square().mean(-1)
        return self._place, reward, ended, torch.zeros_like(ended), {"final_obs": final}


class ForSB3(VecEnv):
    """The least that Stable-Baselines3 needs: arrays, and infos with no episode statistics."""

    def __init__(self, env: Drift) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._infos: list[dict] = [{} for _ in range(env.num_envs)]

    def reset(self) -> np.ndarray:
        return self.env.reset()[0].cpu().numpy()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = torch.as_tensor(actions, device=self.env.device)

    def step_wait(self) -> Any:
        return *(x.cpu().numpy() for x in self.env.step(self._actions)[:3]), self._infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name)] * self.num_envs

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    close = set_attr = env_method = env_is_wrapped = _unused
