"""Bad input exits 2 before any training, names the cause, shows no traceback and changes no file."""

import json
import shutil

import pytest

from tests.workflows import tiny
from workflows.core.config.compose import compose
from workflows.core.folder import RunFolder
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SAMPLES


@pytest.fixture
def refused(tiny_base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def attempt(*extra, entry="e2e", root=tmp_path / "run", without=()):
        before = tiny.snapshot(tmp_path)
        outcome = tiny.run(entry, tiny_base, root, *extra, without=without)
        assert outcome.status == 2, outcome.out + outcome.err
        assert "Traceback" not in outcome.err
        assert tiny.snapshot(tmp_path) == before
        return outcome.err

    return attempt


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("stage1.stepz=3", "Did you mean stage1.steps?"),
        ("+stage1.lrr=1", "Unknown key stage1.lrr"),
        ("++method.generator_interval=1", "method.generator_update_interval"),
        ("+stage1.optimizer={lrr:1}", "stage1.optimizer.lr"),
        ("stage1.steps=many", "stage1.steps"),
        ("stage2.steps=0", "at least 1"),
        ("stage1.optimizer.lr=nan", "finite"),
        ("stage1.optimizer.betas=[0.9]", "two values"),
        ("stage1.optimizer.name=adam", "Did you mean adamw?"),
        ("~stage1.steps", "stage1.steps"),
        ("scale=huge", "mini"),
        ("+recipe=kandinsky6", "kandinsky5"),
        ("video.height=100", "The nearest is 96"),
        ("video.width=4096", "2048"),
        ("video.num_frames=16", "The nearest is 17"),
        ("video.num_frames=1", "The nearest is 5"),
        ("method.generator_update_interval=5", "would never update the student"),
        ("method.regression_steps=3", "Raise stage2.steps to at least 5"),
        ("stage2.micro_batch=2", "multiple of 2"),
        ("generation.prompt=a, b", "generation.prompt_file"),
        ("generation.prompt=' '", "is empty"),
        ("offload.exclude_modules=[vea]", "Did you mean vae?"),
        ("attention.backend=TORCH_SPDA", "Did you mean TORCH_SDPA?"),
        ("debug.config=nowhere.yaml", "nowhere.yaml"),
        ("oracle.reference=absent.mp4", "KANDINSKY5_E2E_WRITE_REFERENCE=1"),
        ("model.init_from=/nowhere", "does not exist"),
        ("data.raw_dir=nowhere", "nowhere"),
        ("evaluation.prompt_file=nowhere.txt", "cannot be read"),
        ("export.checkpoint=other/stage2/checkpoint-9", "workflows.export"),
        ("wandb.mode=ofline", "Did you mean offline?"),
        ("data.encoding=klingon", "is not an encoding"),
        ("method.ema_decay=0", "export.weights=student"),
    ],
)
def test_a_bad_key_or_value(refused, override, named):
    assert named in refused(override)


def test_no_recipe(refused):
    assert "+recipe=kandinsky5" in refused(without=["+recipe"])


def test_a_batch_that_does_not_divide_over_the_ranks(refused):
    assert "does not divide over 2 ranks" in refused("distributed.nproc=2", "stage1.global_batch=3")


@pytest.mark.parametrize(
    "variable", ["KANDINSKY5_E2E_NUM_GPUS", "KANDINSKY5_E2E_WRITE_REFERENCE", "DISTILLGATE_LOGGING_LEVEL"]
)
def test_a_bad_variable(refused, monkeypatch, variable):
    monkeypatch.setenv(variable, "plenty")
    assert f"{variable}=plenty" in refused()


@pytest.mark.parametrize("key", ["generation.prompt_file", "evaluation.prompt_file"])
def test_an_empty_prompt_file(refused, tmp_path, key):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbf \r\n\r\n")
    assert "is empty" in refused(f"{key}=prompts.txt")


def test_a_feature_model_that_does_not_load(refused, tmp_path):
    (tmp_path / "features").mkdir()
    assert "feature_model" in refused("evaluation.enabled=true", f"evaluation.feature_model={tmp_path / 'features'}")


