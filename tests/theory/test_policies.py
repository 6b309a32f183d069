"""Every algorithm with every kind of policy."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import distributions as D
from torch.testing import assert_close

import pg_plugins
from tests.objectives.actors import FEATURES, make_actor, make_critic, weights
from tests.theory.toys import ALGORITHMS, Dial, Signpost, Walk, short

pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS)
SIGNS = torch.eye(2)


def test_it_learns_a_toy_task_at_its_defaults_on_the_fast_path(algorithm):
    model = algorithm("MlpPolicy", Signpost(), seed=0).learn(8_000)
    assert model.num_timesteps <= 10_000
    chances = model.policy.get_distribution(SIGNS).distribution.probs
    assert chances.diagonal().min() > 0.7
    assert set(model.fast_path.values()) <= {"traced", "fused"}
    assert pg_plugins.ALGORITHMS[algorithm.__name__.lower()] == algorithm.__name__
    assert all(
        hasattr(getattr(model, name), "in_keys")
        for name in ("actor", "critic", "advantage_module", "loss_module")
    )


def test_a_table_changes_only_at_the_states_that_were_seen(algorithm):
    env = Walk()
    env.observation_space = type(env.observation_space)(4)
    policy = algorithm("TabularPolicy", env, seed=0, **short(algorithm)).learn(64).policy
    states = torch.arange(4)
    uniform = policy.get_distribution(states).distribution.probs[:, 0] == 0.5
    assert uniform.tolist() == [False, False, False, True]
    assert (policy.predict_values(states)[:, 0] == 0).tolist() == uniform.tolist()


def test_a_linear_policy_trains_and_stays_affine(algorithm):
    model = algorithm("LinearPolicy", Dial(), seed=0, **short(algorithm))
    seen = torch.tensor([[1.0, -3], [2, 0], [3, 3]])

    def outputs():
        mean = model.policy.get_distribution(seen).distribution.mean
        return torch.cat([mean, model.policy.predict_values(seen)], 1)

    before = outputs()
    model.learn(32)
    assert (outputs() != before).all()
    assert_close(outputs()[1], outputs()[[0, 2]].mean(0))


@pytest.mark.parametrize(
    ("variance", "moves", "differs"),
    [("fixed", False, False), ("learned", True, False), ("state", True, True)],
)
def test_variance(algorithm, variance, moves, differs):
    options = {"variance": variance, "policy_kwargs": {"log_std_init": -1}, "seed": 0}
    model = algorithm("MlpPolicy", Dial(), **options, **short(algorithm)).learn(32)
    std = model.policy.get_distribution(SIGNS).distribution.scale[:, 0]
    assert (std != torch.tensor(-1.0).exp()).tolist() == [moves, moves]
    assert (std[0] != std[1]) == differs


@pytest.mark.parametrize("kind", ["categorical", "one_hot", "normal", "tanh"])
def test_a_users_own_actor_and_critic(algorithm, kind, tmp_path):
    torch.manual_seed(0)
    env = Signpost(FEATURES, 4) if kind in ("categorical", "one_hot") else Dial(FEATURES, 2)
    own = {"actor": make_actor(kind), "critic": make_critic()}
    before = [weights(module) for module in own.values()]
    model = algorithm("TorchRLPolicy", env, policy_kwargs=own, seed=0, **short(algorithm)).learn(32)
    assert not any(map(torch.equal, before, map(weights, own.values())))

    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", env=env)
    actions = model.predict(env.signs, deterministic=True)[0]
    assert all(env.action_space.contains(action) for action in actions)
    np.testing.assert_array_equal(loaded.predict(env.signs, deterministic=True)[0], actions)
    assert torch.equal(weights(loaded.policy), weights(model.policy))
    assert not torch.equal(weights(loaded.learn(1).policy.actor), weights(own["actor"]))


def test_saturated_actions_keep_their_exact_log_probability(algorithm):
    """Every action is 1, so one that is unsquashed again is far from the mean of 30."""
    torch.manual_seed(0)
    actor = make_actor("tanh")
    head = actor[0].module[2]
    head.bias.data[:2] = 30
    own, before = {"actor": actor, "critic": make_critic()}, head.bias.detach().clone()
    model = algorithm(
        "TorchRLPolicy", Dial(FEATURES, 2), policy_kwargs=own, seed=0, **short(algorithm)
    )
    model.learn(1)
    assert model.rollout_buffer.actions.min() > 0.9999
    # Each of the two parts has log N(u) + 2u - log 4, with u near 30.
    assert np.abs(model.rollout_buffer.log_probs - 114).max() < 20
    assert 0 < (head.bias - before).abs().max() < 1
    logged = model.logger.name_to_value
    assert abs(logged.get("train/policy_objective", logged.get("train/approx_kl", 0))) < 0.5


def test_an_entropy_bonus_widens_a_narrow_squashed_actor(algorithm):
    """Where tanh is nearly straight, the entropy is the log of the spread plus a constant."""
    torch.manual_seed(0)
    actor = make_actor("tanh")
    head = actor[0].module[2]
    head.weight.data.zero_()
    head.bias.data[:] = torch.tensor([0.0, 0, -2, -2])
    own = {"actor": actor, "critic": make_critic(), "share_features_extractor": False}
    options = {"policy_kwargs": own, "ent_coef": 1.0, "seed": 0}
    model = algorithm("TorchRLPolicy", Dial(FEATURES, 2), **options, **short(algorithm))
    batch = TensorDict({"observation": torch.zeros(50_000, FEATURES)}, [50_000])
    with torch.no_grad():
        batch = model.actor(batch)
    batch["advantage"] = batch["value_target"] = torch.zeros(50_000)
    scale = model.actor.get_dist(batch).base_dist.base_dist.scale[0]
    (slope,) = torch.autograd.grad(scale.log().sum(), head.bias)
    (found,) = torch.autograd.grad(model.loss_module(batch)["loss_entropy"], head.bias)
    assert_close(-found[2:], slope[2:], rtol=0.2, atol=0)


class Squashed(D.TransformedDistribution):
    """Each part of the action has a log-probability of its own."""

    def __init__(self, loc, scale):
        super().__init__(D.Normal(loc, scale), D.TanhTransform())


class JointlySquashed(D.Independent):
    def __init__(self, loc, scale):
        super().__init__(Squashed(loc, scale), 1)


@pytest.mark.parametrize("kind", [Squashed, JointlySquashed])
def test_a_squashed_actor_made_of_torchs_own_distributions(algorithm, kind):
    torch.manual_seed(0)
    actor = make_actor("tanh")
    actor[-1].distribution_class, actor[0].module[2].bias.data[:2] = kind, 30
    own, before = {"actor": actor, "critic": make_critic()}, weights(actor)
    model = algorithm(
        "TorchRLPolicy", Dial(FEATURES, 2), policy_kwargs=own, seed=0, **short(algorithm)
    )
    assert np.abs(model.learn(1).rollout_buffer.log_probs - 114).max() < 20
    assert not torch.equal(weights(actor), before)
    assert (model.predict(np.zeros(FEATURES), deterministic=True)[0] > 0.9999).all()
