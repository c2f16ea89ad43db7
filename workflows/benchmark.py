"""Time and profile one generation, from a recipe's keys or a FastVideo benchmark file."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workflows.core.errors import Refusal
from workflows.core.logs import counted
from workflows.core.torchrun import under_torchrun
from workflows.driver import cli
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig
from workflows.tools.benchmark import fastvideo


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("benchmark", __doc__)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a FastVideo benchmark file (JSON)")
    parser.add_argument("--model", choices=["student", "teacher", "base"], help="default: the last that the root holds")
    parser.add_argument("--warmup", type=int, metavar="N", help="generations before the profiled one (default: 1)")
    parser.add_argument("--output-dir", type=Path, help="for the video and the traces (default: ROOT/benchmark)")
    parser.add_argument("--summary-path", type=Path, help="default: summary.json in the output folder")
    tool = _Tool(parser.parse_intermixed_args(argv))
    return cli.carry_out("benchmark", tool.arguments, tool.run, tool.add_file)


class _Tool:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.file = fastvideo.BenchmarkFile()

    def add_file(self, command: Command) -> Command:
        path = self.arguments.config
        if not path:
            return command
        if self.arguments.model:
            raise Refusal("--model picks a pipeline of a run, and --config names its own. Keep one.")
        config = command.compose().config
        self.file = fastvideo.read(path, config)
        settings = dict(self.file.settings)
        if under_torchrun():
            required = settings.pop("distributed.nproc", 1)
            if required > config.distributed.nproc:
                started = counted(config.distributed.nproc, "rank")
                raise Refusal(f"{path} requires {required} GPUs, and torchrun started {started}.")
        return replace(command, from_file=settings)

    def run(self, resolved: ResolvedConfig) -> int:
        from workflows.tools.benchmark.command import run  # It imports torch, which --help should not wait for.

        return run(resolved, self.file, self.arguments)


if __name__ == "__main__":
    raise SystemExit(main())
