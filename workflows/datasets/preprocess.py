"""From a raw dataset to Parquet. Only what is new is encoded, the ranks share the work, and a kill loses none of it."""

import json
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import av
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from oracle.files import write_text
from oracle.threads import read_ahead
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.core.logs import counted, progress
from workflows.datasets.archives import clip_hash
from workflows.datasets.clips import UnreadableClip, UnusableClip, open_footage
from workflows.datasets.folder import CONTACT_SHEET, INDEX, VALIDATION_PROMPTS, WORK, Index, check_output, read_index
from workflows.datasets.manifests import Dataset, Entry, Skipped, nothing_usable
from workflows.datasets.shards import Cache, Columns, PlannedRow, content_key, keyed, plan_shards, save_pending
from workflows.datasets.summary import Summary, of_footage, write_contact_sheet
from workflows.datasets.windows import Cutting, KeptClip, Window, cut, first_usable
from workflows.runtime.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

SKIPS_LOGGED = 50
# Part of every latent's cache key. Raise it with any change to the frames that a file gives.
DECODING_VERSION = 1
# Raise it with any change to the bucket or the windows that a clip gets.
CUTTING_VERSION = 1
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


def preprocess(
    dataset: Dataset, out: Path, cutting: Cutting, encoders: Encoders, world: World, prune: bool = False
) -> Summary:
    """Bring `out` up to date with `dataset`. Every rank calls this, and every rank gets the account."""
    try:
        with ExitStack() as held:
            world.on_main(lambda: check_output(out, dataset.root))
            index = world.on_main(lambda: held.enter_context(_claim(out)))
            return _Run(dataset, out, cutting, encoders, world, index).run(prune)
    except OSError as error:
        raise RunError(f"Preprocessing stopped: {error}. What was encoded is kept: mend that and run again.") from error


@contextmanager
def _claim(out: Path) -> Iterator[Index]:
    """Hold `out` against other runs. The system releases the lock however the process ends."""
    (out / WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / WORK / "lock").acquire(blocking=False)
    except Timeout as error:
        way_out = "Wait for it, or set data.preprocessed_dir to another folder."
        raise Refusal(f"Another run is preprocessing into {out}. {way_out}") from error
    with lock:
        yield read_index(out) or Index()


class _Clip(NamedTuple):
    entry: Entry
    hash: str
    key: str
    """Of its bytes, the VAE and the way that it is cut."""


