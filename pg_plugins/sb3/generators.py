"""Gives a model random numbers of its own, so that nothing else in the process alters its run."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import set_random_seed

States = dict[str, Any]
_AS_THEY_ARE = nullcontext()


class Generators:
    """While a seeded model learns, the global generators hold its own states.

    So sampling, shuffling, dropout and an env that uses `np.random` all draw from the streams
    that they would in Stable-Baselines3 with that seed, and a checkpoint holds them all.

    Attributes:
        states: None for a model that was never given a seed, which draws from the global ones.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._are_in_use = device, False
        self._seed: int | None = None
        self.states: States | None = None
        self._marked: States | None = None

    def adopt_global_states(self, seed: int | None) -> None:
        """Go on from where the global generators are now. `seed` is the model's attribute."""
        self._seed = seed
        self.states = self._read()

    def resume(self, saved: States | None, seed: int | None) -> bool:
        """Go on from saved states, unless the seed is a new one. Returns whether it does."""
        # Format 1 also holds states for a model without a seed. Those lack the key "seeded".
        if saved and saved.get("seeded", saved["seed"] is not None) and saved["seed"] == seed:
            # A file from another kind of device has no state for this one's generator.
            self.states = self._read() | saved
            return True
        self.states = None if seed is None else self._read()
        return False

    def branch(self, number: int) -> int:
        """Leave for a stream that the present one and `number` decide. Returns a spare seed."""
        self.states = self.states or self._read()
        with self.in_use(self._seed):
            here = int(torch.randint(2**62, (), device="cpu"))
            seed, spare = np.random.SeedSequence([here, number]).generate_state(2).tolist()
            set_random_seed(seed)
        return spare

    def to_save(self) -> States | None:
        return (self._marked or self._read()) if self._are_in_use else self.states

    def in_use(self, seed: int | None) -> AbstractContextManager[None]:
        """In this block, the global generators hold the model's states."""
        self._seed = seed
        return _AS_THEY_ARE if self._are_in_use or not self.states else self._swapped(self.states)

    @contextmanager
    def saving_from_here(self) -> Iterator[None]:
        """A save in this block holds the states at its start, as a resumed run will repeat it."""
        self._marked = self._read()
        try:
            yield
        finally:
            self._marked = None

    @contextmanager
    def _swapped(self, states: States) -> Iterator[None]:
        outside = self._read()
        self._write(states)
        self._are_in_use = True
        try:
            yield
        finally:
            self._are_in_use, self.states = False, self._read()
            self._write(outside)

    def _read(self) -> States:
        states = {
            "seed": self._seed,
            "seeded": True,
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "cpu": torch.get_rng_state().numpy(),
        }
        if accelerator := self._accelerator():
            states[self._device.type] = accelerator.get_rng_state(self._device).numpy()
        return states

    def _write(self, states: States) -> None:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        # Every generator takes its state from the CPU, which may not be the default device.
        torch.set_rng_state(torch.tensor(states["cpu"], device="cpu"))
        if (accelerator := self._accelerator()) and self._device.type in states:
            state = torch.tensor(states[self._device.type], device="cpu")
            accelerator.set_rng_state(state, self._device)

    def _accelerator(self) -> Any:
        """The module of the model's device, such as `torch.cuda`, if it has its own generator."""
        module = getattr(torch, self._device.type, None)
        return module if self._device.type != "cpu" and hasattr(module, "get_rng_state") else None
