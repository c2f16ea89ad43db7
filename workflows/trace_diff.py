"""Name the first layer and denoising step at which two activation traces diverge."""

import argparse
import math
import sys
from pathlib import Path

from oracle.files import say
from workflows.debug.trace_comparison import Tolerance, compare, read
from workflows.driver.cli import guarded


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, such as 1e-3, and found {text!r}")


def main(argv: list[str] | None = None) -> int:
    statuses = "Exit status: 0 the same, 1 diverged, 2 bad input, 3 broke."
    parser = argparse.ArgumentParser(prog="python -m workflows.trace_diff", description=__doc__, epilog=statuses)
    parser.add_argument("a", type=Path, metavar="A.jsonl", help="a trace made with DISTILLGATE_TRACE_ACTIVATIONS=1")
    parser.add_argument("b", type=Path, metavar="B.jsonl", help="the trace to compare with it")
    parser.add_argument("--rtol", type=_tolerance, default=1e-5, help="relative tolerance (default: %(default)s)")
    parser.add_argument("--atol", type=_tolerance, default=0.0, help="absolute tolerance (default: %(default)s)")
    arguments = parser.parse_args(argv)

    def work() -> int:
        comparison = compare(read(arguments.a), read(arguments.b), Tolerance(arguments.rtol, arguments.atol))
        say("\n".join(comparison.lines))
        return 1 if comparison.diverged else 0

    return guarded(work)


if __name__ == "__main__":
    sys.exit(main())
