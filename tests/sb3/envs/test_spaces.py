import io

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from pg_plugins import PPO
from pg_plugins.sb3.envs import as_vec_env
from pg_plugins.sb3.envs.codec import SpaceCodec
from tests.sb3.envs.toys import ALGORITHMS, Sampler, tiny

VECTOR = Box(-1, 1, (2,))
IMAGE = Box(0, 255, (36, 40, 3), np.uint8)
GRID = MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [10, 5]])
OBSERVATIONS = {
    "start": Discrete(3, start=-1),
    "starts": MultiDiscrete([2, 3], start=[5, -3]),
    "grid": GRID,
    "scalar": Box(-1, 1, ()),
    "float64": Box(-np.inf, np.inf, (2,), np.float64),
    "tuple": Tuple([Discrete(3, start=1), VECTOR, MultiBinary(2)]),
    "dict with start": Dict(a=VECTOR, b=Discrete(2, start=7)),
    "nested": Dict(arm=Dict(angle=Box(-1, 1, ()), grid=GRID), goal=Tuple([VECTOR, Discrete(2)])),
    "nested image": Dict(head=Dict(eye=IMAGE), speed=VECTOR),
}
ACTIONS = {
    "start": Discrete(3, start=-1),
    "starts": MultiDiscrete([2, 3], start=[5, -3]),
    "grid": GRID,
    "small integers": MultiDiscrete([[2, 3]], dtype=np.int8),
    "binary grid": MultiBinary([2, 3]),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "half bounded": Box(0, np.inf, (2,), np.float64),
    "float64": Box(-1, 1, (2,), np.float64),
}
CASES = {f"observe {name}": (space, Discrete(2)) for name, space in OBSERVATIONS.items()}
CASES |= {f"act {name}": (VECTOR, space) for name, space in ACTIONS.items()}
CASES["image, act start"] = (IMAGE, ACTIONS["start"])
CASES["narrow image, act start"] = (Box(0, 255, (5, 2, 3), np.uint8), ACTIONS["start"])

pytestmark = pytest.mark.filterwarnings("ignore:Treating image space as channels-last")
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def build(algorithm, env, **settings):
    space = getattr(env, "single_observation_space", env.observation_space)
    policy = "MultiInputPolicy" if isinstance(space, Dict) else "MlpPolicy"
    return tiny(algorithm, env, policy, **settings)


def saved(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("algorithm", "case"),
    [
        (algorithm, case)
        for algorithm in ALGORITHMS
        for case in (CASES if algorithm is PPO else ["observe nested", "act grid", "act unbounded"])
    ],
)
def test_a_model_trains_predicts_and_reloads_in_the_envs_own_spaces(algorithm, case):
    observations, actions = CASES[case]
    env = Sampler(observations, actions)
    model = build(algorithm, env, trace=algorithm is PPO).learn(12)
    assert len(env.actions) >= 12
    assert all(action in actions for action in env.actions)
    assert np.isfinite(model.policy.parameters_to_vector()).all()

    batched = batch_space(env.observation_space, 4)
    batch = batched.sample()
    chosen, _ = model.predict(batch, deterministic=True)
    assert chosen in batch_space(actions, 4)
    for observation, action in zip(iterate(batched, batch), chosen, strict=True):
        single, _ = model.predict(observation, deterministic=True)
        assert single in actions
        np.testing.assert_allclose(single, action, atol=1e-6)

    np.testing.assert_array_equal(
        algorithm.load(saved(model)).predict(batch, None, None, True)[0], chosen
    )
    again = Sampler(observations, actions)
    algorithm.load(saved(model), again).learn(12, reset_num_timesteps=False)
    assert len(again.actions) >= 12
    assert all(action in actions for action in again.actions)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["tuple", "nested", "grid"])
def test_vector_envs_take_these_spaces_too(name, mode):
    envs = [Sampler(OBSERVATIONS[name], GRID) for _ in range(2)]
    env = SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)
    model = build(PPO, env).learn(24)
    assert all(action in GRID for env in envs for action in env.actions)
    assert [episode["l"] for episode in model.ep_info_buffer] == [3] * 8


def test_encoding_and_decoding_worked_out_on_paper():
    codec = SpaceCodec(OBSERVATIONS["nested"], GRID)
    assert codec.observation_space == Dict(
        {
            "arm/angle": Box(-1, 1, (1,)),
            "arm/grid": MultiDiscrete([2, 3, 4, 2]),
            "goal/0": VECTOR,
            "goal/1": Discrete(2),
        }
    )
    plain = codec.encode({"arm": {"angle": 0.5, "grid": [[1, -1], [13, 5]]}, "goal": ([0, 1], 1)})
    np.testing.assert_equal(
        plain, {"arm/angle": [0.5], "arm/grid": [1, 0, 3, 0], "goal/0": [0, 1], "goal/1": 1}
    )
    assert codec.decode(np.array([1, 2, 0, 1])).tolist() == [[1, 1], [10, 6]]


