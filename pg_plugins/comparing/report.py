"""A comparison, for the terminal and as a page. Each takes the groups of each env, ranked."""

from collections.abc import Iterator

from pg_plugins.comparing import figures, tables
from pg_plugins.comparing.groups import Group, differing
from pg_plugins.comparing.runs import EVALUATION, TRAINING
from pg_plugins.reports.page import folded, image, page, paragraph, section, table

_SUMMARY = (
    "Runs that differ only in their seed form a group. A run's return is its model's mean over "
    "deterministic episodes. A group's is the interquartile mean of those, with a 95% bootstrap "
    "interval over the seeds."
)
_CURVES = {
    EVALUATION: "The evaluations that the runs made as they went.",
    TRAINING: "The mean of the latest training episodes, in which actions are sampled.",
}


def report_text(envs: dict[str, list[Group]]) -> str:
    blocks = []
    for env, groups in envs.items():
        blocks.append(f"{env}: interquartile means\n{tables.as_text(tables.scores(groups))}")
        if len(chances := tables.chances(groups)) > 1:
            blocks.append(tables.as_text(chances[: sum(bool(group.scores) for group in groups)]))
        blocks.append("\n".join(tables.cautions(groups)))
    return "\n\n".join(filter(None, blocks))


def report_html(envs: dict[str, list[Group]]) -> str:
    if len(envs) == 1:
        [(env, groups)] = envs.items()
        return page(f"Runs on {env}", _SUMMARY, _sections(groups, level=2))
    parts = (section(env, "", "".join(_sections(groups, level=3))) for env, groups in envs.items())
    return page(f"Runs on {len(envs)} envs", _SUMMARY, parts)


def _sections(groups: list[Group], level: int) -> Iterator[str]:
    scores = tables.scores(groups)
    html = _table(scores) + "".join(map(paragraph, tables.cautions(groups)))
    if any(group.scores for group in groups):
        html += image(figures.scores(groups), "Final returns")
    html += folded("The table in LaTeX", tables.as_latex([row[:-1] for row in scores]))
    html += folded("Each run's return", tables.as_text(tables.each_run(groups)))
    note = "In the figure, a dot is one seed and a bar is the interval."
    yield section("Final returns", note, html, level)

    for kind, meaning in _CURVES.items():
        if figure := figures.learning_curves(groups, kind):
            note = (
                f"{meaning} A line is the interquartile mean, and a band is the 95% interval at "
                "each point. A seed that has finished keeps its last return."
            )
            if lacking := [g.name for g in groups if not any(len(r.curves[kind]) for r in g.runs)]:
                note += f" There is no such curve for: {'; '.join(lacking)}."
            title = f"Learning curves in {kind}"
            yield section(title, note, image(figure, title), level)

    if len(chances := tables.chances(groups)) > 1:
        note = "A tie counts as half. If the interval includes 0.5, neither is clearly better."
        html = _table(chances) + folded("The table in LaTeX", tables.as_latex(chances))
        yield section("Probability of improvement", note, html, level)
    if differing(groups):
        note = "An empty cell is a setting that the run does not have, or has left empty."
        yield section("Settings that differ", note, _table(tables.settings(groups)), level)


def _table(rows: tables.Table) -> str:
    return table(rows[0], rows[1:])
