"""Whether this machine can do the run."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from workflows.core.chain import TRAINING, trained_by
from workflows.core.config import printing, rules
from workflows.core.config.compose import with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.torchrun import local_ranks, under_torchrun
from workflows.driver.preflight import disk, hardware
from workflows.driver.verdict import goldens
from workflows.models import source
from workflows.stages.plan import Plan
from workflows.training import checkpoints, cost, night
from workflows.training.memory.estimate import MemoryEstimate, advice, describe, estimate, size

# CUDA's context, and the libraries' workspaces.
CONTEXT_BYTES = 2**30
# The allocator's blocks are never full. A run with less room than this is warned, and `auto` does not choose it.
HEADROOM = 1.1


def on_device(config: Config, ranks: int) -> Config:
    """With no `device=auto`. Refuses a run that wants GPUs which are not here."""
    if config.device == "cpu":
        return config
    count, ranks = len(hardware.gpus()), local_ranks(ranks)
    if not count and (config.device == "cuda" or config.scale in ("nightly", "full")):
        asked = "device=cuda" if config.device == "cuda" else f"scale={config.scale}"
        raise Refusal(
            f"{asked} needs a GPU, and there is no GPU here ({hardware.why_no_gpu()}).\n"
            "Run the small model on the CPU with `make nightly SCALE=mini`, or with scale=mini device=auto. "
            "To run this very config on the CPU, however slowly, set device=cpu."
        )
    if 0 < count < ranks:
        raise Refusal(
            f"Too few GPUs: {ranks} ranks are to run here, and PyTorch sees {count}.\n"
            f"Set distributed.nproc={count} (or DISTILLGATE_NUM_GPUS, or torchrun's --nproc-per-node), "
            "widen CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    if count and (obstacle := hardware.why_unusable()):
        raise Refusal(f"The GPU cannot be used: {obstacle}. Or set device=cpu.")
    return replace(config, device="cuda" if count else "cpu")


def for_sampling(config: Config, typed: Collection[str]) -> Config:
    """A root, a recipe or a variable may name more GPUs than are here. Sampling then takes those that there are."""
    count = len(hardware.gpus())
    if config.device == "cpu" or not count or "distributed.nproc" in typed or under_torchrun():
        return config
    return with_settings(config, {"distributed.nproc": min(config.distributed.nproc, count)})


def why_not_nightly(nightly: Config) -> str | None:
    """A clause, or None if `scale=auto` may choose it. The cheap questions come first."""
    if nightly.device == "cpu":
        return "device=cpu was asked for"
    count, ranks = len(hardware.gpus()), local_ranks(nightly.distributed.nproc)
    if not count:
        return "there is no GPU"
    if count < ranks:
        return f"nightly needs {ranks} GPUs, and there are {count}"
    config = replace(nightly, device="cuda")
    golden = goldens.locate(config)
    if golden and not golden.exists() and not config.oracle.write_reference:
        return f"nightly has no golden at {golden}"
    rules.check(config)
    trained = trained_by(list(TRAINING), config)
    peak = max(estimate(config, source.architecture(config), stage).peak for stage in trained)
    gpu = _tightest_gpu(config)
    if peak > room_in(gpu.free):
        needed = peak * HEADROOM + CONTEXT_BYTES
        return f"nightly wants {size(needed)} on each GPU, and the {gpu.name} has {size(gpu.free)} free"
    return None


def room_in(total: float) -> float:
    """The most bytes that an estimate may have, to fit a GPU with its headroom."""
    return (total - CONTEXT_BYTES) / HEADROOM


def make_room(plan: Plan, fixed: Collection[str]) -> None:
    """Tile or offload what would not fit. It goes by the GPU's whole memory, so that a rerun decides alike."""
    config = plan.config
    if config.device != "cuda" or not plan.outline.frozen(plan.architecture):
        return
    resident = max((estimate(config, plan.architecture, x).resident for x in plan.training_folders), default=0)
    gpu = _tightest_gpu(config)
    if keys := night.savings(config, plan.architecture, room_in(gpu.total), resident, fixed):
        plan.config = with_settings(config, keys)
        plan.notes.append(f"To fit the {gpu.name}, this runs with {' '.join(printing.overrides(keys))}.")


def _rest_of_the_night(plan: Plan, estimates: dict[str, MemoryEstimate]) -> list[str]:
    config, notes = plan.config, []
    rest = night.Night(config, plan.architecture)
    if plan.outline.frozen(plan.architecture):
        peaks = rest.peaks(max((each.resident for each in estimates.values()), default=0))
        notes.append(f"Estimated memory for {', '.join(f'{name}: {size(peak)}' for name, peak in peaks.items())}.")
    if speed := cost.speed_of(config):
        hours = rest.hours(speed, estimates, plan.evaluation, plan.prompts_to_encode)
        parts = ", ".join(f"{name} {cost.hours_in_words(each)}" for name, each in hours.items() if each)
        notes.append(f"Estimated time in all: {cost.hours_in_words(sum(hours.values()))} ({parts or 'no work'}).")
    return notes


