"""Text in a Markdown file, where it must stay text."""

import re
from collections.abc import Sequence


def text(words: object) -> str:
    """On one line."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(words).split()))


def code(lines: str, language: str) -> str:
    longest = max(map(len, re.findall(r"`+", lines)), default=0)
    fence = "`" * max(longest + 1, 3)
    return f"{fence}{language}\n{lines}\n{fence}"


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
