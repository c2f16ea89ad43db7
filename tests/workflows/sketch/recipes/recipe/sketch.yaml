# @package _global_
defaults:
  - _self_
  - /scale: auto

name: sketch
video: {height: 256, width: 256, num_frames: 33, fps: 12}
model: {family: sketch, init_from: null}

when:
  mini:
    stage1: {rival_clips: 0}
