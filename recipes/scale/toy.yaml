# @package _global_
# A generated world of drifting dots, small enough for a CPU and hard enough that distillation matters.
scale: toy
root: data/${name}_toy
video: {height: 64, width: 64, num_frames: 9, fps: 8}
data: {sample: dots}

model:
  init_from: null
  mini: {feed_forward: 256, blocks: 3, attention: along_time}
  dtype: float32
  vae_tiling: false
  activation_checkpointing: false

stage1:
  steps: 960
  global_batch: 16
  micro_batch: 16
  optimizer: {name: muon, lr: 8.0e-3, betas: [0.9, 0.99], weight_decay: 0.0, clip_norm: 3.0, schedule: linear, warmup_steps: 20}
  pure_noise_share: 0.03

stage2:
  steps: 520
  global_batch: 16
  micro_batch: 16
  student: {name: muon, lr: 7.0e-4, weight_decay: 0.0, schedule: linear}
  critic: {lr: 2.0e-3, weight_decay: 0.0, schedule: linear}

method:
  generator_update_interval: 2
  teacher_guidance: 1.45
  schedule_shift: 2.0
  score_shift: 2.0
  score_from_next_step: true
  ema_decay: 0.97

validation: {every: 130, prompts: 8, seeds: 4, patience: 1}

# The seed is fixed so that a run with another training seed is still judged against the golden.
generation: {negative_prompt: "", seed: 0}
evaluation: {samples_per_clip: 20, teacher_steps: 30, teacher_guidance: [1.75], feature_model: null, checker: true}

# docs/results.md has the ablation behind these.
when:
  euler:
    stage2: {steps: 900}
    validation: {every: 225}
  # `make demo CLIPS=FOLDER`. Real clips need more pixels than dots do, and each place must see its neighbours.
  own_clips:
    root: data/${name}_clips
    video: {height: 80, width: 80, fps: 12}
    data: {windows: 16}
    model: {mini: {width: 160, feed_forward: 384, blocks: 4, attention: nearby}}
    stage1:
      {steps: 5000, global_batch: 8, micro_batch: 8, optimizer: {lr: 5.0e-3}, spread: 1.2, position_aid: 0.3}
    stage2: {steps: 500, global_batch: 8, micro_batch: 8, student: {lr: 2.0e-4}, critic: {lr: 1.0e-3}}
    method: {sampler: euler, teacher_guidance: 1.8, schedule_shift: 3.0, score_shift: 3.0, score_from_next_step: false, ema_decay: 0.95}
    validation: {every: 0}
    evaluation:
      prompts: captions
      max_prompts: 6
      samples_per_clip: 2
      teacher_steps: 20
      teacher_guidance: [2.5]
      feature_model: facebook/dinov2-small
      prompt_model: null
      checker: false
    oracle: {reference: null}
  two_steps:
    stage2: {steps: 700, student: {lr: 7.0e-4}, critic: {name: muon, lr: 3.0e-3}}
    method:
      {schedule_shift: 1.0, teacher_guidance: 1.3, ema_decay: 0.95, regression_steps: 120, regression_substeps: 3, regression_lr: 3.0e-3, regression_huber: 0.05}
    validation: {every: 350}
  one_step:
    stage2: {steps: 660, student: {lr: 8.0e-4}, critic: {name: muon, lr: 3.0e-3}}
    method:
      {score_shift: 5.0, teacher_guidance: 1.35, ema_decay: 0.9, regression_steps: 260, regression_substeps: 6, regression_lr: 4.0e-3, regression_huber: 0.05}
    validation: {every: 330}
  lora:
    model: {lora_layers: all}
    stage2: {student: {lr: 2.0e-3}, critic: {name: muon, lr: 4.0e-3}}
  # Their recipes warm the student up, and higher rates would undo that, with LoRA too.
  two_experts:
    stage2: {student: {lr: 2.0e-4}, critic: {lr: 1.0e-3}}
