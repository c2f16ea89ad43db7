"""What a section asks of each of its layers, once its features are combined with the recipe."""

from dataclasses import dataclass, field

from workflows.debug.precision.casts import GEMMS
from workflows.debug.precision.statistics import Statistic


@dataclass(frozen=True)
class Schedule:
    freq: int
    windows: tuple[tuple[int, float], ...]  # inclusive

    def due(self, step: int) -> bool:
        return step % self.freq == 0 and any(first <= step <= last for first, last in self.windows)


@dataclass
class Rules:
    recipe: str | None
    high_precision: set[str] = field(default_factory=set)  # gemms that the recipe leaves alone
    modified: dict[tuple[str, str], str] = field(default_factory=dict)  # (gemm, tensor) -> a key of CASTS
    logs: list[tuple[str, Statistic, Schedule]] = field(default_factory=list)  # by tensor

    def cast(self, gemm: str, tensor: str) -> str | None:
        by_recipe = tensor in GEMMS[gemm][:2] and gemm not in self.high_precision
        return self.modified.get((gemm, tensor), self.recipe if by_recipe else None)

    @property
    def changes_numbers(self) -> bool:
        return any(self.cast(gemm, tensor) for gemm, tensors in GEMMS.items() for tensor in tensors)

    def recipe_of(self, tensor: str) -> str | None:
        """How a quantised gemm casts this input: by the recipe, unless a feature replaces it in all of them."""
        uses = {self.cast(gemm, tensor) for gemm in GEMMS if tensor in GEMMS[gemm] and gemm not in self.high_precision}
        return self.recipe if self.recipe in uses else next(iter(uses), None)

    def due(self, step: int) -> dict[str, list[Statistic]]:
        by_tensor: dict[str, list[Statistic]] = {}
        for tensor, statistic, schedule in self.logs:
            if schedule.due(step):
                by_tensor.setdefault(tensor, []).append(statistic)
        return by_tensor