class _Run:
    def __init__(
        self, dataset: Dataset, out: Path, cutting: Cutting, encoders: Encoders, world: World, index: Index
    ) -> None:
        self.dataset, self.out, self.cutting = dataset, out, cutting
        self.encoders, self.world, self.index = encoders, world, index
        remembered = index.unusable if index.decoder == DECODER else {}
        self.fates: dict[str, KeptClip | UnusableClip] = {
            key: UnusableClip(reason) for key, reason in remembered.items()
        }
        with suppress(TypeError, KeyError):  # They only save work.
            self.fates |= {
                key: KeptClip(**x | {"geometry": Geometry(**x["geometry"])}) for key, x in index.uses.items()
            }

    def run(self, prune: bool) -> Summary:
        world = self.world
        shares = world.on_all(lambda: [self._keyed(entry) for entry in self._share(self.dataset.entries)])
        by_id = {clip.entry.id: clip for share in shares for clip in share}
        clips = [by_id[entry.id] for entry in self.dataset.entries]

        self.cached = world.on_main(lambda: self._begin(clips))
        new_clips = list({clip.key: clip for clip in clips if not self._is_settled(clip)}.values())
        for fates in world.on_all(lambda: self._encode_clips(self._share(new_clips))):
            self.fates |= fates
        outcomes = {clip: self.fates[clip.key] for clip in clips}
        kept = {clip: use for clip, use in outcomes.items() if isinstance(use, KeptClip)}
        rows = [row for clip, use in kept.items() for row in self._rows(clip, use)]
        captions = {row.text_key: row.caption for row in rows}
        new_captions = [(key, caption) for key, caption in captions.items() if key not in self.cached]
        world.on_all(lambda: self._encode_captions(self._share(new_captions)))

        skipped = [Skipped(clip.entry.id, str(self.fates[clip.key])) for clip in clips if clip not in kept]
        skipped += self.dataset.skipped
        if not kept:
            raise nothing_usable(self.dataset.root, skipped, self.cutting.way_out)
        latents = {row.latent_key for row in rows}
        footage = of_footage({clip.entry.id: use for clip, use in kept.items()}, self.cutting)
        if any(skip.reason.startswith("too short") for skip in skipped):
            footage["notes"].append("A shorter geometry in data.buckets would keep clips that are too short.")
        footage["notes"][:0] = self.dataset.notes
        account = Summary(
            found=len(clips) + len(self.dataset.skipped),
            kept=len(kept),
            skipped=skipped,
            clips_encoded=len(latents - self.cached),
            clips_cached=len(latents & self.cached),
            captions_encoded=len(new_captions),
            captions_cached=len(captions) - len(new_captions),
            **footage,
        )
        world.on_main(lambda: self._finish(clips, kept, rows, account, prune))
        return account

    def _share(self, items: list[T]) -> list[T]:
        return items[self.world.rank :: self.world.size]

    def _keyed(self, entry: Entry) -> _Clip:
        digest, cutting = clip_hash(entry.path), self.cutting
        plain = self._latent_key(digest, cutting.video, 0)
        return _Clip(
            entry, digest, plain if cutting.is_plain else content_key(plain, CUTTING_VERSION, cutting.key_fields)
        )

    def _latent_key(self, digest: str, geometry: Geometry, start: int) -> str:
        size = (geometry.num_frames, geometry.height, geometry.width, float(geometry.fps))
        parts = ["video", self.encoders.video_key, DECODING_VERSION, size, digest]
        if start:  # Without it, a clip's first window keeps the key that stored data has.
            parts.append(start)
        return content_key(*parts)

    def _text_key(self, caption: str) -> str:
        return content_key("text", self.encoders.text_key, caption)

    def _rows(self, clip: _Clip, use: KeptClip) -> Iterator[PlannedRow]:
        for start in use.starts:
            name, caption = f"{clip.entry.id}@{start}" if start else clip.entry.id, clip.entry.caption
            yield PlannedRow(
                name, caption, self._latent_key(clip.hash, use.geometry, start), self._text_key(caption), use.geometry
            )

    def _is_settled(self, clip: _Clip) -> bool:
        if isinstance(fate := self.fates.get(clip.key), KeptClip):
            return all(row.latent_key in self.cached for row in self._rows(clip, fate))
        return fate is not None

    def _begin(self, clips: list[_Clip]) -> set[str]:
        """The keys that need no encoding."""
        self.cache = Cache(self.out, self.index.shards, self.encoders.columns)
        self.cached = self.cache.keys()
        candidates = [clip for clip in clips if not isinstance(self.fates.get(clip.key), UnusableClip)]
        ready = [clip.key in self.cached or self._is_settled(clip) for clip in candidates]
        if not any(ready):
            first_usable(self.dataset, self.cutting)  # Refuses while the earlier data is still whole.
        if not all(ready) or any(self._text_key(clip.entry.caption) not in self.cached for clip in candidates):
            self._mark_unfinished()
        return self.cached

    def _mark_unfinished(self) -> None:
        if self.index.finished or not (self.out / INDEX).exists():
            self.index.finished = False
            self.index.write(self.out)

    def _decoded(self, clips: list[_Clip]) -> Generator[tuple[_Clip, Window | KeptClip | UnusableClip], None, None]:
        for clip in clips:
            try:
                if clip.key in self.cached:  # Its start is encoded, and only its length and shape are not known.
                    with open_footage(clip.entry.path, self.cutting.video.fps) as footage:
                        yield clip, KeptClip.of(footage, self.cutting.video, [0])
                else:
                    yield from ((clip, each) for each in cut(clip.entry.path, self.cutting))
            except UnusableClip as error:
                yield clip, type(error)(str(error))  # Without the traceback, which would keep the frames alive.

    def _encode_clips(self, clips: list[_Clip]) -> dict[str, KeptClip | UnusableClip]:
        fates: dict[str, KeptClip | UnusableClip] = {}
        if not clips:
            return fates
        with ExitStack() as stack, progress("Encoding clips", len(clips), enabled=self.world.is_main) as bar:
            encode = None
            # The next sample is decoded while this one is encoded.
            for clip, found in stack.enter_context(read_ahead(self._decoded(clips), 2)):
                if not isinstance(found, Window):
                    fates[clip.key] = found
                    bar.update()
                elif (key := self._latent_key(clip.hash, found.geometry, found.start)) not in self.cached:
                    encode = encode or stack.enter_context(self.encoders.video())
                    pixels = torch.from_numpy(found.frames).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)
                    with torch.no_grad():
                        self._save(
                            keyed(self.encoders.columns.of_clip, key), encode(pixels), f"the clip {clip.entry.id}"
                        )
        return fates

    def _encode_captions(self, captions: list[tuple[str, str]]) -> None:
        if not captions:
            return
        bar = progress("Encoding captions", len(captions), enabled=self.world.is_main)
        with self.encoders.text() as encode, bar, torch.no_grad():
            for key, caption in captions:
                self._save(
                    keyed(self.encoders.columns.of_caption, key), encode(caption), f"the caption {caption[:80]!r}"
                )
                bar.update()

    def _save(self, keys: dict[str, str], tensors: Tensors, source: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RunError(f"The encoder gave NaN or infinity for {source}. Check its weights and its precision.")
        for column, key in reversed(keys.items()):  # The row's own key last, as it stands for them all.
            save_pending(self.out, key, tensors[column].detach().float().cpu().contiguous().numpy())

    def _finish(
        self, clips: list[_Clip], kept: dict[_Clip, KeptClip], rows: list[PlannedRow], account: Summary, prune: bool
    ) -> None:
        out, plan, cache = self.out, plan_shards(rows), self.cache
        cache.find_pending()
        if any(row.latent_key not in cache or row.text_key not in cache for row in rows):
            raise RunError(
                f"What other ranks wrote to {out} is not there for rank 0. Use a folder that all nodes share."
            )
        if not (self.index.finished and cache.holds(plan) and (out / CONTACT_SHEET).exists()):
            self._mark_unfinished()
            cache.pack(plan)
            shown = sorted(((clip.entry, use) for clip, use in kept.items()), key=lambda pair: pair[0].id)
            write_contact_sheet(out / CONTACT_SHEET, shown)
        prompts = {"data": [{"caption": caption} for caption in dict.fromkeys(row.caption for row in rows)]}
        write_text(out / VALIDATION_PROMPTS, json.dumps(prompts, indent=1) + "\n")
        failures = {clip.key: self.fates[clip.key] for clip in clips if clip not in kept}
        replace(
            self.index,
            finished=True,
            video_key=self.encoders.video_key,
            text_key=self.encoders.text_key,
            shards={name: (out / name).stat().st_size for name in plan},
            unusable={key: str(error) for key, error in failures.items() if not isinstance(error, UnreadableClip)},
            decoder=DECODER,
            uses={clip.key: asdict(use) for clip, use in kept.items()},
            account=asdict(account),
        ).write(out)
        _tell(out, account)
        _tend(cache.spare(), prune)


def _tell(out: Path, account: Summary) -> None:
    for skip in account.skipped[:SKIPS_LOGGED]:
        log.warning("Skipped %s", skip)
    if len(account.skipped) > SKIPS_LOGGED:
        log.warning("%s lists all %d skipped clips.", out / INDEX, len(account.skipped))
    log.info("%s", account)
    log.info("What the model will see: %s", out / CONTACT_SHEET)


def _tend(spare: list[Path], prune: bool) -> None:
    if not spare:
        return
    mebibytes = sum(file.stat().st_size for file in spare) / 2**20
    held = f"{counted(len(spare), 'encoded tensor')} that no row uses now ({mebibytes:,.1f} MiB)"
    if prune:
        for file in spare:
            file.unlink()
        log.info("Deleted %s.", held)
    else:
        log.info("The cache keeps %s. data.prune=true deletes them.", held)
