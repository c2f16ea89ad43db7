import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange, Colorspace

from oracle.video import read_video
from tests.workflows.datasets.helpers import GEOMETRY, greys, make_dataset, noise, write_clip
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets.clips import UnusableClip, load_clip, resample
from workflows.datasets.manifests import read_dataset
from workflows.datasets.windows import Cutting, first_usable

SEVENTEEN = Geometry(16, 32, 17, 24)


def levels(path, geometry):
    return load_clip(path, geometry).mean(axis=(1, 2, 3))


def test_a_clip_at_the_geometry_comes_back_unchanged(tmp_path):
    assert np.array_equal(load_clip(write_clip(tmp_path / "a.mov", noise(0)), GEOMETRY), noise(0))


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mkv", "libx264", "yuv420p"),
        ("avi", "libx264", "yuv420p"),
        ("ts", "libx264", "yuv420p"),
        ("flv", "libx264", "yuv420p"),
        ("h264", "libx264", "yuv420p"),
        ("avi", "mpeg4", "yuv420p"),
        ("mpg", "mpeg2video", "yuv420p"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("mov", "prores", "yuv422p10le"),
        ("mkv", "ffv1", "gray"),
    ],
)
def test_exactly_the_frames_needed_are_kept_and_one_fewer_is_not(tmp_path, suffix, codec, pixels):
    ramp = np.arange(17) * 14 + 10
    path = write_clip(tmp_path / f"a.{suffix}", greys(ramp), codec=codec, pixels=pixels)
    assert levels(path, SEVENTEEN) == pytest.approx(ramp, abs=5)
    with pytest.raises(UnusableClip, match=r"too short: its 17 frames .* give 17 at 24 fps, and 18 are needed"):
        load_clip(path, Geometry(16, 32, 18, 24))


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
@pytest.mark.parametrize("fps", [12, Fraction(24000, 1001), 24, 25, 30, 60, 240])
def test_the_same_motion_at_any_rate_is_resampled_by_timestamp(tmp_path, fps, suffix):
    brightness_per_second = 240
    source = [round(brightness_per_second * index / fps) for index in range(int(fps))]
    path = write_clip(tmp_path / f"a.{suffix}", greys(source), fps)
    half_a_frame = brightness_per_second / float(fps) / 2
    assert levels(path, SEVENTEEN) == pytest.approx(np.arange(17) * 10, abs=half_a_frame + 0.51)


def test_a_slow_clip_repeats_each_frame_evenly(tmp_path):
    assert levels(write_clip(tmp_path / "a.mkv", greys(range(9)), 12), SEVENTEEN).tolist() == [
        i // 2 for i in range(17)
    ]


def test_a_held_frame_stays_until_the_next_is_due_and_the_start_time_is_ignored(tmp_path):
    path = write_clip(tmp_path / "a.mkv", greys([1, 2, 3, 4]), times=[5000, 5100, 5500, 5600])
    assert levels(path, Geometry(16, 32, 7, 10)).tolist() == [1, 2, 2, 2, 2, 3, 4]


def test_a_gif(tmp_path):
    path = write_clip(tmp_path / "a.gif", greys([0, 255] * 3), 10, codec="gif", pixels="rgb8")
    assert levels(path, Geometry(16, 32, 5, 10)) == pytest.approx([0, 255, 0, 255, 0], abs=4)


def test_no_more_is_decoded_than_is_needed():
    source = ((index / 24, 1 / 24, index) for index in range(1000))
    assert list(resample(source, GEOMETRY)) == [0, 1, 2, 3, 4]
    assert next(source)[2] == 5


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_phone_footage_is_turned_upright(tmp_path, turns):
    stored = np.rot90(noise(0), -turns, axes=(1, 2))
    path = write_clip(tmp_path / "a.mov", stored, prepare=lambda stream: stream.set_display_rotation(90 * turns))
    assert np.array_equal(load_clip(path, GEOMETRY), noise(0))


