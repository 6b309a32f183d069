"""The first call of each kind, in a fresh process that has finished its imports."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.cases import US, Cases, Options, Result, cell
from benchmarks.contenders import algorithm, model
from benchmarks.machine import in_fresh_process
from benchmarks.workloads import CARTPOLE, Workload

CALLS = ("build", "save", "load", "first predict", "learn(2048)")
_SLACK = 0.3  # seconds
_WORKLOAD = Workload("PPO", CARTPOLE)


def cases(options: Options) -> Cases:
    return {f"startup: {call}": partial(_measure, call, options) for call in CALLS}


def _measure(call: str, options: Options) -> Result:
    samples: dict[str, list[float]] = {name: [] for name in options.libraries("SB3")}
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.zip") for name in samples}
        if call == "load":
            for name, path in paths.items():
                model(name, _WORKLOAD).learn(1).save(path)
        for _ in range(options.rounds):
            for name, path in paths.items():
                samples[name].append(in_fresh_process(first_call, name, call, path)["value"])
    seconds = {name: statistics.median(values) for name, values in samples.items()}
    extra = seconds[US] - seconds["SB3"] if "SB3" in seconds else None
    cells = {f"{name}, s": f"{value:.3f}" for name, value in seconds.items()}
    cells["Difference, s"] = cell(extra, "{:+.3f}")
    met = None if extra is None else extra <= _SLACK
    return Result(cells, {"seconds": seconds}, f"at most +{_SLACK} s", met)


def first_call(library: str, call: str, path: Path) -> float:
    """Its seconds. A call on a model is timed without the building of that model."""
    kind = algorithm(library, _WORKLOAD.algorithm)
    if call == "build":
        run = partial(model, library, _WORKLOAD)
    elif call == "load":
        run = partial(kind.load, path, device="cpu")
    else:
        agent = model(library, _WORKLOAD)
        run = {
            "save": partial(agent.save, path),
            "first predict": partial(agent.predict, agent.observation_space.sample()),
            "learn(2048)": partial(agent.learn, 2048),
        }[call]
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
