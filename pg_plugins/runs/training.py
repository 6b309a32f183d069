"""A run from start to finish, or from its latest checkpoint."""

import secrets
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from pg_plugins.runs.curve import draw_curve
from pg_plugins.runs.envs import make_env, vectorized
from pg_plugins.runs.evaluation import Score, evaluate
from pg_plugins.runs.folder import RunFolder, default_folder
from pg_plugins.runs.interrupts import Interrupted, StopRequest, deferred_signals
from pg_plugins.runs.log import RunLog
from pg_plugins.runs.models import build_model, completed, load_model
from pg_plugins.runs.recorder import Recorder
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.yaml_data import dump_yaml
from pg_plugins.sb3.checkpoints.files import writing


def train(settings: Settings, out: Path | None = None) -> tuple[RunFolder, Score]:
    """Train in `out`, resuming the run there if it was stopped, and score the model."""
    with closing(vectorized([make_env(settings) for _ in range(settings.n_envs)])) as env:
        settings = completed(settings, env.observation_space)

        def differences(saved: Settings) -> list[str]:
            return completed(saved, env.observation_space).differences(_seeded(settings, saved))

        claim = (
            RunFolder(out).claimed(differences) if out else default_folder(settings, differences)
        )
        with claim as folder:
            settings = _seeded(settings, folder.saved_settings())
            model = _starting_model(folder, settings, env)
            with deferred_signals() as stop:
                _learn(model, folder, settings, stop)
            if stop.signal_number:
                raise Interrupted(_what_is_kept(folder, model.num_timesteps), stop.signal_number)
            score = evaluate(folder.model, settings)
            with writing(folder.result) as file:
                file.write(dump_yaml({"steps": model.num_timesteps} | asdict(score)).encode())
    return folder, score


def _seeded(settings: Settings, saved: Settings | None) -> Settings:
    if settings.seed is not None:
        return settings
    return replace(settings, seed=saved.seed if saved else secrets.randbelow(2**31))


def _starting_model(folder: RunFolder, settings: Settings, env: VecEnv) -> OnPolicyAlgorithm:
    if not folder.model.exists():
        return build_model(settings, env)
    model = load_model(folder.model, settings, env)
    # The envs start afresh; with the run's own seed they would replay its first episodes.
    env.seed((settings.seed or 0) + model.num_timesteps)
    print(f"Resuming from step {model.num_timesteps:,} in {folder.path}", file=sys.stderr)
    return model


def _learn(
    model: OnPolicyAlgorithm, folder: RunFolder, settings: Settings, stop: StopRequest
) -> None:
    start = model.num_timesteps
    log = RunLog(folder.log, start)
    title = f"{type(model).__name__} on {settings.env}"
    bar = tqdm(
        desc=title,
        total=settings.steps,
        initial=min(start, settings.steps),
        unit=" steps",
        unit_scale=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    )
    try:
        if start < settings.steps:
            # Without a reset, SB3 adds the steps so far to the total, so schedules carry on.
            model.learn(
                settings.steps - start,
                Recorder(folder, settings, log, bar, stop),
                log_interval=None,  # type: ignore[arg-type]
                reset_num_timesteps=start == 0,
            )
            model.logger.close()
    finally:
        bar.close()
        if folder.model.exists():
            log.save()
            draw_curve(folder.curve, log.returns(), f"{title}, seed {settings.seed}")


def _what_is_kept(folder: RunFolder, step: int) -> str:
    if not step:
        return "no update had finished, so there is nothing to save"
    return f"saved step {step:,} in {folder.model}. The same command resumes the run."
