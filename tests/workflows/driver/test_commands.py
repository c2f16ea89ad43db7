"""The commands as processes."""

import json
import os
import subprocess
import sys

import pytest

from tests.workflows import tiny

# What an installed console script is: a file that is not in the working directory.
SCRIPT = "from workflows.__main__ import main\nmain()\n"
EARLY = """
import json, sys
from workflows.driver import cli
cases = json.loads(sys.argv[1])
print(json.dumps([[cli.main("e2e", argv=keys), sorted({"torch", "diffusers"} & set(sys.modules))] for keys in cases]))
"""


@pytest.fixture
def distillgate(tmp_path):
    """In a project with packages of our names."""
    for name in ("workflows", "oracle", "recipes"):
        (tmp_path / "project" / name).mkdir(parents=True)
        (tmp_path / "project" / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    (tmp_path / "distillgate").write_text(SCRIPT)
    options = {"cwd": tmp_path / "project", "env": tiny.environment(), "capture_output": True, "text": True}
    return lambda *arguments: subprocess.run([sys.executable, tmp_path / "distillgate", *arguments], **options)


def test_help_gives_the_commands_an_example_and_the_main_keys(distillgate):
    listed = distillgate("--help").stdout
    assert all(name in listed for name in ("e2e", "distill", "oracle", "memory", "trace_diff", "Example"))
    shown = distillgate("e2e", "--help").stdout
    assert "distillgate e2e +recipe=kandinsky5" in shown and "data.raw_dir=" in shown


def test_the_script_passes_exit_statuses_on(distillgate):
    assert "Did you mean stage1.steps?" in distillgate("e2e", "+recipe=kandinsky5", "stage1.stepz=1").stderr
    assert [distillgate(*line.split()).returncode for line in ("oracle check absent.mp4", "nothing", "")] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.long
def test_the_scripts_ranks_are_not_misled_either(distillgate, tiny_base, copied_run):
    done = distillgate("preprocess", f"root={copied_run}", "distributed.nproc=2")
    assert (done.returncode, "4 kept" in done.stdout) == (0, True), done.stderr


def test_a_bad_key_dataset_golden_or_root_is_refused_before_diffusers_is_imported(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "thesis.tex").touch()
    (tmp_path / "junk.mp4").write_text("no video")
    faults = ["stage1.stepz=1", "data.raw_dir=taken", "oracle.reference=absent.mp4", "oracle.reference=junk.mp4"]
    faults += ["seed=1", "root=taken", "model.init_from=taken", "video.height=100", "attention.backend=FAST"]
    cases = json.dumps([["+recipe=kandinsky5", fault] for fault in faults])
    variables = tiny.environment(CUDA_VISIBLE_DEVICES="", DISTILLGATE_LOGGING_LEVEL="error")
    done = subprocess.run([sys.executable, "-c", EARLY, cases], cwd=tmp_path, env=variables, capture_output=True)
    assert json.loads(done.stdout) == [[2, []]] + [[2, ["torch"]]] * 8, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["junk.mp4", "taken"]
