# @package _global_
# The real model, a few steps of each stage.
scale: nightly
stage1: {steps: 3, optimizer: {lr: 1.0e-6}}
stage2: {steps: 3}
method: {generator_update_interval: 1}
export: {weights: student}
# Sampling in four bits would turn the last bit of a gradient into another video.
attention: {backend: ATTN_QAT_TRAIN, sampling: TORCH_SDPA}
deterministic: true
# Three steps distil nothing, so the student cannot be good, and moves very little.
evaluation: {prompts: captions, max_prompts: 1, teacher_guidance: [5.0], prompt_model: null, gate: false}
checkpoint: {keep: 1}
oracle: {per_device: true, least_change: 1.0e-6}
