"""Users' extractors, policies and distributions give what they give on SB3."""

import copy
import enum
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.random import fork_rng
from torch.utils.checkpoint import checkpoint

from pg_plugins import PPO
from tests.fast_path.toys import (
    STEPS,
    TORQUES,
    Extractor,
    Toy,
    assert_follows_sb3,
    assert_predicts_as_its_policy,
    build,
    some_observations,
    weights,
)
from tests.sb3.contract.twins import Hooks


def test_mask_that_the_env_changes():
    """The policy reads a mask that the env rewrites at each step: no action is illegal."""
    legal = np.ones(4, bool)

    class Board(Toy):
        illegal = 0

        def step(self, action):
            self.illegal += not legal[action]
            legal[:] = np.arange(4) != len(self.taken) % 4
            return super().step(action)

    class Masked(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent_pi):
            logits = self.action_net(latent_pi)
            if not self.training:
                logits = logits.masked_fill(~torch.tensor(legal), -1e8)
            return self.action_dist.proba_distribution(logits)

    env = Board()
    build(env, policy=Masked).learn(2 * STEPS)
    assert env.illegal == 0


def test_weight_data_assigned_in_forward():
    """`forward` sets `weight.data` to its clamped self: the layer goes on learning, as in SB3."""

    class Clamped(Extractor):
        def forward(self, x):
            self.linear.weight.data = self.linear.weight.data.clamp(-2, 2)
            return self.linear(x)

    assert_follows_sb3(lambda kind: weights(build(None, Clamped, algorithm=kind).learn(2 * STEPS)))


def test_tensor_built_from_elements():
    """`forward` builds a tensor from a list of a tensor's elements: it follows the observation."""

    class Rebuilt(Extractor):
        def forward(self, x):
            return self.linear(torch.Tensor([[r[0], r[1], r[2], r[0] * r[3]] for r in x]))

    agent = build(Toy(action_space=TORQUES), Rebuilt)
    assert_predicts_as_its_policy(agent, some_observations())


