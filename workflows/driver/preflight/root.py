"""Whether the root may be used, and holds what the stages read."""

import logging
from pathlib import Path

from workflows.core import records
from workflows.core.chain import MADE_BY, MODEL, PIPELINES, STAGES, downstream
from workflows.core.config.compose import changes, settings_of
from workflows.core.errors import Refusal
from workflows.evaluation.early_stopping import BEST
from workflows.models import source
from workflows.stages import lineage, resume
from workflows.stages.plan import Plan
from workflows.training import checkpoints

log = logging.getLogger(__name__)

READ_AT_THE_START: tuple[str, ...] = ("generation.prompt_file", "evaluation.prompt_file", "debug.config")
READ_AT_THE_START += ("evaluation.feature_model", "evaluation.prompt_model", "data.prompts", "generation.image")


def check_usable(plan: Plan, config_dir: Path | None) -> None:
    config, run = plan.config, plan.run
    run.check_ours()
    full = f"root={run.root} holds a scale=full run, which is never cleared."
    if run.scale == "full" and config.scale != "full":
        raise Refusal(f"{full} Choose another root.")
    if run.scale not in (None, config.scale) and not plan.clears_root:
        raise Refusal(f"root={run.root} holds a scale={run.scale} run. Set scale={run.scale}, or choose another root.")
    trained = any(checkpoints.numbered(run / folder) for folder in plan.training_folders)
    if config.scale == "full" and not config.resume and trained:
        raise Refusal(f"{full} Resume it, or choose another root.")
    inputs = {"the raw dataset": config.data.raw_dir if plan.judged else None, "the golden": plan.golden}
    inputs |= {"model.init_from": config.model.init_from}
    inputs |= {f"oracle.good[{index}]": clip for index, clip in enumerate(config.oracle.good)}
    if plan.clears_root:
        run.check_holds_no_run()
        inputs |= {"the preprocessed data": config.data.preprocessed_dir, "the working directory": "."}
        inputs |= {"--config-dir": str(config_dir) if config_dir else None, **settings_of(config, *READ_AT_THE_START)}
    run.check_holds_none({key: value for key, value in inputs.items() if value != "auto"})


def check_inputs(plan: Plan) -> None:
    """What earlier commands left for this one must be finished, up to date and whole."""
    run, wants_best = plan.run, plan.config.export.checkpoint == BEST
    named, own = None if wants_best else plan.config.export.checkpoint, run / "stage2" / (BEST * wants_best)
    parts = [part for part in plan.reads if part != "data" and MADE_BY[part] not in plan.stages]
    for part in reversed([part for part in parts if part in PIPELINES]):
        if not (run.manifest(MADE_BY[part]) and (run / part).is_dir()):
            raise Refusal(f"root={run.root} has no finished {part}/. {_run_first(plan, MADE_BY[part])}")
        if fault := source.damage(run / part, plan.outline):
            raise Refusal(f"{run / part} is not whole: {fault}. {_run_first(plan, MADE_BY[part])}")
    # A checkpoint of an unfinished stage 2 may be exported, and so may one from elsewhere.
    if "stage2" in parts:
        if not (Path(named).is_dir() if named else checkpoints.numbered(own)):
            watched = "Only validation keeps a best one: set validation.every below stage2.steps. " * wants_best
            raise Refusal(f"There is no checkpoint in {named or own}. {watched}{_run_first(plan, 'distill')}")
        resume.check_exportable(plan.config, Path(named).parent if named else run / "stage2", run / "teacher")
    for part in reversed(parts):
        if (part == "stage2" and named) or not (manifest := lineage.read(plan, MADE_BY[part])):
            continue
        if cause := manifest.get("outdated_by"):
            raise Refusal(
                f"{run / part} is out of date: {cause} ran after it was made. {_run_first(plan, MADE_BY[part])}"
            )
        if part in PIPELINES and manifest["wrote"] != {part: lineage.digest(plan, part)}:
            log.warning("%s was changed after %s wrote it. It is used as it is now.", run / part, MADE_BY[part])


def _run_first(plan: Plan, maker: str) -> str:
    earlier = [name for name, stage in STAGES.items() if maker in downstream(name) and not stage.is_cache]
    due = [name for name in earlier if (lineage.read(plan, name) or {"outdated_by": True}).get("outdated_by")]
    return f"Run {', then '.join(f'`python -m workflows.{name}`' for name in (*due, maker))} first."


def check_resume(plan: Plan) -> None:
    config, run = plan.config, plan.run
    base = None if plan.clears_root else run.manifest("base")
    if base and (changed := changes(base["inputs"], settings_of(config, *MODEL))):
        raise Refusal(
            f"root={run.root} holds another model ({'; '.join(changed)}). Put that back, or choose another root."
        )
    for folder in plan.training_folders if config.resume else ():
        if not (folder == "stage2" and _has_new_teacher(plan)):
            resume.check_resumable(config, run / folder, plan.trained_on(folder))


def _has_new_teacher(plan: Plan) -> bool:
    """Stage 2 then starts again, so what its checkpoints were trained with no longer binds it."""
    began, made = records.read_record(plan.run / "stage2" / resume.SETTINGS), lineage.read(plan, "pretrain")
    if not (began and made) or began["start"] == records.digest(plan.run / "teacher" / "transformer"):
        return False
    return bool(made["wrote"] == {"teacher": lineage.digest(plan, "teacher")})
