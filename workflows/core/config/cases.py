"""A recipe's `when:` section: defaults that hold only at one scale, or for one kind of student."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Case(NamedTuple):
    key: str
    holds_for: Callable[[Any], bool]

    def holds(self, settings: Mapping[str, Any]) -> bool:
        return self.holds_for(settings[self.key])


SCALES = ("toy", "mini", "nightly", "full")
# Of two that hold, the later wins.
CASES = {
    **{scale: Case("scale", scale.__eq__) for scale in SCALES},
    "euler": Case("method.sampler", "euler".__eq__),
    "changing_dots": Case("data.sample", "changing_dots".__eq__),
    "own_clips": Case("data.sample", "own".__eq__),
    "two_steps": Case("method.student_steps", lambda steps: steps == 2),
    "one_step": Case("method.student_steps", lambda steps: steps == 1),
    "lora": Case("model.lora_rank", lambda rank: rank > 0),
    "two_experts": Case("model.family", lambda family: "a14b" in family),
}
