"""What each command's --help says after its options."""

_RUN = """\
  +recipe=NAME                   kandinsky5, wan or wan_a14b; each also with _i2v
  scale=toy|mini|nightly|full    the size of the model, the video and the training"""
_ROOT = """\
  root=FOLDER                    the run. Each key that you do not give is taken from it"""

# By command: an example of its arguments, and its main keys.
_COMMANDS = {
    "e2e": (
        "+recipe=kandinsky5 scale=mini root=runs/first",
        f"""{_RUN}
  root=FOLDER                    where the run is kept
  resume=true                    continue the run in the root, with its keys
  data.raw_dir=FOLDER            your clips and captions
  model.init_from=FOLDER|NAME    the diffusers pipeline to start from
  model.transformer=FILE         a single .safetensors in place of its transformer
  model.loras=[FILE:0.8,...]     adapters to merge into it first
  data.prompts=FILE              distil on prompts; with stage1.steps=0 no clips are needed
  export.lora_rank=N             also write the student as an adapter; model.lora_rank=N trains one
  stage1.steps=N stage2.steps=N  how long to fine-tune, and to distil
  generation.prompt=TEXT         the prompt of the video that is judged
  oracle.reference=FILE|null     the golden; DISTILLGATE_WRITE_REFERENCE=1 records it
  stage2.init_from=CHECKPOINT    begin stage 2 again from there, with other settings
  distributed.nproc=N            how many GPUs to work on""",
    ),
    "plan": (
        "+recipe=wan_a14b stage1.steps=0 model.lora_rank=64 cost.gpu=H100",
        f"""{_RUN}
  cost.gpu=NAME|SIZE             the GPU, such as H100, A100-40GB or 24GB
  distributed.nproc=N            how many of them
  It takes every other key of e2e as well. Here status 1 means that the job does not fit.""",
    ),
    "preprocess": (
        "+recipe=kandinsky5 scale=mini root=runs/first data.raw_dir=my/clips",
        f"""{_RUN}
{_ROOT}
  data.raw_dir=FOLDER            your clips and captions
  data.preprocessed_dir=FOLDER   where the encoded clips are kept
  data.buckets=[WxHxF,...]       several sizes and lengths
  data.windows=N                 several samples from each clip
  data.prune=true                drop cached samples that this run does not use""",
    ),
    "pretrain": (
        "root=runs/first stage1.steps=500",
        f"""{_ROOT}
  resume=true                    continue from the last checkpoint
  stage1.steps=N                 how long to fine-tune the teacher; 0 takes model.init_from as it is
  stage1.optimizer.lr=X          the learning rate
  distributed.nproc=N            how many GPUs to train on""",
    ),
    "distill": (
        "root=runs/first stage2.steps=800",
        f"""{_ROOT}
  resume=true                    continue from the last checkpoint
  stage2.steps=N                 how long to distil
  stage2.student.lr=X            the student's learning rate; stage2.critic.lr is the critic's
  method.student_steps=N         how many steps the student samples in
  distributed.nproc=N            how many GPUs to train on""",
    ),
    "export": (
        "root=runs/first export.lora_rank=32",
        f"""{_ROOT}
  export.checkpoint=FOLDER|best  which checkpoint; the newest by default
  export.weights=ema|student     the moving average, or the last weights
  export.lora_rank=N             also write the student as an adapter""",
    ),
    "generate": (
        "generation.pipeline=runs/first generation.prompt_file=prompts.txt generation.seeds=5",
        """\
  generation.pipeline=MODEL      a run, a pipeline, an adapter or a checkpoint
  generation.prompt=TEXT         one prompt; generation.prompt_file=FILE gives many
  generation.image=FILE          the image to start from, for an image-to-video model
  generation.seeds=N|[A,B]       a count, or a list
  generation.output_dir=FOLDER   where the videos go
  model.init_from=FOLDER|NAME    another pipeline to put under an adapter
  model.transformer=FILE         a single .safetensors in place of the pipeline's transformer
  model.loras=[FILE:0.8,...]     adapters to merge into it first
  method.student_steps=N         the steps, for a student that does not state its own
  distributed.nproc=N            how many GPUs to sample on
  root=FOLDER                    in place of generation.pipeline: make that run's judged video again""",
    ),
    "evaluate": (
        "evaluation.teacher=runs/first 'evaluation.student=[runs/first,runs/second]'",
        """\
  evaluation.student=MODEL|[...] runs, pipelines, adapters or checkpoints
  evaluation.teacher=MODEL       by default, the teacher of the first student's run
  evaluation.prompt_file=FILE    prompts that the students never trained on
  evaluation.max_prompts=N       how many of them are used
  evaluation.samples_per_clip=N  seeds for each prompt
  distributed.nproc=N            how many GPUs to sample on
  root=FOLDER                    where comparison/ goes; with no model named, evaluate that run again""",
    ),
    "memory": (
        "+recipe=wan scale=full model.lora_rank=64 distributed.nproc=8",
        f"""{_RUN}
  model.lora_rank=N              train adapters over one frozen base
  distributed.nproc=N            how many GPUs
  video.num_frames=N             the length of the video; video.height and video.width give its size
  cost.gpu=NAME                  the GPU that the hours are for
  It takes every other key of e2e as well.""",
    ),
    "benchmark": (
        "root=runs/first --model student",
        f"""{_RUN}
{_ROOT}
  generation.pipeline=MODEL      time this model, in place of the root's
  generation.prompt=TEXT         the prompt
  attention.sampling=NAME        the attention backend
  model.compile=true             compile each block""",
    ),
    "conformance": (
        "+recipe=wan",
        """\
  +recipe=NAME                   the recipe of the family to test
  root=FOLDER                    keep the trial run here
  video.height=N video.width=N   the size to test at
  It takes every other key of e2e as well, but builds its own pipeline.""",
    ),
}


def epilog(command: str) -> str:
    example, keys = _COMMANDS[command]
    return (
        f"example:\n  %(prog)s {example}\n\n"
        f"main keys (docs/configuration.md has them all):\n{keys}\n\n"
        "Exit status: 0 passed, 1 judged bad, 2 refused, 3 broke."
    )
