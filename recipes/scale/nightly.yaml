# @package _global_
# The real model, a few steps of each stage.
scale: nightly
stage1: {steps: 3, optimizer: {lr: 1.0e-6}}
stage2: {steps: 3}
method: {generator_update_interval: 1}
export: {weights: student}
attention: {backend: ATTN_QAT_TRAIN}
evaluation: {max_prompts: 1, teacher_guidance: [5.0]}
checkpoint: {keep: 1}
oracle: {per_device: true}
