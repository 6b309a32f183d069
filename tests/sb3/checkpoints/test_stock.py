"""Files move between stock SB3 and pg_plugins."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torchrl.objectives import ClipPPOLoss

from pg_plugins.estimators import GAE
from pg_plugins.sb3 import checkpoints
from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import (
    A2C,
    PPO,
    STOCK,
    assert_same,
    output,
    predictions,
    reloaded,
    tiny,
)

DEPLOYED = """
import json, sys, warnings
sys.modules.update(dict.fromkeys(["pg_plugins", "torchrl", "tensordict", "tests"]))
import numpy as np
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO

results = {}
for name, cls in {"PPO": PPO, "A2C": A2C, "TRPO": TRPO, "resaved": PPO}.items():
    with warnings.catch_warnings(record=True) as caught:
        model = cls.load(name)
    observations = np.random.default_rng(0).normal(size=(16, 3))
    results[name] = {
        "actions": model.predict(observations, deterministic=True)[0].tolist(),
        "rate": model.lr_schedule(0.5),
        "warnings": " ".join(str(warning.message) for warning in caught),
    }
print(json.dumps(results))
"""


@pytest.mark.parametrize("settings", [{}, {"use_sde": True}, {"env": "CartPole-v1"}], ids=str)
@pytest.mark.parametrize("cls", STOCK)
def test_files_move_both_ways(cls, settings):
    for writer, reader in [(cls, STOCK[cls]), (STOCK[cls], cls)]:
        model = tiny(writer, **settings).learn(8)
        loaded = reloaded(model, reader, env=model.env)
        assert_same(predictions(loaded), predictions(model))
        assert_same(loaded.get_parameters(), model.get_parameters())
        assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 16


def test_a2c_loads_with_the_policy_kwargs_that_built_it():
    loaded = reloaded(tiny(A2C), policy_kwargs={"net_arch": [4]})
    assert type(loaded.policy.optimizer) is torch.optim.RMSprop
    with pytest.raises(ValueError, match="policy kwargs do not equal"):
        reloaded(loaded, policy_kwargs={"net_arch": [4], "optimizer_class": torch.optim.SGD})


def with_own_settings(model):
    model.loss_class, model.loss_kwargs = ClipPPOLoss, {"keys": ("next", "reward")}
    model.advantage_class, model.advantage_kwargs = GAE, {"baseline": parts.baseline}
    model.note = RunningMeanStd(), spaces.Tuple([spaces.Discrete(2)]), {"state": np.arange(3)}
    model.parts = [GAE]
    return model


def test_deploying_needs_neither_pg_plugins_nor_torchrl(tmp_path):
    expected = {}
    for cls in STOCK:
        model = tiny(cls, learning_rate=lambda p: 0.5 * p * p).learn(16)
        with_own_settings(model).save(tmp_path / cls.__name__)
        actions = predictions(model).tolist()
        expected[cls.__name__] = {"actions": actions, "rate": 0.125, "warnings": ""}
    stock = tiny(STOCK[PPO], learning_rate=lambda p: p, clip_range=lambda p: p)
    reloaded(stock, PPO).save(tmp_path / "resaved")

    results = output(DEPLOYED, cwd=tmp_path)
    resaved = results.pop("resaved")
    assert results == expected
    assert resaved["actions"] == predictions(stock).tolist()
    assert "learning_rate" in resaved["warnings"]


def test_own_settings_come_back_even_after_a_visit_to_stock_sb3():
    class Plain(STOCK[PPO]):
        """SB3's PPO with our files, so that it never builds the parts that its settings name."""

        _schedules = PPO._schedules

        def save(self, path):
            kept = vars(self).keys() - self._excluded_save_params()
            checkpoints.save(self, path, {name: vars(self)[name] for name in kept}, [])

        @classmethod
        def load(cls, path):
            return checkpoints.load(cls, super().load, path, None, False, None, {})

    model = with_own_settings(tiny(Plain))
    for loaded in (reloaded(model), reloaded(reloaded(model, STOCK[PPO]), Plain)):
        for name in ("loss_class", "loss_kwargs", "advantage_class", "advantage_kwargs", "parts"):
            assert_same(getattr(loaded, name), getattr(model, name))


@pytest.mark.parametrize("cls", STOCK)
def test_stock_sb3_refuses_features_that_it_lacks(cls, path):
    class Extended(cls):
        def _own_features(self):
            return ["normalize_observations", "a.b/c"]

    model, stock = tiny(Extended).learn(8), tiny(STOCK[cls])
    model.save(path)
    before = predictions(stock)
    for read in (stock.load, stock.set_parameters):
        with pytest.raises(ValueError, match="needs pg_plugins for normalize_observations"):
            read(path)
    assert_same(predictions(stock), before)
    assert_same(predictions(Extended.load(path)), predictions(model))


def test_translated_spaces_come_back_here_and_stop_stock_sb3():
    model = tiny(PPO, "Blackjack-v1").learn(8)
    loaded = reloaded(model)
    assert loaded._env_spaces == model._env_spaces
    assert loaded.predict((14, 3, 0), deterministic=True) == model.predict(
        (14, 3, 0), deterministic=True
    )
    with pytest.raises(ValueError, match="needs pg_plugins for translated observations"):
        reloaded(model, STOCK[PPO])
