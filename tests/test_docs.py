import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_pages_that_messages_name_exist():
    sources = [
        path for folder in ("workflows", "oracle", "recipes", ".github") for path in (REPOSITORY / folder).rglob("*")
    ]
    texts = (path.read_text() for path in sources if path.suffix in (".py", ".yaml", ".yml"))
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (REPOSITORY / name).exists()] == []
