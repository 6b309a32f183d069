"""The report: one HTML file with no scripts and no links. All text is escaped."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any

import optuna
from matplotlib.figure import Figure
from optuna.trial import TrialState

from pg_plugins.runs.settings import ALGORITHMS
from pg_plugins.tuning import figures
from pg_plugins.tuning.finals import Findings
from pg_plugins.tuning.parameters import flattened
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.search import COUNTED

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 54rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 0.3rem } p { margin: 0.3rem 0 0.8rem; color: #555 } img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.25rem 1.5rem 0.25rem 0; border-bottom: 1px solid #ddd }
"""
_SCORES = {
    "final": "its final return",
    "auc": "its mean return over the steps of training",
    "time": "its mean return over the seconds of training",
}


def report_html(study: optuna.Study, plan: StudyPlan, findings: Findings, env: str) -> str:
    trials = study.get_trials(deepcopy=False, states=COUNTED)
    diverged = sum("diverged" in trial.user_attrs for trial in trials)
    pruned = sum(trial.state == TrialState.PRUNED for trial in trials) - diverged
    title = escape(f"Tuning {ALGORITHMS.get(plan.settings.algo, plan.settings.algo)} on {env}")
    summary = (
        f"{len(trials)} trials ({pruned} pruned, {diverged} diverged) of {plan.settings.steps:,} "
        f"steps; seeds per trial: {plan.seeds}. A run's score is {_SCORES[plan.objective]}."
    )
    winner = findings.finalists[0][0].number
    sections = [
        *_result_sections(plan, findings),
        _section(
            "History",
            "Scores on the search's seeds, which flatter the best. A pruned trial shows its last.",
            _image(figures.history(trials), "Score by trial"),
        ),
        _section(
            "Importances",
            "How much each parameter sets the best completed trials apart (PED-ANOVA).",
            _image(figures.importances(study), "Importance by parameter"),
        ),
        _section(
            "Slices",
            "Score against each parameter. Crosses are pruned trials.",
            _image(figures.slices(trials), "Score by parameter"),
        ),
        _section(
            "Learning curves of the trials",
            "What the pruner saw. The winner is orange, and pruned trials are grey.",
            _image(figures.trial_curves(trials, winner), "Learning curves of the trials"),
        ),
    ]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1><p>{summary}</p>"
        f"{''.join(sections)}</html>\n"
    )


def _result_sections(plan: StudyPlan, findings: Findings) -> list[str]:
    verdict, curves = findings.verdict, findings.test_curves
    tuned, defaults = (
        {"n_envs": settings.n_envs} | dict(flattened(settings.arguments))
        for settings in (findings.winner, findings.defaults)
    )
    return [
        _section(
            verdict.conclusion,
            f"On {verdict.seeds} seeds that took no part in the choice. The thin lines are single "
            "seeds, and the thick ones their interquartile means.",
            _table(
                ("", "Interquartile mean [95% bootstrap interval]", "Runs that diverged"),
                [
                    ("Tuned", verdict.tuned, curves["tuned"].count(None)),
                    ("Defaults", verdict.defaults, curves["defaults"].count(None)),
                    ("Gain", verdict.gain, ""),
                ],
            )
            + _image(figures.held_out_curves(curves, plan), "Learning curves on held-out seeds"),
        ),
        _section(
            "Settings",
            "best.yaml has them in full.",
            _table(
                ("Setting", "Tuned", "Default"),
                [(name, value, defaults.get(name, "")) for name, value in tuned.items()],
            ),
        ),
        _section(
            "Finalists",
            f"The best trials, run again on {plan.finalist_seeds} fresh seeds. The first won.",
            _table(
                ("Trial", "Score in the search", "Interquartile mean on fresh seeds"),
                [(trial.number, trial.value, score) for trial, score in findings.finalists],
            ),
        ),
    ]


def _section(title: str, note: str, html: str) -> str:
    return f"\n<h2>{escape(title)}</h2><p>{escape(note)}</p>{html}"


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = (f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _image(figure: Figure | None, description: str) -> str:
    if figure is None:
        return "<p>Too few trials differ to tell.</p>"
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'
