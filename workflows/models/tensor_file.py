"""One .safetensors file, judged by its header and read a tensor at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from workflows.core.errors import Refusal, RunError

# By their first bytes. torch.save writes a zip file, and before torch 1.6 a bare pickle.
OTHER_FORMATS = {
    (b"GGUF",): "is a GGUF file. Its 4 to 8 bits make a poor teacher. Give the .safetensors file of the same model",
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x04"): "is a pickle, and those are never loaded. Give a .safetensors file",
    (b"version https://git-lfs",): "is a Git LFS pointer, and holds no weights. Download the file itself",
}
FLOATS = ("F64", "F32", "F16", "BF16")
FLOAT8 = ("F8_E4M3", "F8_E5M2")


class TensorFile:
    def __init__(self, path: Path, title: str) -> None:
        """`title` names it in messages."""
        self.path = path
        self.title = title
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise Refusal(f"{title} {problem}. Give a .safetensors file.")
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                self.shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
                self.dtypes = {name: each.get_dtype() for name, each in slices.items()}
                self.metadata: dict[str, str] = file.metadata() or {}
        except SafetensorError as error:
            raise Refusal(f"{title} {_what_else(path) or f'is cut short or damaged ({error})'}.") from None

    def __getitem__(self, name: str) -> Tensor:
        """Each call maps the file anew, so that a tensor's pages are let go with it."""
        try:
            with safe_open(self.path, "pt") as file:
                return file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot read {self.title}: {error}") from error


def _what_else(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(32)
    # A cut safetensors file starts with a length, whose bytes could be any of these, and then its JSON.
    if start[8:9] == b"{":
        return None
    return next((reason for marks, reason in OTHER_FORMATS.items() if start.startswith(marks)), None)
