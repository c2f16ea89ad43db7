"""Test a model family at a small size: that training feeds it what sampling does, and that the chain runs on it."""

from collections.abc import Sequence

from workflows.driver import cli
from workflows.driver.resolve import Command


def main(argv: Sequence[str] | None = None) -> int:
    arguments = cli.parser("conformance", __doc__).parse_intermixed_args(argv)
    return cli.carry_out("conformance", arguments, _run)


def _run(command: Command) -> int:
    from workflows.tools.conformance.command import run

    return run(command)


if __name__ == "__main__":
    raise SystemExit(main())
