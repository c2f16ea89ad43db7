"""Videos that start from an image: pairs with no clips, what the losses count, and the verdict's two questions."""

import json
import shutil
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image

from oracle.video import read_video, write_video
from tests.workflows import rig, tiny
from tests.workflows.families.test_recipes import frames_by_card
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets.prompts import Request, read_requests
from workflows.datasets.sample import SHOTS, film
from workflows.evaluation import first_frame, good
from workflows.evaluation.samples import Measurer
from workflows.evaluation.scores import score
from workflows.methods.dmd2 import DMD2, Discriminator
from workflows.methods.draws import Draws
from workflows.methods.finetune import Finetune
from workflows.methods.from_scratch import FromScratch
from workflows.methods.protocol import Batch
from workflows.stages.prompts import labelled
from workflows.toy import checker, dots

PROMPTS = ["The camera pans.", "The camera pans.", "A cup, then a spoon.", "Lift-off."]


def photographs(folder):
    """The last is tall."""
    (folder / "images").mkdir(parents=True)
    for number, shot in enumerate(SHOTS):
        size = Geometry(90, 60, 1, 1) if number == 3 else Geometry(60, 90, 1, 1)
        Image.fromarray(film(shot.photograph, shot.start, shot.end, size)[0]).save(folder / f"images/{number}.jpg")
    (folder / "pairs.csv").write_text("image,prompt\n" + "".join(f'{n}.jpg,"{x}"\n' for n, x in enumerate(PROMPTS)))
    return folder


@pytest.fixture
def pairs(tmp_path):
    return photographs(tmp_path / "pairs")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "My shots\n\nPrompt;Image Path\r\nRain, then sun.;IMAGES\\0.JPG\r\n;\r\n"),
        ("a.tsv", "file_name\ttext\nimages/0.jpg\tRain, then sun.\n"),
        ("a.json", '{"data": [{"caption": "Rain, then sun.", "image_path": "images/0.jpg", "video_path": null}]}'),
        ("a.json", '[{"prompt_en": "Rain, then sun.", "image_name": "0.jpg"}]'),
        ("a.json", '{"0.jpg": "Rain, then sun."}'),
        ("a.jsonl", '{"prompt": "Rain, then sun.", "image": "C:\\\\shots\\\\images\\\\0.jpg"}\n'),
    ],
)
def test_pairs_as_users_save_them(pairs, name, text):
    (pairs / name).write_text(text, "utf-8-sig")
    assert read_requests(pairs / name) == [Request("Rain, then sun.", str(pairs / "images/0.jpg"))]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (",Rain.", "line 3: the prompt has no image"),
        ("9.jpg,Rain.", "line 3: the image '9.jpg' is missing"),
        ("1.jpg, ", "line 3: the image '1.jpg' has no prompt"),
    ],
)
def test_a_row_without_its_image_or_prompt_is_named(pairs, row, said):
    (pairs / "a.csv").write_text(f"image,prompt\n0.jpg,Sun.\n{row}\n")
    with pytest.raises(Refusal, match=said):
        read_requests(pairs / "a.csv")


def test_labels_tell_the_images_of_one_prompt_apart():
    requests = [Request("a", "1"), Request("a", "2"), Request("a (image 1)", "3"), Request("a", "1")]
    assert labelled(requests) == {"a (image 2)": requests[0], "a (image 3)": requests[1], "a (image 1)": requests[2]}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["generation.image=absent.png"], "generation.image: The image absent.png is missing"),
        (["generation.image=pairs.csv"], "is unreadable"),
        (["generation.image=cut.jpg"], "cut.jpg is unreadable"),
        (["data.prompts=cut.csv", "stage1.steps=0"], "cut.jpg is unreadable"),
        (["data.prompts=plain.txt"], "data.prompts gives no images"),
        (["generation.prompt=Rain."], "The image for the prompt 'Rain.' is missing"),
        (
            ["evaluation.enabled=true", "evaluation.prompt_file=plain.txt"],
            "Give evaluation.prompt_file a column, image",
        ),
        (["generation.image=images/0.jpg", "generation.prompt_file=pairs.csv"], "Keep one"),
        (["generation.image=images/0.jpg", "+recipe=wan"], "wan takes no image"),
    ],
)
def test_a_missing_or_unreadable_image_is_refused_before_any_work(tiny_pipeline_of, pairs, monkeypatch, keys, said):
    monkeypatch.chdir(pairs)
    (pairs / "cut.jpg").write_bytes((pairs / "images/0.jpg").read_bytes()[:1200])
    (pairs / "cut.csv").write_text("image,prompt\n0.jpg,Sun.\ncut.jpg,Rain.\n")
    (pairs / "plain.txt").write_text("Rain.\n")
    outcome = tiny.run("e2e", tiny_pipeline_of("wan_i2v").folder, "run", "+recipe=wan_i2v", *keys)
    assert (outcome.status, (pairs / "run").exists()) == (2, False) and said in outcome.err, outcome.err


