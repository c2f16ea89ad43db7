"""Say whether a job fits the GPUs that cost.gpu names, and what it takes. It needs no GPU and no download."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from oracle.files import say
from workflows.driver import cli
from workflows.driver.resolve import ResolvedConfig


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("plan", __doc__)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_intermixed_args(argv)
    return cli.carry_out("plan", arguments, lambda resolved: _print(resolved, arguments.json))


def _print(resolved: ResolvedConfig, as_json: bool) -> int:
    from workflows.driver import planning

    planned = planning.plan(resolved)
    say(json.dumps({"version": 1} | asdict(planned), indent=2) if as_json else planned.text)
    return 0 if planned.fits else 1


if __name__ == "__main__":
    raise SystemExit(main())
