"""The teacher, the undistilled baseline and the students on one scale."""

from collections.abc import Mapping
from html import escape
from typing import Any

from oracle.report import page as html

# The shares of the gap at the two edges of the drawing.
LEFTMOST, RIGHTMOST = -0.5, 1.5
LETTERS = 26
# In pixels.
WIDTH, LABELS, ROW = 640, 150, 24


def section(conclusions: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """HTML, from the conclusion on each student. There is a chart for each measure that shows a gap."""
    measures = dict.fromkeys(name for found in conclusions.values() for name in found["gaps"])
    if not measures:
        return []
    parts = [
        "<h2>How much of the gap is closed</h2>",
        html.paragraph(
            "0% is the teacher in few steps, with no distillation, and 100% is the teacher itself. "
            "A bar is a 95% interval. Only measures that tell those two apart are shown.",
            "dim",
        ),
    ]
    for measure in measures:
        gaps = {label: found["gaps"][measure] for label, found in conclusions.items() if measure in found["gaps"]}
        parts.append(f'<figure class="wide"><figcaption>By {escape(measure)}</figcaption>{_chart(gaps)}</figure>')
    return parts


def _chart(gaps: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [("Teacher, few steps", 0.0, (0.0, 0.0), "c1")]
    rows += [(label, gap["closed"], gap["interval"], "c0") for label, gap in gaps.items()]
    rows.append(("Teacher", 1.0, (1.0, 1.0), "c2"))
    height = ROW * len(rows)
    shapes = [f'<line class="grid" x1="{_x(end)}" x2="{_x(end)}" y1="0" y2="{height}"/>' for end in (0, 1)]
    for index, (label, closed, (low, high), style) in enumerate(rows):
        y = ROW * index + ROW * 2 // 3
        shapes += [
            f'<text class="axis" x="0" y="{y + 4}">{escape(_shortened(label))}</text>',
            f'<line class="line {style}" x1="{_x(low)}" x2="{_x(high)}" y1="{y}" y2="{y}"/>',
            f'<circle class="{style}" fill="currentColor" cx="{_x(closed)}" cy="{y}" r="4"/>',
            f'<text x="{_x(closed) + 6}" y="{y - 6}">{closed:.0%}</text>',
        ]
    return f'<svg viewBox="0 0 {WIDTH + 50} {height}" role="img">{"".join(shapes)}</svg>'


def _shortened(label: str) -> str:
    """A path is told apart by its end."""
    return label if len(label) <= LETTERS else f"...{label[3 - LETTERS :]}"


def _x(share: float) -> int:
    shown = min(max(share, LEFTMOST), RIGHTMOST)
    return round(LABELS + (WIDTH - LABELS) * (shown - LEFTMOST) / (RIGHTMOST - LEFTMOST))