def check(plan: Plan, info: source.PipelineInfo | None) -> None:
    """Adds the estimates to the plan's notes, or refuses a run that cannot fit."""
    config = plan.config
    estimates = {stage: estimate(config, plan.architecture, stage) for stage in plan.training_folders}
    for stage, memory in estimates.items():
        work = cost.estimate(config, plan.architecture, stage)
        plan.notes += [describe(config, stage, memory), cost.describe(config, stage, work, cost.speed_of(config))]
    plan.notes += _rest_of_the_night(plan, estimates)
    if estimates:
        stage = max(estimates, key=lambda name: estimates[name].peak)
        if config.device == "cuda":
            plan.notes += _check_gpu(config, stage, estimates[stage].peak)
        _check_host(config, estimates)
        _choose_reduction(plan, estimates)
    plan.notes += _host_notes(plan, info)
    disk.check(plan, estimates, info)


def _tightest_gpu(config: Config) -> hardware.Gpu:
    return min(hardware.gpus()[: local_ranks(config.distributed.nproc)], key=lambda gpu: gpu.free)


def _check_gpu(config: Config, stage: str, peak: int) -> list[str]:
    gpu = _tightest_gpu(config)
    if peak <= room_in(gpu.free):
        return []
    needed = peak + CONTEXT_BYTES
    facts = (
        f"{stage} needs about {size(needed)} on each GPU, CUDA's own share included, and the {gpu.name} has "
        f"{size(gpu.free)} free of {size(gpu.total)}."
    )
    # The estimate is of eager blocks, and compiled ones keep less.
    if needed <= gpu.free or config.model.compile:
        return [f"Memory is tight: {facts} PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True wastes least."]
    busy = " Other processes hold the rest: stop them, and it fits." if needed <= gpu.total else ""
    raise Refusal(f"Too little GPU memory: {facts}{busy}\n{advice(config)}\nOr run the small model: scale=mini.")


def _check_host(config: Config, estimates: dict[str, MemoryEstimate]) -> None:
    on_cpu, ranks, available = config.device == "cpu", local_ranks(config.distributed.nproc), hardware.host_memory()
    for stage, memory in estimates.items():
        saving = 2 * min(checkpoints.FILE_BYTES, memory.checkpoint / config.distributed.nproc)
        needed = ranks * (max(memory.peak, memory.resident + saving) if on_cpu else memory.host + saving)
        if needed > available:
            way_out = advice(config) if on_cpu else "Set model.lora_rank=64, or offload less, or use a larger machine."
            raise Refusal(
                f"Too little memory: {stage} needs about {size(needed)} of this computer's {size(available)}.\n"
                f"{way_out}"
            )


def _choose_reduction(plan: Plan, estimates: dict[str, MemoryEstimate]) -> None:
    config, ranks = plan.config, plan.config.distributed
    for name, memory in estimates.items():
        stage = getattr(config, name)
        if ranks.nproc == 1 or stage.global_batch == ranks.replicas * stage.micro_batch:
            continue
        if config.device == "cuda":
            room = _tightest_gpu(config).free - CONTEXT_BYTES
        else:
            room = hardware.host_memory() // local_ranks(ranks.nproc)
        more = size(memory.gradients)
        if (memory.peak + memory.gradients) * HEADROOM <= room:
            plan.reduce_once.append(name)
            plan.notes.append(f"In {name} the ranks sum their gradients once a step, which takes {more} more on each.")
        else:
            plan.notes.append(f"In {name} the ranks sum their gradients after each microbatch, to save {more} on each.")


def _host_notes(plan: Plan, info: source.PipelineInfo | None) -> list[str]:
    """diffusers and transformers read a frozen model through the host. Too little memory only slows that."""
    parts = info.parts if info else source.sizes(plan.pipeline)
    bytes_by_kind: Counter[str | None] = Counter()
    for name, count in parts.items():
        bytes_by_kind[plan.outline.components.get(name)] += count
    copies = local_ranks(plan.config.distributed.nproc) if "preprocess" in plan.stages else 1
    needs = {"The text encoders": copies * bytes_by_kind["text_encoder"]}
    if "generate" in plan.stages:
        needs["The transformer that samples"] = bytes_by_kind["transformer"]
    available = hardware.host_memory()
    return [
        f"{name} will pass {size(count)} through this computer's {size(available)} of memory. Loading may be slow, or "
        "be killed."
        for name, count in needs.items()
        if count > available
    ]
