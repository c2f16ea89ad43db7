import numpy as np
import pytest
import pytorch_msssim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from oracle import metrics
from oracle.measure.pixels import scale_weights
from oracle.measure.stream import measure
from oracle.video import read_video
from tests.oracle.clips import pan


def damaged(video, sigma=8, seed=0):
    return np.clip(video + np.random.default_rng(seed).normal(3, sigma, video.shape), 0, 255).astype(np.uint8)


def reference(a, b, **options):
    x, y = (torch.from_numpy(video.copy()).permute(0, 3, 1, 2).float() for video in (a, b))
    return pytorch_msssim.ms_ssim(x, y, data_range=255, size_average=False, **options).numpy()


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(width=st.integers(161, 540), height=st.integers(161, 200), sigma=st.floats(0, 60))
def test_ms_ssim_equals_pytorch_msssim_at_any_size(width, height, sigma):
    a = pan(frames=1, size=(width, height))
    b = damaged(a, sigma)
    assert metrics.ms_ssim(a, b) == pytest.approx(reference(a, b), abs=1e-5)


@pytest.mark.parametrize("width", [265, 266, 267, 522, 523])
def test_no_column_is_lost_where_strips_meet(width):
    a = pan(frames=1, size=(width, 20))
    b = damaged(a)
    expected = structural_similarity(
        a[0], b[0], channel_axis=2, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    assert metrics.ssim(a, b) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("other", [np.invert, np.zeros_like, lambda a: a[:, ::-1], lambda a: a])
def test_extreme_pairs(other):
    a = pan(frames=2)
    assert metrics.ms_ssim(a, other(a)) == pytest.approx(reference(a, other(a)), abs=1e-5)


def test_psnr_equals_scikit_image():
    a = pan(frames=2)
    b = np.stack([damaged(a[0]), a[1]])
    assert metrics.psnr(a, b) == pytest.approx([peak_signal_noise_ratio(a[0], b[0]), np.inf])


@pytest.mark.parametrize(("side", "scales"), [(2, 1), (20, 1), (21, 2), (64, 3), (160, 4), (161, 5)])
def test_small_frames_get_the_scales_that_fit(side, scales):
    a = pan(frames=1, size=(side + 5, side))
    assert len(scale_weights(side, side + 5)) == scales
    assert 0 < metrics.ms_ssim(a, damaged(a, 30))[0] < metrics.ms_ssim(a, damaged(a, 3))[0] < 1


@pytest.mark.parametrize("workers", [1, 3])
def test_the_streamed_figures_are_the_plain_ones_on_any_number_of_threads(workers, monkeypatch):
    monkeypatch.setattr("oracle.measure.stream.worker_count", lambda pixels: workers)
    golden = pan(frames=9, size=(173, 165))
    clip = damaged(golden)
    measured, luma = measure(clip, golden, 9), clip.mean(-1)
    assert measured.curve("luma_std") == pytest.approx(luma.std((1, 2)))
    assert measured.curve("temporal_diff")[1:] == pytest.approx(np.abs(np.diff(luma, axis=0)).mean((1, 2)))
    assert measured.curve("ms_ssim") == pytest.approx(reference(clip, golden), abs=1e-5)


def test_the_published_scores_of_fastvideos_golden(real_clips):
    golden = read_video(real_clips / "golden" / "fastvideo_kandinsky5.mp4")
    colour = golden[:, ::4, ::4].mean((0, 1, 2)).astype(np.uint8)
    solid, frozen = (np.broadcast_to(np.full(golden[0].shape, still), golden.shape) for still in (colour, golden[0]))
    assert metrics.ms_ssim(solid, golden).mean() == pytest.approx(0.9162, abs=0.005)
    assert metrics.ms_ssim(frozen, golden).mean() == pytest.approx(0.8534, abs=0.005)


@pytest.mark.parametrize("size", [(176, 176), (64, 64)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_score_as_arrays_do(device, size):
    a = pan(frames=2, size=size)
    tensors = [torch.from_numpy(video).to(device) for video in (a, damaged(a))]
    for engine in (metrics.ms_ssim, metrics.torch_ms_ssim):
        assert engine(*tensors) == pytest.approx(metrics.ms_ssim(a, damaged(a)), abs=1e-5)


@pytest.mark.parametrize("other", [lambda a: a[:1], lambda a: a / 255, lambda a: a[..., :1]])
def test_unlike_videos_are_refused(other):
    a = pan(frames=2)
    with pytest.raises(ValueError, match="Both videos"):
        metrics.ms_ssim(a, other(a))
