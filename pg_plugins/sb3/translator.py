"""Translates between an env's own spaces and the plain ones that Stable-Baselines3 takes."""

from gymnasium import Space, spaces
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.sb3.envs.codec import SpaceCodec, sb3_takes_actions, sb3_takes_observations
from pg_plugins.sb3.envs.plain import PlainVecEnv

Spaces = tuple[Space, Space]  # of observations and of actions


class Translator:
    """A model's `env` and `predict` speak the env's spaces. Its policy and buffer have plain ones.

    Args:
        own: The env's spaces, or None if they are the plain ones.
    """

    def __init__(self, own: Spaces | None, plain: Spaces) -> None:
        self._spaces, self.codec = own or plain, SpaceCodec(*own) if own else None
        self._view: PlainVecEnv | None = None

    def to_own(self, env: VecEnv) -> VecEnv:
        """The env without any plain view around it. Raises if its spaces are not the model's."""
        own = env.venv if isinstance(env, PlainVecEnv) else env
        if own is not env or self.codec:
            check_for_correct_spaces(own, *self._spaces)
        return own

    def to_plain(self, env: VecEnv) -> VecEnv:
        if self.codec is None or isinstance(env, PlainVecEnv):
            return env
        if self._view is None or self._view.venv is not env:
            self._view = PlainVecEnv(env)
        return self._view

    def features(self) -> list[str]:
        """What would make stock Stable-Baselines3 predict something else from the model."""
        observations, actions = self._spaces
        same_actions = sb3_takes_actions(actions) or isinstance(actions, spaces.Box)
        same = {"observations": sb3_takes_observations(observations), "actions": same_actions}
        return [f"translated {name}" for name in same if self.codec and not same[name]]
