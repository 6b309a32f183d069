"""`load` and `set_parameters` take SB3's arguments, and give back exactly what was saved."""

import copy
import io
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from pg_plugins import estimators
from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import PPO, STOCK, assert_same, predictions, reloaded, tiny

VALUES = {
    "tuples": {"key": ("next", "reward"), "betas": (0.9, 0.99)},
    "keys": {1: "a", ("b", 2): None},
    "numpy_float": np.float64(0.1),
    "infinite": [float("inf"), 2**130],
    "scalars": [np.float32(0.1), np.int8(3), np.True_, np.str_("a"), 1j, b"a", slice(1, 2)],
    "arrays": [np.eye(2, dtype="f2"), np.arange(6).reshape(2, 3).T, np.empty(0), np.array(1)],
    "strided": np.arange(12, dtype="i4").reshape(3, 4)[:, ::2],
    "tensors": [torch.arange(6).reshape(2, 3).T, torch.nn.Parameter(torch.ones(2)), torch.ones(0)],
    "torch": [torch.float16, torch.device("cpu"), torch.Size([1, 2]), torch.tanh],
    "containers": [OrderedDict(a=1), deque([1], 3), {1}, frozenset("a"), Counter("aab")],
    "default": defaultdict(list, a=[1]),
    "arguments": Namespace(dtype=np.float32),
    "path": Path("a/b"),
    "settings": parts.Settings(parts.Size(2, 3), parts.Pooling.MAX),
    "classes": [ClipPPOLoss, GAE, estimators.GAE, parts.Loss, None],
    "function": parts.baseline,
    "functions": {"baseline": parts.baseline, "k": 3},
    "generator_states": {
        "numpy": np.random.default_rng(1).bit_generator.state,
        "torch": torch.Generator().manual_seed(1).get_state().numpy(),
    },
    "spaces": (
        spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])], seed=0),
        spaces.Dict(
            a=spaces.Dict(b=spaces.Box(-np.inf, 1, (2,), np.float64)),
            c=spaces.MultiDiscrete([[2, 3]], start=[[1, 1]]),
        ),
    ),
}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_exactly(model, name, trust):
    model.note = VALUES[name]
    assert_same(reloaded(model, trust=trust).note, VALUES[name])


def test_generators_and_statistics_continue(model):
    statistics = RunningMeanStd(shape=(2,))
    statistics.update(np.random.default_rng(0).normal(size=(5, 2)))
    bits = (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
    generators = [*(np.random.Generator(cls(1)) for cls in bits), np.random.RandomState(1)]
    for generator in generators:
        generator.standard_normal(3)
    model.note = statistics, generators, torch.Generator().manual_seed(1)
    loaded = reloaded(model)
    assert_same(vars(loaded.note[0]), vars(statistics))
    assert [g.standard_normal() for g in loaded.note[1]] == [
        g.standard_normal() for g in generators
    ]
    assert_same(torch.rand(3, generator=loaded.note[2]), torch.rand(3, generator=model.note[2]))
    assert_same(loaded.action_space.sample(), tiny().action_space.sample())


@pytest.mark.parametrize("cls", STOCK)
def test_weights_optimiser_and_progress_come_back(cls):
    model = tiny(cls).learn(208)
    loaded = reloaded(model)
    assert_same(loaded.get_parameters(), model.get_parameters())
    assert len(model.ep_info_buffer) == 1
    for name in ("num_timesteps", "_n_updates", "_last_obs", "ep_info_buffer", "policy_kwargs"):
        assert_same(getattr(loaded, name), getattr(model, name))


@pytest.mark.parametrize(
    ("policy", "env"),
    [("CnnPolicy", FakeImageEnv(4, 36, 36, 1)), ("MultiInputPolicy", SimpleMultiObsEnv())],
)
def test_images_and_dicts(policy, env):
    model = tiny(PPO, env, policy, n_epochs=1).learn(8)
    loaded = reloaded(model, env=env)
    assert_same(loaded.get_parameters(), model.get_parameters())
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 16


def test_another_number_of_envs(model):
    loaded = reloaded(model.learn(8), env=make_vec_env("Pendulum-v1", 3))
    assert loaded.learn(24, reset_num_timesteps=False).num_timesteps == 32


def test_the_wrong_env_is_refused(path):
    with pytest.raises(ValueError, match="spaces do not match"):
        PPO.load(path, env=make_vec_env("CartPole-v1"))


def test_a_save_in_mid_rollout_starts_a_new_rollout(model, tmp_path):
    model.learn(8, CheckpointCallback(5, str(tmp_path), "mid"))
    loaded = PPO.load(tmp_path / "mid_5_steps", env=model.env)
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 13


def test_overrides(path):
    loaded = PPO.load(path, custom_objects={"gamma": 0.5, "absent": 1}, learning_rate=0.25)
    assert (loaded.rollout_buffer.gamma, loaded.lr_schedule(1)) == (0.5, 0.25)
    assert not hasattr(loaded, "absent")
    assert PPO.load(path, custom_objects={"gamma": 0.5}, gamma=0.25).gamma == 0.25


def test_bad_overrides(path):
    with pytest.raises(TypeError, match="unknown settings: gama"):
        PPO.load(path, gama=0.5)
    with pytest.raises(ValueError, match="custom_objects must be a dict"):
        PPO.load(path, custom_objects=["gamma"])
    with pytest.raises(ValueError, match="policy kwargs do not equal"):
        PPO.load(path, policy_kwargs={"net_arch": [5]})


def test_exclude_and_include(path):
    model = tiny(gamma=0.5)
    model.save(path, exclude=["gamma"])
    assert PPO.load(path).gamma == 0.99
    model.save(path, exclude=["gamma"], include=["gamma", "policy"])
    assert PPO.load(path).gamma == 0.5


def test_an_included_env_needs_trust_or_a_replacement(model, path):
    with pytest.warns(UserWarning, match="more than a plain `load`.*'env'"):
        model.save(path, include=["env"])
    with pytest.raises(ValueError, match=r"'env'.*trust=True"):
        PPO.load(path)
    assert PPO.load(path, env=model.env).env is model.env
    assert PPO.load(path, trust=True).learn(8).num_timesteps == 8


@pytest.mark.parametrize("source", ["dict", "str", "Path", "buffer"])
def test_set_parameters(model, path, source):
    model.learn(8).save(path)
    sources = {
        "dict": copy.deepcopy(model.get_parameters()),
        "str": str(path.with_suffix("")),
        "Path": path,
        "buffer": io.BytesIO(path.read_bytes()),
    }
    other = tiny()
    assert not np.array_equal(predictions(other), predictions(model))
    other.set_parameters(sources[source])
    assert_same(other.get_parameters(), model.get_parameters())


def test_system_info_is_printed(path, capsys):
    PPO.load(path, print_system_info=True)
    assert "SAVED MODEL SYSTEM INFO" in capsys.readouterr().out