@pytest.fixture(scope="module")
def paired_run(tiny_pipeline_of, tmp_path_factory):
    """In the 14B models' form, on two geometries."""
    folder = photographs(tmp_path_factory.mktemp("paired"))
    keys = ("+recipe=wan_i2v", "stage1.steps=0", f"data.prompts={folder / 'pairs.csv'}", "model.lora_rank=2")
    keys += ("data.buckets=[48x32,32x48]", "validation.every=2", "validation.prompts=2", "validation.seeds=1")
    keys += (
        "validation.patience=0",
        "evaluation.enabled=true",
        "evaluation.max_prompts=2",
        "evaluation.teacher_steps=2",
    )
    return tiny.finish(
        "e2e",
        tiny_pipeline_of("wan_i2v 14B").folder,
        folder / "run",
        *keys,
        "evaluation.teacher_guidance=[1]",
        status=1,
    )


@pytest.mark.slow
def test_pairs_need_no_clips_and_the_card_gives_the_judged_video(paired_run, tmp_path, monkeypatch):
    root = paired_run.root
    assert "Prompts: 3 encoded" in paired_run.out and "Images: 4 encoded" in paired_run.out
    assert not (root / "raw").exists() and paired_run.summary["evaluation"]["student"]["samples"] == 2
    assert "The evaluation uses training images" in paired_run.out
    write_video(tmp_path / "stock.mp4", frames_by_card(root, "student", monkeypatch), 12)
    assert np.array_equal(judged := read_video(tmp_path / "stock.mp4"), read_video(root / "generated/video.mp4"))
    copy = shutil.copytree(root, tmp_path / "run")
    assert tiny.call("generate", [f"root={copy}", f"generation.image={root.parent / 'images/2.jpg'}"]).status == 0
    assert not np.array_equal(read_video(copy / "generated/video.mp4"), judged)


@pytest.mark.slow
def test_an_image_that_changed_is_not_resumed_on(paired_run):
    image = paired_run.root.parent / "images/1.jpg"
    before = image.read_bytes()
    Image.open(image).rotate(5).save(image)
    outcome = tiny.call("e2e", [f"root={paired_run.root}", "resume=true"])
    image.write_bytes(before)
    assert outcome.status == 2 and "or the prompts" in outcome.err


@pytest.mark.slow
def test_generate_and_evaluate_take_pairs(paired_run, pairs):
    file, out, student = pairs / "pairs.csv", pairs / "videos", paired_run.root / "student"
    asked = ["+recipe=wan_i2v", f"generation.pipeline={student}", f"generation.output_dir={out}"]
    assert "Give generation.image" in tiny.call("generate", [*asked, "generation.prompt=Rain."]).err
    assert tiny.call("generate", [*asked, f"generation.prompt_file={file}"]).status == 0
    one, other = (read_video(out / f"The camera pans. (image {n})-0.mp4") for n in (1, 2))
    assert len([*out.iterdir()]) == 4 and not np.array_equal(one, other)
    asked = ["+recipe=wan_i2v", f"evaluation.student={student}", f"root={pairs / 'out'}", "evaluation.max_prompts=2"]
    assert "Give evaluation.prompt_file a column" in tiny.call("evaluate", asked).err
    outcome = tiny.call("evaluate", [*asked, f"evaluation.prompt_file={file}", "evaluation.samples_per_clip=3"])
    compared = json.loads((pairs / "out/comparison/summary.json").read_text())["students"]
    assert "departure" in compared[str(student)]["measures"], outcome.err


