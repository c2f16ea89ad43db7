"""Defects and harmless copies that calibration does not know. They measure the gate, so never tune it on them."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from oracle.goldens.defects import Defect, add, chroma, curve, filtered, noisy, pasted, retimed, somewhere
from oracle.goldens.harmless import reencoded


def fade_out(golden, depth, rng):
    for t, frame in enumerate(golden):
        gain = 1 - depth * max(0, 4 * t / (len(golden) - 1) - 3)
        yield next(curve([frame], np.arange(256) * gain))


def shake(golden, pixels, rng):
    return (np.roll(frame, np.rint(rng.normal(0, pixels, 2)).astype(int), (0, 1)) for frame in golden)


def combing(golden, lag, rng):
    for frame, older in zip(golden, retimed(golden, lambda t: t - round(lag)), strict=True):
        yield pasted(frame, np.s_[::2, :], older[::2])


def vignette(golden, depth, rng):
    height, width = golden[0].shape[:2]
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    gain = (1 - depth * (x * x + y * y) / 2).astype(np.float32)[..., None].repeat(3, 2)
    return ((frame * gain + 0.5).astype(np.uint8) for frame in golden)


def clipped_highlights(golden, percent, rng):
    return curve(golden, np.minimum(np.arange(256), np.percentile(golden[0], 100 - percent)))


def chroma_shift(golden, pixels, rng):
    for frame in golden:
        yield np.dstack([np.roll(frame[..., c], (c - 1) * round(pixels), 1) for c in range(3)])


def zoom(golden, share, rng):
    for image in map(Image.fromarray, golden):
        x, y = image.width * share / 2, image.height * share / 2
        yield np.asarray(image.resize(image.size, Image.Resampling.BICUBIC, (x, y, image.width - x, image.height - y)))


def ripple(golden, pixels, rng):
    height, width = golden[0].shape[:2]
    columns = np.clip(np.arange(width) + np.rint(pixels * np.sin(np.arange(height) / 9))[:, None], 0, width - 1)
    index = (np.arange(height)[:, None] * width + columns).astype(int)
    return (frame.reshape(-1, 3).take(index, 0) for frame in golden)


def watermark(golden, levels, rng):
    mask = Image.new("L", golden[0].shape[1::-1])
    ImageDraw.Draw(mask).text(
        (mask.width * 0.6, mask.height * 0.8), "SAMPLE", round(levels), font_size=mask.height / 14
    )
    offset = np.asarray(mask, np.int16)[..., None].repeat(3, 2)
    return (add(frame, offset) for frame in golden)


def local_blur(golden, sigma, rng):
    area = somewhere(golden, 0.35, rng)
    return (pasted(f, area, next(filtered([f[area]], ImageFilter.GaussianBlur(sigma)))) for f in golden)


def dead_pixels(golden, count, rng):
    spots = tuple(rng.integers(side, size=round(count)) for side in golden[0].shape[:2])
    values = rng.choice([0, 255], (round(count), 1))
    return (pasted(frame, spots, values) for frame in golden)


def rolling_bands(golden, levels, rng):
    rows = np.arange(len(golden[0]))[:, None, None]
    return (add(f, np.rint(levels * np.sin(rows / 7 + t)).astype(np.int16)) for t, f in enumerate(golden))


DEFECTS = (
    Defect("fade at the end", fade_out, 0.2),
    Defect("camera shake", shake, 1.5),
    Defect("combing", combing, 2),
    Defect("loop", lambda g, s, rng: retimed(g, lambda t: t % round(len(g) * s)), 0.7),
    Defect("hue turned", lambda g, s, rng: chroma(g, np.exp(1j * np.radians(s))), 15),
    Defect("clipped highlights", clipped_highlights, 10),
    Defect("colour fringes", chroma_shift, 3),
    Defect("vignette", vignette, 0.2),
    Defect("zoom", zoom, 0.02),
    Defect("ripple", ripple, 2),
    Defect("watermark", watermark, 60),
    Defect("local blur", local_blur, 3),
    Defect("dead pixels", dead_pixels, 30),
    Defect("rolling bands", rolling_bands, 5),
)

HARMLESS = {
    "H.264 CRF 23": lambda g, rng: reencoded(g, crf="23", preset="veryfast"),
    "H.264 CRF 28 medium": lambda g, rng: reencoded(g, crf="28", preset="medium"),
    "H.264 CRF 26, a keyframe every 8": lambda g, rng: reencoded(g, crf="26", preset="superfast", g="8"),
    "H.264 4:4:4 10-bit": lambda g, rng: reencoded(g, pix_fmt="yuv444p10le", crf="20", preset="ultrafast"),
    "VP9 CRF 30": lambda g, rng: reencoded(g, "libvpx-vp9", crf="30", b="0", deadline="realtime", **{"cpu-used": "7"}),
    "MPEG-4 q 3": lambda g, rng: reencoded(g, "mpeg4", qmin="3", qmax="3"),
    "noise of sigma 2, encoded": lambda g, rng: reencoded(noisy(g, 2, rng), crf="18", preset="ultrafast"),
    "noise of sigma 1.5": lambda g, rng: noisy(g, 1.5, rng),
    "a level down, encoded": lambda g, rng: reencoded((add(f, -1) for f in g), crf="20", preset="superfast"),
    "a level up": lambda g, rng: (add(f, 1) for f in g),
}
