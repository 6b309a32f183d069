"""Each feature has a task that is solved with it, and not without it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import pg_plugins
from pg_plugins.evaluation import evaluate_policy

SEED = 0
QUICK = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 0.01}


def train(env, steps, policy="MlpPolicy", name="PPO", n_envs=8, **settings):
    sizes = {"net_arch": [16]}
    if "Lstm" in policy or "Gru" in policy:
        sizes = {"net_arch": [], "lstm_hidden_size": 16}
    settings = (QUICK if name == "PPO" else {}) | {"policy_kwargs": sizes} | settings
    envs = make_vec_env(env, n_envs)
    return getattr(pg_plugins, name)(policy, envs, seed=SEED, device="cpu", **settings).learn(steps)


def score(model, episodes=200):
    return evaluate_policy(model, model.env, episodes)[0]


class Bandit(gym.Env):
    """Episodes of one step."""

    observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return self.observe(), {}

    def observe(self):
        return np.float32([self.sign])

    def step(self, action):
        return self.observe(), float(self.reward(action)), True, False, {}


class Doors(Bandit):
    """Two of eight doors are open, which only the mask shows. The higher of them pays."""

    action_space = spaces.Discrete(8)

    def observe(self):
        return np.zeros(1, np.float32)

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.open = self.np_random.choice(8, 2, replace=False)
        return result

    def action_masks(self):
        return np.isin(np.arange(8), self.open)

    def reward(self, action):
        return action == self.open.max()


def test_masks():
    assert score(train(Doors, 2000, use_masking=True)) > 0.8
    assert score(train(Doors, 2000)) < 0.4  # The best door pays a quarter of the time.


class Tool(Bandit):
    """The sign says which tool to take, and how hard to use it."""

    action_space = spaces.Dict(tool=spaces.Discrete(2), force=spaces.Box(-1, 1, ()))

    def reward(self, action):
        right = action["tool"] == (self.sign > 0)
        return right * max(0, 1 - 2 * abs(action["force"] - self.sign / 2))


def test_mixed_actions():
    def tool_alone():
        def complete(tool):
            return {"tool": tool, "force": 0.5}

        return gym.wrappers.TransformAction(Tool(), complete, spaces.Discrete(2))

    assert score(train(Tool, 3000)) > 0.75
    assert score(train(tool_alone, 3000)) < 0.65


class Dose(Bandit):
    """The bounds are far from the Gaussian's start, so that all of its actions are clipped."""

    action_space = spaces.Box(100, 200, (1,))

    def reward(self, action):
        return max(0, 1 - abs(action[0] - 150 - 25 * self.sign) / 25)


def test_beta():
    assert score(train(Dose, 4000, distribution="beta")) > 0.7
    assert score(train(Dose, 4000)) < 0.1


class Windfall(Bandit):
    """Luck, which the actor will not have at hand, swamps what its one good action in 8 earns."""

    observation_space = spaces.Dict(seen=Bandit.observation_space, luck=Bandit.observation_space)
    action_space = spaces.Discrete(8)

    def observe(self):
        return {"seen": np.ones(1, np.float32), "luck": np.float32([self.sign])}

    def reward(self, action):
        return 2 * self.sign + 0.02 * (action == 3)


def test_a_critic_that_sees_more():
    def chance(critic_keys):
        settings = {
            "actor_keys": ["seen"],
            "critic_keys": critic_keys,
            "critic_learning_rate": 0.05,
        }
        model = train(Windfall, 3000, "LinearPolicy", policy_kwargs={}, **settings)
        heads = model.policy.get_distribution({"seen": torch.ones(1, 1)})
        return heads.distribution.probs[0, 3].item()

    assert chance(["seen", "luck"]) > 0.7
    assert chance(["seen"]) < 0.5


class Cue(Doors):
    """A sign, shown two steps before the doors, says whether the higher or the lower one pays."""

    def reset(self, **arguments):
        super().reset(**arguments)
        self.time = 0
        return np.float32([self.sign]), {}

    def step(self, action):
        self.time += 1
        pays = self.time == 3 and action == sorted(self.open)[int(self.sign > 0)]
        return self.observe(), float(pays), self.time == 3, False, {}


@pytest.mark.parametrize(
    ("name", "policy", "steps", "settings"),
    [
        ("PPO", "MlpLstmPolicy", 8000, {"ent_coef": 0.05}),
        (
            "TRPO",
            "MlpGruPolicy",
            8000,
            {"n_steps": 48, "target_kl": 0.05, "n_critic_updates": 1, "cg_damping": 0.001},
        ),
        ("REINFORCE", "MlpGruPolicy", 16_000, {"n_episodes": 64, "learning_rate": 0.03}),
    ],
)
def test_masks_and_memory_together(name, policy, steps, settings):
    assert score(train(Cue, steps, policy, name, use_masking=True, **settings)) > 0.75


def test_neither_masks_nor_memory_alone_will_do():
    assert score(train(Cue, 8000, use_masking=True)) < 0.65
    assert score(train(Cue, 8000, "MlpLstmPolicy")) < 0.4


def cartpole_without_velocities():
    env, scale = gym.make("CartPole-v1", max_episode_steps=200), np.float32([1, 20])
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(env, lambda x: x[::2] * scale, space)


def test_memory():
    settings = {
        "n_steps": 32,
        "batch_size": 128,
        "gamma": 0.95,
        "gae_lambda": 0.9,
        "normalize_rewards": True,
    }
    scores = [
        score(train(cartpole_without_velocities, 20_000, policy, **settings), 8)
        for policy in ("MlpLstmPolicy", "MlpPolicy")
    ]
    assert scores[0] > 120
    assert scores[1] < 80
