"""TorchRL's envs with masks and several actions, and our networks in hand-built TorchRL code."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import data
from torchrl.envs import ActionMask, EnvBase, GymEnv, InitTracker, SerialEnv, StepCounter

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo
from pg_plugins.evaluation import evaluate_policy
from pg_plugins.objectives import PPOClipLoss
from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.policies.toys import ROLLOUT, tiny

close = torch.testing.assert_close


class Tools(EnvBase):
    """One tool of three is legal at each step. Any other, or an action out of its spec, fails."""

    def __init__(self, layout):
        super().__init__()
        tool = data.OneHot(3) if layout == "one-hot" else data.Categorical(3)
        mask, self.tool_key = data.Binary(3, dtype=torch.bool), "tool"
        actions = data.Composite(tool=tool, force=data.Bounded(-1, 1, (2,)))
        if layout == "alone":
            actions, self.tool_key = data.Composite(action=tool), "action"
        if layout == "nested":
            actions, self.tool_key = data.Composite(action=actions), ("action", "tool")
            mask = data.Composite(tool=mask)
        self.mask_key = ("action_mask", "tool") if layout == "nested" else "action_mask"
        self.full_action_spec, self.reward_spec = actions, data.Unbounded(1)
        self.observation_spec = data.Composite(observation=data.Unbounded(2), action_mask=mask)

    def _reset(self, state):
        self.legal = torch.randint(3, ())
        return self.observation_spec.rand().set(self.mask_key, torch.arange(3) == self.legal)

    def _step(self, state):
        assert self.full_action_spec.is_in(state.select(*self.action_keys))
        tool = state[self.tool_key]
        assert (tool.int().argmax() if tool.ndim else tool) == self.legal, "an illegal action"
        outcome = self._reset(state).update(self.full_done_spec.zero())
        return outcome.set("reward", torch.ones(1))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("layout", ["alone", "side by side", "one-hot", "nested"])
@pytest.mark.parametrize("batched", [False, True])
def test_masks_and_composite_actions(layout, batched):
    env = SerialEnv(2, lambda: Tools(layout)) if batched else Tools(layout)
    env = env.append_transform(StepCounter(3))
    model = tiny("A2C", env, use_masking=True).learn(ROLLOUT)
    parts = {"tool": spaces.Discrete(3), "force": spaces.Box(-1, 1, (2,))}
    assert model.env.action_space == (parts["tool"] if layout == "alone" else spaces.Dict(parts))
    assert model.observation_space.shape == (2,)
    assert evaluate_policy(model, env, 2) == (3, 0)
    with pytest.raises(AssertionError, match="an illegal action"):
        tiny("A2C", env).learn(ROLLOUT)


def test_torchrls_own_mask_transform():
    env = Tools("alone").append_transform(ActionMask()).append_transform(StepCounter(3))
    model = tiny("MaskablePPO", env, n_steps=8).learn(16)
    assert evaluate_policy(model, env, 2, deterministic=False) == (3, 0)


def test_an_env_without_the_entry_has_no_masks():
    assert not as_vec_env(GymEnv("CartPole-v1")).has_attr("action_masks")


def test_the_actor_reads_the_mask_of_a_torchrl_env():
    env = Tools("alone")
    model = tiny("A2C", env, use_masking=True)
    steps = env.rollout(10, model.actor)
    close(steps["action"], steps["action_mask"].int().argmax(-1))
    assert not steps["action_log_prob"].any()


def cartpole():
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    return env.append_transform(StepCounter(4)).append_transform(InitTracker())


@pytest.fixture(params=["MlpLstmPolicy", "MlpGruPolicy"])
def rolled_out(request):
    """A model, and three episodes of four steps in each of two envs."""
    model = tiny("A2C", "CartPole-v1", request.param)
    env = SerialEnv(2, cartpole).append_transform(model.actor.make_tensordict_primer())
    model.policy.action_net.weight.data *= 300
    env.set_seed(0)
    with torch.no_grad():
        return model, env.rollout(12, model.actor, break_when_any_done=False)


def by_episode(model, steps):
    """Log-probabilities, values and next values, from one call of each layer on whole episodes."""
    net, steps = model.policy, steps.reshape(6, 4)
    seen = torch.cat([steps["observation"], steps["next", "observation"][:, -1:]], 1).swapaxes(0, 1)
    blank = (torch.zeros(1, 6, 6),) * 2
    pi, vf = (layer(seen, blank)[0].swapaxes(0, 1) for layer in (net.lstm_actor, net.lstm_critic))
    log_probs = net.action_net(net.mlp_extractor.forward_actor(pi)).log_softmax(-1)
    log_probs = log_probs[:, :-1].gather(-1, steps["action"][..., None]).reshape(2, 12)
    values = net.value_net(net.mlp_extractor.forward_critic(vf))
    return log_probs, values[:, :-1].reshape(2, 12, 1), values[:, 1:].reshape(2, 12, 1)


def test_an_env_that_drops_the_memory_is_refused():
    model = tiny("A2C", "CartPole-v1", "MlpLstmPolicy")
    with pytest.raises(ValueError, match="make_tensordict_primer"):
        SerialEnv(2, cartpole).rollout(3, model.actor)


def test_shuffled_steps_start_from_their_own_memory(rolled_out):
    model, steps = rolled_out
    rows = steps.reshape(-1)[np.random.default_rng(0).permutation(24)]
    close(model.actor.get_dist(rows).log_prob(rows["action"]), rows["action_log_prob"])


def test_a_rollout_carries_memory(rolled_out):
    model, steps = rolled_out
    close(steps["action_log_prob"], by_episode(model, steps)[0])


@pytest.mark.parametrize("kind", [GAE, KStepTD, MonteCarlo])
def test_estimators_take_the_critic(rolled_out, kind):
    model, steps = rolled_out
    _, values, next_values = by_episode(model, steps)
    settings = {GAE: {"lmbda": 0.0}, KStepTD: {"k": 1}, MonteCarlo: {"baseline": "value"}}[kind]
    kind(gamma=0.5, value_network=model.critic, **settings)(steps)
    returns = torch.tensor([1.875, 1.75, 1.5, 1.0]).repeat(2, 3)[..., None]
    targets = returns if kind is MonteCarlo else 1 + 0.5 * next_values
    close(steps["advantage"], targets - values)


def test_a_loss_differentiates_through_time(rolled_out):
    model, steps = rolled_out
    steps["advantage"], steps["value_target"] = torch.ones(2, 2, 12, 1)
    loss = PPOClipLoss(model.actor, model.critic, normalize_advantage=False)
    weights = list(model.policy.lstm_actor.parameters())
    expected = torch.autograd.grad(-by_episode(model, steps)[0].mean(), weights)
    close(torch.autograd.grad(loss(steps)["loss_objective"], weights), expected)
    rows = steps.reshape(-1).set("step_index", torch.arange(24))[np.arange(24) * 7 % 24]
    close(torch.autograd.grad(loss(rows)["loss_objective"], weights), expected)
