"""Five of TorchRL's on-policy recipes, each run with its own parts and with ours in their place.

A recipe is a function of the two classes that would be imported. The update is the other change.
"""

from types import SimpleNamespace

import pytest
import torch
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.nn.utils import parameters_to_vector
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector

from benchmarks import agents
from pg_plugins.estimators import GAE
from pg_plugins.objectives import PPOClipLoss, TRPOLoss
from pg_plugins.optim import GradientStep, TrustRegionStep
from pg_plugins.training import Learner, NaturalLearner

FRAMES = 24
DISCOUNTS = {"gamma": 0.9, "lmbda": 0.8}
# Without the first, TorchRL would draw actions to estimate a squashed distribution's entropy.
TERMS = {"entropy_coeff": 0.0, "critic_coeff": 1.0, "loss_critic_type": "smooth_l1"}


def gym_env(name, *transforms, **options):
    env = envs.GymEnv(name, **options)
    env.set_seed(0)
    return envs.TransformedEnv(env, envs.Compose(*transforms, envs.InitTracker()))


def squashed_actor(body, observation, parameters, env):
    bounds = env.full_action_spec_unbatched[env.action_key].space
    return modules.ProbabilisticActor(
        TensorDictModule(nn.Sequential(body, NormalParamExtractor()), [observation], parameters),
        in_keys=parameters,
        out_keys=[env.action_key],
        spec=env.full_action_spec_unbatched,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": bounds.low, "high": bounds.high},
        return_log_prob=True,
    )


def choosing_actor(body):
    kind = modules.OneHotCategorical
    return modules.ProbabilisticActor(
        body, ["logits"], distribution_class=kind, return_log_prob=True
    )


def tutorial(estimator_class, loss_class):
    scaling = envs.ObservationNorm(in_keys=["observation"])
    env = gym_env("InvertedDoublePendulum-v5", scaling, envs.DoubleToFloat(), envs.StepCounter())
    scaling.init_stats(10)
    scaling.scale.clamp_(max=10)
    actor_layers, critic_layers = ([nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(n)] for n in (2, 1))
    actor = squashed_actor(nn.Sequential(*actor_layers), "observation", ["loc", "scale"], env)
    critic = modules.ValueOperator(nn.Sequential(*critic_layers), in_keys=["observation"])
    critic(actor(env.reset()))
    estimator = estimator_class(**DISCOUNTS, value_network=critic, average_gae=True)
    loss = loss_class(actor_network=actor, critic_network=critic, entropy_bonus=False, **TERMS)
    return env, actor, estimator, loss


def many_agents(estimator_class, loss_class):
    env = envs.VmasEnv("balance", num_envs=4, max_steps=4, n_agents=2, seed=0)
    env = env.append_transform(envs.InitTracker())
    seen, value = ("agents", "observation"), ("agents", "state_value")
    shape = {"n_agents": 2, "share_params": True, "depth": 1, "num_cells": 8}
    inputs = env.observation_spec[seen].shape[-1]
    body = modules.MultiAgentMLP(inputs, 4, centralized=False, **shape)
    actor = squashed_actor(body, seen, [("agents", "loc"), ("agents", "scale")], env)
    values = modules.MultiAgentMLP(inputs, 1, centralized=True, **shape)
    loss = loss_class(actor, TensorDictModule(values, [seen], [value]), **TERMS)
    flags = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=env.action_key, value=value, **flags)
    loss.make_value_estimator(objectives.ValueEstimators.GAE, **DISCOUNTS)

    def estimate(data):
        for name, key in flags.items():
            data["next", key] = data["next", name].unsqueeze(-1).expand(4, -1, 2, 1)
        target = loss.target_critic_network_params
        return loss.value_estimator(data, params=loss.critic_network_params, target_params=target)

    return env, actor, estimate, loss


def recurrent(estimator_class, loss_class):
    memory = modules.LSTMModule(4, 8, in_key="observation", out_key="features")
    env = gym_env("CartPole-v1", envs.StepCounter(10), memory.make_tensordict_primer())
    head = TensorDictModule(nn.Linear(8, 2), ["features"], ["logits"])
    actor = choosing_actor(TensorDictSequential(memory, head))
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]))
    estimator = estimator_class(**DISCOUNTS, value_network=critic)
    return env, actor, estimator, loss_class(actor, critic, **TERMS | {"entropy_coeff": 0.1})


def composite(estimator_class, loss_class):
    """The env takes one of the two parts of the action, and the other is only learnt."""
    env = gym_env("Pendulum-v1", envs.DoubleToFloat())
    gaussian = nn.Sequential(modules.MLP(3, 2, num_cells=[8]), NormalParamExtractor())
    body = TensorDictSequential(
        TensorDictModule(
            gaussian, ["observation"], [("params", "action", x) for x in ("loc", "scale")]
        ),
        TensorDictModule(nn.Linear(3, 3), ["observation"], [("params", "gear", "logits")]),
    )
    parts = {"action": modules.IndependentNormal, "gear": torch.distributions.Categorical}
    actor = modules.ProbabilisticActor(
        body,
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": parts},
        return_log_prob=True,
    )
    critic = modules.ValueOperator(modules.MLP(3, 1, num_cells=[8]))
    estimator = estimator_class(**DISCOUNTS, value_network=critic)
    return env, actor, estimator, loss_class(actor, critic, **TERMS | {"entropy_coeff": 0.1})


