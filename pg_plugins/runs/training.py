"""A run in its folder, from the start or from its latest checkpoint to its result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pg_plugins.functional.errors import NotFinite
from pg_plugins.runs import tracking
from pg_plugins.runs.best import Evaluations
from pg_plugins.runs.callback import RunCallback
from pg_plugins.runs.curve import draw_curve
from pg_plugins.runs.diagnosis import diagnose
from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.evaluation import Score, evaluate
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import Interrupted, StopRequest, deferred_signals
from pg_plugins.runs.learning import learn, starting_model
from pg_plugins.runs.log import RETURN, RunLog
from pg_plugins.runs.progress import Progress, progress_bar, steps_at_end
from pg_plugins.runs.request import Claim, Request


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


def train(request: Request, out: Path | None = None, progress: Progress | None = None) -> Outcome:
    """Train in `out`, resuming or extending the run there, and score its models.

    If `progress` is given, it takes the place of the progress bar and of the notes.
    """
    tracking.prepare(request.track)
    with request.claimed(out) as claim, ExitStack() as until_scored:
        folder, settings = claim.folder, claim.settings
        checkpoint = folder.model if folder.model.exists() else None
        with closing(make_envs(settings)) as env:
            model = starting_model(settings, env, checkpoint, claim.origin)
            records = _Records(claim, model)
            if progress is None and (note := claim.note(model.num_timesteps)):
                print(note, file=sys.stderr)
            until_scored.enter_context(records.trackers.opened(request.track, folder, settings))
            with deferred_signals() as stop, records.kept(stop, progress) as callback:
                learn(model, settings, stop, [callback])
        if stop.signal_number:
            raise Interrupted(_what_is_kept(folder, model.num_timesteps), stop.signal_number)
        return records.finish()


class _Records:
    """All that a run writes and sends about a model, which is trained elsewhere."""

    def __init__(self, claim: Claim, model: Any) -> None:
        self._claim, self._folder, self._settings = claim, claim.folder, claim.settings
        self._model, self._start = model, model.num_timesteps
        self._title = f"{type(model).__name__} on {self._settings.env}"
        claim.check_steps(self._start)
        self._log = RunLog(self._folder.log, self._start)
        self._evaluations = Evaluations(self._folder, self._settings, self._start)
        self._evaluations.is_on = claim.request.evaluates
        self.trackers = tracking.Trackers()

    @contextmanager
    def kept(self, stop: StopRequest, progress: Progress | None) -> Iterator[RunCallback]:
        """The callback that keeps the folder while the model learns in this block."""
        folder, log, evaluations = self._folder, self._log, self._evaluations
        end = steps_at_end(self._model, self._settings.steps)
        bar = nullcontext(progress) if progress else progress_bar(self._title, self._start, end)
        evaluations.stop = stop
        record_start = partial(self._claim.record, self._start)
        try:
            with closing(evaluations), bar as show:
                evaluations.keep_best(self._start)
                evaluations.add_unlisted_best(log.seconds_at)
                if self._claim.passes_an_end(self._start):  # It may never have been evaluated.
                    self._evaluate_checkpoint()
                log.start_clock()
                total = self._settings.steps
                yield RunCallback(
                    folder, total, record_start, log, evaluations, self.trackers, show
                )
        except NotFinite:
            for line in self._diagnosis(solved=False):
                print(line, file=sys.stderr)
            raise
        finally:
            if folder.model.exists() and not folder.result.exists():
                log.save()
                self._draw_curve()

    def finish(self) -> Outcome:
        """Score the last model and the best one on fresh episodes, and mark the run finished."""
        folder, steps = self._folder, self._model.num_timesteps
        with closing(self._evaluations):
            self._evaluate_checkpoint()
        self._draw_curve()
        score = evaluate(folder.model, self._settings)
        best_steps, best = self._evaluations.best_step, None
        if best_steps is not None and folder.best_model.exists():
            best = score if best_steps == steps else evaluate(folder.best_model, self._settings)
        goal = self._claim.request.goal
        diagnosis = self._diagnosis(None if goal is None else score.mean_return >= goal)
        outcome = Outcome(folder, steps, score, best_steps, best, diagnosis)
        self.trackers.send({"result": outcome.to_data()}, steps)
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
            self.trackers.evaluated(step, mean)

    def _draw_curve(self) -> None:
        title = f"{self._title}, seed {self._settings.seed}"
        draw_curve(self._folder.curve, self._log.column(RETURN), self._evaluations.returns, title)

    def _diagnosis(self, solved: bool | None) -> list[str]:
        return diagnose(self._log, self._settings, self._model.action_space, solved)


def _what_is_kept(folder: RunFolder, step: int) -> str:
    if not step:
        return "no update had finished, so there is nothing to save"
    return f"saved step {step:,} in {folder.model}. The same command resumes the run."
