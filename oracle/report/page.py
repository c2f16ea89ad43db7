"""One self-contained HTML page."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

import numpy as np

from oracle.errors import OracleError
from oracle.files import StrPath, write_text
from oracle.judge.result import HEADER, Check, Result
from oracle.media.pictures import ERROR_RANGE, error_map, outlined, stills
from oracle.media.stills import Source, as_source
from oracle.report.charts import Line, chart
from oracle.report.media import image_address, png_address, video_address
from oracle.report.sections import Curves, Section, Table, Text, Videos

_MAX_REASONS = 4
# Videos in one row follow each other: play, pause or seek any of them.
_SCRIPT = """
for (const row of document.querySelectorAll(".row")) {
  const videos = [...row.querySelectorAll("video")];
  for (const lead of videos) for (const kind of ["play", "pause", "seeked"]) lead.addEventListener(kind, () => {
    if (kind === "seeked" && lead.following) return void (lead.following = false);
    for (const other of videos) {
      if (other === lead || other.duration !== lead.duration) continue;
      if (Math.abs(other.currentTime - lead.currentTime) > (lead.paused ? 0.001 : 0.1))
        Object.assign(other, {following: true, currentTime: lead.currentTime});
      if (other.paused !== lead.paused) lead.paused ? other.pause() : other.play().catch(() => {});
    }
  });
}
"""
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'"
)


def write_html(
    result: Result | None,
    path: StrPath,
    *,
    title: str = "Video check",
    caption: str | None = None,
    sections: Iterable[Section] = (),
    verdict: str | None = None,
) -> None:
    """The verdict, both videos, the worst frame, every check and its curve, then `sections`.

    `result` may be None. `verdict` replaces the result's own in the heading.
    """
    verdict = verdict or (None if result is None else result.verdict)
    body = [paragraph(caption)] if caption else []
    if result is not None:
        body += [*reasons(result), *evidence(result), *checks(result)]
    write_page(path, title, verdict, [*body, *map(titled, sections)])


def write_page(path: StrPath, title: str, verdict: str | None, parts: Sequence[str], links: bool = False) -> None:
    """`parts` are markup, made by this module's functions. With `links`, it may play videos that lie beside it."""
    policy = _POLICY.replace("media-src", "media-src 'self' file:") if links else _POLICY
    badge = f'<span class="badge {escape(verdict)}">{escape(verdict.upper())}</span>' if verdict else ""
    body = [f"<h1>{badge}{escape(title)}</h1>", *parts]
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<title>{escape(title)}</title>",
        f"<style>{files(__package__).joinpath('page.css').read_text()}</style>",
    ]
    page = ['<!doctype html><html lang="en"><head>', *head, "</head><body>", *body, f"<script>{_SCRIPT}</script>"]
    write_text(path, "\n".join([*page, "</body></html>\n"]))


def paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def picture(path: Path, caption: str) -> str:
    """A PNG file, embedded as it is, at the full width of the page."""
    text = escape(caption)
    image = f'<img alt="{text}" src="{png_address(path)}">'
    return f'<figure class="picture">{image}<figcaption>{text}</figcaption></figure>'


def definitions(terms: Mapping[str, str]) -> str:
    entries = "".join(f"<dt>{escape(term)}</dt><dd>{escape(meaning)}</dd>" for term, meaning in terms.items())
    return f"<dl>{entries}</dl>"


def titled(section: Section) -> str:
    return f"<h2>{escape(section.title)}</h2>{_section(section)}"


def folded(title: str, parts: Iterable[str]) -> str:
    return f"<details><summary>{escape(title)}</summary>{''.join(parts)}</details>"


def reasons(result: Result) -> list[str]:
    found = [f"{check.name}: {check.detail}" for check in result.failures if check.detail]
    if len(found) > _MAX_REASONS + 1:
        found[_MAX_REASONS:] = [f"and {len(found) - _MAX_REASONS} more"]
    return [*(paragraph(reason, "FAIL") for reason in found), *(paragraph(note, "dim") for note in result.notes)]


def evidence(result: Result, title: str = "Videos") -> list[str]:
    videos = {f"clip: {result.clip.name}": result.clip}
    if result.reference:
        videos[f"golden: {result.reference.name}"] = result.reference
    return [titled(Videos(title, videos)), _worst_frame(result)]


