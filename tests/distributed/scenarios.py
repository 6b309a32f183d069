"""What each of two ranks does, for `test_two_ranks.py` to judge. Each function takes its rank."""

import time
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from pg_plugins import A2C, PPO, TRPO
from pg_plugins.optim.averaging import Share
from pg_plugins.ranks import join
from pg_plugins.sb3 import checkpoints
from tests.distributed.same_data import cart_poles, weights

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def small(env=None, kind=PPO, **settings):
    defaults = {"n_steps": 8, "batch_size": 8, "n_epochs": 1} if issubclass(kind, PPO) else {}
    defaults |= {"policy_kwargs": {"net_arch": [4]}, "distributed": True, "trace": False}
    return kind("MlpPolicy", env or cart_poles(2, seed=0), **defaults | settings)


def state(model):
    """The weights, the buffers and the optimiser's state."""
    entries = [x for entry in model.policy.optimizer.state.values() for x in entry.values()]
    return np.concatenate([weights(model), *(x.numpy().ravel() for x in entries)])


def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def draws(model, **options):
    """The first observations of a call of `learn`, and random numbers from inside it."""
    numbers = []
    model.learn(1, lambda *_: numbers.append((torch.rand(()), np.random.rand())) or True, **options)
    return [*model.rollout_buffer.observations[0, :, 0], *map(float, numbers[0])]


class LazyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout(0.1))

    def forward(self, observation):
        return self.layers(observation)


class Spoiled(gym.Wrapper):
    """Its fifth step returns what `spoil` makes of it."""

    def __init__(self, env, spoil):
        super().__init__(env)
        self.spoil, self.steps = spoil, 0

    def step(self, action):
        self.steps += 1
        return self.spoil(*self.env.step(action)) if self.steps == 5 else self.env.step(action)


@scenario
def api(rank):
    ranks = join()
    ranks.barrier()
    return (
        *(ranks.rank, ranks.size, ranks.any(rank == 1), ranks.any(False)),
        *(ranks.broadcast({"from": rank}), ranks.gather(rank), ranks.on_first(lambda: rank + 7)),
        failure(ranks.on_first, lambda: 1 / 0),
    )


@scenario
def identical_state(rank):
    torch.manual_seed(rank)
    arch = {"features_extractor_class": LazyExtractor, "ortho_init": False, "net_arch": [4]}
    model = small(policy_kwargs=arch, trace=True)
    states = [state(model), state(model.learn(64))]
    if rank == 1:
        model.set_parameters(small(policy_kwargs=arch, distributed=False).learn(1).get_parameters())
    return [*states, state(model.learn(64))]


@scenario
def streams(rank):
    found = {"seeded": draws(small(seed=1)), "again": draws(small(seed=1))}
    found["one process"] = draws(small(seed=1, distributed=False))
    for name in ("unseeded", "reset already"):
        torch.manual_seed(0)
        np.random.seed(0)
        env = cart_poles(2, seed=0)
        if name == "reset already":
            env.reset()
        found[name] = draws(small(env))
    found["neighbouring seeds"] = draws(small(seed=rank))
    return found


@scenario
def rank_without_rows(rank):
    found = []
    for kind, settings in ((PPO, {"n_epochs": 2}), (TRPO, {"n_critic_updates": 1})):
        # After each episode of one step, an env spends a step on its reset.
        env = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=1 if rank == 0 else 3)
        model = small(env, kind, n_steps=1, batch_size=2, normalize_observations=True, **settings)
        found.append((state(model.learn(20)), model.num_timesteps, model._n_updates))
    return found


@scenario
def exchanges(rank):
    counts = []
    for n_steps in (8, 32):
        model, ranks = small(n_steps=n_steps, trace=True).learn(1), join()
        before = ranks.exchanges
        model.learn(1, lambda *_: True)
        counts.append(ranks.exchanges - before)
    return counts, model.fast_path


