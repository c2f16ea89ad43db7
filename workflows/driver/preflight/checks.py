"""From settled keys to a `Plan` and a claimed root, or a refusal. What needs diffusers, a slow import, comes last."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from oracle.errors import OracleError
from workflows import models
from workflows.core import logs, records, saved_settings
from workflows.core.config.compose import settings_of, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.torchrun import local_ranks
from workflows.debug import precision, trace
from workflows.driver import threads
from workflows.driver.preflight import data, machine, root
from workflows.driver.resolve import ELSEWHERE, Command, ResolvedConfig
from workflows.driver.verdict import goldens, judge
from workflows.evaluation import early_stopping, features
from workflows.models import source
from workflows.models.protocol import with_weights
from workflows.runtime import attention, offloading
from workflows.runtime.attention import trial
from workflows.runtime.attention.backends import BACKENDS, TRITON
from workflows.stages import lineage
from workflows.stages.plan import Plan
from workflows.training import tracking

log = logging.getLogger(__name__)


def prepare(command: Command, resolved: ResolvedConfig, config: Config, held: ExitStack) -> Plan:
    """`config` is `resolved`'s, on its device. The root stays locked until `held` closes."""
    before, judged = resolved.memory, command.name == "e2e"
    stages = [name for name in command.stages(config) if name != "evaluate" or config.evaluation.enabled or not judged]
    config = with_settings(config, {"attention.backend": attention.check_name(config.attention.backend)})
    if "attention.sampling" not in resolved.composed.given | resolved.composed.own.keys():
        config = with_settings(config, {"attention.sampling": _sampling_attention(config, judged)})
    plan = Plan(config, stages, judged, first_caption=before.first_caption if before else "")
    try:
        _check(plan, command.config_dir)
    except OracleError as error:
        raise Refusal(str(error)) from None
    plan.threads, why = threads.choose(
        command.load, local_ranks(command.ranks(config)), before.threads if before else None
    )
    for note in (why, *plan.notes):
        log.info(note)

    held.enter_context(plan.run.claim(config.scale, plan.clears_root))
    for name in judge.OUTPUTS if judged else ():  # A run that is killed must not leave an earlier verdict standing.
        (plan.run / name).unlink(missing_ok=True)
    lineage.upgrade(plan)
    own = (before.own if before else {}) | resolved.composed.own
    memory = saved_settings.SavedSettings(
        settings_of(resolved.config), plan.first_caption, own, str(Path.cwd()), plan.threads
    )
    # Trying another prompt or seed does not change what the run is.
    looks_only = command.name in ("generate", "evaluate")
    records.write_record(plan.run / saved_settings.FILE, asdict(before if before and looks_only else memory))
    records.write_record(plan.run / "plan.json", asdict(plan))
    return plan


def _sampling_attention(config: Config, judged: bool) -> str | None:
    """Nightly's choice gives way to a backend that can only sample, and to that of a first-release golden."""
    backend, sampling = config.attention.backend, config.attention.sampling
    if config.scale != "nightly" or sampling != "TORCH_SDPA":
        return sampling
    if backend != attention.AUTO and not BACKENDS[backend].has_backward:
        return None
    return goldens.first_release_settings(config).get("attention.sampling", sampling) if judged else sampling


def require_shared_root(plan: Plan) -> None:
    if not (plan.run / "plan.json").exists():
        raise Refusal(f"root={plan.run.root} is not the same folder on every node. Put it on a shared file system.")


