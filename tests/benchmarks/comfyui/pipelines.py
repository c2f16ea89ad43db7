"""Each form of Wan, with random weights, as small as ComfyUI can load it.

ComfyUI assumes heads of 128, text of 4,096 channels, 256 frequencies, and for an image 257 tokens of 1,280.
"""

import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection, UMT5EncoderModel

from tests.workflows import rig
from workflows import models
from workflows.models.wan.outline import sized
from workflows.stages.base import build_mini

# By name: the recipe, and what differs in the transformer's config.
FORMS = {
    "2.1 T2V": ("wan", {}),
    "2.1 I2V": ("wan_i2v", {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 256}),
    "5B T2V": ("wan", {"channels": 48}),
    "5B I2V": ("wan_i2v", {"channels": 48}),
    "A14B T2V": ("wan_a14b", {}),
    "A14B I2V": ("wan_a14b_i2v", {"in_channels": 36}),
}


def write(form, folder):
    recipe, changes = FORMS[form]
    build_mini(rig.configure("+recipe=wan", "scale=mini"), folder / "mini")
    torch.manual_seed(0)
    parts = WanPipeline.from_pretrained(str(folder / "mini")).components
    text = parts["text_encoder"].config
    text.d_model = 4096
    parts["text_encoder"] = UMT5EncoderModel(text)
    parts["transformer"] = WanTransformer3DModel(**sized(2, 2, 256, **changes))
    if "A14B" in form:
        (published,) = models.outline(recipe).published.values()
        parts |= {"transformer_2": WanTransformer3DModel(**sized(2, 2, 256, **changes)), **published["model_index"]}
    if "5B" in form:
        sizes = {"base_dim": 8, "z_dim": 48, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1, "is_residual": True}
        sizes |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        vae = AutoencoderKLWan(**sizes, latents_mean=[0.0] * 48, latents_std=[1.0] * 48)
        parts |= {"vae": vae, "expand_timesteps": True}
    if "image_dim" in changes:
        sizes = {"hidden_size": 1280, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModelWithProjection(CLIPVisionConfig(patch_size=14, **sizes))
        parts["image_processor"] = CLIPImageProcessor()
    pipeline = WanImageToVideoPipeline if recipe.endswith("i2v") else WanPipeline
    pipeline(**parts).save_pretrained(str(folder / "pipeline"))
    return folder / "pipeline"
