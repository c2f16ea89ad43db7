"""The rules that a type alone cannot hold. Each refusal names the cause and the way out."""

import math
from collections.abc import Collection

from workflows.core import gpus
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config, DistributedConfig, StageConfig
from workflows.core.errors import Refusal, require_choice
from workflows.core.logs import counted

DTYPES = ("float32", "bfloat16")
MOST_BUCKETS = 256
OPTIMIZERS = ("stage1.optimizer", "stage2.student", "stage2.critic")

CHOICES: dict[str, tuple[str, ...]] = {
    "device": ("auto", "cpu", "cuda"),
    "model.dtype": DTYPES,
    "model.vae_dtype": DTYPES,
    "model.base_dtype": ("float8",),
    "model.mini.attention": ("nearby", "along_time"),
    "model.lora_layers": ("blocks", "all"),
    "oracle.tolerance": ("auto", "exact", "rerun"),
    "evaluation.prompts": ("held_out", "captions"),
    "offload.level": ("block", "leaf"),
    "offload.to": ("cpu", "disk"),
    "method.sampler": ("renoise", "euler"),
    "method.regression_target": ("end", "next"),
    "export.weights": ("ema", "student"),
    "wandb.mode": ("auto", "online", "offline", "disabled"),
    **{f"{key}.name": ("adamw", "muon") for key in OPTIMIZERS},
    **{f"{key}.schedule": ("constant", "linear", "cosine") for key in OPTIMIZERS},
}
AT_LEAST_ONE = (
    "video.fps",
    "model.mini.width",
    "model.mini.feed_forward",
    "model.mini.blocks",
    "offload.blocks_per_group",
    "data.windows",
    "stage1.global_batch",
    "stage1.micro_batch",
    "stage2.steps",
    "stage2.global_batch",
    "stage2.micro_batch",
    "method.generator_update_interval",
    "method.student_steps",
    "method.schedule_shift",
    "method.teacher_guidance",
    "method.teacher_guidance_2",
    "method.regression_substeps",
    "generation.prompt_count",
    "evaluation.max_prompts",
    "evaluation.samples_per_clip",
    "evaluation.teacher_steps",
    "evaluation.teacher_guidance",
    "evaluation.teacher_guidance_2",
    "evaluation.teacher_shift",
    "validation.prompts",
    "validation.seeds",
    "checkpoint.keep",
    "distributed.nproc",
    "distributed.shard_size",
    "distributed.sequence_parallel",
)
POSITIVE = (
    "stage1.shift",
    "stage1.spread",
    "method.score_shift",
    "method.sigma_min",
    *(f"{optimizer}.lr" for optimizer in OPTIMIZERS),
    *(f"{optimizer}.clip_norm" for optimizer in OPTIMIZERS),
)
BELOW_ONE = (
    "stage1.caption_dropout",
    "stage1.pure_noise_share",
    "method.ema_decay",
    *(f"{optimizer}.betas" for optimizer in OPTIMIZERS),
)


def check(config: Config, trained: Collection[str] = ("stage1", "stage2")) -> None:
    """`trained` names the stages that the command trains. The batches and steps of the others do not matter."""
    for key, value in settings_of(config).items():
        _check_key(key, value)
    for name in trained:
        _check_batch(name, getattr(config, name), config.distributed)
    if trained and not config.stage1.steps and config.model.init_from is None:
        raise Refusal("stage1.steps=0 distils model.init_from as it is, and that is null. Name a trained pipeline.")
    _check_together(config)


def _check_key(key: str, value: object) -> None:
    if key == "data.buckets":  # `Config.buckets` reads them.
        return
    if not isinstance(value, list):
        _check_value(key, value)
        return
    for item in value:
        _check_value(key, item)
    if key.endswith(".betas") and len(value) != 2:
        raise Refusal(f"{key}={value} must hold two values, such as [0.9,0.999].")


