"""Every key of a run. Values live in `recipes/`; docs/configuration.md says what each key means."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from workflows.core.geometry import Geometry, read_bucket

# One weight, or one for the high-noise expert and one for the low-noise one.
Guidance = float | tuple[float, float]


def guidance_of(weight: float, low_noise: float | None) -> Guidance:
    return weight if low_noise is None else (weight, low_noise)


@dataclass(frozen=True)
class MiniSize:
    width: int = MISSING
    feed_forward: int = MISSING
    blocks: int = MISSING
    attention: str = "nearby"


@dataclass(frozen=True)
class ModelConfig:
    family: str = MISSING
    init_from: str | None = None
    mini: MiniSize = field(default_factory=MiniSize)
    dtype: str = MISSING
    vae_dtype: str = MISSING
    vae_tiling: bool = MISSING
    activation_checkpointing: bool = MISSING
    compile: bool = MISSING
    lora_rank: int = MISSING
    lora_layers: str = "blocks"
    transformer: str | None = None
    transformer_2: str | None = None
    loras: list[str] = field(default_factory=list)
    base_dtype: str | None = None


@dataclass(frozen=True)
class OffloadConfig:
    components: list[str] = field(default_factory=list)
    exclude_modules: list[str] = field(default_factory=list)
    level: str = MISSING
    blocks_per_group: int = MISSING
    to: str = MISSING


@dataclass(frozen=True)
class DataConfig:
    raw_dir: str | None = None
    preprocessed_dir: str | None = None
    encoding: str | None = None
    sample: str = MISSING
    prompts: str | None = None
    buckets: list[Any] = field(default_factory=list)
    windows: int = 1
    prune: bool = False


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = MISSING
    lr: float = MISSING
    betas: list[float] = MISSING
    weight_decay: float = MISSING
    clip_norm: float = MISSING
    schedule: str = MISSING
    warmup_steps: int = MISSING


@dataclass(frozen=True)
class StageConfig:
    steps: int = MISSING
    global_batch: int = MISSING
    micro_batch: int = MISSING


@dataclass(frozen=True)
class Stage1Config(StageConfig):
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    caption_dropout: float = MISSING
    shift: float = MISSING
    spread: float = MISSING
    pure_noise_share: float = MISSING
    position_aid: float = MISSING
    rival_clips: int = MISSING


@dataclass(frozen=True)
class Stage2Config(StageConfig):
    student: OptimizerConfig = field(default_factory=OptimizerConfig)
    critic: OptimizerConfig = field(default_factory=OptimizerConfig)
    init_from: str | None = None


@dataclass(frozen=True)
class MethodConfig:
    generator_update_interval: int = MISSING
    student_steps: int = MISSING
    schedule_shift: float = MISSING
    teacher_guidance: float = MISSING
    score_shift: float = MISSING
    score_from_next_step: bool = MISSING
    sigma_min: float = MISSING
    sigma_max: float = MISSING
    gan_weight: float = MISSING
    ema_decay: float = MISSING
    regression_steps: int = MISSING
    regression_substeps: int = MISSING
    regression_lr: float = 0.0
    regression_huber: float = 0.0
    regression_target: str = "end"
    sampler: str = "renoise"
    teacher_guidance_2: float | None = None

    @property
    def guidance(self) -> Guidance:
        return guidance_of(self.teacher_guidance, self.teacher_guidance_2)


@dataclass(frozen=True)
class ExportConfig:
    weights: str = MISSING
    checkpoint: str | None = None
    lora_rank: int = 0
    single_file: bool = False


@dataclass(frozen=True)
class GenerationConfig:
    prompt: str | None = None
    prompt_file: str | None = None
    image: str | None = None
    prompt_count: int = MISSING
    negative_prompt: str = MISSING
    seed: int = MISSING
    pipeline: str | None = None
    seeds: Any = None  # A count, or a list.
    output_dir: str | None = None


@dataclass(frozen=True)
class EvaluationConfig:
    enabled: bool = MISSING
    prompt_file: str | None = None
    max_prompts: int = MISSING
    samples_per_clip: int = MISSING
    teacher_steps: int = MISSING
    teacher_guidance: list[float] = MISSING
    feature_model: str | None = None
    prompt_model: str | None = None
    prompts: str = MISSING
    checker: bool = MISSING
    gate: bool = MISSING
    teacher: str | None = None
    student: Any = None  # One, or a list.
    teacher_guidance_2: float | None = None
    teacher_shift: float | None = None


@dataclass(frozen=True)
class ValidationConfig:
    every: int = MISSING
    prompts: int = MISSING
    seeds: int = MISSING
    patience: int = MISSING


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = MISSING
    keep: int = MISSING


@dataclass(frozen=True)
class DistributedConfig:
    nproc: int = MISSING
    shard_size: int | None = None
    sequence_parallel: int = 1

    @property
    def replicas(self) -> int:
        """How many samples are worked on side by side."""
        return self.nproc // self.sequence_parallel


@dataclass(frozen=True)
class CostConfig:
    gpu: str | None = None


@dataclass(frozen=True)
class AttentionConfig:
    backend: str = MISSING
    sampling: str | None = None
    teacher: str = MISSING
    critic: str = MISSING
    stage1: str | None = None


@dataclass(frozen=True)
class DebugConfig:
    config: str | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class WandbConfig:
    mode: str = MISSING
    project: str = MISSING


@dataclass(frozen=True)
class OracleConfig:
    reference: str | None = MISSING
    per_device: bool = MISSING
    write_reference: bool = MISSING
    good: list[str] = field(default_factory=list)
    least_change: float = MISSING
    tolerance: str = MISSING


@dataclass(frozen=True)
class Config:
    name: str = MISSING
    scale: str = MISSING
    root: str = MISSING
    seed: int = MISSING
    resume: bool = MISSING
    repeat: str | None = None
    device: str = MISSING
    deterministic: bool = MISSING
    video: Geometry = field(default_factory=lambda: Geometry(MISSING, MISSING, MISSING, MISSING))
    model: ModelConfig = field(default_factory=ModelConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    data: DataConfig = field(default_factory=DataConfig)
    stage1: Stage1Config = field(default_factory=Stage1Config)
    stage2: Stage2Config = field(default_factory=Stage2Config)
    method: MethodConfig = field(default_factory=MethodConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    cost: CostConfig = field(default_factory=CostConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    oracle: OracleConfig = field(default_factory=OracleConfig)

    @property
    def has_clips(self) -> bool:
        return self.stage1.steps > 0 or not self.data.prompts

    @property
    def buckets(self) -> tuple[Geometry, ...]:
        return tuple(dict.fromkeys(read_bucket(each, self.video) for each in self.data.buckets))

    @property
    def has_adapter(self) -> bool:
        return bool(self.model.lora_rank or self.export.lora_rank)
