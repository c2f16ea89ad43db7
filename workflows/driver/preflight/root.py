"""Whether the root may be used, and holds what the stages read."""

import logging
import os
from pathlib import Path

from workflows.core import records
from workflows.core.chain import MADE_BY, MODEL, PIPELINES, STAGES, downstream
from workflows.core.config.compose import changes, settings_of
from workflows.core.config.printing import command
from workflows.core.errors import Refusal
from workflows.core.folder import SINGLE_FILES
from workflows.evaluation.early_stopping import BEST
from workflows.models import source
from workflows.models.overlay import Overlay
from workflows.stages import going_back, lineage, resume
from workflows.stages.plan import Plan
from workflows.training import checkpoints

log = logging.getLogger(__name__)

READ_AT_THE_START = (
    "data.prompts",
    "generation.prompt_file",
    "generation.image",
    "evaluation.prompt_file",
    "evaluation.feature_model",
    "evaluation.prompt_model",
    "debug.config",
)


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
    if config.export.single_file and "export" in plan.stages:
        for name in SINGLE_FILES.values():
            if os.path.lexists(run / name) and run / name not in run.single_files:
                raise Refusal(f"export.single_file would replace {run / name}, which is not ours. Move it away.")

    inputs = {"the raw dataset": config.data.raw_dir if plan.judged else None, "the golden": plan.golden}
    inputs |= {"model.init_from": config.model.init_from}
    inputs |= {f"the model's file {path.name}": str(path) for path in Overlay.of(config.model).files}
    inputs |= {f"oracle.good[{index}]": clip for index, clip in enumerate(config.oracle.good)}
    if plan.clears_root:
        run.check_holds_no_run()
        inputs |= {"the preprocessed data": config.data.preprocessed_dir, "the working directory": "."}
        inputs |= {"repeat": config.repeat}
        if config.stage2.init_from != going_back.TEACHER:
            inputs[going_back.KEY] = config.stage2.init_from
        inputs |= {"--config-dir": str(config_dir) if config_dir else None, **settings_of(config, *READ_AT_THE_START)}
    run.check_holds_none({key: value for key, value in inputs.items() if value != "auto"})


def check_inputs(plan: Plan) -> None:
    """What earlier commands left for this one must be finished, up to date and whole."""
    run = plan.run
    parts = [part for part in reversed(plan.reads) if part != "data" and MADE_BY[part] not in plan.stages]
    for part in parts:
        if part in PIPELINES:
            _require_whole(plan, part)
    if "stage2" in parts:
        _require_checkpoint(plan)
        if plan.config.export.checkpoint not in (None, BEST):  # It may come from anywhere.
            parts.remove("stage2")
    for part in parts:
        manifest = lineage.read(plan, MADE_BY[part])
        if not manifest:
            continue
        if cause := manifest.get("outdated_by"):
            raise Refusal(f"{run / part} is out of date: {cause} ran after it was made. {_run_first(plan, part)}")
        if part in PIPELINES and manifest["wrote"] != {part: lineage.digest(plan, part)}:
            log.warning("%s was changed after %s wrote it. It is used as it is now.", run / part, MADE_BY[part])


def _require_whole(plan: Plan, pipeline: str) -> None:
    run = plan.run
    if not (run.manifest(MADE_BY[pipeline]) and (run / pipeline).is_dir()):
        raise Refusal(f"root={run.root} has no finished {pipeline}/. {_run_first(plan, pipeline)}")
    if fault := source.damage(run / pipeline, plan.outline):
        raise Refusal(f"{run / pipeline} is not whole: {fault}. {_run_first(plan, pipeline)}")


def _require_checkpoint(plan: Plan) -> None:
    """One of an unfinished stage 2 may be exported too."""
    named = plan.config.export.checkpoint
    stage = plan.run / "stage2"
    hint = ""
    if named is None:
        place, exists = stage, bool(checkpoints.numbered(stage))
    elif named == BEST:
        place, exists = stage / BEST, bool(checkpoints.numbered(stage / BEST))
        hint = "Only validation keeps a best one: set validation.every below stage2.steps. "
    else:
        place, exists = Path(named), Path(named).is_dir()
        stage = place.parent
    if not exists:
        raise Refusal(f"There is no checkpoint in {place}. {hint}{_run_first(plan, 'stage2')}")
    resume.check_exportable(plan.config, stage, plan.run / "teacher")


def _run_first(plan: Plan, part: str) -> str:
    """The commands that make `part`, with those of the earlier stages that are missing or out of date."""
    due = []
    for name, stage in STAGES.items():
        if MADE_BY[part] in downstream(name) and not stage.is_cache:
            manifest = lineage.read(plan, name)
            if not manifest or manifest.get("outdated_by"):
                due.append(name)
    commands = [f"`{command(name, {'root': plan.run.root})}`" for name in (*due, MADE_BY[part])]
    return f"Run {', then '.join(commands)} first."


def check_resume(plan: Plan) -> None:
    config, run = plan.config, plan.run
    base = None if plan.clears_root else run.manifest("base")
    if base and (changed := changes(base["inputs"], settings_of(config, *MODEL))):
        raise Refusal(
            f"root={run.root} holds another model ({'; '.join(changed)}). Put that back, or choose another root."
        )
    if not config.resume:
        return
    for folder in plan.training_folders:
        if not (folder == "stage2" and (_has_new_teacher(plan) or going_back.is_due(plan))):
            resume.check_resumable(config, run / folder, plan.trained_on(folder))


def _has_new_teacher(plan: Plan) -> bool:
    """Stage 2 then starts again, so what its checkpoints were trained with no longer binds it."""
    began = records.read_record(plan.run / "stage2" / resume.SETTINGS)
    made = lineage.read(plan, "pretrain")
    if not (began and made) or began["start"] == source.digest_of_transformers(plan.run / "teacher"):
        return False
    return bool(made["wrote"] == {"teacher": lineage.digest(plan, "teacher")})
