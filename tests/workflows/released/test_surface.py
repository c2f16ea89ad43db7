"""Every name, key, flag and variable that a release documented. Lines may be added here, and never changed."""

import inspect
import pkgutil
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass

import pytest

import oracle
from tests.workflows import tiny
from workflows.core.config import compose

OPTIMIZER = "name lr betas weight_decay clip_norm schedule warmup_steps"
KEYS = {
    "": "name scale root seed resume device deterministic",
    "video": "height width num_frames fps",
    "model": "family init_from dtype vae_dtype vae_tiling activation_checkpointing compile lora_rank lora_layers",
    "model.mini": "width feed_forward blocks attention",
    "offload": "components exclude_modules level blocks_per_group to",
    "data": "raw_dir preprocessed_dir encoding sample prompts buckets windows prune",
    "stage1": "steps global_batch micro_batch caption_dropout shift spread pure_noise_share position_aid rival_clips",
    "stage1.optimizer": OPTIMIZER,
    "stage2": "steps global_batch micro_batch",
    "stage2.student": OPTIMIZER,
    "stage2.critic": OPTIMIZER,
    "method": "generator_update_interval student_steps schedule_shift teacher_guidance score_shift "
    "score_from_next_step sigma_min sigma_max gan_weight ema_decay regression_steps regression_substeps "
    "regression_lr regression_huber",
    "export": "weights checkpoint lora_rank",
    "generation": "prompt prompt_file image prompt_count negative_prompt seed pipeline seeds output_dir",
    "evaluation": "enabled prompt_file max_prompts samples_per_clip teacher_steps teacher_guidance feature_model "
    "prompt_model prompts checker gate teacher student",
    "validation": "every prompts seeds patience",
    "checkpoint": "every keep",
    "distributed": "nproc shard_size sequence_parallel",
    "cost": "gpu",
    "attention": "backend sampling teacher critic stage1",
    "debug": "config recipe",
    "wandb": "mode project",
    "oracle": "reference per_device write_reference good least_change tolerance",
}

HYDRA = "--config-dir -cd --cfg -c"
FLAGS = {
    **{f"workflows.{name}": HYDRA for name in ("e2e", "preprocess", "pretrain", "distill", "export", "generate")},
    "workflows.evaluate": HYDRA,
    "workflows.conformance": HYDRA,
    "workflows.memory": f"{HYDRA} --json",
    "workflows.benchmark": f"{HYDRA} --config --model --warmup --output-dir --summary-path",
    "workflows.collect_env": "--json",
    "workflows.trace_diff": "--rtol --atol",
    "oracle check": "--reference --frames --size --fps --caption --tolerance --report --json --junit",
    "oracle compare": "--reference --report --json --junit",
    "oracle accept": "--reference --tolerance --report",
    "oracle calibrate": "--good --bad --tolerance",
}

# The parameters in order. Those after a * are given by name.
SIGNATURES = {
    "oracle:check": "clip reference * frames size fps tolerance",
    "oracle:assert_video": "clip reference * frames size fps tolerance report",
    "oracle:check_suite": "folder reference",
    "oracle:compare": "folder reference",
    "oracle:accept": "clip reference * tolerance",
    "oracle:calibrate": "golden good bad provenance * tolerance",
    "oracle.golden:load_golden": "path",
    "oracle.golden:record": "clip golden_path provenance good * tolerance",
    "oracle.video:read_video": "path",
    "oracle.video:upright_rgb": "frame",
    "oracle.video:write_video": "path frames fps",
    **{f"oracle.metrics:{name}": "a b" for name in ("ms_ssim", "ssim", "psnr")},
    "oracle.report:write_html": "result path * title caption sections verdict",
    "oracle.report:write_junit": "result path",
    "oracle.report:write_junit_error": "path name message",
    "oracle.report:Table": "title header rows",
    "oracle.report:Videos": "title videos",
    "oracle.report:Curves": "title curves log",
    "oracle.report:Text": "title lines",
    "workflows.models.protocol:Shapes": "latent token_grid width head_dim condition given_frames",
    "workflows.models.protocol:Flops": "linear attention",
    "workflows.models.protocol:Handover": "pipeline setup fits_comfyui",
    "workflows.models.protocol:with_weights": "outline",
}

