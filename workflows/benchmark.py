"""Time and profile one generation, from a recipe's keys or a FastVideo benchmark file."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from workflows.driver import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("benchmark", __doc__)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a FastVideo benchmark file (JSON)")
    parser.add_argument("--model", choices=["student", "teacher", "base"], help="default: the last that the root holds")
    parser.add_argument("--warmup", type=int, metavar="N", help="generations before the profiled one (default: 1)")
    parser.add_argument("--output-dir", type=Path, help="for the video and the traces (default: ROOT/benchmark)")
    parser.add_argument("--summary-path", type=Path, help="default: summary.json in the output folder")
    arguments = parser.parse_intermixed_args(argv)
    session = "workflows.tools.benchmark.command:run"  # It imports torch, which --help should not wait for.
    return cli.carry_out("benchmark", arguments, lambda command: pkgutil.resolve_name(session)(command, arguments))


if __name__ == "__main__":
    raise SystemExit(main())
