import subprocess
import sys

CALIBRATE = """
import sys, oracle, oracle.video
from skimage.data import coffee
for height, width in [(32, 48), (48, 32), (18, 200), (64, 64)]:
    frames = [coffee()[100 : 100 + height, 200 + shift : 200 + shift + width] for shift in range(5)]
    path = f"{sys.argv[1]}/{width}x{height}.mp4"
    oracle.video.write_video(path, frames, 12)
    oracle.calibrate(path)
    print(oracle.check(path, path).verdict)
"""


def test_calibrating_a_tiny_golden_does_not_corrupt_the_heap(tmp_path):
    """In a process of its own, as the fault is a crash inside an encoder."""
    done = subprocess.run([sys.executable, "-c", CALIBRATE, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["pass"] * 4), done.stderr
