# @package _global_
# Wan 2.2 I2V-A14B, which has two experts.
defaults:
  - _self_
  - /scale: auto

name: wan_a14b_i2v
video: {height: 480, width: 832, num_frames: 81, fps: 16}
model: {family: wan_a14b_i2v, init_from: Wan-AI/Wan2.2-I2V-A14B-Diffusers}
method: {sampler: euler}
generation:
  # Wan's own.
  negative_prompt: "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"

when:
  # The teacher as its makers run it, and the student as ComfyUI's templates do.
  full: &published
    method: {schedule_shift: 5.0, teacher_guidance: 3.5}
    evaluation: {teacher_steps: 40, teacher_shift: 5.0, teacher_guidance: [3.5]}
  nightly: *published
  toy:
    data: {sample: changing_dots}
    stage1: {steps: 1800, position_aid: 0.3}
    # Most of the picture is settled in the last, long step. Without the warm-up, its dots often come out blended.
    method:
      schedule_shift: 5.0
      teacher_guidance: 1.4
      regression_steps: ${percent:18,${stage2.steps}}
      regression_substeps: 3
      regression_lr: 2.0e-3
      regression_huber: 0.05
    evaluation: {teacher_guidance: [1.25]}
  mini:
    stage1: {steps: 3000, rival_clips: 0}
    method: {schedule_shift: 5.0}
