"""What each check asks of a clip, in a sentence. Reports define their words with these."""

from oracle.judge.checks import EXACT_CHECKS
from oracle.judge.rerun import RERUN_CHECKS

MEANINGS = {
    **{check.name: f"Fails with: {check.fault}." for check in (*RERUN_CHECKS, *EXACT_CHECKS)},
    "decode": "The file can be read to its end.",
    "geometry": "The size, the number of frames and the frame rate are exactly those asked for.",
    "luma_std": "The contrast of the flattest frame. Near 0, the frame is one solid colour.",
    "temporal_diff": "The smallest change from one frame to the next. Near 0, the video is frozen.",
    "ms_ssim": "How like the golden the video is, frame by frame. 1 means identical.",
    "static": "The share of a frame that is noise.",
    "flashing": "How much the picture keeps jumping away and back.",
    "churn": "How unrelated each frame is to the one before.",
    "frozen_tail": "The share of the last frames that stand still.",
    "movement": "The largest change anywhere in the video that is more than noise.",
}
