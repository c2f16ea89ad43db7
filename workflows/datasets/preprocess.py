"""From a raw dataset to Parquet. Only what is new is encoded, the ranks share the work, and a kill loses none of it."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

import av
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from oracle.files import write_text
from oracle.threads import read_ahead
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.core.logs import progress
from workflows.core.records import file_hash
from workflows.datasets.account import Account, write_contact_sheet
from workflows.datasets.clips import Frames, UnreadableClip, UnusableClip, first_usable, load_clip, way_out
from workflows.datasets.folder import CONTACT_SHEET, INDEX, VALIDATION_PROMPTS, WORK, Index, check_output, read_index
from workflows.datasets.manifests import Dataset, Entry, Skipped, nothing_usable
from workflows.datasets.shards import Cache, Columns, Planned, content_key, keyed, plan_shards, save_pending
from workflows.runtime.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

SKIPS_LOGGED = 50
# Part of every latent's cache key. Raise it with any change to the frames that a file gives.
DECODING_VERSION = 1
DECODER = f"PyAV {av.__version__}"


Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Encoders:
    """Each key changes whenever its encoder's output would. Each model is in memory only while its context is open."""

    columns: Columns
    video_key: str
    text_key: str
    video: Callable[[], AbstractContextManager[Callable[[Tensor], Tensors]]]
    """From [3, T, H, W] float32 in -1..1, on the CPU."""
    text: Callable[[], AbstractContextManager[Callable[[str], Tensors]]]


def preprocess(dataset: Dataset, out: Path, geometry: Geometry, encoders: Encoders, world: World) -> Account:
    """Bring `out` up to date with `dataset`. Every rank calls this, and every rank gets the account."""
    try:
        with ExitStack() as held:
            world.on_main(lambda: check_output(out, dataset.root))
            index = world.on_main(lambda: held.enter_context(_claim(out)))
            return _Run(dataset, out, geometry, encoders, world, index).run()
    except OSError as error:
        raise RunError(f"Preprocessing stopped: {error}. What was encoded is kept: mend that and run again.") from error


@contextmanager
def _claim(out: Path) -> Iterator[Index]:
    """Hold `out` against other runs. The system releases the lock however the process ends."""
    (out / WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / WORK / "lock").acquire(blocking=False)
    except Timeout as error:
        way_out = "Wait for it, or set KANDINSKY5_OVERFIT_OUTPUT_DIR to another folder."
        raise Refusal(f"Another run is preprocessing into {out}. {way_out}") from error
    with lock:
        yield read_index(out) or Index()


