"""Print the memory and disk that training would take. It is for a GPU, here or elsewhere, unless device=cpu."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from oracle.files import say
from workflows.driver import cli
from workflows.driver.settle import Command, settle


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("memory", __doc__)
    parser.add_argument("--json", action="store_true", help="print the figures in bytes, as JSON")
    arguments = parser.parse_intermixed_args(argv)
    return cli.carry_out("memory", arguments, lambda command: _print(command, arguments.json))


def _print(command: Command, as_json: bool) -> int:
    config = settle(command).config
    from workflows import models
    from workflows.models import source
    from workflows.training.memory.estimate import describe, estimate, size

    architecture = source.architecture(config)
    footprints = {
        stage: estimate(config, architecture, stage) for stage in ("stage1", "stage2") if getattr(config, stage).steps
    }
    if as_json:
        figures = {stage: asdict(footprint) for stage, footprint in footprints.items()}
        say(json.dumps({"version": 1, "scale": config.scale, **figures}, indent=2))
        return 0
    say(f"# scale={config.scale}, {models.largest(config, architecture)}")
    for stage, footprint in footprints.items():
        say(f"{describe(config, stage, footprint)} A checkpoint takes {size(footprint.checkpoint)}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