def _check_together(config: Config) -> None:
    method = config.method
    if config.cost.gpu is not None:
        gpus.named(config.cost.gpu)
    if not method.sigma_min < method.sigma_max <= 1:
        raise Refusal(f"method.sigma_min={method.sigma_min} must lie below method.sigma_max={method.sigma_max} <= 1.")
    if method.schedule_shift > 15:
        raise Refusal(f"method.schedule_shift={method.schedule_shift} leaves every step at pure noise. Use 1 to 15.")
    if config.stage1.spread > 3:
        raise Refusal(f"stage1.spread={config.stage1.spread} leaves few sigmas between the two ends. Use at most 3.")
    if not config.evaluation.teacher_guidance:
        raise Refusal("evaluation.teacher_guidance is empty. Give at least one value, such as [5.0].")
    if config.generation.prompt is not None and config.generation.prompt_file is not None:
        raise Refusal("generation.prompt and generation.prompt_file are both set. Keep one.")
    if config.generation.prompt is not None and not config.generation.prompt.strip():
        raise Refusal("generation.prompt is empty. Give a prompt, or null for the dataset's first caption.")
    if config.oracle.write_reference and config.oracle.reference is None:
        raise Refusal("A golden is to be recorded, but oracle.reference is null. Give it a path, or auto.")
    if config.model.init_from is None and config.model.vae_dtype != "float32":
        raise Refusal("The mini VAE only works in float32. Set model.vae_dtype=float32.")
    if config.model.base_dtype and not config.model.lora_rank:
        raise Refusal("model.base_dtype=float8 stores the frozen weights under an adapter. Set model.lora_rank=64 too.")
    if config.model.base_dtype and (config.debug.config or config.debug.recipe):
        raise Refusal("The precision features read a layer's weight as it is stored. Leave model.base_dtype out.")
    if config.export.weights == "ema" and method.ema_decay == 0:
        raise Refusal("export.weights=ema, but method.ema_decay=0 keeps no average. Set export.weights=student.")
    if len(config.buckets) > MOST_BUCKETS:
        raise Refusal(f"data.buckets lists {len(config.buckets)} geometries, and the limit is {MOST_BUCKETS}.")
    if not config.root.strip():
        raise Refusal("root is empty. Give a folder for the run.")
    try:
        b"a".decode(config.data.encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise Refusal(f"data.encoding={config.data.encoding} is not an encoding, such as cp1252 or gbk.") from None


def _check_value(key: str, value: object) -> None:
    if key in CHOICES and value is not None:
        require_choice(key, str(value), CHOICES[key])
    if isinstance(value, dict | list):
        raise Refusal(f"{key} takes plain values, not {value}.")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return
    if not math.isfinite(value) or not 0 <= value < 2**63:
        raise Refusal(f"{key}={value} must be a finite number, and not negative.")
    if key in AT_LEAST_ONE and value < 1:
        raise Refusal(f"{key}={value} must be at least 1.")
    if key in POSITIVE and value == 0:
        raise Refusal(f"{key}={value} must be above 0.")
    if key in BELOW_ONE and value >= 1:
        raise Refusal(f"{key}={value} must be below 1.")


def _check_batch(name: str, stage: StageConfig, ranks: DistributedConfig) -> None:
    if ranks.shard_size and ranks.nproc % ranks.shard_size:
        raise Refusal(f"distributed.shard_size={ranks.shard_size} must divide the {ranks.nproc} ranks.")
    # A degree that does not divide the ranks is refused later, when the model's own limits can be named too.
    if not stage.steps or ranks.nproc % ranks.sequence_parallel:
        return
    together = ranks.replicas * stage.micro_batch
    if stage.global_batch % together:
        replicas = counted(ranks.replicas, "rank" if ranks.sequence_parallel == 1 else "group")
        raise Refusal(
            f"{name}.global_batch={stage.global_batch} does not divide over {replicas} with "
            f"{name}.micro_batch={stage.micro_batch}.\nMake it a multiple of {together}."
        )
