"""Kandinsky 5's nodes and files in ComfyUI."""

from workflows.core.geometry import Geometry
from workflows.models.comfyui import ComfyModel, Graph, Link, Scene, size
from workflows.models.kandinsky5.outline import PRO
from workflows.models.protocol import Architecture

FILES = {
    "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers": "kandinsky5lite_t2v_sft_5s",
    "kandinskylab/Kandinsky-5.0-T2V-Pro-sft-5s-Diffusers": "kandinsky5pro_t2v_sft_5s",
    "kandinskylab/Kandinsky-5.0-I2V-Lite-5s-Diffusers": "kandinsky5lite_i2v_5s",
    "kandinskylab/Kandinsky-5.0-I2V-Pro-sft-5s-Diffusers": "kandinsky5pro_i2v_sft_5s",
}
# Outside these, diffusers scales RoPE by 3.16. ComfyUI always scales Lite's by 2.
SIDES_OF_ONE_SCALE = range(480, 855)
# The output of Kandinsky5ImageToVideo that holds the image's latent.
IMAGE_LATENT = 3


class ComfyKandinsky(ComfyModel):
    vae_file = "hunyuan_video_vae_bf16.safetensors"

    def __init__(self, architecture: Architecture, source: str | None) -> None:
        self.is_pro = architecture["transformer"]["model_dim"] == PRO["model_dim"]
        self.base_files = [f"{FILES[source]}.safetensors"] if source in FILES else []

    def text_encoder(self, graph: Graph) -> Link:
        files = {"clip_name1": "qwen_2.5_vl_7b_fp8_scaled.safetensors", "clip_name2": "clip_l.safetensors"}
        return graph.add("DualCLIPLoader", **files, type="kandinsky5")

    def scene(
        self, graph: Graph, prompt: Link, negative: Link, vae: Link, image: Link | None, video: Geometry
    ) -> Scene:
        inputs = {"positive": prompt, "negative": negative, "vae": vae, "start_image": image}
        return Scene.of(graph.add("Kandinsky5ImageToVideo", **inputs, **size(video)))

    def after_sampling(self, graph: Graph, scene: Scene, latent: Link, has_image: bool) -> Link:
        if not has_image:
            return latent
        image = scene.latent[0], IMAGE_LATENT
        latent = graph.add("ReplaceVideoLatentFrames", destination=latent, source=image, index=0)
        return graph.add("NormalizeVideoLatentStart", latent=latent, start_frame_count=4, reference_frame_count=5)

    def caveat(self, video: Geometry) -> str:
        said = "No Kandinsky workflow has been run in ComfyUI: this one comes from reading its source."
        if not self.is_pro and not (video.height in SIDES_OF_ONE_SCALE and video.width in SIDES_OF_ONE_SCALE):
            said += " At this size it scales positions otherwise than training did, so expect other videos."
        return said
