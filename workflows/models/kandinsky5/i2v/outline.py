"""Kandinsky 5 I2V's sizes and limits."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from workflows.models.kandinsky5.outline import LITE, PRO, Kandinsky5Outline
from workflows.models.protocol import Architecture, Geometry, Outline, Refusal, Shapes

log = logging.getLogger(__name__)

FIRST_FRAME = "image_latent"
# diffusers' pipeline ends by matching the first four latent frames to those after them.
LEAST_FRAMES = 17


class Kandinsky5I2VOutline(Kandinsky5Outline):
    image_keys: tuple[str, ...] = (FIRST_FRAME,)
    published: Mapping[str, Architecture] = {
        "kandinskylab/Kandinsky-5.0-I2V-Lite-5s-Diffusers": {"transformer": LITE},
        "kandinskylab/Kandinsky-5.0-I2V-Pro-sft-5s-Diffusers": {"transformer": PRO},
    }
    pipeline_classes = ("Kandinsky5I2VPipeline", "Kandinsky5T2VPipeline")

    def check_geometry(self, geometry: Geometry) -> None:
        if geometry.num_frames < LEAST_FRAMES:
            raise Refusal(
                f"video.num_frames={geometry.num_frames}: Kandinsky 5 I2V takes at least {LEAST_FRAMES} frames. "
                "Below that its diffusers pipeline returns NaN."
            )
        super().check_geometry(geometry)

    def check_architecture(self, architecture: Architecture, source: str) -> None:
        super().check_architecture(architecture, source)
        if not architecture["transformer"].get("visual_cond"):
            raise Refusal(f"{source} has no channels for an image: its visual_cond is false. Use an I2V model.")
        if architecture["model_index"]["_class_name"] != self.pipeline_classes[0]:
            log.warning("%s was saved as text-to-video. If it was trained so, only stage 1 teaches it images.", source)

    def shapes(self, architecture: Architecture, geometry: Geometry) -> Shapes:
        shapes = super().shapes(architecture, geometry)
        return replace(shapes, condition={**shapes.condition, FIRST_FRAME: (1, *shapes.latent[1:])}, given_frames=1)


OUTLINE: Outline = Kandinsky5I2VOutline()
