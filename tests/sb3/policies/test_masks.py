"""Masks in every form, from every kind of env: an illegal action is never taken."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from sb3_contrib.common.maskable import evaluation as contrib
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from pg_plugins.evaluation import EvalCallback, evaluate_policy
from pg_plugins.sb3.policies.masks import MaskFormat
from tests.sb3.policies.toys import ACTIONS, ROLLOUT, SMALL, Game, games, tiny

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment|Training and eval env are")
T, F = True, False
strict = partial(Game, strict=True)


def play(model, env):
    """Train and evaluate, on envs that fail if an action is illegal."""
    model.learn(2 * ROLLOUT)
    for deterministic in (True, False):
        _, lengths = evaluate_policy(model, env, 4, deterministic, return_episode_rewards=True)
        assert len(lengths) == 4


def test_the_env_notices_illegal_actions():
    with pytest.raises(AssertionError, match="an illegal action"):
        tiny("PPO", games(strict=True)).learn(ROLLOUT)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_every_algorithm(name, policy):
    model = tiny(name, games("dict", strict=True), policy, use_masking=True)
    play(model, strict("dict"))


@pytest.mark.parametrize("actions", sorted(ACTIONS.keys() - {"box"}))
def test_every_action_space(actions):
    play(tiny("PPO", games(actions, strict=True), use_masking=True), strict(actions))


class Opaque(gym.vector.VectorWrapper):
    """A wrapper that is not known to allow early resets, so a step is spent on each."""


class Batched(VectorEnv):
    """A vector env of its own kind, whose masks are one batch."""

    def __init__(self, inner):
        self.inner, self.num_envs, self.metadata = inner, inner.num_envs, inner.metadata
        self.observation_space, self.action_space = inner.observation_space, inner.action_space
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space
        self.reset, self.step = inner.reset, inner.step

    def action_masks(self):
        return {"force": None, "tool": np.array(self.inner.call("action_masks"))}


VECTORS = {
    **{mode.name: partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode},
    "reset steps": lambda envs: Opaque(SyncVectorEnv(envs)),
    "batched": lambda envs: Batched(SyncVectorEnv(envs)),
    "async": partial(AsyncVectorEnv, context="fork"),
    "async reset steps": partial(AsyncVectorEnv, context="fork", shared_memory=False),
    "subproc": lambda envs: VecNormalize(SubprocVecEnv(envs, "fork")),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", VECTORS)
def test_vector_envs(kind):
    env = VECTORS[kind]([partial(strict, "dict")] * 2)
    try:
        for name in ("PPO", "REINFORCE"):
            play(tiny(name, env, "MlpLstmPolicy", use_masking=True), env)
    finally:
        env.close()


def test_contribs_wrapper_callback_and_helper():
    def env():
        return ActionMasker(strict(), lambda env: env.action_masks().tolist())

    callback = MaskableEvalCallback(env(), eval_freq=12, n_eval_episodes=2, verbose=0)
    model = tiny("MaskablePPO", env(), n_steps=24).learn(24, callback)
    assert np.isfinite([callback.best_mean_reward, *contrib.evaluate_policy(model, env())]).all()


def test_contribs_helper_cannot_drop_memory_unnoticed():
    model = tiny("MaskablePPO", games(), "MlpLstmPolicy")
    with pytest.raises(ValueError, match="no `state`"):
        contrib.evaluate_policy(model, games())


@pytest.mark.parametrize("env", [strict, lambda: SyncVectorEnv([strict] * 2)])
def test_the_callback_saves_the_real_model(env, tmp_path):
    callback = EvalCallback(env(), eval_freq=6, best_model_save_path=tmp_path, verbose=0)
    model = tiny("MaskablePPO", games()).learn(ROLLOUT, callback)
    assert callback.model is model
    play(type(model).load(tmp_path / "best_model.zip", games(strict=True)), strict())


@pytest.mark.parametrize("kind", ["PPO", sb3_contrib.MaskablePPO])
def test_evaluation_masks_policies_and_contribs_models(kind):
    model = tiny(kind, games(), **{"use_masking": True} if kind == "PPO" else {})
    for subject in (model, model.policy):
        env = games()
        evaluate_policy(subject, env, deterministic=False)
        assert env.get_attr("illegal") == [0, 0]
        evaluate_policy(subject, env, deterministic=False, use_masking=False)
        assert sum(env.get_attr("illegal")) > 0


def test_an_env_without_masks():
    model = tiny("MaskablePPO", "CartPole-v1", n_steps=8)
    with pytest.raises(ValueError, match="no `action_masks"):
        model.learn(8)
    with pytest.raises(ValueError, match="no `action_masks"):
        evaluate_policy(model, model.env)
    callback = EvalCallback(gym.make("CartPole-v1"), eval_freq=8, verbose=0, use_masking=False)
    model.learn(8, callback, use_masking=False)
    assert callback.best_mean_reward > 0


def test_masks_need_a_masked_model():
    with pytest.raises(ValueError, match="use_masking=True"):
        tiny("PPO", games()).predict(np.zeros(3), action_masks=[T] * 4)


@pytest.mark.parametrize("name", ["MaskablePPO", "TRPO"])
@pytest.mark.parametrize("trace", [True, False])
def test_a_thousand_actions(name, trace):
    env = games(strict=True)
    for game in env.envs:
        game.counts, game.action_space = [1000], spaces.Discrete(1000)
    env.action_space = game.action_space
    model = tiny(name, env, use_masking=True, trace=trace).learn(ROLLOUT)
    model.policy.action_net.bias.data.normal_(0, 20)
    masks = np.random.default_rng(0).random((200, 1000)) < 0.01
    masks[:, -1] = True
    actions, _ = model.predict(np.zeros((200, 3), np.float32), action_masks=masks)
    assert masks[np.arange(200), actions].all()
    assert ("traced" in model.fast_path.values()) == trace


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("count", [1, 3, 300])
def test_predict_on_batches(policy, count):
    model = tiny("PPO", games("offset"), policy, use_masking=True)
    wanted = np.arange(count) % 4
    actions, _ = model.predict(np.zeros((count, 3), np.float32), action_masks=np.eye(4)[wanted])
    np.testing.assert_array_equal(actions, wanted - 2)


def test_predict_takes_a_batch_of_masks_by_parts():
    model = tiny("PPO", games("dict"), use_masking=True)
    actions, _ = model.predict(np.zeros((3, 3), np.float32), action_masks={"tool": np.eye(3)})
    assert [action["tool"] for action in actions] == [1, 2, 3]


@pytest.mark.parametrize(
    ("actions", "mask", "expected"),
    [
        ("discrete", [1, 0, 0, 1], [T, F, F, T]),
        ("discrete", (1.0, 0.0, 0.0, 1.0), [T, F, F, T]),
        ("discrete", torch.tensor([T, F, F, T]), [T, F, F, T]),
        ("binary", [[T, F], [F, T], [T, T]], [T, F, F, T, T, T]),
        ("multi", (np.int8([0, 1, 0]), np.int8([1, 1])), [F, T, F, T, T]),
        ("multi", [None, [T, F]], [T, T, T, T, F]),
        ("dict", [0, 1, 1], [F, T, T]),
        ("dict", {"tool": [0, 1, 1], "force": None}, [F, T, T]),
        ("dict", {}, [T, T, T]),
        ("tuple", (None, {"b": [0, 0, 1]}), [T, T, T, T, F, F, T]),
        ("tuple", [[[1, 0], [0, 1]], None], [T, F, F, T, T, T, T]),
        ("tuple", (T, F, F, T, T, T, T), [T, F, F, T, T, T, T]),
    ],
)
def test_forms_of_a_mask(actions, mask, expected):
    rows = MaskFormat(ACTIONS[actions]).rows([mask, mask], 2)
    assert (rows.dtype, rows.tolist()) == (bool, [expected] * 2)


@pytest.mark.parametrize(
    ("actions", "masks", "message"),
    [
        ("discrete", [[T] * 3] * 2, "of 4 entries"),
        ("discrete", [[T] * 4, [T] * 3], "of 4 entries"),
        ("discrete", [[T] * 4], "Expected 2 action mask"),
        ("discrete", np.ones((4, 2)), r"got shape \(4, 2\)"),
        ("discrete", [None, None], "got None"),
        ("discrete", [[0, 1, 2, 3]] * 2, "True and False"),
        ("discrete", [[0, -np.inf, 0, 0]] * 2, "True and False"),
        ("discrete", [[T] * 4, [F] * 4], "env 1 leaves no legal action"),
        ("binary", [[T] * 3] * 2, "two for each bit"),
        ("multi", [[T, T, T, F, F]] * 2, "no legal action for choice 1"),
        ("multi", [([T, T], [T, T, T])] * 2, "of 5 entries"),
        ("dict", [{"tol": [T] * 3}] * 2, "no part 'tol'"),
        ("dict", {"tool": np.ones((3, 3))}, "for 2 envs, got 3"),
    ],
)
def test_bad_masks(actions, masks, message):
    with pytest.raises(ValueError, match=message):
        MaskFormat(ACTIONS[actions]).rows(masks, 2)


def test_no_legal_action_in_training():
    model = tiny("MaskablePPO", ActionMasker(Game(), lambda _: [F] * 4), n_steps=8)
    with pytest.raises(ValueError, match="no legal action"):
        model.learn(8)
