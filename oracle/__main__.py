"""`python -m oracle check | calibrate`. Exit status: 0 passed, 1 judged bad, 2 refused, 3 broke."""

import argparse
import gc
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import oracle
from oracle.errors import OracleError
from oracle.files import say


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OracleError, OSError) as error:
        say(f"error: {error}", sys.stderr)
        return 2
    except Exception:  # Python would exit 1, which means that the clip was judged bad.
        say(f"{traceback.format_exc()}error: the oracle broke, and judged nothing.", sys.stderr)
        return 3


def _check(arguments: argparse.Namespace) -> int:
    clip, golden, junit, page = arguments.clip, arguments.reference, arguments.junit, arguments.report
    inputs = [clip, *([golden, golden.with_suffix(".json")] if golden and golden.name else [])]
    _refuse_bad_output(junit, inputs)
    # However this ends, even by a kill, an older green report must not outlive it.
    if junit:
        oracle.report.write_junit_error(junit, "check", "The check did not finish.")
    _refuse_bad_output(page, [*inputs, *filter(None, [junit])])
    try:
        if page:
            page.unlink(missing_ok=True)
        result = oracle.check(clip, golden, frames=arguments.frames, size=arguments.size, fps=arguments.fps)
        say(json.dumps(result.to_dict(), indent=2, allow_nan=False) if arguments.json else result.table())
        if page:
            oracle.report.write_html(result, page, title=result.clip.name, caption=arguments.caption)
    except Exception as error:
        if junit:
            oracle.report.write_junit_error(junit, "check", str(error))
        if page and isinstance(error, OracleError):
            oracle.report.write_html(None, page, sections=[oracle.report.Text("Refused", [str(error)])])
        raise
    if junit:
        oracle.report.write_junit(result, junit)
    return 0 if result.passed else 1


def _calibrate(arguments: argparse.Namespace) -> int:
    say(f"Calibrating {arguments.golden} on harmless and defective copies of it.", sys.stderr)
    say(oracle.calibrate(arguments.golden, arguments.good, arguments.bad).table())
    say(f"Wrote {arguments.golden.with_suffix('.json')}")
    return 0


def _refuse_bad_output(output: Path | None, taken: list[Path]) -> None:
    if output and (output.resolve() in map(Path.resolve, taken) or (output.exists() and not output.is_file())):
        raise OracleError(f"A report cannot go to {output}: it is an input, the other report or no plain file.")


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
        prog="oracle",
        description="A snapshot test for generated video. Example: python -m oracle check a.mp4 --reference b.mp4",
        epilog="Exit status: 0 passed, 1 judged bad, 2 refused, 3 broke.",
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


def run(argv: Sequence[str] | None = None) -> int:
    """`main`, with settings for a process that only judges, which a library could not impose. They halve its start."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would load SciPy's BLAS, which no kernel uses
    gc.set_threshold(500_000)  # importing numba makes many objects and no garbage
    sys.setswitchinterval(2e-4)  # lets the decoders run meanwhile
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not fit the terminal's encoding
    status = main(argv)
    gc.freeze()  # nothing needs collecting on the way out
    return status


if __name__ == "__main__":
    sys.exit(run())
