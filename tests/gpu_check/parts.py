"""One part of the GPU check: python -m tests.gpu_check.parts NAME RESULT.json"""

import json
import os
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from oracle.files import write_text
from workflows.core.config.compose import VARIABLES

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
UTILISATION_TARGET, KERNEL_TARGET, MEMORY_TOLERANCE = 0.40, 1.5, 0.15


def outcome(passed, said, figures, on_target=True):
    return {"status": "failed" if not passed else "passed" if on_target else "slow", "said": said, **figures}


def tests(scratch):
    """The parts `lora` and `full` stand for the tests of the real architecture."""
    files = [str(path) for path in Path("tests").rglob("test_*.py") if "mark.cuda" in path.read_text()]
    status = pytest.main(
        ["-q", "-m", "cuda", "-k", "not real_architecture", *["-n3"] * CUDA, f"--junitxml={scratch}/junit.xml", *files]
    )
    suite = ElementTree.parse(scratch / "junit.xml").find("testsuite")
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    found = outcome(status == 0, ", ".join(f"{number} {name}" for name, number in counts.items()), counts)
    return found | {"status": "skipped"} if status == 0 and counts["skipped"] == counts["tests"] else found


def toy(scratch):
    """The golden is a CPU's, in float32, so the checker alone judges. Four steps need only reach a verdict."""
    from tests.workflows import tiny

    short = ["stage1={steps:2,global_batch:2,micro_batch:2}", "stage2={steps:2,global_batch:2,micro_batch:2}"]
    short += ["evaluation={max_prompts:1,samples_per_clip:1,teacher_steps:5}", "validation.every=0"]
    keys = ["+recipe=kandinsky5", "scale=toy", f"device={DEVICE}", "model.dtype=bfloat16", "oracle.reference=null"]
    run = tiny.call("e2e", [*keys, "wandb.mode=disabled", f"root={scratch}/run", *short * (not CUDA)], scratch / "run")
    print(run.out, run.err)
    if run.status > 1 or not run.summary["evaluation"]:
        return outcome(False, f"exit status {run.status}: {run.err.strip()[:160] or run.summary['message']}", {})
    accuracy = {name: row["accuracy"] for name, row in run.summary["evaluation"].items()}
    said = (
        f"verdict {run.summary['verdict']}; student {accuracy['student']:.2f} right, teacher {accuracy['teacher']:.2f}"
    )
    return outcome(run.status == 0 or not CUDA, said, {"accuracy": accuracy})


def kernel(_):
    if not CUDA:
        os.environ["TRITON_INTERPRET"] = "1"
    from tests.benchmarks.attention import best_seconds, sample, train
    from workflows.runtime.attention import external, qat, qat_triton

    # The interpreter cannot multiply bfloat16 matrices.
    dtype, shape = (torch.bfloat16, (1, 47_616, 28, 64)) if CUDA else (torch.float32, (1, 64, 1, 64))
    errors = qat.disagreement(qat_triton, torch.device(DEVICE), dtype, shape[-1])
    qkv = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for _ in range(3)]
    ours, sdpa, ratios = partial(qat.attend, kernel="triton"), external.through_diffusers("native"), {}
    for name, work in (("forward", sample), ("with_backward", train)):
        seconds = best_seconds({attend: partial(work, attend, *qkv) for attend in (ours, sdpa)}, 2 if CUDA else 1, CUDA)
        ratios[name] = seconds[ours] / seconds[sdpa]
    exact = sample(sdpa, *qkv).float()
    from_sdpa = float((sample(ours, *qkv) - exact).norm() / exact.norm())
    said = f"{max(errors.values()):.2%} from its reference, {from_sdpa:.0%} from SDPA"
    said += f"; {ratios['forward']:.2f}x SDPA's time, {ratios['with_backward']:.2f}x with backward" * CUDA
    figures = {"errors": errors, "from_sdpa": from_sdpa, "times_sdpa": ratios, "shape": shape}
    agrees = all(error <= qat.SELF_CHECK_TOLERANCE for error in errors.values())
    return outcome(agrees, said, figures, not CUDA or max(ratios.values()) <= KERNEL_TARGET)


def architecture(rank, scratch):
    """Two steps that update student and critic, after a rollout of one call. The first warms up."""
    from tests.workflows import rig
    from workflows.core.config.compose import with_settings
    from workflows.methods.draws import Draws
    from workflows.models import source
    from workflows.training.memory.estimate import estimate, size

    keys = ("scale=full", f"device={DEVICE}", f"model.lora_rank={rank}", "stage2.global_batch=1")
    small = ("model.init_from=null", "model.mini.blocks=2", "video={height:64,width:64,num_frames:9}")
    config = rig.configure(*keys, "method.generator_update_interval=1", *small * (not CUDA))
    seed = next(n for n in count() if not any(Draws(n, "stage2", step, ()).shared_index("exit", 4) for step in (1, 2)))
    config, chosen = with_settings(config, {"seed": seed}), source.architecture(config)
    estimated, figures = estimate(config, chosen, "stage2").peak, {}
    if CUDA and torch.cuda.mem_get_info()[0] < estimated * 1.05:
        return {"status": "skipped", "said": f"it needs {size(estimated)} free on the GPU"}

    def work():
        loop = rig.Rig(config, chosen, 512, weights_on=DEVICE).stage2(scratch)
        for step in (1, 2):
            figures.update(loop.step(step, loop.method.phases(step)))

    if CUDA:
        work()
    peak = torch.cuda.max_memory_allocated() if CUDA else rig.peak_bytes(work)
    utilisation = figures.get("speed/utilisation")
    said = f"{figures['speed/seconds']:.1f} s a step, {figures['speed/tflops']:.3g} TFLOP/s"
    said += f", {utilisation:.0%} utilisation" if utilisation else ""
    said += f"; peak {size(peak)}, estimated {size(estimated)}"
    figures |= {"video": str(config.video), "peak_bytes": peak, "estimated_bytes": estimated}
    return outcome(
        abs(estimated / peak - 1) <= MEMORY_TOLERANCE, said, figures, (utilisation or 1) >= UTILISATION_TARGET
    )


PARTS = {
    "tests": tests,
    "toy": toy,
    "kernel": kernel,
    "lora": partial(architecture, 64),
    "full": partial(architecture, 0),
}

if __name__ == "__main__":
    for variable in [name for name in os.environ if name in VARIABLES and "ATTENTION" not in name]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory(prefix="distillgate-") as temporary:
        result = PARTS[sys.argv[1]](Path(temporary))
    write_text(Path(sys.argv[2]), json.dumps(result | {"device": torch.cuda.get_device_name() if CUDA else "cpu"}))
