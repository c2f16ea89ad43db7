"""A key that the user typed is obeyed, or refused with the reason.

A command that trains or exports saves its keys in the root, so later stages obey those that it does not read itself.
A command that only samples saves nothing, and refuses a key that it does not read. It lets one pass that asks for
nothing new, so that one list of keys can be given to every command of a run.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workflows.core.chain import LORA, OVERLAY, PRECISION, SCHEDULE
from workflows.core.config.compose import GROUPS, Composed, compose, is_under, settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.driver.command import STANDALONE_KEYS, STANDS_FOR, Command

log = logging.getLogger(__name__)

_SAMPLING = (
    "name",
    "scale",
    "root",
    "device",
    "seed",
    "video",
    "offload",
    "model.family",
    "data.encoding",
    "attention.backend",
    "attention.sampling",
    "generation.seed",
    *PRECISION,
    *SCHEDULE,
)
_PROMPTS = ("generation.prompt", "generation.prompt_file", "generation.image")
_DATA = ("data.raw_dir", "data.preprocessed_dir", "data.prompts", "data.buckets")
TEACHER_SOLVER = (
    "evaluation.teacher_steps",
    "evaluation.teacher_guidance",
    "evaluation.teacher_guidance_2",
    "evaluation.teacher_shift",
)
TEACHER = (*TEACHER_SOLVER, "generation.negative_prompt")
_ANY_MODEL = (*TEACHER, *OVERLAY, "model.init_from", "export.weights")
_COMPARING = (
    *TEACHER,
    "deterministic",
    "distributed.nproc",
    "stage1.shift",
    "attention.teacher",
    "evaluation.prompt_file",
    "evaluation.max_prompts",
    "evaluation.samples_per_clip",
    "evaluation.feature_model",
    "evaluation.prompt_model",
    "evaluation.checker",
)
# What each command that only samples reads, besides `_SAMPLING`.
READ_AS_A_STAGE = {
    "generate": (*_PROMPTS, *_DATA, "deterministic", "generation.prompt_count", "evaluation.checker"),
    "evaluate": (*_PROMPTS, *_DATA, *_COMPARING, "evaluation.prompts"),
    "benchmark": (*_PROMPTS, *_ANY_MODEL, "deterministic", "model.mini", "model.compile", "distributed.nproc"),
}
READ_STANDALONE = {
    "generate": (
        *_PROMPTS,
        *_ANY_MODEL,
        *STANDALONE_KEYS["generate"],
        "deterministic",
        "generation.prompt_count",
        "distributed.nproc",
    ),
    "evaluate": (*_COMPARING, *_ANY_MODEL, *STANDALONE_KEYS["evaluate"], "data.sample", "evaluation.gate"),
    "benchmark": (*READ_AS_A_STAGE["benchmark"], *STANDALONE_KEYS["benchmark"]),
}
# These are never saved. Each needs a command that runs the stage beside it.
FOR_ONE_STAGE = {"export.checkpoint": "export", "data.prune": "preprocess"}
# Values that ask a command to leave something undone, besides null and false.
TURNED_OFF = {"wandb.mode": ("disabled", "offline"), "validation.every": (0,), "distributed.nproc": (1,)}
# A key's value that turns a part of the run off, and the keys of that part.
PARTS: list[tuple[str, Any, tuple[str, ...]]] = [
    ("stage1.steps", 0, ("stage1.optimizer", "stage1.global_batch", "stage1.micro_batch", "stage1.caption_dropout")),
    ("stage1.steps", 0, ("stage1.spread", "stage1.pure_noise_share", "stage1.position_aid", "attention.stage1")),
    ("model.lora_rank", 0, ("model.lora_layers",)),
    (
        "method.regression_steps",
        0,
        ("method.regression_substeps", "method.regression_lr", "method.regression_huber", "method.regression_target"),
    ),
    ("validation.every", 0, ("validation.prompts", "validation.seeds", "validation.patience")),
    ("offload.components", [], ("offload.exclude_modules", "offload.level", "offload.blocks_per_group", "offload.to")),
    ("evaluation.enabled", False, ("evaluation.gate",)),
    ("oracle.write_reference", False, ("oracle.good",)),
    ("wandb.mode", "disabled", ("wandb.project",)),
]
TRAINING_KEYS = ("stage1", "stage2", "method", "validation", "checkpoint", *LORA, "model.base_dtype")


@dataclass(frozen=True)
class TypedKeys:
    command: Command
    composed: Composed
    config: Config
    """As it was resolved."""
    run_settings: Mapping[str, Any]
    """Those of the run that the command works on. There are none if it has no run."""

    def check(self) -> None:
        """All that can be told before a model is looked at."""
        self._check_standalone_keys()
        if self.command.name in READ_AS_A_STAGE:
            self._check_sampling_command()
        else:
            self._check_saving_command()
        self._warn_of_idle_parts()

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """If one of `keys` was typed, and asks for something new."""
        for key in self._asking(keys):
            raise Refusal(f"{key}={self._typed[key]} would have no effect: {reason}. Leave it out.")

    def _check_standalone_keys(self) -> None:
        """A run would save them, and its stages would then work on other models. So a recipe file counts too."""
        settings = settings_of(self.composed.config)
        for owner, keys in STANDALONE_KEYS.items():
            for key in keys:
                is_stray = settings[key] is not None and key not in STANDALONE_KEYS.get(self.command.name, ())
                if is_stray and (key in self._typed or not self.command.is_standalone(self.config)):
                    raise Refusal(f"{key} is for `python -m workflows.{owner}`. Leave it out here.")

    def _check_saving_command(self) -> None:
        stages = self.command.stages(self.config)
        for key, stage in FOR_ONE_STAGE.items():
            if stage not in stages:
                self.refuse([key], f"it is for `python -m workflows.{stage}`, and is not saved")
        if STANDS_FOR.get(self.command.name, self.command.name) != "e2e":
            self.refuse(["oracle.write_reference"], "only `python -m workflows.e2e` records a golden")
        if self.config.model.init_from and self._asking(["model.mini"]):
            log.warning("model.mini has no effect while model.init_from names a pipeline.")

    def _check_sampling_command(self) -> None:
        name = self.command.name
        is_standalone = self.command.is_standalone(self.config)
        if not is_standalone and not self.run_settings and name != "benchmark":
            return  # There is no run to sample, and preflight names that as the cause.
        read = (*_SAMPLING, *(READ_STANDALONE if is_standalone else READ_AS_A_STAGE)[name])
        unread = [key for key in self._typed if not is_under(key, read) and key != "resume"]
        if not self.run_settings:  # Nothing says how the model was trained, so these may well be true of it.
            described = [key for key in unread if is_under(key, TRAINING_KEYS)]
            if asking := self._asking(described):
                log.warning("%s trains nothing, so these have no effect: %s.", name, ", ".join(asking))
            unread = [key for key in unread if key not in described]
        self.refuse(unread, f"`{name}` does not read it")
        if self.config.generation.seed != self.config.seed:
            self.refuse(["seed"], f"`{name}` samples with generation.seed, which is {self.config.generation.seed}")

    def _warn_of_idle_parts(self) -> None:
        """Not refused, as a sweep may well turn a part off and on."""
        settings = settings_of(self.config)
        for switch, off, keys in PARTS:
            if settings[switch] == off and (asking := self._asking(keys)):
                log.warning("While %s is %s, these have no effect: %s.", switch, off, ", ".join(asking))

    def _asking(self, keys: Iterable[str]) -> list[str]:
        """The typed ones among `keys` that turn nothing off, and differ from what they would be anyway."""
        sections = list(keys)
        asking = []
        for key, value in self._typed.items():
            is_off = value is None or value is False or value in TURNED_OFF.get(key, ())
            if is_under(key, sections) and not is_off and value != self._untyped[key]:
                asking.append(key)
        return asking

    @cached_property
    def _typed(self) -> dict[str, Any]:
        """A typed section stands for its keys, and a typed item of a list for the list."""
        typed = self.composed.typed
        return {
            key: value
            for key, value in settings_of(self.composed.config).items()
            if is_under(key, typed) or any(is_under(each, [key]) for each in typed)
        }

    @cached_property
    def _untyped(self) -> dict[str, Any]:
        """What each key would be if none were typed."""
        if self.run_settings:
            return {**self.run_settings, **dict.fromkeys([*FOR_ONE_STAGE, "oracle.write_reference"])}
        groups = [each for each in self.command.overrides if each.lstrip("+").partition("=")[0] in GROUPS]
        return settings_of(compose([*groups, f"scale={self.composed.config.scale}"], self.command.config_dir).config)