class Shifted(gym.Wrapper):
    """The same env, with its observations and actions counted from other numbers."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = Discrete(16, start=100), Discrete(4, start=-2)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return observation + 100, info

    def step(self, action):
        observation, *rest = self.env.step(int(action) + 2)
        return observation + 100, *rest


@every_algorithm
def test_offsets_change_nothing_that_is_learnt(algorithm):
    plain, shifted = (
        tiny(algorithm, wrap(gym.make("FrozenLake-v1", max_episode_steps=4))).learn(24)
        for wrap in (gym.Wrapper, Shifted)
    )
    np.testing.assert_array_equal(
        plain.policy.parameters_to_vector(), shifted.policy.parameters_to_vector()
    )
    states = np.arange(16)
    np.testing.assert_array_equal(
        shifted.predict(states + 100, deterministic=True)[0],
        plain.predict(states, deterministic=True)[0] - 2,
    )


@every_algorithm
def test_blackjack_trains_with_an_evaluation_callback(algorithm):
    callback = EvalCallback(as_vec_env(gym.make("Blackjack-v1")), eval_freq=6, verbose=0)
    model = tiny(algorithm, "Blackjack-v1").learn(12, callback)
    assert -1 <= callback.best_mean_reward <= 1
    assert model.predict((14, 10, 0))[0] in Discrete(2)
    assert model.get_env().observation_space == gym.make("Blackjack-v1").observation_space


@every_algorithm
def test_images_are_stored_as_bytes_with_their_channels_first(algorithm):
    model = build(algorithm, Sampler(OBSERVATIONS["nested image"])).learn(12)
    stored = model.rollout_buffer.observations["head/eye"]
    assert (stored.dtype, stored.shape[-3:]) == (np.uint8, (3, 36, 40))


@every_algorithm
def test_unbounded_actions_are_not_clipped(algorithm):
    env = Sampler(VECTOR, ACTIONS["unbounded"])
    build(algorithm, env, policy_kwargs={"log_std_init": 20}).learn(12)
    assert np.abs(env.actions).max() > 1e8


@every_algorithm
def test_vec_normalize_sits_below_the_translation(algorithm):
    env = Sampler(OBSERVATIONS["dict with start"], ACTIONS["start"])
    venv = VecNormalize(DummyVecEnv([lambda: env]), norm_obs_keys=["a"])
    model = build(algorithm, venv).learn(12)
    assert model.get_env() is model.get_vec_normalize_env() is venv
    assert set(model.rollout_buffer.observations["b"].flat) == {0, 1}


@every_algorithm
def test_another_env_must_have_the_same_offsets(algorithm):
    model = build(algorithm, Sampler(VECTOR, Discrete(3, start=-1)))
    for start in (0, 1):
        with pytest.raises(ValueError, match="Action spaces do not match"):
            model.set_env(Sampler(VECTOR, Discrete(3, start=start)))
        with pytest.raises(ValueError, match="Action spaces do not match"):
            algorithm.load(saved(model), Sampler(VECTOR, Discrete(3, start=start)))
    model.set_env(env := Sampler(VECTOR, Discrete(3, start=-1)))
    model.learn(36)
    assert set(map(int, env.actions)) == {-1, 0, 1}


@every_algorithm
def test_a_plain_model_refuses_an_env_with_offsets(algorithm):
    model = build(algorithm, Sampler(VECTOR, Discrete(3)))
    with pytest.raises(ValueError, match="Action spaces do not match"):
        model.set_env(Sampler(VECTOR, Discrete(3, start=-1)))
    with pytest.raises(ValueError, match="Action spaces do not match"):
        algorithm.load(saved(model), Sampler(VECTOR, Discrete(3, start=-1)))


@pytest.mark.parametrize(
    "observation",
    [(1, [0, 0]), (1, [0, 0], [0, 1], 2), 3, {"0": 1}, None, [(1, [0, 0], [0, 1])] * 2],
)
def test_an_observation_of_another_structure_is_refused(observation):
    with pytest.raises(ValueError, match="Expected an observation of Tuple"):
        build(PPO, Sampler(OBSERVATIONS["tuple"])).predict(observation)


def test_keys_that_would_collide_are_refused():
    with pytest.raises(ValueError, match="Two keys"):
        build(PPO, Sampler(Dict({"a": Dict(b=VECTOR), "a/b": VECTOR})))


def test_squashing_into_an_unbounded_box_is_refused():
    env = Sampler(VECTOR, ACTIONS["unbounded"])
    with pytest.raises(ValueError, match="squash_output needs bounded actions"):
        build(PPO, env, use_sde=True, policy_kwargs={"squash_output": True})


@pytest.mark.parametrize(
    ("case", "features"),
    [
        ("observe start", ["translated observations"]),
        ("act start", ["translated actions"]),
        ("act unbounded", []),
    ],
)
def test_translations_are_named_as_features(case, features):
    assert PPO("MlpPolicy", Sampler(*CASES[case]))._own_features() == features


def test_stock_sb3_predicts_the_same_or_fails_to_load():
    with pytest.raises(Exception, match=r"pg.plugins"):
        stable_baselines3.PPO.load(saved(build(PPO, Sampler(*CASES["act start"]))))
    model = build(PPO, Sampler(*CASES["act unbounded"]))
    stock = stable_baselines3.PPO.load(saved(model))
    np.testing.assert_allclose(
        *(each.predict(np.ones(2), deterministic=True)[0] for each in (model, stock)), rtol=1e-5
    )