@pytest.mark.parametrize("colour_range", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize(("space", "tag"), [(Colorspace.ITU709, 1), (Colorspace.ITU601, 6)])
def test_colour_follows_the_tags(tmp_path, space, tag, colour_range):
    colour = np.broadcast_to(np.uint8([200, 40, 90]), (16, 32, 3)).copy()
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 24, {"qp": "0"}, width=32, height=16, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, colour_range
        for _ in range(5):
            frame = av.VideoFrame.from_ndarray(colour, format="rgb24")
            container.mux(
                stream.encode(frame.reformat(format="yuv444p", dst_colorspace=space, dst_color_range=colour_range))
            )
        container.mux(stream.encode())
    assert load_clip(tmp_path / "a.mp4", GEOMETRY).mean(axis=(0, 1, 2)) == pytest.approx([200, 40, 90], abs=2)


def test_hdr_is_tone_mapped(tmp_path):
    def tag_as_hlg(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9

    frames = greys([0, 191, 191, 191, 191])  # HLG puts paper white at 75%.
    frames[2] = [150, 90, 60]
    path = write_clip(tmp_path / "a.mkv", frames, prepare=tag_as_hlg)
    black, white, orange = load_clip(path, GEOMETRY).mean(axis=(1, 2))[:3]
    assert black.max() < 3 and white.min() > 245
    assert orange[0] > orange[1] > orange[2] and orange[0] - orange[2] > 100


def test_a_text_file_is_not_played_as_video(tmp_path):
    (tmp_path / "a.txt").write_text("A long caption.\n" * 2000)
    with pytest.raises(UnusableClip):
        load_clip(tmp_path / "a.txt", GEOMETRY)


def test_shrinking_is_antialiased(tmp_path):
    stripes = greys([0] * 5, 80, 160)
    stripes[:, :, ::2] = 255
    assert np.abs(load_clip(write_clip(tmp_path / "a.mov", stripes), GEOMETRY) - 127.5).max() < 15


@pytest.mark.parametrize(("height", "width", "pixel_aspect"), [(64, 256, 1), (256, 128, 1), (64, 64, 2)])
def test_a_square_stays_square_and_central(tmp_path, height, width, pixel_aspect):
    frames = greys([0] * 5, height, width)
    half = 16 // pixel_aspect
    frames[:, height // 2 - 16 : height // 2 + 16, width // 2 - half : width // 2 + half] = 255

    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)

    path = write_clip(tmp_path / "a.mp4", frames, codec="libx264", pixels="yuv420p", prepare=stretch)
    expected = np.zeros((16, 32), bool)
    expected[4:12, 12:20] = True
    assert np.array_equal(load_clip(path, GEOMETRY)[0, :, :, 0] > 128, expected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"not a video" * 50, "does not decode"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_video_says_why(tmp_path, content, reason):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UnusableClip, match=reason):
        load_clip(tmp_path / "a.mp4", GEOMETRY)


def test_sound_alone_and_a_cut_download_are_unusable(tmp_path):
    with wave.open(str(tmp_path / "a.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    with pytest.raises(UnusableClip, match="no video stream"):
        load_clip(tmp_path / "a.mp4", GEOMETRY)
    path = write_clip(tmp_path / "b.mkv", noise(0, 17), codec="libx264", pixels="yuv420p")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnusableClip):
        load_clip(path, SEVENTEEN)


def test_first_usable_passes_over_bad_clips_or_gives_every_reason(tmp_path):
    (make_dataset(tmp_path) / "clip00.mov").write_bytes(b"")
    assert first_usable(read_dataset(tmp_path), Cutting(GEOMETRY)).id == "clip01.mov"
    with pytest.raises(Refusal, match=r"(?s)clip00.mov: the file is empty.*clip02.mov: too short.*0.71 s"):
        first_usable(read_dataset(tmp_path), Cutting(SEVENTEEN))


def test_a_real_clip(real_clips):
    path = real_clips / "videos/dog.mp4"
    assert np.array_equal(load_clip(path, Geometry(512, 768, 13, 12)), read_video(path)[::2])