class _Run:
    def __init__(
        self, dataset: Dataset, out: Path, geometry: Geometry, encoders: Encoders, world: World, index: Index
    ) -> None:
        self.dataset, self.out, self.geometry = dataset, out, geometry
        self.encoders, self.world, self.index = encoders, world, index
        remembered = index.unusable if index.decoder == DECODER else {}
        self.unusable = {key: UnusableClip(reason) for key, reason in remembered.items()}

    def run(self) -> Account:
        world = self.world
        shares = world.on_all(lambda: [self._keyed(entry) for entry in self._share(self.dataset.entries)])
        by_id = {row.id: row for share in shares for row in share}
        rows = [by_id[entry.id] for entry in self.dataset.entries]

        missing = world.on_main(lambda: self._begin(rows))
        clips = {row.latent_key: entry for row, entry in zip(rows, self.dataset.entries, strict=True)}
        new_clips = [(key, entry) for key, entry in clips.items() if key in missing]
        for failures in world.on_all(lambda: self._encode_clips(self._share(new_clips))):
            self.unusable |= failures
        kept = [row for row in rows if row.latent_key not in self.unusable]
        captions = {row.text_key: row.caption for row in kept}
        new_captions = [(key, caption) for key, caption in captions.items() if key in missing]
        world.on_all(lambda: self._encode_captions(self._share(new_captions)))

        skipped = [
            Skipped(row.id, str(self.unusable[row.latent_key])) for row in rows if row.latent_key in self.unusable
        ]
        skipped += self.dataset.skipped
        if not kept:
            raise nothing_usable(self.dataset.root, skipped, way_out(self.geometry))
        latents = {row.latent_key for row in kept}
        account = Account(
            found=len(rows) + len(self.dataset.skipped),
            kept=len(kept),
            skipped=skipped,
            clips_encoded=len(latents & missing),
            clips_cached=len(latents - missing),
            captions_encoded=len(new_captions),
            captions_cached=len(captions) - len(new_captions),
        )
        world.on_main(lambda: self._finish(rows, kept, account))
        return account

    def _share(self, items: list[T]) -> list[T]:
        return items[self.world.rank :: self.world.size]

    def _keyed(self, entry: Entry) -> Planned:
        size = (self.geometry.num_frames, self.geometry.height, self.geometry.width, float(self.geometry.fps))
        latent_key = content_key("video", self.encoders.video_key, DECODING_VERSION, size, file_hash(entry.path).hex())
        return Planned(entry.id, entry.caption, latent_key, content_key("text", self.encoders.text_key, entry.caption))

    def _begin(self, rows: list[Planned]) -> set[str]:
        """The keys that have to be encoded."""
        self.cache = Cache(self.out, self.index.shards, self.encoders.columns)
        candidates = [row for row in rows if row.latent_key not in self.unusable]
        missing = {key for row in candidates for key in (row.latent_key, row.text_key) if key not in self.cache}
        if all(row.latent_key in missing for row in candidates):
            first_usable(self.dataset, self.geometry)  # Refuses while the earlier data is still whole.
        if missing:
            self._mark_unfinished()
        return missing

    def _mark_unfinished(self) -> None:
        if self.index.finished or not (self.out / INDEX).exists():
            self.index.finished = False
            self.index.write(self.out)

    def _encode_clips(self, clips: list[tuple[str, Entry]]) -> dict[str, UnusableClip]:
        unusable: dict[str, UnusableClip] = {}
        if not clips:
            return unusable
        with ExitStack() as stack, progress("Encoding clips", len(clips), enabled=self.world.is_main) as bar:
            # The next clip is decoded while this one is encoded.
            decoded = stack.enter_context(read_ahead((_decoded(entry, self.geometry) for _, entry in clips), 1))
            encode = None
            for (key, entry), clip in zip(clips, decoded, strict=True):
                if isinstance(clip, UnusableClip):
                    unusable[key] = clip
                else:
                    encode = encode or stack.enter_context(self.encoders.video())
                    pixels = torch.from_numpy(clip).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)
                    with torch.no_grad():
                        self._save(keyed(self.encoders.columns.of_clip, key), encode(pixels), f"the clip {entry.id}")
                bar.update()
        return unusable

    def _encode_captions(self, captions: list[tuple[str, str]]) -> None:
        if not captions:
            return
        bar = progress("Encoding captions", len(captions), enabled=self.world.is_main)
        with self.encoders.text() as encode, bar, torch.no_grad():
            for key, caption in captions:
                self._save(keyed(self.encoders.columns.of_caption, key), encode(caption), f"the caption {caption!r}")
                bar.update()

    def _save(self, keys: dict[str, str], tensors: Tensors, source: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RunError(f"The encoder gave NaN or infinity for {source}. Check its weights and its precision.")
        for column, key in reversed(keys.items()):  # The row's own key last, as it stands for them all.
            save_pending(self.out, key, tensors[column].detach().float().cpu().contiguous().numpy())

    def _finish(self, rows: list[Planned], kept: list[Planned], account: Account) -> None:
        out, plan = self.out, plan_shards(kept)
        cache = self.cache
        cache.find_pending()
        if any(row.latent_key not in cache or row.text_key not in cache for row in kept):
            raise RunError(
                f"What other ranks wrote to {out} is not there for rank 0. Use a folder that all nodes share."
            )
        if not (self.index.finished and cache.holds(plan) and (out / CONTACT_SHEET).exists()):
            self._mark_unfinished()
            cache.pack(plan, self.geometry)
            ids = {row.id for row in kept}
            entries = sorted((entry for entry in self.dataset.entries if entry.id in ids), key=lambda entry: entry.id)
            write_contact_sheet(out / CONTACT_SHEET, entries, self.geometry)
        prompts = {"data": [{"caption": caption} for caption in dict.fromkeys(row.caption for row in kept)]}
        write_text(out / VALIDATION_PROMPTS, json.dumps(prompts, indent=1) + "\n")
        failures = {row.latent_key: self.unusable[row.latent_key] for row in rows if row.latent_key in self.unusable}
        replace(
            self.index,
            finished=True,
            video_key=self.encoders.video_key,
            text_key=self.encoders.text_key,
            shards={name: (out / name).stat().st_size for name in plan},
            unusable={key: str(error) for key, error in failures.items() if not isinstance(error, UnreadableClip)},
            decoder=DECODER,
            account=asdict(account),
        ).write(out)

        for skip in account.skipped[:SKIPS_LOGGED]:
            log.warning("Skipped %s", skip)
        if len(account.skipped) > SKIPS_LOGGED:
            log.warning("%s lists all %d skipped clips.", out / INDEX, len(account.skipped))
        log.info("%s", account)
        log.info("What the model will see: %s", out / CONTACT_SHEET)


def _decoded(entry: Entry, geometry: Geometry) -> Frames | UnusableClip:
    try:
        return load_clip(entry.path, geometry)
    except UnusableClip as error:
        return type(error)(str(error))  # Without the traceback, which would keep the frames alive.