def _check(plan: Plan, config_dir: Path | None) -> None:
    config = plan.config
    if plan.judged and config.export.checkpoint not in (None, early_stopping.BEST):
        raise Refusal("e2e judges the student that it trained. export.checkpoint is for `python -m workflows.export`.")
    if plan.judged and config.export.checkpoint and not early_stopping.is_on(config):
        raise Refusal("export.checkpoint=best needs validations to choose by. Set validation.every below stage2.steps.")
    if stray := [key for key in ELSEWHERE if settings_of(config)[key] is not None]:
        command = "generate" if stray[0].startswith("generation") else "evaluate"
        raise Refusal(f"{stray[0]} is for `python -m workflows.{command}`. Leave it out here.")
    if config.stage1.rival_clips and plan.outline.image_keys and "stage1" in plan.training_folders:
        raise Refusal("stage1.rival_clips averages over a caption's clips, and an image leaves only one. Set it to 0.")
    golden = goldens.locate(config) if plan.judged else None
    plan.golden = str(golden) if golden else None
    root.check_usable(plan, config_dir)
    plan.outline.check_geometry(config.video)
    for bucket in config.buckets:
        models.check_bucket(config, bucket)
    tracking.requested_mode(config.wandb.mode)
    goldens.check_place(plan)
    root.check_inputs(plan)
    texts = data.settle(plan)
    for each in plan.per_prompt()[1:]:
        goldens.check_place(each)
    plan.notes += dict.fromkeys(note for each in plan.per_prompt() for note in goldens.compare(each))
    root.check_resume(plan)
    info = _settle_architecture(plan)
    data.check_fit(plan)
    settle_attention(plan)
    plan.notes += offloading.check(config, with_weights(plan.outline), "distill" in plan.stages)
    probes = precision.load(config.debug.config, config.debug.recipe)
    traces = trace.check_environment()

    logs.quieten_libraries()
    data.check_lengths(
        plan, plan.source or config.model.init_from if _builds_base(plan) else str(plan.pipeline), *texts
    )
    if probes or traces:
        with torch.device("meta"):
            transformer = models.family(config.model.family).new_transformer(plan.architecture)
        trace.check_layers(transformer)
        if probes:
            probes.rules_by_layer(transformer)
    machine.check(plan, info)
    uses_triton = any(each["reason"].endswith(f"runs {TRITON}") for each in plan.attention.values())
    if uses_triton and (fault := trial.fault(config.device, config.model.dtype, plan.shapes.head_dim)):
        raise Refusal(fault)
    if "evaluate" in plan.stages or ("distill" in plan.stages and early_stopping.is_on(config)):
        features.load(config.evaluation, torch.device("cpu"))


def _builds_base(plan: Plan) -> bool:
    return "base" in plan.stages and (
        plan.clears_root or not lineage.is_up_to_date(plan, "base", lineage.inputs(plan, "base"))
    )


def _settle_architecture(plan: Plan) -> source.PipelineInfo | None:
    """Returns what is known of `model.init_from`, if that is to be copied into the root."""
    model, outline = plan.config.model, plan.outline
    if not _builds_base(plan):
        plan.architecture = source.describe(plan.pipeline, outline, str(plan.pipeline))
        plan.source = (plan.run.result("base") or {}).get("source")
    elif model.init_from is None:
        plan.architecture = outline.mini_architecture(model.mini)
    else:
        info = source.inspect(goldens.pinned_source(plan) or model.init_from, outline)
        plan.architecture, plan.source = info.architecture, info.pinned
        plan.notes += [f"The base is {info.pinned}."] * bool(info.pinned)
        return info
    return None


def settle_attention(plan: Plan) -> None:
    config, chosen = plan.config, plan.config.attention
    names = {"student": chosen.backend, "teacher": chosen.teacher, "critic": chosen.critic}
    names |= {"sampling": chosen.sampling or chosen.backend, "stage1": chosen.stage1 or chosen.teacher}
    if chosen.backend != attention.AUTO and not BACKENDS[chosen.backend].has_backward:
        names["student"] = chosen.teacher
        note = f"{chosen.backend} cannot train, so it only samples the student, which trains with {chosen.teacher}."
        plan.notes.append(note)
    target = config.device, getattr(torch, config.model.dtype), plan.shapes.head_dim
    for role, name in names.items():
        training = role != "sampling" and bool(plan.training_folders)
        plan.attention[role] = attention.resolve(name, training, *target).to_dict()
