"""The one resolver, which gives every command its keys.

A key that the user gave always wins. Any other comes from the first of these that applies: the run that it
repeats, a benchmark file, the model that it was given, the run that it continues, or the recipe at a scale.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workflows.core import kept_inputs, saved_settings
from workflows.core.chain import TRAINING, trained_by
from workflows.core.config import rules
from workflows.core.config.cases import SCALES
from workflows.core.config.compose import NO_RECIPE, Composed, settings_of, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder
from workflows.core.saved_settings import SavedSettings
from workflows.datasets import sample
from workflows.driver.command import Command
from workflows.driver.typed_keys import TypedKeys
from workflows.methods import rules as method_rules

log = logging.getLogger(__name__)

COMPARED_PROMPTS = 16


@dataclass(frozen=True)
class ResolvedConfig:
    command: Command
    config: Config
    composed: Composed
    """The recipe and the user's keys alone."""
    why: str
    """Why this scale."""
    saved: SavedSettings | None = None
    """Those of the run that the command continues."""
    run_settings: Mapping[str, Any] = field(default_factory=dict)
    """Every key of that run, or of the run that the command's model lies in."""

    @property
    def is_standalone(self) -> bool:
        return self.command.is_standalone(self.config)

    @property
    def typed_keys(self) -> TypedKeys:
        return TypedKeys(self.command, self.composed, self.config, self.run_settings)

    def announce(self, device: str) -> None:
        config = self.config
        if self.is_standalone:
            log.info("scale=%s, on %s: %s, in %s.", config.scale, device, config.video, config.model.dtype)
            return
        log.info("scale=%s (%s), on %s, in %s", config.scale, self.why, device, config.root)
        composed = settings_of(self.composed.config)
        taken = [f"{key}={value!r}" for key, value in settings_of(config).items() if value != composed[key]]
        if taken:
            log.info("Taken from the root: %s", ", ".join(taken))


def resolve(command: Command) -> ResolvedConfig:
    composed = command.compose()
    if command.name == "plan" and composed.config.scale == "auto" and not _names_a_run(composed):
        command = replace(command, overrides=[*command.overrides, "scale=full"])
        composed = command.compose()
    if composed.config.repeat is not None:
        resolved = _from_another_root(command, composed, RunFolder(Path(composed.config.repeat).expanduser()))
    elif command.from_file is not None:
        resolved = _from_file(command, composed, command.from_file)
    elif command.is_standalone(composed.config):
        resolved = _from_model(command, composed)
    else:
        resolved = _from_root(command, composed) or _from_recipe(command, composed)

    resolved.typed_keys.check()
    config = resolved.config
    trained = trained_by(command.stages(config), config)
    rules.check(config, trained)
    sample.check(config)
    method_rules.check(config, trained)
    return resolved


def _names_a_run(composed: Composed) -> bool:
    return "root" in composed.chosen and bool(RunFolder(Path(composed.config.root)).scale)


def _from_file(command: Command, composed: Composed, settings: Mapping[str, Any]) -> ResolvedConfig:
    taken = {key: value for key, value in settings.items() if key not in composed.typed}
    return ResolvedConfig(command, with_settings(composed.config, taken), composed, "from the benchmark file")


def _from_model(command: Command, composed: Composed) -> ResolvedConfig:
    """The size, the precision and so on are those that the model was made with, as far as that is known."""
    # These import torch, which takes seconds.
    from workflows.driver.preflight import hardware
    from workflows.sampling import names

    if command.name == "evaluate":
        student = names.students_to_compare(composed.config)[0]
        named = [student, names.teacher_to_compare(composed.config, student)]
    else:
        named = [names.to_generate_from(composed.config)]
    if "root" in composed.typed:
        named.append(names.ModelRef("root", Path(composed.config.root, "base")))
    model = next((each for each in named if each.sampling_settings()), named[0])
    made_with = model.sampling_settings()

    family = made_with.get("model.family", composed.config.model.family)
    if "recipe" in composed.given and family != composed.config.model.family:
        raise Refusal(f"{model} is a {family} model, and the recipe is {composed.config.name}. Leave +recipe out.")
    own_scale = made_with.pop("scale", None)
    asked = composed.config.scale
    if asked == "auto":
        has_gpu = composed.config.device != "cpu" and bool(hardware.gpus())
        usual = "full" if has_gpu else "mini"
        composed = command.compose(own_scale if own_scale in SCALES else usual)
    elif asked != own_scale:  # Another scale brings its own size.
        made_with = {"model.family": family}
    taken = {key: value for key, value in made_with.items() if key not in composed.chosen}
    config = with_settings(composed.config, taken | _standalone_settings(command, composed))
    return ResolvedConfig(command, config, composed, "as the model was made", run_settings=model.run_settings())


