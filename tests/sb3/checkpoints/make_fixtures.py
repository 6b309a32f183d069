"""Stores a tiny checkpoint of each kind of model in the present format, for later releases to open.

Run `python -m tests.sb3.checkpoints.make_fixtures` for a new format version or a new case.
It writes only the files that are missing.
"""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from pg_plugins.sb3.checkpoints.archive import FORMAT_VERSION
from tests.sb3.robustness.models import ROLLOUT, Drift, side_by_side, tiny
from tests.tasks import MaskedNoise


class Steered(Drift):
    """With Dict observations, and a masked choice of gear beside the push."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(point=self.observation_space, time=spaces.Box(0, 8))
        self.action_space = spaces.Dict(gear=spaces.Discrete(3), push=self.action_space)

    def action_masks(self):
        return np.arange(3) != self.time % 3

    def reset(self, **kwargs):
        point, info = super().reset(**kwargs)
        return self._observe(point), info

    def step(self, action):
        point, *rest = super().step(np.float32(action["gear"]) * action["push"])
        return self._observe(point), *rest

    def _observe(self, point):
        return {"point": point, "time": np.full(1, self.time, np.float32)}


FIXTURES = Path(__file__).with_name("fixtures")
EVERY_FEATURE = {
    "policy": "MultiInputGruPolicy",
    "policy_kwargs": {"lstm_hidden_size": 4},
    "use_masking": True,
    "distribution": "beta",
    "actor_keys": ["point"],
}
# File name -> the algorithm, what makes its env, and its options.
CASES = {
    "ppo": ("PPO", Drift, {"learning_rate": lambda p: 0.01 * (1 + p * p), "clip_range_vf": 0.5}),
    "a2c": ("A2C", partial(gym.make, "CartPole-v1"), {}),
    "trpo": ("TRPO", Drift, {"normalize_observations": True, "normalize_rewards": True}),
    "npg": ("NPG", Drift, {"use_sde": True}),
    "actorcritic": ("ActorCritic", Drift, {"variance": "state", "discount_gradient": True}),
    "reinforce": ("REINFORCE", Drift, {"baseline": "mean"}),
    "maskableppo": ("MaskablePPO", MaskedNoise, {}),
    "recurrentppo": ("RecurrentPPO", Drift, {}),
    "every-feature": ("PPO", Steered, EVERY_FEATURE),
}


def spread(space):
    """Four observations, the same in every release."""
    if isinstance(space, spaces.Dict):
        return {key: spread(part) for key, part in space.items()}
    shape = (4, *space.shape)
    return np.linspace(-2, 2, np.prod(shape), dtype=np.float32).reshape(shape)


def summary(model):
    """What a model predicts, and how far its training had come."""
    observations = spread(model.observation_space)
    masks = np.arange(3) != np.arange(4)[:, None] if model.use_masking else None
    actions, state = model.predict(observations, deterministic=True, action_masks=masks)
    if isinstance(actions, list):
        actions = np.array([[action["gear"], *action["push"]] for action in actions])
    memory = (tuple(map(torch.tensor, state)), torch.zeros(4)) if state else ()
    values = model.policy.predict_values(model.policy.obs_to_tensor(observations)[0], *memory)
    optimizer = model.policy.optimizer.state_dict()
    states = optimizer["state"].values()
    return {
        "actions": actions.ravel().tolist(),
        "values": values.flatten().tolist(),
        "progress": [model.num_timesteps, model._n_updates],
        "rates": [model.lr_schedule(0.5), *(group["lr"] for group in optimizer["param_groups"])],
        "optimizer": [state[key].norm().item() for state in states for key in sorted(state)],
    }


def main():
    folder = FIXTURES / f"format-{FORMAT_VERSION}"
    for key, (name, make_env, options) in CASES.items():
        if (folder / f"{key}.zip").exists():
            continue
        model = tiny(name, side_by_side(make_env(), make_env()), **options).learn(2 * ROLLOUT)
        model.save(folder / f"{key}.zip")
        (folder / f"{key}.json").write_text(json.dumps(summary(model)) + "\n")


if __name__ == "__main__":
    main()
