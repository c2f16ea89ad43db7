# @package _global_
# Wan 2.2 TI2V-5B, from an image. docs/models.md names the other sizes.
defaults:
  - _self_
  - /scale: auto

name: wan_i2v
video: {height: 704, width: 1280, num_frames: 121, fps: 24}
model: {family: wan_i2v, init_from: Wan-AI/Wan2.2-TI2V-5B-Diffusers}

generation:
  # Wan's own.
  negative_prompt: "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"

when:
  # These are for data.sample=dots, where the image leaves nothing to chance. `changing_dots` replaces them.
  toy:
    data: {sample: changing_dots}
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
    stage1: {rival_clips: 0}