def test_a_misspelt_key_in_the_users_own_recipe(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text(
        "# @package _global_\ndefaults: [kandinsky5, _self_]\nstage2: {stps: 9}\n"
    )
    outcome = tiny.call("e2e", ["+recipe=mine", "--config-dir", str(tmp_path)])
    assert (outcome.status, "Did you mean stage2.steps?" in outcome.err) == (2, True)


def test_a_root_that_is_not_ours(refused, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "thesis.tex").write_text("years of work")
    assert "thesis.tex" in refused()


def test_a_root_that_is_a_file(refused, tmp_path):
    (tmp_path / "run").write_text("")
    assert "not a writable folder" in refused()


def test_a_root_in_use(refused, copied_run):
    with RunFolder(copied_run).claim("mini", clear=False):
        assert "in use" in refused()


@pytest.mark.parametrize(
    "override",
    [
        "data.raw_dir=run/raw",
        "data.preprocessed_dir=run/preprocessed",
        "model.init_from=run/teacher",
        "oracle.reference=run/generated/video.mp4",
        "generation.prompt_file=run/run.json",
        "data.raw_dir=link",
        "data.raw_dir=run/way_out/clips",
    ],
)
def test_a_root_that_holds_an_input(refused, copied_run, tmp_path, override):
    (tmp_path / "link").symlink_to(copied_run / "raw")
    shutil.copytree(copied_run / "raw", tmp_path / "elsewhere" / "clips")
    (copied_run / "way_out").symlink_to(tmp_path / "elsewhere")
    assert "which this run needs" in refused(override)


def test_a_root_that_holds_another_run(refused, copied_run):
    with RunFolder(copied_run / "stage2" / "full").claim("full", clear=False):
        assert "holds another run" in refused()


def test_a_root_that_holds_the_recipe_or_a_clip(refused, copied_run, tmp_path):
    assert "--config-dir" in refused(f"--config-dir={copied_run / 'raw'}")
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / "cat.mp4").symlink_to(copied_run / "raw" / "videos" / "cat.mp4")
    (tmp_path / "clips" / "cat.txt").write_text("A cat.")
    assert "the clip cat.mp4" in refused("data.raw_dir=clips")


def test_a_root_inside_the_dataset(refused, tmp_path):
    SAMPLES["photos"].write(tmp_path / "clips", Geometry(32, 48, 5, 12))
    assert "only ever read" in refused("data.raw_dir=clips", root=tmp_path / "clips" / "run")


def test_a_full_run_is_never_cleared(refused, copied_run):
    (copied_run / "run.json").write_text(json.dumps({"version": 1, "scale": "full"}))
    assert "never cleared" in refused()
    assert "never cleared" in refused("scale=full", "resume=false")


def test_a_run_from_a_later_release(refused, copied_run):
    (copied_run / "run.json").write_text(json.dumps({"version": 2, "scale": "mini"}))
    assert "Upgrade" in refused()


def test_a_checkpoint_where_a_pipeline_is_expected(refused, finished_run):
    assert "python -m workflows.export" in refused(f"model.init_from={finished_run / 'stage2' / 'checkpoint-4'}")


@pytest.mark.parametrize(("entry", "first"), [("distill", "pretrain"), ("generate", "export"), ("evaluate", "export")])
def test_a_stage_before_its_inputs_exist(refused, entry, first):
    assert f"workflows.{first}" in refused(entry=entry)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("stage1.optimizer.lr=0.5", "stage1.optimizer.lr"),
        ("method.teacher_guidance=2", "method.teacher_guidance"),
        ("debug.config=fake_quant", "debug.config"),
        ("model.vae_tiling=true", "model.vae_tiling"),
        ("seed=1", "seed: 0 -> 1"),
        ("stage2.steps=2", "below the 4 already done"),
        ("video.width=64", "video.width"),
    ],
)
def test_a_resume_with_a_changed_setting(refused, copied_run, override, named):
    assert named in refused("resume=true", override)


def test_an_export_with_another_schedule_than_the_student_learned(refused, copied_run):
    assert "method.student_steps" in refused("method.student_steps=2", entry="export")


def test_an_export_after_the_teacher_was_replaced(refused, tiny_base, copied_run):
    assert tiny.run("pretrain", tiny_base, copied_run, "stage1.steps=1").status == 0
    assert "another teacher" in refused(entry="export")


def test_a_golden_that_could_not_be_recorded(refused, tmp_path):
    SAMPLES["photos"].write(tmp_path / "clips", Geometry(32, 48, 5, 12))
    record = ("oracle.write_reference=true", "data.raw_dir=clips")
    assert "only ever read" in refused(*record, "oracle.reference=clips/golden.mp4")
    assert "not a writable folder" in refused(*record, "oracle.reference=clips/videos2caption.json/golden.mp4")


@pytest.mark.parametrize("entry", ["pretrain", "distill"])
def test_data_of_another_encoder_leaves_the_finished_stage_standing(tiny_base, copied_run, entry):
    before = tiny.snapshot(copied_run / "manifests")
    outcome = tiny.run(entry, tiny_base, copied_run, "model.vae_tiling=true")
    assert outcome.status == 2 and "another VAE or text encoder" in outcome.err
    assert tiny.snapshot(copied_run / "manifests") == before


def test_data_of_another_geometry(refused, copied_run):
    assert "5 frames of 48x32" in refused("video.height=64", entry="pretrain")


def test_the_shipped_scales_are_not_refused():
    from workflows.core.config import rules

    for scale in ("mini", "nightly", "full"):
        config = compose(["+recipe=kandinsky5", f"scale={scale}"]).config
        rules.check(config)
        assert config.scale == scale
