"""A run in its folder, from the start or from its latest checkpoint to its result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from pg_plugins.functional.errors import NotFinite
from pg_plugins.ranks import ALONE, Ranks, is_launched, join
from pg_plugins.runs import tracking
from pg_plugins.runs.best import Evaluations
from pg_plugins.runs.callback import RunCallback
from pg_plugins.runs.curve import draw_curve
from pg_plugins.runs.diagnosis import diagnose
from pg_plugins.runs.env_workers import safe_workers, suggest_workers
from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.evaluation import Score, evaluate
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import Interrupted, StopRequest, deferred_signals
from pg_plugins.runs.learning import StopCallback, learn, starting_model
from pg_plugins.runs.log import RETURN, RunLog
from pg_plugins.runs.progress import Progress, progress_bar, steps_at_end
from pg_plugins.runs.request import Claim, Request
from pg_plugins.runs.settings import Settings


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    steps: int
    score: Score
    best_steps: int | None
    best_score: Score | None  # None if the run was never evaluated.
    diagnosis: list[str]

    def to_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"steps": self.steps} | asdict(self.score)
        if self.best_score:
            data["best"] = {"steps": self.best_steps} | asdict(self.best_score)
        return data


def train(
    request: Request, out: Path | None = None, progress: Progress | None = None
) -> Outcome | None:
    """Train in `out`, resuming or extending the run there, and score its models.

    If `progress` is given, it takes the place of the progress bar and of the notes. Under torchrun,
    rank 0 does all this. The other ranks only learn, and return None.
    """
    ranks = join() if is_launched() else ALONE
    if ranks.rank:
        _follow(request, ranks)
        return None
    with ExitStack() as stack:
        tracking.prepare(request.track)
        claim = stack.enter_context(request.claimed(out))
        folder, settings = claim.folder, claim.settings
        checkpoint = folder.model if folder.model.exists() else None
        ranks.broadcast((settings, checkpoint))
        with _started(request, settings, checkpoint, claim, ranks) as (model, stop):
            if progress is None and (note := claim.note(model.num_timesteps)):
                print(note, file=sys.stderr)
            records = stack.enter_context(_Records(claim, model).opened())
            with records.callback(stop, progress, ranks) as callback:
                learn(model, settings, callback, folder.path)
                signal_number = max(ranks.gather(stop.signal_number))
        if signal_number := signal_number or stop.signal_number:
            raise Interrupted(_what_is_kept(folder, model.num_timesteps), signal_number)
        return records.finish()


def _follow(request: Request, ranks: Ranks) -> None:
    """The part of a rank other than the first, from which it gets the settings and the weights."""
    start: Any = ranks.broadcast(None)
    settings, checkpoint = start
    with _started(request, settings, checkpoint, None, ranks) as (model, stop):
        learn(model, settings, StopCallback(stop), None)
        ranks.gather(stop.signal_number)


@contextmanager
def _started(
    request: Request, settings: Settings, checkpoint: Path | None, claim: Claim | None, ranks: Ranks
) -> Iterator[tuple[Any, StopRequest]]:
    """The model on its envs. Signals are deferred first, so that the envs' workers outlast one."""
    folder, origin = (claim.folder.path, claim.origin) if claim else (None, None)
    workers = request.env_workers or (safe_workers(settings) if ranks.size == 1 else 1)
    with (
        deferred_signals() as stop,
        closing(make_envs(settings, folder=folder, workers=workers or 1)) as env,
    ):
        model = starting_model(settings, env, checkpoint, origin, ranks)
        if workers is None:
            suggest_workers(model)
        yield model, stop


class _Records:
    """All that a run writes and sends about its model, which learns without knowing of this."""

    def __init__(self, claim: Claim, model: Any) -> None:
        self._claim, self._folder, self._settings = claim, claim.folder, claim.settings
        self._model, self._start = model, model.num_timesteps
        self._title = f"{type(model).__name__} on {self._settings.env}"
        claim.check_steps(self._start)
        self._log = RunLog(self._folder.log, self._start)
        is_on = claim.request.evaluates
        self._evaluations = Evaluations(self._folder, self._settings, self._start, is_on)
        self._trackers = tracking.Trackers()

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Make sure of the best model so far. If the block fails, save the log and the curve."""
        folder, evaluations, names = self._folder, self._evaluations, self._claim.request.track
        with closing(evaluations), self._trackers.opened(names, folder, self._settings):
            evaluations.keep_best(self._start)
            evaluations.add_unlisted_best(self._log.seconds_at)
            if self._claim.passes_an_end(self._start):  # It may never have been evaluated.
                self._evaluate_checkpoint()
            try:
                yield self
            except BaseException as error:
                if isinstance(error, NotFinite):
                    sys.stderr.writelines(f"{line}\n" for line in self._diagnosis(solved=False))
                if folder.model.exists() and not folder.result.exists():
                    self._log.save()
                    self._draw_curve()
                raise

    @contextmanager
    def callback(
        self, stop: StopRequest, progress: Progress | None, ranks: Ranks
    ) -> Iterator[RunCallback]:
        total, record_start = self._settings.steps, partial(self._claim.record, self._start)
        end = steps_at_end(self._model, total, ranks.size)
        bar = nullcontext(progress) if progress else progress_bar(self._title, self._start, end)
        with bar as show:
            records = self._log, self._evaluations, self._trackers
            yield RunCallback(self._folder, total, record_start, *records, show, stop)

    def finish(self) -> Outcome:
        """Score the last model and the best one on fresh episodes, and mark the run finished."""
        folder, steps = self._folder, self._model.num_timesteps
        if steps == self._start and (not steps or folder.result.exists()):
            raise ValueError("a callback stopped the run before its first update")
        self._evaluate_checkpoint()
        self._evaluations.close()
        self._draw_curve()
        score = evaluate(folder.model, self._settings)
        best_steps, best = self._evaluations.best_step, None
        if best_steps is not None and folder.best_model.exists():
            best = score if best_steps == steps else evaluate(folder.best_model, self._settings)
        goal = self._claim.request.goal
        solved = None if goal is None else score.mean_return >= goal - 0.1 * abs(goal)
        diagnosis = self._diagnosis(solved)
        outcome = Outcome(folder, steps, score, best_steps, best, diagnosis)
        self._trackers.send({"result": outcome.to_data()}, steps)
        if steps == self._start:  # There was nothing left to train, so nothing has recorded it.
            self._claim.record(steps)
        write_file(folder.result, outcome.to_data())
        return outcome

    def _evaluate_checkpoint(self) -> None:
        """Evaluate the model, which must be the one in model.zip."""
        step = self._model.num_timesteps
        if (mean := self._evaluations.add(self._model, self._log.seconds_at(step))) is not None:
            self._evaluations.save()
            self._evaluations.keep_best(step)
            self._trackers.evaluated(step, mean)

    def _draw_curve(self) -> None:
        title = f"{self._title}, seed {self._settings.seed}"
        draw_curve(self._folder.curve, self._log.column(RETURN), self._evaluations.returns, title)

    def _diagnosis(self, solved: bool | None) -> list[str]:
        return diagnose(self._log, self._settings, self._model.action_space, solved)


def _what_is_kept(folder: RunFolder, step: int) -> str:
    if not step:
        return "no update had finished, so there is nothing to save"
    return f"saved step {step:,} in {folder.model}. The same command resumes the run."
