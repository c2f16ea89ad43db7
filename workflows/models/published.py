"""The transformer configs of published pipelines, so that their memory can be estimated with no network."""

from typing import Any

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers": {
        "in_visual_dim": 16,
        "out_visual_dim": 16,
        "in_text_dim": 3584,
        "in_text_dim2": 768,
        "time_dim": 512,
        "model_dim": 1792,
        "ff_dim": 7168,
        "num_text_blocks": 2,
        "num_visual_blocks": 32,
        "axes_dims": [16, 24, 24],
        "patch_size": [1, 2, 2],
        "visual_cond": True,
    },
}
