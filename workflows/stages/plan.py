"""Everything that was decided before the work began. Every rank gets it whole, and decides nothing again."""

from dataclasses import dataclass, field
from pathlib import Path

from workflows import models
from workflows.core.chain import PIPELINES, reads, trained_by
from workflows.core.config.schema import Config
from workflows.core.folder import RunFolder
from workflows.datasets.prompts import Request
from workflows.datasets.store import Store
from workflows.evaluation.workload import Workload
from workflows.models.protocol import Architecture, Outline, Shapes


@dataclass(frozen=True)
class Case:
    """One video that the run generates and judges."""

    number: int
    """From 1."""
    request: Request

    def numbered(self, first: str | Path) -> Path:
        """From the first case's file, such as video.mp4, to this one's, such as video-2.mp4."""
        path = Path(first)
        return path if self.number == 1 else path.with_stem(f"{path.stem}-{self.number}")


@dataclass
class Plan:
    config: Config
    stages: list[str]
    judged: bool
    """Whether the stages end in a verdict, as those of `e2e` do."""
    given: list[str] = field(default_factory=list)
    """The keys that the user gave to this command."""
    threads: int = 1
    architecture: Architecture = field(default_factory=dict)
    raw_dir: str | None = None
    data_dir: str = ""
    embedded_sample: bool = False
    foreign_parquet: bool = False
    dataset: str = ""
    """A fingerprint of the clips and captions."""
    prompts: str = ""
    """A fingerprint of `data.prompts`. With no clips, it is `dataset` too."""
    first_caption: str = ""
    cases: list[Case] = field(default_factory=list)
    evaluation_requests: list[Request] = field(default_factory=list)
    unseen_prompts: int = 0
    """How many of those are no training caption."""
    evaluation: Workload | None = None
    prompts_to_encode: int = 0
    golden: str | None = None
    """That of the first case."""
    source: str | None = None
    """Where `base/` is from the hub, NAME@COMMIT."""
    reduce_once: list[str] = field(default_factory=list)
    """The training stages that have the memory to sum their gradients over the ranks only once a step."""
    attention: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.config.root))

    @property
    def request(self) -> Request:
        """That of the first case. Validation, the model cards and the adapter's score use it too."""
        return self.cases[0].request

    def video_of(self, case: Case) -> Path:
        return case.numbered(self.run.video)

    def image_of(self, case: Case) -> Path:
        """What its video started from, as the model was given it."""
        return case.numbered(self.run.video.with_name("image.png"))

    def golden_of(self, case: Case) -> Path | None:
        return case.numbered(self.golden) if self.golden else None

    @property
    def outline(self) -> Outline:
        return models.outline(self.config.model.family)

    @property
    def shapes(self) -> Shapes:
        return self.outline.shapes(self.architecture, self.config.video)

    @property
    def boundary(self) -> float | None:
        return self.outline.boundary(self.architecture)

    @property
    def clears_root(self) -> bool:
        return self.judged and not self.config.resume and self.config.scale != "full"

    @property
    def training_folders(self) -> list[str]:
        return trained_by(self.stages, self.config)

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(needed for name in self.stages for needed in reads(name, self.config)))

    @property
    def pipeline(self) -> Path:
        """The first that is read. All of a root's pipelines have the same encoders and VAE."""
        return self.run / next(name for name in self.reads if name in PIPELINES)

    def trained_on(self, folder: str) -> str:
        return self.prompts if folder == "stage2" and self.prompts else self.dataset

    def open_store(self) -> Store:
        return Store(Path(self.data_dir), (*self.outline.text_keys, *self.outline.image_keys))
