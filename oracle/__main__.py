"""`python -m oracle check | compare | accept | calibrate`. Exit status: 0 passed, 1 judged bad, 2 refused, 3 broke."""

import argparse
import gc
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import oracle
from oracle.errors import OracleError
from oracle.files import say
from oracle.media import folders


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
    expected = {name: getattr(arguments, name) for name in ("frames", "size", "fps", "tolerance")}
    with _reporting(arguments, "check"):
        if not folders.is_one_clip(arguments.clip):
            return _check_suite(arguments, expected)
        golden = arguments.reference
        if golden and not folders.is_one_clip(golden):
            golden = folders.golden_in(golden, arguments.clip)
        result = oracle.check(arguments.clip, golden, **expected)
        say(_json(result) if arguments.json else result.table())
        if arguments.report:
            oracle.report.write_html(result, arguments.report, title=result.clip.name, caption=arguments.caption)
        if arguments.junit:
            oracle.report.write_junit(result, arguments.junit)
    return 0 if result.passed else 1


def _check_suite(arguments: argparse.Namespace, expected: dict[str, Any]) -> int:
    from oracle.judge.suite import EXIT_STATUS

    each = None if arguments.json else lambda case: say(case.line())
    suite = oracle.check_suite(arguments.clip, arguments.reference, each=each, **expected)
    say(_json(suite) if arguments.json else "\n".join([*(f"note: {note}" for note in suite.notes), suite.headline()]))
    if arguments.report:
        oracle.report.overviews.write_suite(suite, arguments.report, arguments.caption)
    if arguments.junit:
        oracle.report.junit.write_suite(suite, arguments.junit)
    return EXIT_STATUS[suite.verdict]


def _compare(arguments: argparse.Namespace) -> int:
    with _reporting(arguments, "compare"):
        comparison = oracle.compare(arguments.clip, arguments.reference)
        say(_json(comparison) if arguments.json else comparison.table())
        if arguments.report:
            oracle.report.overviews.write_comparison(comparison, arguments.report)
        if arguments.junit:
            oracle.report.junit.write_comparison(comparison, arguments.junit)
    return 0 if comparison.passed else 1


def _accept(arguments: argparse.Namespace) -> int:
    from oracle.goldens.acceptance import accept_all

    done = []
    with _reporting(arguments, "accept"):
        for acceptance in accept_all(arguments.clip, arguments.reference, arguments.tolerance):
            say(acceptance.text())
            done.append(acceptance)
        if arguments.report:
            oracle.report.overviews.write_acceptances(done, arguments.report)
    return int(any(each.outcome == "rejected" for each in done))


def _calibrate(arguments: argparse.Namespace) -> int:
    say(f"Calibrating {arguments.golden} on harmless and defective copies of it.", sys.stderr)
    say(oracle.calibrate(arguments.golden, arguments.good, arguments.bad, tolerance=arguments.tolerance).table())
    say(f"Wrote {arguments.golden.with_suffix('.json')}")
    return 0


@contextmanager
def _reporting(arguments: argparse.Namespace, command: str) -> Iterator[None]:
    """However the command ends, even by a kill, an older green report must not outlive it."""
    junit, page, inputs = getattr(arguments, "junit", None), arguments.report, [arguments.clip, arguments.reference]
    _refuse_bad_output(junit, inputs)
    if junit:
        oracle.report.write_junit_error(junit, command, f"The {command} did not finish.")
    _refuse_bad_output(page, [*inputs, junit])
    try:
        if page:
            page.unlink(missing_ok=True)
        yield
    except Exception as error:
        if junit:
            oracle.report.write_junit_error(junit, command, str(error))
        if page and isinstance(error, OracleError):
            oracle.report.write_html(None, page, sections=[oracle.report.Text("Refused", [str(error)])])
        raise


def _refuse_bad_output(output: Path | None, taken: list[Path | None]) -> None:
    if output is None:
        return
    place, inputs = output.resolve(), [path.resolve() for path in taken if path]
    sidecars = [path.with_suffix(".json") for path in inputs if path.name]
    is_member = place.suffix.lower() in folders.READ_SUFFIXES and any(path in place.parents for path in inputs)
    if place in (*inputs, *sidecars) or is_member or (output.exists() and not output.is_file()):
        raise OracleError(f"A report cannot go to {output}: it is an input, the other report or no plain file.")


def _json(judged: Any) -> str:
    return json.dumps(judged.to_dict(), indent=2, allow_nan=False)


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
    check = commands.add_parser("check", help="judge a clip or a folder of clips, against goldens if they are given")
    check.add_argument("clip", type=Path, help="a video, a folder of frames, or a folder of clips")
    check.add_argument("--reference", type=Path, metavar="GOLDEN", help="the reviewed clip, or a folder of them")
    check.add_argument("--frames", type=int, metavar="N", help="expected frame count (default: the golden's)")
    check.add_argument("--size", type=_size, metavar="WxH", help="expected size (default: the golden's)")
    check.add_argument("--fps", type=_rate, metavar="F", help="expected frame rate (default: the golden's)")
    check.add_argument("--caption", metavar="TEXT", help="a line for the top of the page, such as the prompt")
    check.set_defaults(run=_check)
    compare = commands.add_parser("compare", help="judge a set of clips against a set made from the same prompts")
    compare.add_argument("clip", type=Path, metavar="DIR", help="clips named PROMPT-N.mp4, such as a student's")
    compare.add_argument("--reference", type=Path, metavar="DIR", required=True, help="likewise, such as its teacher's")
    compare.set_defaults(run=_compare)
    accept = commands.add_parser("accept", help="record or update goldens, and show old beside new")
    accept.add_argument("clip", type=Path, help="a video, a folder of frames, or a folder of clips")
    accept.add_argument("--reference", type=Path, metavar="GOLDEN", required=True, help="the golden, or their folder")
    accept.set_defaults(run=_accept)
    calibrate = commands.add_parser("calibrate", help="fit the limits to a golden and write its sidecar")
    calibrate.add_argument("golden", type=Path)
    for flag, meaning in (("--good", "clips that must pass, such as reruns"), ("--bad", "clips that must fail")):
        calibrate.add_argument(flag, type=Path, nargs="+", action="extend", default=[], metavar="CLIP", help=meaning)
    calibrate.set_defaults(run=_calibrate)
    for command, default in ((check, None), (accept, None), (calibrate, "exact")):
        usual = default or "the sidecar's, or else rerun"
        meaning = f"for a generator that repeats itself, or one that does not (default: {usual})"
        command.add_argument("--tolerance", choices=("exact", "rerun"), default=default, help=meaning)
    for command in (check, compare, accept):
        command.add_argument("--report", type=Path, metavar="F.html", help="write a self-contained page")
    for command in (check, compare):
        command.add_argument("--json", action="store_true", help="print JSON instead of the table")
        command.add_argument("--junit", type=Path, metavar="F.xml", help="write JUnit XML")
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
