"""Joins the runs that differ only in their seed, and gives each such group a name."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from pg_plugins.comparing.runs import Run
from pg_plugins.runs.settings import ALGORITHMS

_LONGEST_DETAIL = 36  # If the settings that set a group apart take more, its folder names it.


@dataclass(frozen=True)
class Group:
    """`worst` is the lowest score on the group's env, in any group."""

    runs: list[Run]
    worst: float
    name: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def scores(self) -> list[float]:
        """Those of the finished runs. Leaving out one that is NaN would flatter the group."""
        if not any(run.is_scored for run in self.runs):
            return []
        finished = (run.score for run in self.runs if run.score is not None)
        return [score if math.isfinite(score) else self.worst for score in finished]

    @property
    def place(self) -> str:
        """The folder of the seeds, or else that of the first run."""
        first, *others = (run.path for run in self.runs)
        if all(x.parent == first.parent and x.name.startswith("seed-") for x in (first, *others)):
            return shown(str(first.parent))
        return shown(f"{first} and {len(others)} more" if others else str(first))


def groups_by_env(runs: list[Run]) -> dict[str, list[Group]]:
    """Returns from different envs cannot be compared, so each env has groups of its own."""
    result = {}
    for same_env in _partition(runs, lambda run: run.settings["env"]):
        alike = _partition(same_env, lambda run: _canonical(sorted(run.settings.items())))
        worst = min((run.score or 0.0 for run in same_env if run.is_scored), default=math.nan)
        groups = [Group(part, worst) for same in alike for part in _with_distinct_seeds(same)]
        result[shown(same_env[0].settings["env"])] = _named(groups)
    return result


def differing(groups: list[Group]) -> list[str]:
    """The settings whose values are not the same in all the groups."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({_canonical(g.settings.get(key)) for g in groups}) > 1]


def shown(value: Any) -> str:
    """A name or a setting, with escapes for what would upset a terminal or a figure."""
    short = json.loads(json.dumps(value), parse_float=lambda x: float(f"{float(x):.6g}"))
    text = value if isinstance(value, str) else json.dumps(short, ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _canonical(value: Any) -> str:
    """Text that is the same for 0 and 0.0, and whatever the order of a mapping's keys."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _partition(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts: dict[Hashable, list[Run]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return list(parts.values())


def _with_distinct_seeds(runs: list[Run]) -> list[list[Run]]:
    """A seed that comes twice is no further sample. Something else differs, such as the code."""

    def repeats(part: list[Run]) -> bool:
        return len({shown(run.seed) for run in part}) < len(part)

    if not repeats(runs):
        return [runs]
    by_folder = _partition(runs, lambda run: run.path.resolve().parent)
    return [[run] for run in runs] if any(map(repeats, by_folder)) else by_folder


def _named(groups: list[Group]) -> list[Group]:
    names = [_name(group, groups) for group in groups]
    counts = Counter(names)
    return [
        replace(group, name=name if counts[name] == 1 else f"{name} ({number})")
        for number, (group, name) in enumerate(zip(groups, names, strict=True), start=1)
    ]


def _name(group: Group, groups: list[Group]) -> str:
    """The algorithm, with what tells the group from the others of that algorithm."""
    algo = group.settings["algo"]
    name = shown(ALGORITHMS.get(algo, algo))
    if len(rivals := [other for other in groups if other.settings["algo"] == algo]) == 1:
        return name
    keys = differing(rivals)
    details = [", ".join(_detail(key, rival) for key in keys) for rival in rivals]
    if len(set(details)) < len(rivals) or max(map(len, details)) > _LONGEST_DETAIL:
        places = [rival.place for rival in rivals]
        ends = [os.path.basename(place) for place in places]
        details = ends if len(set(ends)) == len(set(places)) else places
        if "model" in keys:
            details = [f"{x}, {_detail('model', g)}" for x, g in zip(details, rivals, strict=True)]
    return next(f"{name}, {x}" for x, g in zip(details, rivals, strict=True) if g is group)


def _detail(key: str, group: Group) -> str:
    value = shown(group.settings.get(key, "default"))
    return value if key == "model" else f"{shown(key.rpartition('.')[2])}={value}"
