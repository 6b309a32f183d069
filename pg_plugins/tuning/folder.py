"""A study's folder, and the check that a folder or a storage holds this very study."""

import json
from pathlib import Path
from typing import Any

from pg_plugins.runs.files import refuse_overwriting
from pg_plugins.runs.folder import BEST_SETTINGS, RunFolder
from pg_plugins.runs.settings import Settings, read_config
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.space import SearchSpace

# Scores can be compared only if these stay the same. The rest of a plan may change in mid-study.
_BINDING = ("seeds", "objective", "seconds", "evaluations", "episodes")


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "study.db"
        self.identity = path / "study.yaml"
        self.best = path / BEST_SETTINGS
        self.zoo = path / "zoo.yaml"
        self.model = path / "model.zip"
        self.report = path / "report.html"
        self.verdict = path / "verdict.yaml"

    def check(self, identity: dict[str, Any]) -> None:
        if not self.identity.exists():
            self.refuse_results()
            return
        saved = read_config(self.identity)
        if not saved.keys() >= set(_BINDING):  # It is the user's own config file.
            refuse_overwriting([self.identity])
        if RunFolder(self.path).settings.exists():  # `train` has used the folder since.
            refuse_overwriting([self.model])
        refuse_another(saved, identity, str(self.path), "--out")

    def refuse_results(self, by: str = "") -> None:
        refuse_overwriting([self.best, self.zoo, self.model, self.report, self.verdict], by)


def identity_of(plan: StudyPlan, space: SearchSpace, envs: dict[str, str]) -> dict[str, Any]:
    own = {key: getattr(plan, key) for key in _BINDING}
    own |= {"metric": plan.metric} if plan.metric else {}
    try:
        return json.loads(json.dumps(space.base.to_data() | envs | own | space.to_data()))
    except TypeError as error:
        raise ValueError(f"settings must be plain data, with classes by name: {error}") from error


def refuse_another(saved: dict[str, Any], ours: dict[str, Any], where: str, option: str) -> None:
    found = Settings.from_data(saved).differences(Settings.from_data(ours))
    # Another algorithm or env also changes the space, which would bury the cause.
    if found := [phrase for phrase in found if not phrase.startswith("space[")] or found:
        raise ValueError(
            f"{where} holds a study whose {'; '.join(found)}. Start a new one with {option}"
        )
