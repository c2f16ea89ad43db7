# @package _global_
# Real training on your data. Its root is never cleared. docs/method.md says where these numbers come from.
scale: full
root: data/${name}_full
resume: true

stage1:
  global_batch: ${round_up:8,${distributed.nproc}}

stage2:
  steps: 2000
  global_batch: ${round_up:8,${distributed.nproc}}

method:
  generator_update_interval: 2
  schedule_shift: 5.0
  teacher_guidance: 4.0
  sampler: euler
  # Timesteps pass through bfloat16, which would turn 999 into 1000.
  sigma_max: 0.995

validation: {every: 500}
checkpoint: {every: 100}
oracle: {reference: null}

when:
  euler:
    method: {regression_target: next}
  lora:
    model: {lora_layers: all}
    stage2: {student: {lr: 1.0e-4}, critic: {lr: 2.0e-5}}
