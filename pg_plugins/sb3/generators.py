"""Gives a model random numbers of its own, so that nothing else in the process alters its run."""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

_AS_THEY_ARE = nullcontext()


class OwnGenerators(BaseAlgorithm):
    """While a seeded model learns, the global generators hold its own states.

    So sampling, shuffling, dropout and an env that uses `np.random` all draw from the streams
    that they would in Stable-Baselines3 with that seed, and a checkpoint holds them all.
    A model that was never given a seed has no states of its own, before or after `load`.
    """

    _generator_states: dict[str, Any] | None = None
    _drawing = False
    _marked: dict[str, Any] | None = None

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._generator_states = self._read_generators()

    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does. If anything fails, the file that was at `path` stays whole."""
        kept = self._generator_states
        if self._drawing:
            self._generator_states = self._marked or self._read_generators()
        try:
            super().save(path, exclude, include)
        finally:
            self._generator_states = kept

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_drawing", "_marked"]

    @contextmanager
    def _saving_from_here(self) -> Iterator[None]:
        """A save in this block holds the states at its start: a resumed run will repeat it."""
        self._marked = self._read_generators()
        try:
            yield
        finally:
            self._marked = None

    @contextmanager
    def _seeding(self) -> Iterator[None]:
        """Surrounds building the model. Loaded states outlast it, unless the seed is a new one."""
        loaded = None if hasattr(self, "policy") else self._generator_states
        yield
        # Some files hold states for a model without a seed. Those lack the key "seeded".
        seeded = loaded is not None and loaded.get("seeded", loaded["seed"] is not None)
        if loaded is not None and seeded and self.seed == loaded["seed"]:
            # A file from another kind of device has no state for this one's generator.
            self._generator_states = self._read_generators() | loaded
            if self.env is not None and self._last_obs is not None:
                self.env.unwrapped._reset_seeds()  # The env goes on too.
        else:
            self._generator_states = None if self.seed is None else self._read_generators()

    def _own_generators(self) -> AbstractContextManager[None]:
        if self._drawing or self._generator_states is None:
            return _AS_THEY_ARE
        return self._swapped(self._generator_states)

    @contextmanager
    def _swapped(self, states: dict[str, Any]) -> Iterator[None]:
        outside = self._read_generators()
        self._write_generators(states)
        self._drawing = True
        try:
            yield
        finally:
            self._drawing = False
            self._generator_states = self._read_generators()
            self._write_generators(outside)

    def _read_generators(self) -> dict[str, Any]:
        states = {
            "seed": self.seed,
            "seeded": True,  # `set_random_seed` leaves the attribute `seed` as it is.
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "cpu": torch.get_rng_state().numpy(),
        }
        if accelerator := self._accelerator():
            states[self.device.type] = accelerator.get_rng_state(self.device).numpy()
        return states

    def _write_generators(self, states: dict[str, Any]) -> None:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        # Every generator takes its state from the CPU, which may not be the default device.
        torch.set_rng_state(torch.tensor(states["cpu"], device="cpu"))
        if (accelerator := self._accelerator()) and self.device.type in states:
            state = torch.tensor(states[self.device.type], device="cpu")
            accelerator.set_rng_state(state, self.device)

    def _accelerator(self) -> Any:
        """The module of the model's device, such as `torch.cuda`, if it has its own generator."""
        module = getattr(torch, self.device.type, None)
        return module if self.device.type != "cpu" and hasattr(module, "get_rng_state") else None
