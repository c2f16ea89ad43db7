import os
from fractions import Fraction

import av
import numpy as np
import pytest

import oracle
from oracle import metrics, video
from oracle.files import atomic_path
from oracle.video import probe, read_video, upright_rgb, write_video
from tests.oracle.clips import encode, failed, pan

FORMATS = {
    "a.mkv": {},
    "a.mov": {},
    "a.avi": {"codec": "mpeg4", "qmin": "2", "qmax": "2"},
    "a.webm": {"codec": "libvpx-vp9", "crf": "10", "b": "0", "deadline": "realtime"},
    "lossless.mkv": {"codec": "ffv1", "pix_fmt": "bgr0"},
    "10bit.mp4": {"pix_fmt": "yuv420p10le"},
    "444.mp4": {"pix_fmt": "yuv444p"},
    "faststart.mp4": {"muxer": {"movflags": "+faststart"}},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mpg": {"codec": "mpeg2video", "qmin": "2", "qmax": "2"},
    "a.wmv": {"codec": "wmv2", "qmin": "2", "qmax": "2"},
    "full range.mp4": {"prepare": lambda stream: setattr(stream.codec_context, "color_range", 2)},
}
GIF = {"codec": "gif", "pix_fmt": "rgb8"}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_judged_on_its_pixels(name, frames, calibrated, tmp_path):
    assert failed(oracle.check(encode(tmp_path / name, frames, **FORMATS[name]), calibrated)) == set()
    assert "ms_ssim" in failed(oracle.check(encode(tmp_path / name, frames[::-1], **FORMATS[name]), calibrated))


def test_a_gif_is_judged_despite_its_coarse_clock(frames, tmp_path):
    gif = encode(tmp_path / "a.gif", frames, **GIF)
    assert oracle.check(gif, gif, frames=17, size=(176, 176), fps=24).passed
    assert failed(oracle.check(gif, fps=25)) == {"geometry"}


@pytest.mark.parametrize("keep", [0.1, 0.6, 0.99])
@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "fragmented.mp4", "a.mkv", "a.webm", "a.avi", "a.gif"])
def test_a_cut_file_fails_even_if_no_length_was_given(name, keep, frames, tmp_path):
    clip = encode(tmp_path / name, frames, **(GIF if name == "a.gif" else FORMATS.get(name, {})))
    os.truncate(clip, int(clip.stat().st_size * keep))
    assert "cut short" in oracle.check(clip)["decode"].detail


def test_damage_inside_a_file_fails(golden, tmp_path):
    data = bytearray(golden.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 2000] = bytes(2000)
    (tmp_path / "a.mp4").write_bytes(data)
    result = oracle.check(tmp_path / "a.mp4", golden)
    assert failed(result) == {"decode", "geometry", "luma_std", "temporal_diff", "ms_ssim"}
    assert "corrupt" in result["decode"].detail


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mp4", b""),
        ("a.mp4", b"<html>404</html>"),
        ("a.txt", b"FFmpeg can play text as video.\n" * 400),
        ("a.mp4", b"ffconcat version 1.0\nfile real.mp4\n"),
    ],
    ids=["empty", "html", "text", "playlist"],
)
def test_what_is_no_video_fails(name, content, frames, tmp_path):
    encode(tmp_path / "real.mp4", frames)
    (tmp_path / name).write_bytes(content)
    assert "decode" in failed(oracle.check(tmp_path / name))


def test_sound_alone_is_no_video(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    assert "no video stream" in oracle.check(tmp_path / "a.mkv")["decode"].detail


@pytest.mark.parametrize("name", ["take:2.mp4", "%03d.png", "-x", "видео 猫.MP4", "n" * 250 + ".mp4", "\udcff.mp4"])
def test_any_file_name(name, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(name, frames[:3], 24)
    assert oracle.check(name, frames=3).passed


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_mirroring_are_applied(degrees, mirror, tmp_path):
    stored = pan(frames=2, size=(64, 48))
    path = encode(tmp_path / "a.mp4", stored, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirror))
    shown = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirror else 1]
    assert metrics.psnr(read_video(path), shown).min() > 28
    assert (probe(path).height, probe(path).width) == shown.shape[1:3]
    with av.open(str(path)) as container:
        assert np.array_equal(upright_rgb(next(container.decode(video=0))), read_video(path)[0])


def test_a_variable_rate_is_read_from_the_timestamps(frames, tmp_path):
    clip = encode(tmp_path / "a.mp4", frames, stamps=np.cumsum([0] + [2, 8] * 8).tolist())
    result = oracle.check(clip, fps=24)
    assert result.passed
    assert "varies" in result.notes[-1]
    assert not oracle.check(clip, fps=60).passed


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_the_rate_is_exact(name, frames, tmp_path):
    clip = encode(tmp_path / name, frames, fps=Fraction(24000, 1001), **FORMATS.get(name, {}))
    assert [oracle.check(clip, fps=fps).passed for fps in (23.976, 24, 25)] == [True, False, False]


@pytest.mark.parametrize(("size", "scales"), [((177, 161), 5), ((200, 160), 4), ((64, 64), 3), ((9, 8), 1)])
def test_odd_and_small_sizes(size, scales, tmp_path):
    write_video(tmp_path / "a.mp4", pan(size=size), 24)
    write_video(tmp_path / "b.mp4", pan(size=size)[:, ::-1], 24)
    result = oracle.check(tmp_path / "a.mp4", tmp_path / "a.mp4", size=size)
    assert result.passed
    assert any(f"used {scales} of its 5 scales" in note for note in result.notes) == (scales < 5)
    assert "ms_ssim" in failed(oracle.check(tmp_path / "b.mp4", tmp_path / "a.mp4"))


def test_a_size_or_length_past_the_limit_is_refused(golden, tmp_path, monkeypatch):
    with pytest.raises(oracle.OracleError, match="8200x16; the limit"):
        oracle.check(encode(tmp_path / "wide.mp4", np.zeros((1, 16, 8200, 3), np.uint8)))
    monkeypatch.setattr(video, "MAX_FRAMES", 16)
    for clip in (golden, encode(tmp_path / "a.mkv", pan())):
        with pytest.raises(oracle.OracleError, match="more than 16 frames"):
            oracle.check(clip)


def test_written_video_is_tagged_true_in_colour_and_repeatable(tmp_path):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [0, 0, 0], [255, 255, 255]], np.uint8)
    flat = np.broadcast_to(colours[:, None, None], (5, 32, 32, 3))
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, flat, 29.97)
    assert np.abs(read_video(tmp_path / "a.mp4").astype(int) - flat).max() <= 3
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    with av.open(str(tmp_path / "a.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace, codec.color_range) == ("h264", "yuv420p", 1, 1)


def test_floats_are_clamped_and_nan_is_an_error(tmp_path):
    floats = np.stack([np.full((16, 16, 3), level) for level in (1.01, -0.2, 0.5)])
    write_video(tmp_path / "a.mp4", floats, 24)
    floats[2, 0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="Frame 2 holds NaN"):
        write_video(tmp_path / "a.mp4", floats, 24)
    assert read_video(tmp_path / "a.mp4")[:, 8, 8, 0] == pytest.approx([255, 0, 128], abs=1)
    assert os.listdir(tmp_path) == ["a.mp4"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "a.txt") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
