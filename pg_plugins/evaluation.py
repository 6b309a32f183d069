"""Stable-Baselines3's evaluation helpers, for every model: they pass on both masks and memory."""

from typing import Any

from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from pg_plugins.sb3.masks import masks_of, require_masks


def evaluate_policy(model: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """SB3's, with the same arguments. A model with `use_masking` is given the env's masks."""
    vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    return evaluation.evaluate_policy(_masked(model, vec_env), vec_env, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    """SB3's, with the same arguments. A model with `use_masking` is given the env's masks."""

    def _on_step(self) -> bool:
        model, due = self.model, self.eval_freq > 0 and self.n_calls % self.eval_freq == 0
        self.model = _masked(model, self.eval_env) if due else model
        try:
            return super()._on_step()
        finally:
            self.model = model


def _masked(model: Any, env: Any) -> Any:
    return _MaskedModel(model, env) if getattr(model, "use_masking", False) else model


class _MaskedModel:
    """A model whose `predict` fetches the masks from an env."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        require_masks(env)
        self._model, self._env = model, env

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        masks = masks_of(self._env, self._model._mask_format)
        return self._model.predict(*args, action_masks=masks, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