MEMBERS = {
    "oracle": "OracleError golden video metrics report",
    "oracle:Result": "passed verdict tolerance checks failures notes table to_dict __getitem__",
    "oracle:Check": "name passed value limit frame region detail",
    "oracle:Calibration": "limits exposed blind table summary",
    "oracle.golden": "DegenerateClip",
    "oracle.golden:Golden": "geometry provenance",
    "oracle.plugin": "video_golden",
    "workflows.models.protocol": "Architecture Attend Condition Denoiser IMAGE Kind Refusal Sampler",
    "workflows.models.protocol:Geometry": "height width num_frames fps require_grid",
    "workflows.models.protocol:MiniSize": "width feed_forward blocks attention",
    "workflows.models.protocol:Loading": "device dtype vae_dtype vae_tiling place",
    "workflows.models.protocol:Split": "degree rank group mine whole across",
    "workflows.models.protocol:Outline": "components optional text_keys image_keys text_limit published "
    "check_geometry check_name check_architecture mini_architecture shapes flops",
    "workflows.models.protocol:Family": "lora_targets build_mini new_transformer blocks hidden_matrices denoiser "
    "normaliser video_encoder video_decoder text_encoder text_template count_tokens adapter_key load_adapter "
    "image_encoder handover sampler",
}

VARIABLES = {
    "data.raw_dir": ("DISTILLGATE_DATA_DIR KANDINSKY5_OVERFIT_DATA_DIR", "clips", "clips"),
    "data.preprocessed_dir": ("DISTILLGATE_PREPROCESSED_DIR KANDINSKY5_OVERFIT_OUTPUT_DIR", "rows", "rows"),
    "oracle.write_reference": ("DISTILLGATE_WRITE_REFERENCE KANDINSKY5_E2E_WRITE_REFERENCE", "1", True),
    "distributed.nproc": ("DISTILLGATE_NUM_GPUS KANDINSKY5_E2E_NUM_GPUS", "2", 2),
    "attention.backend": ("DISTILLGATE_ATTENTION_BACKEND", "ATTN_QAT_TRAIN", "ATTN_QAT_TRAIN"),
}
TARGETS = "demo e2e nightly test test-quick test-cuda gpu-check lint bench studies install constraints"
BENCHMARKS = (
    "ablation attention data debug_logging dmd_step estimates faults loading memory oracle_power oracle_real "
    "oracle_speed real_architecture real_wan verdicts"
)


@pytest.mark.parametrize("recipe", ["kandinsky5", "kandinsky5_i2v", "wan", "wan_i2v"])
@pytest.mark.parametrize("scale", ["toy", "mini", "nightly", "full"])
def test_every_recipe_has_every_key_at_every_scale(recipe, scale):
    released = {f"{section}.{name}".lstrip(".") for section, names in KEYS.items() for name in names.split()}
    config = compose.compose([f"+recipe={recipe}", f"scale={scale}"]).config
    assert released - compose.settings_of(config).keys() == set()


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_has_its_flags(command):
    call = [sys.executable, "-m", *command.split(), "--help"]
    shown = subprocess.run(call, capture_output=True, text=True, check=True, env=tiny.environment()).stdout
    assert set(FLAGS[command].split()) <= set(re.findall(r"(?<![\w-])--?[\w-]+", shown))


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_function_takes_its_arguments(name):
    in_order, _, by_name = (part.split() for part in SIGNATURES[name].partition("*"))
    signature = inspect.signature(pkgutil.resolve_name(name))
    assert list(signature.parameters)[: len(in_order)] == in_order
    signature.bind(*in_order, **dict.fromkeys(by_name))


@pytest.mark.parametrize("name", MEMBERS)
def test_every_class_and_module_has_its_members(name):
    owner = pkgutil.resolve_name(name)
    declared = {field.name for field in fields(owner)} if is_dataclass(owner) else set()
    declared |= getattr(owner, "__annotations__", {}).keys()
    assert [member for member in MEMBERS[name].split() if member not in declared and not hasattr(owner, member)] == []


def test_the_oracle_exports_its_names():
    released = "Calibration Check OracleError Result accept assert_video calibrate check check_suite compare"
    assert set(released.split()) <= set(oracle.__all__)


@pytest.mark.parametrize("key", VARIABLES)
def test_every_variable_sets_its_key(key, monkeypatch):
    names, text, value = VARIABLES[key]
    for name in names.split():
        with monkeypatch.context() as patch:
            patch.setenv(name, text)
            assert compose.settings_of(compose.compose(["scale=mini"]).config)[key] == value


def test_every_make_target_and_benchmark_is_there():
    assert set(TARGETS.split()) <= set(re.findall(r"(?m)^([\w-]+):", (tiny.REPOSITORY / "Makefile").read_text()))
    for name in BENCHMARKS.split():
        assert pkgutil.resolve_name(f"tests.benchmarks.{name}:").__doc__
