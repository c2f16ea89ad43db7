"""From resolved keys to a result. The commands and the Python API both come through here.

The work is imported late, so that --help and a mistyped key need not wait for torch.
"""

from contextlib import ExitStack

from workflows.core.torchrun import refuse_lone_tasks
from workflows.driver.resolve import ResolvedConfig
from workflows.driver.results import Evaluated, Finished, Generated


def run(resolved: ResolvedConfig) -> Finished | Generated | Evaluated:
    if not resolved.is_standalone:
        return run_stages(resolved)
    if resolved.command.name == "generate":
        return generate(resolved)
    return evaluate(resolved)


def run_stages(resolved: ResolvedConfig) -> Finished:
    """Check all that can be checked, claim the root, and run the command's stages in it."""
    refuse_lone_tasks()
    from workflows.driver import execute
    from workflows.driver.preflight import checks, machine
    from workflows.driver.report import overview
    from workflows.runtime.world import join

    config = resolved.config
    if resolved.command.name == "evaluate":
        config = machine.for_sampling(config, resolved.composed.typed)
    ranks = resolved.command.ranks(config)
    config = machine.on_device(config, ranks)
    resolved.announce(config.device)
    if resolved.command.name == "e2e":
        overview.announce(config)
    with join(config.device) as world, ExitStack() as held:
        plan = world.on_main(lambda: checks.prepare(resolved, config, held))
        world.on_all(plan.run.require_shared)
        return Finished(execute.start(plan, world, ranks))


def generate(resolved: ResolvedConfig) -> Generated:
    refuse_lone_tasks()
    from workflows.driver.standalone import generate

    return generate.run(resolved)


def evaluate(resolved: ResolvedConfig) -> Evaluated:
    refuse_lone_tasks()
    from workflows.driver.standalone import evaluate

    return evaluate.run(resolved)
