# Later wins: this file, the recipe, the scale, what a root remembers, environment variables, the command line.
defaults:
  - _self_

root: data/${name}_e2e
seed: 0
resume: false
device: auto
deterministic: false

data: {raw_dir: null, preprocessed_dir: null, encoding: null, sample: photos, prompts: null, buckets: [], windows: 1, prune: false}
offload: {components: [], exclude_modules: [], level: block, blocks_per_group: 1, to: cpu}
export: {weights: ema, checkpoint: null, lora_rank: 0}
validation: {every: 0, prompts: 6, seeds: 2, patience: 2}
checkpoint: {every: 500, keep: 2}
distributed: {nproc: 1, shard_size: null, sequence_parallel: 1}
cost: {gpu: null}
attention: {backend: TORCH_SDPA, sampling: null, teacher: TORCH_SDPA, critic: TORCH_SDPA, stage1: null}
debug: {config: null, recipe: null}
wandb: {mode: auto, project: distillgate}
oracle: {reference: auto, per_device: false, write_reference: false, good: [], least_change: 1.0e-4, tolerance: auto}
evaluation: {prompts: held_out, prompt_model: auto, checker: false, gate: true, teacher: null, student: null}
generation: {prompt_count: 1, pipeline: null, seeds: null, output_dir: null}
