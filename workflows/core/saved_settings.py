"""`settings.json`: the keys of a root's run, for the commands that continue it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflows.core import records
from workflows.core.chain import TRAINING
from workflows.core.config.cases import CASES
from workflows.core.config.compose import ADDED_KEYS, KEYS, Composed, flatten, settings_of
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder

FILE = "settings.json"
# These say what one command is to do, not what the run is.
FORGOTTEN = ("root", "resume", "oracle.write_reference", "export.checkpoint", "data.prune")
DATA = ("data.raw_dir", "data.preprocessed_dir")
PROMPT = ("generation.prompt", "generation.prompt_file", "generation.prompt_count")
PATHS: tuple[str, ...] = (
    *DATA,
    PROMPT[1],
    "data.prompts",
    "generation.image",
    "evaluation.prompt_file",
    "evaluation.feature_model",
    "evaluation.prompt_model",
)
PATHS += ("debug.config", "oracle.reference")


@dataclass(frozen=True)
class SavedSettings:
    settings: dict[str, Any]
    first_caption: str
    own: dict[str, Any] = field(default_factory=dict)
    """What the user's own recipe files said. A key that they have changed since counts as given."""
    directory: str = "."
    """Where relative paths start."""
    threads: int | None = None

    def recall(self, composed: Composed, run: RunFolder, restarted: str | None) -> dict[str, Any]:
        """The keys to take from the root. `restarted` is the training stage, if any, that is to start afresh."""
        stored = ADDED_KEYS | self.settings
        given = composed.given | {key for key, value in composed.own.items() if (key, value) not in self.own.items()}
        given |= set(PROMPT) if given & set(PROMPT[:2]) else set()
        given |= {"generation.image"} if PROMPT[1] in given else set()
        followers = {key for key, led in composed.follows.items() if led in given and stored[key] == stored[led]}
        for name, keys in composed.cases.items():
            if CASES[name].key in given and CASES[name].holds(stored) != CASES[name].holds(
                settings_of(composed.config)
            ):
                followers |= set(keys)
        taken = {key: value for key, value in stored.items() if key in KEYS and key not in followers}
        # A stage keeps the batch that it began with, whatever the ranks are now.
        for stage in set(TRAINING.values()) - {restarted}:
            began = _began_with(run, stage).items()
            taken |= {key: value for key, value in began if key.startswith(stage) and key != f"{stage}.steps"}
        taken |= {key: self._from_here(taken[key]) for key in PATHS if taken[key]}
        taken["oracle.good"] = [self._from_here(path) for path in taken["oracle.good"]]
        return {key: value for key, value in taken.items() if key not in (*given, *FORGOTTEN)}

    def _from_here(self, path: str) -> str:
        there = Path(self.directory, path)
        return str(there) if there.exists() and there.resolve() != Path(path).resolve() else path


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
    settings |= {key: None for key in DATA if settings[key] and Path(settings[key]).is_relative_to(settings["root"])}
    if settings["generation.prompt_file"] or settings["generation.prompt"] == plan["first_caption"].strip():
        settings["generation.prompt"] = None
    if f"references/{settings['name']}/{settings['scale']}/" in str(settings["oracle.reference"]):
        settings["oracle.reference"] = "auto"
    for stage in TRAINING.values():
        settings |= {key: value for key, value in _began_with(run, stage).items() if key != "debug.config"}
    return settings


def _began_with(run: RunFolder, stage: str) -> dict[str, Any]:
    return dict((records.read_record(run / stage / FILE) or {}).get("settings", {}))
