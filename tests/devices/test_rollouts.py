"""An env that lives on the device trains there, with the results of the path through NumPy."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import callbacks

from pg_plugins.functional.errors import NotFinite
from tests.devices.models import assert_close, small, weights
from tests.devices.processes import count_waits, on_each_device
from tests.devices.simulators import Reporting, Simulator, TorchRLSimulator

BOX, UNBOUNDED = spaces.Box(-0.5, 1, (2,)), spaces.Box(-np.inf, np.inf, (1,))
_SQUASHED = {"use_sde": True, "sde_sample_freq": 2, "policy_kwargs": {"squash_output": True}}
_NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
# The algorithm and its settings, then the env and its settings.
CASES = {
    "next step": ("PPO", {"n_epochs": 1, "kl_penalty": 1.0}, Simulator, {}),
    "same step": ("A2C", _SQUASHED, Simulator, {"mode": "SameStep", "actions": BOX}),
    "dict": ("A2C", {"policy": "MultiInputPolicy", **_NORMALIZED}, Simulator, {"is_dict": True}),
    "own statistics": (
        "ActorCritic",
        {"discount_gradient": True},
        Reporting,
        {"actions": UNBOUNDED},
    ),
    "native": ("A2C", {"variance": "state"}, TorchRLSimulator, {"native": True}),
    "torchrl": ("TRPO", {"batch_size": 12}, TorchRLSimulator, {}),
}
ARRAYS = ("actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns")


def episodes(model):
    return [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]


@pytest.mark.parametrize("case", CASES)
@on_each_device
def test_the_results_are_those_of_the_path_through_numpy(device, case):
    algorithm, settings, env, options = CASES[case]
    model, plain = (
        small(algorithm, env(device, **options), device, trace=trace, **settings).learn(18)
        for trace in (True, False)
    )
    assert model.fast_path["rollout"] == "on the device"
    assert plain.fast_path["rollout"] == "through NumPy: tracing is turned off"
    assert_close(model, plain)
    assert model.num_timesteps == plain.num_timesteps
    assert model.ep_success_buffer == plain.ep_success_buffer
    np.testing.assert_allclose(episodes(model), episodes(plain), atol=1e-4)
    assert model.logger.name_to_value == pytest.approx(plain.logger.name_to_value, 1e-3, 1e-5)
    for name in ("observations", *ARRAYS):
        found, expected = (getattr(each.rollout_buffer, name) for each in (model, plain))
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("env", [Simulator, partial(TorchRLSimulator, native=True)])
@on_each_device
def test_waits_do_not_grow_with_steps_or_minibatches(device, env):
    def waits(**settings):
        model = small("PPO", env(device), device, batch_size=8, **settings)
        model.learn(1)
        return count_waits(device, lambda: model.learn(1, reset_num_timesteps=False))

    few, many = waits(n_steps=5, n_epochs=1), waits(n_steps=10, n_epochs=2)
    assert 0 < few == many < 25, (few, many)


@pytest.mark.parametrize("quantity", ["observation", "reward"])
@on_each_device
def test_a_number_that_is_not_finite_is_refused(device, quantity):
    model = small("A2C", Simulator(device, spoiled=(quantity, 2)), device)
    before = weights(model)
    with pytest.raises(NotFinite, match=f"The {quantity} is NaN or infinite in env 1 at step 6"):
        model.learn(1)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    model.learn(1, reset_num_timesteps=False)


@on_each_device
def test_a_callback_that_only_counts_sees_every_step_and_can_stop(device):
    def run(trace):
        stop = callbacks.StopTrainingOnNoModelImprovement(0)
        counter = callbacks.EveryNTimesteps(15, stop)
        counter.best_mean_reward = -np.inf
        model = small("A2C", Simulator(device), device, trace=trace).learn(99, counter)
        return model, (model.num_timesteps, counter.n_calls, model._last_obs.tolist())

    (model, found), (_, expected) = run(True), run(False)
    assert model.fast_path["rollout"] == "on the device"
    assert found == expected
    assert found[:2] == (15, 6)


@on_each_device
def test_what_needs_arrays_gets_them(device):
    seen = []
    reader = callbacks.ConvertCallback(lambda names, _: seen.append(names["new_obs"]) or True)
    model = small("A2C", Simulator(device), "auto").learn(1, reader)
    assert model.fast_path["rollout"] == "through NumPy: a callback may read the steps"
    assert [type(observation) for observation in seen] == [np.ndarray] * 4
    for algorithm, mode in (("REINFORCE", "NextStep"), ("A2C", "Disabled")):
        model = small(algorithm, Simulator(device, mode), device).learn(1)
        assert model.fast_path["rollout"].startswith("through NumPy")
        assert {length for _, length in episodes(model)} == {3, 4}