def test_action_space_sample_in_forward():
    """The policy explores with `action_space.sample()`: every step gets a new draw."""

    class Uniform(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            actions = torch.tensor([int(self.action_space.sample())])
            values, log_probs, _ = self.evaluate_actions(obs, actions)
            return actions, values, log_probs

    env = Toy(action_space=spaces.Discrete(2))
    build(env, policy=Uniform).learn(4 * STEPS)
    assert 0.25 < np.mean(env.taken[-STEPS:]) < 0.75


def test_data_assigned_on_an_intermediate():
    """`forward` binarises features by `x.data = x.data.sign()`: later layers see the signs."""

    class Binary(Extractor):
        def forward(self, x):
            x = self.linear(x)
            x.data = x.data.sign()
            return x

    agent = build(Toy(action_space=TORQUES), Binary)
    assert_predicts_as_its_policy(agent, some_observations())


FAVOURITE = 0


class Biased(torch.distributions.Categorical):
    def __init__(self, logits):
        super().__init__(logits=logits + 50 * (torch.arange(4) == FAVOURITE))


def test_global_read_in_a_constructor(monkeypatch):
    """A distribution's `__init__` reads a global, which the user changes: the new value acts."""

    class Policy(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent_pi):
            self.action_dist.distribution = Biased(self.action_net(latent_pi))
            return self.action_dist

    env = Toy()
    agent = build(env, policy=Policy).learn(STEPS)
    monkeypatch.setitem(globals(), "FAVOURITE", 3)
    agent.learn(STEPS)
    assert set(map(int, env.taken[STEPS:])) == {3}


def in_dict_subclass():
    class Config(dict):
        pass

    config = Config()
    config.gain = 1.0
    return lambda self: config.gain, lambda self: setattr(config, "gain", 5.0)


def in_space_bounds():
    def change(self):
        self._observation_space.high[:] = 5.0

    return lambda self: float(self._observation_space.high[0]), change


def behind_computed_name():
    settings = type(sys)("settings")
    settings.gain_0 = 1.0
    namespace = {"settings": settings, "__name__": "script"}
    read = eval("lambda self, level=0: getattr(settings, f'gain_{level}')", namespace)
    return read, lambda self: setattr(settings, "gain_0", 5.0)


def on_enum_member():
    class Stage(enum.Enum):
        EASY = 1

    stage = Stage.EASY
    stage.gain = 1.0
    return lambda self: stage.gain, lambda self: setattr(stage, "gain", 5.0)


@pytest.mark.parametrize(
    "place", [in_dict_subclass, in_space_bounds, behind_computed_name, on_enum_member]
)
def test_state_that_a_callback_changes(place):
    """Between updates a callback changes a number that `forward` reads: the new one is used."""

    def run(kind):
        read, change = place()

        class Scaled(Extractor):
            def forward(self, x):
                return self.linear(x * read(self))

        def second_rollout(callback):
            if callback.model.num_timesteps:
                change(callback.model.policy.features_extractor)

        agent = build(Toy(spaces.Box(-1, 1, (4,), np.float32)), Scaled, algorithm=kind)
        return weights(agent.learn(2 * STEPS, Hooks(start=second_rollout)))

    assert_follows_sb3(run)


class Forked(Extractor):
    def forward(self, x):
        with fork_rng(devices=[]):
            torch.manual_seed(7)
            projection = torch.randn(4, 4)
        return self.linear(x @ projection)


class CheckpointedDropout(Extractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.block = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.block, self.linear(x), use_reentrant=False)


@pytest.mark.parametrize("extractor", [Forked, CheckpointedDropout])
def test_forward_that_sets_the_generator(extractor):
    """`forward` forks or rewinds torch's generator: the draws, and so the run, are SB3's."""
    assert_follows_sb3(lambda kind: weights(build(None, extractor, algorithm=kind).learn(STEPS)))


@pytest.fixture
def warnings_repeat():
    """Torch gives some warnings only once in a process."""
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


@pytest.mark.usefixtures("warnings_repeat")
def test_transformer_with_a_padding_mask():
    """A `TransformerEncoder` gets a padding mask: `predict` gives what the policy itself gives."""

    class Entities(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 4)
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1, mask_check=False)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=x.abs().sum(-1) == 0).mean(1)

    space = spaces.Box(-1, 1, (3, 4), np.float32)
    padded = [x * np.float32([[1], [1], [0]]) for x in some_observations(space)]
    with pytest.warns(UserWarning, match="nested tensors is in prototype stage"):
        assert_predicts_as_its_policy(build(Toy(space, TORQUES), Entities), padded)


def test_function_patched_after_first_use(monkeypatch):
    """After a first `predict` the user patches a function that `forward` calls: the patch acts."""
    agent = build(Toy(action_space=TORQUES), network={"activation_fn": nn.ReLU})
    agent.predict(some_observations()[0], deterministic=True)
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace=False: x.sin())
    assert_predicts_as_its_policy(agent, some_observations())


def test_floor_division_before_a_convolution():
    """Pixels are quantised by `div(rounding_mode="floor")` before a convolution: they round."""

    class Quantised(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 8)
            self.conv = nn.Conv2d(3, 2, 3)

        def forward(self, x):
            return self.conv(torch.div(x, 128.0, rounding_mode="floor")).flatten(1)

    space = spaces.Box(0, 255, (3, 4, 4), np.uint8)
    agent = build(Toy(space, TORQUES), Quantised, network={"normalize_images": False})
    assert_predicts_as_its_policy(agent, some_observations(space))


def test_cat_onto_an_empty_tensor():
    """`forward` gathers features by `torch.cat` onto `torch.tensor([])`: it trains as in SB3."""

    class Gathering(Extractor):
        def forward(self, x):
            features = torch.tensor([])
            for part in (x[:, :2], x[:, 2:].abs()):
                features = torch.cat([features, part], dim=1)
            return self.linear(features)

    assert_follows_sb3(lambda kind: weights(build(None, Gathering, algorithm=kind).learn(STEPS)))


