"""The one table of stages. Commands, preflight, resuming and the verdict all derive from it."""

from dataclasses import dataclass

from workflows.core.config.schema import Config


@dataclass(frozen=True)
class Stage:
    work: str
    """The function under `workflows.stages` that does it, as module:name."""
    reads: tuple[str, ...]
    writes: str
    """A folder of the root, or `data`, which may lie elsewhere."""
    keys: tuple[str, ...] = ()
    """The settings that its result depends on."""
    trains: str | None = None
    """The section of the config that it trains by, which is also the folder of its checkpoints."""
    on_all_ranks: bool = False
    is_cache: bool = False
    """Running it again is expected to change nothing, so what follows it stands unless its digest changes."""


MODEL = ("model.family", "model.init_from", "model.mini", "data.sample")
CUTTING = ("data.buckets", "data.windows")
LORA = ("model.lora_rank", "model.lora_layers")
_PRECISION = ("model.dtype", "model.vae_dtype", "model.vae_tiling")
_TRAINING = (*MODEL, *_PRECISION, "seed", "video", *LORA, "attention.teacher", "debug", *CUTTING)
_PRETRAINING = (*_TRAINING, "stage1", "attention.stage1")
_DISTILLING = (*_TRAINING, "stage2", "method", "generation.negative_prompt", "attention.backend", "attention.critic")
_SAMPLING = (*_PRECISION, "video", "generation", "attention")

STAGES = {
    "base": Stage("base:run", (), "base", MODEL, is_cache=True),
    "preprocess": Stage("preprocess:run", ("base",), "data", on_all_ranks=True, is_cache=True),
    "pretrain": Stage("train:pretrain", ("base", "data"), "teacher", _PRETRAINING, "stage1", True),
    "distill": Stage("train:distill", ("teacher", "data"), "stage2", _DISTILLING, "stage2", True),
    "export": Stage("export:run", ("teacher", "stage2", "base"), "student", (*_SAMPLING, "export")),
    "generate": Stage("generate:run", ("student",), "generated", _SAMPLING),
    "evaluate": Stage("evaluate:run", ("teacher", "student", "data"), "evaluation", (*_SAMPLING, "evaluation")),
}
PIPELINES = ("base", "teacher", "student")
MADE_BY = {stage.writes: name for name, stage in STAGES.items()}
TRAINING = {name: stage.trains for name, stage in STAGES.items() if stage.trains}


def reads(name: str, config: Config) -> tuple[str, ...]:
    """The export reads `base/` only to write an adapter over it."""
    return tuple(part for part in STAGES[name].reads if (name, part) != ("export", "base") or config.has_adapter)


def stages_of(command: str, config: Config) -> list[str]:
    """`base` has no command: it is made on first use. So is a teacher that takes no training, and its prompts."""
    if command == "e2e":
        return list(STAGES)
    if command in ("pretrain", "distill") and not config.stage1.steps:
        first = ["base", *["preprocess"] * (not config.has_clips), "pretrain"]
        return [*first, *["distill"] * (command == "distill")]
    return ["base", command] if "base" in reads(command, config) else [command]


def trained_by(stages: list[str], config: Config) -> list[str]:
    return [TRAINING[name] for name in stages if name in TRAINING and getattr(config, TRAINING[name]).steps]


def downstream(name: str) -> list[str]:
    """The stages that read what `name` writes, directly or not, in order."""
    found = [name]
    for later, stage in STAGES.items():
        if any(MADE_BY[needed] in found for needed in stage.reads):
            found.append(later)
    return found[1:]
