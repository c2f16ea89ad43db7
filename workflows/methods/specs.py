"""Which method each stage trains with."""

from workflows.core.config.schema import Config
from workflows.methods.dmd2 import DMD2Spec
from workflows.methods.finetune import FinetuneSpec
from workflows.methods.from_scratch import FromScratchSpec, has_aids
from workflows.methods.protocol import MethodSpec


def of_stage(config: Config, stage: str) -> MethodSpec:
    """The method that `stage1` or `stage2` trains with."""
    if stage == "stage2":
        return DMD2Spec(config)
    if has_aids(config.stage1):
        return FromScratchSpec(config)
    return FinetuneSpec(config)