def _standalone_settings(command: Command, composed: Composed) -> dict[str, Any]:
    """No clips are read."""
    if command.name != "evaluate":
        # No checker reads these videos, so the toy model too may be asked for any size and any prompt.
        return {"data.raw_dir": None, "data.sample": "photos", "evaluation.checker": False}
    settings: dict[str, Any] = {"data.raw_dir": None, "evaluation.prompts": "held_out"}
    if "root" not in composed.chosen:
        settings["root"] = f"data/{composed.config.name}_comparison"
    if "evaluation.max_prompts" not in composed.chosen:
        settings["evaluation.max_prompts"] = COMPARED_PROMPTS
    return settings


def _from_root(command: Command, composed: Composed) -> ResolvedConfig | None:
    """None for a command that starts a run of its own."""
    run = RunFolder(Path(composed.config.root))
    scale = run.scale
    asked = composed.config.scale
    goes_back = composed.config.stage2.init_from is not None
    resumes = composed.config.resume or ((scale == "full" or goes_back) and "resume" not in composed.given)
    starts_afresh = command.name in ("memory", "conformance") or (command.name == "e2e" and not resumes)
    if not scale or asked not in ("auto", scale) or starts_afresh:
        return None

    saved = saved_settings.read(run)
    if saved is None and "recipe" not in composed.given:
        raise Refusal(NO_RECIPE)
    if saved and "recipe" in composed.given:
        _require_same_model(run, saved, composed.config)
    # A scale of the user's own can be composed only with their --config-dir.
    if asked == "auto" and (scale in SCALES or command.config_dir or not saved):
        composed = command.compose(scale)
    restarted = None if resumes else TRAINING.get(command.name)
    taken = saved.restore(composed, run, restarted) if saved else {}
    config = with_settings(composed.config, taken | {"root": str(run.root), "scale": scale, "resume": resumes})
    why = "auto: the root holds such a run" if asked == "auto" else "as asked"
    return ResolvedConfig(command, config, composed, why, saved, saved.as_seen_from_here() if saved else {})


def _from_another_root(command: Command, composed: Composed, earlier: RunFolder) -> ResolvedConfig:
    if command.name != "e2e":
        raise Refusal("repeat is for `python -m workflows.e2e`. Leave it out here.")
    saved, scale = saved_settings.read(earlier), earlier.scale
    if not saved or not scale:
        raise Refusal(f"repeat={earlier.root} is no run's root: it has no {saved_settings.FILE}.")
    if "root" not in composed.chosen or Path(composed.config.root).resolve() == earlier.root.resolve():
        raise Refusal(f"repeat={earlier.root} runs its settings in a new root. Name one, as in root=data/again.")
    if composed.config.scale not in ("auto", scale):
        raise Refusal(f"repeat={earlier.root} is a scale={scale} run. Leave scale out.")
    if "recipe" in composed.given:
        _require_same_model(earlier, saved, composed.config)
    if scale in SCALES or command.config_dir:
        composed = command.compose(scale)
    for change in kept_inputs.changed_libraries(earlier):
        log.warning("Changed since %s ran: %s", earlier.root, change)
    config = with_settings(composed.config, saved.to_repeat(composed, earlier) | {"scale": scale})
    return ResolvedConfig(command, config, composed, f"as in {earlier.root}", saved, saved.as_seen_from_here())


def _require_same_model(run: RunFolder, saved: SavedSettings, config: Config) -> None:
    name = saved.settings["name"]
    if name != config.name and saved.settings["model.family"] != config.model.family:
        raise Refusal(f"root={run.root} holds a {name} run, and the recipe is {config.name}. Choose another root.")


def _from_recipe(command: Command, composed: Composed) -> ResolvedConfig:
    if "recipe" not in composed.given:
        raise Refusal(NO_RECIPE)
    if command.name == "e2e" and _has_a_golden_of_plain_dots(composed):
        log.info("The golden was recorded with data.sample=dots, so this run uses that toy world.")
        command = replace(command, overrides=[*command.overrides, "data.sample=dots"])
        composed = command.compose()
    resolved = ResolvedConfig(command, composed.config, composed, "as asked")
    if composed.config.scale != "auto":
        return resolved

    from workflows.driver.preflight import machine

    composed = command.compose("nightly")
    why = "auto: the GPUs have the memory, and the golden exists or is being recorded"
    obstacle = None if command.name == "memory" else machine.why_not_nightly(composed.config)
    if obstacle:
        composed = command.compose("mini")
        why = f"auto: {obstacle}"
    return replace(resolved, config=composed.config, composed=composed, why=why)


def _has_a_golden_of_plain_dots(composed: Composed) -> bool:
    if composed.config.data.sample != "changing_dots" or "data.sample" in composed.chosen:
        return False
    from workflows.driver.verdict import goldens

    return goldens.is_of_plain_dots(composed.config)
