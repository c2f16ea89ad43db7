"""Prompts that no clip comes with: encoded once, kept in shards that are only ever added to, and read when needed."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from oracle.files import atomic_path
from workflows.core.errors import RunError
from workflows.core.logs import counted, progress
from workflows.datasets.shards import content_key
from workflows.datasets.store import Bucket, Row

log = logging.getLogger(__name__)

VERSION = 1
# A kill loses at most this many, and reading one parses a header of this many.
SHARD_PROMPTS = 128
SHARD_NAME = re.compile(r"texts-[0-9a-f]{16}-[0-9a-f]{32}\.safetensors")
Tensors = Mapping[str, Tensor]


class EncodedTexts(Mapping[str, Tensors]):
    """What `folder` holds from the encoder that `encoder_key` names. Of an image, the text is a key for it."""

    def __init__(self, folder: Path, encoder_key: str, columns: Sequence[str]) -> None:
        self.folder, self.columns = folder, columns
        self._prefix = f"texts-{content_key(VERSION, encoder_key)[:16]}"
        self._files: dict[str, Path] = {}
        self._texts: dict[str, None] = {}

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Those of `texts` that are yet to be encoded. It looks at the disk again, and from now on lists them all."""
        self._texts |= dict.fromkeys(texts)
        for path in sorted(set(self.folder.glob(f"{self._prefix}-*.safetensors")) - set(self._files.values())):
            try:
                with safe_open(path, "pt") as file:
                    self._files |= {name.partition(".")[0]: path for name in file.keys()}  # noqa: SIM118
            except SafetensorError:
                log.warning("%s is damaged, so its prompts are encoded again.", path)
        return [text for text in self._texts if content_key(text) not in self._files]

    def add(self, texts: Sequence[str], encoder: AbstractContextManager[Callable[[str], Tensors]]) -> None:
        with encoder as encode, progress("Encoding", len(texts), enabled=len(texts) > SHARD_PROMPTS) as bar:
            for start in range(0, len(texts), SHARD_PROMPTS):
                tensors: dict[str, Tensor] = {}
                for text in texts[start : start + SHARD_PROMPTS]:
                    tensors |= {f"{content_key(text)}.{name}": _compact(x, text) for name, x in encode(text).items()}
                    bar.update()
                path = self.folder / f"{self._prefix}-{content_key(*tensors)}.safetensors"
                with atomic_path(path) as file:
                    file.write_bytes(save(tensors, {"version": str(VERSION)}))
                self._files |= {name.partition(".")[0]: path for name in tensors}

    def prune(self) -> None:
        """Delete the shards that hold none of the listed texts, and those of other encoders."""
        used = {self._files[content_key(text)] for text in self._texts}
        spare = [path for path in self.folder.glob("*") if SHARD_NAME.fullmatch(path.name) and path not in used]
        for path in spare:
            path.unlink()
        log.info("Deleted %s of prompts that are not used now.", counted(len(spare), "shard"))

    def __getitem__(self, text: str) -> dict[str, Tensor]:
        key = content_key(text)
        with safe_open(self._files[key], "pt") as file:
            return {column: file.get_tensor(f"{key}.{column}").to(torch.float32, copy=True) for column in self.columns}

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def _compact(tensor: Tensor, text: str) -> Tensor:
    """Half the bytes where the encoder ran in bfloat16, and no value changed."""
    if not tensor.isfinite().all():
        raise RunError(f"The encoder gave NaN or infinity for the prompt {text[:80]!r}. Check its weights.")
    half = tensor.bfloat16()
    return (half if torch.equal(half.float(), tensor) else tensor).contiguous()


class PromptRows:
    """Prompts as training's rows. They have no latents, so each serves every geometry."""

    def __init__(self, prompts: list[str], encoded: EncodedTexts, buckets: Iterable[Bucket]) -> None:
        self.captions, self._encoded = prompts, encoded
        self.buckets = {each.latent: Bucket(each.geometry, each.latent, [*range(len(prompts))]) for each in buckets}
        self.bucket_of = list(self.buckets.values())

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, index: int) -> Row:
        return Row(f"prompt {index + 1}", self.captions[index], torch.empty(0), self._encoded[self.captions[index]])


class PairRows(PromptRows):
    """Each is a prompt, the key of its encoded image, and the bucket that the image was encoded for."""

    def __init__(self, pairs: Sequence[tuple[str, str, Bucket]], texts: EncodedTexts, images: EncodedTexts) -> None:
        super().__init__([prompt for prompt, _, _ in pairs], texts, ())
        self._keys, self._images = [key for _, key, _ in pairs], images
        for row, (_, _, empty) in enumerate(pairs):
            bucket = self.buckets.setdefault(empty.latent, Bucket(empty.geometry, empty.latent))
            self.bucket_of.append(bucket)
            bucket.rows.append(row)

    def __getitem__(self, index: int) -> Row:
        row = super().__getitem__(index)
        return row._replace(condition=row.condition | self._images[self._keys[index]])
