"""The table of stages: what each reads, which files it writes, and which keys its result depends on."""

from collections.abc import Mapping
from dataclasses import dataclass

from workflows.core.config.schema import Config


@dataclass(frozen=True)
class Stage:
    work: str
    """The function under `workflows.stages` that does it, as module:name."""
    reads: tuple[str, ...]
    writes: str
    """What later stages read of it: a folder of the root, or `data`, which may lie outside the root."""
    files: Mapping[str, tuple[str, ...]]
    """By folder of the root, regular expressions for every file that it writes there. No other is ever deleted."""
    keys: tuple[str, ...] = ()
    """The settings that its result depends on."""
    trains: str | None = None
    """The section of the config that it trains by, which is also the folder of its checkpoints."""
    on_all_ranks: bool = False
    is_cache: bool = False
    """Running it again should change nothing, so later stages stay up to date unless its digest changes."""


OVERLAY = ("model.transformer", "model.transformer_2", "model.loras")
MODEL = ("model.family", "model.init_from", *OVERLAY, "model.mini", "data.sample")
CUTTING = ("data.buckets", "data.windows")
LORA = ("model.lora_rank", "model.lora_layers")
SCHEDULE = ("method.student_steps", "method.schedule_shift", "method.sampler")
PRECISION = ("model.dtype", "model.vae_dtype", "model.vae_tiling")
_TRAINING = (*MODEL, *PRECISION, "seed", "video", *LORA, "model.base_dtype", "attention.teacher", "debug", *CUTTING)
_SAMPLING = (*PRECISION, "video", "generation", "attention")

_PIPELINE_FILES = (
    r"model_index\.json",
    r"[^/]+/[^/]+\.(json|safetensors|jinja|model)",
    r"[^/]+/(merges|vocab)\.txt",
)
_CARD_FILES = (r"README\.md", r"image\.png", r"samples\.(png|mp4)", r"comfyui\.json")
_TRAINING_FILES = (
    r"settings\.json",
    r"(best/|origin/)?checkpoint-\d+/(checkpoint\.json|[^/]+\.safetensors)",
    r"validation/(watch\.json|step-\d+\.mp4|\w+-[0-9a-f]{32}\.safetensors)",
)
ENCODED_TEXTS = r"[\w-]+\.safetensors"
EVALUATION_FILES = (
    r"rows\.png",
    r"scores\.safetensors",
    r"samples/\w+\.safetensors",
    r"(teacher|teacher_few_step|student|adapter)(-\d+)?(\.grid|\.worst-\d+)?\.mp4",
)

STAGES = {
    "base": Stage(
        work="base:run",
        reads=(),
        writes="base",
        files={"base": _PIPELINE_FILES},
        keys=MODEL,
        is_cache=True,
    ),
    "preprocess": Stage(
        work="preprocess:run",
        reads=("base",),
        writes="data",
        files={
            "raw": (r"videos2caption\.json", r"videos/(\d{3}|astronaut|cat|coffee|rocket)\.mp4"),
            "preprocessed": (
                r"data_\d+-\w{16}\.parquet",
                r"distillgate-data\.json",
                r"contact_sheet\.png",
                r"validation_prompts\.json",
                r"\.distillgate-work/.*",
                rf"(prompts|first_frames)/{ENCODED_TEXTS}",
            ),
        },
        on_all_ranks=True,
        is_cache=True,
    ),
    "pretrain": Stage(
        work="train:pretrain",
        reads=("base", "data"),
        writes="teacher",
        files={"stage1": _TRAINING_FILES, "teacher": _PIPELINE_FILES, "debug": (r"stage1\.jsonl",)},
        keys=(*_TRAINING, "stage1", "attention.stage1"),
        trains="stage1",
        on_all_ranks=True,
    ),
    "distill": Stage(
        work="train:distill",
        reads=("teacher", "data"),
        writes="stage2",
        files={"stage2": _TRAINING_FILES, "debug": (r"stage2\.jsonl",)},
        keys=(*_TRAINING, "stage2", "method", "generation.negative_prompt", "attention.backend", "attention.critic"),
        trains="stage2",
        on_all_ranks=True,
    ),
    "export": Stage(
        work="export:run",
        reads=("teacher", "stage2", "base"),
        writes="student",
        files={
            "student": (*_PIPELINE_FILES, *_CARD_FILES, r"sampling\.json"),
            "lora": (*_CARD_FILES, r"(pytorch_lora_weights|high_noise|low_noise)\.safetensors"),
        },
        keys=(*_SAMPLING, "export"),
    ),
    "generate": Stage(
        work="generate:run",
        reads=("student",),
        writes="generated",
        files={"generated": (r"video(-\d+)?\.mp4", r"image(-\d+)?\.png")},
        keys=(*_SAMPLING, *SCHEDULE),
    ),
    "evaluate": Stage(
        work="evaluate:run",
        reads=("teacher", "student", "data", "base"),
        writes="evaluation",
        files={"evaluation": EVALUATION_FILES},
        # The undistilled baseline is tried at stage 1's shift.
        keys=(*_SAMPLING, *SCHEDULE, "evaluation", "stage1.shift"),
        on_all_ranks=True,
    ),
}
PIPELINES = ("base", "teacher", "student")
MADE_BY = {stage.writes: name for name, stage in STAGES.items()}
TRAINING = {name: stage.trains for name, stage in STAGES.items() if stage.trains}


def reads(name: str, config: Config) -> tuple[str, ...]:
    parts = STAGES[name].reads
    if name in ("export", "evaluate") and not config.has_adapter:
        # They need `base/` only to write an adapter over it, and to judge that.
        return tuple(part for part in parts if part != "base")
    return parts


def stages_of(command: str, config: Config) -> list[str]:
    """`base` has no command: it is made on first use. So is a teacher that takes no training, and its prompts."""
    if command == "e2e":
        return list(STAGES)
    if command in ("pretrain", "distill") and not config.stage1.steps:
        stages = ["base"]
        if not config.has_clips:
            stages.append("preprocess")
        stages.append("pretrain")
        if command == "distill":
            stages.append("distill")
        return stages
    if "base" in reads(command, config):
        return ["base", command]
    return [command]


def trained_by(stages: list[str], config: Config) -> list[str]:
    """Of `stage1` and `stage2`, those that `stages` take at least one step of."""
    sections = [TRAINING[name] for name in stages if name in TRAINING]
    return [section for section in sections if getattr(config, section).steps]


def downstream(name: str) -> list[str]:
    """The stages that read what `name` writes, directly or not, in order."""
    found = [name]
    for later, stage in STAGES.items():
        if any(MADE_BY[needed] in found for needed in stage.reads):
            found.append(later)
    return found[1:]