def test_lazy_layer():
    """An extractor has an `nn.LazyLinear`: it trains as in SB3."""

    class Lazy(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 4)
            self.linear = nn.LazyLinear(4)

        def forward(self, x):
            return self.linear(x)

    def run(kind):
        agent = build(None, Lazy, algorithm=kind, network={"ortho_init": False})
        return weights(agent.learn(STEPS))

    assert_follows_sb3(run)


def test_reentrant_checkpoint():
    """`forward` uses `checkpoint(use_reentrant=True)`: it trains as in SB3."""

    class Reentrant(Extractor):
        def forward(self, x):
            return checkpoint(torch.tanh, self.linear(x), use_reentrant=True)

    def run(kind):
        with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):  # in acting
            return weights(build(None, Reentrant, algorithm=kind).learn(STEPS))

    assert_follows_sb3(run)


def with_parts(forward, **parts):
    class Own(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 4)
            for name, make in parts.items():
                setattr(self, name, make(self))
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return forward(self, x)

    return Own


def cached_by_version(self, x):
    if self.cache.get("version") != self.linear.weight._version:
        self.cache.update(
            version=self.linear.weight._version, gain=self.linear.weight.mean().item()
        )
    return self.linear(x) * self.cache["gain"]


ODD_PARTS = {
    "a layer with two names": with_parts(
        lambda self, x: self.gru(x[None])[0][0],
        gru=lambda _: nn.GRU(4, 4),
        layers=lambda self: nn.ModuleList([self.gru]),
    ),
    "an integer parameter": with_parts(
        lambda self, x: self.linear(x)[:, self.order],
        order=lambda _: nn.Parameter(torch.tensor([2, 0, 3, 1]), requires_grad=False),
    ),
    "a complex parameter": with_parts(
        lambda self, x: torch.fft.fft(self.linear(x) * self.gain).real,
        gain=lambda _: nn.Parameter(torch.ones(4, dtype=torch.cfloat)),
    ),
    "a frozen layer in half precision": with_parts(
        lambda self, x: self.linear(x) + self.frozen(x.bfloat16()).float(),
        frozen=lambda _: nn.Linear(4, 4).bfloat16().requires_grad_(False),
    ),
    "a sparse buffer": with_parts(
        lambda self, x: (self.edges @ self.linear(x).T).T,
        edges=lambda _: nn.Buffer(torch.eye(4).to_sparse(), persistent=False),
    ),
    "a cache of a weight's version": with_parts(cached_by_version, cache=lambda _: {}),
}


@pytest.mark.parametrize("name", ODD_PARTS)
def test_an_extractor_with_an_odd_part(name):
    def run(kind):
        agent = build(None, ODD_PARTS[name], algorithm=kind, network={"ortho_init": False})
        agent.learn(2 * STEPS)
        return np.concatenate([x.detach().real.float().ravel() for x in agent.policy.parameters()])

    assert_follows_sb3(run)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_compiled_part(in_place, monkeypatch):
    # torch.compile turns validation off for the process: have it put back afterwards.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def run(kind):
        policy = (agent := build(algorithm=kind)).policy
        if in_place:
            policy.mlp_extractor.compile(backend="eager")
        else:
            policy.mlp_extractor = torch.compile(policy.mlp_extractor, backend="eager")
        return weights(agent.learn(STEPS))

    assert_follows_sb3(run)


class Branching(Extractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.gru = nn.GRU(4, 4)

    def forward(self, x):
        return self.gru(x[None])[0][0] if x[0, 0] > 0 else x


def test_a_model_with_islands_resumes_bit_for_bit(tmp_path):
    agent = build(None, Branching).learn(STEPS)
    agent.save(tmp_path / "agent")
    loaded = PPO.load(tmp_path / "agent", copy.deepcopy(agent.env), force_reset=False)
    for each in (agent, loaded):
        each.learn(2 * STEPS, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(loaded), weights(agent))
    assert loaded.fast_path["gradient"].startswith("traced, with islands")
