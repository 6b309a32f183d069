"""Stores a tiny checkpoint of each algorithm in the present format, for later releases to open.

Run `python -m tests.checkpoints.make_fixtures` when the format version rises, and keep the folders
of earlier versions as they are.
"""

import json
from pathlib import Path

import numpy as np

import pg_plugins
from pg_plugins.sb3.checkpoints.archive import FORMAT_VERSION
from tests.robustness.models import ROLLOUT, tiny

FIXTURES = Path(__file__).with_name("fixtures")
OPTIONS = {
    "PPO": {"learning_rate": lambda p: 0.01 * (1 + p * p), "clip_range_vf": 0.5},
    "A2C": {"env": "CartPole-v1"},
    "TRPO": {"normalize_observations": True, "normalize_rewards": True},
    "NPG": {"use_sde": True},
    "ActorCritic": {"variance": "state", "discount_gradient": True},
    "REINFORCE": {"baseline": "mean"},
}


def summary(model):
    """What a model predicts, and how far its training had come."""
    shape = (4, *model.observation_space.shape)
    observations = np.linspace(-2, 2, np.prod(shape), dtype=np.float32).reshape(shape)
    values = model.policy.predict_values(model.policy.obs_to_tensor(observations)[0])
    optimizer = model.policy.optimizer.state_dict()
    states = optimizer["state"].values()
    return {
        "actions": model.predict(observations, deterministic=True)[0].ravel().tolist(),
        "values": values.flatten().tolist(),
        "progress": [model.num_timesteps, model._n_updates],
        "rates": [model.lr_schedule(0.5), *(group["lr"] for group in optimizer["param_groups"])],
        "optimizer": [state[key].norm().item() for state in states for key in sorted(state)],
    }


def main():
    folder = FIXTURES / f"format-{FORMAT_VERSION}"
    for key, name in pg_plugins.ALGORITHMS.items():
        model = tiny(name, **OPTIONS[name]).learn(2 * ROLLOUT)
        model.save(folder / f"{key}.zip")
        (folder / f"{key}.json").write_text(json.dumps(summary(model)) + "\n")


if __name__ == "__main__":
    main()
