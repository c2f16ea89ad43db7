"""What a caller may add to the page. All text is shown as text, never as markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oracle.files import StrPath
from oracle.media.stills import Source


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[object]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Videos:
    """Embedded side by side, by label."""

    title: str
    videos: Mapping[str, StrPath | Source]


@dataclass(frozen=True)
class Curves:
    """One chart, with a line of (xs, ys) for each label. `log` is for the y axis, and the labels are axis titles."""

    title: str
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    log: bool = False
    x_label: str = ""
    y_label: str = ""


@dataclass(frozen=True)
class Text:
    title: str
    lines: Sequence[str]


Section = Table | Videos | Curves | Text
