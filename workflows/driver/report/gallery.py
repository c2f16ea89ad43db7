"""The page of a folder of generated videos. It plays them from where they lie."""

import os
from collections import defaultdict
from html import escape
from pathlib import Path
from urllib.parse import quote

from oracle.report import page as html
from workflows.core.logs import counted
from workflows.sampling.gallery import Gallery, Recipes

# A browser makes only so many players.
MOST_SHOWN = 200


def write(gallery: Gallery, title: str, about: str, videos: Recipes) -> Path:
    figures = defaultdict(list)
    for name, video in videos.items():
        address = quote(os.fsencode(f"{gallery.beside('').name}/{name}"))
        player = f'<video controls loop muted playsinline preload="metadata" src="{escape(address)}"></video>'
        figures[video["prompt"]].append(f"<figure>{player}<figcaption>seed {video['seed']}</figcaption></figure>")

    shown = list(figures)[: max(MOST_SHOWN * len(figures) // len(videos), 1)]
    parts = [html.paragraph(about, "dim")]
    for prompt in shown:
        parts.append(f'<h2>{escape(prompt)}</h2><div class="charts">{"".join(figures[prompt])}</div>')
    if len(figures) > len(shown):
        parts.append(html.paragraph(f"Not shown: {counted(len(figures) - len(shown), 'more prompt')}.", "dim"))
    page = gallery.beside(".html")
    html.write_page(page, title, None, parts, links=True)
    return page
