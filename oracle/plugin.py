"""The `video_golden` fixture. pytest loads this in every project that has the oracle, so it imports little."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import pytest

import oracle

CHANGED = "changed_golden"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-goldens", action="store_true", help="record the clips given to video_golden as goldens")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """A test passes against the golden that it has just recorded, so only this list shows what to review."""
    changes = []
    for reports in terminalreporter.stats.values():
        for report in reports:
            if getattr(report, "when", None) == "teardown":
                changes += [text for name, text in report.user_properties if name == CHANGED]
    if changes:
        terminalreporter.section("goldens that changed")
        for text in sorted(changes):
            terminalreporter.write_line(text)


@pytest.fixture
def video_golden(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Call it with a clip, to judge that against goldens/MODULE/TEST.mp4 beside the test file."""
    used: set[str] = set()

    def judge(clip: Any, name: str = "", *, tolerance: str | None = None, **expected: Any) -> Any:
        __tracebackhide__ = True
        if name in used:
            pytest.fail("This test judges several clips. Give each a name of its own.", pytrace=False)
        used.add(name)
        test = request.node.nodeid.partition("::")[2].replace("::", ".")
        golden = request.path.parent / "goldens" / request.path.stem / _file_name(f"{test}.{name}" if name else test)
        if request.config.getoption("--update-goldens"):
            accepted = oracle.accept(clip, golden, tolerance=tolerance, fps=expected.get("fps"))
            print(accepted.text())
            if accepted.outcome != "unchanged":
                # A report carries these from a worker of pytest-xdist too.
                request.node.user_properties.append((CHANGED, accepted.text()))
        elif not golden.exists():
            pytest.fail(f"There is no golden at {golden}. Record it with `pytest --update-goldens`.", pytrace=False)
        return oracle.assert_video(clip, golden, tolerance=tolerance, **expected)

    return judge


def _file_name(test: str) -> str:
    """A test's name may hold a whole prompt. Where it has to change, a hash keeps it distinct."""
    safe = re.sub(r"[^\w.\[\]=-]+", "_", test, flags=re.ASCII)[:120]
    if safe == test:
        return f"{test}.mp4"
    return f"{safe}-{hashlib.sha256(test.encode()).hexdigest()[:8]}.mp4"
