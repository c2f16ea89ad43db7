"""`settings.json`: the keys of a root's run, for the commands that continue it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflows.core import kept_inputs, records
from workflows.core.chain import TRAINING
from workflows.core.config.cases import CASES
from workflows.core.config.compose import ADDED_KEYS, KEYS, Composed, flatten, settings_of
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder

FILE = "settings.json"
# These say what one command is to do, not what the run is.
NEVER_RESTORED = ("root", "resume", "repeat", "oracle.write_reference", "export.checkpoint", "data.prune")
DATA = ("data.raw_dir", "data.preprocessed_dir")
PATHS = (
    *DATA,
    "data.prompts",
    "generation.prompt_file",
    "generation.image",
    "evaluation.prompt_file",
    "evaluation.feature_model",
    "evaluation.prompt_model",
    "debug.config",
    "oracle.reference",
)
# A key that is given, and the saved keys that it replaces.
REPLACES = {
    "generation.prompt": ("generation.prompt_file", "generation.prompt_count"),
    "generation.prompt_file": ("generation.prompt", "generation.prompt_count", "generation.image"),
}


@dataclass(frozen=True)
class SavedSettings:
    settings: dict[str, Any]
    first_caption: str
    own: dict[str, Any] = field(default_factory=dict)
    """What the user's own recipe files said. A key that they have changed since counts as given."""
    directory: str = "."
    """Where relative paths start."""
    threads: int | None = None
    given: list[str] = field(default_factory=list)
    """The keys that the user has given so far. No default replaces one of them."""

    def restore(self, composed: Composed, run: RunFolder, restarted: str | None) -> dict[str, Any]:
        """The keys to take from the root. `restarted` is the training stage, if any, that is to start afresh."""
        given = self._given(composed)
        followers = self._followers(composed, given)
        taken = {key: value for key, value in self.as_seen_from_here().items() if key not in followers}
        # A stage keeps the batch that it began with, whatever the ranks are now.
        for stage in TRAINING.values():
            if stage != restarted:
                began = _began_with(run, stage)
                taken |= {key: began[key] for key in began if key.startswith(stage) and key != f"{stage}.steps"}
        return {key: value for key, value in taken.items() if key not in given and key not in NEVER_RESTORED}

    def as_seen_from_here(self) -> dict[str, Any]:
        """Every key, with each relative path leading from the working directory to where it did."""
        settings = {key: value for key, value in (ADDED_KEYS | self.settings).items() if key in KEYS}
        for key in PATHS:
            if settings[key]:
                settings[key] = self._from_here(settings[key])
        settings["oracle.good"] = [self._from_here(path) for path in settings["oracle.good"]]
        return settings

    def to_repeat(self, composed: Composed, run: RunFolder) -> dict[str, Any]:
        """The keys for a new root: with the prompts that `run` kept, and the very commit that it took from the hub."""
        taken = self.restore(composed, run, None)
        for key in kept_inputs.PROMPT_KEYS:
            if taken.get(key) and kept_inputs.prompts_of(run, key).is_file():
                taken[key] = str(kept_inputs.prompts_of(run, key))
        for key in ("model.init_from", "model.transformer", "model.transformer_2"):
            if taken.get(key):
                taken[key] = self._from_here(taken[key])
        if taken.get("model.loras"):
            taken["model.loras"] = [self._lora_from_here(text) for text in taken["model.loras"]]
        if taken.get("stage2.init_from") and (origin := next((run / "stage2").glob("origin/checkpoint-*"), None)):
            taken["stage2.init_from"] = str(origin)
        if "model.init_from" in taken:
            taken["model.init_from"] = (run.result("base") or {}).get("source") or taken["model.init_from"]
        return taken

    def _lora_from_here(self, text: str) -> str:
        """Its strength and its expert follow the path."""
        path = re.sub(r"(:[-+.\deE]+)?(@high|@low)?$", "", text)
        return self._from_here(path) + text.removeprefix(path)

    def _given(self, composed: Composed) -> set[str]:
        edited = {key for key, value in composed.own.items() if key not in self.own or self.own[key] != value}
        given = composed.given | edited
        for key in given & REPLACES.keys():
            given.update(REPLACES[key])
        return given

    def _followers(self, composed: Composed, given: set[str]) -> set[str]:
        """The keys whose defaults go with a key that is given now, and so are not taken from the root."""
        before = ADDED_KEYS | self.settings
        now = settings_of(composed.config)
        followers = set()
        for key, leader in composed.follows.items():
            if leader in given and before[key] == before[leader]:
                followers.add(key)
        for name, keys in composed.cases.items():
            case = CASES[name]
            if case.key in given and case.holds(before) != case.holds(now):
                followers.update(keys)
        return followers.difference(self.given)

    def _from_here(self, path: str) -> str:
        there = Path(self.directory, path)
        if there.exists() and there.resolve() != Path(path).resolve():
            return str(there)
        return path


def read(run: RunFolder) -> SavedSettings | None:
    if (run / FILE).exists():
        try:
            return SavedSettings(**records.read_record(run / FILE) or {})
        except TypeError:
            raise Refusal(f"{run / FILE} is damaged. Delete it, and the root's last command gives the keys.") from None
    plan = records.read_record(run / "plan.json")
    return SavedSettings(_of_first_release(run, plan), plan["first_caption"]) if plan else None


def _of_first_release(run: RunFolder, plan: dict[str, Any]) -> dict[str, Any]:
    """Such a root holds the keys of its last command, with what that had worked out written over them."""
    settings = flatten(plan["config"])
    for key in DATA:
        if settings[key] and Path(settings[key]).is_relative_to(settings["root"]):
            settings[key] = None
    if settings["generation.prompt_file"] or settings["generation.prompt"] == plan["first_caption"].strip():
        settings["generation.prompt"] = None
    if f"references/{settings['name']}/{settings['scale']}/" in str(settings["oracle.reference"]):
        settings["oracle.reference"] = "auto"
    for stage in TRAINING.values():
        settings |= {key: value for key, value in _began_with(run, stage).items() if key != "debug.config"}
    return settings


def _began_with(run: RunFolder, stage: str) -> dict[str, Any]:
    return dict((records.read_record(run / stage / FILE) or {}).get("settings", {}))
