"""From a composed config to a `Plan`, or a refusal."""

from collections.abc import Sequence
from pathlib import Path

import torch

from workflows import goldens, models
from workflows.config.schema import Config
from workflows.debug import precision, trace
from workflows.errors import Refusal
from workflows.evaluation.features import FeatureModel
from workflows.models import source
from workflows.plan import Plan
from workflows.preflight import data, machine
from workflows.runtime import attention
from workflows.runtime.attention.backends import BACKENDS
from workflows.stages import settings
from workflows.training import checkpoints, tracking

NEEDS = {"distill": "teacher", "export": "teacher", "generate": "student", "evaluate": "student"}
MADE_BY = {"teacher": "pretrain", "student": "export"}


def make_plan(config: Config, stages: Sequence[str], judged: bool, config_dir: Path | None = None) -> Plan:
    plan = Plan(
        config, [name for name in stages if name != "evaluate" or config.evaluation.enabled or not judged], judged
    )
    if judged and config.export.checkpoint:
        raise Refusal("e2e judges the student that it trained. export.checkpoint is for `python -m workflows.export`.")
    golden = goldens.locate(config) if judged else None
    _check_root(plan, golden, config_dir)
    family = models.family(config.model.family)
    family.check_geometry(config.video)
    if golden and not golden.exists():  # Before the network is asked for anything.
        goldens.check(plan, golden)

    if not judged:
        _check_earlier_stages(plan)
    base = plan.run / "base"
    if config.model.init_from is None:
        plan.transformer_config = family.mini_config(config.model.mini)
    else:
        kept = not plan.clears_root and plan.run.manifest("base") and base.is_dir()
        plan.transformer_config = source.describe(str(base) if kept else config.model.init_from, family)
    shapes = family.shapes(plan.transformer_config, config.video)

    data.settle(plan, shapes)
    if golden:
        plan.notes += goldens.check(plan, golden)
    if judged:
        config.oracle.reference = str(golden) if golden else None
    _check_resume(plan)
    _settle_attention(plan, shapes.head_dim)
    _check_debugging(plan)
    tracking.requested_mode(config.wandb.mode)
    machine.check(plan)
    if "evaluate" in plan.stages and config.evaluation.feature_model:
        FeatureModel(config.evaluation.feature_model)
    return plan


def _check_root(plan: Plan, golden: Path | None, config_dir: Path | None) -> None:
    config, run = plan.config, plan.run
    run.check_ours()
    if run.scale == "full" and config.scale != "full":
        raise Refusal(f"root={run.root} holds a scale=full run, which is never cleared. Choose another root.")
    if run.scale not in (None, config.scale) and not plan.clears_root:
        raise Refusal(f"root={run.root} holds a scale={run.scale} run. Set scale={run.scale}, or choose another root.")
    trained = any(checkpoints.numbered(run / folder) for folder in plan.training_folders)
    if config.scale == "full" and not config.resume and trained:
        raise Refusal(
            f"root={run.root} holds a scale=full run, which is never cleared. Resume it, or choose another root."
        )
    inputs = {
        "the raw dataset": config.data.raw_dir if plan.judged else None,
        "the preprocessed data": config.data.preprocessed_dir if plan.clears_root else None,
        "model.init_from": config.model.init_from,
        "the golden": str(golden) if golden else None,
        **{f"oracle.good[{index}]": clip for index, clip in enumerate(config.oracle.good)},
    }
    if plan.clears_root:
        run.check_holds_no_run()
        inputs |= {
            "--config-dir": str(config_dir) if config_dir else None,
            "generation.prompt_file": config.generation.prompt_file,
            "evaluation.prompt_file": config.evaluation.prompt_file,
            "evaluation.feature_model": config.evaluation.feature_model,
            "debug.config": config.debug.config,
            "the working directory": ".",
        }
    run.check_holds_none(inputs)


def _check_earlier_stages(plan: Plan) -> None:
    run, stage = plan.run, plan.stages[-1]
    needed = NEEDS.get(stage)
    if needed and not (run.manifest(MADE_BY[needed]) and (run / needed).is_dir()):
        raise Refusal(f"root={run.root} has no finished {needed}/. Run `python -m workflows.{MADE_BY[needed]}` first.")
    named = plan.config.export.checkpoint
    if stage == "export" and not (Path(named).is_dir() if named else checkpoints.numbered(run / "stage2")):
        raise Refusal(f"There is no checkpoint in {named or run / 'stage2'}. Run `python -m workflows.distill` first.")


def _check_resume(plan: Plan) -> None:
    config, run = plan.config, plan.run
    if plan.clears_root:
        return
    base = run.manifest("base")
    if base and (changed := settings.changes(base["inputs"], settings.model_of(config))):
        raise Refusal(
            f"root={run.root} holds another model ({'; '.join(changed)}). Put that back, or choose another root."
        )
    if config.resume:
        for folder in plan.training_folders:
            settings.check_resumable(config, run / folder, plan.dataset)
    if plan.stages == ["export"]:
        named = config.export.checkpoint
        settings.check_exportable(config, Path(named).parent if named else run / "stage2", run / "teacher")


def _settle_attention(plan: Plan, head_dim: int) -> None:
    config = plan.config
    chosen = config.attention
    chosen.backend = attention.check_name(chosen.backend)
    names = {"student": chosen.backend, "teacher": chosen.teacher, "critic": chosen.critic}
    names["sampling"] = chosen.sampling or chosen.backend
    if chosen.backend != attention.AUTO and not BACKENDS[chosen.backend].has_backward:
        names["student"] = chosen.teacher
        plan.notes.append(
            f"{chosen.backend} cannot train, so it only samples the student, which trains with {chosen.teacher}."
        )
    for role, name in names.items():
        training = role != "sampling" and bool(plan.training_folders)
        dtype = getattr(torch, config.model.dtype)
        backend = attention.resolve(name, training=training, device=config.device, dtype=dtype, head_dim=head_dim)
        plan.attention[role] = backend.to_dict()


def _check_debugging(plan: Plan) -> None:
    config = plan.config
    features = precision.load(config.debug.config, config.debug.recipe)
    if features or trace.check_environment():
        with torch.device("meta"):
            transformer = models.family(config.model.family).new_transformer(plan.transformer_config)
        trace.check_layers(transformer)
        if features:
            features.check(transformer)
