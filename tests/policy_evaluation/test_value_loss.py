"""Monte Carlo and TD evaluation, by exact expectations over a small MDP's trajectories."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import ValueOperator

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo
from pg_plugins.policy_evaluation import LinearValue, ValueLoss, fit_value, importance_ratios
from tests.estimators.rollouts import assert_close, literal_rollout, random_rollout
from tests.mdp import MASK, MDP, actor, critic

METHODS = {
    "monte_carlo": (MonteCarlo, {}),
    "td_0": (KStepTD, {"k": 1}),
    "two_step": (KStepTD, {"k": 2}),
    "td_lambda": (GAE, {"lmbda": 0.6}),
}
every_method = pytest.mark.parametrize(("kind", "options"), METHODS.values(), ids=METHODS)
mdp, logits = MDP.random()
other_logits = MDP.random(3)[1]
V = mdp.values(logits)[0]


def expected_gradients(table, kind, behaviour=None, **options):
    """The expected gradient for each entry of the critic's table, and how often it is visited."""
    data, probability = mdp.trajectories(logits if behaviour is None else behaviour)
    if behaviour is not None:
        data["importance_ratio"] = importance_ratios(actor(logits), data)
    loss = ValueLoss(critic(table), kind, gamma=mdp.gamma, reduction="none", **options)
    (probability @ loss(data)["loss_value"].sum(1)).backward()
    at = data["step_count"][..., 0], data["observation"]
    visits = torch.zeros_like(table).index_put(at, probability[:, None] * data[MASK], True)
    return next(loss.parameters()).grad, visits


@every_method
@pytest.mark.parametrize("behaviour", [None, other_logits], ids=["on_policy", "off_policy"])
def test_expected_updates_reach_the_true_value(kind, options, behaviour):
    table = torch.full_like(V, 5.0)
    for _ in range(mdp.horizon):  # each full step settles one more time step
        gradient, visits = expected_gradients(table, kind, behaviour, **options)
        table = table - (gradient / visits).nan_to_num()
    assert_close(table[:-1, :-1], V[:-1, :-1])


@every_method
def test_ratios_give_each_state_its_on_policy_update(kind, options):
    on, off = (expected_gradients(V.flip(0), kind, b, **options) for b in (None, other_logits))
    assert_close((off[0] / off[1])[:-1, :-1], (on[0] / on[1])[:-1, :-1])


def test_the_full_gradient_misses_the_true_value_when_transitions_are_random():
    gradient, _ = expected_gradients(V, KStepTD, k=1, full_gradient=True)
    assert gradient.abs().max() > 0.01


@pytest.mark.parametrize(
    ("kind", "options", "semi", "full"),
    [
        (MonteCarlo, {}, [-3, -4, 0], [-3, -4, 0]),
        (KStepTD, {"k": 1}, [-1, -6, 0], [-1, -5.5, 3]),
        (KStepTD, {"k": 2}, [-4, -6, 0], [-4, -6, 4]),
        (GAE, {"lmbda": 0.5}, [-2.5, -6, 0], [-2.5, -5.375, 3.3125]),
    ],
)
def test_gradients_on_paper(kind, options, semi, full):
    """Three states worth 1, 2 and 4, visited in turn. The TD residuals are 1 and 6."""
    data = literal_rollout(next_reward=[1, 6], next_done=[0, 1], next_terminated=[0, 0])
    data["observation"], data["next", "observation"] = torch.eye(3)[:2], torch.eye(3)[1:]
    for full_gradient, expected in [(False, semi), (True, full)]:
        value = LinearValue(3).double()
        value.weight.data += torch.tensor([1, 2, 4])
        loss = ValueLoss(
            value, kind, gamma=0.5, full_gradient=full_gradient, reduction="sum", **options
        )
        loss(data)["loss_value"].backward()
        assert_close(value.weight.grad, expected)


@pytest.mark.parametrize(("kind", "options"), [(KStepTD, {"k": 1}), (GAE, {"lmbda": 0})])
def test_the_full_gradient_is_weighted_by_the_ratio_once(kind, options):
    data = literal_rollout(
        observation=[1], next_observation=[4], next_reward=[2], next_done=[0], importance_ratio=[3]
    )
    value = LinearValue(1).double()
    output = ValueLoss(value, kind, gamma=0.5, full_gradient=True, **options)(data)
    output["loss_value"].backward()
    assert_close(value.weight.grad, 3 * 2 * (0.5 * 4 - 1))
    assert_close(output["squared_error"], 4)


