"""With one seed, the drop-ins draw sb3-contrib's random numbers, so whole short runs must agree."""

import inspect
from itertools import product

import numpy as np
import pytest
import sb3_contrib
import torch
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback

import pg_plugins
from tests.sb3.policies.toys import ROLLOUT, assert_same_weights, games, tiny, weights

POLICIES = {"MaskablePPO": "MlpPolicy", "RecurrentPPO": "MlpLstmPolicy"}
both = pytest.mark.parametrize("name", POLICIES)


def compare(name, env=games, policy=None, ours=None, learning=None, **settings):
    def build(kind):
        return tiny(kind, env(), policy or POLICIES[name], ent_coef=0.01, **settings)

    theirs = build(getattr(sb3_contrib, name))
    start = weights(theirs)["value_net.weight"]
    theirs.learn(3 * ROLLOUT, **learning or {})
    model = build(ours or getattr(pg_plugins, name)).learn(3 * ROLLOUT, **learning or {})
    assert (weights(model)["value_net.weight"] - start).abs().max() > 3e-4
    assert_same_weights(model, theirs, atol=2e-5)
    return model, theirs


@both
@pytest.mark.parametrize("method", ["__init__", "learn", "predict"])
def test_signatures(name, method):
    def positional(library):
        parameters = inspect.signature(getattr(getattr(library, name), method)).parameters.values()
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.name == "tb_log_name" or p.default) for p in named]

    assert positional(pg_plugins) == positional(sb3_contrib)


# sb3-contrib's RecurrentPPO fails on MultiBinary actions.
@pytest.mark.parametrize(
    ("name", "actions"), [*product(POLICIES, ["discrete", "multi"]), ("MaskablePPO", "binary")]
)
def test_discrete_actions(name, actions):
    ours, theirs = compare(name, lambda: games(actions, strict=name == "MaskablePPO"))
    expected = pytest.approx(dict(theirs.logger.name_to_value), 1e-3, 1e-4)
    assert {key: ours.logger.name_to_value[key] for key in theirs.logger.name_to_value} == expected


@both
def test_dict_observations(name):
    policy = POLICIES[name].replace("Mlp", "MultiInput")
    compare(name, lambda: games("discrete", "dict", n_envs=3), policy, batch_size=12)


def test_contribs_own_env_once_its_spaces_are_seeded():
    def env():
        env = InvalidActionEnvDiscrete(dim=6, ep_length=10, n_invalid_actions=3)
        env.action_space.seed(0)
        return env

    compare("MaskablePPO", env, n_steps=24)


def test_learning_without_masks():
    ours, _ = compare("MaskablePPO", learning={"use_masking": False})
    assert sum(ours.env.get_attr("illegal")) > 0


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {"shared_lstm": True, "enable_critic_lstm": False},
        {"enable_critic_lstm": False},
        {"n_lstm_layers": 2},
        {"share_features_extractor": False, "lstm_kwargs": {"bias": False}},
    ],
)
def test_lstm_layouts(policy_kwargs):
    compare("RecurrentPPO", policy_kwargs=policy_kwargs, clip_range_vf=0.01)


@pytest.mark.parametrize("use_sde", [False, True])
def test_continuous_actions_with_memory(use_sde):
    compare("RecurrentPPO", lambda: games("box"), use_sde=use_sde, sde_sample_freq=3)


class OwnMaskable(MaskableActorCriticPolicy):
    def forward(self, obs, deterministic=False, action_masks=None):
        distribution = self.get_distribution(obs)
        distribution.apply_masking(action_masks)
        actions = distribution.get_actions(deterministic)
        return actions, 2 * self.predict_values(obs), distribution.log_prob(actions)


class OwnRecurrentForward(RecurrentActorCriticPolicy):
    def forward(self, obs, lstm_states, episode_starts, deterministic=False):
        actions, values, *rest = super().forward(obs, lstm_states, episode_starts, deterministic)
        return actions, 2 * values, *rest


class OwnRecurrentSequence(RecurrentActorCriticPolicy):
    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        stock = RecurrentActorCriticPolicy._process_sequence
        outputs, states = stock(features.sin(), lstm_states, episode_starts, lstm)
        return 2 * outputs, states


@pytest.mark.parametrize("policy", [OwnMaskable, OwnRecurrentForward, OwnRecurrentSequence])
def test_policy_subclasses(policy):
    compare("MaskablePPO" if policy is OwnMaskable else "RecurrentPPO", policy=policy)


def with_contribs(name, method):
    """Our algorithm, with one method as a user would copy it from sb3-contrib."""
    theirs = getattr(getattr(sb3_contrib, name), method)

    def own(self, *args, **kwargs):
        return theirs(self, *args, **kwargs)

    return type("Own", (getattr(pg_plugins, name),), {method: own})


@both
@pytest.mark.parametrize("method", ["train", "collect_rollouts"])
def test_algorithm_subclasses(name, method):
    compare(name, ours=with_contribs(name, method))


def test_an_own_collector_is_told_not_to_mask():
    ours = with_contribs("MaskablePPO", "collect_rollouts")
    compare("MaskablePPO", ours=ours, learning={"use_masking": False})


class Scaling(MaskableRolloutBuffer):
    def add(self, obs, action, reward, *args, **kwargs):
        super().add(obs, action, 3 * reward, *args, **kwargs)


class FirstBatch(MaskableRolloutBuffer):
    def get(self, batch_size=None):
        yield next(super().get(batch_size))


@pytest.mark.parametrize("buffer", [Scaling, FirstBatch])
def test_custom_buffers(buffer):
    compare("MaskablePPO", rollout_buffer_class=buffer)


class Reading(BaseCallback):
    def __init__(self, names):
        super().__init__()
        self.names, self.seen = names, []

    def _on_step(self):
        read = [self.locals[name] for name in self.names]
        self.seen.append([np.asarray(x).astype(float) for x in read])
        return True


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("MaskablePPO", ["action_masks", "actions", "values", "log_probs", "use_masking"]),
        ("RecurrentPPO", ["clipped_actions", "values", "log_probs"]),
        ("RecurrentPPO", ["lstm_states", "episode_starts"]),
    ],
)
def test_callbacks_read_the_same_locals(name, names):
    ours, theirs = Reading(names), Reading(names)
    tiny(name, games(), POLICIES[name]).learn(ROLLOUT, ours)
    tiny(getattr(sb3_contrib, name), games(), POLICIES[name]).learn(ROLLOUT, theirs)
    torch.testing.assert_close(ours.seen, theirs.seen, rtol=0, atol=1e-5)


@both
@pytest.mark.parametrize("libraries", [(pg_plugins, sb3_contrib), (sb3_contrib, pg_plugins)])
def test_files_load_in_the_other_library(name, libraries, tmp_path):
    saver, loader = (getattr(library, name) for library in libraries)
    model = tiny(saver, games("multi"), POLICIES[name]).learn(ROLLOUT)
    model.save(tmp_path / "model.zip")
    loaded = loader.load(tmp_path / "model.zip", games("multi"))
    assert_same_weights(loaded, model)
    seen = np.random.default_rng(0).uniform(-9, 9, (20, 3)).astype(np.float32)
    predictions = [m.predict(seen, deterministic=True) for m in (loaded, model)]
    torch.testing.assert_close(*predictions)
    assert loaded.learn(ROLLOUT, reset_num_timesteps=False).num_timesteps == 2 * ROLLOUT
