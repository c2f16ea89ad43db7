"""From resolved keys to a `Plan` and a claimed root, or a refusal. What needs diffusers, a slow import, comes last."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import torch

from oracle.errors import OracleError
from workflows import models
from workflows.core import kept_inputs, logs, records, saved_settings
from workflows.core.config.compose import settings_of, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.saved_settings import SavedSettings
from workflows.core.torchrun import local_ranks
from workflows.debug import precision, trace
from workflows.driver import threads
from workflows.driver.preflight import backends, data, machine, prompt_lengths, prompts, root
from workflows.driver.resolve import ResolvedConfig
from workflows.driver.verdict import goldens, judge
from workflows.evaluation import early_stopping, features
from workflows.methods import expert_rules
from workflows.models import completeness, hub, source
from workflows.models.overlay import Overlay
from workflows.models.protocol import with_weights
from workflows.runtime import offloading
from workflows.stages import going_back, lineage
from workflows.stages.plan import Plan
from workflows.stages.prompts import read as read_prompt_file
from workflows.training import tracking

log = logging.getLogger(__name__)

ONLY_SAMPLING = ("generate", "evaluate")


def prepare(resolved: ResolvedConfig, config: Config, held: ExitStack) -> Plan:
    """`config` is that of `resolved`, on its device. The root stays locked until `held` closes."""
    command, saved = resolved.command, resolved.saved
    plan = checked(resolved, config)
    saved_threads = saved.threads if saved else None
    plan.threads, why = threads.choose(command.load, local_ranks(command.ranks(config)), saved_threads)
    for note in (why, *plan.notes):
        log.info(note)

    held.enter_context(plan.run.claim(config.scale, plan.clears_root))
    if plan.judged:  # A run that is killed must not leave an earlier verdict standing.
        for name in judge.OUTPUTS:
            (plan.run / name).unlink(missing_ok=True)
    lineage.upgrade(plan)
    records.write_record(plan.run / saved_settings.FILE, asdict(_settings_to_save(resolved, plan)))
    records.write_record(plan.run / "plan.json", asdict(plan))
    if command.name not in ONLY_SAMPLING:
        _keep_inputs(plan)
    return plan


def checked(resolved: ResolvedConfig, config: Config) -> Plan:
    """Changes nothing."""
    plan = _new_plan(resolved, config)
    try:
        _check(plan, resolved)
    except OracleError as error:
        raise Refusal(str(error)) from None
    return plan


def _keep_inputs(plan: Plan) -> None:
    for key in kept_inputs.PROMPT_KEYS:
        # A file that this command needs has passed its checks. Another may be gone, or not yet be written.
        with suppress(Refusal), logs.silenced():
            if requests := read_prompt_file(plan.config, key):
                kept_inputs.keep_prompts(plan.run, key, requests)
    if plan.training_folders:
        kept_inputs.keep_libraries(plan.run)


def _new_plan(resolved: ResolvedConfig, config: Config) -> Plan:
    judged = resolved.command.name == "e2e"
    stages = resolved.command.stages(config)
    if judged and not config.evaluation.enabled:
        stages.remove("evaluate")
    config = backends.with_canonical_name(config)
    if "attention.sampling" not in resolved.composed.chosen:
        config = with_settings(config, {"attention.sampling": backends.default_for_sampling(config, judged)})
    first_caption = resolved.saved.first_caption if resolved.saved else ""
    return Plan(config, stages, judged, sorted(resolved.composed.given), first_caption=first_caption)


def _settings_to_save(resolved: ResolvedConfig, plan: Plan) -> SavedSettings:
    saved = resolved.saved
    if saved and resolved.command.name in ONLY_SAMPLING:
        return saved  # Trying another prompt or seed does not change what the run is.
    own = (saved.own if saved else {}) | resolved.composed.own
    settings = settings_of(resolved.config) | settings_of(plan.config, "model.vae_tiling")
    given = sorted(resolved.composed.given.union(saved.given if saved else ()))
    return SavedSettings(settings, plan.first_caption, own, str(Path.cwd()), plan.threads, given)


def _check(plan: Plan, resolved: ResolvedConfig) -> None:
    """Also fills in the plan."""
    config = plan.config
    _check_keys(plan)
    if plan.judged and (golden := goldens.locate(config)):
        plan.golden = str(golden)
    root.check_usable(plan, resolved.command.config_dir)
    plan.outline.check_geometry(config.video)
    for bucket in config.buckets:
        models.check_bucket(config, bucket)
    tracking.requested_mode(config.wandb.mode)
    if plan.golden:  # A missing golden is refused before a large dataset is read.
        goldens.check_place(config, Path(plan.golden), [Path(clip) for clip in config.oracle.good])
    root.check_inputs(plan)

    training = prompts.choose(plan)
    plan.notes += goldens.check(plan)
    root.check_resume(plan)
    info = _find_architecture(plan)
    # A run that has begun keeps its tiling, on which its latents depend.
    has_begun = resolved.saved and resolved.command.name not in ONLY_SAMPLING
    machine.make_room(plan, resolved.composed.chosen | ({"model.vae_tiling"} if has_begun else set()))
    config = plan.config
    data.check_fit(plan)
    if "distill" in plan.stages:
        expert_rules.check_training(config, plan.boundary)
    needs_trial = backends.choose(plan)
    plan.notes += offloading.check(config, with_weights(plan.outline), "distill" in plan.stages)
    probes = precision.load(config.debug.config, config.debug.recipe)
    traces = trace.check_environment()

    logs.quieten_libraries()
    pipeline = (plan.source or config.model.init_from) if _builds_base(plan) else str(plan.pipeline)
    if info and pipeline and hub.is_folder(pipeline):
        completeness.require(
            Path(pipeline), plan.outline, f"model.init_from={pipeline}", Overlay.of(config.model).transformers
        )
    if info and (overlay := Overlay.of(config.model)):
        overlay.check(models.family(config.model.family), plan.architecture)
    if "distill" in plan.stages and going_back.is_due(plan):
        going_back.check(plan)
    prompt_lengths.check(plan, pipeline, training)
    if probes or traces:
        with torch.device("meta"):
            transformer = models.family(config.model.family).new_transformer(plan.architecture)
        trace.check_layers(transformer)
        if probes:
            probes.rules_by_layer(transformer)
    machine.check(plan, info)
    if needs_trial:
        backends.try_triton(plan)
    if "evaluate" in plan.stages or ("distill" in plan.stages and early_stopping.is_on(config)):
        features.load(config.evaluation, torch.device("cpu"))


def _check_keys(plan: Plan) -> None:
    """The rules that depend on the command or on the model's family."""
    config = plan.config
    expert_rules.check_keys(config, plan.outline)
    if plan.judged and config.export.checkpoint not in (None, early_stopping.BEST):
        raise Refusal("e2e judges the student that it trained. export.checkpoint is for `python -m workflows.export`.")
    if plan.judged and config.export.checkpoint and not early_stopping.is_on(config):
        raise Refusal("export.checkpoint=best needs validations to choose by. Set validation.every below stage2.steps.")
    if config.stage1.rival_clips and plan.outline.image_keys and "stage1" in plan.training_folders:
        raise Refusal("stage1.rival_clips averages over a caption's clips, and an image leaves only one. Set it to 0.")


def _builds_base(plan: Plan) -> bool:
    if "base" not in plan.stages:
        return False
    return plan.clears_root or not lineage.is_up_to_date(plan, "base", lineage.inputs(plan, "base"))


def _find_architecture(plan: Plan) -> source.PipelineInfo | None:
    """Returns what is known of `model.init_from`, if that is to be copied into the root."""
    model, outline = plan.config.model, plan.outline
    if not _builds_base(plan):
        plan.architecture = source.describe(plan.pipeline, outline, str(plan.pipeline))
        plan.source = (plan.run.result("base") or {}).get("source")
        return None
    overlay = Overlay.of(model)
    overlay.check_headers()
    if model.init_from is None:
        if overlay:
            raise Refusal(f"{overlay} must go over a pipeline, and model.init_from is null. Name one.")
        plan.architecture = outline.mini_architecture(model.mini)
        return None
    info = source.inspect(goldens.pinned_source(plan) or model.init_from, outline, replaced=overlay.transformers)
    plan.architecture = info.architecture
    plan.source = info.pinned
    if info.pinned:
        plan.notes.append(f"The base is {info.pinned}.")
    return info
