"""Saves tiny models with whichever old release of Stable-Baselines3 is installed.

Run it as a script, with the folder `fixtures/sb3` and the names of some cases (or none, for all
that the release has). Beside each file it writes what that release computed.
"""

import json
import sys
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor

VERSION = tuple(map(int, sb3.__version__.split(".")[:2]))
gym = __import__("gym" if VERSION < (2, 0) else "gymnasium")


def spaces_of(name, spaces=gym.spaces):
    """The observation space and the action space of a case."""
    box, push = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))
    return {
        "sde": (box, push),
        "sde_net": (box, push),
        "trpo": (spaces.Discrete(4), push),
        "a2c": (spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3])),
        "shared": (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)),
        "dict": (spaces.Dict({"b": box, "a": spaces.Discrete(3)}), push),
        "image": (spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(3)),
    }.get(name, (box, spaces.Discrete(3)))


class Noise(gym.Env):
    def __init__(self, name):
        self.observation_space, self.action_space = spaces_of(name)
        self.observation_space.seed(0)
        self.time = 0

    def action_masks(self):
        return np.ones(3, bool)

    def reset(self, **kwargs):
        observation = self.observation_space.sample()
        return observation if VERSION < (2, 0) else (observation, {})

    def step(self, action):
        self.time += 1
        ends = [self.time % 5 == 0] + [False] * (VERSION >= (2, 0))
        return self.observation_space.sample(), float(np.sum(action)), *ends, {}


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def linear_schedule(initial_value):
    def func(progress_remaining):
        return progress_remaining * initial_value

    return func


def cases():
    """Name -> the algorithm, the policy, its arguments, and other settings."""
    from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

    split = {"pi": [4], "vf": [5]}
    small = {"net_arch": [split] if VERSION < (1, 8) else split}
    zoo = {"learning_rate": linear_schedule(np.float64(1e-3)), "clip_range": linear_schedule(0.2)}
    tiny_cnn = {"features_extractor_kwargs": {"features_dim": 4}}
    found = {
        "zoo": (sb3.PPO, "MlpPolicy", small | {"activation_fn": torch.nn.ReLU}, zoo),
        "a2c": (sb3.A2C, "MlpPolicy", small | {"optimizer_class": RMSpropTFLike}, {}),
        "sde": (sb3.PPO, "MlpPolicy", small, {"use_sde": True}),
        "image": (sb3.PPO, "CnnPolicy", tiny_cnn, {}),
        "extractor": (sb3.PPO, "MlpPolicy", {"features_extractor_class": Doubling}, {}),
    }
    if VERSION < (1, 8):
        found["shared"] = (sb3.PPO, "MlpPolicy", {"net_arch": [6, split]}, {})
        found["all_shared"] = (sb3.A2C, "MlpPolicy", {"net_arch": [4, 4]}, {})
    if VERSION < (1, 3):
        found["sde_net"] = (sb3.PPO, "MlpPolicy", small | {"sde_net_arch": [3]}, {"use_sde": True})
    if VERSION >= (1, 1):
        found["dict"] = (sb3.PPO, "MultiInputPolicy", small, {})
    if VERSION >= (1, 5):
        import sb3_contrib

        found["trpo"] = (sb3_contrib.TRPO, "MlpPolicy", small, {})
        found["maskable"] = (sb3_contrib.MaskablePPO, "MlpPolicy", small, {})
        if VERSION >= (1, 6):
            lstm = small | {"lstm_hidden_size": 4}
            found["recurrent"] = (sb3_contrib.RecurrentPPO, "MlpLstmPolicy", lstm, {})
    return found


def outputs(model, observations):
    """What the actor's last layer gives, and the critic's too where the policy can be called."""
    policy, seen = model.policy, []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: seen.extend(output.flatten().tolist()))
        for layer in (policy.action_net, policy.value_net)
    ]
    for observation in observations:
        policy.predict(observation, deterministic=True)
    if not (isinstance(observations[0], dict) or hasattr(policy, "lstm_actor")):
        policy(torch.as_tensor(np.array(observations)), deterministic=True)
    for hook in hooks:
        hook.remove()
    return sorted(seen)  # Releases call the two layers in different orders.


def main(folder, *names):
    for name, (algorithm, policy, arguments, settings) in cases().items():
        if names and name not in names:
            continue
        env = Noise(name)
        settings = settings | ({} if algorithm is sb3.A2C else {"batch_size": 8})
        model = algorithm(policy, env, n_steps=8, policy_kwargs=dict(arguments), **settings)
        path = Path(folder) / f"{name}-{sb3.__version__}.zip"
        model.learn(24).save(str(path))
        observations = [env.observation_space.sample() for _ in range(4)]
        record = {
            "algorithm": algorithm.__name__,
            "observations": observations,
            "actions": [model.predict(x, deterministic=True)[0] for x in observations],
            "outputs": outputs(model, observations),
            "moments": {
                key: float(state["exp_avg_sq" if "exp_avg" in state else "square_avg"].sum())
                for key, parameter in model.policy.named_parameters()
                if (state := model.policy.optimizer.state.get(parameter))
            },
        }
        text = json.dumps(record, default=lambda x: x.tolist())
        path.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(*sys.argv[1:])
