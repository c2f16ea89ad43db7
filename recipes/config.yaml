# Later wins: this file, the recipe, the scale, what a root remembers, environment variables, the command line.
# These are the numbers of a real run. A recipe names the model and its video, and a scale changes the size.
defaults:
  - _self_

root: data/${name}_e2e
seed: 0
resume: false
repeat: null
device: auto
deterministic: false

model:
  transformer: null
  transformer_2: null
  loras: []
  mini: {width: 128, feed_forward: 384, blocks: 4}
  dtype: bfloat16
  base_dtype: null
  vae_dtype: float32
  vae_tiling: false
  activation_checkpointing: true
  compile: false
  lora_rank: 0
  lora_layers: blocks

stage1:
  steps: 2000
  global_batch: ${distributed.nproc}
  micro_batch: 1
  optimizer:
    {name: adamw, lr: 5.0e-5, betas: [0.9, 0.999], weight_decay: 1.0e-4, clip_norm: 1.0, schedule: constant, warmup_steps: 0}
  caption_dropout: 0.1
  shift: 5.0
  spread: 1.0
  pure_noise_share: 0.0
  position_aid: 0.0
  rival_clips: 0

stage2:
  steps: 4000
  init_from: null
  global_batch: ${distributed.nproc}
  micro_batch: 1
  student:
    {name: adamw, lr: 2.0e-6, betas: [0.0, 0.999], weight_decay: 0.01, clip_norm: 1.0, schedule: constant, warmup_steps: 0}
  critic:
    {name: adamw, lr: 8.0e-6, betas: [0.0, 0.999], weight_decay: 0.01, clip_norm: 1.0, schedule: constant, warmup_steps: 0}

method:
  generator_update_interval: 5
  student_steps: 4
  sampler: renoise
  schedule_shift: 1.0
  teacher_guidance: 4.5
  teacher_guidance_2: null
  score_shift: 5.0
  score_from_next_step: false
  sigma_min: 0.02
  sigma_max: 0.98
  gan_weight: 0.0
  ema_decay: 0.98
  regression_steps: 0
  regression_substeps: 4
  regression_lr: 0.0
  regression_huber: 0.0
  regression_target: end

generation:
  {prompt: null, prompt_file: null, image: null, prompt_count: 1, negative_prompt: "", seed: "${seed}", pipeline: null, seeds: null, output_dir: null}

evaluation:
  enabled: true
  prompts: held_out
  prompt_file: null
  max_prompts: 16
  samples_per_clip: 2
  teacher_steps: 50
  teacher_guidance: [5.0, 3.5]
  teacher_guidance_2: null
  teacher_shift: null
  feature_model: facebook/dinov2-small
  prompt_model: auto
  checker: false
  gate: true
  teacher: null
  student: null

data: {raw_dir: null, preprocessed_dir: null, encoding: null, sample: photos, prompts: null, buckets: [], windows: 1, prune: false}
offload: {components: [], exclude_modules: [], level: block, blocks_per_group: 1, to: cpu}
export: {weights: ema, checkpoint: null, lora_rank: 0, single_file: false}
validation: {every: 0, prompts: 6, seeds: 2, patience: 2}
checkpoint: {every: 500, keep: 2}
distributed: {nproc: 1, shard_size: null, sequence_parallel: 1}
cost: {gpu: null}
attention: {backend: TORCH_SDPA, sampling: null, teacher: TORCH_SDPA, critic: TORCH_SDPA, stage1: null}
debug: {config: null, recipe: null}
wandb: {mode: auto, project: distillgate}
oracle: {reference: auto, per_device: false, write_reference: false, good: [], least_change: 1.0e-4, tolerance: auto}
