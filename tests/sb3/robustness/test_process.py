"""The process is left as it was found, and its memory does not grow."""

import gc
import tracemalloc
import weakref

import numpy as np

from tests.sb3.checkpoints.models import output
from tests.sb3.robustness.models import NAMES, ROLLOUT, every_algorithm, tiny

SETTINGS_AROUND_A_RUN = """
import json, multiprocessing, torch
from threadpoolctl import threadpool_info

def settings():
    return {
        "validation": torch.distributions.Distribution._validate_args,
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        **{pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
    }

torch.set_num_threads(2)
before = settings()
from pg_plugins import PPO
imported = settings()
PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1).learn(64)
print(json.dumps([before, imported, settings()]))
"""


def test_importing_and_training_change_no_global_setting():
    before, imported, trained = output(SETTINGS_AROUND_A_RUN)
    assert before["validation"]
    assert imported.items() >= before.items()
    assert trained.items() >= before.items()


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def array_bytes():
    traces = tracemalloc.take_snapshot().traces
    return sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)


@every_algorithm
def test_a_long_run_keeps_nothing(name):
    model = tiny(name, stats_window_size=2, normalize_observations=True, normalize_rewards=True)
    model.learn(3 * ROLLOUT)
    tracemalloc.start()
    try:
        held = []
        for updates in (2, 20):
            model.learn(updates * ROLLOUT, reset_num_timesteps=False)
            held.append((live_objects(), array_bytes()))
    finally:
        tracemalloc.stop()
    objects, size = np.subtract(held[1], held[0])
    assert objects < 20  # Less than one for each update,
    assert size < 20 * ROLLOUT  # and less than a byte for each step.


def test_trained_models_are_freed():
    def used(name):
        model = tiny(name, normalize_observations=True).learn(ROLLOUT)
        model.predict(model.observation_space.sample())
        parts = model, model.env, model.policy, model.loss_module, model.advantage_module
        return [weakref.ref(part) for part in (*parts, model.policy.log_std)]

    references = [reference for name in NAMES for reference in used(name)]
    before = live_objects()
    assert not [reference() for reference in references if reference() is not None]
    for name in NAMES:
        used(name)
    assert live_objects() - before < 30


def test_hundreds_of_models_leave_nothing():
    def build(times):
        for name in times * NAMES:
            tiny(name, normalize_observations=True)
        return live_objects()

    before = build(1)
    assert build(34) - before < 100
