import base64
import shlex
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

import oracle
from oracle.report import Curves, Table, Text, Videos, write_html, write_junit, write_junit_error
from oracle.report.charts import Line, chart
from oracle.video import probe
from tests.oracle.clips import encode, failed

MARKUP = "<marquee onstart=\"x()\">&amp; '猫'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def test_the_page_is_self_contained_and_shows_the_fault(frames, calibrated, tmp_path):
    frames[6, 32:64, 120:152] ^= 128
    result = oracle.check(encode(tmp_path / "a.mp4", frames), calibrated)
    write_html(result, tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert (len(page.all("video")), len(page.all("img"))) == (2, 3)
    assert len(page.all("svg")) == len(result.checks) - 2
    assert all(a["src"].startswith("data:") for _, a in page.elements if "src" in a)
    assert "Worst frame: 6" in page.text


def test_users_text_stays_text(golden, tmp_path):
    clip = shutil.copy(golden, tmp_path / f"{MARKUP}.mp4")
    sections = [
        Table(MARKUP, [MARKUP], [[MARKUP]]),
        Text(MARKUP, [MARKUP]),
        Videos(MARKUP, {MARKUP: tmp_path / f"missing {MARKUP}"}),
        Curves(MARKUP, {MARKUP: ([1, 2, 3], [1.0, 0.0, np.nan])}, log=True),
    ]
    write_html(oracle.check(clip, clip), tmp_path / "a.html", title=MARKUP, caption=MARKUP, sections=sections)
    page = Page(tmp_path / "a.html")
    assert not page.all("marquee")
    assert page.text.count(MARKUP) == 15
    assert f"oracle calibrate {shlex.quote(str(clip))}" in page.text


def test_a_page_without_a_result_has_only_its_sections(tmp_path):
    write_html(None, tmp_path / "a.html", sections=[Text("Broke", ["out of memory"]), Curves("Loss", {"a": ([], [])})])
    page = Page(tmp_path / "a.html")
    assert "out of memory" in page.text
    assert len(page.all("h2")) == 2


def test_a_clip_that_does_not_decode_still_gets_a_page(golden, tmp_path):
    (tmp_path / "a.mp4").touch()
    write_html(oracle.check(tmp_path / "a.mp4", golden), tmp_path / "a.html")
    assert "is empty" in Page(tmp_path / "a.html").text


def test_what_a_browser_cannot_play_is_previewed(frames, tmp_path):
    write_html(oracle.check(encode(tmp_path / "a.mkv", frames[:, 1:], "ffv1", "bgr0")), tmp_path / "a.html")
    (video,) = Page(tmp_path / "a.html").all("video")
    (tmp_path / "preview.mp4").write_bytes(base64.b64decode(video["src"].partition(",")[2]))
    assert str(probe(tmp_path / "preview.mp4")) == "17 frames of 176x176 at 24 fps"


def test_a_long_curve_keeps_its_one_spike():
    values = np.zeros(20_000)
    values[12_345] = 1
    svg = chart([Line(np.arange(20_000), values, "c0")], "spike")
    assert len(svg) < 10_000
    assert " 8.0L" in svg


def test_junit_has_a_case_for_each_check(frames, tmp_path):
    result = oracle.check(encode(tmp_path / f"{MARKUP}\x01.mp4", frames * 0))
    write_junit(result, tmp_path / "a.xml")
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert {case.get("name") for case in suite.findall("testcase[failure]")} == failed(result)
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("10", "4", "1")
    assert MARKUP in suite.get("name")


def test_junit_for_a_run_that_broke(tmp_path):
    write_junit_error(tmp_path / "a.xml", "stage1", "\x1b[31mout of <memory>\nmore")
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert suite.get("errors") == "1"
    assert suite.find("testcase/error").text.endswith("out of <memory>\nmore")
