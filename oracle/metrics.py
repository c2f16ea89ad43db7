"""Per-frame similarity of two videos, each uint8 [T, H, W, 3]. Scores are means over R, G and B."""

from typing import Any

import numpy as np

from oracle.measure.kernels import TAPS
from oracle.measure.pixels import Scanner, scale_weights
from oracle.threads import ordered_map, worker_count


def ms_ssim(a: Any, b: Any) -> np.ndarray:
    """MS-SSIM as pytorch-msssim defines it. CUDA tensors stay on their device and go through that library."""
    if getattr(a, "is_cuda", False) or getattr(b, "is_cuda", False):
        return torch_ms_ssim(a, b)
    a, b = _arrays(a, b)
    return _similarity(a, b, scale_weights(*a.shape[1:3]))


def ssim(a: Any, b: Any) -> np.ndarray:
    """Single-scale SSIM, with a Gaussian window of sigma 1.5."""
    return _similarity(*_arrays(a, b), np.ones(1))


def psnr(a: Any, b: Any) -> np.ndarray:
    """In decibels; infinite for equal frames."""
    errors = [np.square(x.astype(np.int32) - y).mean() for x, y in zip(*_arrays(a, b), strict=True)]
    with np.errstate(divide="ignore"):
        return 10 * np.log10(255**2 / np.array(errors))


def torch_ms_ssim(a: Any, b: Any) -> np.ndarray:
    """`ms_ssim` by pytorch-msssim, a frame at a time, on the device of whichever input is on a GPU."""
    import pytorch_msssim
    import torch

    a, b = torch.as_tensor(a), torch.as_tensor(b)
    _require_videos(a, b)
    if min(a.shape[1:3]) <= (TAPS - 1) * 2**4:  # the library refuses these whatever the weights
        return ms_ssim(a.cpu(), b.cpu())
    device = a.device if a.is_cuda else b.device
    scores = []
    for pair in zip(a, b, strict=True):
        # float64, because TF32 convolutions or autocast would cost the variances most of their digits
        x, y = (frame.to(device).permute(2, 0, 1)[None].double() for frame in pair)
        scores.append(pytorch_msssim.ms_ssim(x, y, data_range=255))
    return torch.stack(scores).cpu().numpy()


def _similarity(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    height, width = a.shape[1:3]
    workers = min(len(a), worker_count(height * width))

    def score(indices: np.ndarray) -> list[float]:
        scanner = Scanner(height, width)
        return [scanner.similarity(a[i], b[i], weights) for i in indices]

    return np.concatenate(list(ordered_map(score, np.array_split(np.arange(len(a)), workers), workers)))


def _arrays(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    a, b = (np.asarray(video.cpu() if hasattr(video, "cpu") else video) for video in (a, b))
    _require_videos(a, b)
    return a, b


def _require_videos(a: Any, b: Any) -> None:
    if a.shape != b.shape or a.ndim != 4 or a.shape[-1] != 3 or 0 in a.shape:
        raise ValueError(f"Both videos need one non-empty shape [T, H, W, 3]; got {list(a.shape)} and {list(b.shape)}.")
    if not all(str(video.dtype).endswith("uint8") for video in (a, b)):
        raise ValueError(f"Both videos must be uint8; got {a.dtype} and {b.dtype}.")
