# @package _global_
# Kandinsky 5 T2V Lite. These are the numbers of a real run; a scale changes some of them.
defaults:
  - _self_
  - /scale: auto

name: kandinsky5
video: {height: 512, width: 768, num_frames: 121, fps: 24}

model:
  family: kandinsky5
  init_from: kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers
  mini: {width: 128, feed_forward: 384, blocks: 4}
  dtype: bfloat16
  vae_dtype: float32
  vae_tiling: true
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
  global_batch: ${distributed.nproc}
  micro_batch: 1
  student:
    {name: adamw, lr: 2.0e-6, betas: [0.0, 0.999], weight_decay: 0.01, clip_norm: 1.0, schedule: constant, warmup_steps: 0}
  critic:
    {name: adamw, lr: 8.0e-6, betas: [0.0, 0.999], weight_decay: 0.01, clip_norm: 1.0, schedule: constant, warmup_steps: 0}

method:
  generator_update_interval: 5
  student_steps: 4
  schedule_shift: 1.0
  teacher_guidance: 4.5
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

generation:
  prompt: null
  prompt_file: null
  # What the stock pipeline uses when it is given none.
  negative_prompt: >-
    Static, 2D cartoon, cartoon, 2d animation, paintings, images, worst quality, low quality, ugly, deformed,
    walking backwards
  seed: ${seed}

evaluation:
  enabled: true
  prompt_file: null
  max_prompts: 16
  samples_per_clip: 2
  teacher_steps: 50
  teacher_guidance: [5.0, 3.5]
  feature_model: facebook/dinov2-small
