import multiprocessing
import shutil
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def no_estimate_of_the_tiny_model():
    """It takes longer than the run. It has its own tests, and runs for every other model and in every subprocess."""
    from workflows import models
    from workflows.driver.preflight import machine

    def estimate(config, architecture, stage, real=machine.estimate):
        width = models.outline(config.model.family).shapes(architecture, config.video).width
        is_tiny = width == 64 and config.distributed.sequence_parallel == 1
        return machine.MemoryEstimate(2**20, 2**20, 0, 2**20) if is_tiny else real(config, architecture, stage)

    with mock.patch.object(machine, "estimate", estimate):
        yield


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """A complete pipeline folder, smaller even than mini."""
    import torch

    from workflows import models
    from workflows.core.config.schema import MiniSize
    from workflows.datasets.sample import stock_footage

    folder = tmp_path_factory.mktemp("pipelines") / "tiny"
    footage = torch.from_numpy(stock_footage()[::2, :, :48, :48]).permute(0, 4, 1, 2, 3) / 127.5 - 1
    models.family("kandinsky5").build_mini(folder, MiniSize(width=64, feed_forward=64, blocks=2), footage)
    return folder


@pytest.fixture(scope="session")
def finished_run(tiny_base, tmp_path_factory):
    """The root of one whole tiny run. Read it; change only a copy."""
    from tests.workflows import tiny

    root = tmp_path_factory.mktemp("finished") / "run"
    tiny.finish("e2e", tiny_base, root)
    return root


@pytest.fixture(scope="session")
def trained_run(tiny_base, tmp_path_factory):
    """A run long enough for a student that passes. Read it; change only a copy."""
    from tests.workflows import tiny

    outcome = tiny.run("e2e", tiny_base, tmp_path_factory.mktemp("trained") / "run", *tiny.TRAINED)
    assert (outcome.status, outcome.summary["verdict"]) == (0, "pass"), outcome.out + outcome.err
    return outcome.root


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def processes():
    """Children of a server that has done the imports. Python starts only one, so all that fork share this list."""
    context = multiprocessing.get_context("forkserver")
    tests = ["tests.workflows.test_resume", "tests.workflows.datasets.test_preprocess"]
    context.set_forkserver_preload(
        [
            "workflows.driver.execute",
            "workflows.driver.preflight.checks",
            "workflows.stages.train",
            "workflows.models.kandinsky5.family",
            *tests,
        ]
    )
    return context
