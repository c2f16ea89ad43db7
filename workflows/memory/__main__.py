"""Print the memory and disk that training would take. It is for a GPU, here or elsewhere, unless device=cpu."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from workflows import cli, logs
from workflows.config import rules
from workflows.config.compose import compose
from workflows.memory import describe, estimate, size
from workflows.models import source


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser(__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures in bytes, as JSON")
    arguments = parser.parse_intermixed_args(argv)

    def work() -> int:
        config = compose(arguments.overrides, arguments.config_dir)
        if config.scale == "auto":
            typed = [each for each in arguments.overrides if not each.lstrip("+").startswith("scale=")]
            config = compose([*typed, "scale=nightly"], arguments.config_dir)
        rules.check(config)
        logs.quieten_libraries()
        architecture = source.architecture(config)
        footprints = {stage: estimate(config, architecture, stage) for stage in ("stage1", "stage2")}
        if arguments.json:
            figures = {stage: asdict(footprint) for stage, footprint in footprints.items()}
            print(json.dumps({"version": 1, "scale": config.scale, **figures}, indent=2))
            return 0
        print(f"# scale={config.scale}, {config.video}")
        for stage, footprint in footprints.items():
            print(describe(config, stage, footprint), f"A checkpoint takes {size(footprint.checkpoint)}.")
        return 0

    return cli.guarded(work)


if __name__ == "__main__":
    sys.exit(main())
