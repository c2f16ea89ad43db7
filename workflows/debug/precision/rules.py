"""What a section asks of each of its layers, once its features are combined with the recipe."""

from dataclasses import dataclass, field

from workflows.debug.precision.casts import GEMM_INPUTS, GEMMS
from workflows.debug.precision.statistics import Statistic


@dataclass(frozen=True)
class Schedule:
    """The steps at which a statistic is logged."""

    freq: int
    windows: tuple[tuple[int, float], ...]  # first and last step, inclusive

    def due(self, step: int) -> bool:
        return step % self.freq == 0 and any(first <= step <= last for first, last in self.windows)


@dataclass
class Rules:
    recipe: str | None
    high_precision: set[str] = field(default_factory=set)  # gemms that the recipe leaves alone
    modified: dict[tuple[str, str], str] = field(default_factory=dict)  # (gemm, tensor) -> a key of CASTS
    logs: list[tuple[str, Statistic, Schedule]] = field(default_factory=list)  # (tensor, what, when)

    def cast(self, gemm: str, tensor: str) -> str | None:
        """The key of CASTS that this tensor takes in this gemm, or None if it stays in high precision."""
        if (gemm, tensor) in self.modified:
            return self.modified[gemm, tensor]
        if tensor in GEMM_INPUTS[gemm] and gemm not in self.high_precision:
            return self.recipe
        return None

    @property
    def changes_numbers(self) -> bool:
        recipe_applies = self.recipe is not None and any(gemm not in self.high_precision for gemm in GEMMS)
        return recipe_applies or bool(self.modified)

    def recipe_of(self, tensor: str) -> str | None:
        """How the quantised gemms cast this input: by the recipe, unless a feature replaces it in all of them."""
        gemms = [gemm for gemm in GEMMS if tensor in GEMMS[gemm] and gemm not in self.high_precision]
        casts = [self.cast(gemm, tensor) for gemm in gemms]
        if self.recipe in casts:
            return self.recipe
        return casts[0] if casts else None

    def due(self, step: int) -> dict[str, list[Statistic]]:
        """The statistics to log at this step, by tensor."""
        by_tensor: dict[str, list[Statistic]] = {}
        for tensor, statistic, schedule in self.logs:
            if schedule.due(step):
                by_tensor.setdefault(tensor, []).append(statistic)
        return by_tensor
