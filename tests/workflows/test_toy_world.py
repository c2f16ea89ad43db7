"""The toy world's captions, and its checker."""

import numpy as np
import pytest
import torch

from tests.workflows import tiny
from workflows.core.errors import Refusal
from workflows.datasets.sample import SAMPLES
from workflows.evaluation.samples import to_pixels
from workflows.evaluation.scores import entropy
from workflows.models.kandinsky5.mini.codec import fit_codec
from workflows.toy import checker, dots

EVERY = [*dots.HELD_OUT, *dots.MIXED, *dots.PLAIN]


def sites_of(scene, seed=0):
    return np.random.default_rng(seed).choice(scene.choices, 16)


def fault(scene, sites, velocity=None):
    return checker.check(dots.render(sites, velocity or dots.DIRECTIONS[scene.direction]), scene.caption).fault


def test_no_held_out_scene_is_trained_on_in_either_order():
    trained = {(frozenset(s.colours), s.direction) for s in map(dots.read, SAMPLES["dots"].captions.values())}
    assert len(dots.HELD_OUT) == 12
    assert not trained & {(frozenset(scene.colours), scene.direction) for scene in dots.HELD_OUT}


def test_a_caption_is_read_however_it_is_worded():
    assert [dots.read(scene.caption) for scene in EVERY] == EVERY
    assert dots.read("  Green & BLUE spots, moving up!").caption == "green and blue dots drift up"


@pytest.mark.parametrize("caption", ["a cat", "red dots", "red, blue and green go up", "red goes up and down", ""])
def test_what_the_world_lacks_is_refused_with_what_it_has(caption):
    with pytest.raises(Refusal, match="red, yellow, green, blue"):
        dots.read(caption)


def test_real_clips_are_accepted_and_have_the_entropy_of_three_choices():
    random = np.random.default_rng(0)
    assert [checker.check(scene.draw(random), scene.caption).fault for scene in EVERY] == [None] * len(EVERY)
    scene = dots.HELD_OUT[0]
    sites = [checker.check(scene.draw(random), scene.caption).sites for _ in range(60)]
    assert entropy(sites) == pytest.approx(np.log2(3), abs=0.05)
    assert entropy(sites[:1] * 60) == 0


@pytest.mark.parametrize("scene", dots.HELD_OUT[:6], ids=lambda scene: scene.caption)
def test_one_wrong_dot_is_refused(scene):
    one, other, ground = scene.choices
    foreign = [colour for name, colour in dots.COLOURS.items() if name not in scene.colours]
    for wrong in ((one + other) / 2, (one + ground) / 2, (other + ground) / 2, *foreign):
        sites = sites_of(scene)
        sites[5] = wrong
        assert "faint, blended or of another colour" in fault(scene, sites)


@pytest.mark.parametrize("scene", dots.HELD_OUT[:4], ids=lambda scene: scene.direction)
def test_other_directions_stillness_and_emptiness_are_refused(scene):
    others = [velocity for name, velocity in dots.DIRECTIONS.items() if name != scene.direction]
    for velocity in (*others, checker.STILL):
        assert fault(scene, sites_of(scene), velocity) == f"the dots do not drift {scene.direction}"
    assert fault(scene, np.tile(dots.GROUND, (16, 1)))
    assert fault(scene, np.tile(dots.GROUND, (16, 1)) + 9)


def test_two_clips_over_each_other_are_refused():
    random = np.random.default_rng(1)
    for scene in dots.HELD_OUT:
        assert checker.check(scene.draw(random) // 2 + scene.draw(random) // 2, scene.caption).fault


@pytest.mark.parametrize("offset", [(8, 8), (0, 8), (8, 0), (5, 5), (-6, 7)])
def test_a_faint_copy_beside_the_dots_is_refused(offset):
    random = np.random.default_rng(2)
    for scene in dots.HELD_OUT:
        video = scene.draw(random)
        ghost = (np.roll(video, offset, (1, 2)).astype(float) - dots.GROUND) / 2
        assert checker.check((video + ghost).clip(0, 255).astype(np.uint8), scene.caption).fault


def test_a_plain_caption_has_one_right_answer():
    scene = dots.PLAIN[0]
    sites = sites_of(scene)
    sites[3] = dots.GROUND
    assert fault(scene, sites)


@pytest.mark.slow
@torch.no_grad()
def test_real_clips_are_still_accepted_after_the_vae():
    def pixels(clips):
        return torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3) / 127.5 - 1

    random = np.random.default_rng(3)
    vae = fit_codec(pixels([scene.draw(random) for scene in dots.MIXED]))
    decoded = vae(pixels([scene.draw(random) for scene in dots.HELD_OUT])).sample.permute(0, 2, 3, 4, 1) / 2 + 0.5
    for scene, frames in zip(dots.HELD_OUT, decoded, strict=True):
        assert checker.check(to_pixels(frames, "clip"), scene.caption).fault is None


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("generation.prompt=a cat on a sofa", "cannot draw 'a cat on a sofa'"),
        ("video.height=128", "Leave the video.* keys"),
        ("data.raw_dir=.", "makes its own clips"),
        ("data.sample=photos", "evaluation.checker reads only the toy world"),
    ],
)
def test_the_demo_refuses_what_is_not_of_its_world(tmp_path, key, named):
    outcome = tiny.call("e2e", ["+recipe=kandinsky5", "scale=toy", f"root={tmp_path / 'run'}", key])
    assert (outcome.status, named in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "run").exists()
