"""Print the memory, disk and time that training would take. It is for a GPU, here or elsewhere, unless device=cpu."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from oracle.files import say
from workflows.core import gpus
from workflows.core.config.schema import Config
from workflows.driver import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("memory", __doc__)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_intermixed_args(argv)
    return cli.carry_out("memory", arguments, lambda resolved: _print(resolved.config, arguments.json))


def _print(config: Config, as_json: bool) -> int:
    from workflows import models
    from workflows.models import source
    from workflows.training import cost
    from workflows.training.memory.estimate import describe, estimate, size

    architecture = source.architecture(config)
    footprints = {
        stage: estimate(config, architecture, stage) for stage in ("stage1", "stage2") if getattr(config, stage).steps
    }
    costs = {stage: cost.estimate(config, architecture, stage) for stage in footprints}
    speed = cost.speed_of(config) or gpus.named("H100")
    if as_json:
        figures = {}
        for stage, each in costs.items():
            hours = each.hours(speed, config.distributed.nproc)
            figures[stage] = asdict(footprints[stage]) | {"flops": each.flops, "hours": hours}
        say(json.dumps({"version": 1, "scale": config.scale, "gpu": speed.name, **figures}, indent=2))
        return 0
    say(f"# scale={config.scale}, {models.largest(config, architecture)}")
    for stage, footprint in footprints.items():
        say(f"{describe(config, stage, footprint)} A checkpoint takes {size(footprint.checkpoint)}.")
        say(cost.describe(config, stage, costs[stage], speed))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
