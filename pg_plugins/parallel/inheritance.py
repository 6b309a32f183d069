"""What a worker takes over from its parent: registered envs, and seeds for global generators."""

import pickle
import random
import sys
import warnings
import zlib
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np


def registered_envs() -> list[bytes]:
    """Gymnasium's registry, for a spawned worker. An entry that cannot travel is left out."""
    specs = []
    for spec in gym.registry.values():
        with suppress(Exception):
            specs.append(cloudpickle.dumps(spec))
    return specs


def register_envs(specs: list[bytes]) -> None:
    # A package such as ALE registers its envs once more when the worker imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in specs:
        with suppress(Exception):
            spec = pickle.loads(pickled)
            gym.registry[spec.id] = spec


def generator_digests() -> list[int]:
    """A number for the state of each of Python's, NumPy's and torch's generator. None draws."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False)
    return [*map(_digest, states), _digest(torch and torch.get_rng_state().numpy())]


def seed_generators(sources: list[int], row: int) -> None:
    """Seed those three generators, in a way that differs for the block that starts at each row."""
    python, numpy, for_torch = (
        int(np.random.SeedSequence([int(source), row, index]).generate_state(1)[0])
        for index, source in enumerate(sources)
    )
    random.seed(python)
    np.random.seed(numpy)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)


def _digest(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))
