"""A large batch of images goes through the networks in pieces, and gives the same update."""

import weakref
from types import FunctionType

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.nn.utils import parameters_to_vector

from pg_plugins import A2C, NPG, PPO, REINFORCE, TRPO, ActorCritic
from pg_plugins.estimators import QMinusV
from pg_plugins.objectives import PolicyGradientLoss
from pg_plugins.sb3.rollouts.horizons import WholeEpisodes
from pg_plugins.training import batching

FRAME = spaces.Box(0, 255, (1, 6, 6), np.uint8)
PIECE = 8
FEW = {"cg_max_steps": 3, "n_critic_updates": 1, "batch_size": 6}
CASES = {
    "A2C": (A2C, {"n_steps": 21, "normalize_advantage": True, "ent_coef": 0.1}),
    "PPO": (PPO, {"n_steps": 21, "batch_size": 42, "n_epochs": 2}),
    "PPO-Penalty": (PPO, {"n_steps": 21, "batch_size": 21, "n_epochs": 2, "kl_penalty": 1.0}),
    "PPO, recomputing": (PPO, {"n_steps": 40, "batch_size": 40, "recompute_advantages": True}),
    "TRPO": (TRPO, {"n_steps": 21, **FEW}),
    "NPG, sub-sampled": (NPG, {"n_steps": 21, "sub_sampling_factor": 2, **FEW}),
    "ActorCritic": (ActorCritic, {"n_steps": 21, "discount_gradient": True}),
    "Q minus V": (ActorCritic, {"n_steps": 21, "advantage_class": QMinusV}),
    "REINFORCE": (REINFORCE, {"n_episodes": 7, "normalize_advantage": True}),
    "optimal baseline": (REINFORCE, {"n_episodes": 7, "baseline": "optimal"}),
}


class Frames(gym.Env):
    """Pays for the action that the first pixel names. Episodes differ in length."""

    observation_space, action_space = FRAME, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(3, 9)
        return self.draw(), {}

    def step(self, action):
        reward, self.left = float(action == self.frame[0, 0, 0] // 128), self.left - 1
        return self.draw(), reward, self.left == 0, False, {}

    def draw(self):
        self.frame = self.np_random.integers(256, size=FRAME.shape, dtype=np.uint8)
        return self.frame


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink():
        monkeypatch.setattr(batching, "PIECE_BYTES", PIECE * FRAME.sample().nbytes)
        monkeypatch.setattr(batching, "WHOLE_BYTES", 2 * batching.PIECE_BYTES)

    return shrink


@pytest.fixture
def converted(monkeypatch):
    """The size of each batch of images that has been made into floats."""
    sizes, convert = [], policies.preprocess_obs

    def spy(observations, *args, **kwargs):
        sizes.append(len(observations))
        return convert(observations, *args, **kwargs)

    # With SB3's globals it counts as SB3's code, and runs once for each size that is recorded.
    as_sb3s = FunctionType(spy.__code__, vars(policies), closure=spy.__closure__)
    monkeypatch.setattr(policies, "preprocess_obs", as_sb3s)
    return sizes


def trained(algorithm, settings, **policy):
    # Plain descent, because Adam and RMSprop would hide a gradient of the wrong size.
    policy = {"net_arch": [8], "optimizer_class": torch.optim.SGD} | policy
    envs = DummyVecEnv([Frames] * 2)
    return algorithm("MlpPolicy", envs, 0.1, seed=0, policy_kwargs=policy, **settings).learn(70)


def assert_same(model, reference):
    ours, theirs = (parameters_to_vector(m.policy.parameters()) for m in (model, reference))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_pieces_give_the_whole_batchs_update_and_logs(case, small_pieces):
    algorithm, settings = CASES[case]
    whole = trained(algorithm, settings | {"trace": False})
    small_pieces()
    split = trained(algorithm, settings)
    assert_same(split, whole)
    logs = [dict(model.logger.name_to_value) for model in (split, whole)]
    assert "train/value_loss" in logs[1] or case == "optimal baseline"
    assert logs[0] == pytest.approx(logs[1], abs=1e-4)


@pytest.mark.parametrize(("case", "peer"), [("A2C", sb3.A2C), ("PPO", sb3.PPO)])
def test_pieces_give_sb3s_update(case, peer, small_pieces):
    small_pieces()
    assert_same(trained(*CASES[case]), trained(peer, CASES[case][1]))


@pytest.mark.parametrize("case", CASES)
def test_only_a_piece_is_floats_at_a_time(case, small_pieces, converted):
    small_pieces()
    algorithm, settings = CASES[case]
    trained(algorithm, settings)
    assert max(converted) == PIECE


class Centred(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations - observations.mean(0))


class Largest(PolicyGradientLoss):
    def _reduce(self, term, mask):
        return term.max()


@pytest.mark.parametrize(
    ("settings", "policy"),
    [
        ({}, {"features_extractor_class": Centred}),
        ({"loss_class": Largest}, {}),
        ({"trace": False}, {}),
        ({"loss_kwargs": {"reduction": "sum"}}, {}),
    ],
)
def test_code_that_may_mix_rows_gets_the_whole_batch(settings, policy, small_pieces, converted):
    small_pieces()
    trained(A2C, {"n_steps": 21, **settings}, **policy)
    assert max(converted) == 42


@pytest.mark.parametrize("part", ["", "critic_network"])
def test_a_part_with_a_hook_gets_the_whole_batch(part, small_pieces, converted):
    small_pieces()
    model = A2C("MlpPolicy", DummyVecEnv([Frames] * 2), n_steps=21)
    model.loss_module.get_submodule(part).register_forward_pre_hook(lambda *_: None)
    model.learn(1)
    assert max(converted) == 42


def test_the_optimal_baseline_takes_pieces_in_which_no_step_counts(small_pieces):
    def model():
        envs = DummyVecEnv([Frames] * 3 * PIECE)
        return REINFORCE("MlpPolicy", envs, n_episodes=3, baseline="optimal", seed=0).learn(1)

    whole = model().rollout_buffer.advantages
    small_pieces()
    np.testing.assert_allclose(model().rollout_buffer.advantages, whole, atol=1e-5)


def test_bytes_without_a_channel_axis_are_images():
    frames = np.zeros((1000, 128, 128), np.uint8)
    assert batching.piece_size([frames], 1000) == 128
    assert batching.piece_size([frames], 512) is None
    assert batching.piece_size([frames.view(np.float32)], 1000) is None


def test_a_callback_does_not_keep_the_last_rollout_alive():
    class Counting(BaseCallback):
        passive = True

        def _on_step(self):
            return True

        def _on_rollout_start(self):
            arrays.append(weakref.ref(self.model.rollout_buffer.observations))
            alive.append(sum(array() is not None for array in arrays))

    arrays, alive = [], []
    A2C("MlpPolicy", DummyVecEnv([Frames])).learn(15, Counting())
    assert alive == [1, 1, 1]


@pytest.mark.parametrize("held", [False, True])
def test_a_growing_buffer_keeps_its_steps_and_those_that_others_hold(held):
    buffer = RolloutBuffer(19, FRAME, spaces.Discrete(2), n_envs=2)
    frames = np.random.default_rng(0).integers(256, size=buffer.observations.shape)
    buffer.observations[...], buffer.pos = frames, 19
    view = buffer.observations[3:] if held else frames[3:]
    assert WholeEpisodes(DummyVecEnv([Frames] * 2), buffer, 2, limit=100).wants(19)
    np.testing.assert_array_equal(buffer.observations, np.concatenate([frames, 0 * frames]))
    np.testing.assert_array_equal(view, frames[3:])
