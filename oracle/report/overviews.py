"""Pages for many clips: a suite, a comparison of two sets, and what `accept` changed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oracle.files import StrPath
from oracle.report import page as html
from oracle.report.sections import Videos

if TYPE_CHECKING:
    from oracle.goldens.acceptance import Acceptance
    from oracle.judge.suite import Suite
    from oracle.sets.compare import Comparison

# Videos are embedded, so a page shows only so many rows of them.
MAX_SHOWN = 12


def write_suite(suite: "Suite", path: StrPath, caption: str | None = None) -> None:
    cases = sorted(suite.cases, key=lambda case: case.verdict == "pass")
    rows = [
        [case.name, case.verdict, case.result["ms_ssim"].cells()[2] if case.result is not None else "-", case.why]
        for case in cases
    ]
    styles = ["pass" if case.verdict == "pass" else "FAIL" for case in cases]
    parts = [*map(html.paragraph, filter(None, [caption, suite.headline()])), *_notes(suite.notes)]
    parts.append(html.table(["clip", "result", "MS-SSIM", "why"], rows, styles))
    failed = [(case.name, case.result) for case in cases if case.result is not None and not case.result.passed]
    for name, result in failed[:MAX_SHOWN]:
        videos, worst_frame = html.evidence(result, name)
        parts += [videos, *html.reasons(result), html.folded("Every check", [worst_frame, *html.checks(result)])]
    html.write_page(path, suite.folder.resolve().name, suite.verdict, [*parts, *_rest(len(failed))])


def write_comparison(comparison: "Comparison", path: StrPath) -> None:
    from oracle.sets.compare import HEADER

    rows = comparison.rows()
    parts = [html.paragraph(comparison.headline()), *(html.paragraph(why, "FAIL") for why in comparison.broken)]
    parts += [html.table(HEADER, rows, [row[1] for row in rows]), *_notes(comparison.notes)]
    shown = []
    for prompt, (clips, (theirs, *_)) in comparison.pairs.items():
        clip = max(clips, key=lambda each: each in comparison.faulty)
        label = f"clip: {clip.name}"
        if clip in comparison.faulty:
            label += f" ({comparison.faulty[clip]})"
        shown.append(
            (clip not in comparison.faulty, Videos(prompt, {label: clip, f"reference: {theirs.name}": theirs}))
        )
    faulty_first = sorted(shown, key=lambda each: each[0])
    parts += [html.titled(videos) for _, videos in faulty_first[:MAX_SHOWN]]
    html.write_page(path, comparison.folder.resolve().name, comparison.verdict, [*parts, *_rest(len(comparison.pairs))])


def write_acceptances(done: Sequence["Acceptance"], path: StrPath) -> None:
    rows = [[each.golden, each.outcome, " ".join(each.remarks)] for each in done]
    styles = ["FAIL" if each.outcome == "rejected" else "" for each in done]
    parts = [html.table(["golden", "outcome", ""], rows, styles)]
    changed = [each for each in done if each.outcome in ("new", "updated")]
    for each in changed[:MAX_SHOWN]:
        videos = {"old": each.previous, "new": each.golden} if each.previous else {"new": each.golden}
        parts.append(html.titled(Videos(each.golden.name, videos)))
    html.write_page(path, "Goldens", "fail" if any(styles) else "recorded", [*parts, *_rest(len(changed))])


def _notes(notes: Sequence[str]) -> list[str]:
    return [html.paragraph(note, "dim") for note in notes]


def _rest(count: int) -> list[str]:
    if count <= MAX_SHOWN:
        return []
    return _notes([f"The videos of {count - MAX_SHOWN} more are not shown."])
