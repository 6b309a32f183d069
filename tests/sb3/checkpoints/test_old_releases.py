"""Files from Stable-Baselines3 1.0 to 2.6 open without the old packages, and train on."""

import base64
import io
import json
import pickle
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import pg_plugins
from tests.sb3.checkpoints.make_fixtures import FIXTURES
from tests.sb3.checkpoints.make_old_fixtures import Noise, outputs
from tests.sb3.checkpoints.models import (
    PPO,
    assert_same,
    members,
    reloaded,
    rewrite,
    set_entry,
    tiny,
)

OLD = FIXTURES / "sb3"
SCHEDULES = json.loads((FIXTURES / "schedules.json").read_text())
# The files whose networks `load` must change, and what it says of that.
WARNINGS = {"all_shared": "shared layers", "shared": "shared layers", "sde_net": "sde_net_arch"}


@pytest.fixture(autouse=True)
def _without_gym(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)


def load(name, **settings):
    """The model, and what its own release computed."""
    record = json.loads((OLD / f"{name}.json").read_text())
    algorithm, env = getattr(pg_plugins, record["algorithm"]), Noise(name.partition("-")[0])
    record["observations"] = [
        {key: np.array(x[key]) for key in x} if isinstance(x, dict) else np.array(x)
        for x in record["observations"]
    ]
    warning = WARNINGS.get(name.partition("-")[0])
    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        return algorithm.load(OLD / f"{name}.zip", env, **settings), record


@pytest.mark.parametrize("name", sorted(path.stem for path in OLD.glob("*.zip")))
def test_it_predicts_the_same_and_trains_on(name):
    model, record = load(name, seed=0, trace=False)
    observations = record["observations"]
    actions = [model.predict(x, deterministic=True)[0] for x in observations]
    np.testing.assert_allclose(actions, record["actions"], atol=1e-6)
    np.testing.assert_allclose(outputs(model, observations), record["outputs"], atol=1e-6)

    model.learn(16, reset_num_timesteps=False)
    assert model.num_timesteps == 40
    trained = outputs(model, observations)
    assert np.isfinite(trained).all()
    assert trained != pytest.approx(record["outputs"], abs=1e-6)
    assert outputs(reloaded(model), observations) == trained


@pytest.mark.parametrize("trust", [False, True])
def test_the_zoos_linear_schedules_are_exact(trust):
    model, _ = load("zoo-1.0", trust=trust)
    assert (model.lr_schedule(0.3), model.clip_range(0.3)) == (0.3 * 1e-3, 0.3 * 0.2)


def test_a_constant_clip_range_stays_constant():
    for name in ("sde_net-1.0", "maskable-2.0.0", "recurrent-2.6.0"):
        model, _ = load(name)
        assert [model.clip_range(1.0), model.clip_range(0.3)] == [0.2, 0.2]


def test_shared_layers_go_to_both_networks_with_their_moments():
    model, record = load("shared-1.1.0")
    assert model.policy.net_arch == {"pi": [6, 4], "vf": [6, 5]}
    state, moments = model.policy.optimizer.state, record["moments"]
    for network in ("policy_net", "value_net"):
        first, _, second, _ = getattr(model.policy.mlp_extractor, network)
        for layer, old in ((first, "shared_net"), (second, network)):
            expected = moments[f"mlp_extractor.{old}.0.weight"]
            assert float(state[layer.weight]["exp_avg_sq"].sum()) == pytest.approx(expected)


def test_the_old_form_of_net_arch_can_be_passed_again():
    model, _ = load("shared-1.1.0", policy_kwargs={"net_arch": [6, {"pi": [4], "vf": [5]}]})
    assert model.policy.net_arch == {"pi": [6, 4], "vf": [6, 5]}


def test_set_parameters_takes_an_old_file():
    loaded, record = load("shared-1.1.0")
    model = tiny(PPO, Noise("shared"), policy_kwargs=loaded.policy_kwargs)
    with pytest.warns(UserWarning, match="shared layers"):
        model.set_parameters(OLD / "shared-1.1.0.zip")
    assert outputs(model, record["observations"]) == pytest.approx(record["outputs"], abs=1e-6)


def test_an_lstm_keeps_its_memory():
    model, _ = load("recurrent-1.6.2", force_reset=False)
    entry = json.loads(members(OLD / "recurrent-1.6.2.zip")["data"])["_last_lstm_states"]
    expected = pickle.loads(base64.b64decode(entry[":serialized:"]))
    torch.testing.assert_close(tuple(model._last_lstm_states), tuple(expected))


@pytest.mark.parametrize("zipped", [True, False])
def test_an_optimiser_as_an_old_torch_saved_it(model, path, zipped):
    """Its steps were integers, its rate could be NumPy's, and it had fewer settings."""
    model.learn(8).save(path)
    saved = model.get_parameters()
    state = saved["policy.optimizer"]["state"]
    group = {"lr": np.float64(3e-4), "betas": (0.9, 0.999), "eps": 1e-5, "weight_decay": 0}
    saved["policy.optimizer"] = {
        "state": {900 + index: state[index] | {"step": 10} for index in state},
        "param_groups": [group | {"amsgrad": False, "params": [900 + index for index in state]}],
    }
    for name, value in saved.items():
        buffer = io.BytesIO()
        torch.save(value, buffer, _use_new_zipfile_serialization=zipped)
        rewrite(path, {f"{name}.pth": buffer.getvalue()})
    loaded = PPO.load(path, model.env)
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())
    torch.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], state)
    assert loaded.learn(8).policy.optimizer.state_dict()["state"][0]["step"] == 20


@pytest.mark.parametrize("writer", SCHEDULES)
def test_constants_and_lines_from_any_python_are_recognised(path, writer):
    *known, shifted, squared = map(base64.b64decode, SCHEDULES[writer])
    for pickled, expected in zip(known, [0.25] * 2 + [0.125] * 4, strict=True):
        set_entry(path, "clip_range", pickled)
        assert PPO.load(path).clip_range(0.5) == expected
    for pickled in (shifted, squared):
        set_entry(path, "clip_range", pickled)
        with pytest.raises(RuntimeError, match="'clip_range'"):
            PPO.load(path).clip_range(0.5)
