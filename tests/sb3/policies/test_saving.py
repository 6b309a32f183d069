"""Each feature survives files and copies, and a resumed run is the unbroken one."""

import copy
import io
import pickle

import pytest
import torch

from pg_plugins.estimators import QMinusV
from tests.sb3.policies.toys import ROLLOUT, assert_same_weights, games, tiny

# Gymnasium's vector envs give a Box of shape () a scalar, of which that Box then warns.
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")

KEYS = {"actor_keys": ["seen"], "critic_keys": ["seen", "secret"]}
ALL = KEYS | {"use_masking": True, "distribution": "beta", "normalize_observations": True}
CASES = {
    "masks": ("A2C", ["grid"], "MlpPolicy", {"use_masking": True}),
    "MaskablePPO": ("MaskablePPO", ["binary"], "MlpPolicy", {}),
    "MaskablePPO, more": ("MaskablePPO", ["multi", "dict"], "MultiInputPolicy", KEYS),
    "RecurrentPPO": (
        "RecurrentPPO",
        ["box"],
        "MlpLstmPolicy",
        {"policy_kwargs": {"n_lstm_layers": 2}},
    ),
    "gru": ("REINFORCE", ["discrete"], "MlpGruPolicy", {}),
    "mixed": ("PPO", ["tuple"], "MlpPolicy", {"variance": "state"}),
    "beta": ("NPG", ["box"], "MlpPolicy", {"distribution": "beta"}),
    "keys": (
        "ActorCritic",
        ["dict", "dict"],
        "MultiInputPolicy",
        KEYS | {"advantage_class": QMinusV},
    ),
    "all, PPO": ("PPO", ["tuple", "nested"], "MultiInputLstmPolicy", ALL),
    "all, TRPO": ("TRPO", ["dict", "nested"], "MultiInputGruPolicy", ALL),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def model(case):
    name, spaces, policy, settings = case
    return tiny(name, games(*spaces), policy, **settings).learn(ROLLOUT)


def saved(model):
    model.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_every_kind_of_copy_goes_on_as_the_original(model):
    loaded = type(model).load(saved(model), copy.deepcopy(model.env), force_reset=False)
    copies = [loaded, copy.deepcopy(model)]
    model.learn(2 * ROLLOUT, reset_num_timesteps=False)
    for other in copies:
        assert_same_weights(other.learn(2 * ROLLOUT, reset_num_timesteps=False), model)


def test_another_number_of_envs_or_none(model, case):
    seen = model.env.reset()
    expected = model.predict(seen, deterministic=True)
    torch.testing.assert_close(
        type(model).load(saved(model)).predict(seen, deterministic=True), expected
    )
    loaded = type(model).load(saved(model), games(*case[1], n_envs=4))
    assert loaded.learn(1, reset_num_timesteps=False).rollout_buffer.rewards.shape[1] == 4


def test_the_policy_alone(model, tmp_path):
    policy, seen = model.policy, model._last_obs
    policy.save(tmp_path / "policy.pt")
    loaded = type(policy).load(tmp_path / "policy.pt", "cpu")
    for other in (loaded, pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        torch.testing.assert_close(*(p.predict(seen, deterministic=True) for p in (other, policy)))


def test_copies_made_while_learning_without_masks_mask_again():
    copies = []

    def keep(names, _):
        model = names["self"]
        copies.extend([copy.deepcopy(model), type(model).load(saved(model))])
        return False

    tiny("MaskablePPO", games()).learn(ROLLOUT, keep, use_masking=False)
    for model in copies:
        model.set_env(games(strict=True))
        assert model.learn(ROLLOUT).num_timesteps == ROLLOUT


def test_a_policy_that_the_first_release_pickled_loads():
    policy = tiny("PPO", games("tuple"), "MlpLstmPolicy").policy
    pickled = pickle.dumps(policy, protocol=2)
    for new, old in {b"WithActionHeads": b"Headed", b"WithStatePerRow": b"Remembering"}.items():
        assert new in pickled
        pickled = pickled.replace(new, old)
    loaded = pickle.loads(pickled)
    assert type(loaded) is type(policy)
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict())
