# @package _global_
# Kandinsky 5 I2V Lite.
defaults:
  - _self_
  - /scale: auto

name: kandinsky5_i2v
video: {height: 512, width: 768, num_frames: 121, fps: 24}
model: {family: kandinsky5_i2v, init_from: kandinskylab/Kandinsky-5.0-I2V-Lite-5s-Diffusers, vae_tiling: true}

generation:
  # What the stock pipeline uses when it is given none.
  negative_prompt: >-
    Static, 2D cartoon, cartoon, 2d animation, paintings, images, worst quality, low quality, ugly, deformed,
    walking backwards

when:
  # These are for data.sample=dots, where the image leaves nothing to chance. `changing_dots` replaces them.
  toy:
    data: {sample: changing_dots}
    video: {num_frames: 17}
    stage1: {steps: 400}
    stage2: {steps: 160, student: {lr: 1.0e-4}, critic: {lr: 5.0e-4}}
    method: {teacher_guidance: 1.0, ema_decay: 0.9}
    validation: {every: 80}
    evaluation: {samples_per_clip: 8, teacher_guidance: [1.0]}
  changing_dots:
    stage1: {steps: 720}
    stage2: {steps: 640, student: {lr: 7.0e-4}, critic: {lr: 2.0e-3}}
    method: {teacher_guidance: 1.4, ema_decay: 0.97}
    validation: {every: 320}
    evaluation: {samples_per_clip: 20, teacher_guidance: [1.25]}
  mini:
    video: {num_frames: 17}
    stage1: {rival_clips: 0}
