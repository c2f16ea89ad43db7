"""Wan's nodes and files in ComfyUI."""

from workflows.core.geometry import Geometry
from workflows.models.comfyui import ComfyModel, Graph, Link, Scene, size
from workflows.models.protocol import Architecture
from workflows.models.wan.outline import LATENT_CHANNELS

FILES = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": ["wan2.1_t2v_1.3B_fp16"],
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": ["wan2.1_t2v_14B_fp16"],
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": ["wan2.1_i2v_480p_14B_fp16"],
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": ["wan2.1_i2v_720p_14B_fp16"],
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": ["wan2.2_ti2v_5B_fp16"],
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": ["wan2.2_t2v_high_noise_14B_fp8_scaled", "wan2.2_t2v_low_noise_14B_fp8_scaled"],
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": ["wan2.2_i2v_high_noise_14B_fp8_scaled", "wan2.2_i2v_low_noise_14B_fp8_scaled"],
}


class ComfyWan(ComfyModel):
    def __init__(self, architecture: Architecture, source: str | None) -> None:
        self.config = architecture["transformer"]
        self.is_5b = self.config["out_channels"] != LATENT_CHANNELS
        self.base_files = [f"{name}.safetensors" for name in FILES.get(source or "", ())]
        self.vae_file = "wan2.2_vae.safetensors" if self.is_5b else "wan_2.1_vae.safetensors"

    def text_encoder(self, graph: Graph) -> Link:
        return graph.add("CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan")

    def scene(
        self, graph: Graph, prompt: Link, negative: Link, vae: Link, image: Link | None, video: Geometry
    ) -> Scene:
        if self.is_5b or (image and self.config["in_channels"] == self.config["out_channels"]):
            return Scene(
                prompt, negative, graph.add("Wan22ImageToVideoLatent", vae=vae, start_image=image, **size(video))
            )
        if image is None:
            return Scene(prompt, negative, graph.add("EmptyHunyuanLatentVideo", **size(video)))
        tokens = None
        if self.config.get("image_dim"):
            encoder = graph.add("CLIPVisionLoader", clip_name="clip_vision_h.safetensors")
            tokens = graph.add("CLIPVisionEncode", clip_vision=encoder, image=image, crop="none")
        inputs = {"positive": prompt, "negative": negative, "vae": vae, "start_image": image}
        return Scene.of(graph.add("WanImageToVideo", **inputs, clip_vision_output=tokens, **size(video)))

    def caveat(self, video: Geometry) -> str:
        if self.config["attention_head_dim"] != 128:
            return "ComfyUI knows only Wan's published widths, and cannot run this small model."
        return "Such workflows have been run in ComfyUI only on small models, and without its own encoders and VAE."
