"""Two sets of clips that share only their prompts."""

import json

import numpy as np
import pytest
from PIL import ImageFilter
from scipy import stats

import oracle
from oracle.goldens import defects
from oracle.sets import distribution, paired
from tests.oracle.clips import encode, pan
from tests.oracle.test_command import run

PHOTOS = ("astronaut", "coffee", "rocket", "chelsea", "immunohistochemistry", "hubble_deep_field")


def write_set(folder, seeds, change=lambda frames: frames, size=(64, 64), photos=PHOTOS):
    folder.mkdir()
    for photo in photos:
        frames = pan(photo, 40, size, travel=0.28)
        for number, seed in enumerate(seeds):
            encode(folder / f"a {photo}-{number}.mp4", change(frames[8 * seed : 8 * seed + 6]))
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("sets") / "teacher", [0, 2, 4])


def test_other_seeds_at_another_size_and_count_pass(teacher, tmp_path, capsys):
    others = write_set(tmp_path / "others", [1, 3], size=(96, 80))
    reports = ("--report", tmp_path / "a.html", "--junit", tmp_path / "a.xml")
    assert run("compare", others, "--reference", teacher, "--json", *reports) == 0
    measures = json.loads(capsys.readouterr().out)["measures"]
    assert {each["status"] for each in measures.values()} == {"pass"} and len(measures) == 9
    assert (tmp_path / "a.html").read_text().count("<video") == 12 and 'failures="0"' in (
        tmp_path / "a.xml"
    ).read_text()


@pytest.mark.parametrize(
    ("seeds", "change", "measure"),
    [
        ([1, 3], lambda frames: defects.filtered(frames, ImageFilter.GaussianBlur(2)), "edges"),
        ([1, 3], lambda frames: [frames[0]] * 6, "motion"),
        ([1, 3], lambda frames: defects.chroma(frames, 0.1), "saturation"),
        ([1, 1], lambda frames: frames, "diversity"),
        ([1, 3], lambda frames: frames[::-1], "heading"),
        ([1, 3], lambda frames: pan("coffee", 6, (64, 64), 0.04), "distinctness"),
    ],
)
def test_each_fault_fails_its_measure(teacher, tmp_path, seeds, change, measure):
    comparison = oracle.compare(write_set(tmp_path / "student", seeds, change), teacher)
    assert (comparison.passed, comparison.findings[measure].status) == (False, "FAIL")


@pytest.mark.parametrize(
    ("fault", "make"),
    [("blank", np.zeros_like), ("noise", lambda x: np.random.default_rng(0).integers(0, 256, x.shape, np.uint8))],
)
def test_two_broken_clips_among_many_fail_and_are_shown_first(teacher, tmp_path, capsys, fault, make):
    student = write_set(tmp_path / "student", [1, 2, 3])
    for photo in ("rocket", "coffee"):
        encode(student / f"a {photo}-2.mp4", make(pan(photo, 6, (64, 64))))
    assert run("compare", student, "--reference", teacher, "--report", tmp_path / "a.html") == 1
    assert f"2 of 18 videos are broken (2 {fault}), against 0 of 18" in capsys.readouterr().out
    page = (tmp_path / "a.html").read_text()
    assert page.index(f"a rocket-2.mp4 ({fault})") < page.index("a astronaut-0.mp4")


def test_the_energy_distance_is_zero_for_one_distribution_and_one_for_a_collapse():
    theirs, again = np.random.default_rng(0).normal(size=(2, 200, 64))
    assert distribution.energy_distance(again, theirs).mean() == pytest.approx(0, abs=0.005)
    assert distribution.energy_distance(again[[0] * 200], theirs).mean() == pytest.approx(1, abs=0.15)
    assert distribution.energy_distance(again[np.arange(200) % 4], theirs).mean() == pytest.approx(0.25, abs=0.05)


def test_too_few_prompts_are_said_and_a_broken_clip_fails(teacher, tmp_path, capsys):
    assert run("compare", write_set(tmp_path / "few", [1], photos=PHOTOS[:3]), "--reference", teacher) == 2
    assert "Too few prompts" in capsys.readouterr().err
    student = write_set(tmp_path / "student", [1])
    assert "Not measured: diversity" in oracle.compare(student, teacher).table()
    (student / "a coffee-0.mp4").write_text("junk")
    assert run("compare", student, "--reference", teacher) == 1
    assert run("compare", teacher, "--reference", student) == 2


@pytest.mark.parametrize("freedom", [3, 5, 15, 300])
def test_the_interval_is_students_t(freedom):
    assert paired.students_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=2e-3)
