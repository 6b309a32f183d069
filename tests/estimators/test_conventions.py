"""The estimators as TorchRL modules: keys, shapes, critics, losses, collectors and tracing."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import LSTMModule, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import A2CLoss

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV, score_norms
from pg_plugins.tracing import Traced
from tests.estimators.rollouts import ESTIMATORS, assert_close, episodes, random_rollout
from tests.mdp import MASK

every_estimator = pytest.mark.parametrize("make", ESTIMATORS.values(), ids=ESTIMATORS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear_critic(**keys):
    return ValueOperator(nn.Linear(2, 1).double(), **keys)


@every_estimator
def test_any_batch_shape_and_time_dimension(make):
    data = random_rollout(0, 6, 7, padding=True)
    expected = make()(data.clone())["advantage"]
    assert_close(make()(data.reshape(2, 3, 7).clone())["advantage"], expected)
    flipped = data.permute(1, 0)
    named = flipped.clone().refine_names("time", None)
    for result in (make(time_dim=0)(flipped.clone()), make()(flipped, time_dim=-2), make()(named)):
        assert_close(result["advantage"].transpose(0, 1), expected)
    assert_close(make()(data[0].clone())["advantage"], make()(data[:1].clone())["advantage"])


@every_estimator
@pytest.mark.parametrize("network", [None, linear_critic()], ids=["values", "critic"])
def test_in_keys_are_what_it_needs(make, network):
    estimator, data = make(network), random_rollout(0, 2, 5)
    expected = estimator(data.clone())
    result = estimator(data.select(*estimator.in_keys))
    assert estimator.out_keys == ["advantage", "value_target"]
    for key in estimator.out_keys:
        assert_close(result[key], expected[key])


def test_monte_carlo_needs_only_what_it_uses():
    outcome = [("next", "reward"), ("next", "done"), ("next", "terminated")]
    assert MonteCarlo(gamma=1).in_keys == outcome
    assert MonteCarlo(gamma=1, value_network=linear_critic()).in_keys == ["observation", *outcome]


@every_estimator
def test_nested_keys(make):
    data, estimator = random_rollout(0, 2, 5, padding=True), make()
    expected = estimator(data.clone())
    old = vars(estimator.tensor_keys)
    new = {name: ("agent", name) for name in old}
    estimator.set_keys(**new)
    for part in (data, data["next"]):
        for name, key in old.items():
            if part.get(key, None) is not None:
                part.rename_key_(key, new[name])
    result = estimator(data.select(*estimator.in_keys, new["mask"]))
    assert estimator.out_keys == [("agent", "advantage"), ("agent", "value_target")]
    assert_close(result["agent", "advantage"], expected["advantage"])


@every_estimator
def test_float32_stays_float32_and_inputs_stay_as_they_are(make):
    data = random_rollout(0, 2, 5).apply(lambda x: x.float() if x.is_floating_point() else x)
    before, estimator = data.clone(), make()
    assert estimator.value_estimate(data).dtype == torch.float32
    assert (data == before).all()
    estimator(data)["advantage"].zero_()
    assert data["advantage"].dtype == torch.float32
    assert data["value_target"].all()
    assert (data.exclude(*estimator.out_keys) == before).all()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gae", "state_value"),
        ("three_step", ("next", "state_value")),
        ("reward_to_go", ("next", "done")),
        ("q_minus_v", "state_action_value"),
        ("optimal_baseline", "score_norm"),
    ],
)
def test_nothing_broadcasts(name, key):
    data = random_rollout(0, 4)
    data[key] = data[key][:, 0]
    with pytest.raises(ValueError, match=r"Expected equal shapes, got reward \[4, 1\], .* \[4\]"):
        ESTIMATORS[name]()(data)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: MonteCarlo(gamma=1.5), "gamma must be in"),
        (lambda: MonteCarlo(gamma=1, weights="return"), "weights must be one of"),
        (lambda: MonteCarlo(gamma=1, baseline="average"), "baseline must be"),
        (lambda: GAE(gamma=1, lmbda=2, value_network=None), "lmbda must be in"),
        (lambda: KStepTD(gamma=1, k=0, value_network=None), "k must be"),
        (lambda: MonteCarlo(gamma=1)(random_rollout(0, 3)[0]), "lacks the time dimension"),
        (
            lambda: MonteCarlo(gamma=1, baseline=lambda seen: seen)(random_rollout(0, 3)),
            r"3 observations it returned shape \[3, 2\]",
        ),
    ],
)
def test_bad_input_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_gradients_flow_only_on_request_and_never_through_the_next_value():
    critic, data = linear_critic(), random_rollout(0, 4)
    assert not ESTIMATORS["one_step"](critic)(data)["advantage"].requires_grad
    ESTIMATORS["one_step"](critic, differentiable=True)(data)["advantage"].sum().backward()
    assert_close(critic.module.weight.grad, -data["observation"].sum(0))


def test_target_params_value_the_next_state():
    critic, data = linear_critic(), random_rollout(0, 4)
    zeros = TensorDict.from_module(critic).apply(torch.zeros_like)
    ESTIMATORS["one_step"](critic)(data, target_params=zeros)
    assert_close(data["advantage"], data["next", "reward"] - critic.module(data["observation"]))


@every_estimator
def test_a_critic_with_dropout(make):
    critic = ValueOperator(nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1)).double())
    result = make(critic)(random_rollout(0, 2, 5))
    assert_close(result["advantage"], make()(result.clone())["advantage"])


@pytest.mark.parametrize("whole_sequences", [False, True])
def test_an_lstm_critic_remembers_its_own_episode(whole_sequences):
    memory = LSTMModule(
        2, 3, in_key="observation", out_key="memory", default_recurrent_mode=whole_sequences
    )
    head = TensorDictModule(nn.Linear(3, 1), ["memory"], ["state_value"])
    critic = TensorDictSequential(memory, head).double().requires_grad_(False)
    data = random_rollout(1, 2, 12, padding=True)
    data["is_init"] = torch.zeros(2, 12, 1, dtype=torch.bool)
    stored = torch.zeros(2, 2, 12, 1, 3, dtype=torch.float64)
    expected = data.clone()
    for row, span in episodes(data):
        seen = torch.randn(span.stop - span.start + 1, 2).double()
        data["is_init"][row, span.start] = True
        data["observation"][row, span], data["next", "observation"][row, span] = seen[:-1], seen[1:]
        values = head.module(memory.lstm(seen)[0])
        expected["state_value"][row, span] = values[:-1]
        expected["next", "state_value"][row, span] = values[1:]
        for t in range(1, len(seen) - 1):
            stored[:, row, span.start + t] = torch.stack(memory.lstm(seen[:t])[1])
    if not whole_sequences:
        data["recurrent_state_h"], data["recurrent_state_c"] = stored
    make = ESTIMATORS["gae"]
    assert_close(make(critic)(data)["advantage"], make()(expected)["advantage"])


def test_with_a_native_collector_actor_critic_and_loss():
    actor = ProbabilisticActor(
        TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        return_log_prob=True,
    )
    env, critic = GymEnv("CartPole-v1"), ValueOperator(nn.Linear(4, 1))
    env.set_seed(0)
    options = {"split_trajs": True, "auto_register_policy_transforms": True}
    with pytest.warns(UserWarning, match="split_trajs=True produces"):
        collector = Collector(env, actor, frames_per_batch=90, total_frames=90, **options)
    (data,) = collector
    collector.shutdown()
    lengths = data[MASK].sum(1)
    assert len(lengths.unique()) > 1

    data["score_norm"] = score_norms(actor, data)
    MonteCarlo(gamma=1, baseline="optimal")(data)
    assert data["value_target"][:, 0, 0].tolist() == lengths.tolist()

    q_network = TensorDictModule(
        lambda action: action[..., :1].float(), ["action"], ["state_action_value"]
    )
    steps = QMinusV(gamma=1, value_network=critic, q_network=q_network)(data)[data[MASK]]
    difference = steps["action"][:, :1] - critic.module(steps["observation"])
    torch.testing.assert_close(steps["advantage"], difference)

    loss, estimator = A2CLoss(actor, critic), KStepTD(gamma=0.9, k=4, value_network=critic)
    loss.make_value_estimator(estimator)
    steps = steps.exclude(*estimator.out_keys)
    assert (loss(steps.clone()) == loss(estimator(steps))).all()


@every_estimator
def test_a_trace_gives_the_same_result_on_other_data(make):
    critic = linear_critic()
    estimator = make(critic)
    keys = list(random_rollout(0, 1, padding=True).keys(True, True))

    def function(*entries):
        data = estimator(TensorDict(dict(zip(keys, entries, strict=True)), [3, 11]))
        return data["advantage"], data["value_target"]

    traced, is_own = (
        Traced(function, [estimator, critic]),
        callable(vars(estimator).get("baseline")),
    )
    for seed in range(3):
        data = random_rollout(seed, 3, 11, padding=True)
        actual = traced(*(data[key].numpy() for key in keys))
        assert traced.status == (
            "traced, with islands: MonteCarlo.baseline" if is_own else "traced"
        )
        np.testing.assert_allclose(actual, function(*(data[key] for key in keys)), atol=1e-12)


class Work(TorchDispatchMode):
    """Counts the numbers that operators produce."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.total += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def work(estimator, steps):
    data = random_rollout(0, steps, ends=0.01)
    with Work() as counter:
        estimator(data)
    return counter.total


@every_estimator
def test_work_is_linear_in_the_rollout(make):
    assert work(make(), 4096) < 4.2 * work(make(), 1024)


@pytest.mark.parametrize("k", [64, 1000, 4095, 10**9])
def test_work_does_not_grow_with_k(k):
    large, small = (KStepTD(gamma=0.9, k=k, value_network=None) for k in (k, 4))
    assert work(large, 4096) < 3 * work(small, 4096)
