"""`python -m oracle check | calibrate`. Exit status: 0 passed, 1 judged bad, 2 refused."""

import argparse
import gc
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import oracle
from oracle.errors import OracleError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OracleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _check(arguments: argparse.Namespace) -> int:
    _refuse_bad_outputs([arguments.report, arguments.junit], arguments.clip, arguments.reference)
    try:
        result = oracle.check(
            arguments.clip, arguments.reference, frames=arguments.frames, size=arguments.size, fps=arguments.fps
        )
    except OracleError as error:  # an older, green report must not outlive a refusal
        if arguments.report:
            oracle.report.write_html(None, arguments.report, sections=[oracle.report.Text("Refused", [str(error)])])
        if arguments.junit:
            oracle.report.write_junit_error(arguments.junit, "check", str(error))
        raise
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if arguments.json else result.table())
    if arguments.report:
        oracle.report.write_html(result, arguments.report, title=result.clip.name, caption=arguments.caption)
    if arguments.junit:
        oracle.report.write_junit(result, arguments.junit)
    return 0 if result.passed else 1


def _calibrate(arguments: argparse.Namespace) -> int:
    print(f"Calibrating {arguments.golden} on harmless and defective copies of it.", file=sys.stderr)
    print(oracle.calibrate(arguments.golden, arguments.good, arguments.bad).table())
    print(f"Wrote {arguments.golden.with_suffix('.json')}")
    return 0


def _refuse_bad_outputs(outputs: list[Path | None], clip: Path, golden: Path | None) -> None:
    taken = [clip.resolve()]
    if golden and golden.name:
        taken += [golden.resolve(), golden.with_suffix(".json").resolve()]
    for output in filter(None, outputs):
        if output.resolve() in taken or (output.exists() and not output.is_file()):
            raise OracleError(f"A report cannot go to {output}: it is an input, the other report or no plain file.")
        taken.append(output.resolve())


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)\s*[xX×]\s*(\d+)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, such as 768x512")
    return int(match[1]), int(match[2])


def _rate(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 24, 29.97 or 30000/1001") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m oracle",
        description="A snapshot test for generated video.",
        epilog="Exit status: 0 passed, 1 judged bad, 2 refused.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser("check", help="judge a clip, against a golden if one is given")
    check.add_argument("clip", type=Path)
    check.add_argument("--reference", type=Path, metavar="GOLDEN", help="the reviewed clip that it should match")
    check.add_argument("--frames", type=int, metavar="N", help="expected frame count (default: the golden's)")
    check.add_argument("--size", type=_size, metavar="WxH", help="expected size (default: the golden's)")
    check.add_argument("--fps", type=_rate, metavar="F", help="expected frame rate (default: the golden's)")
    check.add_argument("--json", action="store_true", help="print JSON instead of the table")
    check.add_argument("--report", type=Path, metavar="F.html", help="write a self-contained page")
    check.add_argument("--caption", metavar="TEXT", help="a line for the top of that page, such as the prompt")
    check.add_argument("--junit", type=Path, metavar="F.xml", help="write JUnit XML")
    check.set_defaults(run=_check)
    calibrate = commands.add_parser("calibrate", help="fit the limits to a golden and write its sidecar")
    calibrate.add_argument("golden", type=Path)
    for flag, meaning in (("--good", "clips that must pass, such as reruns"), ("--bad", "clips that must fail")):
        calibrate.add_argument(flag, type=Path, nargs="+", action="extend", default=[], metavar="CLIP", help=meaning)
    calibrate.set_defaults(run=_calibrate)
    return parser


def _start_lean() -> None:
    """Settings for a process that only judges, which a library could not impose. They halve its start."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would load SciPy's BLAS, which no kernel uses
    gc.set_threshold(500_000)  # importing numba makes many objects and no garbage
    sys.setswitchinterval(2e-4)  # lets the decoders run meanwhile


if __name__ == "__main__":
    _start_lean()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not fit the terminal's encoding
    status = main()
    gc.freeze()  # nothing needs collecting on the way out
    sys.exit(status)
