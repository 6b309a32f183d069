"""Time and peak memory at the usual size and at ten times that, each in a fresh process."""

import time
from dataclasses import replace
from functools import partial

from benchmarks import envs
from benchmarks.cases import US, Cases, Options, Result
from benchmarks.contenders import model
from benchmarks.machine import in_fresh_process
from benchmarks.workloads import Workload

_LINEAR = 12  # ten times, and a fifth more for noise
_ONCE = 1.5  # frames held twice would give 2, and as floats 4

_FLAT = Workload("PPO", partial(envs.flat, 256))
_ONE_EPOCH = {"n_steps": 32, "n_epochs": 1}
_IMAGES = Workload("PPO", envs.pixels, settings=_ONE_EPOCH, n_envs=8, policy="CnnPolicy")


def _whole_rollouts(algorithm: str, **settings: int) -> tuple[Workload, ...]:
    images = replace(_IMAGES, algorithm=algorithm)
    return tuple(replace(images, settings=settings | {"n_steps": n}) for n in (40, 400))


_PAIRS = {
    "rollout length": (_FLAT, replace(_FLAT, settings={"n_steps": 20_480})),
    "number of envs": (_FLAT, replace(_FLAT, n_envs=10)),
    "observation size": (_FLAT, replace(_FLAT, env=partial(envs.flat, 2560))),
    "image rollout": (_IMAGES, replace(_IMAGES, settings=_ONE_EPOCH | {"n_steps": 320})),
    "image rollout of A2C": _whole_rollouts("A2C"),
    "image rollout of TRPO": _whole_rollouts("TRPO", cg_max_steps=2, n_critic_updates=1),
}


def cases(options: Options) -> Cases:
    return {f"scaling: {name}": partial(measure, *pair, options) for name, pair in _PAIRS.items()}


def measure(usual: Workload, tenfold: Workload, options: Options) -> Result:
    cells, figures = {}, {}
    for name in options.libraries("SB3"):
        runs = [in_fresh_process(second_rollout, name, workload) for workload in (usual, tenfold)]
        seconds, sizes = zip(*(run["value"] for run in runs), strict=True)
        peaks = [run["peak_mb"] for run in runs]
        # A difference, so that imports, weights and minibatches cancel.
        held = (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])
        figures[name] = {"seconds": seconds, "peak_mb": peaks, "rollout_mb": sizes, "held": held}
        cells[f"{name}, s"] = f"{seconds[0]:.2f} to {seconds[1]:.2f}"
        cells[f"{name}, peak MB"] = f"{peaks[0]:.0f} to {peaks[1]:.0f}"
        cells[f"{name}, MB per added MB of observations"] = f"{held:.2f}"

    ours = figures[US]
    met = all(ours[key][1] <= _LINEAR * ours[key][0] for key in ("seconds", "peak_mb"))
    target = f"at most {_LINEAR}x"
    if usual.policy == "CnnPolicy":
        met, target = met and ours["held"] < _ONCE, f"{target}, and under {_ONCE} MB per MB"
    return Result(cells, figures, target, met)


def second_rollout(library: str, workload: Workload) -> tuple[float, float]:
    """The seconds of a rollout and its update, once warm, and the MB of its observations."""
    agent = model(library, workload).learn(1)
    start = time.perf_counter()
    steps = agent.learn(1).num_timesteps
    return time.perf_counter() - start, steps * agent.observation_space.sample().nbytes / 1e6
