"""Small pipelines in the forms that only Wan's published models have."""

import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection


def _parts(mini, **changes):
    torch.manual_seed(0)
    parts = WanPipeline.from_pretrained(str(mini)).components
    return parts | {"transformer": WanTransformer3DModel.from_config(dict(parts["transformer"].config) | changes)}


def like_14b_i2v(mini, folder):
    """36 channels, and CLIP's tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    WanImageToVideoPipeline(
        **_parts(mini, in_channels=36, image_dim=16, added_kv_proj_dim=64),
        image_encoder=CLIPVisionModelWithProjection(CLIPVisionConfig(image_size=28, patch_size=14, **sizes)),
        image_processor=CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28}),
    ).save_pretrained(str(folder))
    return folder


def like_5b(mini, folder):
    """A VAE of stride 16, with random weights, and a timestep for each token. It is saved as text-to-video."""
    parts = _parts(mini, in_channels=12, out_channels=12)
    statistics = {"latents_mean": torch.randn(12).tolist(), "latents_std": (torch.rand(12) + 1).tolist()}
    wide = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    parts["vae"] = AutoencoderKLWan(base_dim=8, z_dim=12, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **wide, **statistics)
    WanPipeline(**parts, expand_timesteps=True).save_pretrained(str(folder))
    return folder
