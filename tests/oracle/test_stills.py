"""Clips that are no video file."""

import numpy as np
import pytest
import torch
from PIL import Image

import oracle
from oracle.video import probe, read_video
from tests.oracle.clips import failed

FORMS = {
    "uint8": lambda x: x,
    "floats": lambda x: x / 255,
    "a batch of one": lambda x: x[None],
    "channels second": lambda x: torch.from_numpy(x).permute(0, 3, 1, 2),
    "channels first, with a gradient": lambda x: (torch.from_numpy(x).permute(3, 0, 1, 2) / 255).requires_grad_(),
    "Pillow's images": lambda x: [Image.fromarray(frame).convert("RGBA") for frame in x],
}


@pytest.mark.parametrize("name", FORMS)
def test_frames_in_memory(name, frames, calibrated):
    assert oracle.check(FORMS[name](frames), calibrated)["ms_ssim"].value == 1
    assert not oracle.check(FORMS[name](frames[::-1].copy()), frames)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x / 127.5 - 1, "0..1"),
        (lambda x: x.astype(float), "0..1"),
        (lambda x: x.astype(int), "int64"),
        (lambda x: x[0], "shape"),
        (lambda x: x[:3].transpose(0, 3, 1, 2), "unclear"),
        (lambda x: [x[0], x[1, :9]], "one size"),
        (lambda x: [], "at least one"),
        (lambda x: None, "A clip is a path"),
    ],
)
def test_what_could_be_misread_is_refused(change, named, frames):
    with pytest.raises(oracle.OracleError, match=named):
        oracle.check(change(frames))


def test_nan_is_a_bad_clip_and_the_report_shows_an_array(frames, golden, tmp_path):
    floats = frames / 255
    floats[5, 0, 0] = np.nan
    assert "Frame 5 holds NaN" in oracle.check(floats, golden)["decode"].detail
    oracle.assert_video(torch.from_numpy(frames / 255).bfloat16(), golden, report=tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("<video") == 2


def test_a_folder_is_read_in_the_order_of_its_numbers(frames, calibrated, tmp_path):
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"Frame {index}.PNG")
    (tmp_path / "._Frame 0.PNG").write_text("litter")
    assert np.array_equal(read_video(tmp_path), frames) and oracle.check(tmp_path, calibrated)
    Image.fromarray(frames[0, :50]).save(tmp_path / "Frame 3.PNG")
    assert "changes size" in oracle.check(tmp_path)["decode"].detail
    (tmp_path / "Frame 3.PNG").write_text("junk")
    assert "corrupt" in oracle.check(tmp_path)["decode"].detail


@pytest.mark.parametrize("name", ["a.webp", "a.tiff", "a.png", "a.avif"])
def test_pillows_animations(name, frames, golden, tmp_path):
    first, *rest = map(Image.fromarray, frames)
    options = {"duration": 42} | ({"quality": 95, "speed": 10} if name in ("a.webp", "a.avif") else {})
    first.save(clip := tmp_path / name, save_all=True, append_images=rest, **options)
    assert (probe(clip).frames, failed(oracle.check(clip, golden)) - {"geometry"}) == (17, set())
    assert name != "a.webp" or (oracle.check(clip, golden) and not oracle.check(clip, fps=16))
    clip.write_bytes(clip.read_bytes()[:-9000])
    assert not oracle.check(clip, golden)


def test_a_sound_file_of_another_format_is_refused_and_not_called_bad(frames, tmp_path):
    np.save(tmp_path / "a.npy", frames)
    torch.save(torch.from_numpy(frames), tmp_path / "a.pt")
    for name in ("a.npy", "a.pt"):
        with pytest.raises(oracle.OracleError, match="does not read"):
            oracle.check(tmp_path / name)