def pixels(estimator_class, loss_class):
    env = gym_env("ALE/Pong-v5", envs.ToTensorImage(), from_pixels=True)
    eyes = modules.ConvNet(3, num_cells=[4, 4], kernel_sizes=[8, 4], strides=[8, 7])
    both = modules.ActorValueOperator(
        TensorDictModule(eyes, ["pixels"], ["features"]),
        choosing_actor(TensorDictModule(nn.Linear(48, 6), ["features"], ["logits"])),
        modules.ValueOperator(nn.Linear(48, 1), in_keys=["features"]),
    )
    actor, critic = both.get_policy_operator(), both.get_value_operator()
    estimator = estimator_class(**DISCOUNTS, value_network=critic)
    loss = loss_class(actor, critic, normalize_advantage=True, **TERMS | {"entropy_coeff": 0.1})
    return env, actor, estimator, loss


def set_up(recipe, *classes):
    torch.manual_seed(0)
    env, actor, estimate, loss = recipe(*classes)
    collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=FRAMES)
    with torch.no_grad():
        (data,) = map(estimate, collector)
    collector.shutdown()
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)
    return SimpleNamespace(actor=actor, data=data, loss=loss, optimizer=optimizer)


def weights(run):
    networks = run.loss.actor_network, run.loss.critic_network
    return parameters_to_vector(weight for network in networks for weight in network.parameters())


@pytest.mark.parametrize(
    ("recipe", "path"),
    [
        (tutorial, "traced"),
        (many_agents, "traced"),
        (recurrent, "eager: Python reads the values of a tensor"),
        (composite, "traced"),
        (pixels, "traced"),
    ],
)
def test_our_parts_make_the_same_update(recipe, path):
    theirs = set_up(recipe, objectives.value.GAE, objectives.ClipPPOLoss)
    before = weights(theirs)
    for _ in range(3):
        theirs.optimizer.zero_grad()
        terms = theirs.loss(theirs.data)
        sum(x for name, x in terms.items() if name.startswith("loss_")).backward()
        nn.utils.clip_grad_norm_(theirs.loss.parameters(), 1.0)
        theirs.optimizer.step()

    ours = set_up(recipe, GAE, PPOClipLoss)
    learner = Learner(GradientStep(ours.loss, ours.optimizer, max_grad_norm=1.0))
    learner.update(ours.data, n_epochs=3, batch_size=FRAMES)
    assert (weights(theirs) - before).abs().max() > 0.01
    torch.testing.assert_close(weights(ours), weights(theirs))
    assert learner.status["gradient"] == path


@pytest.mark.parametrize(("envs_count", "batch_size"), [(1, 7), (4, 13), (4, 4)])
def test_minibatches_replay_a_recurrent_policy_as_it_acted(envs_count, batch_size):
    run = set_up(recurrent, GAE, PPOClipLoss)
    data = run.data.reshape(envs_count, -1).transpose(0, 1)
    data.names = ["time", None]
    still = torch.optim.SGD(run.loss.parameters(), 0.0)
    (epoch,) = (
        Learner(GradientStep(run.loss, still, trace=False)).update(data, 1, batch_size).epochs
    )
    assert len(epoch) == {7: 4, 13: 2, 4: 8}[batch_size]
    assert [stats["kl_approx"] for stats in epoch] == pytest.approx([0] * len(epoch), abs=1e-6)


def test_a_recurrent_policy_keeps_the_kl_bound_over_whole_sequences():
    run = set_up(recurrent, GAE, TRPOLoss)
    actor_step = TrustRegionStep(run.loss, max_kl=0.01, cg_damping=1e-3)
    reached = NaturalLearner(actor_step, GradientStep(run.loss, run.optimizer)).update(
        run.data, 1, 8
    )
    with modules.set_recurrent_mode(True):
        new = torch.distributions.Categorical(logits=run.actor(run.data.clone())["logits"])
    old = torch.distributions.Categorical(logits=run.data["logits"])
    kl = torch.distributions.kl_divergence(old, new).mean().item()
    assert reached["kl"] == pytest.approx(kl, rel=1e-3)
    assert 0.004 < kl < 0.01


def test_two_lines_turn_the_mappo_example_into_trpo():
    ppo, trpo = (agents.source(method).splitlines() for method in ("PPO", "TRPO"))
    assert len(set(ppo) - set(trpo) - {line for line in ppo if line.startswith("#")}) == 2
    run = agents.example("TRPO", ROLLOUTS=6)
    assert set(run.learner.status.values()) == {"traced", "fused"}
    assert "natural gradient" in run.learner.status
    assert run.rewards[5] > run.rewards[0] + 0.01  # Both begin an episode.
