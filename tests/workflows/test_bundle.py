"""What a run hands over: the cards, the workflows and the single file; and a root that repeats itself."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from oracle.video import read_video, write_video
from tests.workflows import rig, tiny
from tests.workflows.test_handover import pixels
from workflows import models
from workflows.core import markdown, records
from workflows.core.config import command_line
from workflows.core.config.compose import compose, with_settings
from workflows.core.folder import RunFolder
from workflows.datasets.prompts import Request
from workflows.driver.report import cards
from workflows.driver.verdict.questions import Answer
from workflows.models import source
from workflows.stages import comfyui, model_card
from workflows.stages.plan import Case, Plan

PROMPTS = ["A kite (red) rises, ``` <b>.", "Café ${seed}", "Rain falls."]
KEYS = ("stage1.steps=0", "model.lora_rank=4", "stage2.student.lr=1e-2", "export.single_file=true")
KEYS += ("evaluation.enabled=true", "evaluation.max_prompts=2", "evaluation.teacher_steps=2", "data.encoding=utf-16")
QUICK = settings(deadline=None, database=None, max_examples=25)


@pytest.fixture(scope="module")
def root(finished_run, tmp_path_factory):
    """Its prompt file is gone."""
    folder = tmp_path_factory.mktemp("bundle")
    (file := folder / "prompts.txt").write_text("\n".join(PROMPTS), "utf-16")
    tiny.finish("e2e", finished_run / "teacher", folder / "run", *KEYS, f"data.prompts={file}")
    file.unlink()
    return folder / "run"


def card(root, folder):
    return (root / folder / "README.md").read_text()


def block(text, language):
    (found,) = [token.content for token in MarkdownIt().parse(text) if token.info == language]
    return found


@pytest.mark.parametrize("folder", ["student", "lora"])
def test_a_card_has_the_verdict_its_measures_and_samples(root, folder):
    text = card(root, folder)
    assert ModelCard(text).data.pipeline_tag == "text-to-video"
    assert text.index("Verdict: pass, but not shown to be good") < text.index("Distilled with")
    correction = records.read_record(root / "summary.json")["evaluation"][folder.replace("lora", "adapter")][
        "correction"
    ]
    assert f"| {correction:.3f} |" in text and "| Trained | yes |" in text
    assert [name for name in re.findall(r"\]\((.*?)\)", text) if not (root / folder / name).is_file()] == []
    assert len(read_video(root / folder / "samples.mp4")) == 5


@pytest.mark.parametrize("folder", ["student", "lora"])
def test_a_cards_snippet_runs_from_anywhere(root, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block(card(root, folder), "python"), scope := {})
    write_video(tmp_path / "video.mp4", pixels(scope), 12)
    assert (read_video(tmp_path / "video.mp4") == read_video(RunFolder(root).video)).all()


def test_a_red_students_card_says_so_at_the_top_and_keeps_the_users_words(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "run")
    (copy / "lora/README.md").write_text(card(copy, "lora") + "Mine.\n")
    keys = [f"root={copy}", f"data.prompts={root}/inputs/data.prompts.json", "resume=true", "oracle.least_change=10"]
    assert tiny.call("e2e", keys).status == 1
    for folder in ("student", "lora"):
        assert (
            "**Verdict: FAIL. Do not use this student.** It is not trained." in card(copy, folder).split("Distilled")[0]
        )
    assert card(copy, "lora").endswith("Mine.\n")


def test_a_student_that_is_not_good_is_named_even_where_that_was_not_gated():
    yes = Answer(True, [])
    assert "Do not use" in cards._headline(
        {"sound": yes, "trained": yes, "good": Answer(False, [], counts=False)}, None
    )


def test_a_new_export_has_no_verdict_and_none_of_the_old_files(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "run")
    assert tiny.call("export", [f"root={copy}", "export.single_file=false"]).status == 0
    assert "Not judged" in card(copy, "student") and "Verdict" not in card(copy, "lora")
    assert not [
        *copy.glob("student.*"),
        *copy.glob("*/samples.*"),
        *copy.glob("student/comfyui.json"),
        *copy.glob("kept"),
    ]


def test_a_hub_base_is_in_the_front_matter():
    job = SimpleNamespace(family=models.outline("wan_i2v"), plan=SimpleNamespace(source="Wan-AI/Model@abc"))
    matter = yaml.safe_load(model_card._front_matter(job, is_adapter=True))
    assert (matter["base_model"], matter["base_model_relation"]) == ("Wan-AI/Model", "adapter")


def test_the_single_file_is_the_student_and_a_users_own_is_left_alone(root, tmp_path):
    assert tiny.largest_difference(load_file(root / "student.safetensors"), tiny.weights(root)) == 0
    copy = shutil.copytree(root, tmp_path / "run")
    with RunFolder(shutil.copytree(root, tmp_path / "cleared")).claim("mini", clear=True):
        assert [path.name for path in (tmp_path / "cleared").glob("[!.]*") if path.name != "preprocessed"] == [
            "run.json"
        ]
    (copy / "student.safetensors").write_text("mine")
    outcome = tiny.call("export", [f"root={copy}"])
    assert outcome.status == 2 and "not ours" in outcome.err
    with RunFolder(copy).claim("mini", clear=True):
        assert (copy / "student.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("recipe", "name"), [(r, name) for r in models.FAMILIES for name in models.outline(r).published]
)
def test_every_published_model_has_a_whole_workflow(recipe, name):
    config = rig.configure(f"+recipe={recipe}", "scale=full", f"model.init_from={name}")
    plan = Plan(config, [], False, architecture=source.architecture(config), cases=[Case(1, Request("A (red) kite"))])
    model = models.family(recipe).comfyui(plan.architecture, name)
    nodes = comfyui.workflow(plan, model, {file: comfyui.Stack(file) for file in model.base_files})
    inputs = [(key, value) for node in nodes.values() for key, value in node["inputs"].items()]
    assert {value[0] for _, value in inputs if isinstance(value, tuple)} == set(list(nodes)[:-1])
    wanted = [("width", config.video.width), ("length", config.video.num_frames), ("text", r"A \(red\) kite")]
    assert [each for each in (*wanted, ("sampler_name", "euler"), ("shift", 5)) if each not in inputs] == []
    assert (("image", "image.png") in inputs) == recipe.endswith("i2v")


def test_the_command_on_a_card_gives_the_runs_settings(root):
    _, _, _, *overrides = shlex.split(block(card(root, "lora"), "sh"))
    assert with_settings(compose(overrides).config, {"root": str(root)}) == with_settings(
        compose(overrides).config, records.read_record(root / "settings.json")["settings"]
    )


@seed(0)
@settings(QUICK, max_examples=3)
@given(st.lists(st.text(), min_size=20, max_size=20))
def test_any_text_survives_the_command_line(texts):
    texts += ["${seed}", "null", "1e3", "a\\", "'\"", "\\${x}", ".5", "a,b", "a.safetensors:0.5@low"]
    config = with_settings(rig.configure("scale=toy"), {"model.loras": texts, "method.student_steps": 2})
    assert compose(shlex.split(command_line.of(config))[3:]).config == config


@seed(0)
@QUICK
@given(st.text("ab_*`[]()<>!&#|\\ \n~$", min_size=1).filter(str.strip))
def test_any_text_stays_text_in_a_card(text):
    (inline,) = [token for token in MarkdownIt().parse(f"x {markdown.text(text)} x") if token.children]
    assert [(child.type, child.content) for child in inline.children] == [("text", f"x {' '.join(text.split())} x")]
    assert block(markdown.code(text, "sh"), "sh") == text + "\n"


def test_a_root_repeats_itself_without_its_prompt_file_and_names_a_changed_library(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = shutil.copytree(root, tmp_path / "moved")
    libraries = json.loads((moved / "inputs/libraries.json").read_text())
    assert libraries["libraries"]["torch"].startswith(torch.__version__.partition("+")[0])
    (moved / "inputs/libraries.json").write_text(json.dumps(libraries | {"libraries": {"diffusers": "0.1"}}))
    before = tiny.snapshot(moved)
    outcome = tiny.call("e2e", ["repeat=moved", "root=again"])
    assert outcome.status == 0 and "diffusers: '0.1' ->" in outcome.err, outcome.err
    assert tiny.largest_difference(tiny.weights("again"), tiny.weights(root)) == 0
    assert tiny.snapshot(moved) == before
    assert tiny.snapshot(tmp_path / "again/inputs") == tiny.snapshot(root / "inputs")


def test_a_repeat_takes_new_keys_and_the_commit_that_the_run_had(root, tmp_path):
    copy = RunFolder(shutil.copytree(root, tmp_path / "run"))
    records.write_record(copy.manifest_path("base"), copy.manifest("base") | {"result": {"source": "some/model@abc"}})
    keys = yaml.safe_load(tiny.call("e2e", [f"repeat={copy.root}", "root=again", "seed=3", "--cfg", "job"]).out)
    assert (keys["model"]["init_from"], keys["generation"]["seed"], keys["model"]["lora_rank"]) == (
        "some/model@abc",
        3,
        4,
    )


def test_what_cannot_be_repeated_is_refused(root, tmp_path):
    for entry, keys, cause in (
        ("e2e", [f"repeat={root}"], "a new root"),
        ("e2e", [f"repeat={root}", f"root={root}"], "a new root"),
        ("e2e", [f"repeat={tmp_path}", "root=again"], "is no run's root"),
        ("e2e", [f"repeat={root}", "root=again", "scale=toy"], "scale=mini run"),
        ("e2e", [f"repeat={root}", "root=again", "+recipe=wan"], "holds a kandinsky5 run"),
        ("distill", [f"repeat={root}", "root=again"], "workflows.e2e"),
    ):
        outcome = tiny.call(entry, keys)
        assert outcome.status == 2 and cause in outcome.err, outcome.err