@every_method
@pytest.mark.parametrize("full_gradient", [False, True])
def test_padding_and_terminal_states_reach_no_gradient(kind, options, full_gradient):
    def gradient(data):
        value = LinearValue(2).double()
        value.weight.data += 1
        loss = ValueLoss(value, kind, gamma=0.9, full_gradient=full_gradient, **options)
        loss(data)["loss_value"].backward()
        return value.weight.grad

    clean = random_rollout(0, 9, ends=0.5)
    padded = torch.cat([clean, random_rollout(1, 3).apply(lambda x: torch.full_like(x, torch.nan))])
    padded[MASK] = torch.arange(12) < 9
    assert clean["next", "terminated"].any()
    padded["next", "observation"].masked_fill_(padded["next", "terminated"], torch.nan)
    assert_close(gradient(padded), gradient(clean))


@every_method
def test_nested_keys_and_the_data_stays_as_it_is(kind, options):
    data, layer = random_rollout(0, 2, 6, padding=True), nn.Linear(2, 1).double()
    data["importance_ratio"] = data["score_norm"]
    expected = ValueLoss(ValueOperator(layer), kind, gamma=0.9, **options)(data)
    for part in (data, data["next"]):
        part.rename_key_("observation", ("seen", "position"))
    data.rename_key_(MASK, "real").rename_key_("importance_ratio", ("agent", "rho"))
    data.rename_key_(("next", "reward"), ("next", "agent", "reward"))
    network = TensorDictModule(lambda seen: layer(seen["position"]), ["seen"], [("agent", "v")])
    loss = ValueLoss(network, kind, gamma=0.9, **options)
    loss.set_keys(
        value=("agent", "v"),
        reward=("agent", "reward"),
        mask="real",
        importance_ratio=("agent", "rho"),
    )
    output = loss(data.select(*loss.in_keys, "real", ("agent", "rho")))
    for key in loss.out_keys:
        assert_close(output[key], expected[key])
    unpadded = data[data["real"]].exclude("real")
    before = unpadded.clone()
    loss(unpadded)
    assert (unpadded == before).all()


def test_fit_from_a_native_collector():
    """CartPole pays 1 a step, so at gamma 0 every state is worth 1."""
    torch.manual_seed(0)
    env, value = GymEnv("CartPole-v1"), ValueOperator(nn.Linear(4, 1))
    env.set_seed(0)
    loss = ValueLoss(value, GAE, gamma=0, lmbda=0.5)
    collector = Collector(env, frames_per_batch=10, total_frames=400)
    errors = fit_value(loss, collector, torch.optim.SGD(loss.parameters(), lr=0.3))
    collector.shutdown()
    assert len(errors) == 40
    assert errors[-1] < 0.01 * errors[0]
    assert value.module.bias.item() == pytest.approx(1, abs=0.05)


def test_a_nan_reward_stops_the_fit_and_keeps_the_weights():
    good, bad, value = random_rollout(0, 4), random_rollout(1, 4), LinearValue(2).double()
    bad["next", "reward"][2] = torch.nan
    loss = ValueLoss(value, KStepTD, gamma=0.9, k=1)
    with pytest.raises(ValueError, match="batch 1 is not finite"):
        fit_value(loss, [good, bad], torch.optim.SGD(loss.parameters(), lr=0.1))
    assert value.weight.isfinite().all()
    assert value.weight.any()


def test_bad_input_is_named():
    data, value = random_rollout(0, 4), LinearValue(2).double()
    loss = ValueLoss(value, KStepTD, gamma=0.9, k=2, full_gradient=True)
    with pytest.raises(TypeError, match="one tensordict"):
        fit_value(loss, data, torch.optim.SGD(loss.parameters()))
    with pytest.raises(ValueError, match="one-step target"):
        loss(data.copy().set("importance_ratio", torch.ones(4, 1)))
    with pytest.raises(ValueError, match="Expected equal shapes"):
        ValueLoss(value, MonteCarlo, gamma=1)(data.copy().set("importance_ratio", torch.ones(4)))
    with pytest.raises(ValueError, match=r"features of shape \[4, 3\], got \[4, 2\]"):
        LinearValue(3)(data)
    with pytest.raises(TypeError, match="lamda"):
        ValueLoss(value, GAE, gamma=0.9, lamda=0.5)
    with pytest.raises(TypeError, match="such as KStepTD"):
        ValueLoss(value, "td", gamma=0.9)
    with pytest.raises(ValueError, match="reduction must be"):
        ValueLoss(value, MonteCarlo, gamma=0.9, reduction="median")
