"""Stable-Baselines3's evaluation helpers, for every model: they pass on both masks and memory."""

from typing import Any

from stable_baselines3.common import callbacks, evaluation

from pg_plugins._torch import COMPILED_CHILD
from pg_plugins.sb3.envs import as_vec_env
from pg_plugins.sb3.envs.quick_step import quicken_step
from pg_plugins.sb3.policies.context import takes_masks
from pg_plugins.sb3.policies.masks import MaskFormat, masks_of, require_masks


def evaluate_policy(
    model: Any, env: Any, *args: Any, use_masking: bool = True, **kwargs: Any
) -> Any:
    """SB3's, for any supported env. A model or policy that takes masks is given the env's."""
    env = as_vec_env(env)
    model = EvaluatedModel(model, env, use_masking)
    return evaluation.evaluate_policy(model, env, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    """SB3's, for any supported env. A model that takes masks is given the env's."""

    def __init__(self, eval_env: Any, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(as_vec_env(eval_env), *args, **kwargs)
        self.use_masking = use_masking

    def _on_step(self) -> bool:
        model: Any = self.model
        due = self.eval_freq > 0 and self.n_calls % self.eval_freq == 0
        self.model = EvaluatedModel(model, self.eval_env, self.use_masking) if due else model  # type: ignore[assignment]
        try:
            return super()._on_step()
        finally:
            self.model = model


class EvaluatedModel:
    """Wraps a model so that `predict` gets action masks and episode starts from the env."""

    def __init__(self, model: Any, env: Any, use_masking: bool) -> None:
        self._model, self._env, self._format = model, env, None
        if hasattr(model, "trace"):
            quicken_step(env, model.trace)
        policy = getattr(model, "policy", model)
        if use_masking and takes_masks(getattr(policy, COMPILED_CHILD, policy)):
            require_masks(env)
            self._format = MaskFormat(env.action_space)

    def predict(self, observation: Any, *, episode_start: Any, **kwargs: Any) -> Any:
        if self._format is not None:
            kwargs["action_masks"] = masks_of(self._env, self._format)
        # An env that spends a step on its reset starts the episode one step after the last ended.
        if (late := getattr(self._env.unwrapped, "reset_steps", None)) is not None:
            episode_start = episode_start | late
        return self._model.predict(observation, episode_start=episode_start, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
