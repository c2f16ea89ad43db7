import json
import re
from dataclasses import FrozenInstanceError, asdict

import pytest
from omegaconf import OmegaConf

from tests.workflows.tiny import REPOSITORY
from workflows.core.config import compose as composing
from workflows.core.config.compose import KEYS, VARIABLES, from_dict, with_settings
from workflows.core.errors import Refusal

MINI = ["+recipe=kandinsky5", "scale=mini"]


def compose(*arguments):
    return composing.compose(*arguments).config


def test_a_key_beats_a_variable_which_beats_the_recipe(monkeypatch):
    assert compose(MINI).distributed.nproc == 1
    monkeypatch.setenv("KANDINSKY5_E2E_NUM_GPUS", "4")
    assert (compose(MINI).distributed.nproc, compose(MINI).stage1.global_batch) == (4, 4)
    assert compose([*MINI, "distributed.nproc=2"]).distributed.nproc == 2


def test_a_path_in_a_variable_stays_text(monkeypatch):
    monkeypatch.setenv("KANDINSKY5_OVERFIT_DATA_DIR", "/data/клипы, #1 ${seed}")
    assert compose(MINI).data.raw_dir == "/data/клипы, #1 ${seed}"


def test_write_reference_0_records_nothing(monkeypatch):
    monkeypatch.setenv("KANDINSKY5_E2E_WRITE_REFERENCE", "0")
    assert compose(MINI).oracle.write_reference is False


def test_the_real_scales_have_the_published_numbers():
    nightly, full = (compose(["+recipe=kandinsky5", f"scale={scale}"]) for scale in ("nightly", "full"))
    assert str(nightly.video) == "121 frames of 768x512 at 24 fps"
    assert (nightly.stage1.steps, nightly.stage2.steps, nightly.method.generator_update_interval) == (3, 3, 1)
    assert (full.stage1.steps, full.stage2.steps, full.method.generator_update_interval) == (2000, 2000, 2)
    assert (full.attention.backend, full.method.schedule_shift, full.stage2.global_batch) == ("TORCH_SDPA", 5, 8)
    assert compose(["+recipe=kandinsky5", "scale=full", "distributed.nproc=3"]).stage2.global_batch == 9
    assert full.resume
    assert full.root != nightly.root


def test_a_case_changes_defaults_and_nothing_that_was_given(tmp_path):
    lora = ["scale=full", "model.lora_rank=8"]
    assert compose(lora[:1]).stage2.student.lr == 2e-6
    stage2 = compose([*lora, "stage2.critic.lr=0.5"]).stage2
    assert (stage2.student.lr, stage2.critic.lr) == (1e-4, 0.5)
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text(
        "# @package _global_\ndefaults: [kandinsky5, _self_]\nstage2: {student: {lr: 5e-5}}\nwhen: {lora: {seed: 7}}\n"
    )
    config = compose(["+recipe=mine", *lora], tmp_path)
    assert (config.stage2.student.lr, config.stage2.critic.lr, config.seed) == (5e-5, 2e-5, 7)


def test_a_users_recipe_builds_on_ours(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text(
        "# @package _global_\ndefaults: [kandinsky5, _self_]\nstage2: {student: {lr: 5e-5}}\n"
    )
    config = compose(["+recipe=mine", "scale=mini"], tmp_path)
    assert (config.stage2.student.lr, config.video.height) == (5e-5, 176)


def test_workers_get_the_same_config_with_captions_as_text():
    config = with_settings(compose(MINI), {"generation.prompt": "a ${x} b ???"})
    assert from_dict(json.loads(json.dumps(asdict(config)))) == config


def test_every_key_and_variable_is_in_the_manual():
    page = (REPOSITORY / "docs" / "configuration.md").read_text()
    named = set(re.findall(r"`([\w.]+)`", page))
    optimiser = re.compile(r"^(stage1\.optimizer|stage2\.student|stage2\.critic)\.")
    assert {optimiser.sub("", key) for key in (*KEYS, *VARIABLES)} - named == set()


def test_nothing_can_write_to_a_config():
    config = compose(MINI)
    for section, name in ((config, "seed"), (config.video, "fps"), (config.stage2.student, "lr")):
        with pytest.raises(FrozenInstanceError):
            setattr(section, name, 1)


@pytest.mark.parametrize(
    ("neutral", "first", "value", "other"),
    [
        ("DISTILLGATE_DATA_DIR", "KANDINSKY5_OVERFIT_DATA_DIR", "a", "b"),
        ("DISTILLGATE_PREPROCESSED_DIR", "KANDINSKY5_OVERFIT_OUTPUT_DIR", "a", "b"),
        ("DISTILLGATE_WRITE_REFERENCE", "KANDINSKY5_E2E_WRITE_REFERENCE", "1", "0"),
        ("DISTILLGATE_NUM_GPUS", "KANDINSKY5_E2E_NUM_GPUS", "2", "4"),
    ],
)
def test_a_variable_and_its_alias_do_the_same_and_may_not_differ(monkeypatch, neutral, first, value, other):
    found = [compose(["+recipe=wan"])]
    for name in (first, neutral):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            found.append(compose(["+recipe=wan"]))
    assert found[0] != found[1] == found[2]
    monkeypatch.setenv(neutral, value)
    monkeypatch.setenv(first, other)
    with pytest.raises(Refusal, match=f"{neutral} and {first} both set"):
        compose(["+recipe=wan"])


def test_the_manual_gives_every_keys_default():
    page = (REPOSITORY / "docs" / "configuration.md").read_text()
    stated = {}
    for names, *defaults, _ in (
        row.split(" | ") for row in page.partition("## The run\n")[2].splitlines() if "| `" in row
    ):
        keys = re.findall(r"`([\w.]+)`", names)
        sections = ["stage1.optimizer.", "stage2.student.", "stage2.critic."] if len(defaults) == 3 else [""]
        for section, cell in zip(sections, defaults, strict=True):
            values = [OmegaConf.from_dotlist([f"value={text}"]).value for text in re.findall(r"`(.*?)`", cell)]
            stated |= {section + key: value for key, value in zip(keys, values, strict=False)}
    actual = composing.settings_of(compose(["+recipe=kandinsky5", "scale=full"])) | {"scale": "auto"}
    del actual["generation.negative_prompt"]  # Too long for the table.
    assert stated == actual
