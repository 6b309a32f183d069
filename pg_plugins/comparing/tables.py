"""What a comparison says in words and numbers. A table is a list of rows, the header first."""

import math
from collections.abc import Iterator
from dataclasses import astuple

from pg_plugins.comparing.groups import Group, differing, shown
from pg_plugins.reports.statistics import MIN_SEEDS, Estimate, chance_to_beat, typical_score

Table = list[list[str]]
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def ranked(groups: list[Group]) -> list[Group]:
    """The best first, and those with no score last."""
    scored = sorted((g for g in groups if g.scores), key=lambda g: -typical_score(g.scores).value)
    return scored + [group for group in groups if not group.scores]


def scores(groups: list[Group]) -> Table:
    rows = [["", "Seeds", "Steps", "Return [95% interval]", "Folder"]]
    for group in groups:
        count, total, steps = len(group.scores), len(group.runs), group.settings.get("steps", "")
        seeds = str(count) if count == total else f"{count} of {total}"
        steps = f"{steps:,.0f}" if isinstance(steps, int | float) else shown(steps)
        score = _written(typical_score(group.scores), count) if count else "none"
        rows.append([group.name, seeds, steps, score, group.place])
    return rows


def _written(estimate: Estimate, seeds: int, decimals: int | None = None) -> str:
    """The three numbers have the same decimals, by default enough for four digits."""
    numbers = astuple(estimate)
    if decimals is None:
        decimals = max(3 - math.floor(math.log10(max(map(abs, numbers)) or 1)), 0)
    value, low, high = (f"{number:z.{decimals}f}" for number in numbers)
    return f"{value} [{low}, {high}]" if seeds > 1 else value


def chances(groups: list[Group]) -> Table:
    """For each pair of groups, the probability that a run of the first beats one of the second."""
    rows = [["A run of", "beats one of", "Probability [95% interval]"]]
    scored = [group for group in groups if group.scores]
    for index, ours in enumerate(scored):
        for theirs in scored[index + 1 :]:
            chance = chance_to_beat(ours.scores, theirs.scores)
            seeds = min(len(ours.scores), len(theirs.scores))
            rows.append([ours.name, theirs.name, _written(chance, seeds, decimals=2)])
    return rows


def settings(groups: list[Group]) -> Table:
    rows = [[shown(k), *(shown(g.settings.get(k, "")) for g in groups)] for k in differing(groups)]
    return [["Setting", *(group.name for group in groups)], *rows]


def each_run(groups: list[Group]) -> Table:
    rows = [["", "Seed", "Return", "Folder"]]
    for group in groups:
        for run in group.runs:
            score = "unfinished" if run.score is None else f"{run.score:.5g}"
            rows.append([group.name, shown(run.seed), score, shown(str(run.path))])
    return rows


def cautions(groups: list[Group]) -> Iterator[str]:
    """What a reader must know before trusting the scores."""
    runs = [run for group in groups for run in group.runs if not run.is_scored]
    if paths := [shown(str(run.path)) for run in runs if run.score is None]:
        yield f"Unfinished, so not scored: {', '.join(paths)}."
    if paths := [shown(str(run.path)) for run in runs if run.score is not None]:
        yield f"A NaN or infinite return counts as the worst on this env: {', '.join(paths)}."
    counts = {len(group.scores) for group in groups}
    if 1 in counts:
        yield "One seed gives no interval."
    if counts & set(range(2, MIN_SEEDS)):
        yield f"With fewer than {MIN_SEEDS} seeds, the interval of a return is too narrow."
    keys = {key.partition(".")[0] for key in differing(groups)}
    if "steps" in keys:
        yield "The runs differ in length, so compare their curves too."
    if keys & {"env_kwargs", "env_wrapper", "vec_env_wrapper"}:
        yield "The env's arguments or wrappers differ, which may change what a return means."


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_latex(table: Table) -> str:
    """For the booktabs package."""
    header, *rows = (" & ".join(x.translate(_LATEX) for x in row) + r" \\" for row in table)
    top = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\toprule", header, r"\midrule"
    return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}"])
