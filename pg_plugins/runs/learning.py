"""The part of a run that learns. Logging, evaluating and saving are the callback's business."""

from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.ranks import Ranks
from pg_plugins.runs.envs import seed_envs
from pg_plugins.runs.interrupts import StopRequest
from pg_plugins.runs.models import build_model, load_model, make_callbacks
from pg_plugins.runs.origin import Origin
from pg_plugins.runs.settings import Settings
from pg_plugins.sb3.envs.seeds import fitting_seed


def starting_model(
    settings: Settings, env: VecEnv, checkpoint: Path | None, origin: Origin | None, ranks: Ranks
) -> OnPolicyAlgorithm:
    """The model in `checkpoint`, or else a new one, with the weights of any `origin`."""
    seed, more = settings.seed or 0, {"distributed": True} if ranks.size > 1 else {}
    if checkpoint:
        model = load_model(checkpoint, settings, env, **more)
        # The envs start afresh; with the run's own seed they would replay its first episodes.
        env.seed(fitting_seed(seed + model.num_timesteps, env.num_envs))
        return model
    model = build_model(settings, env, **more)
    if origin:
        origin.copy_into(model, settings)
    seed_envs(env, seed)
    return model


def learn(
    model: OnPolicyAlgorithm, settings: Settings, callback: StopCallback, folder: Path | None
) -> None:
    """Train up to the settings' steps. Their own callbacks may write in `folder`, if any."""
    start = model.num_timesteps
    if start < settings.steps:
        others = make_callbacks(settings, folder)
        # Without a reset, SB3 adds the steps so far to the total, and schedules span that.
        model.learn(
            settings.steps - start,
            [callback, *others] if others else callback,
            log_interval=None,  # type: ignore[arg-type]
            reset_num_timesteps=start == 0,
        )
        model.logger.close()


class StopCallback(BaseCallback):
    """Stops at the step after a signal. The model's count leaves out an unfinished rollout."""

    passive = True

    def __init__(self, stop: StopRequest) -> None:
        super().__init__()
        self._stop = stop

    def _on_training_start(self) -> None:
        self._collected_step = self.model.num_timesteps

    def _on_step(self) -> bool:
        return not self._stop.signal_number

    def _on_rollout_end(self) -> None:
        self._collected_step = self.model.num_timesteps

    def _on_training_end(self) -> None:
        self.model.num_timesteps = self._collected_step
