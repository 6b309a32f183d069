"""The collector's view of an env whose spaces need translating."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from pg_plugins.sb3.envs.codec import SpaceCodec


class PlainVecEnv(VecEnvWrapper):
    """Shows ``venv`` in plain spaces. It holds no state, so ``venv`` stays usable beside it."""

    def __init__(self, venv: VecEnv) -> None:
        self.codec = SpaceCodec(venv.observation_space, venv.action_space)
        super().__init__(venv, self.codec.observation_space, self.codec.action_space)

    def __reduce__(self) -> tuple[type, tuple[VecEnv]]:
        return type(self), (self.venv,)  # SB3's wrappers hold what cannot be copied.

    def reset(self) -> VecEnvObs:
        return self.codec.encode(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.codec.decode(actions))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0].tolist():
            if (final := infos[index].get("terminal_observation")) is not None:
                infos[index]["terminal_observation"] = self.codec.encode(final)
        return self.codec.encode(observations), rewards, dones, infos
