# @package _global_
# The same classes and stages at about a million parameters, built offline.
scale: mini
video: {height: 176, width: 176, num_frames: 13, fps: 12}

model: {init_from: null, dtype: float32, vae_tiling: false, activation_checkpointing: false}

stage1:
  steps: 2000
  optimizer: {name: muon, lr: 4.0e-3, betas: [0.9, 0.99], weight_decay: 0.0, clip_norm: 10.0, schedule: linear, warmup_steps: 20}
  shift: 10.0
  spread: 1.35
  pure_noise_share: 0.03
  position_aid: 0.3
  rival_clips: 3

stage2:
  steps: 450
  student: {lr: 1.0e-4, weight_decay: 0.0, schedule: linear}
  critic: {lr: 4.0e-4, weight_decay: 0.0, schedule: linear}

method:
  generator_update_interval: 2
  teacher_guidance: 1.0
  schedule_shift: 10.0
  score_from_next_step: true
  sigma_max: 0.995
  ema_decay: 0.9

validation: {every: 500}

# A model trained from nothing knows only the empty caption as "no caption".
generation: {negative_prompt: ""}
evaluation:
  {prompts: captions, max_prompts: 4, samples_per_clip: 3, teacher_steps: 25, teacher_guidance: [1.0, 1.5], feature_model: null}