@scenario
def vec_normalize(rank):
    seen = []

    class Noted(gym.ObservationWrapper):
        def observation(self, observation):
            seen.append(observation + 10 * rank)
            return seen[-1]

    # Pendulum's episodes outlast this run, so each observation reaches the statistics.
    env = VecNormalize(DummyVecEnv([lambda: Noted(gym.make("Pendulum-v1"))] * (rank + 1)))
    small(env).learn(72)
    return seen, vars(env.obs_rms), vars(env.ret_rms)


@scenario
def stops(rank):
    found = {}
    for stopper in (0, 1):
        model = small()
        stop = callbacks.StopTrainingOnMaxEpisodes(2) if rank == stopper else None
        steps = model.learn(100_000, stop).num_timesteps
        found[stopper] = steps, state(model.learn(32, reset_num_timesteps=False))
    good_enough = callbacks.StopTrainingOnRewardThreshold(1)
    evaluation = callbacks.EvalCallback(cart_poles(1), good_enough, None, 1, 12, verbose=0)
    model = small().learn(100_000, evaluation)
    return found | {"threshold": (model.num_timesteps, state(model))}


@scenario
def errors(rank):
    spoilers = {
        "observation": lambda seen, *rest: (seen * np.nan, *rest),
        "overflow": lambda seen, reward, *rest: (seen, 1e30, *rest),
        "env": lambda *_: 1 / 0,
    }
    found = {}
    for name, spoil in spoilers.items():
        env = Spoiled(gym.make("CartPole-v1"), spoil) if rank else "CartPole-v1"
        model = small(env, normalize_advantage=False)
        before = weights(model)
        error, kept = failure(model.learn, 64), np.array_equal(weights(model), before)
        found[name] = error, kept, state(model.learn(32))
    return found


@scenario
def refusals(rank):
    class OwnTrain(PPO):
        def train(self):
            pass

    def change(variables, _):
        variables["self"].n_epochs = 1 + rank
        return True

    elsewhere = small()
    elsewhere.device = torch.device(["cpu", "meta"][rank])
    return {
        "device": failure(elsewhere.learn, 32),
        "n_epochs": failure(small, n_epochs=1 + rank),
        "policy": failure(small, policy_kwargs={"net_arch": [4 + rank]}),
        "algorithm": failure(small, kind=[PPO, A2C][rank]),
        "total_timesteps": failure(small().learn, 32 + rank),
        "`n_epochs` is 1 on rank 0 and 2 on rank 1": failure(small().learn, 64, change),
        "super().train": failure(small(kind=OwnTrain).learn, 64),
    }


@scenario
def files(rank):
    folder = f"files{rank}"
    saver = callbacks.CheckpointCallback(1, f"{folder}/checkpoints", save_vecnormalize=True)
    evaluation = callbacks.EvalCallback(
        VecNormalize(cart_poles(1)), None, None, 1, 8, folder, folder
    )
    model = small(VecNormalize(cart_poles(2)), verbose=1, tensorboard_log=f"{folder}/board")
    model.learn(64, [callbacks.EveryNTimesteps(64, saver), evaluation], progress_bar=True)
    for alone in (0, 1):
        if rank == alone:
            model.save(f"{folder}/alone")
    return sorted(path.name.partition(".")[0] for path in Path(folder).rglob("*.*"))


@scenario
def save_and_load(rank):
    model, write = small(seed=1), checkpoints.save
    first = draws(model)
    with mock.patch.object(checkpoints, "save", lambda *x: time.sleep(0.3) or write(*x)):
        model.save("model")
    each = PPO.load("model", model.get_env(), force_reset=False)
    joint = PPO.load("elsewhere" if rank else "model", cart_poles(2), distributed=True)
    found = {"states": [state(x) for x in (model, each, joint)], "first": first}
    found["missing"] = failure(PPO.load, "missing", distributed=True)
    found["resumed"] = draws(each, reset_num_timesteps=False)
    return found | {"after": state(each), "steps": each.num_timesteps}


@scenario
def solvers_that_disagree(rank):
    def solve(product):
        return torch.cat([product(torch.ones(1)) for _ in range(2 - rank)])

    return Share(join(), 0.5).solved(solve, lambda v: v * (2 + 2 * rank), torch.ones(1)).tolist()
