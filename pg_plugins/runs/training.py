"""A run from start to finish, or from its latest checkpoint."""

import secrets
import sys
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from pg_plugins.runs.callback import RunCallback
from pg_plugins.runs.curve import draw_curve
from pg_plugins.runs.envs import make_env, make_envs, seed_envs
from pg_plugins.runs.evaluation import Score, evaluate
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder, default_folder
from pg_plugins.runs.interrupts import Interrupted, StopRequest, deferred_signals
from pg_plugins.runs.log import RunLog
from pg_plugins.runs.models import build_model, completed, load_model
from pg_plugins.runs.settings import Settings, read_config
from pg_plugins.sb3.envs.seeds import SEED_LIMIT, fitting_seed


@dataclass(frozen=True)
class PresetRequest:
    """The settings that the user gave, when a preset supplies the others."""

    given: dict[str, Any]
    note: str  # Shown when a run starts.

    @property
    def command(self) -> dict[str, Any]:
        """The settings that identify a run to resume. The seed is compared separately."""
        return {key: value for key, value in self.given.items() if key not in ("seed", "device")}


def train(
    settings: Settings, out: Path | None = None, request: PresetRequest | None = None
) -> tuple[RunFolder, Score]:
    """Train in `out`, resuming the run there if it was stopped, and score the model."""
    with closing(make_env(settings)) as sample:
        observations = sample.observation_space

    def wanted(folder: RunFolder, saved: Settings | None) -> Settings:
        own = _as_started(settings, saved, folder, request) if saved and request else settings
        return completed(_seeded(own, saved), observations)

    def differences(folder: RunFolder, saved: Settings) -> list[str]:
        return completed(saved, observations).differences(wanted(folder, saved))

    claim = RunFolder(out).claimed(differences) if out else default_folder(settings, differences)
    with claim as folder:
        run = wanted(folder, folder.saved_settings())
        if request and not folder.settings.exists():
            print(request.note, file=sys.stderr)
        with closing(make_envs(run)) as env:
            model = _starting_model(folder, run, env)
            with deferred_signals() as stop:
                _learn(model, folder, run, request.command if request else None, stop)
        if stop.signal_number:
            raise Interrupted(_what_is_kept(folder, model.num_timesteps), stop.signal_number)
        score = evaluate(folder.model, run)
        write_file(folder.result, {"steps": model.num_timesteps} | asdict(score))
    return folder, score


def _as_started(
    settings: Settings, saved: Settings, folder: RunFolder, request: PresetRequest
) -> Settings:
    """The saved settings if this same command started the run, even if its preset changed."""
    if not folder.command.exists() or read_config(folder.command) != request.command:
        return settings
    device = {"device": settings.arguments.get("device", "auto")}
    return replace(saved, seed=settings.seed, arguments=saved.arguments | device)


def _seeded(settings: Settings, saved: Settings | None) -> Settings:
    if settings.seed is not None:
        return settings
    return replace(settings, seed=saved.seed if saved else secrets.randbelow(SEED_LIMIT))


def _starting_model(folder: RunFolder, settings: Settings, env: VecEnv) -> OnPolicyAlgorithm:
    seed = settings.seed or 0
    if not folder.model.exists():
        model = build_model(settings, env)
        seed_envs(env, seed)
        return model
    model = load_model(folder.model, settings, env)
    # The envs start afresh; with the run's own seed they would replay its first episodes.
    env.seed(fitting_seed(seed + model.num_timesteps, env.num_envs))
    print(f"Resuming from step {model.num_timesteps:,} in {folder.path}", file=sys.stderr)
    return model


def _learn(
    model: OnPolicyAlgorithm,
    folder: RunFolder,
    settings: Settings,
    command: dict[str, Any] | None,
    stop: StopRequest,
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
                RunCallback(folder, settings, command, log, bar, stop),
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
