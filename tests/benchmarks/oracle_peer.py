"""FastVideo's gate, written plainly from its published limits: `python -m tests.benchmarks.oracle_peer CLIP GOLDEN`."""

import sys

import av
import numpy as np

MIN_LUMA_STD, MIN_TEMPORAL_DIFF, MIN_MS_SSIM = 2.0, 0.2, 0.95


def passes(lowest_std, lowest_diff, mean_ms_ssim):
    return lowest_std >= MIN_LUMA_STD and lowest_diff >= MIN_TEMPORAL_DIFF and mean_ms_ssim >= MIN_MS_SSIM


def decode(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def ms_ssim(clip, golden):
    """A frame at a time, which is faster and far smaller than the whole clip as one batch."""
    import pytorch_msssim
    import torch

    def planes(frame):
        return torch.from_numpy(frame).permute(2, 0, 1)[None].contiguous().float() / 255

    pairs = zip(clip, golden, strict=True)
    return np.array([pytorch_msssim.ms_ssim(planes(x), planes(y), data_range=1).item() for x, y in pairs])


def gate(clip_path, golden_path):
    clip, golden = decode(clip_path), decode(golden_path)
    if clip.shape != golden.shape:
        return False
    luma = clip.astype(np.float64).mean(-1)
    std, diff = luma.std((1, 2)).min(), np.abs(np.diff(luma, axis=0)).mean((1, 2)).min()
    return passes(std, diff, ms_ssim(clip, golden).mean())


if __name__ == "__main__":
    sys.exit(0 if gate(*sys.argv[1:]) else 1)
