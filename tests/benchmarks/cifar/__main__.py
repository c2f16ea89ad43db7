"""Our DMD2 on a published model: python -m tests.benchmarks.cifar data/cifar ["KEY=VALUE KEY=VALUE" ...]

Each quoted list of keys trains one student. The same command goes on where it stopped.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

from oracle.files import write_text
from tests.benchmarks.cifar import model, report, training
from tests.benchmarks.cifar.sets import Sets
from workflows.core.config.compose import settings_of
from workflows.datasets.shards import content_key
from workflows.driver.cli import guarded
from workflows.methods.flow import Schedule, schedule
from workflows.methods.sampling import few_step

CALLS = 4
UNDISTILLED = {
    "re-noising": partial(few_step, sigmas=schedule(CALLS, 1)),
    "euler": partial(few_step, sigmas=schedule(CALLS, 1), fresh_noise=False),
    "ipndm": partial(model.ipndm, ratios=[9, 2.5, 0.8, 0.25]),
}


def study(folder, variants, size, device, source=model.NAME):
    configs = {variant or "the defaults": training.configure(*variant.split()) for variant in variants}
    teacher = model.Flow(source, device)
    sets = Sets(folder / "samples", size, teacher, device)
    many_steps = partial(model.dpm_solver, model.Flow(source, device, in_bfloat16=True), calls=model.TEACHER_CALLS)
    reference = sets.draw("teacher", many_steps, stream="reference")
    drawn = {name: sets.draw(name, partial(sampler, teacher)) for name, sampler in UNDISTILLED.items()}
    for name, samples in {"teacher": reference, **drawn}.items():
        report.write_grid(folder / f"{name}.png", samples)

    lines = []
    for label, config in configs.items():
        name = "student-" + content_key(settings_of(config, "seed", "model", "stage2", "method"))[:8]
        student, seconds = training.train(config, source, folder / name, device)
        own = Schedule.of(config.method)
        drawn[label] = sets.draw(name, partial(few_step, student, sigmas=own.sigmas, fresh_noise=own.renoise))
        report.write_grid(folder / f"{name}.png", drawn[label])
        lines.append(f"{name}.png shows {label}, which trained for {seconds / 60:.1f} CPU-minutes on {device.type}.")
    text = "\n".join([report.table(reference, drawn, list(UNDISTILLED), list(configs)), *lines])
    write_text(folder / "results.md", text + "\n")
    print(text)
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cifar", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", default=[""])
    parser.add_argument("--samples", type=int, default=512)
    arguments = parser.parse_intermixed_args()
    if arguments.samples < 2 * report.GROUPS:
        parser.error(f"--samples must be at least {2 * report.GROUPS}")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return guarded(lambda: study(arguments.folder, arguments.variants, arguments.samples, device))


if __name__ == "__main__":
    sys.exit(main())
