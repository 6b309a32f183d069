"""Exported files act as `predict` does. An export is slow, so each one covers several features."""

import copy
import random
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator

from pg_plugins import PPO, export
from pg_plugins.cli import main
from pg_plugins.exporting.wrappers import Wrappers
from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.policies.toys import ACTIONS, OBSERVATIONS, Game, games, tiny

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self.observation_space.seed(0)

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


class Extractor(BaseFeaturesExtractor):
    """It acts otherwise in training mode, draws a random number, and takes the batch's `len`."""

    def __init__(self, space):
        super().__init__(space, 5)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.5))

    def forward(self, observations):
        random.random(), np.random.random()
        return self.layers(observations.view(len(observations), -1))


class Branching(Extractor):
    def forward(self, observations):
        return self.layers(observations if observations.sum() > 0 else -observations)


def shaken(model):
    """New weights are so small that every observation would get much the same action."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.policy.parameters():
        weight.data += torch.randn(weight.shape, generator=generator) / weight.shape[-1] ** 0.5
    return model


def opened(path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


@pytest.mark.filterwarnings("ignore:.*Casting input")  # A vector env unpacks a Box of shape ().
def test_whole_episodes_with_memory_masks_beta_and_nested_spaces(path):
    env = games("tuple", "nested", n_envs=4)
    settings = {"trace": False, "use_masking": True, "actor_keys": ["seen"], "distribution": "beta"}
    model = shaken(
        tiny("PPO", env, "MultiInputLstmPolicy", normalize_observations=True, **settings)
    )
    export(model.learn(1), path)
    run, state, starts, seen = opened(path), None, np.ones(4, bool), env.reset()
    memory = dict.fromkeys(["hidden_state", "cell_state"], np.zeros((1, 4, 6), np.float32))
    for _ in range(20):
        masks = np.array(env.env_method("action_masks"))
        masks[~masks.any(1)] = True
        actions, state = model.predict(seen, state, starts, True, action_masks=masks)
        inputs = {f"seen/{key}": part for key, part in seen["seen"].items()}
        outputs = run(**inputs, **memory, action_masks=masks, episode_start=starts)
        memory = {name: outputs[f"next_{name}"] for name in memory}
        np.testing.assert_array_equal(outputs["action/0"], [x[0] for x in actions])
        np.testing.assert_array_equal(outputs["action/1/b"], [x[1]["b"] for x in actions])
        np.testing.assert_allclose(outputs["action/1/a"], [x[1]["a"] for x in actions], atol=1e-5)
        np.testing.assert_allclose(list(memory.values()), state, atol=1e-5)
        seen, _, starts, _ = env.step(actions)
    with pytest.raises(ValueError, match="scale"):  # Torch still validates distributions.
        torch.distributions.Normal(0.0, -1.0)


def test_raw_observations_with_vec_normalize_an_image_squashing_and_awkward_keys(path):
    far = spaces.Box(100, 300, (2,), np.float64)
    space = spaces.Dict(linear=IMAGE, action=far, secret=far)
    env = DummyVecEnv([lambda: Noise(space, ACTIONS["box"])])
    env = VecNormalize(env, norm_obs_keys=["action", "secret"], clip_obs=1.0)
    settings = {"use_sde": True, "actor_keys": ["linear", "action"]}
    model = tiny("A2C", env, "MultiInputPolicy", {"squash_output": True}, trace=False, **settings)
    export(model.learn(1), path)
    space.seed(1)
    raw = space.sample()
    expected, _ = model.predict(env.normalize_obs(raw), deterministic=True)
    inputs = {"linear": raw["linear"][None], "observation/action": raw["action"][None]}
    np.testing.assert_allclose(opened(path)(**inputs)["action"], [expected], atol=1e-6)


def test_a_table_gives_the_actions_written_in_it(path):
    states = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Discrete(2)])
    model = PPO("TabularPolicy", Noise(states, spaces.Discrete(4, start=-2)))
    model.policy.action_net.weight.data = torch.eye(4).flip(0)
    export(model, str(path))
    outputs = opened(path)(**{"0": np.array([5, 5, 6, 6]), "1": np.array([0, 1, 0, 1])})
    assert outputs["action"].tolist() == [1, 0, -1, -2]


def test_a_torchrl_actor(path):
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    keys, bounds = ["loc", "scale"], {"low": -1.0, "high": 5.0}
    module = TensorDictModule(network, ["observation"], keys)
    actor = ProbabilisticActor(
        module, keys, distribution_class=TanhNormal, distribution_kwargs=bounds
    )
    modules = {"actor": actor, "critic": ValueOperator(nn.Linear(3, 1))}
    export(PPO("TorchRLPolicy", Game("box"), policy_kwargs=modules), path)
    seen = torch.linspace(-3, 3, 3000).reshape(1000, 3)
    expected = (2 + 3 * network(seen)[0].tanh()).detach().numpy().clip([-1, 2], [1, 5])
    np.testing.assert_allclose(
        opened(path)(observation=seen.numpy())["action"], expected, atol=1e-5
    )


def test_a_users_extractor_and_nothing_disturbed(path):
    env = VecFrameStack(games("box"), 1)
    arguments = {"features_extractor_class": Extractor}
    model = shaken(tiny("PPO", env, policy_kwargs=arguments, variance="state"))
    model.policy.set_training_mode(True)
    distribution = model.policy.get_distribution(torch.ones(2, 3)).distribution  # It has a graph.

    def state():
        weights = [x.tolist() for x in model.policy.state_dict().values()]
        generators = random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()
        return weights, generators, [module.training for module in model.policy.modules()]

    before = state()
    with pytest.warns(UserWarning, match="does not hold these env wrappers: VecFrameStack"):
        export(model, path)
    assert state() == before
    assert model.policy.action_dist.distribution is distribution
    assert model.actor.module is model.policy
    assert __file__.encode() not in path.read_bytes()
    seen = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    expected, _ = model.predict(seen, deterministic=True)
    np.testing.assert_allclose(opened(path)(observation=seen)["action"], expected, atol=1e-5)


def test_what_the_file_cannot_hold_is_refused_and_the_old_file_stays(path):
    class Contrary(PPO):
        def predict(self, *arguments, **options):
            return 3 - super().predict(*arguments, **options)[0], None

    path.write_text("earlier")
    with pytest.raises(ValueError, match="`action` differs from that of `predict`"):
        export(Contrary("LinearPolicy", Game()), path)
    branching = tiny("A2C", Game(), policy_kwargs={"features_extractor_class": Branching})
    with pytest.raises(ValueError, match=r"depends on a tensor's values.*test_export.py, line"):
        export(branching, path)
    branching.policy.action_net.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="has diverged"):
        export(branching, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_notes_say_what_is_lacking(tmp_path):
    def notes(model):
        return " ".join(Wrappers(model).notes)

    model = tiny("A2C", VecNormalize(games()), trace=False).learn(1)
    assert notes(model) == ""
    model.save(file := tmp_path / "model.zip")
    for env in (None, VecNormalize(games())):
        assert "trained under a VecNormalize" in notes(type(model).load(file, env))
    stacked = VecFrameStack(VecNormalize(games()), 2)
    assert "wrappers: VecNormalize, VecFrameStack." in notes(tiny("A2C", stacked))
    vector = gym.make_vec("Pendulum-v1", 2, "sync", wrappers=[gym.wrappers.ClipAction])
    assert "wrappers: ClipAction." in notes(tiny("A2C", as_vec_env(vector)))
    model = tiny("A2C", Noise(OBSERVATIONS["image"], ACTIONS["box"]))
    assert notes(model) == ""
    model.env = None
    assert "channels first" in notes(model)


def test_the_command(tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        assert main(["export", *arguments]) == 1
        [line] = capsys.readouterr().err.splitlines()
        return line

    monkeypatch.chdir(tmp_path)
    run = tmp_path / "seeds/seed-1"
    # With fewer envs than it trained with, loading this model would warn of its minibatches.
    lakes = make_vec_env("FrozenLake-v1", 2)
    model = shaken(tiny("PPO", lakes, "MlpGruPolicy", n_steps=3, batch_size=6))
    model.save(run / "best_model.zip")
    (run / "model.zip").write_text("damaged")
    assert "pass --algo and --env" in refusal(str(run), "--out", "policy.onnx")
    (run / "settings.yaml").write_text("{algo: ppo, env: FrozenLake-v1, n_envs: 2}")
    best = str(run / "best_model.zip")
    assert "model.zip" in refusal(str(run), "--out", "policy.onnx")
    assert "such as seeds/seed-1" in refusal("seeds", "--out", "policy.onnx")
    (tmp_path / "link.onnx").symlink_to(best)
    for out in (best, "link.onnx", "seeds"):
        assert "ends in .onnx" in refusal(best, "--out", out)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxscript", None)
        assert "pg-plugins[export]" in refusal(best, "--out", "policy.onnx")

    assert main(["export", best, "--out", "new/policy.onnx"]) == 0
    assert "hidden_state       float32 [1, batch, 6]" in capsys.readouterr().out
    seen, hidden = np.arange(16), np.ones((1, 16, 6), np.float32)
    starts = seen % 2 == 0
    outputs = opened("new/policy.onnx")(observation=seen, hidden_state=hidden, episode_start=starts)
    actions, state = model.predict(seen, (hidden, hidden), starts, deterministic=True)
    np.testing.assert_array_equal(outputs["action"], actions)
    np.testing.assert_allclose(outputs["next_hidden_state"], state[0], atol=1e-5)