class Scribbler(torch.nn.Module):
    """A denoiser that writes `scribble` over what it says of frame 0."""

    def __init__(self, gain, scribble):
        super().__init__()
        self.gain, self.scribble = torch.nn.Parameter(torch.tensor(gain)), scribble

    def forward(self, noisy, sigma, conditions):
        return self.gain * torch.cat([self.scribble * noisy[:, :1], noisy[:, 1:].sin()], 1)

    def with_features(self, *given):
        return (self(*given),) * 2


@pytest.mark.parametrize("loss", ["finetune", "from_scratch", "student_loss", "critic_loss", "regression_loss"])
@pytest.mark.parametrize("gan", [0.0, 0.1])
def test_the_given_frame_counts_in_no_loss(loss, gan):
    config, clips = rig.configure("scale=full", f"method.gan_weight={gan}"), torch.ones(2, 3, 2, 2, 4)
    batch = Batch(["x"] * 2, None, clips.shape, clips.device, [{}] * 2, [{}] * 2, Draws(0, "", 1, (0, 1)), clips)
    head = Discriminator(4) if gan else None

    def measured(scribble, given):
        roles, rows = [Scribbler(gain, scribble) for gain in (0.5, 0.7, 0.9)], replace(batch, given_frames=given)
        first = {"finetune": Finetune, "from_scratch": FromScratch}.get(loss)
        found = (
            first(config.stage1, roles[0]).loss(rows, 1)
            if first
            else getattr(DMD2(config.method, *roles, head), loss)(rows)
        )
        found.total.sum().backward()
        return [*found.total.tolist(), *(float(role.gain.grad) for role in roles if role.gain.grad is not None)]

    assert measured(1.0, given=1) == measured(-3.0, given=1)
    assert measured(1.0, given=0) != measured(-3.0, given=0)


def failing(video, image):
    return [check.name for check in first_frame.checks(video, image) if not check.passed]


def assert_told_apart(clips):
    random = np.random.default_rng(0)
    for clip, other in permutations(clips, 2):
        assert failing(clip, clip[0]) == []
        assert failing(other, clip[0]) == ["starts_at_image"]
        assert failing(np.concatenate([clip[:1], other[1:]]), clip[0]) == ["starts_at_image"]
    for clip in clips:
        flicker = random.normal(0, 4, (9, 1, 1, 3)) + random.normal(0, 4, (9, *clip.shape[1:]))
        assert failing((clip[0] + flicker).clip(0, 255).astype(np.uint8), clip[0]) == ["moves"]


def test_another_start_a_cut_and_a_flickering_copy_fail():
    assert_told_apart([film(x.photograph, x.start, x.end, Geometry(176, 176, 13, 12)) for x in SHOTS])


def test_real_clips_start_at_their_own_first_frame_and_move(real_clips):
    assert_told_apart([read_video(path)[:, ::4, ::4] for path in sorted((real_clips / "videos").glob("*.mp4"))])


@pytest.mark.parametrize("frames", dots.LENGTHS)
def test_the_checker_holds_a_video_to_its_image(frames):
    random = np.random.default_rng(0)
    for scene in dots.HELD_OUT:
        video, other = (scene.draw(random, frames) for _ in range(2))
        assert checker.check(video, scene.caption, video[0]).fault is None
        assert checker.check(other, scene.caption, video[0]).fault == "the dots are not those of the image"
        assert "do not drift" in checker.check(video[[0] * frames], scene.caption, video[0]).fault


@pytest.mark.parametrize(
    ("student", "said"),
    [
        (lambda clip, other: clip, None),
        (lambda clip, other: clip[[0] * len(clip)], "copies of their first frames"),
        (lambda clip, other: np.concatenate([clip[:1], other[1:]]), "further from their images"),
    ],
)
def test_a_student_is_held_to_its_teacher_on_both_questions_with_no_checker(student, said):
    random = np.random.default_rng(0)
    clips = {x.caption: (x.draw(random), x.draw(random)) for x in dots.HELD_OUT[:6]}
    teacher, ours = (
        {name: [Measurer()(make(*pair), name, pair[0][0])] for name, pair in clips.items()}
        for make in (lambda clip, _: clip, student)
    )
    theirs = score(teacher, teacher)
    found = good.conclusion(theirs, theirs, score(ours, teacher), None)
    assert found["good"] is (False if said else None) and (said or "") in " ".join(found["findings"])
