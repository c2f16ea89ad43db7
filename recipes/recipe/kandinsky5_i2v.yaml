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
  # The image leaves little to chance, so there is less to learn, and nothing to guide.
  toy:
    video: {num_frames: 17}
    stage1: {steps: 400}
    stage2: {steps: 160, student: {lr: 1.0e-4}, critic: {lr: 5.0e-4}}
    method: {teacher_guidance: 1.0, ema_decay: 0.9}
    validation: {every: 80}
    evaluation: {samples_per_clip: 8, teacher_guidance: [1.0]}
  mini:
    video: {num_frames: 17}
    stage1: {rival_clips: 0}
