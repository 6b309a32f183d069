"""What a user's callback sees, and what its edits do."""

import copy

import numpy as np
import pytest
import torch

from pg_plugins import A2C, PPO
from tests.sb3.contract.twins import (
    ROLLOUT,
    STOCK,
    Hooks,
    assert_close,
    assert_traced,
    same_weights,
    tiny,
)

ARRAYS = ("rewards", "dones", "new_obs", "actions", "clipped_actions")
TENSORS = ("obs_tensor", "values", "log_probs")
PLAIN = ("n_steps", "n_rollout_steps", "total_timesteps", "log_interval", "reset_num_timesteps")
STORED = ("observations", "actions", "rewards", "values", "log_probs", "episode_starts")


@pytest.mark.parametrize(("cls", "env"), [(PPO, "Pendulum-v1"), (A2C, "CartPole-v1")])
def test_locals_at_each_step_and_at_the_end(cls, env):
    def sights(cls):
        seen, model = [], tiny(cls, env, policy_kwargs={"log_std_init": 1})

        def look(hooks, stored=STORED):
            found, buffer = hooks.locals, model.rollout_buffer
            assert found["self"] is model
            assert found["env"] is model.env
            assert found["rollout_buffer"] is buffer
            assert found["tb_log_name"] == "run"
            assert all(type(found[name]) is np.ndarray for name in ARRAYS)
            assert all(type(found[name]) is torch.Tensor for name in TENSORS)
            sight = {name: found[name] for name in (*ARRAYS, *TENSORS, *PLAIN)}
            sight |= {f"buffer.{name}": getattr(buffer, name) for name in (*stored, "pos")}
            sight["final"] = [info.get("terminal_observation") for info in found["infos"]]
            seen.append(copy.deepcopy(sight | {"timesteps": hooks.num_timesteps}))

        hooks = Hooks(look, end=lambda hooks: look(hooks, (*STORED, "advantages", "returns")))
        model.learn(2 * ROLLOUT, hooks, tb_log_name="run")
        return seen

    for ours, theirs in zip(sights(cls), sights(STOCK[cls]), strict=True):
        assert_close(ours, theirs)


def test_locals_that_are_kept_without_a_copy_stay_as_they_were():
    def kept(cls):
        steps = []
        names = (*ARRAYS, *TENSORS)
        tiny(cls).learn(ROLLOUT, Hooks(lambda h: steps.append({n: h.locals[n] for n in names})))
        return steps

    assert_close(kept(PPO), kept(STOCK[PPO]))


def test_the_latest_distribution_can_be_read():
    def means(cls):
        seen, model = [], tiny(cls)
        latest = model.policy.action_dist
        model.learn(ROLLOUT, Hooks(lambda _: seen.append((latest.mode(), latest.entropy()))))
        return seen

    assert_close(means(PPO), means(STOCK[PPO]))


def test_a_function_as_the_callback():
    def script(cls):
        return tiny(cls).learn(9 * ROLLOUT, lambda found, _: found["self"].num_timesteps < 70)

    assert same_weights(script)[0].num_timesteps == 70


def shape_rewards(hooks):
    hooks.locals["rewards"] *= 0.1
    hooks.locals["rewards"] += hooks.locals["new_obs"][:, 0]


def reward_the_step_before(hooks):
    buffer = hooks.model.rollout_buffer
    buffer.rewards[buffer.pos - 1] += 5 * (buffer.pos > 0)


def halve(name):
    def edit(hooks):
        hooks.locals[name] *= 0.5

    return edit


def refuse_bootstraps(hooks):
    for info in hooks.locals["infos"]:
        info["TimeLimit.truncated"] = False


def add_to(name):
    def edit(hooks):
        getattr(hooks.model.rollout_buffer, name)[::2] += 30

    return edit


def replace_advantages(hooks):
    buffer = hooks.model.rollout_buffer
    buffer.advantages = np.sign(buffer.advantages - buffer.advantages.mean()).astype(np.float64)


def recompute(hooks):
    add_to("rewards")(hooks)
    found = hooks.locals
    found["rollout_buffer"].compute_returns_and_advantage(found["values"], found["dones"])


def draw_minibatches(hooks):
    buffer = hooks.model.rollout_buffer
    list(buffer.get(8))
    buffer.advantages[:5] += 30


EDITS = {
    "rewards": {"step": shape_rewards},
    "earlier rewards": {"step": reward_the_step_before},
    **{name: {"step": halve(name)} for name in ("actions", "new_obs", "values", "log_probs")},
    "infos": {"step": refuse_bootstraps},
    **{f"buffer.{name}": {"end": add_to(name)} for name in ("rewards", "advantages", "returns")},
    "new advantages": {"end": replace_advantages},
    "recomputed": {"end": recompute},
    "minibatches drawn": {"end": draw_minibatches},
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_data(edit):
    ours, _ = same_weights(lambda cls: tiny(cls).learn(2 * ROLLOUT, Hooks(**EDITS[edit])))
    assert_traced(ours)


def test_a_callback_that_only_watches_changes_no_bit():
    alone, watched = (tiny(PPO).learn(2 * ROLLOUT, callback) for callback in (None, Hooks()))
    weights = (model.policy.state_dict() for model in (alone, watched))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
