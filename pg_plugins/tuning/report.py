"""The report of a study."""

import optuna
from optuna.trial import TrialState

from pg_plugins.reports.page import image, page, paragraph, section, table
from pg_plugins.runs.settings import ALGORITHMS
from pg_plugins.tuning import figures
from pg_plugins.tuning.finals import Findings
from pg_plugins.tuning.parameters import flattened
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.search import COUNTED

_SCORES = {
    "final": "its final {}",
    "tail": "its final {}, and a trial's is the mean of its worst quarter of seeds",
    "auc": "its mean {} over the steps of training",
    "time": "its mean {} over the seconds of training",
}


def report_html(study: optuna.Study, plan: StudyPlan, findings: Findings, env: str) -> str:
    trials = study.get_trials(deepcopy=False, states=COUNTED)
    diverged = sum("diverged" in trial.user_attrs for trial in trials)
    pruned = sum(trial.state == TrialState.PRUNED for trial in trials) - diverged
    title = f"Tuning {ALGORITHMS.get(plan.settings.algo, plan.settings.algo)} on {env}"
    score = _SCORES[plan.objective].format(plan.metric or "return")
    summary = (
        f"{len(trials)} trials ({pruned} pruned, {diverged} diverged) of {plan.settings.steps:,} "
        f"steps; seeds per trial: {plan.seeds}. A run's score is {score}."
    )
    winner, importances = findings.finalists[0][0].number, figures.importances(study)
    sections = [
        *_result_sections(plan, findings),
        section(
            "History",
            "Scores on the search's seeds, which flatter the best. A pruned trial shows its last.",
            image(figures.history(trials), "Score by trial"),
        ),
        section(
            "Importances",
            "How much each parameter sets the best completed trials apart (PED-ANOVA).",
            image(importances, "Importance by parameter")
            if importances
            else paragraph("Too few trials differ to tell."),
        ),
        section(
            "Slices",
            "Score against each parameter. Crosses are pruned trials.",
            image(figures.slices(trials), "Score by parameter"),
        ),
        section(
            "Learning curves of the trials",
            "What the pruner saw. The winner is orange, and pruned trials are grey.",
            image(figures.trial_curves(trials, winner), "Learning curves of the trials"),
        ),
    ]
    return page(title, summary, sections)


def _result_sections(plan: StudyPlan, findings: Findings) -> list[str]:
    verdict, curves = findings.verdict, findings.test_curves
    tuned, defaults = (
        {"n_envs": settings.n_envs} | dict(flattened(settings.arguments))
        for settings in (findings.winner, findings.defaults)
    )
    end_headings = "Worst seed's final score", verdict.solved_heading, "Runs that diverged"
    ends = {
        name: (*each.texts(verdict.seeds), curves[name].count(None))
        for name, each in verdict.dependability.items()
    }
    return [
        section(
            verdict.conclusion,
            f"On {verdict.seeds} seeds that took no part in the choice. The thin lines are single "
            "seeds, and the thick ones their interquartile means.",
            table(
                ("", f"{verdict.statistic} [95% bootstrap interval]", *end_headings),
                [
                    ("Tuned", verdict.tuned, *ends["tuned"]),
                    ("Defaults", verdict.defaults, *ends["defaults"]),
                    ("Gain", verdict.gain, "", "", ""),
                ],
            )
            + image(figures.held_out_curves(curves, plan), "Learning curves on held-out seeds"),
        ),
        section(
            "Settings",
            "best.yaml has them in full.",
            table(
                ("Setting", "Tuned", "Default"),
                [(name, value, defaults.get(name, "")) for name, value in tuned.items()],
            ),
        ),
        section(
            "Finalists",
            f"The best trials, run again on {plan.finalist_seeds} fresh seeds. The first won.",
            table(
                ("Trial", "Score in the search", f"{plan.statistic} on fresh seeds"),
                [(trial.number, trial.value, score) for trial, score in findings.finalists],
            ),
        ),
    ]
