"""Time and profile one generation, from a recipe's keys or a FastVideo benchmark file."""

import sys
from collections.abc import Sequence
from pathlib import Path

from workflows import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser(__doc__)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a FastVideo benchmark file (JSON)")
    parser.add_argument("--model", choices=["student", "teacher", "base"], help="default: the last that the root holds")
    parser.add_argument("--warmup", type=int, metavar="N", help="generations before the profiled one (default: 1)")
    parser.add_argument("--output-dir", type=Path, help="for the video and the traces (default: ROOT/benchmark)")
    parser.add_argument("--summary-path", type=Path, help="default: summary.json in the output folder")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.cfg:
        return cli.main(
            __doc__, (), argv=["--cfg", arguments.cfg, *arguments.overrides, *_config_dir(arguments.config_dir)]
        )

    def work() -> int:
        from workflows.profiling.session import run

        return run(arguments)

    return cli.guarded(work)


def _config_dir(folder: Path | None) -> list[str]:
    return ["--config-dir", str(folder)] if folder else []


if __name__ == "__main__":
    sys.exit(main())