def checks(result: Result) -> list[str]:
    failed_first = sorted(result.checks, key=lambda check: check.passed)
    curves = "".join(_check_chart(check) for check in failed_first if check.curve is not None)
    return [
        f'<h2>Each frame against its limit (dashed)</h2><div class="charts">{curves}</div>' if curves else "",
        f"<h2>Checks</h2>{check_table(result.checks)}",
    ]


def check_table(found: Sequence[Check]) -> str:
    return table(HEADER, [check.cells() for check in found], [check.status for check in found])


def _worst_frame(result: Result) -> str:
    placed = [check for check in result.failures if check.frame is not None]
    usual = result["ms_ssim"] if result["ms_ssim"].frame is not None else result["luma_std"]
    check = max(placed, key=_excess, default=usual)
    if check.frame is None:
        return ""
    frame = stills(result.clip, [check.frame]).get(check.frame)
    if frame is None:
        return ""
    region = None if check.passed else check.region
    images = {"clip": outlined(frame, region)}
    golden = stills(result.reference, [check.frame]).get(check.frame) if result.reference else None
    if golden is not None and golden.shape == frame.shape:
        images["golden"] = outlined(golden, region)
        images[f"error, from 0 (black) to {ERROR_RANGE} levels (white)"] = outlined(error_map(frame, golden), region)
    figures = [_figure(f'<img alt="{label}" src="{image_address(image)}">', label) for label, image in images.items()]
    return f'<h2>Worst frame: {check.frame}, by {check.name}</h2><div class="row">{"".join(figures)}</div>'


def _excess(check: Check) -> float:
    """How many times past its limit a failed check is."""
    if not (isinstance(check.value, float) and isinstance(check.limit, float)):
        return 0.0
    larger, smaller = (check.limit, check.value) if check.is_floor else (check.value, check.limit)
    return larger / max(smaller, 1e-9)


def _check_chart(check: Check) -> str:
    values = np.asarray(check.curve)
    frames = np.arange(len(values))
    limit = np.full(len(values), check.limit) if check.limit_curve is None else check.limit_curve
    lines = [Line(frames, limit, "limit"), Line(frames, values, "c0" if check.passed else "bad")]
    name, status, value, *_ = check.cells()
    caption = escape(f"{name}: {value}")
    return f'<figure class="{status}"><figcaption>{caption}</figcaption>{chart(lines, name)}</figure>'


def _section(section: Section) -> str:
    match section:
        case Table():
            return table(section.header, section.rows)
        case Text():
            return "<pre>{}</pre>".format(escape("\n".join(section.lines)))
        case Videos():
            figures = "".join(_video(label, as_source(path)) for label, path in section.videos.items())
            return f'<div class="row">{figures}</div>'
        case Curves():
            return _curves(section)
    raise TypeError(f"A section is a Table, Videos, Curves or Text, not {type(section).__name__}.")


def _curves(section: Curves) -> str:
    lines, legend = [], []
    for index, (label, (xs, ys)) in enumerate(section.curves.items()):
        style = f"c{index % 6}"
        lines.append(Line(xs, ys, style))
        legend.append(f'<span class="{style}">&#9632; {escape(label)}</span>')
    drawing = chart(lines, section.title, (640, 200), section.log, section.x_label, section.y_label)
    return f'<div class="wide">{drawing}{" ".join(legend)}</div>'


def _video(label: str, path: Source) -> str:
    try:
        address, remark = video_address(path)
    except OracleError as error:
        return _figure(f'<p class="FAIL">{escape(str(error))}</p>', label)
    player = f'<video controls autoplay loop muted playsinline src="{address}"></video>'
    return _figure(player, f"{label} ({remark})" if remark else label)


def _figure(content: str, label: str) -> str:
    return f"<figure>{content}<figcaption>{escape(label)}</figcaption></figure>"


def table(header: Sequence[object], rows: Sequence[Sequence[object]], styles: Sequence[str] = ()) -> str:
    def cells(tag: str, row: Sequence[object]) -> str:
        return "".join(f"<{tag}>{escape(f'{c:.4g}' if isinstance(c, float) else str(c))}</{tag}>" for c in row)

    styles = styles or [""] * len(rows)
    body = "".join(f'<tr class="{style}">{cells("td", row)}</tr>' for row, style in zip(rows, styles, strict=True))
    return f'<div class="scroll"><table><tr>{cells("th", header)}</tr>{body}</table></div>'
