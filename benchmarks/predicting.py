"""`predict` and `evaluate_policy`, beside SB3's."""

from functools import partial
from typing import Any

from gymnasium.vector.utils import batch_space
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import envs
from benchmarks.cases import Cases, Options, Result, beside
from benchmarks.contenders import model
from benchmarks.timing import paced, rates, repeated
from benchmarks.workloads import CARTPOLE, CHEETAH, PENDULUM, Workload

_MODELS = {
    f"Box ({CARTPOLE})": Workload("PPO", CARTPOLE),
    f"Box ({CHEETAH})": Workload("PPO", CHEETAH),
    "Dict": Workload("PPO", envs.dict_cartpole, policy="MultiInputPolicy"),
    "image": Workload("PPO", envs.pixels, policy="CnnPolicy"),
}
_CALLS = {
    "one, deterministic": (None, True),
    "one, sampled": (None, False),
    "batch of 16": (16, True),
    "batch of 1024": (1024, True),
}


def cases(options: Options) -> Cases:
    predictions = {
        f"predict: {kind}, {call}": partial(_predict, workload, *arguments, options)
        for kind, workload in _MODELS.items()
        for call, arguments in _CALLS.items()
    }
    return predictions | {
        f"evaluate_policy: {env}, n_envs {n_envs}": partial(_evaluate, env, n_envs, options)
        for env, n_envs in ((CARTPOLE, 1), (PENDULUM, 1), (PENDULUM, 8))
    }


def _predict(workload: Workload, size: int | None, deterministic: bool, options: Options) -> Result:
    # The env's own space: a user's images have their channels last.
    space = envs.copies(workload.env, 1, "dummy", for_peer=True).observation_space
    space.seed(0)
    observation = (space if size is None else batch_space(space, size)).sample()
    runs = {}
    for name in options.libraries("SB3"):
        call = partial(model(name, workload).predict, observation, deterministic=deterministic)
        runs[name] = paced(repeated(call), options.seconds / 5)
    return beside(rates(runs, 2 * options.rounds - 1), "SB3", 1 if size else 12, "µs")


def _evaluate(env: str, n_envs: int, options: Options) -> Result:
    def evaluate(agent: Any, steps: int) -> int:
        taken = 0
        while taken < steps:
            episodes: Any = evaluate_policy(agent, agent.get_env(), 8, return_episode_rewards=True)
            taken += sum(episodes[1])
        return taken

    workload = Workload("PPO", env, n_envs=n_envs)
    runs = {
        name: paced(partial(evaluate, model(name, workload)), options.seconds / 2)
        for name in options.libraries("SB3")
    }
    return beside(rates(runs, options.rounds), "SB3", 1, "µs a step")
