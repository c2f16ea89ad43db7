"""The toy world for image-to-video, and the goldens of the world before it."""

import shutil

import numpy as np
import pytest

from tests.workflows import tiny
from workflows.driver.command import Command
from workflows.driver.resolve import resolve
from workflows.driver.verdict import goldens
from workflows.evaluation.scores import entropy
from workflows.toy import changing, checker, dots

RECIPES = ["wan_i2v", "kandinsky5_i2v"]
SCENE = dots.HELD_OUT[0]


def drawn(scene, seed=0, frames=9):
    return changing.draw(scene, np.random.default_rng(seed), frames)


def fault(video, caption):
    return changing.check(video, caption, video[0]).fault


@pytest.mark.parametrize("frames", dots.LENGTHS)
def test_its_own_clips_are_right(frames):
    scenes = [*dots.HELD_OUT, *dots.PLAIN]
    assert {fault(drawn(scene, seed, frames), scene.caption) for seed, scene in enumerate(scenes)} == {None}


def test_the_image_gives_away_neither_the_direction_nor_the_colours():
    starts = [
        drawn(dots.Scene(colours, way))[0] for way in dots.DIRECTIONS for colours in (("red", "blue"), SCENE.colours)
    ]
    assert all(np.array_equal(start, starts[0]) for start in starts)
    assert np.array_equal(*(changing.first_frame(f"red and blue dots drift {way}") for way in ("up", "left")))


def test_most_sites_are_left_to_chance():
    assert entropy([changing.check(drawn(SCENE, seed), SCENE.caption).sites for seed in range(60)]) > 1.4


def test_a_video_of_another_prompt_is_wrong():
    for way in dots.DIRECTIONS.keys() - {SCENE.direction}:
        assert "do not drift" in fault(drawn(dots.Scene(SCENE.colours, way)), SCENE.caption)
    others = tuple(name for name in dots.COLOURS if name not in SCENE.colours)
    assert "another colour" in fault(drawn(dots.Scene(others, SCENE.direction)), SCENE.caption)


def test_a_still_a_blend_and_a_video_of_another_image_are_wrong():
    one, other = drawn(SCENE, 0), drawn(SCENE, 1)
    assert fault(one[:1].repeat(9, 0), SCENE.caption)
    assert "blended" in fault(one // 2 + other // 2, SCENE.caption)
    without_dots = np.full_like(one[0], dots.GROUND)
    assert changing.check(one, SCENE.caption, without_dots).fault == checker.NOT_THE_IMAGE


def resolved(recipe, *keys):
    return resolve(Command("e2e", [f"+recipe={recipe}", "scale=toy", *keys])).config


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_world_finds_its_own_golden(recipe, tmp_path, monkeypatch):
    for folder in (tiny.REPOSITORY, tmp_path):
        monkeypatch.chdir(folder)
        new, old = resolved(recipe), resolved(recipe, "data.sample=dots")
        assert new.data.sample == "changing_dots"
        assert (old.stage1.steps, old.stage2.steps, old.method.teacher_guidance) == (400, 160, 1.0)
        assert goldens.locate(old).is_file() and goldens.locate(new).is_file()
        assert goldens.locate(old) != goldens.locate(new)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_users_released_golden_brings_its_world_with_it(recipe, tmp_path, monkeypatch):
    released = tiny.REPOSITORY / "data/references" / recipe / "toy"
    monkeypatch.chdir(tmp_path)
    named = f"oracle.reference={released / 'video.mp4'}"
    assert resolved(recipe, named) == resolved(recipe, named, "data.sample=dots")
    assert resolved(recipe, named, "data.sample=changing_dots").data.sample == "changing_dots"
    shutil.copytree(released, tmp_path / "data/references" / recipe / "toy")
    assert resolved(recipe) == resolved(recipe, "data.sample=dots")
    assert resolved(recipe, "oracle.write_reference=true").data.sample == "changing_dots"
